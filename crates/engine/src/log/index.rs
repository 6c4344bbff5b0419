//! Which bytes of a disk are where in its log.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mica_format::segment::{Entry, pages_of};
use mica_format::{PAGE_BYTES, SECTOR_BYTES};

use super::segment::Segment;
use crate::files::Wait;
use crate::pages::{ReadFault, Run};

/// A range of one log entry that no later write has replaced.
#[derive(Clone)]
pub struct LogExtent {
    pub len: u64,
    pub(super) segment: Arc<Segment>,
    /// Where its first byte is in the segment, or `None` for zeros.
    pub(super) at: Option<u32>,
}

impl LogExtent {
    pub(super) fn of(entry: &Entry, segment: &Arc<Segment>) -> Self {
        let at = entry.payload_at.map(|at| at + (entry.offset % PAGE_BYTES) as u32);
        Self { len: entry.len, segment: segment.clone(), at }
    }

    pub fn is_zeros(&self) -> bool {
        self.at.is_none()
    }

    /// `buffer` must be as long as the extent.
    pub fn read(&self, buffer: &mut [u8], wait: Wait) -> Result<(), ReadFault> {
        let Some(at) = self.at else {
            buffer.fill(0);
            return Ok(());
        };
        self.segment.read(at, buffer, wait)
    }

    /// Returns the pages that hold it, or `None` for zeros. They stay for as long as the extent does.
    pub fn run(&self) -> Option<Run> {
        self.at.map(|at| self.segment.run(at.into()..u64::from(at) + self.len))
    }

    /// Returns the part at these positions within the extent.
    pub fn slice(&self, within: Range<u64>) -> Self {
        Self {
            len: within.end - within.start,
            segment: self.segment.clone(),
            at: self.at.map(|at| at + within.start as u32),
        }
    }

    /// Zeros count as one sector, so that a log with anything in it never shows as empty.
    fn unsaved_bytes(&self) -> u64 {
        if self.is_zeros() { self.len.min(SECTOR_BYTES) } else { self.len }
    }

    fn room_bytes(&self) -> u64 {
        let pages = self.at.map_or(0..0, |at| pages_of(at.into()..u64::from(at) + self.len));
        (pages.end - pages.start) * PAGE_BYTES + Entry::encoded_bytes(0) as u64
    }
}

/// The extents of the log, by their offset on the disk. They never overlap.
#[derive(Default)]
pub struct Index {
    extents: BTreeMap<u64, LogExtent>,
    unsaved_bytes: u64,
}

impl Index {
    /// Builds the index that [`Self::insert`] of each write in order would, but more quickly for
    /// the writes that overlap no other.
    pub fn of(writes: Vec<(u64, LogExtent, u64)>) -> Self {
        let mut writes: Vec<_> = writes.into_iter().zip(0u32..).collect();
        writes.sort_unstable_by_key(|((offset, ..), _)| *offset);
        let (mut writes, mut reach) = (writes.into_iter().peekable(), 0);
        let (mut alone, mut overlapping) = (Vec::with_capacity(writes.len()), Vec::new());
        while let Some(((offset, extent, sequence), order)) = writes.next() {
            let end = offset + extent.len;
            match reach <= offset && writes.peek().is_none_or(|((next, ..), _)| end <= *next) {
                true => alone.push((offset, extent)),
                false => overlapping.push((order, offset, extent, sequence)),
            }
            reach = reach.max(end);
        }
        let unsaved_bytes = alone.iter().map(|(_, extent)| admit(extent)).sum();
        let mut index = Self { extents: alone.into_iter().collect(), unsaved_bytes };
        overlapping.sort_unstable_by_key(|(order, ..)| *order);
        overlapping
            .into_iter()
            .for_each(|(_, offset, extent, sequence)| index.insert(offset, extent, sequence));
        index
    }

    pub fn len(&self) -> u64 {
        self.extents.len() as u64
    }

    pub fn unsaved_bytes(&self) -> u64 {
        self.unsaved_bytes
    }

    /// Puts `extent` over whatever was there. Its entry is no newer than `sequence`.
    pub fn insert(&mut self, offset: u64, extent: LogExtent, sequence: u64) {
        let end = offset + extent.len;
        while let Some((&start, old)) = self.extents.range_mut(..end).next_back()
            && start + old.len > offset
        {
            old.segment.replaced_at.store(sequence, Relaxed);
            if start == offset && old.len == extent.len {
                self.unsaved_bytes = self.unsaved_bytes + admit(&extent) - dismiss(old);
                *old = extent;
                return;
            }
            let Some(old) = self.extents.remove(&start) else { break };
            self.unsaved_bytes -= dismiss(&old);
            if start + old.len > end {
                self.put(end, old.slice(end - start..old.len));
            }
            if start < offset {
                self.put(start, old.slice(0..offset - start));
            }
        }
        self.put(offset, extent);
    }

    fn put(&mut self, offset: u64, extent: LogExtent) {
        self.unsaved_bytes += admit(&extent);
        self.extents.insert(offset, extent);
    }

    /// Puts all of `newer` over this index.
    pub fn overlay(&mut self, newer: &Self, sequence: u64) {
        newer
            .extents
            .iter()
            .for_each(|(&offset, extent)| self.insert(offset, extent.clone(), sequence));
    }

    /// Returns the extents within `range`, clipped to it, in order.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (u64, LogExtent)> {
        let first = self
            .extents
            .range(..=range.start)
            .next_back()
            .filter(|(start, extent)| *start + extent.len > range.start);
        let covered_to = first.map_or(range.start, |(start, extent)| start + extent.len);
        let rest = (covered_to < range.end).then(|| self.extents.range(covered_to..range.end));
        first.into_iter().chain(rest.into_iter().flatten()).map(move |(&start, extent)| {
            let from = start.max(range.start);
            (from, extent.slice(from - start..extent.len.min(range.end - start)))
        })
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        self.extents.values().for_each(|extent| _ = dismiss(extent));
    }
}

/// Counts an extent as live in its segment, and returns its unsaved bytes.
fn admit(extent: &LogExtent) -> u64 {
    extent.segment.live_bytes.fetch_add(extent.room_bytes(), Relaxed);
    extent.unsaved_bytes()
}

fn dismiss(extent: &LogExtent) -> u64 {
    extent.segment.live_bytes.fetch_sub(extent.room_bytes(), Relaxed);
    extent.unsaved_bytes()
}
