//! The messages of NBD's transmission phase.

use mica_block::{FlushKind, IoError, Op, Span};

/// Clients are told this limit, but requests up to [`MAX_PAYLOAD_BYTES`] are accepted.
pub const ADVERTISED_PAYLOAD_BYTES: u32 = 32 << 20;
pub const MAX_PAYLOAD_BYTES: u32 = 64 << 20;
/// The one metadata context, `base:allocation`.
pub const ALLOCATION_CONTEXT: u32 = 1;

const REQUEST_MAGIC: u32 = 0x2560_9513;
const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;
const STRUCTURED_REPLY_MAGIC: u32 = 0x668e_33ef;
const CHUNK_DONE: u16 = 1;
const CHUNK_DATA: u16 = 1;
const CHUNK_BLOCK_STATUS: u16 = 5;
const CHUNK_ERROR: u16 = 1 << 15 | 1;
const HOLE_AND_ZERO: u32 = 3;

const FLAG_FUA: u16 = 1;
const FLAG_NO_HOLE: u16 = 2;
const FLAG_DONT_FRAGMENT: u16 = 4;
const FLAG_ONE_SPAN: u16 = 8;
const FLAG_FAST_ZERO: u16 = 16;

const READ: u16 = 0;
const WRITE: u16 = 1;
const DISCONNECT: u16 = 2;
const FLUSH: u16 = 3;
const TRIM: u16 = 4;
const WRITE_ZEROES: u16 = 6;
const BLOCK_STATUS: u16 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Read,
    Write,
    Disconnect,
    Flush,
    /// Trim or write-zeroes. Neither has a payload.
    Zero,
    BlockStatus,
    /// An unknown or malformed request, which is answered with EINVAL.
    Invalid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Errno {
    NotPermitted = 1,
    Io = 5,
    Invalid = 22,
    NoSpace = 28,
}

/// What the handshake agreed on.
#[derive(Clone, Copy, Debug, Default, minicbor::Encode, minicbor::Decode)]
pub struct Terms {
    #[n(0)]
    pub structured_replies: bool,
    #[n(1)]
    pub block_status: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub command: Command,
    pub offset: u64,
    pub len: u32,
    /// The bytes that follow the header.
    pub payload_bytes: usize,
    flags: u16,
    kind: u16,
    cookie: u64,
    structured: bool,
}

/// The start of a reply.
pub type Header = smallvec::SmallVec<[u8; 32]>;

impl Request {
    pub const BYTES: usize = 28;

    /// Returns `None` if the header is so malformed that the next one cannot be found.
    pub fn parse(bytes: &[u8; Self::BYTES], terms: Terms) -> Option<Self> {
        let field = |range: std::ops::Range<usize>| {
            bytes[range].iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
        };
        let (flags, kind, len) = (field(4..6) as u16, field(6..8) as u16, field(24..28) as u32);
        let payload_bytes = if kind == WRITE { len } else { 0 };
        if field(0..4) != u64::from(REQUEST_MAGIC) || payload_bytes > MAX_PAYLOAD_BYTES {
            return None;
        }
        let (command, allowed_flags) = match kind {
            READ if (1..=MAX_PAYLOAD_BYTES).contains(&len) => (Command::Read, FLAG_DONT_FRAGMENT),
            WRITE => (Command::Write, 0),
            DISCONNECT => (Command::Disconnect, u16::MAX),
            FLUSH => (Command::Flush, 0),
            TRIM => (Command::Zero, 0),
            WRITE_ZEROES => (Command::Zero, FLAG_NO_HOLE | FLAG_FAST_ZERO),
            BLOCK_STATUS if terms.block_status && len > 0 => (Command::BlockStatus, FLAG_ONE_SPAN),
            _ => (Command::Invalid, 0),
        };
        Some(Self {
            command: if flags & !(allowed_flags | FLAG_FUA) == 0 {
                command
            } else {
                Command::Invalid
            },
            offset: field(16..24),
            len,
            payload_bytes: payload_bytes as usize,
            flags,
            kind,
            cookie: field(8..16),
            structured: terms.structured_replies && matches!(kind, READ | BLOCK_STATUS),
        })
    }

    /// Returns what the request asks of the disk, if anything.
    pub(crate) fn to_block_request(self) -> Option<mica_block::Request> {
        let op = match self.command {
            Command::Read => Op::Read,
            Command::Write => Op::Write,
            Command::Zero if self.kind == TRIM => Op::Discard,
            Command::Zero => Op::Zero,
            Command::Flush => Op::Flush,
            Command::BlockStatus => Op::BlockStatus,
            Command::Disconnect | Command::Invalid => return None,
        };
        Some(mica_block::Request {
            op,
            offset: self.offset,
            len: self.len.into(),
            flush: self.wants_flush().then_some(FlushKind::Fua),
        })
    }

    /// Returns the header as the client sent it.
    pub fn encode(&self) -> Header {
        let (flags, kind) = (self.flags.to_be_bytes(), self.kind.to_be_bytes());
        let (cookie, offset) = (self.cookie.to_be_bytes(), self.offset.to_be_bytes());
        join(&[
            &REQUEST_MAGIC.to_be_bytes(),
            &flags,
            &kind,
            &cookie,
            &offset,
            &self.len.to_be_bytes(),
        ])
    }

    /// Returns the flush that remains of a FUA write once its data is written. It has the same
    /// reply.
    pub fn as_flush(&self) -> Self {
        let command = Command::Flush;
        Self { command, offset: 0, len: 0, payload_bytes: 0, flags: 0, kind: FLUSH, ..*self }
    }

    pub fn wants_flush(&self) -> bool {
        self.flags & FLAG_FUA != 0
    }

    /// Returns the whole reply to a request that returns no data.
    pub fn reply(&self, outcome: Result<(), IoError>) -> Header {
        match outcome {
            Ok(()) => self.simple(0),
            Err(IoError::OutOfRange) if matches!(self.kind, WRITE | WRITE_ZEROES) => {
                self.refusal(Errno::NoSpace)
            }
            Err(IoError::OutOfRange) => self.refusal(Errno::Invalid),
            Err(IoError::ReadOnly) => self.refusal(Errno::NotPermitted),
            Err(IoError::Failed) => self.refusal(Errno::Io),
        }
    }

    pub fn refusal(&self, errno: Errno) -> Header {
        if !self.structured {
            return self.simple(errno as u32);
        }
        let mut reply = self.chunk(CHUNK_ERROR, 6);
        reply.extend_from_slice(&(errno as u32).to_be_bytes());
        reply.extend_from_slice(&[0, 0]);
        reply
    }

    /// Returns the part of a read's reply that precedes the data.
    pub fn data_header(&self) -> Header {
        if !self.structured {
            return self.simple(0);
        }
        let mut header = self.chunk(CHUNK_DATA, 8 + self.len);
        header.extend_from_slice(&self.offset.to_be_bytes());
        header
    }

    pub fn spans_reply(&self, spans: &[Span]) -> Vec<u8> {
        let spans =
            if self.flags & FLAG_ONE_SPAN == 0 { spans } else { &spans[..spans.len().min(1)] };
        let mut reply = self.chunk(CHUNK_BLOCK_STATUS, 4 + 8 * spans.len() as u32).to_vec();
        reply.extend(ALLOCATION_CONTEXT.to_be_bytes());
        for span in spans {
            reply.extend((span.len as u32).to_be_bytes());
            reply.extend(if span.has_data { 0 } else { HOLE_AND_ZERO }.to_be_bytes());
        }
        reply
    }

    fn simple(&self, errno: u32) -> Header {
        join(&[&SIMPLE_REPLY_MAGIC.to_be_bytes(), &errno.to_be_bytes(), &self.cookie.to_be_bytes()])
    }

    fn chunk(&self, kind: u16, len: u32) -> Header {
        let (magic, cookie) = (STRUCTURED_REPLY_MAGIC.to_be_bytes(), self.cookie.to_be_bytes());
        join(&[&magic, &CHUNK_DONE.to_be_bytes(), &kind.to_be_bytes(), &cookie, &len.to_be_bytes()])
    }
}

fn join(fields: &[&[u8]]) -> Header {
    let mut header = Header::new();
    fields.iter().for_each(|field| header.extend_from_slice(field));
    header
}
