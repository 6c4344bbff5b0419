//! A shard of the cache, with its own lock: a file of lines, and a file that says what is in each.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mica_format::{Hash, PAGE, PAGE_BYTES, page_crcs};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::time::Instant;

use super::lines::{Key, Line, Lines, RECORD_BYTES, TRANSIT};
use super::placement::{Keep, Placement};
use crate::files::{File, Files, Wait};
use crate::pages::{ReadFault, Run, read_checked};
use crate::policy::Classes;

const GROWTH_PAUSE: Duration = Duration::from_secs(60);

pub struct Shard {
    data: Arc<dyn File>,
    records: Arc<dyn File>,
    capacity: u32,
    line_bytes: u64,
    state: Mutex<State>,
}

/// Names one use of a place in the cache.
pub struct Lease {
    pub(super) key: Key,
    pub(super) stamp: u64,
}

struct State {
    lines: Lines,
    free: Vec<u32>,
    /// How many slots the files have.
    slots: u32,
    next_stamp: u64,
    /// A line that was reserved before this stamp may have lost its slot to a shrink.
    shrunk_at: u64,
    grow_after: Option<Instant>,
}

fn paths(dir: &Path, number: u64) -> [PathBuf; 2] {
    ["data", "index"].map(|suffix| dir.join(format!("frames-{number}.{suffix}")))
}

/// Returns a bit for each page of a line that `bytes` of the line touch.
fn page_mask(bytes: &Range<u64>) -> u16 {
    ((1u32 << bytes.end.div_ceil(PAGE_BYTES)) - (1 << (bytes.start / PAGE_BYTES))) as u16
}

impl Shard {
    pub fn open(
        files: &dyn Files,
        dir: &Path,
        number: u64,
        (capacity, line_bytes): (u32, u64),
        belongs: impl Fn(&Hash) -> bool,
    ) -> io::Result<Self> {
        let [data, records] = paths(dir, number).map(|path| files.open(&path));
        let (data, records) = (data?, records?);
        let slots = data.size()?.div_ceil(line_bytes).min(capacity.into()) as u32;
        let stored = records.read_start(u64::from(slots) * RECORD_BYTES as u64).unwrap_or_default();
        let found = (0..).zip(stored.chunks_exact(RECORD_BYTES)).filter_map(|(slot, record)| {
            Line::decode(slot, record, (line_bytes / PAGE_BYTES) as u8)
        });
        let mut found: Vec<_> = found.filter(|((id, _), _)| belongs(id)).collect();
        found.sort_unstable_by_key(|(_, line)| line.stamp);

        let next_stamp = found.last().map_or(0, |(_, line)| line.stamp + 1);
        let mut lines = Lines::new();
        found.into_iter().for_each(|(key, line)| _ = lines.put(key, line));
        let state =
            State { lines, free: Vec::new(), slots, next_stamp, shrunk_at: 0, grow_after: None };
        let shard = Self { data, records, capacity, line_bytes, state: Mutex::new(state) };
        shard.shrink(|slots| slots);
        Ok(shard)
    }

    pub fn remove(files: &dyn Files, dir: &Path, number: u64) {
        paths(dir, number).iter().for_each(|path| _ = files.remove(path));
    }

    /// Removing a line through this would leak its slot.
    pub fn lines(&self) -> MappedMutexGuard<'_, Lines> {
        MutexGuard::map(self.state.lock(), |state| &mut state.lines)
    }

    pub fn set_classes(&self, classes: &Classes) {
        self.lines().set_classes(classes, self.capacity);
    }

    /// Whether the line is cached with all pages that `bytes` of it touch.
    pub fn has(&self, key: &Key, bytes: &Range<u64>) -> bool {
        self.lines().peek(key).is_some_and(|line| page_mask(bytes) & !line.pages == 0)
    }

    pub fn locate(&self, key: &Key, bytes: &Range<u64>) -> Option<(Run, Lease)> {
        let line = self.lines().get(key).filter(|line| page_mask(bytes) & !line.pages == 0)?;
        let pages = mica_format::segment::pages_of(bytes.clone());
        let run = Run {
            file: self.data.clone(),
            at: u64::from(line.slot) * self.line_bytes + pages.start * PAGE_BYTES,
            crcs: line.crcs[pages.start as usize..pages.end as usize].into(),
        };
        Some((run, Lease { key: *key, stamp: line.stamp }))
    }

    pub fn read(&self, key: &Key, at: u64, buffer: &mut [u8], wait: Wait) -> bool {
        let wanted = page_mask(&(at..at + buffer.len() as u64));
        let Some(line) = self.lines().get(key).filter(|line| wanted & !line.pages == 0) else {
            return false;
        };
        let start = u64::from(line.slot) * self.line_bytes;
        let crc = |page: u64| line.crcs[(page - start / PAGE_BYTES) as usize];
        let read = read_checked(&*self.data, start + at, buffer, wait, crc);

        let mut state = self.state.lock();
        // A line that was evicted meanwhile may hold another disk's bytes, whatever their CRC.
        if state.lines.peek(key).is_none_or(|now| now.stamp != line.stamp) {
            return false;
        }
        if matches!(read, Err(ReadFault::Damaged | ReadFault::Io(_))) {
            state.lines.pop(key);
            state.free.push(line.slot);
        }
        read.is_ok()
    }

    /// Inserts a whole line of a store's frame, which never changes.
    pub fn insert(
        &self,
        key: &Key,
        pages: &[u8],
        ends_frame: bool,
        place: Placement,
        may_evict: bool,
    ) {
        if self.lines().get(key).is_none()
            && let Some(line) = self.reserve(place, may_evict)
        {
            let record = |line: &Line| Some(line.encode(key, (self.line_bytes / PAGE_BYTES) as u8));
            self.fill(key, Line { ends_frame, ..line }, 0, pages, record);
        }
    }

    /// Replaces pages of a device's line, which does not outlast the process. Only one caller at a
    /// time may change or forget pages of one line.
    pub fn change(&self, key: &Key, at: u64, pages: &[u8], place: Placement, may_evict: bool) {
        let old = {
            let state = &mut *self.state.lock();
            let touched = page_mask(&(at..at + pages.len() as u64));
            if place.keep != Keep::Yes
                && state.lines.peek(key).is_none_or(|line| line.pages & touched == 0)
            {
                return;
            }
            // While the line is out of the index, it is neither read nor evicted.
            state.lines.pop(key).map(|line| Line { stamp: state.stamp(), ..line })
        };
        if let Some(line) = old
            .or_else(|| (place.keep == Keep::Yes).then(|| self.reserve(place, may_evict)).flatten())
        {
            self.fill(key, line, at, pages, |_| old.is_none().then(|| vec![0; RECORD_BYTES]));
        }
    }

    pub fn forget(&self, key: &Key, bytes: &Range<u64>) {
        let mut state = self.state.lock();
        let Some(line) = state.lines.pop(key) else { return };
        match line.pages & !page_mask(bytes) {
            0 => state.free.push(line.slot),
            pages => _ = state.lines.put(*key, Line { pages, ..line }),
        }
    }

    pub fn forget_owner(&self, owner: u64) {
        let mut state = self.state.lock();
        let freed = state.lines.remove(|_, line| line.owner == owner);
        state.free.extend(freed);
    }

    fn fill(
        &self,
        key: &Key,
        mut line: Line,
        at: u64,
        pages: &[u8],
        record: impl Fn(&Line) -> Option<Vec<u8>>,
    ) {
        line.crcs[at as usize / PAGE..]
            .iter_mut()
            .zip(page_crcs(pages))
            .for_each(|(slot, crc)| *slot = crc);
        line.pages |= page_mask(&(at..at + pages.len() as u64));
        let slot = u64::from(line.slot);
        let written = self.data.write(pages, slot * self.line_bytes + at).and_then(|()| {
            record(&line)
                .map_or(Ok(()), |record| self.records.write(&record, slot * RECORD_BYTES as u64))
        });

        let mut state = self.state.lock();
        if line.stamp < state.shrunk_at {
            return;
        }
        let unused = if written.is_ok() { state.lines.put(*key, line) } else { Some(line) };
        state.free.extend(unused.map(|line| line.slot));
    }

    /// Returns an empty line, in a slot that nobody else uses.
    fn reserve(
        &self,
        Placement { class, owner, is_stream, .. }: Placement,
        may_evict: bool,
    ) -> Option<Line> {
        let mut state = self.state.lock();
        let class = if is_stream && state.lines.has_room_only_for_transit(self.capacity) {
            TRANSIT
        } else {
            class
        };
        let may_grow = state.slots < self.capacity
            && state.grow_after.is_none_or(|after| Instant::now() >= after);
        let slot = if state.lines.has_its_share(class) || (state.free.is_empty() && !may_grow) {
            may_evict.then(|| state.lines.evict_for(class))??
        } else {
            state.free.pop().unwrap_or_else(|| {
                state.slots += 1;
                state.slots - 1
            })
        };
        Some(Line { slot, stamp: state.stamp(), class, owner, ..Line::default() })
    }

    pub fn stop_growing(&self) {
        self.state.lock().grow_after = Some(Instant::now() + GROWTH_PAUSE);
    }

    pub fn prune(&self) {
        let end = {
            let mut lines = self.lines();
            let pinned = lines.pinned.clone();
            lines.remove(|(id, _), _| !pinned.contains(id.prefix()));
            lines.iter().map(|(_, line)| line.slot + 1).max().unwrap_or(0)
        };
        self.shrink(|slots| slots.min(end));
        let state = self.state.lock();
        for run in state.free.chunk_by(|&higher, &lower| higher == lower + 1) {
            let slots = u64::from(run[run.len() - 1])..u64::from(run[0]) + 1;
            self.records.punch(slots.start * RECORD_BYTES as u64..slots.end * RECORD_BYTES as u64);
            self.data.punch(slots.start * self.line_bytes..slots.end * self.line_bytes);
        }
    }

    /// Truncates the files. `slots` maps their present number of slots to the new one.
    pub fn shrink(&self, slots: impl Fn(u32) -> u32) {
        let mut state = self.state.lock();
        let slots = slots(state.slots);
        state.lines.remove(|_, line| line.slot >= slots);
        let mut used = vec![false; slots as usize];
        state.lines.iter().for_each(|(_, line)| used[line.slot as usize] = true);
        state.free = (0..slots).rev().filter(|&slot| !used[slot as usize]).collect();
        (state.slots, state.shrunk_at) = (slots, state.next_stamp);
        for (file, bytes) in [(&self.records, RECORD_BYTES as u64), (&self.data, self.line_bytes)] {
            if file.size().is_ok_and(|size| size > u64::from(slots) * bytes) {
                // If this fails, the space stays in use, and the lines in it are still checked.
                let _ = file.truncate(u64::from(slots) * bytes);
            }
        }
    }
}

impl State {
    fn stamp(&mut self) -> u64 {
        self.next_stamp += 1;
        self.next_stamp - 1
    }
}
