//! The lines of a shard, by class and by their last use, and which of them is evicted next.

use std::cmp::Reverse;
use std::sync::Arc;

use lru::LruCache;
use mica_format::gc::Prefixes;
use mica_format::{FRAME_PAGES, Fields, Hash, PAGE_BYTES, crc32c};

use crate::policy::{Classes, MAX_CLASSES};

pub const FRAME_BYTES: u64 = FRAME_PAGES as u64 * PAGE_BYTES;
pub const RECORD_BYTES: usize = 128;
const VERSION: u32 = 1;
/// The class of data that only passes through the cache, such as the read-ahead of a stream.
pub const TRANSIT: u8 = MAX_CLASSES as u8;
const TRANSIT_PERCENT: u8 = 12;

/// The id of a frame, and the number of a line within that frame.
pub type Key = (Hash, u8);

#[derive(Clone, Copy, Default)]
pub struct Line {
    pub slot: u32,
    /// Tells this use of the slot from others, and orders lines by age after a restart.
    pub stamp: u64,
    pub crcs: [u32; FRAME_PAGES],
    /// A bit for each page that it has.
    pub pages: u16,
    pub ends_frame: bool,
    pub class: u8,
    /// The disk that brought it.
    pub owner: u64,
    /// When it was last used, by the clock of [`Lines`].
    pub used: u64,
}

impl Line {
    pub fn encode(&self, (id, part): &Key, line_pages: u8) -> Vec<u8> {
        let mut record = [&VERSION.to_le_bytes()[..], &id.0, &self.stamp.to_le_bytes()].concat();
        record.extend(self.crcs.iter().flat_map(|crc| crc.to_le_bytes()));
        record.extend([line_pages, *part, self.ends_frame.into(), self.class]);
        record.extend(self.owner.to_le_bytes());
        record.extend(u32::from(self.pages).to_le_bytes());
        record.extend(crc32c(&record).to_le_bytes());
        record
    }

    pub fn decode(slot: u32, record: &[u8], line_pages: u8) -> Option<(Key, Self)> {
        let (body, crc) = record.split_last_chunk()?;
        let mut fields = Fields(body);
        if u32::from_le_bytes(*crc) != crc32c(body) || fields.u32().ok()? != VERSION {
            return None;
        }
        let (id, stamp) = (Hash(fields.array().ok()?), fields.u64().ok()?);
        let crcs = std::array::from_fn(|_| fields.u32().unwrap_or(0));
        let [written_with, part, ends_frame, class] = fields.array().ok()?;
        let (owner, pages) = (fields.u64().ok()?, fields.u32().ok()? as u16);
        let line =
            Self { slot, stamp, crcs, pages, ends_frame: ends_frame != 0, class, owner, used: 0 };
        (written_with == line_pages && class <= TRANSIT).then_some(((id, part), line))
    }
}

pub struct Lines {
    /// There is one queue for each class.
    queues: Vec<Queue>,
    clock: u64,
    /// These frames are never evicted, whatever their class.
    pub pinned: Arc<Prefixes>,
}

struct Queue {
    lines: LruCache<Key, Line>,
    priority: Option<u8>,
    max_lines: usize,
}

impl Lines {
    pub fn new() -> Self {
        let queue = |_| Queue { lines: LruCache::unbounded(), priority: None, max_lines: 0 };
        Self { queues: (0..=TRANSIT).map(queue).collect(), clock: 0, pinned: Arc::default() }
    }

    /// The lines of a class that is gone are evicted first.
    pub fn set_classes(&mut self, classes: &Classes, capacity: u32) {
        let mut set = |id: u8, priority, percent: u8| {
            let queue = &mut self.queues[usize::from(id)];
            (queue.priority, queue.max_lines) =
                (priority, (capacity as usize * usize::from(percent)).div_ceil(100));
        };
        (0..TRANSIT).for_each(|id| set(id, None, 0));
        classes.all().iter().for_each(|class| set(class.id, class.priority, class.share_percent));
        set(TRANSIT, classes.all()[0].priority.or(Some(u8::MAX)), TRANSIT_PERCENT);
    }

    pub fn len(&self) -> usize {
        self.queues.iter().map(|queue| queue.lines.len()).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Line)> {
        self.queues.iter().flat_map(|queue| queue.lines.iter())
    }

    pub fn peek(&self, key: &Key) -> Option<&Line> {
        self.queues
            .iter()
            .filter(|queue| !queue.lines.is_empty())
            .find_map(|queue| queue.lines.peek(key))
    }

    /// Returns the line, and marks it as recently used.
    pub fn get(&mut self, key: &Key) -> Option<Line> {
        self.clock += 1;
        let line = self
            .queues
            .iter_mut()
            .filter(|queue| !queue.lines.is_empty())
            .find_map(|queue| queue.lines.get_mut(key))?;
        line.used = self.clock;
        Some(*line)
    }

    pub fn pop(&mut self, key: &Key) -> Option<Line> {
        self.queues
            .iter_mut()
            .filter(|queue| !queue.lines.is_empty())
            .find_map(|queue| queue.lines.pop(key))
    }

    /// Returns the line that it replaces.
    pub fn put(&mut self, key: Key, line: Line) -> Option<Line> {
        let old = self.pop(&key);
        self.clock += 1;
        self.queues[usize::from(line.class)].lines.put(key, Line { used: self.clock, ..line });
        old
    }

    /// Returns the slots of the lines that it removes.
    pub fn remove(&mut self, is_gone: impl Fn(&Key, &Line) -> bool) -> Vec<u32> {
        let gone: Vec<_> =
            self.iter().filter(|(key, line)| is_gone(key, line)).map(|(key, _)| *key).collect();
        gone.iter().filter_map(|key| Some(self.pop(key)?.slot)).collect()
    }

    pub fn has_room_only_for_transit(&self, capacity: u32) -> bool {
        let transit = &self.queues[usize::from(TRANSIT)];
        self.len() - transit.lines.len() + transit.max_lines >= capacity as usize
    }

    pub fn has_its_share(&self, class: u8) -> bool {
        let queue = &self.queues[usize::from(class)];
        queue.lines.len() >= queue.max_lines
    }

    /// Frees a slot for a line of `class`. If the class has its share already, it gives up one of
    /// its own. Otherwise a class that exceeds its share does, or else the one of the lowest
    /// priority.
    pub fn evict_for(&mut self, class: u8) -> Option<u32> {
        let (own, is_full) = (self.queues[usize::from(class)].priority, self.has_its_share(class));
        let candidate = |(id, queue): (u8, &Queue)| {
            let (oldest, is_over) =
                (queue.lines.peek_lru()?.1.used, queue.lines.len() > queue.max_lines);
            let yields = queue.priority.is_some() && queue.priority >= own;
            let is_fair = if is_full { id == class && yields } else { is_over || yields };
            is_fair.then_some((Reverse((is_over, queue.priority)), oldest, id))
        };
        let mut candidates: smallvec::SmallVec<[_; 4]> =
            (0..).zip(&self.queues).filter_map(candidate).collect();
        candidates.sort_unstable();
        candidates.into_iter().find_map(|(.., id)| self.evict_of(id))
    }

    /// A pinned frame moves to the back of the queue instead.
    fn evict_of(&mut self, class: u8) -> Option<u32> {
        let lines = &mut self.queues[usize::from(class)].lines;
        for _ in 0..lines.len() {
            let key = *lines.peek_lru()?.0;
            if !self.pinned.contains(key.0.prefix()) {
                return lines.pop(&key).map(|line| line.slot);
            }
            lines.promote(&key);
        }
        None
    }
}
