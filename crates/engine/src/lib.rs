//! A node's disks: the log that takes their writes, the cache that serves their reads, and the
//! checkpoints that move the one into the store. A front end sees only [`Block`].
//!
//! Files, clock, randomness and bucket are parameters, so the same code runs under simulation.

mod base;
mod block;
mod budget;
mod cache;
mod catalog;
mod collect;
mod compact;
mod disk;
mod engine;
mod error;
pub mod files;
mod log;
mod pages;
pub mod settings;
mod transfer;
pub mod units;

pub use block::{Block, Change, FlushDone, IoError, Span};
pub use cache::{Cache, CacheUsage};
pub use catalog::Source;
pub use collect::GcOptions;
pub use disk::{Condition, Disk, DiskStatus};
pub use engine::{AttachOptions, Engine, EngineOptions};
pub use error::{Error, Result};
pub use transfer::{Export, Import};
