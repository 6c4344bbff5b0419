//! A segment file of a disk's log, and the marks that say how far each segment was synced.
//!
//! ```text
//! page 0   SegmentHeader
//! page 1   SealPointer, once the segment is full
//! then     a page of entries, the pages of their payloads, a page of entries, ...
//! last     the seal: all entries again, back to back
//! ```

use std::ops::Range;

use minicbor::{Decode, Encode};

use crate::envelope::Enveloped;
use crate::record::RecordId;
use crate::{Fields, Id, MAX_DISK_BYTES, PAGE, PAGE_BYTES, crc32c};

pub const SEAL_POINTER_AT: u64 = PAGE_BYTES;
pub const FIRST_BLOCK_AT: u32 = 2 * PAGE as u32;
pub const MAX_SEGMENT_BYTES: u32 = 64 << 20;
/// The most pages that one entry carries. Longer writes take several entries.
pub const ENTRY_PAGES: u64 = 256;

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct SegmentHeader {
    /// This is random for each use of the file, and is repeated in each entry. So neither stale
    /// bytes nor a guest's data, which cannot know it, parse as an entry.
    #[n(0)]
    pub nonce: u64,
    #[n(1)]
    pub first_sequence: u64,
    #[n(2)]
    pub created_ms: u64,
    #[n(3)]
    pub disk: Id,
    #[n(4)]
    pub epoch: u64,
    /// The disk's newest commit when the segment was begun.
    #[n(5)]
    pub base: RecordId,
}

impl Enveloped for SegmentHeader {
    const MAGIC: [u8; 4] = *b"miLS";
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct SealPointer {
    #[n(0)]
    pub nonce: u64,
    #[n(1)]
    pub at: u32,
    #[n(2)]
    pub len: u32,
}

impl Enveloped for SealPointer {
    const MAGIC: [u8; 4] = *b"miLP";
}

/// One write, or one range of zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub sequence: u64,
    /// This segment's entries up to here had been synced when this one was written.
    pub synced: u64,
    pub offset: u64,
    pub len: u64,
    /// Where the payload's first page is in the segment, or `None` for zeros. Each byte keeps its
    /// offset within its page, and the rest of a page is padding.
    pub payload_at: Option<u32>,
}

/// The pages that a range of bytes touches.
pub fn pages_of(bytes: Range<u64>) -> Range<u64> {
    bytes.start / PAGE_BYTES..bytes.end.div_ceil(PAGE_BYTES)
}

impl Entry {
    const FIXED_BYTES: usize = 48;

    pub const fn encoded_bytes(payload_pages: usize) -> usize {
        Self::FIXED_BYTES + 4 * payload_pages
    }

    pub fn payload_pages(&self) -> usize {
        let pages = pages_of(self.offset..self.offset + self.len);
        self.payload_at.map_or(0, |_| (pages.end - pages.start) as usize)
    }

    /// Appends the entry to `out`, with the CRC of each page of its payload.
    pub fn encode(&self, nonce: u64, page_crcs: impl Iterator<Item = u32>, out: &mut Vec<u8>) {
        let start = out.len();
        for field in [nonce, self.sequence, self.synced, self.offset, self.len] {
            out.extend(field.to_le_bytes());
        }
        out.extend(self.payload_at.unwrap_or(0).to_le_bytes());
        out.extend(page_crcs.flat_map(u32::to_le_bytes));
        out.extend(crc32c(&out[start..]).to_le_bytes());
        debug_assert_eq!(out.len() - start, Self::encoded_bytes(self.payload_pages()));
    }

    /// Takes the entry off the front of `bytes`, if it is the one with this nonce and sequence.
    pub fn decode<'a>(
        bytes: &mut &'a [u8],
        nonce: u64,
        sequence: u64,
    ) -> Option<(Self, impl Iterator<Item = u32> + use<'a>)> {
        let mut fields = Fields(bytes);
        if (fields.u64().ok()?, fields.u64().ok()?) != (nonce, sequence) {
            return None;
        }
        let (synced, offset, len) = (fields.u64().ok()?, fields.u64().ok()?, fields.u64().ok()?);
        let payload_at = Some(fields.u32().ok()?).filter(|&at| at != 0);
        offset.checked_add(len).filter(|&end| len > 0 && end <= MAX_DISK_BYTES)?;
        let entry = Self { sequence, synced, offset, len, payload_at };
        let crcs = fields.bytes(4 * entry.payload_pages()).ok()?;
        let body = &bytes[..bytes.len() - fields.0.len()];
        let is_in_bounds = payload_at.is_none_or(|at| {
            let end = u64::from(at) + entry.payload_pages() as u64 * PAGE_BYTES;
            at.is_multiple_of(PAGE as u32) && end <= MAX_SEGMENT_BYTES.into()
        });
        if fields.u32().ok()? != crc32c(body) || !is_in_bounds {
            return None;
        }
        *bytes = fields.0;
        Some((entry, crcs.as_chunks().0.iter().map(|crc| u32::from_le_bytes(*crc))))
    }
}

/// Says that a segment's entries up to `synced` were on the SSD, so that damage to them is not
/// taken for a torn write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub nonce: u64,
    pub synced: u64,
}

impl Mark {
    pub const BYTES: usize = 32;

    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&self.nonce.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.synced.to_le_bytes());
        let crc = crc32c(&bytes[..28]);
        bytes[28..].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(bytes);
        let mark = Self { nonce: fields.u64().ok()?, synced: fields.u64().ok()? };
        (bytes == mark.encode()).then_some(mark)
    }
}
