//! The write-ahead log: a disk's writes on the SSD that its backing lacks.
//!
//! Writes are appended to segment files under one lock, so a killed daemon leaves no hole. An index
//! in memory says where each byte is. A checkpoint freezes that index and starts another.

mod append;
mod budget;
mod close;
mod freeze;
mod index;
mod inherit;
mod observer;
mod reclaim;
mod recover;
mod releases;
mod segment;
mod share;
mod shared;
mod sync;
mod tail;
mod usage;
mod view;

pub use append::Refusal;
pub use budget::Budget;
pub use freeze::{DirtyRange, Frozen};
pub use index::LogExtent;
pub use inherit::erase_files;
pub use observer::Observer;
pub use releases::Release;
pub use share::FrozenSegment;
pub use shared::{Log, LogOptions, MARKS_FILE};
pub use usage::Usage;
pub use view::{Part, Parts, lay_over};
