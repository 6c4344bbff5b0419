//! Flushing: one sync of the SSD, shared by all who wait, on a thread that serves no other disk.

use std::io;
use std::sync::Arc;

use mica_block::{FlushDone, IoError};
use mica_format::PAGE;
use mica_format::segment::Mark;
use mica_store::host::Work;

use super::Log;
use super::segment::Segment;
use super::tail::{Slot, Tail};

/// For a guest that flushes often, the active segment's file is filled this far ahead.
const FILL_AHEAD_BYTES: u64 = 1 << 20;
/// A guest flushes often if it does so after fewer entries than this.
const FEW_ENTRIES: u64 = 32;

struct Unsynced {
    slot: Slot,
    segment: Arc<Segment>,
    last_sequence: u64,
    mark: Mark,
}

impl Log {
    pub fn flush(self: &Arc<Self>, done: FlushDone) {
        let mut flushes = self.flushes.lock();
        flushes.waiting.push(done);
        if !std::mem::replace(&mut flushes.running, true) {
            drop(flushes);
            let log = self.clone();
            self.options.host.start(Work::Blocking, Box::new(move || log.serve_flushes()));
        }
    }

    fn serve_flushes(&self) {
        loop {
            let mut flushes = self.flushes.lock();
            let waiting = std::mem::take(&mut flushes.waiting);
            flushes.running = !waiting.is_empty();
            drop(flushes);
            if waiting.is_empty() {
                return;
            }
            let outcome = self.sync();
            waiting.into_iter().for_each(|done| done(outcome));
        }
    }

    pub fn is_synced(&self) -> bool {
        let tail = self.tail.lock();
        tail.synced >= tail.last_sequence
    }

    /// Seals the active segment of a log that is about to be closed.
    pub fn seal_active(&self) {
        self.seal(&mut self.tail.lock());
    }

    pub fn is_quick_to_sync(&self) -> bool {
        let tail = self.tail.lock();
        tail.last_sequence - tail.synced < FEW_ENTRIES && !self.syncing.is_locked()
    }

    /// Makes every entry so far survive a power cut. It waits for the SSD.
    pub fn sync(&self) -> Result<(), IoError> {
        let _one_at_a_time = self.syncing.lock();
        if self.failure().is_some() {
            return Err(IoError::Failed);
        }
        let mut tail = self.tail.lock();
        let sequence = tail.last_sequence;
        if tail.synced >= sequence {
            return Ok(());
        }
        let unsynced = self.begin_sync(&mut tail);
        let sync_folder = !std::mem::replace(&mut tail.folder_is_synced, true);
        drop(tail);

        if let Err(error) = self.sync_files(&unsynced, sync_folder) {
            self.fail(format!("a sync of the SSD failed ({error})"));
            return Err(IoError::Failed);
        }
        // A mark only tells corruption from a torn write, so it needs no sync, and may fail.
        let write_mark =
            |file: &Unsynced| self.marks.write(&file.mark.encode(), mark_at(file.slot)).is_ok();
        let marked: Vec<_> = unsynced.iter().map(write_mark).collect();

        let mut tail = self.tail.lock();
        tail.synced = tail.synced.max(sequence);
        for (file, marked) in unsynced.iter().zip(marked) {
            if let Some(held) = tail.held.get_mut(&file.slot) {
                held.synced = file.last_sequence;
                held.is_marked |= marked;
            }
        }
        Ok(())
    }

    /// Returns the segments to sync. From now on each stays until the entries that replace its own
    /// are synced too.
    fn begin_sync(&self, tail: &mut Tail) -> Vec<Unsynced> {
        self.recycle_unflushed(tail);
        if let Some(active) = &mut tail.active {
            // A torn rewrite of this block could otherwise destroy entries that were flushed.
            active.block = None;
        }
        if tail.last_sequence - tail.synced < FEW_ENTRIES {
            self.fill_ahead(tail);
        }
        let covered = tail.covered;
        let unsynced =
            tail.held.iter_mut().filter(|(_, held)| held.last_sequence > held.synced.max(covered));
        let to_sync = |(&slot, held): (&Slot, &mut super::tail::UsedSegment)| {
            held.is_flushed = true;
            let mark = Mark {
                nonce: held.segment.nonce,
                synced: held.recovered_to.unwrap_or(held.last_sequence),
            };
            Unsynced {
                slot,
                segment: held.segment.clone(),
                last_sequence: held.last_sequence,
                mark,
            }
        };
        unsynced.map(to_sync).collect()
    }

    /// A sync that has to allocate blocks also writes the filesystem's own metadata. So the file is
    /// filled with zeros, and one sync allocates for the next hundred.
    fn fill_ahead(&self, tail: &mut Tail) {
        let may_grow = self.options.budget().files_may_grow(|| tail.file_bytes());
        let Some(held) = tail.active.as_ref().and_then(|active| tail.held.get_mut(&active.slot))
        else {
            return;
        };
        let budget = self.options.budget();
        let end = (held.file_bytes + FILL_AHEAD_BYTES.min(held.end.into()))
            .min(budget.segment_bytes().into());
        if held.file_bytes > u64::from(held.end) + (16 << 10) || end <= held.file_bytes || !may_grow
        {
            return;
        }
        // One long write would give the page cache large folios, which each later flush dirties whole.
        let mut pages = (held.file_bytes..end).step_by(PAGE);
        if pages.all(|at| held.segment.file.write(&[0; PAGE], at).is_ok()) {
            self.grow(held, end);
        }
    }

    fn sync_files(&self, unsynced: &[Unsynced], sync_folder: bool) -> io::Result<()> {
        unsynced.iter().try_for_each(|file| file.segment.file.sync())?;
        if sync_folder { self.options.files.sync_dir(&self.options.dir) } else { Ok(()) }
    }
}

pub(super) fn mark_at(slot: Slot) -> u64 {
    u64::from(slot) * Mark::BYTES as u64
}
