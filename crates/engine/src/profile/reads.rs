//! The ranges that each disk has read lately.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use lru::LruCache;
use mica_format::Id;
use mica_format::supply::MAX_LISTED;
use parking_lot::Mutex;

/// Once the list is full, one in this many reads is recorded. That keeps a busy disk's reads cheap,
/// and favours the ranges that are read often.
const SAMPLE_EVERY: u64 = 8;
/// The next owner asks only after the detach, so the lists of this many detached disks are kept.
const DETACHED_DISKS: usize = 64;

pub struct Reads(Mutex<List>);

struct List {
    /// Maps the first page of each range to its end.
    ranges: LruCache<u64, u64>,
    count: u64,
}

/// The lists are by the uuids of their disks. The one that was opened last is at the back.
#[derive(Default)]
pub struct ReadsByDisk(Mutex<VecDeque<(Id, Arc<Reads>)>>);

impl Reads {
    fn new() -> Self {
        Self(Mutex::new(List { ranges: LruCache::unbounded(), count: 0 }))
    }

    pub fn record(&self, pages: Range<u64>) {
        let List { ranges, count } = &mut *self.0.lock();
        *count += 1;
        if let Some((_, end)) = ranges.iter_mut().next()
            && (pages.start..=pages.start + 1).contains(&*end)
        {
            *end = pages.end.max(*end);
        } else if ranges.len() < MAX_LISTED || count.is_multiple_of(SAMPLE_EVERY) {
            ranges.put(pages.start, pages.end);
            if ranges.len() > MAX_LISTED {
                ranges.pop_lru();
            }
        }
    }

    /// Adds the ranges that another node has recorded, as older than this node's own.
    pub fn inherit(&self, older: &[Range<u64>]) {
        let ranges = &mut self.0.lock().ranges;
        for range in older.iter().rev() {
            if ranges.len() < MAX_LISTED && !ranges.contains(&range.start) {
                ranges.put(range.start, range.end);
                ranges.demote(&range.start);
            }
        }
    }

    /// How many reads there have been.
    pub fn count(&self) -> u64 {
        self.0.lock().count
    }

    /// The newest range comes last.
    pub fn ranges(&self) -> Vec<Range<u64>> {
        self.0.lock().ranges.iter().rev().map(|(&start, &end)| start..end).collect()
    }
}

impl ReadsByDisk {
    /// The disk counts as attached for as long as the result lives.
    pub fn open(&self, disk: Id) -> Arc<Reads> {
        let mut disks = self.0.lock();
        let found = disks.iter().position(|(id, _)| *id == disk).and_then(|at| disks.remove(at));
        let reads = found.map_or_else(|| Arc::new(Reads::new()), |(_, reads)| reads);
        disks.push_back((disk, reads.clone()));
        let is_detached = |(_, reads): &(Id, Arc<Reads>)| Arc::strong_count(reads) == 1;
        let mut excess =
            disks.iter().filter(|it| is_detached(it)).count().saturating_sub(DETACHED_DISKS);
        disks.retain(|it| {
            let goes = excess > 0 && is_detached(it);
            excess -= usize::from(goes);
            !goes
        });
        reads
    }

    pub fn find(&self, disk: Id) -> Option<Arc<Reads>> {
        self.0.lock().iter().find(|(id, _)| *id == disk).map(|(_, reads)| reads.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_are_joined_and_the_list_is_bounded() {
        let reads = Reads::new();
        [0..4, 4..8, 20..21, 2..3, 20..22].into_iter().for_each(|pages| reads.record(pages));
        reads.inherit(&[50..51, 2..9, 60..61]);
        assert_eq!(reads.ranges(), [50..51, 60..61, 0..8, 2..3, 20..22]);
        (100..100 + 2 * MAX_LISTED as u64).for_each(|step| reads.record(3 * step..3 * step + 1));
        assert!(reads.ranges().len() == MAX_LISTED && !reads.ranges().contains(&(0..8)));
    }

    #[test]
    fn only_the_oldest_detached_disks_are_forgotten() {
        let (disks, id) = (ReadsByDisk::default(), |number| Id([number; 16]));
        let _attached = disks.open(id(0));
        (1..100).for_each(|number| drop(disks.open(id(number))));
        assert_eq!(
            [0, 1, 40, 99].map(|it| disks.find(id(it)).is_some()),
            [true, false, true, true]
        );
    }
}
