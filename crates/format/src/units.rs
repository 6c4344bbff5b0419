//! The sizes that all formats are built on.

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

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(PAGE).all(|page| page == &[0; PAGE][..page.len()])
}
