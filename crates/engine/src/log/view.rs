//! A disk as readers see it: new writes, on top of frozen ones, on top of a root.

use std::ops::Range;
use std::sync::Arc;

use mica_format::PAGE_BYTES;
use mica_format::node::Root;
use mica_format::segment::pages_of;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::index::{Index, LogExtent};
use crate::files::Wait;
use crate::pages::slice_of;

pub(super) struct View {
    pub active: Writes,
    pub frozen: Writes,
    pub base: Arc<Root>,
}

#[derive(Default)]
pub(super) struct Writes {
    pub index: Index,
    /// When the oldest of these writes was made.
    pub since: Option<Instant>,
}

/// A range of the disk that is one extent of the log, or that the log does not have.
pub struct Part {
    pub bytes: Range<u64>,
    pub extent: Option<LogExtent>,
}

pub type Parts = SmallVec<[Part; 8]>;

/// Reads those of `parts` that the log has into `data`, which starts at `start`. Returns the ranges
/// that are unreadable, where `data` now holds garbage. It waits for the SSD.
pub fn lay_over(parts: &Parts, start: u64, data: &mut [u8]) -> Vec<Range<u64>> {
    let mut unreadable = Vec::new();
    for (bytes, extent) in parts.iter().filter_map(|it| Some((&it.bytes, it.extent.as_ref()?))) {
        let mut fails = |range: &Range<u64>| {
            let extent = extent.slice(range.start - bytes.start..range.end - bytes.start);
            extent.read(slice_of(data, start, range), Wait::Yes).is_err()
        };
        if fails(bytes) {
            let share =
                |page| bytes.start.max(page * PAGE_BYTES)..bytes.end.min((page + 1) * PAGE_BYTES);
            unreadable.extend(pages_of(bytes.clone()).map(share).filter(fails));
        }
    }
    unreadable
}

/// Appends the parts of `range`. Each byte comes from the first of `indexes` that has it. It stops
/// early once there are `limit` parts.
pub(super) fn plan(indexes: &[&Index], range: Range<u64>, limit: usize, parts: &mut Parts) {
    if range.is_empty() || parts.len() >= limit {
        return;
    }
    let Some((index, older)) = indexes.split_first() else {
        return parts.push(Part { bytes: range, extent: None });
    };
    let mut next = range.start;
    for (offset, extent) in index.within(range.clone()) {
        plan(older, next..offset, limit, parts);
        if parts.len() >= limit {
            return;
        }
        next = offset + extent.len;
        parts.push(Part { bytes: offset..next, extent: Some(extent) });
    }
    plan(older, next..range.end, limit, parts);
}

impl Index {
    /// Appends the parts of `range` to `parts`.
    pub fn plan(&self, range: Range<u64>, parts: &mut Parts) {
        plan(&[self], range, usize::MAX, parts);
    }
}

impl View {
    /// Returns copies of the frozen index and the active one, which own no segment.
    pub fn share(&self) -> [Index; 2] {
        [self.frozen.index.share(), self.active.index.share()]
    }

    pub fn extents(&self) -> u64 {
        self.active.index.len() + self.frozen.index.len()
    }
}
