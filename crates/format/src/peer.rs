//! How nodes find each other, and the messages between them.
//!
//! A connection begins with an [`Opening`], and serves that one request. On the wire, a message is
//! its length in 4 bytes, a byte with the version, and CBOR.

use minicbor::bytes::ByteVec;
use minicbor::{Decode, Encode};

use crate::envelope::Enveloped;
use crate::frame::FrameRef;
use crate::moves::{MoveRequest, MovingDisk};
use crate::supply::PlainFrame;
use crate::{Error, Id, MAX_DISK_BYTES, from_cbor};

const VERSION: u8 = 1;
pub const MAX_OPENING_BYTES: usize = 4 << 10;
pub const MAX_MESSAGE_BYTES: usize = 2 << 20;

/// What a node with a peer address says about itself, under `nodes/` in the store.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Registration {
    #[n(0)]
    pub node: Id,
    #[n(1)]
    pub host: String,
    /// Other nodes connect to this `HOST:PORT`.
    #[n(2)]
    pub address: String,
    #[n(3)]
    pub zone: Option<String>,
    #[n(4)]
    pub version: String,
    /// This is a SubjectPublicKeyInfo in DER.
    #[cbor(n(5), with = "minicbor::bytes")]
    pub public_key: Vec<u8>,
}

impl Enveloped for Registration {
    const MAGIC: [u8; 4] = *b"miNO";
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Opening {
    /// The store that the caller uses.
    #[n(0)]
    pub store: Id,
    #[n(1)]
    pub request: Request,
}

/// The first reply to each is [`Reply::Done`] or [`Reply::Refused`], unless it says otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Request {
    /// The reply is [`Reply::Pong`].
    #[n(0)]
    Ping,
    /// The caller has started, so its registration may be new.
    #[n(1)]
    Greeting,
    /// Asks the node to ping the caller at its registered address.
    #[n(2)]
    CallBack,
    /// The caller has taken over the disk with this name.
    #[n(3)]
    TakenOver(#[n(0)] String),
    /// Begins a session. [`Update`]s follow.
    #[n(4)]
    Mirror(#[n(0)] SessionInfo),
    /// Asks whether the node has the log of this session.
    #[n(5)]
    Inspect(#[n(0)] Id),
    /// Ends this session. The replies are [`Reply::Writes`] with all of its log, and then `Done`.
    #[n(6)]
    SealAndRead(#[n(0)] Id),
    /// [`Query`](crate::supply::Query)s follow, and only they have replies.
    #[n(15)]
    Supply,
    /// Asks the daemon to do something. After `Done`, the caller sends the call as a byte string.
    /// The replies to that are any number of [`Reply::Working`], and then [`Reply::Answer`].
    #[n(20)]
    Call,
    #[n(7)]
    Move(#[n(0)] MoveRequest),
    /// Begins the session that an old owner has made of its own log. [`Update`]s follow.
    #[n(8)]
    Continue(#[n(0)] Id),
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct SessionInfo {
    #[n(0)]
    pub id: Id,
    #[n(1)]
    pub disk: String,
    /// The disk's uuid.
    #[n(2)]
    pub uuid: Id,
    /// The epoch of the owner's claim.
    #[n(3)]
    pub epoch: u64,
    #[n(4)]
    pub size_bytes: u64,
    /// The epoch that marks the segments of the owner's log, and so those of the copy.
    #[n(5)]
    pub log_epoch: u64,
}

/// What an owner sends to its mirror. Sequence numbers are those of the owner's log.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Update {
    #[n(0)]
    Writes(#[n(0)] Writes),
    /// A checkpoint has frozen the writes so far, which end at this sequence number.
    #[n(1)]
    Freeze(#[n(0)] u64),
    /// A commit that counts has the writes of the freeze with this sequence number.
    #[n(2)]
    Release(#[n(0)] u64),
    /// Asks for [`Reply::Synced`] once the writes so far are durable.
    #[n(3)]
    Sync {
        /// Each is greater than the last.
        #[n(0)]
        ticket: u64,
        /// The owner is about to name the session in its record with this sequence number.
        #[n(1)]
        commit: Option<u64>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Writes {
    /// The disk's size, which a commit may not have yet.
    #[n(0)]
    pub size_bytes: u64,
    #[n(1)]
    pub writes: Vec<Write>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Write {
    #[n(0)]
    pub offset: u64,
    #[n(1)]
    pub len: u64,
    /// `None` stands for zeros.
    #[n(2)]
    pub data: Option<ByteVec>,
}

impl Writes {
    /// Whether every write lies within the disk, and has as much data as it says.
    pub fn is_valid(&self) -> bool {
        let is_valid = |write: &Write| {
            write.offset.checked_add(write.len).is_some_and(|end| end <= self.size_bytes)
                && write.data.as_ref().is_none_or(|data| data.len() as u64 == write.len)
        };
        self.size_bytes <= MAX_DISK_BYTES && self.writes.iter().all(is_valid)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Reply {
    #[n(0)]
    Done,
    /// The text is for a person. It continues a sentence that begins with the node's name.
    #[n(1)]
    Refused(#[n(0)] String),
    #[n(2)]
    Pong {
        #[n(0)]
        accepts_mirrors: bool,
        /// How many logs it holds for other nodes.
        #[n(1)]
        mirrors: u64,
    },
    /// A node sends this while it is busy, to show that it is alive.
    #[n(3)]
    Working,
    /// The syncs up to this ticket are done.
    #[n(4)]
    Synced(#[n(0)] u64),
    #[n(5)]
    Writes(#[n(0)] Writes),
    #[n(15)]
    Frames(#[n(0)] Vec<PlainFrame>),
    /// No more frames follow.
    #[n(16)]
    Supplied {
        /// How fast the node's downloads from the store are.
        #[n(0)]
        bytes_per_second: u64,
    },
    /// Each range is its first page and its number of pages. The newest comes last.
    #[n(17)]
    Reads(#[n(0)] Vec<(u64, u32)>),
    #[n(18)]
    Profile(#[n(0)] Vec<FrameRef>),
    /// The outcome of a [`Request::Call`].
    #[n(20)]
    Answer(#[n(0)] ByteVec),
    #[n(7)]
    Moving(#[n(0)] Box<MovingDisk>),
    /// The node has no such disk, or the disk has no such move.
    #[n(8)]
    NoMove,
}

/// Appends a message to `out`, with its length.
pub fn encode(message: &impl Encode<()>, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0, 0, 0, 0, VERSION]);
    minicbor::encode(message, &mut *out).expect("a vector takes any length");
    let len = (out.len() - start - size_of::<u32>()) as u32;
    out[start..][..size_of::<u32>()].copy_from_slice(&len.to_le_bytes());
}

/// Decodes the bytes that follow a message's length.
pub fn decode<T: for<'a> Decode<'a, ()>>(bytes: &[u8]) -> Result<T, Error> {
    match bytes.split_first() {
        Some((&VERSION, body)) => from_cbor(body),
        Some((version, _)) => Err(Error::Newer(format!("message version {version}"))),
        None => Err(Error::Damaged("it is empty")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_decodes_only_if_it_is_whole_and_of_this_version() {
        let (message, mut bytes) = (Update::Sync { ticket: 300, commit: Some(2) }, Vec::new());
        encode(&message, &mut bytes);
        assert_eq!(bytes[..4], (bytes.len() as u32 - 4).to_le_bytes());
        assert_eq!(decode(&bytes[4..]).ok(), Some(message));
        assert!((4..bytes.len()).all(|end| decode::<Update>(&bytes[4..end]).is_err()));
        bytes[4] += 1;
        assert!(matches!(decode::<Update>(&bytes[4..]), Err(Error::Newer(_))));
    }

    #[test]
    fn write_must_fit_the_disk_and_its_own_length() {
        let is_valid = |offset, len, data: Option<usize>| {
            let write = Write { offset, len, data: data.map(|len| vec![0; len].into()) };
            Writes { size_bytes: 100, writes: vec![write] }.is_valid()
        };
        assert!(is_valid(90, 10, Some(10)) && is_valid(0, 100, None));
        assert!(
            !is_valid(91, 10, None) && !is_valid(u64::MAX, 2, None) && !is_valid(0, 9, Some(8))
        );
    }
}
