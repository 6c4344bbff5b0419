//! One lock's share of the cache: a file of lines, and a file that says what is in each.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use mica_format::gc::Prefixes;
use mica_format::{FRAME_PAGES, Fields, Hash, PAGE_BYTES, crc32c, page_crcs};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::files::{File, Files, Wait};
use crate::pages::{ReadFault, read_checked};

pub const LINE_BYTES: u64 = FRAME_PAGES as u64 * PAGE_BYTES;
const RECORD_BYTES: usize = 128;
pub const BYTES_PER_LINE: u64 = LINE_BYTES + RECORD_BYTES as u64;
const VERSION: u32 = 1;
const GROWTH_PAUSE: Duration = Duration::from_secs(60);

pub struct Shard {
    data: Arc<dyn File>,
    records: Arc<dyn File>,
    capacity: u32,
    state: Mutex<State>,
}

struct State {
    lines: LruCache<Hash, Line>,
    free: Vec<u32>,
    /// The slots that the files have.
    slots: u32,
    next_stamp: u64,
    /// Lines begun before this stamp may have lost their slot to a shrink.
    shrunk_at: u64,
    grow_after: Option<Instant>,
    pinned: Arc<Prefixes>,
}

#[derive(Clone, Copy)]
struct Line {
    slot: u32,
    /// Tells this use of the slot from others, and orders lines by age after a restart.
    stamp: u64,
    crcs: [u32; FRAME_PAGES],
}

impl Line {
    fn encode(&self, id: &Hash) -> Vec<u8> {
        let mut record = [&VERSION.to_le_bytes()[..], &id.0, &self.stamp.to_le_bytes()].concat();
        record.extend(self.crcs.iter().flat_map(|crc| crc.to_le_bytes()));
        record.resize(RECORD_BYTES - 4, 0);
        record.extend(crc32c(&record).to_le_bytes());
        record
    }

    fn decode(slot: u32, record: &[u8]) -> Option<(Hash, Self)> {
        let (body, crc) = record.split_last_chunk()?;
        let mut fields = Fields(body);
        if u32::from_le_bytes(*crc) != crc32c(body) || fields.u32().ok()? != VERSION {
            return None;
        }
        let (id, stamp) = (Hash(fields.array().ok()?), fields.u64().ok()?);
        Some((id, Self { slot, stamp, crcs: std::array::from_fn(|_| fields.u32().unwrap_or(0)) }))
    }
}

impl State {
    /// Frees the slot of the line that was used longest ago. Pinned ones go round again.
    fn evict(&mut self) -> Option<u32> {
        for _ in 0..self.lines.len() {
            let id = *self.lines.peek_lru()?.0;
            if !self.pinned.contains(id.prefix()) {
                return self.lines.pop(&id).map(|line| line.slot);
            }
            self.lines.promote(&id);
        }
        None
    }
}

fn paths(dir: &Path, number: u64) -> [PathBuf; 2] {
    ["data", "index"].map(|suffix| dir.join(format!("frames-{number}.{suffix}")))
}

impl Shard {
    pub fn open(
        files: &dyn Files,
        dir: &Path,
        number: u64,
        capacity: u32,
        belongs: impl Fn(&Hash) -> bool,
    ) -> io::Result<Self> {
        let [data, records] = paths(dir, number).map(|path| files.open(&path));
        let (data, records) = (data?, records?);
        let slots = data.size()?.div_ceil(LINE_BYTES).min(capacity.into()) as u32;
        let stored = records.read_start(u64::from(slots) * RECORD_BYTES as u64).unwrap_or_default();
        let found = (0..)
            .zip(stored.chunks_exact(RECORD_BYTES))
            .filter_map(|(slot, record)| Line::decode(slot, record));
        let mut found: Vec<_> = found.filter(|(id, _)| belongs(id)).collect();
        found.sort_unstable_by_key(|(_, line)| line.stamp);

        let next_stamp = found.last().map_or(0, |(_, line)| line.stamp + 1);
        let mut lines = LruCache::unbounded();
        found.into_iter().for_each(|(id, line)| _ = lines.put(id, line));
        let state = State {
            lines,
            free: Vec::new(),
            slots,
            next_stamp,
            shrunk_at: 0,
            grow_after: None,
            pinned: Arc::default(),
        };
        let shard = Self { data, records, capacity, state: Mutex::new(state) };
        shard.shrink(|slots| slots);
        Ok(shard)
    }

    pub fn remove(files: &dyn Files, dir: &Path, number: u64) {
        paths(dir, number).iter().for_each(|path| _ = files.remove(path));
    }

    pub fn lines(&self) -> u64 {
        self.state.lock().lines.len() as u64
    }

    pub fn contains(&self, id: &Hash) -> bool {
        self.state.lock().lines.contains(id)
    }

    pub fn touch(&self, id: &Hash) -> bool {
        self.state.lock().lines.get(id).is_some()
    }

    pub fn lines_among(&self, frames: &Prefixes) -> u64 {
        // Searched outside the lock, which guests need.
        let here: Vec<_> = self.state.lock().lines.iter().map(|(id, _)| id.prefix()).collect();
        here.into_iter().filter(|&prefix| frames.contains(prefix)).count() as u64
    }

    pub fn set_pinned(&self, pinned: Arc<Prefixes>) {
        self.state.lock().pinned = pinned;
    }

    pub fn read(&self, id: &Hash, at: u64, buffer: &mut [u8], wait: Wait) -> bool {
        let Some(line) = self.state.lock().lines.get(id).copied() else { return false };
        let crc = |page: u64| line.crcs[page as usize % FRAME_PAGES];
        let read =
            read_checked(&*self.data, u64::from(line.slot) * LINE_BYTES + at, buffer, wait, crc);

        let mut state = self.state.lock();
        // A line that was evicted meanwhile may hold another disk's bytes, whatever their CRC.
        if state.lines.peek(id).is_none_or(|now| now.stamp != line.stamp) {
            return false;
        }
        if matches!(read, Err(ReadFault::Damaged | ReadFault::Io(_))) {
            state.lines.pop(id);
            state.free.push(line.slot);
        }
        read.is_ok()
    }

    pub fn insert(&self, id: &Hash, pages: &[u8]) {
        let Some((slot, stamp)) = self.reserve(id) else { return };
        let mut line = Line { slot, stamp, crcs: [0; FRAME_PAGES] };
        line.crcs.iter_mut().zip(page_crcs(pages)).for_each(|(slot, crc)| *slot = crc);
        let written = self.data.write(pages, u64::from(slot) * LINE_BYTES).and_then(|()| {
            self.records.write(&line.encode(id), u64::from(slot) * RECORD_BYTES as u64)
        });

        let mut state = self.state.lock();
        if stamp < state.shrunk_at {
            return;
        }
        let unused = if written.is_ok() { state.lines.put(*id, line) } else { Some(line) };
        state.free.extend(unused.map(|line| line.slot));
    }

    /// A slot that nobody else uses, unless the frame is here already or there is none.
    fn reserve(&self, id: &Hash) -> Option<(u32, u64)> {
        let mut state = self.state.lock();
        if state.lines.get(id).is_some() {
            return None;
        }
        let may_grow = state.slots < self.capacity
            && state.grow_after.is_none_or(|after| Instant::now() >= after);
        let slot = match state.free.pop() {
            Some(slot) => slot,
            None if may_grow => {
                state.slots += 1;
                state.slots - 1
            }
            None => state.evict()?,
        };
        state.next_stamp += 1;
        Some((slot, state.next_stamp - 1))
    }

    pub fn stop_growing(&self) {
        self.state.lock().grow_after = Some(Instant::now() + GROWTH_PAUSE);
    }

    pub fn prune(&self) {
        let end = {
            let State { lines, pinned, .. } = &mut *self.state.lock();
            let unpinned: Vec<_> = lines
                .iter()
                .map(|(id, _)| *id)
                .filter(|id| !pinned.contains(id.prefix()))
                .collect();
            unpinned.iter().for_each(|id| _ = lines.pop(id));
            lines.iter().map(|(_, line)| line.slot + 1).max().unwrap_or(0)
        };
        self.shrink(|slots| slots.min(end));
        let state = self.state.lock();
        for run in state.free.chunk_by(|&higher, &lower| higher == lower + 1) {
            let slots = u64::from(run[run.len() - 1])..u64::from(run[0]) + 1;
            self.records.punch(slots.start * RECORD_BYTES as u64..slots.end * RECORD_BYTES as u64);
            self.data.punch(slots.start * LINE_BYTES..slots.end * LINE_BYTES);
        }
    }

    /// Cuts the files down to `slots(their slots)`.
    pub fn shrink(&self, slots: impl Fn(u32) -> u32) {
        let mut state = self.state.lock();
        let slots = slots(state.slots);
        let gone: Vec<_> =
            state.lines.iter().filter(|(_, line)| line.slot >= slots).map(|(id, _)| *id).collect();
        gone.iter().for_each(|id| _ = state.lines.pop(id));
        let mut used = vec![false; slots as usize];
        state.lines.iter().for_each(|(_, line)| used[line.slot as usize] = true);
        state.free = (0..slots).rev().filter(|&slot| !used[slot as usize]).collect();
        (state.slots, state.shrunk_at) = (slots, state.next_stamp);
        for (file, bytes) in [(&self.records, RECORD_BYTES as u64), (&self.data, LINE_BYTES)] {
            if file.size().is_ok_and(|size| size > u64::from(slots) * bytes) {
                // The space then stays in use, and the lines in it are still checked.
                let _ = file.truncate(u64::from(slots) * bytes);
            }
        }
    }
}
