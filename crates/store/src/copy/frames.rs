//! Downloading frames in few requests, and keeping the nodes among them.

use std::num::NonZeroUsize;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use lru::LruCache;
use mica_format::Hash;
use mica_format::frame::FrameRef;
use mica_format::node::Node;
use parking_lot::Mutex;

use crate::host::Work;
use crate::map::Frames;
use crate::{Error, Result, Store};

/// Downloading a gap of this size costs less than another request.
const MAX_GAP_BYTES: u64 = 32 << 10;
const MAX_RUN_FRAMES: usize = 64;
const RUNS_IN_FLIGHT: usize = 16;
/// A node takes up to 28 KiB.
const CACHED_NODES: NonZeroUsize = NonZeroUsize::new(1024).expect("it is not zero");

/// Groups the frames into runs, each of which one GET can fetch.
pub fn runs(mut frames: Vec<FrameRef>) -> Vec<Vec<FrameRef>> {
    frames.sort_by_key(|frame| (frame.object, frame.offset));
    frames.dedup();
    let are_close = |a: &FrameRef, b: &FrameRef| {
        a.object == b.object && b.range().start <= a.range().end + MAX_GAP_BYTES
    };
    frames.chunk_by(are_close).flat_map(|run| run.chunks(MAX_RUN_FRAMES)).map(Vec::from).collect()
}

/// Returns the pages of each frame of the run, checked against its id.
pub async fn read_run(store: Store, run: Vec<FrameRef>) -> Result<Vec<Bytes>> {
    let Some((first, last)) = run.first().zip(run.last()) else { return Ok(Vec::new()) };
    let (key, start) = (first.object.key(), first.range().start);
    let bytes = store.get(&key, Some(start..last.range().end)).await?;
    let codec = store.codec().clone();
    let decode = move || {
        let pages = |frame: &FrameRef| {
            let stored = bytes.get((frame.range().start - start) as usize..).unwrap_or_default();
            codec.decode(frame, stored).map(Bytes::from)
        };
        run.iter().map(pages).collect::<Result<Vec<_>, _>>()
    };
    store.host().run(Work::Background, decode).await.map_err(Error::format(&key))
}

/// The nodes of one store that a run has used lately.
pub struct NodeCache {
    store: Store,
    nodes: Mutex<LruCache<Hash, Arc<Node>>>,
}

impl NodeCache {
    pub fn new(store: &Store) -> Arc<Self> {
        Arc::new(Self { store: store.clone(), nodes: Mutex::new(LruCache::new(CACHED_NODES)) })
    }

    pub fn insert(&self, id: Hash, node: Arc<Node>) {
        self.nodes.lock().put(id, node);
    }

    async fn download(&self, run: Vec<FrameRef>) -> Result<Vec<(Hash, Arc<Node>)>> {
        let mut nodes = Vec::new();
        for (frame, pages) in run.iter().zip(read_run(self.store.clone(), run.clone()).await?) {
            let node = Arc::new(Node::decode(&pages).map_err(Error::format(&frame.object.key()))?);
            self.insert(frame.id, node.clone());
            nodes.push((frame.id, node));
        }
        Ok(nodes)
    }
}

#[async_trait]
impl Frames for NodeCache {
    fn cached_node(&self, frame: &FrameRef) -> Option<Arc<Node>> {
        self.nodes.lock().get(&frame.id).cloned()
    }

    async fn load_nodes(&self, wanted: &[FrameRef], _: &[FrameRef]) -> Result<Vec<Arc<Node>>> {
        let cached: Vec<_> = wanted.iter().map(|frame| self.cached_node(frame)).collect();
        let absent = wanted.iter().zip(&cached).filter(|(_, node)| node.is_none());
        let runs = runs(absent.map(|(frame, _)| *frame).collect());
        let downloads: Vec<_> = runs.into_iter().map(|run| self.download(run)).collect();
        let loaded: Vec<_> = stream::iter(downloads).buffered(RUNS_IN_FLIGHT).try_concat().await?;
        let find = |frame: &FrameRef| {
            loaded.iter().find(|(id, _)| *id == frame.id).map(|(_, node)| node.clone())
        };
        Ok(wanted.iter().zip(cached).filter_map(|(it, node)| node.or_else(|| find(it))).collect())
    }

    fn keep(&self, id: &Hash, pages: &[u8]) {
        if let Ok(node) = Node::decode(pages) {
            self.insert(*id, Arc::new(node));
        }
    }
}
