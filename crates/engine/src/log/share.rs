//! Sharing committed segments through hard links, and taking used files in return.
//!
//! The log never writes to a segment again once it has shared it. It deletes its own name for the
//! file when it would otherwise have kept a spare, so recovery sees nothing new.

use std::io;
use std::path::Path;
use std::sync::Arc;

use mica_format::PAGE_BYTES;
use mica_store::Commit;

use super::segment::Segment;
use super::tail::{Slot, Spare, Tail, UsedSegment};
use super::{Log, LogExtent};
use crate::files::File;

/// A file that is smaller than one in this many parts of a full segment is not worth a descriptor.
const MIN_SIZE_DIVISOR: u32 = 8;

/// A segment with entries of a freeze. The log keeps it for as long as this lives.
pub struct FrozenSegment {
    slot: Slot,
    segment: Arc<Segment>,
    pub file_bytes: u64,
    pub live_bytes: u64,
    pub can_be_shared: bool,
}

impl FrozenSegment {
    pub fn file(&self) -> Arc<dyn File> {
        self.segment.file.clone()
    }

    /// Tells the segment from the log's others.
    pub fn nonce(&self) -> u64 {
        self.segment.nonce
    }
}

impl LogExtent {
    /// Returns the nonce of the extent's segment, and the number of the page in it that holds the
    /// byte at this position of the extent.
    pub fn page_at(&self, position: u64) -> Option<(u64, u16)> {
        Some((self.segment.nonce, ((u64::from(self.at?) + position) / PAGE_BYTES).try_into().ok()?))
    }
}

impl Log {
    fn is_large(&self, held: &UsedSegment) -> bool {
        held.end >= self.budget().segment_bytes() / MIN_SIZE_DIVISOR
    }

    /// Ends the active segment at a freeze, so that neither it nor the next one is split between
    /// two commits. After a freeze that was given up, that would only waste room.
    pub(super) fn begin_sharing(&self, tail: &mut Tail) {
        let active = tail.active.as_ref().map(|active| &tail.held[&active.slot]);
        if tail.last_frozen <= tail.covered && active.is_some_and(|held| self.is_large(held)) {
            self.seal(tail);
        }
        (tail.last_frozen, tail.shared_since_freeze) = (tail.last_sequence, 0);
    }

    /// Returns the segments that hold live entries up to `sequence`, from old to new.
    pub(super) fn segments_up_to(&self, sequence: u64) -> Vec<FrozenSegment> {
        let tail = self.tail.lock();
        let is_frozen =
            |held: &UsedSegment| held.first_sequence <= sequence && held.live_bytes() > 0;
        let mut frozen: Vec<_> = tail.held.iter().filter(|(_, held)| is_frozen(held)).collect();
        frozen.sort_by_key(|(_, held)| held.first_sequence);
        let describe = |(&slot, held): (&Slot, &UsedSegment)| FrozenSegment {
            slot,
            segment: held.segment.clone(),
            file_bytes: held.file_bytes,
            live_bytes: held.live_bytes(),
            can_be_shared: self.is_large(held)
                && held.last_sequence <= sequence
                && tail.active.as_ref().is_none_or(|active| active.slot != slot)
                && !tail.shared.contains(&slot),
        };
        frozen.into_iter().map(describe).collect()
    }

    /// Gives a segment the name `to` as well. Taking a [`Commit`] ensures that the store has it.
    pub fn share(&self, frozen: &FrozenSegment, commit: &Commit, to: &Path) -> io::Result<()> {
        let (is_closed, tail) = (self.is_closed.read(), self.tail.lock());
        let is_committed = tail.held.get(&frozen.slot).is_some_and(|held| {
            Arc::ptr_eq(&held.segment, &frozen.segment)
                && held.last_sequence <= commit.log_sequence()
        });
        if *is_closed || !is_committed || !frozen.can_be_shared {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        // `frozen` keeps the segment from being reused until this has returned.
        drop(tail);
        self.options.files.link(&self.options.segment_path(frozen.slot), to)?;
        let mut tail = self.tail.lock();
        tail.shared.insert(frozen.slot);
        tail.shared_since_freeze += 1;
        Ok(())
    }

    /// Whether it has a use for another spare file of this size.
    pub fn wants_spare(&self, file_bytes: u64) -> bool {
        let (tail, budget) = (self.tail.lock(), self.budget());
        let full = u64::from(budget.segment_bytes());
        (full / 2..full + full / 8).contains(&file_bytes)
            && !tail.paused
            && tail.spare.len() < tail.max_spares()
            && budget.files_may_grow(|| tail.file_bytes())
    }

    /// Moves a file here as a spare. It must have no other name, and durably lack a header.
    pub fn take_spare(&self, from: &Path, file_bytes: u64) -> io::Result<()> {
        let (files, file) = (&self.options.files, self.options.files.open(from)?);
        let mut tail = self.tail.lock();
        // A paused log may be about to be erased, and nothing may appear in its folder then.
        let slot = (0..).find(|slot| !tail.taken_slots.contains(slot)).filter(|_| !tail.paused);
        let slot = slot.ok_or(io::ErrorKind::ResourceBusy)?;
        let path = self.options.segment_path(slot);
        files.rename(from, &path)?;
        tail.taken_slots.insert(slot);
        tail.folder_is_synced = false;
        drop(tail);

        // The old name must not come back after a power cut.
        let synced = from.parent().map_or(Ok(()), |folder| files.sync_dir(folder));
        let mut tail = self.tail.lock();
        // A log that was erased meanwhile has no slots, and its folder may be another log's by now.
        if !tail.taken_slots.contains(&slot) {
            return Ok(());
        }
        synced.inspect_err(|_| _ = files.remove(&path))?;
        tail.spare.push(Spare { slot, file, file_bytes });
        self.budget().spare_bytes.change(0, file_bytes);
        // An idle log has to delete it.
        self.reclaimable.notify_one();
        Ok(())
    }
}
