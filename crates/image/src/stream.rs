//! Streams that may be compressed.

use std::io::{self, BufReader, Cursor, Read};

const MAGIC_BYTES: u64 = 10;
const BUFFER_BYTES: usize = 128 << 10;
/// Allows what `zstd --long=31` writes.
const MAX_ZSTD_WINDOW_BITS: u32 = 31;

pub type Stream<'a> = Box<dyn Read + Send + 'a>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Xz,
    Bzip2,
    Zstd,
}

impl Compression {
    /// The endings of the names of compressed files.
    pub const EXTENSIONS: [&str; 5] = ["gz", "tgz", "xz", "bz2", "zst"];

    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, 0x08, ..] => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Some(Self::Bzip2),
            // The second is a skippable frame, with which `pzstd` starts.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    /// Each decoder goes on through concatenated streams, as parallel compressors write them. It
    /// fails if one is cut short or does not match its checksum.
    pub fn decoder<'a>(self, stream: impl Read + Send + 'a) -> io::Result<Stream<'a>> {
        let stream = BufReader::with_capacity(BUFFER_BYTES, stream);
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
            Self::Xz => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(stream)),
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(stream)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(stream)?;
                decoder.window_log_max(MAX_ZSTD_WINDOW_BITS)?;
                Box::new(decoder)
            }
        })
    }
}

/// Returns the first `len` bytes, and the whole stream.
pub fn peek<'a>(mut stream: impl Read + Send + 'a, len: u64) -> io::Result<(Vec<u8>, Stream<'a>)> {
    let mut head = Vec::new();
    stream.by_ref().take(len).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(stream))))
}

/// A stream that is not compressed comes back as it is.
pub fn decompress<'a>(stream: impl Read + Send + 'a) -> io::Result<Stream<'a>> {
    let (head, stream) = peek(stream, MAGIC_BYTES)?;
    match Compression::of(&head) {
        Some(compression) => compression.decoder(stream),
        None => Ok(stream),
    }
}
