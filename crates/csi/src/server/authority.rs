//! Lets clients through that send the socket's path as a request's `:authority`.
//!
//! Several gRPC libraries do that, and the `h2` crate resets such a request before a server sees it.
//! So this filter replaces each authority with one letter on its way in.
//!
//! It need not decode HPACK for that. Both ends keep a table of recent header fields, indexed from
//! the newest, and drop the oldest when it is full. With a shorter value, the server only drops
//! entries later than the client does, and every index that the client uses keeps its meaning.

use std::io::{self, ErrorKind};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream};
use tokio::net::UnixStream;

const PREFACE_BYTES: usize = 24;
/// The server accepts no longer frame, and no longer list of headers.
const MAX_FRAME_BYTES: usize = 16 << 10;

const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 0x01;
const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;

/// The index of `:authority` in HPACK's static table.
const AUTHORITY_INDEX: usize = 1;
/// A string of one byte, without Huffman coding.
const REPLACEMENT: &[u8] = b"\x01x";

/// Returns the server's end of the connection.
pub fn filtered(mut connection: UnixStream) -> DuplexStream {
    let (server, inner) = tokio::io::duplex(4 * MAX_FRAME_BYTES);
    tokio::spawn(async move {
        let (from_client, mut to_client) = connection.split();
        let (mut from_server, to_server) = tokio::io::split(inner);
        // When either direction ends, so does the connection.
        tokio::select! {
            _ = forward(BufReader::new(from_client), to_server) => {}
            _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
        }
    });
    server
}

struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

impl Frame {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let first = from.read_u32().await?;
        let (len, kind) = ((first >> 8) as usize, first as u8);
        let (flags, stream) = (from.read_u8().await?, from.read_u32().await?);
        if len > MAX_FRAME_BYTES {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut payload = vec![0; len];
        from.read_exact(&mut payload).await?;
        Ok(Self { kind, flags, stream, payload })
    }

    fn encode(&self) -> Vec<u8> {
        let first = (self.payload.len() as u32) << 8 | u32::from(self.kind);
        [&first.to_be_bytes()[..], &[self.flags], &self.stream.to_be_bytes(), &self.payload]
            .concat()
    }

    /// Returns the header fields of a `HEADERS` frame, without its padding and its priority.
    fn fields(&self) -> Option<&[u8]> {
        let mut fields = &self.payload[..];
        if self.flags & PADDED != 0 {
            let padding = usize::from(*fields.split_off_first()?);
            fields = fields.get(..fields.len().checked_sub(padding)?)?;
        }
        fields.get(if self.flags & PRIORITY != 0 { 5 } else { 0 }..)
    }
}

async fn forward(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut preface = [0; PREFACE_BYTES];
    from.read_exact(&mut preface).await?;
    to.write_all(&preface).await?;
    loop {
        let mut frame = Frame::read(&mut from).await?;
        if frame.kind == HEADERS {
            let mut fields = frame.fields().ok_or(ErrorKind::InvalidData)?.to_vec();
            let mut last_flags = frame.flags;
            while last_flags & END_HEADERS == 0 {
                let next = Frame::read(&mut from).await?;
                if next.kind != CONTINUATION || fields.len() > MAX_FRAME_BYTES {
                    return Err(ErrorKind::InvalidData.into());
                }
                last_flags = next.flags;
                fields.extend(next.payload);
            }
            frame.payload = replace_authority(&fields).ok_or(ErrorKind::InvalidData)?;
            frame.flags = frame.flags & END_STREAM | END_HEADERS;
        }
        to.write_all(&frame.encode()).await?;
    }
}

/// Returns `None` if the fields are not valid HPACK.
fn replace_authority(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut replaced = Vec::new();
    while let Some(&first) = rest.first() {
        let field = rest;
        // The leading bits tell an indexed field, a literal for the table, a new size for the
        // table, and any other literal apart.
        let (index_bits, has_value) = match first.leading_zeros() {
            0 => (7, false),
            1 => (6, true),
            2 => (5, false),
            _ => (4, true),
        };
        let is_authority = match take_integer(&mut rest, index_bits)? {
            0 if has_value => take_string(&mut rest)? == b":authority",
            index => index == AUTHORITY_INDEX,
        };
        replaced.extend(&field[..field.len() - rest.len()]);
        if has_value {
            let value = rest;
            take_string(&mut rest)?;
            let value = &value[..value.len() - rest.len()];
            replaced.extend(if is_authority { REPLACEMENT } else { value });
        }
    }
    Some(replaced)
}

/// Reads an integer that starts in the low `bits` of a byte, and goes on in groups of seven.
fn take_integer(rest: &mut &[u8], bits: u32) -> Option<usize> {
    let mask = (1 << bits) - 1;
    let mut value = usize::from(*rest.split_off_first()?) & mask;
    if value < mask {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *rest.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// The string stays as it was sent, which may be in Huffman's code.
fn take_string<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = take_integer(rest, 7)?;
    rest.split_off(..len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_authority_changes_however_it_is_named() {
        let long = [&b"\x44\x7f\x01"[..], &[b'/'; 128]].concat();
        let others = [&b"\x3f\xe1\x1f\x83\xbe\x40\x02te\x08trailers"[..], &long].concat();
        for name in [&b"\x41"[..], b"\x01", b"\x11", b"\x40\x0a:authority"] {
            let with = |value: &[u8]| [&others, name, value, &others].concat();
            assert_eq!(replace_authority(&with(b"\x07/a.sock")), Some(with(REPLACEMENT)));
        }
    }

    #[test]
    fn fields_that_are_cut_short_are_refused() {
        for fields in [&b"\x41"[..], b"\x41\x05ab", b"\xff", b"\xff\xff\xff\xff\xff\xff\x01"] {
            assert_eq!(replace_authority(fields), None, "{fields:?}");
        }
    }
}
