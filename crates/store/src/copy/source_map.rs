//! The nodes of the source's maps: those of the root that is being copied, and those of the root
//! that was copied before.
//!
//! The source's GC may have deleted the older ones. So the destination saves each node when it is
//! first read. That is only a cache: without a node, the pages under it are copied again.

use std::sync::Arc;

use futures::future::join_all;
use mica_format::copy::SavedNode;
use mica_format::frame::FrameRef;
use mica_format::node::Node;
use mica_format::{Hash, Id};
use tokio::task::JoinSet;

use super::frames::NodeCache;
use crate::map::Frames;
use crate::{Error, Result, Store};

pub const FOLDER: &str = "copies/maps/";
const SAVES_IN_FLIGHT: usize = 16;
/// This bounds the memory. Nodes beyond it stay saved until their whole folder is deleted.
const MAX_REPLACED: usize = 1 << 20;

pub struct SourceMap {
    source: Arc<NodeCache>,
    destination: Store,
    saved_map: Id,
    saves: JoinSet<Result<()>>,
    replaced: Vec<Hash>,
}

impl SourceMap {
    pub fn new(source: Arc<NodeCache>, destination: Store, saved_map: Id) -> Self {
        Self { source, destination, saved_map, saves: JoinSet::new(), replaced: Vec::new() }
    }

    /// The source's ids are hashed again, since its hashes may be unkeyed.
    fn key(&self, id: &Hash) -> String {
        format!("{FOLDER}{}/{}", self.saved_map, self.destination.codec().hash(&id.0))
    }

    /// Reads a node of the root that is being copied. The nodes `next` will be wanted soon.
    pub async fn current(&self, frame: FrameRef, next: &[FrameRef]) -> Result<Arc<Node>> {
        if let Some(node) = self.source.cached_node(&frame) {
            return Ok(node);
        }
        let loaded = match self.source.load_nodes(&[&[frame], next].concat(), &[]).await {
            Err(error) if !error.is_transient() && !next.is_empty() => {
                self.source.load_nodes(&[frame], &[]).await
            }
            loaded => loaded,
        };
        Ok(loaded?.swap_remove(0))
    }

    /// Reads a node that only an earlier root has. It is `None` if neither store has it any more.
    pub async fn earlier(
        &mut self,
        frame: FrameRef,
        next: &[FrameRef],
    ) -> Result<Option<Arc<Node>>> {
        if self.replaced.len() < MAX_REPLACED {
            self.replaced.push(frame.id);
        }
        if let Some(node) = self.source.cached_node(&frame) {
            return Ok(Some(node));
        }
        // The source comes first, because one request to it can fetch many nodes.
        let frames = [&[frame], next].concat();
        match self.source.load_nodes(&frames, &[]).await {
            Err(error) if !error.is_transient() => {}
            nodes => return Ok(Some(nodes?.swap_remove(0))),
        }
        let loads: Vec<_> = frames.iter().map(|frame| self.load(frame)).collect();
        join_all(loads).await.into_iter().collect::<Result<()>>()?;
        match self.current(frame, &[]).await {
            Err(error) if !error.is_transient() => Ok(None),
            node => node.map(Some),
        }
    }

    /// Puts the saved node into the cache, if there is one and it is intact.
    async fn load(&self, frame: &FrameRef) -> Result<()> {
        let key = self.key(&frame.id);
        let bytes = match self.destination.get(&key, None).await {
            Err(Error::Missing(_)) => return Ok(()),
            bytes => bytes?,
        };
        if let Ok((SavedNode(pages), _)) = self.destination.codec().open(&bytes, &key) {
            self.source.keep(&frame.id, &pages);
        }
        Ok(())
    }

    /// Starts to save a node that the earlier root lacks.
    pub async fn save(&mut self, frame: &FrameRef, node: &Node) -> Result<()> {
        self.wait_for_saves(SAVES_IN_FLIGHT - 1).await?;
        let (store, key) = (self.destination.clone(), self.key(&frame.id));
        let sealed = store.codec().seal(&SavedNode(node.encode()), &key);
        self.saves.spawn(async move { store.client.put(&key, sealed.into()).await });
        Ok(())
    }

    pub async fn wait_for_saves(&mut self, leave: usize) -> Result<()> {
        while self.saves.len() > leave
            && let Some(ended) = self.saves.join_next().await
        {
            ended.expect("a save neither panics nor is aborted")?;
        }
        Ok(())
    }

    /// Returns the keys of the saved nodes that the copied root no longer has.
    pub fn replaced(&self) -> impl Iterator<Item = String> + Send + '_ {
        self.replaced.iter().map(|id| self.key(id))
    }
}
