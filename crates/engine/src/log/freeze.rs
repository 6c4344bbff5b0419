//! Freezing the log at one instant for a checkpoint, while writes go on.

use std::collections::HashMap;
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use mica_store::Commit;

use super::tail::{Tail, UsedSegment};
use super::view::{self, Parts};
use super::{FrozenSegment, Index, Log, LogExtent};

/// Every write up to one instant. If this is dropped without a release, they become ordinary
/// unsaved writes again.
pub struct Frozen<'a> {
    log: &'a Log,
    sequence: u64,
}

/// A range of the disk that a frozen log has data or zeros for.
#[derive(Clone, Debug)]
pub struct DirtyRange {
    pub bytes: Range<u64>,
    pub is_zeros: bool,
    /// Orders writes from old to new: by their segment's first entry, and by their place in it.
    pub order: (u64, u32),
}

impl Log {
    pub fn freeze(&self) -> Frozen<'_> {
        self.freeze_locked(&mut self.tail.lock())
    }

    /// Freezes the logs at one instant. They must be in the order of their disks' names.
    pub fn freeze_together<'a>(logs: &[&'a Self]) -> Vec<Frozen<'a>> {
        let mut tails: Vec<_> = logs.iter().map(|log| log.tail.lock()).collect();
        logs.iter().zip(&mut tails).map(|(log, tail)| log.freeze_locked(tail)).collect()
    }

    fn freeze_locked(&self, tail: &mut Tail) -> Frozen<'_> {
        assert!(tail.frozen.is_none(), "one checkpoint runs at a time");
        self.begin_sharing(tail);
        tail.frozen = Some(tail.last_sequence);
        tail.observers.iter().for_each(|observer| observer.frozen(tail.last_sequence));
        self.change_view(tail, |view| view.frozen = take(&mut view.active));
        Frozen { log: self, sequence: tail.last_sequence }
    }

    /// Moves the log onto a newer root, and drops the writes that it covers. Taking a [`Commit`]
    /// ensures that no local data goes before the store has confirmed it.
    ///
    /// If the commit's freeze was given up, its writes are mixed with later ones by now. They
    /// stay, which is harmless: the log has the newest version of every byte that it has.
    pub fn release(&self, commit: &Commit) {
        self.release_to(commit.log_sequence(), Some(commit.head()));
    }

    fn release_to(&self, covered: u64, head: Option<&mica_store::Head>) {
        let mut tail = self.tail.lock();
        assert!(
            tail.frozen.is_none_or(|sequence| sequence == covered),
            "the commit is of this freeze"
        );
        // Such a commit is of the disk as it was before the rollback.
        if tail.layer.as_ref().is_some_and(|it| it.is_rollback && covered < it.sequence) {
            return;
        }
        let layer = tail.layer.take_if(|it| it.sequence <= covered);
        (tail.covered, tail.base) = (covered, head.map_or(tail.base, |head| head.id));
        tail.observers.iter().for_each(|observer| observer.released(covered));
        let saved = self.change_view(&tail, |view| {
            head.inspect(|head| view.base = Arc::new(head.contents.root.clone()));
            let all_is_saved = tail.last_sequence <= tail.covered;
            (take(&mut view.frozen), all_is_saved.then(|| take(&mut view.active)))
        });
        drop(tail);
        drop((saved, layer));
        self.reclaimable.notify_one();
        self.options.budget().room.notify_waiters();
    }
}

impl Frozen<'_> {
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    pub fn is_empty(&self) -> bool {
        self.log.view.read().frozen.since.is_none()
    }

    /// Drops the frozen writes, which a device has flushed or a mirror's owner has committed.
    pub fn release(self) {
        self.log.release_to(self.sequence, None);
    }

    /// They are in order from old to new.
    pub fn segments(&self) -> Vec<FrozenSegment> {
        self.log.segments_up_to(self.sequence)
    }

    /// The ranges are in the order of their offsets.
    pub fn ranges(&self) -> Vec<DirtyRange> {
        let first_entry = |held: &UsedSegment| (held.segment.nonce, held.first_sequence);
        let firsts: HashMap<_, _> = self.log.tail.lock().held.values().map(first_entry).collect();
        let mut ranges: Vec<DirtyRange> = Vec::new();
        loop {
            // This goes in steps, because writers wait while the index is read.
            let extents = self.extents(ranges.last().map_or(0, |it| it.bytes.end), 4096);
            if extents.is_empty() {
                return ranges;
            }
            ranges.extend(extents.into_iter().map(|(at, extent)| {
                let first = firsts.get(&extent.segment.nonce).copied().unwrap_or(0);
                let order = (first, extent.at.unwrap_or(0));
                DirtyRange { bytes: at..at + extent.len, is_zeros: extent.is_zeros(), order }
            }));
        }
    }

    /// Returns the first `limit` extents from `offset` on.
    pub fn extents(&self, offset: u64, limit: usize) -> Vec<(u64, LogExtent)> {
        self.log.view.read().frozen.index.within(offset..u64::MAX).take(limit).collect()
    }

    /// Appends the parts of `range` to `parts`.
    pub fn plan(&self, range: Range<u64>, parts: &mut Parts) {
        view::plan(&[&self.log.view.read().frozen.index], range, usize::MAX, parts);
    }

    /// Returns the frozen writes. It must not outlive the freeze, or no segment could be reused.
    pub fn index(&self) -> Index {
        self.log.view.read().frozen.index.share()
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let mut tail = self.log.tail.lock();
        tail.frozen = None;
        self.log.change_view(&tail, |view| {
            if view.frozen.since.is_some() {
                view.frozen.index.overlay(&view.active.index, tail.last_sequence);
                view.active = take(&mut view.frozen);
            }
        });
        self.log.reclaimable.notify_one();
    }
}
