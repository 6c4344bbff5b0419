//! How mica's data is laid out in the bucket and on the SSD. Pure encoding: no I/O, no clock.
//!
//! `docs/reference/format.md` describes each structure and argues why a crash cannot hurt it.

pub mod cipher;
mod crc;
pub mod envelope;
pub mod frame;
pub mod gc;
mod id;
pub mod marker;
mod name;
pub mod node;
pub mod pack;
pub mod profile;
pub mod record;
pub mod segment;

pub use crc::{CRC_GROUP_PAGES, crc32c, page_crcs};
pub use id::{Hash, Id, ObjectId, WriterId};
pub use name::{InvalidName, Name, Space};

/// The smallest unit that a disk reports to its guest.
pub const SECTOR_BYTES: u64 = 512;
/// The unit that the map addresses.
pub const PAGE_BYTES: u64 = 4096;
/// [`PAGE_BYTES`], for slicing buffers.
pub const PAGE: usize = PAGE_BYTES as usize;
/// The most pages in a frame, which is the smallest download.
pub const FRAME_PAGES: usize = 16;
/// Pages in a chunk, which is the unit of bucket-wide deduplication.
pub const CHUNK_PAGES: u64 = 1024;
pub const CHUNK_BYTES: u64 = CHUNK_PAGES * PAGE_BYTES;
pub const MAX_DISK_BYTES: u64 = 64 << 40;

/// Why stored bytes could not be decoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("is damaged ({0})")]
    Damaged(&'static str),
    #[error("was written by a newer mica ({0}). Upgrade mica on this node")]
    Newer(String),
}

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(PAGE).all(|page| page == &[0; PAGE][..page.len()])
}

fn to_cbor<T: minicbor::Encode<()>>(value: &T) -> Vec<u8> {
    minicbor::to_vec(value).expect("encoding into a Vec cannot fail")
}

fn from_cbor<'a, T: minicbor::Decode<'a, ()>>(bytes: &'a [u8]) -> Result<T, Error> {
    minicbor::decode(bytes).map_err(|_| Error::Damaged("its fields do not parse"))
}

/// Reads little-endian fields off the front of a slice.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    const SHORT: Error = Error::Damaged("it is cut short");

    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8], Error> {
        self.0.split_off(..len).ok_or(Self::SHORT)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        self.bytes(N)?.try_into().map_err(|_| Self::SHORT)
    }

    pub fn u32(&mut self) -> Result<u32, Error> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Error> {
        self.array().map(u64::from_le_bytes)
    }
}
