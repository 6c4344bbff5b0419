//! What memory holds about each line: a hash table by key, whose entries also form lists.
//!
//! An entry is stored at the number of its slot, and takes 26 bytes. The buckets add 2 to 4.

use std::hash::{BuildHasher, RandomState};

use mica_format::Hash;

use super::record::Record;

/// Numbers a record in a shard. With [`ADOPTED`] set, it is in the file of adopted lines.
pub type Slot = u32;

pub const ADOPTED: Slot = 1 << 23;
pub const MAX_SLOTS: u32 = ADOPTED - 1;
const CHUNK_ENTRIES: usize = 256;
const MIN_BUCKETS: usize = 16;
const MAX_LINES_PER_BUCKET: usize = 2;

/// The first 8 bytes of a frame's id, and the number of a line within that frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub prefix: u64,
    pub part: u8,
}

impl Key {
    pub fn of(id: &Hash, part: u8) -> Self {
        Self { prefix: id.prefix(), part }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C, packed)]
pub struct Line {
    pub prefix: u64,
    /// A bit for each page that it has.
    pub pages: u16,
    /// Stands for its owner and its class.
    pub group: u16,
    /// The end of its record's stamp. If the SSD has lost a write, the record there has another.
    generation: u16,
    /// When it was last used. An adopted line has its first segment in this and in `generation`.
    pub used: u16,
    /// The low four bits are its part.
    flags: u8,
}

const ENDS_FRAME: u8 = 1 << 4;
const WAS_READ: u8 = 1 << 5;

impl Line {
    pub fn new(record: &Record, used: u16) -> Self {
        let (generation, used) = match record.places {
            Some(places) => (places.first_segment as u16, (places.first_segment >> 16) as u16),
            None => (record.stamp as u16, used),
        };
        let flags = record.part | if record.ends_frame { ENDS_FRAME } else { 0 };
        Self { prefix: record.id.prefix(), pages: record.pages, group: 0, generation, used, flags }
    }

    /// Whether `record` is the one that the line was made from.
    pub fn matches(self, record: &Record) -> bool {
        let identity = |it: Self| (it.key(), it.pages, it.generation, it.used);
        identity(self) == identity(Self::new(record, self.used))
    }

    pub fn key(self) -> Key {
        Key { prefix: self.prefix, part: self.flags % ENDS_FRAME }
    }

    pub fn ends_frame(self) -> bool {
        self.flags & ENDS_FRAME != 0
    }

    pub fn was_read(self) -> bool {
        self.flags & WAS_READ != 0
    }

    pub fn mark_read(&mut self) {
        self.flags |= WAS_READ;
    }

    pub fn first_segment(self) -> u32 {
        u32::from(self.used) << 16 | u32::from(self.generation)
    }

    /// The sum of these over a set of lines tells that set from any other.
    pub fn digest(self) -> u64 {
        let version = u64::from(self.generation) << 32 | u64::from(self.pages) << 8;
        mix(mix(self.prefix) ^ version ^ u64::from(self.key().part))
    }
}

fn mix(value: u64) -> u64 {
    let product = u128::from(value) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

/// An optional slot in three bytes.
#[derive(Clone, Copy, Default)]
struct Link([u8; 3]);

impl Link {
    fn to(slot: Option<Slot>) -> Self {
        let [a, b, c, _] = slot.map_or(0, |slot| slot + 1).to_le_bytes();
        Self([a, b, c])
    }

    fn get(self) -> Option<Slot> {
        u32::from_le_bytes([self.0[0], self.0[1], self.0[2], 0]).checked_sub(1)
    }
}

#[derive(Clone, Copy, Default)]
struct Entry {
    /// It has no pages if the slot has no line.
    line: Line,
    older: Link,
    newer: Link,
    next_in_bucket: Link,
}

/// Entries are allocated in chunks, so that the table grows and shrinks without a copy.
#[derive(Clone, Default)]
struct Chunk {
    entries: Box<[Entry]>,
    lines: u32,
}

#[derive(Clone, Copy, Default)]
pub struct List {
    pub oldest: Option<Slot>,
    newest: Option<Slot>,
    pub len: usize,
}

pub struct Table {
    /// These are the ordinary slots and the adopted ones.
    chunks: [Vec<Chunk>; 2],
    buckets: Vec<Link>,
    len: usize,
    /// A guest chooses its frames' ids, so it must not know their buckets.
    seed: u64,
}

/// Returns the kind of a slot, its chunk, and its place in that.
fn position(slot: Slot) -> (usize, usize, usize) {
    let number = (slot % ADOPTED) as usize;
    ((slot / ADOPTED) as usize, number / CHUNK_ENTRIES, number % CHUNK_ENTRIES)
}

impl Table {
    pub fn new() -> Self {
        let (buckets, seed) = (vec![Link::default(); MIN_BUCKETS], RandomState::new().hash_one(0));
        Self { chunks: Default::default(), buckets, len: 0, seed }
    }

    fn entry(&self, slot: Slot) -> &Entry {
        let (kind, chunk, index) = position(slot);
        &self.chunks[kind][chunk].entries[index]
    }

    fn entry_mut(&mut self, slot: Slot) -> &mut Entry {
        let (kind, chunk, index) = position(slot);
        &mut self.chunks[kind][chunk].entries[index]
    }

    fn bucket(&self, key: Key) -> usize {
        mix(mix(key.prefix ^ self.seed) ^ u64::from(key.part)) as usize & (self.buckets.len() - 1)
    }

    pub fn get(&self, slot: Slot) -> Option<Line> {
        let (kind, chunk, index) = position(slot);
        Some(self.chunks[kind].get(chunk)?.entries.get(index)?.line).filter(|line| line.pages != 0)
    }

    /// The slot must have a line.
    pub fn line_mut(&mut self, slot: Slot) -> &mut Line {
        &mut self.entry_mut(slot).line
    }

    pub fn find(&self, key: Key) -> Option<(Slot, Line)> {
        let mut slot = self.buckets[self.bucket(key)].get()?;
        loop {
            let entry = self.entry(slot);
            if entry.line.key() == key {
                return Some((slot, entry.line));
            }
            slot = entry.next_in_bucket.get()?;
        }
    }

    /// Returns the lines of `list`, from the oldest on.
    pub fn iter(&self, list: &List) -> impl Iterator<Item = (Slot, Line)> {
        std::iter::successors(list.oldest, |&slot| self.entry(slot).newer.get())
            .map(|slot| (slot, self.entry(slot).line))
    }

    /// Makes `line` the newest of `list`. It must have pages, and its slot and key must be unused.
    pub fn insert(&mut self, list: &mut List, slot: Slot, line: Line) {
        let (kind, chunk, _) = position(slot);
        let chunks = &mut self.chunks[kind];
        chunks.resize(chunks.len().max(chunk + 1), Chunk::default());
        if chunks[chunk].lines == 0 {
            chunks[chunk].entries = vec![Entry::default(); CHUNK_ENTRIES].into();
        }
        chunks[chunk].lines += 1;
        self.entry_mut(slot).line = line;
        self.add_to_bucket(slot);
        self.push(list, slot);
        self.len += 1;
        if self.len > self.buckets.len() * MAX_LINES_PER_BUCKET {
            self.double_buckets();
        }
    }

    /// The slot must be in `list`.
    pub fn remove(&mut self, list: &mut List, slot: Slot) {
        self.unlink(list, slot);
        let Entry { line, next_in_bucket, .. } = std::mem::take(self.entry_mut(slot));
        let bucket = self.bucket(line.key());
        let chain = std::iter::successors(self.buckets[bucket].get(), |&other| {
            self.entry(other).next_in_bucket.get()
        });
        match chain.take_while(|&other| other != slot).last() {
            Some(before) => self.entry_mut(before).next_in_bucket = next_in_bucket,
            None => self.buckets[bucket] = next_in_bucket,
        }
        let (kind, chunk, _) = position(slot);
        let chunk = &mut self.chunks[kind][chunk];
        chunk.lines -= 1;
        if chunk.lines == 0 {
            *chunk = Chunk::default();
        }
        self.len -= 1;
    }

    /// Makes a slot of `list` its newest.
    pub fn promote(&mut self, list: &mut List, slot: Slot) {
        if list.newest != Some(slot) {
            self.unlink(list, slot);
            self.push(list, slot);
        }
    }

    fn push(&mut self, list: &mut List, slot: Slot) {
        let entry = self.entry_mut(slot);
        (entry.older, entry.newer) = (Link::to(list.newest), Link::default());
        match list.newest.replace(slot) {
            Some(older) => self.entry_mut(older).newer = Link::to(Some(slot)),
            None => list.oldest = Some(slot),
        }
        list.len += 1;
    }

    fn unlink(&mut self, list: &mut List, slot: Slot) {
        let Entry { older, newer, .. } = *self.entry(slot);
        match older.get() {
            Some(older) => self.entry_mut(older).newer = newer,
            None => list.oldest = newer.get(),
        }
        match newer.get() {
            Some(newer) => self.entry_mut(newer).older = older,
            None => list.newest = older.get(),
        }
        list.len -= 1;
    }

    fn add_to_bucket(&mut self, slot: Slot) {
        let bucket = self.bucket(self.entry(slot).line.key());
        let next = std::mem::replace(&mut self.buckets[bucket], Link::to(Some(slot)));
        self.entry_mut(slot).next_in_bucket = next;
    }

    fn double_buckets(&mut self) {
        self.buckets = vec![Link::default(); 2 * self.buckets.len()];
        for (kind, first) in [0, ADOPTED].into_iter().enumerate() {
            for slot in first..first + (self.chunks[kind].len() * CHUNK_ENTRIES) as u32 {
                if self.get(slot).is_some() {
                    self.add_to_bucket(slot);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(prefix: u64) -> Line {
        Line { prefix, pages: 1, ..Line::default() }
    }

    #[test]
    fn line_takes_at_most_30_bytes() {
        let (mut table, mut list) = (Table::new(), List::default());
        // The buckets have just doubled at this number.
        let lines = (64 << 10) + 1;
        (0..lines).for_each(|slot| table.insert(&mut list, slot, line(slot.into())));
        let chunk_bytes = |chunk: &Chunk| size_of_val(chunk) + size_of_val(&*chunk.entries);
        let bytes = table.chunks[0].iter().map(chunk_bytes).sum::<usize>();
        assert!(bytes + size_of_val(&*table.buckets) <= 30 * lines as usize);
    }

    #[test]
    fn table_agrees_with_a_plain_list() {
        let (mut table, mut list, mut model) = (Table::new(), List::default(), Vec::new());
        for step in 0..20_000 {
            let random = mix(mix(step) ^ 1);
            let slot = (random % 600) as u32 | if random & 1 << 20 == 0 { 0 } else { ADOPTED };
            let found = table.find(line(slot.into()).key()).map(|(slot, _)| slot);
            assert_eq!(found, model.contains(&slot).then_some(slot));
            model.retain(|&other| other != slot);
            match found {
                Some(_) if random & 1 << 21 == 0 => {
                    table.remove(&mut list, slot);
                    continue;
                }
                Some(_) => table.promote(&mut list, slot),
                None => table.insert(&mut list, slot, line(slot.into())),
            }
            model.push(slot);
        }
        assert_eq!(table.iter(&list).map(|(slot, _)| slot).collect::<Vec<_>>(), model);
    }
}
