//! A shard of the cache, which keeps its files and what memory knows of them in step.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use mica_format::{Hash, PAGE, PAGE_BYTES, page_crcs};
use parking_lot::{Mutex, MutexGuard, RwLock};

use super::counters::{Totals, Versions};
use super::groups::Origin;
use super::hit::{Hit, Lease};
use super::lines::{Lines, Victim};
use super::load::{Stored, StoredLine};
use super::recent::{RECENT_RECORDS, Recent};
use super::record::{Record, TRANSIT};
use super::segments::Segments;
use super::shape::Shape;
use super::shard_files::ShardFiles;
use super::slots::Slots;
use super::space::{Evict, NoRoom, Space};
use super::table::{ADOPTED, Key, Line, Slot};
use crate::files::Wait;
use crate::pages::ReadFault;

/// A scan takes the lock that guests need for this many slots at a time.
const SCAN_SLOTS: u32 = 1024;

/// Locks are taken in the order of their fields. Whoever changes a shard has to load it first.
pub struct Shard {
    number: usize,
    shape: Shape,
    files: ShardFiles,
    segments: Arc<Segments>,
    totals: Arc<Totals>,
    versions: Arc<Versions>,
    /// What the shard counts as in the totals until it is loaded.
    estimated_lines: u64,
    is_loaded: AtomicBool,
    /// Whether it was loaded with lines whose home is now another shard.
    has_strays: AtomicBool,
    /// Whoever has taken a slot, and has not put it back yet, holds this for reading. Loading and
    /// truncating hold it for writing.
    layout: RwLock<()>,
    /// Until the shard is loaded, this has the digests that devices' lines must have to be kept.
    expected: Mutex<BTreeMap<u64, u64>>,
    space: Mutex<Space>,
}

/// Returns a bit for each page of a line that `bytes` of the line touch.
pub fn page_mask(bytes: &Range<u64>) -> u16 {
    ((1u32 << bytes.end.div_ceil(PAGE_BYTES)) - (1 << (bytes.start / PAGE_BYTES))) as u16
}

/// Loading, and lookups.
impl Shard {
    pub fn new(
        number: usize,
        shape: Shape,
        files: ShardFiles,
        segments: Arc<Segments>,
        totals: Arc<Totals>,
    ) -> Self {
        let (versions, recent) = (Arc::new(Versions::new()), RECENT_RECORDS / shape.shards);
        let recent = Recent::new(recent.min(2 * u64::from(shape.shard_lines)));
        let lines = Lines::new(recent, totals.clone(), versions.clone());
        let estimated_lines = files.data_slots().min(shape.shard_lines).into();
        totals.lines.fetch_add(estimated_lines, Relaxed);
        Self {
            number,
            shape,
            files,
            segments,
            totals,
            versions,
            estimated_lines,
            is_loaded: false.into(),
            has_strays: false.into(),
            layout: RwLock::default(),
            expected: Mutex::default(),
            space: Mutex::new(Space::new(lines, shape.shard_lines)),
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.is_loaded.load(Acquire)
    }

    pub fn has_strays(&self) -> bool {
        self.has_strays.load(Relaxed)
    }

    /// Reads the shard's index, if nobody has done so yet.
    pub fn load(&self) {
        if self.is_loaded() {
            return;
        }
        self.segments.load();
        let _alone = self.layout.write();
        if self.is_loaded() {
            return;
        }
        let stored = Stored::read(&self.files, &self.segments, self.shape.shard_lines);
        let (mut expected, mut space) = (self.expected.lock(), self.space.lock());
        let mut dropped = Vec::new();
        self.totals.lines.fetch_sub(self.estimated_lines, Relaxed);
        for StoredLine { slot, line, origin, .. } in stored.lines {
            let is_stray = self.shape.home(line.prefix) != self.number;
            let is_valid = match origin.is_of_device {
                true => expected.get(&origin.owner) == stored.digests.get(&origin.owner),
                false => {
                    !is_stray || self.shape.former_homes(line.prefix).any(|it| it == self.number)
                }
            };
            self.has_strays.fetch_or(is_stray && is_valid, Relaxed);
            dropped.extend(if is_valid { space.lines.put(slot, line, origin) } else { Some(slot) });
        }
        (space.slots.count, space.adopted_slots.count) = (stored.slots, stored.adopted_slots);
        space.next_stamp = stored.next_stamp;
        for slot in (0..stored.slots).chain(ADOPTED..ADOPTED + stored.adopted_slots) {
            if space.lines.at(slot).is_none() {
                space.free(slot);
            }
        }
        expected.clear();
        drop((expected, space));
        self.files.clear_records(&mut dropped);
        self.files.truncate(stored.slots);
        self.is_loaded.store(true, Release);
    }

    /// Removing a line through this would leak its slot.
    pub fn space(&self) -> MutexGuard<'_, Space> {
        self.space.lock()
    }

    /// Finds a line that has the `wanted` pages, and marks it as recently used. With
    /// [`Wait::Later`], its record may lack the CRCs.
    pub fn lookup(&self, id: &Hash, part: u8, wanted: u16, wait: Wait) -> Option<Hit<'_>> {
        self.lookup_key(Key::of(id, part), Some(id), wanted, wait)
    }

    /// Without an `id`, it finds the line of any frame with that key.
    pub fn lookup_key(
        &self,
        key: Key,
        id: Option<&Hash>,
        wanted: u16,
        wait: Wait,
    ) -> Option<Hit<'_>> {
        let mut space = self.space.lock();
        let (slot, line) = space.lines.get(key).filter(|(_, line)| wanted & !line.pages == 0)?;
        let lease = Lease { shard: self.number as u32, slot, version: self.versions.get(slot) };
        let recent = space.lines.recent.get(slot).copied();
        drop(space);

        let record = match (recent, id) {
            (Some(record), _) => Ok(record),
            (None, Some(id)) if wait == Wait::Later && slot < ADOPTED => {
                Ok(Record::new(*id, key.part, 0, 0))
            }
            (None, _) => self.read_record(slot, line, wait).inspect(|&record| {
                let mut space = self.space.lock();
                if self.is_current(&lease) {
                    space.lines.recent.insert(slot, record);
                }
            }),
        };
        let Some(record) = record.ok().filter(|it| id.is_none_or(|id| *id == it.id)) else {
            if wait == Wait::Yes {
                self.discard(&lease);
            }
            return None;
        };
        let data_at = u64::from(slot) * self.shape.line_bytes;
        Some(Hit { record, lease, data: &self.files.data, data_at, segments: &self.segments })
    }

    fn read_record(&self, slot: Slot, line: Line, wait: Wait) -> Result<Record, ReadFault> {
        let record = self.files.read_record(slot, wait)?;
        if line.matches(&record) { Ok(record) } else { Err(ReadFault::Damaged) }
    }

    pub fn is_current(&self, lease: &Lease) -> bool {
        self.versions.get(lease.slot) == lease.version
    }

    /// Has the shard keep a device's lines when it is loaded, if they have this digest.
    pub fn expect(&self, owner: u64, digest: u64) {
        if !self.is_loaded() {
            self.expected.lock().insert(owner, digest);
        }
    }

    pub fn digest(&self, owner: u64) -> u64 {
        let (expected, space) = (self.expected.lock(), self.space.lock());
        let digests = space.lines.groups.of(Some(owner)).map(|group| group.digest);
        expected.get(&owner).copied().unwrap_or_else(|| digests.fold(0, u64::wrapping_add))
    }
}

/// Adding and changing lines.
impl Shard {
    /// Adds a line that has `pages` from byte `at` on.
    pub fn insert(
        &self,
        mut record: Record,
        at: u64,
        pages: &[u8],
        is_stream: bool,
        evict: Evict,
    ) -> Result<(), NoRoom> {
        let (_layout, adopted) = (self.layout.read(), self.segments.share());
        let mut space = self.space.lock();
        if is_stream && space.lines.has_room_only_for_transit(self.shape.shard_lines, adopted) {
            record.class = TRANSIT;
        }
        let slot = space.reserve(record.class, adopted, evict)?;
        record.stamp = space.stamp();
        drop(space);
        self.totals.advance(1);
        self.fill(slot, record, at, pages);
        Ok(())
    }

    /// Adds a line whose pages are in segments. None of those may be older than the first segment
    /// of a line that was added earlier.
    pub fn insert_adopted(&self, record: Record) {
        let _layout = self.layout.read();
        let slot = self.space.lock().reserve_adopted();
        slot.into_iter().for_each(|slot| self.fill(slot, record, 0, &[]));
    }

    /// Changes a device's line: it drops the pages in `dropped`, and adds `pages` from byte `at`
    /// on. It does nothing, and returns false, unless the line has one of the pages in `needed`.
    /// Only one caller at a time may change a line.
    pub fn change(&self, empty: Record, needed: u16, dropped: u16, at: u64, pages: &[u8]) -> bool {
        let _layout = self.layout.read();
        let mut space = self.space.lock();
        let found = space.lines.peek(Key::of(&empty.id, empty.part));
        let Some((slot, line)) =
            found.filter(|(slot, it)| *slot < ADOPTED && it.pages & needed != 0)
        else {
            return false;
        };
        let (recent, stamp) = (space.lines.recent.get(slot).copied(), space.stamp());
        // While the line is out of the table, it is neither read nor evicted.
        space.lines.remove(slot);
        drop(space);
        let old = recent.or_else(|| self.read_record(slot, line, Wait::Yes).ok());
        let old = old.filter(|old| old.id == empty.id).unwrap_or(empty);
        self.fill(slot, Record { stamp, pages: old.pages & !dropped, ..old }, at, pages);
        true
    }

    fn fill(&self, slot: Slot, mut record: Record, at: u64, pages: &[u8]) {
        record.add_pages(at as usize / PAGE, page_crcs(pages));
        let mut unused = Some(slot);
        if record.pages != 0 && self.files.write(slot, &record, at, pages).is_ok() {
            let lines = &mut self.space.lock().lines;
            unused = lines.put(slot, Line::new(&record, self.totals.now()), Origin::of(&record));
            // The next change of the line will need its record.
            if record.is_of_device && unused != Some(slot) {
                lines.recent.insert(slot, record);
            }
        }
        self.release(unused.as_mut_slice());
    }

    /// Puts back slots that have no line.
    fn release(&self, slots: &mut [Slot]) {
        self.files.clear_records(slots);
        for some in slots.chunks(SCAN_SLOTS as usize) {
            let mut space = self.space.lock();
            some.iter().for_each(|&slot| space.free(slot));
        }
    }
}

/// Removing lines, and giving space back.
impl Shard {
    /// Drops a damaged line, unless its slot has changed since `lease`.
    pub fn discard(&self, lease: &Lease) {
        let _layout = self.layout.read();
        let mut space = self.space.lock();
        if self.is_current(lease) {
            space.lines.remove(lease.slot);
            drop(space);
            self.release(&mut [lease.slot]);
        }
    }

    /// Removes ordinary lines from slot `first` on, and returns their slots.
    fn remove_where(&self, first: Slot, is_gone: impl Fn(&Lines, Line) -> bool) -> Vec<Slot> {
        let (mut removed, end) = (Vec::new(), self.space.lock().slots.count);
        for start in (first..end).step_by(SCAN_SLOTS as usize) {
            let lines = &mut self.space.lock().lines;
            for slot in start..end.min(start + SCAN_SLOTS) {
                if lines.at(slot).is_some_and(|line| is_gone(lines, line)) {
                    lines.remove(slot);
                    removed.push(slot);
                }
            }
        }
        removed
    }

    /// This needs no loading.
    pub fn forget_owner(&self, owner: u64) {
        self.expected.lock().remove(&owner);
        if self.space.lock().lines.groups.of(Some(owner)).next().is_some() {
            let _layout = self.layout.read();
            let is_own = |lines: &Lines, line| lines.groups.origin(line).owner == owner;
            self.release(&mut self.remove_where(0, is_own));
        }
    }

    /// Drops the adopted lines that have pages in the segments up to `number`.
    pub fn forget_adopted(&self, number: u32) {
        let mut space = self.space.lock();
        let leaving: Vec<_> = space.lines.adopted_up_to(number).collect();
        for (slot, _) in leaving {
            space.lines.remove(slot);
            space.free(slot);
        }
        let is_empty = |slots: &Slots| slots.count > 0 && slots.in_use() == 0;
        if is_empty(&space.adopted_slots) {
            drop(space);
            let _alone = self.layout.write();
            let mut space = self.space.lock();
            if is_empty(&space.adopted_slots) {
                space.adopted_slots = Slots::default();
                drop(space);
                self.files.clear_adopted();
            }
        }
    }

    /// Evicts lines and frees their space, until there is room for the segments.
    pub fn yield_to_segments(&self) -> Result<(), NoRoom> {
        let (_layout, adopted) = (self.layout.read(), self.segments.share());
        let mut evicted = Vec::new();
        let last = loop {
            match self.space.lock().evict_excess(adopted) {
                Some(Victim::Line(slot)) => evicted.push(slot),
                last => break last,
            }
        };
        self.release(&mut evicted);
        if last == Some(Victim::Segment) {
            return Err(NoRoom::SegmentIsNext);
        }
        self.punch_down_to(self.shape.shard_lines.saturating_sub(adopted.slots));
        Ok(())
    }

    /// Gives the space of free slots back, until only `allocated` slots have any.
    fn punch_down_to(&self, allocated: u32) {
        loop {
            let mut space = self.space.lock();
            let excess = space.slots.allocated().saturating_sub(allocated).min(SCAN_SLOTS);
            let holes: Vec<_> = (0..excess).map_while(|_| space.slots.free.pop()).collect();
            drop(space);
            if holes.is_empty() {
                return;
            }
            self.files.punch(&holes);
            let mut space = self.space.lock();
            holes.into_iter().for_each(|slot| space.slots.holes.insert(slot));
        }
    }

    /// Drops the ordinary lines that are not pinned.
    pub fn prune(&self) {
        let _alone = self.layout.write();
        let removed = self.remove_where(0, |lines, line| !lines.pinned.contains(line.prefix));
        let mut space = self.space.lock();
        removed.into_iter().for_each(|slot| space.free(slot));
        let last = (0..space.slots.count).rfind(|&slot| space.lines.at(slot).is_some());
        drop(space);
        self.truncate(last.map_or(0, |last| last + 1));
        self.punch_down_to(0);
    }

    /// Gives the upper half of the files back.
    pub fn halve(&self) {
        let _alone = self.layout.write();
        let slots = self.space.lock().slots.count / 2;
        self.remove_where(slots, |_, _| true);
        self.truncate(slots);
    }

    fn truncate(&self, slots: u32) {
        self.space.lock().slots.truncate(slots);
        self.files.truncate(slots);
    }
}
