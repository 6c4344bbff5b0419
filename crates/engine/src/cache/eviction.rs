//! Evicting adopted segments. They go whole, and the oldest goes first.

use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};

use mica_format::PAGE;
use mica_format::segment::FIRST_BLOCK_AT;
use parking_lot::{Mutex, MutexGuard};

use super::hit::Hit;
use super::record::Record;
use super::segments::SegmentName;
use super::shard::Shard;
use super::shards::Shards;
use super::space::{Evict, NoRoom};
use super::table::{Line, Slot};
use crate::files::Wait;

/// So many of the logs that were adopted from last are offered the files of evicted segments.
const MAX_RECYCLERS: usize = 16;
/// The lines that were read may fill this much of their segment's room. Any more replace older
/// lines, or one miss could have every segment copied before there is room for it.
const MAX_SAVED_PERCENT: usize = 75;

/// Takes the files of evicted segments, to write to them again.
pub trait Recycler: Send + Sync {
    fn wants(&self, file_bytes: u64) -> bool;
    /// Moves the file, which has no other name and no header.
    fn take(&self, from: &Path, file_bytes: u64) -> io::Result<()>;
}

/// Which lines are copied to ordinary slots before their segment goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Save {
    Nothing,
    Pinned,
    PinnedAndRead,
}

pub struct Evictor {
    shards: Arc<Shards>,
    /// This is held while segments are added or removed.
    changing: Mutex<()>,
    /// The latest comes first.
    recyclers: Mutex<Vec<Weak<dyn Recycler>>>,
}

impl Evictor {
    pub fn new(shards: Arc<Shards>) -> Self {
        Self { shards, changing: Mutex::default(), recyclers: Mutex::default() }
    }

    pub fn add_recycler(&self, recycler: Weak<dyn Recycler>) {
        let mut recyclers = self.recyclers.lock();
        recyclers.retain(|other| !other.ptr_eq(&recycler));
        recyclers.insert(0, recycler);
        recyclers.truncate(MAX_RECYCLERS);
    }

    /// No segment is evicted while the result lives.
    pub fn lock(&self) -> MutexGuard<'_, ()> {
        self.changing.lock()
    }

    /// Calls `insert` until it no longer asks for a segment to be evicted.
    pub fn with_room(&self, insert: impl Fn(Evict) -> Result<(), NoRoom>) {
        // Evicting a segment needs the whole index, for which no guest should wait after a restart.
        if !self.shards.iter().all(Shard::is_loaded) {
            let _ = insert(Evict::Lines);
            return;
        }
        let mut has_evicted = false;
        while insert(Evict::LinesOrSegment) == Err(NoRoom::SegmentIsNext) {
            let Some(oldest) = self.shards.segments.oldest() else { continue };
            // A guest may be waiting, so a line goes instead if a segment would take long.
            if (has_evicted || self.changing.is_locked()) && insert(Evict::Lines).is_ok() {
                return;
            }
            self.evict(oldest, Save::PinnedAndRead);
            has_evicted = true;
        }
    }

    /// Evicts lines and segments until the cache is within its size.
    pub fn balance(&self) {
        let Shards { segments, .. } = &*self.shards;
        while let Some(oldest) = segments.oldest()
            && self.shards.loaded().any(|shard| shard.yield_to_segments().is_err())
        {
            self.evict(oldest, Save::PinnedAndRead);
        }
    }

    /// Evicts the oldest segments for as long as no line has pages in them.
    pub fn drop_unused(&self) {
        loop {
            let changing = self.lock();
            let Some(oldest) = self.shards.segments.oldest() else { return };
            let uses =
                |shard: &Shard| shard.space().lines.adopted_up_to(oldest.number).next().is_some();
            if self.shards.loaded().any(uses) {
                return;
            }
            drop(changing);
            self.evict(oldest, Save::Nothing);
        }
    }

    pub fn prune(&self) {
        let (segments, end) = (&self.shards.segments, self.shards.segments.next_number());
        while let Some(oldest) = segments.oldest().filter(|it| it.number < end) {
            self.evict(oldest, Save::Pinned);
        }
    }

    pub fn halve(&self) {
        let segments = &self.shards.segments;
        segments.load();
        let half = segments.bytes() / 2;
        while let Some(oldest) = segments.oldest().filter(|_| segments.bytes() > half) {
            self.evict(oldest, Save::Nothing);
        }
    }

    /// It does nothing if someone else has evicted the segment meanwhile.
    fn evict(&self, oldest: SegmentName, save: Save) {
        let (changing, segments) = (self.lock(), &self.shards.segments);
        if segments.oldest() != Some(oldest) {
            return;
        }
        segments.remove(oldest, || {
            for shard in self.shards.loaded() {
                save_lines(shard, oldest.number, save);
                shard.forget_adopted(oldest.number);
            }
        });
        drop(changing);
        // The other evictions are meant to give space back.
        let recyclers = (save == Save::PinnedAndRead).then(|| self.recyclers.lock().clone());
        let mut recyclers = recyclers.iter().flatten().filter_map(Weak::upgrade);
        let recycler = recyclers.find(|recycler| recycler.wants(oldest.bytes));
        if recycler.is_none_or(|recycler| self.recycle(oldest, &*recycler).is_err()) {
            segments.delete(oldest);
        }
    }

    fn recycle(&self, name: SegmentName, recycler: &dyn Recycler) -> io::Result<()> {
        let segments = &self.shards.segments;
        let (files, path) =
            (segments.files.get().ok_or(io::ErrorKind::NotFound)?, segments.path(name));
        let file = files.open(&path)?;
        // Whoever has another name for the file may still need what is in it.
        if file.links()? != 1 || file.size()? != name.bytes {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        // With its old header, a log could take the old entries for its own after a restart.
        file.write(&[0; FIRST_BLOCK_AT as usize], 0).and_then(|()| file.sync())?;
        recycler.take(&path, name.bytes)
    }
}

/// Copies lines that have pages in the segments up to `number` to ordinary slots.
fn save_lines(shard: &Shard, number: u32, save: Save) {
    let (pinned, leaving): (_, Vec<(Slot, Line)>) = {
        let lines = &shard.space().lines;
        (lines.pinned.clone(), lines.adopted_up_to(number).collect())
    };
    let is_saved = |line: &Line| match save {
        Save::Nothing => false,
        Save::Pinned => pinned.contains(line.prefix),
        Save::PinnedAndRead => line.was_read() || pinned.contains(line.prefix),
    };
    let mut room = leaving.len() * MAX_SAVED_PERCENT / 100;
    let saved = leaving.into_iter().map(|(_, line)| line).filter(is_saved);
    let hits: Vec<_> =
        saved.filter_map(|it| shard.lookup_key(it.key(), None, 0, Wait::Yes)).collect();
    let mut pages = Vec::new();
    let read = |hit: &Hit, pages: &mut Vec<u8>, wait| {
        pages.resize(hit.record.pages.trailing_ones() as usize * PAGE, 0);
        hit.read(0, pages, wait).is_ok()
    };
    hits.iter().for_each(|hit| _ = read(hit, &mut pages, Wait::Later));
    for hit in &hits {
        if read(hit, &mut pages, Wait::Yes) {
            let is_pinned = pinned.contains(hit.record.id.prefix());
            let evict = if is_pinned || room > 0 { Evict::LastResort } else { Evict::Always };
            room = room.saturating_sub(1);
            let _ = shard.insert(Record { places: None, ..hit.record }, 0, &pages, false, evict);
        }
    }
}
