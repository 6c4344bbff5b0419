//! Holding the log still at one instant for a checkpoint, while writes go on.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use mica_store::Commit;

use super::view::{self, Parts};
use super::{Log, Piece};

/// Every write up to one instant. Dropped without a commit, they become ordinary writes again.
pub struct Frozen<'a> {
    log: &'a Log,
    sequence: u64,
}

impl Log {
    pub fn freeze(&self) -> Frozen<'_> {
        let mut tail = self.tail.lock();
        assert!(tail.frozen.is_none(), "one checkpoint runs at a time");
        tail.frozen = Some(tail.last_sequence);
        self.change_view(&tail, |view| view.frozen = take(&mut view.active));
        Frozen { log: self, sequence: tail.last_sequence }
    }

    /// Puts the log on a newer root. Only a commit that counts lets local data go.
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
        (tail.covered, tail.base) = (covered, head.map_or(tail.base, |head| head.id));
        let saved = self.change_view(&tail, |view| {
            head.inspect(|head| view.base = Arc::new(head.contents.root.clone()));
            let all_is_saved = tail.last_sequence <= tail.covered;
            (take(&mut view.frozen), all_is_saved.then(|| take(&mut view.active)))
        });
        drop(tail);
        drop(saved);
        self.untidy.notify_one();
        self.home.budget().room.notify_waiters();
    }
}

impl Frozen<'_> {
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Lets the writes go, which a device has flushed.
    pub fn release(self) {
        self.log.release_to(self.sequence, None);
    }

    /// Every piece's bytes, whether they are zeros, and what orders it by age.
    pub fn ranges(&self) -> Vec<(Range<u64>, bool, (u64, u32))> {
        let ages: std::collections::HashMap<_, _> = self
            .log
            .tail
            .lock()
            .held
            .values()
            .map(|held| (held.segment.nonce, held.first_sequence))
            .collect();
        let mut ranges: Vec<(Range<u64>, _, _)> = Vec::new();
        loop {
            // In steps, since writers wait meanwhile.
            let pieces = self.pieces(ranges.last().map_or(0, |(bytes, ..)| bytes.end), 4096);
            if pieces.is_empty() {
                return ranges;
            }
            ranges.extend(pieces.into_iter().map(|(at, piece)| {
                let age =
                    (ages.get(&piece.segment.nonce).copied().unwrap_or(0), piece.at.unwrap_or(0));
                (at..at + piece.len, piece.is_zeros(), age)
            }));
        }
    }

    /// The first `limit` pieces from `offset` on.
    pub fn pieces(&self, offset: u64, limit: usize) -> Vec<(u64, Piece)> {
        self.log.view.read().frozen.index.within(offset..u64::MAX).take(limit).collect()
    }

    /// Appends the parts of `range`.
    pub fn plan(&self, range: Range<u64>, parts: &mut Parts) {
        view::plan(&[&self.log.view.read().frozen.index], range, usize::MAX, parts);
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
        self.log.untidy.notify_one();
    }
}
