//! Bounded memory of objects that never change, so that a node downloads each only once.

use std::hash::Hash;
use std::sync::Arc;

use lru::LruCache;
use mica_format::envelope::Features;
use mica_format::frame::FrameRef;
use mica_format::node::Node;
use mica_format::record::Record;
use parking_lot::Mutex;

/// This is room for about 90,000 records.
const RECORD_BYTES: usize = 128 << 20;
const TABLE_BYTES: usize = 64 << 20;

/// A record, and what a listing said of the object that it was read from.
#[derive(Clone)]
pub struct KnownRecord {
    pub record: Arc<(Record, Features)>,
    pub bytes: u64,
    /// This is `None` for a record that this node has written, until a listing shows it.
    pub modified_ms: Option<u64>,
}

/// It belongs to one [`crate::Store`], so a node that changes its store starts with an empty one.
pub struct Memos {
    pub records: Memo<String, KnownRecord>,
    /// The nodes of the tables of uses, which only GC reads from here.
    pub tables: Memo<FrameRef, Arc<Node>>,
}

impl Default for Memos {
    fn default() -> Self {
        Self { records: Memo::new(RECORD_BYTES), tables: Memo::new(TABLE_BYTES) }
    }
}

/// A map that forgets what was used least recently, once it is over its budget.
pub struct Memo<K, V> {
    budget_bytes: usize,
    held: Mutex<Held<K, V>>,
}

struct Held<K, V> {
    /// Each value comes with an estimate of its bytes in memory.
    entries: LruCache<K, (V, usize)>,
    bytes: usize,
}

impl<K: Hash + Eq, V: Clone> Memo<K, V> {
    pub fn new(budget_bytes: usize) -> Self {
        Self { budget_bytes, held: Mutex::new(Held { entries: LruCache::unbounded(), bytes: 0 }) }
    }

    pub fn get(&self, key: &K) -> Option<V> {
        self.held.lock().entries.get(key).map(|(value, _)| value.clone())
    }

    pub fn insert(&self, key: K, value: V, bytes: usize) {
        let held = &mut *self.held.lock();
        held.bytes += bytes;
        held.bytes -= held.entries.put(key, (value, bytes)).map_or(0, |(_, bytes)| bytes);
        while held.bytes > self.budget_bytes
            && let Some((_, (_, bytes))) = held.entries.pop_lru()
        {
            held.bytes -= bytes;
        }
    }

    pub fn clear(&self) {
        *self.held.lock() = Held { entries: LruCache::unbounded(), bytes: 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::Memo;

    #[test]
    fn least_recently_used_goes_first_and_a_replaced_value_counts_once() {
        let memo = Memo::new(30);
        [1, 2, 3, 3, 1, 4].into_iter().for_each(|key| memo.insert(key, (), 10));
        assert_eq!([1, 2, 3, 4].map(|key| memo.get(&key).is_some()), [true, false, true, true]);
    }
}
