//! The map from a disk's pages to frames.
//!
//! A root is a short stack of layers, each a copy-on-write tree of extents. A checkpoint's
//! changes become a new layer, or are merged into the layers below once that pays.

mod lookup;
mod merge;
mod rewrite;
mod table;

use std::sync::Arc;

use async_trait::async_trait;
pub use lookup::{Missing, Stop, extents, extents_until_error, nodes, nodes_under, walk};
pub(crate) use merge::{apply, evacuate};
use mica_format::Hash;
use mica_format::frame::FrameRef;
use mica_format::node::Node;
pub(crate) use rewrite::NodeSink;
pub use table::rows;

use crate::{Error, Result};

/// A tree of 256-way nodes is far shallower. The limit only protects the stack.
const MAX_DEPTH: usize = 16;

/// Where the map's nodes come from, and where new frames may be kept.
#[async_trait]
pub trait Frames: Send + Sync {
    /// The node, if it is in memory.
    fn cached_node(&self, frame: &FrameRef) -> Option<Arc<Node>>;
    /// The nodes `wanted`, in order. Those `nearby` are likely to be wanted next.
    async fn load_nodes(&self, wanted: &[FrameRef], nearby: &[FrameRef]) -> Result<Vec<Arc<Node>>>;
    /// A root that is being staged has no use for this node any more.
    fn note_replaced(&self, _node: &FrameRef) {}
    /// Offers the pages of a frame that was just written. It may wait for the SSD.
    fn keep(&self, id: &Hash, pages: &[u8]);
}

pub(crate) fn misplaced(frame: &FrameRef) -> Error {
    let cause =
        mica_format::Error::Damaged("it holds a node that does not fit its place in the map");
    Error::Format { key: frame.object.key(), cause }
}
