//! The map from a disk's pages to frames.
//!
//! A root is a short stack of layers, each a copy-on-write tree of extents. A checkpoint's
//! changes become a new layer, or are merged into the layers below once that pays.

mod cursor;
mod diff;
mod frames;
mod lookup;
mod merge;
mod rewrite;
mod table;

pub use diff::{ChangedRange, Diff};
pub use frames::Frames;
pub(crate) use frames::{MAX_DEPTH, misplaced};
pub use lookup::{
    Missing, Stop, extents, extents_until_error, load_range, nodes, nodes_under, walk,
};
pub(crate) use merge::{apply, evacuate};
pub(crate) use rewrite::NodeSink;
pub use table::rows;
