//! A cache in memory for the decoded nodes of all maps.

use std::sync::Arc;

use lru::LruCache;
use mica_format::Hash;
use mica_format::node::Node;
use parking_lot::Mutex;

const SHARDS: usize = 16;
/// This holds the map of some 150 GiB that were written in order.
const BUDGET_BYTES: usize = 256 << 20;
const REPLACED_BUDGET_BYTES: usize = 8 << 20;

pub struct NodeCache([Mutex<Shard>; SHARDS]);

struct Shard {
    current: Nodes,
    /// Most replaced nodes are never read again, but a fork or a running read may need some.
    replaced: Nodes,
}

struct Nodes {
    nodes: LruCache<Hash, Arc<Node>>,
    bytes: usize,
    budget_bytes: usize,
}

impl NodeCache {
    pub fn new() -> Self {
        let share =
            |bytes| Nodes { nodes: LruCache::unbounded(), bytes: 0, budget_bytes: bytes / SHARDS };
        let shard =
            || Shard { current: share(BUDGET_BYTES), replaced: share(REPLACED_BUDGET_BYTES) };
        Self(std::array::from_fn(|_| Mutex::new(shard())))
    }

    fn shard(&self, id: &Hash) -> &Mutex<Shard> {
        &self.0[id.prefix() as usize % SHARDS]
    }

    pub fn get(&self, id: &Hash) -> Option<Arc<Node>> {
        let Shard { current, replaced } = &mut *self.shard(id).lock();
        current.nodes.get(id).or_else(|| replaced.nodes.get(id)).cloned()
    }

    pub fn insert(&self, id: Hash, node: Arc<Node>) {
        self.shard(&id).lock().current.put(id, node);
    }

    /// Moves a node that a checkpoint has replaced to a smaller budget. Otherwise the checkpoints
    /// of even a small disk would fill the main one.
    pub fn mark_replaced(&self, id: &Hash) {
        let Shard { current, replaced } = &mut *self.shard(id).lock();
        if let Some(node) = current.nodes.pop(id) {
            current.bytes -= node.memory_bytes();
            replaced.put(*id, node);
        }
    }
}

impl Nodes {
    fn put(&mut self, id: Hash, node: Arc<Node>) {
        self.bytes += node.memory_bytes();
        let mut evicted = self.nodes.put(id, node);
        loop {
            self.bytes -= evicted.map_or(0, |node| node.memory_bytes());
            if self.bytes <= self.budget_bytes {
                return;
            }
            evicted = self.nodes.pop_lru().map(|(_, node)| node);
        }
    }
}

#[test]
fn replaced_nodes_soon_go_unless_they_are_still_read() {
    let node = Arc::new(Node::Extents(vec![mica_format::node::Extent::zeros(0..1); 256]));
    let id = |number: usize| Hash(std::array::from_fn(|at| (number >> (at % 2 * 8)) as u8));
    let (cache, count) = (NodeCache::new(), 4 * REPLACED_BUDGET_BYTES / node.memory_bytes());
    cache.insert(id(0), node.clone());
    for number in 1..count {
        cache.insert(id(number), node.clone());
        cache.mark_replaced(&id(number));
        assert!(cache.get(&id(1)).is_some());
    }
    assert!(cache.get(&id(0)).is_some());
    assert!(Arc::strong_count(&node) <= count / 4 + 2);
}
