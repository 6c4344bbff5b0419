//! A node's disks: the log that takes their writes, the cache that serves their reads, and the
//! checkpoints that move the one into the store. A front end sees only [`Block`].
//!
//! Files, clock, randomness and bucket are parameters, so the same code runs under simulation.

mod attach;
mod base;
mod budget;
mod cache;
mod catalog;
mod collect;
mod compact;
mod device;
mod disk;
mod engine;
mod error;
mod events;
mod export;
pub mod files;
mod import;
mod journal;
mod log;
mod pages;
mod pattern;
mod pins;
pub mod policy;
mod profile;
pub mod settings;
pub mod stats;
mod throttle;
pub mod units;
mod warm;

pub use attach::AttachOptions;
pub use cache::{Cache, CachePin, CacheUsage};
pub use catalog::Source;
pub use collect::GcOptions;
pub use device::Survivor;
pub use disk::{Condition, Disk, DiskStatus};
pub use engine::{Engine, EngineOptions};
pub use error::{Error, Result};
pub use events::Event;
pub use export::Export;
pub use import::{Import, ImportBase};
pub use mica_block::{Block, Change, Checksums, FlushDone, IoError, Span};
pub use warm::{WarmOptions, Warmth};
