//! Decoded nodes of all maps, in memory, under one budget.

use std::sync::Arc;

use lru::LruCache;
use mica_format::Hash;
use mica_format::node::Node;
use parking_lot::Mutex;

const SHARDS: usize = 16;
/// Holds the map of some 150 GiB that were written in order.
const BUDGET_BYTES: usize = 256 << 20;

pub struct NodeCache([Mutex<Shard>; SHARDS]);

struct Shard {
    nodes: LruCache<Hash, Arc<Node>>,
    bytes: usize,
}

impl NodeCache {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| Mutex::new(Shard { nodes: LruCache::unbounded(), bytes: 0 })))
    }

    fn shard(&self, id: &Hash) -> &Mutex<Shard> {
        &self.0[id.prefix() as usize % SHARDS]
    }

    pub fn get(&self, id: &Hash) -> Option<Arc<Node>> {
        self.shard(id).lock().nodes.get(id).cloned()
    }

    pub fn insert(&self, id: Hash, node: Arc<Node>) {
        let mut shard = self.shard(&id).lock();
        shard.bytes += node.memory_bytes();
        let mut evicted = shard.nodes.put(id, node);
        loop {
            shard.bytes -= evicted.map_or(0, |node| node.memory_bytes());
            if shard.bytes <= BUDGET_BYTES / SHARDS {
                return;
            }
            evicted = shard.nodes.pop_lru().map(|(_, node)| node);
        }
    }
}
