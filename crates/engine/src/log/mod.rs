//! The write-ahead log: a disk's writes on the SSD that its backing lacks.
//!
//! Writes are appended to segment files under one lock, so a killed daemon leaves no hole. An index
//! in memory says where each byte is. A checkpoint freezes that index and starts another.
//!
//! A cut shares the index and the segments with a snapshot, as a layer. The log of a fork starts from one.

mod append;
mod budget;
mod close;
mod cut;
mod freeze;
mod index;
mod inherit;
mod layer;
mod observer;
mod pool;
mod reclaim;
mod recover;
mod releases;
mod segment;
mod share;
mod shared;
mod sync;
mod tail;
mod tree;
mod usage;
mod view;

pub use append::Refusal;
pub use budget::Budget;
pub use cut::LayerCut;
pub use freeze::{DirtyRange, Frozen};
pub use index::{Index, LogExtent};
pub use inherit::erase_files;
pub use layer::{BaseLayer, Layer, LayerSegment, Layers};
pub use observer::Observer;
pub use pool::SegmentPool;
pub use releases::Release;
pub use share::FrozenSegment;
pub use shared::{Log, LogOptions, MARKS_FILE};
pub use usage::Usage;
pub use view::{Part, Parts, lay_over};
