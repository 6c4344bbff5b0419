//! Reclaiming the space of entries that were saved or overwritten. It needs no backing.

use std::io;
use std::sync::Arc;

use mica_block::Change;
use mica_format::segment::Mark;
use parking_lot::MutexGuard;

use super::segment::Segment;
use super::sync::mark_at;
use super::tail::{Slot, Spare, Tail, UsedSegment};
use super::{Log, LogExtent};
use crate::files::Wait;

const SCAN_EXTENTS: usize = 4096;
/// At most this much is copied under one hold of the lock that writers need.
const COPY_BYTES: usize = 256 << 10;

impl Log {
    /// Frees what it can. With `idle` it also deletes the files that would serve further writes. It
    /// waits for the SSD, and returns whether another round is due.
    pub fn reclaim(&self, idle: bool) -> bool {
        // Only one round runs at a time, since only one can hold this kind of lock.
        let is_closed = self.is_closed.upgradable_read();
        if *is_closed {
            return false;
        }
        let starved = self.options.budget().is_starved();
        let reclaim = || {
            self.drop_segments(idle || starved)?;
            let wasteful = self.is_wasteful(starved);
            let moved = wasteful && !self.sync_to_drop()? && self.empty_sparse_segments(starved);
            if moved {
                self.sync_to_drop()?;
                self.drop_segments(false)?;
            }
            self.delete_spares(idle || starved)?;
            io::Result::Ok(moved)
        };
        let again = reclaim().inspect_err(|error| {
            tracing::warn!("cannot reclaim {}: {error}", self.options.dir.display())
        });
        self.options.budget().room.notify_waiters();
        again.unwrap_or(false)
    }

    /// Drops the segments that a release has left dead, without waiting for the next round.
    pub fn drop_released(&self) {
        let is_closed = self.is_closed.read();
        if *is_closed {
            return;
        }
        // That round reports an error.
        let _ = self.drop_segments(false);
        self.options.budget().room.notify_waiters();
    }

    /// A dead segment that no flush has covered can be used again at once, without a sync.
    pub(super) fn recycle_unflushed(&self, tail: &mut Tail) {
        let is_reusable = |slot: &Slot, held: &mut UsedSegment| {
            !held.is_flushed && held.is_dead() && !tail.shared.contains(slot)
        };
        for (slot, held) in tail.held.extract_if(.., is_reusable) {
            tail.spare.push(self.to_spare(slot, &held));
        }
    }

    fn to_spare(&self, slot: Slot, held: &UsedSegment) -> Spare {
        self.options.budget().held_bytes.change(held.file_bytes, 0);
        self.options.budget().spare_bytes.change(0, held.file_bytes);
        Spare { slot, file: held.segment.file.clone(), file_bytes: held.file_bytes }
    }

    fn drop_segments(&self, active_too: bool) -> io::Result<()> {
        let no_new_marks = self.syncing.lock();
        let mut tail = self.tail.lock();
        if active_too
            && tail.active.as_ref().is_some_and(|active| tail.held[&active.slot].live_bytes() == 0)
        {
            tail.active = None;
        }
        let droppable = tail.held.iter().filter(|(_, held)| tail.can_drop(held));
        let droppable: Vec<_> =
            droppable.map(|(&slot, held)| (slot, held.is_marked, held.segment.clone())).collect();
        drop(tail);

        // A mark that outlived its segment would make a restart think that the segment was lost.
        let mut marked = droppable.iter().filter(|(_, marked, _)| *marked).peekable();
        if marked.peek().is_some() {
            marked
                .try_for_each(|(slot, ..)| self.marks.write(&[0; Mark::BYTES], mark_at(*slot)))?;
            self.marks
                .sync()
                .inspect_err(|error| self.fail(format!("a sync of the SSD failed ({error})")))?;
        }
        let mut tail = self.tail.lock();
        let mut read_only = Vec::new();
        for (slot, ..) in droppable {
            let Some(held) = tail.held.remove(&slot) else { continue };
            let is_shared = tail.shared.remove(&slot);
            let is_reusable = held.recovered_to.is_none() && !is_shared;
            let spares = if is_reusable { &mut tail.spare } else { &mut read_only };
            spares.push(self.to_spare(slot, &held));
        }
        drop(no_new_marks);
        self.delete(tail, read_only)
    }

    fn delete_spares(&self, all: bool) -> io::Result<()> {
        let mut tail = self.tail.lock();
        let excess = tail.spare.len().saturating_sub(if all { 0 } else { tail.max_spares() });
        let spares: Vec<_> = tail.spare.drain(..excess).collect();
        self.delete(tail, spares)
    }

    fn delete(&self, tail: MutexGuard<Tail>, spares: Vec<Spare>) -> io::Result<()> {
        self.options.budget().spare_bytes.change(spares.iter().map(|it| it.file_bytes).sum(), 0);
        drop(tail);
        for spare in spares {
            self.options.files.remove(&self.options.segment_path(spare.slot))?;
            self.tail.lock().taken_slots.remove(&spare.slot);
        }
        Ok(())
    }

    /// The log may take twice the room of what is live in it, and less when room is short.
    fn is_wasteful(&self, starved: bool) -> bool {
        let tail = self.tail.lock();
        let own = || tail.held.values().filter(|held| !held.is_in_layer());
        let used: u64 = own().map(|held| u64::from(held.end)).sum();
        let live: u64 = own().map(UsedSegment::live_bytes).sum();
        let segment_bytes = u64::from(self.options.budget().segment_bytes());
        if starved { used > live + live / 2 } else { used > 2 * live + 2 * segment_bytes }
    }

    /// Syncs if dead segments wait only for that, and says whether there were any.
    fn sync_to_drop(&self) -> io::Result<bool> {
        let any = self.tail.lock().held.values().any(|held| held.is_flushed && held.is_dead());
        if any && self.sync().is_ok() {
            self.drop_segments(false)?;
        }
        Ok(any)
    }

    /// Copies what is live in the emptiest segments to the active segment, and says whether it emptied any.
    fn empty_sparse_segments(&self, starved: bool) -> bool {
        let victims = self.sparsest(if starved { 66 } else { 50 });
        let is_victim =
            |extent: &LogExtent| victims.iter().any(|victim| Arc::ptr_eq(victim, &extent.segment));
        let mut from = Some(0).filter(|_| !victims.is_empty());
        let mut buffer = Vec::new();
        while let Some(offset) = from {
            let mut extents: Vec<_> =
                self.view.read().active.index.within(offset..u64::MAX).take(SCAN_EXTENTS).collect();
            from = extents.last().map(|(offset, extent)| offset + extent.len);
            extents.retain(|(_, extent)| is_victim(extent));
            let mut rest = &extents[..];
            while !rest.is_empty() {
                let Some(copied) = self.copy_some(rest, &mut buffer) else { return false };
                rest = &rest[copied..];
            }
        }
        victims.iter().any(|victim| Arc::strong_count(victim) == 2)
    }

    fn sparsest(&self, max_percent: u64) -> Vec<Arc<Segment>> {
        let tail = self.tail.lock();
        let percent = |held: &UsedSegment| held.live_bytes() * 100 / u64::from(held.end);
        let is_active = |slot: Slot| tail.active.as_ref().is_some_and(|active| active.slot == slot);
        let movable = |&(&slot, held): &(&Slot, &UsedSegment)| {
            !is_active(slot)
                && !held.is_stuck
                && !held.is_in_layer()
                && !held.is_dead()
                && tail.frozen.is_none_or(|frozen| held.first_sequence > frozen)
        };
        let sparse = tail
            .held
            .iter()
            .filter(movable)
            .map(|(_, held)| held)
            .filter(|held| percent(held) <= max_percent);
        let mut sparse: Vec<_> = sparse.collect();
        sparse.sort_by_key(|held| percent(held));
        sparse
            .iter()
            .take((tail.held.len() / 8).clamp(1, 8))
            .map(|held| held.segment.clone())
            .collect()
    }

    /// Writes the first few `extents` again, as the guest might have. Returns how many it dealt
    /// with, or `None` if the log takes no writes now.
    fn copy_some(&self, extents: &[(u64, LogExtent)], buffer: &mut Vec<u8>) -> Option<usize> {
        buffer.clear();
        let mut read = Vec::new();
        for (offset, extent) in extents {
            let start = buffer.len();
            buffer.resize(start + if extent.is_zeros() { 0 } else { extent.len as usize }, 0);
            read.push((
                *offset,
                extent,
                extent.read(&mut buffer[start..], Wait::Yes).ok().map(|()| start),
            ));
            if buffer.len() >= COPY_BYTES {
                break;
            }
        }

        let mut tail = self.tail.lock();
        let mut changes = Vec::new();
        for &(offset, extent, start) in &read {
            let Some(start) = start else {
                let holder =
                    tail.held.values_mut().find(|held| Arc::ptr_eq(&held.segment, &extent.segment));
                holder.into_iter().for_each(|held| held.is_stuck = true);
                continue;
            };
            // Only what no write or freeze has touched since the read is copied. The old segment
            // takes no new entries, so whatever the index still has of it here is from this extent.
            let view = self.view.read();
            let untouched = view
                .active
                .index
                .within(offset..offset + extent.len)
                .filter(|(_, now)| Arc::ptr_eq(&now.segment, &extent.segment));
            changes.extend(untouched.map(|(at, now)| match now.is_zeros() {
                true => Change::zero(at, now.len),
                false => {
                    Change::write(at, &buffer[start + (at - offset) as usize..][..now.len as usize])
                }
            }));
        }
        self.append_locked(&mut tail, &changes, false).ok().map(|()| read.len())
    }
}
