//! Which bytes of a disk are where in its log.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mica_format::segment::{Entry, pages_of};
use mica_format::{PAGE_BYTES, SECTOR_BYTES};

use super::segment::Segment;
use super::tree::Tree;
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
    extents: Tree<LogExtent>,
    unsaved_bytes: u64,
    /// The segments from this serial number on are the log's own, and the index counts what is live in
    /// them. Earlier ones belong to a layer that the log has started from.
    owns_from: u64,
    own_bytes: u64,
    /// It had so many extents when it was shared. They take no memory of its own.
    shared_len: u64,
}

impl Index {
    /// Builds the index that [`Self::insert`] of each write in order would, but more quickly for
    /// the writes that overlap no other. It owns the segments from the serial number `owns_from` on.
    pub fn of(writes: Vec<(u64, LogExtent, u64)>, owns_from: u64) -> Self {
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
        let mut index = Self::of_sorted(alone, owns_from);
        overlapping.sort_unstable_by_key(|(order, ..)| *order);
        overlapping
            .into_iter()
            .for_each(|(_, offset, extent, sequence)| index.insert(offset, extent, sequence));
        index
    }

    /// The extents must ascend, and must not overlap.
    pub fn of_sorted(extents: impl IntoIterator<Item = (u64, LogExtent)>, owns_from: u64) -> Self {
        let mut index = Self::default();
        index.owns_from = owns_from;
        index.extents = Tree::of_sorted(extents.into_iter().inspect(|(_, it)| index.admit(it)));
        index
    }

    /// Puts `newer` over `older`. Neither may own a segment.
    pub fn merged([mut older, newer]: [Self; 2]) -> Self {
        if older.unsaved_bytes == 0 {
            return newer;
        }
        older.overlay(&newer, 0);
        older
    }

    /// Returns a copy that owns no segment. This takes the same short time for any size.
    pub fn share(&self) -> Self {
        self.share_owning(u64::MAX)
    }

    /// As [`Self::share`], for a log that goes on from here. It owns the segments that are made later.
    pub fn fork(&self) -> Self {
        self.share_owning(Segment::next_serial())
    }

    fn share_owning(&self, owns_from: u64) -> Self {
        let (extents, shared_len) = (self.extents.clone(), self.extents.len());
        Self { extents, unsaved_bytes: self.unsaved_bytes, owns_from, own_bytes: 0, shared_len }
    }

    /// How many extents count against the node's bound.
    pub fn len(&self) -> u64 {
        self.extents.len().saturating_sub(self.shared_len)
    }

    pub fn unsaved_bytes(&self) -> u64 {
        self.unsaved_bytes
    }

    /// The part of [`Self::unsaved_bytes`] that is not in a layer.
    pub fn own_bytes(&self) -> u64 {
        self.own_bytes
    }

    /// Puts `extent` over whatever was there. Its entry is no newer than `sequence`.
    pub fn insert(&mut self, offset: u64, extent: LogExtent, sequence: u64) {
        let end = offset + extent.len;
        while let Some(&(start, LogExtent { len, .. })) = self.extents.before(end)
            && start + len > offset
        {
            if (start, len) == (offset, extent.len) {
                break;
            }
            let Some(old) = self.extents.remove(start) else { break };
            // A segment must not look unused in between.
            if start + len > end {
                self.put(end, old.slice(end - start..len), sequence);
            }
            if start < offset {
                self.put(start, old.slice(0..offset - start), sequence);
            }
            self.dismiss(&old, sequence);
        }
        self.put(offset, extent, sequence);
    }

    fn put(&mut self, offset: u64, extent: LogExtent, sequence: u64) {
        self.admit(&extent);
        if let Some(old) = self.extents.insert(offset, extent) {
            self.dismiss(&old, sequence);
        }
    }

    fn owns(&self, extent: &LogExtent) -> bool {
        extent.segment.serial >= self.owns_from
    }

    fn admit(&mut self, extent: &LogExtent) {
        self.unsaved_bytes += extent.unsaved_bytes();
        if self.owns(extent) {
            self.own_bytes += extent.unsaved_bytes();
            extent.segment.live_bytes.fetch_add(extent.room_bytes(), Relaxed);
        }
    }

    /// The entry with this `sequence` has replaced the extent.
    fn dismiss(&mut self, extent: &LogExtent, sequence: u64) {
        self.unsaved_bytes -= extent.unsaved_bytes();
        if self.owns(extent) {
            self.own_bytes -= extent.unsaved_bytes();
            extent.segment.replaced_at.store(sequence, Relaxed);
            extent.segment.live_bytes.fetch_sub(extent.room_bytes(), Relaxed);
        }
    }

    /// Puts all of `newer` over this index.
    pub fn overlay(&mut self, newer: &Self, sequence: u64) {
        newer.iter().for_each(|(at, extent)| self.insert(*at, extent.clone(), sequence));
    }

    /// Returns the extents within `range`, clipped to it, in order.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (u64, LogExtent)> {
        let first = self.extents.before(range.start.saturating_add(1));
        let first = first.filter(|(start, extent)| start + extent.len > range.start);
        let covered_to = first.map_or(range.start, |(start, extent)| start + extent.len);
        let rest = (covered_to < range.end).then(|| self.extents.from(covered_to));
        let rest = rest.into_iter().flatten().take_while(move |(start, _)| *start < range.end);
        first.into_iter().chain(rest).map(move |&(start, ref extent)| {
            let from = start.max(range.start);
            (from, extent.slice(from - start..extent.len.min(range.end - start)))
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &(u64, LogExtent)> {
        self.extents.from(0)
    }

    /// Returns the nonce of each extent's segment.
    pub fn nonces(&self) -> impl Iterator<Item = u64> {
        self.iter().map(|(_, extent)| extent.segment.nonce)
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        if self.own_bytes > 0 {
            for (_, extent) in self.iter().filter(|(_, extent)| self.owns(extent)) {
                extent.segment.live_bytes.fetch_sub(extent.room_bytes(), Relaxed);
            }
        }
    }
}
