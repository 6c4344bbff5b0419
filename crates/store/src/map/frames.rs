//! Where the map's nodes come from.

use std::sync::Arc;

use async_trait::async_trait;
use mica_format::Hash;
use mica_format::frame::FrameRef;
use mica_format::node::Node;

use crate::{Error, Result};

/// A tree of 256-way nodes is far shallower. The limit only protects the stack.
pub const MAX_DEPTH: usize = 16;

/// Where the map's nodes come from, and where new frames may be kept.
#[async_trait]
pub trait Frames: Send + Sync {
    /// Returns the node if it is in memory.
    fn cached_node(&self, frame: &FrameRef) -> Option<Arc<Node>>;
    /// Loads the nodes `wanted`, in order. Those `nearby` are likely to be wanted next.
    async fn load_nodes(&self, wanted: &[FrameRef], nearby: &[FrameRef]) -> Result<Vec<Arc<Node>>>;
    /// Reports that the root being staged no longer uses this node.
    fn note_replaced(&self, _node: &FrameRef) {}
    /// Offers the pages of a frame that was just written. It may wait for the SSD.
    fn keep(&self, id: &Hash, pages: &[u8]);
}

pub(crate) fn misplaced(frame: &FrameRef) -> Error {
    let cause =
        mica_format::Error::Damaged("it holds a node that does not fit its place in the map");
    Error::Format { key: frame.object.key(), cause }
}
