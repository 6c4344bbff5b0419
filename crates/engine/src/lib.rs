//! A node's disks: the log that takes their writes, the cache that serves their reads, and the
//! backing that keeps their data. A front end sees only [`Block`].
//!
//! Files, clock, randomness and bucket are parameters, so the same code runs under simulation.
//!
//! # Layers
//!
//! Each uses only those below it.
//!
//! | Modules | Job |
//! |---|---|
//! | `engine` | the attached disks, and the operations on names |
//! | `disk` | one attached disk, which joins its local half to its backing |
//! | `backing` | all that differs between a disk in the store and one on a device |
//! | `replicas` | the logs that this node holds as the mirror of other nodes |
//! | `supply` | serving the cache to other nodes |
//! | `local`, `state` | the half of a disk that is the same for every backing |
//! | `compact`, `export`, `import`, `warm` | work on whole disks in the store |
//! | `services` | what all disks of a node share: `fetch`, `profile`, `pins`, `peers` and `journal` |
//! | `log`, `cache` | the data on the SSD |
//! | `files`, `policy`, `settings`, `stats` and the rest | the SSD's interface, and plain types |
//!
//! # Lock order
//!
//! Whoever holds two locks has taken them in this order. Only the first four may be held across
//! an `await`, besides the queues in which requests wait for a rate limit or a slowdown,
//! and the lock under which the directory of nodes is read from the store. A move's forwarding
//! connection holds a lock of its own for as long as it runs, and takes it before all of these.
//!
//! 1. The engine's lock for GC, the lock for uploading a snapshot, or a group's lock for takeovers.
//! 2. A disk's save lock, which the members of a group share.
//! 3. The journal's lock on a name, and then a shared pin's lock.
//! 4. A device's page locks, or the lock for saving boot profiles and hot sets.
//! 5. The table of attached disks.
//! 6. A disk's state: the copies on the SSD, and then the one in memory. Or a replica's state.
//! 7. A disk's read-ahead queue, the state of its slowdown, its flush gate, or the table of downloads.
//! 8. A log's locks, in the order of its fields, and then the feed of its mirror. Or the table of
//!    layers, and then that of their segments.
//! 9. A device's lock for flushing, and then its lock on its cache lines.
//! 10. The cache's pins, the IO classes, its lock on evicting segments, one shard's locks in the
//!     order of its fields, and then the table of segments.
//!
//! The states and the logs of several disks are locked in the order of their names.
//!
//! The cache hands evicted files to the logs of disks in the store. It may take such a log's locks
//! under a device's, but never under its own.
//!
//! The table of links to peers is locked before the standing of one of them.
//! No other lock is taken while any of the remaining ones is held.

mod backing;
mod cache;
mod compact;
mod compat;
mod disk;
mod engine;
mod error;
mod events;
#[doc(hidden)]
pub mod expiry;
mod export;
mod fetch;
pub mod files;
mod import;
mod inherit;
mod journal;
mod local;
mod log;
mod pages;
mod peers;
mod pins;
pub mod policy;
mod profile;
mod replicas;
#[doc(hidden)]
pub mod schedule;
mod services;
pub mod settings;
mod snapshot_times;
mod state;
pub mod stats;
mod supply;
mod throttle;
pub mod units;
mod warm;
#[doc(hidden)]
pub mod watch;

pub use backing::AttachOptions;
pub use cache::{Cache, CachePin, CacheUsage};
pub use disk::{Condition, Disk, DiskStatus};
pub use engine::{Engine, GcOptions, Source, Survivor};
pub use error::{Error, Result};
pub use events::Event;
pub use export::Export;
pub use import::{Import, ImportBase};
pub use mica_block::{Block, Change, Checksums, FlushDone, IoError, Span};
pub use services::EngineOptions;
pub use warm::{WarmOptions, Warmth};
#[doc(hidden)]
pub use {
    backing::{HandedOver, MoveDirection, MoveError, MoveState, MoveStatus, Moves},
    backing::{LocalSnapshot, SnapshotEvent, Snapshots},
    backing::{MirrorState, MirrorStatus, Refusal, TakeoverError, TakeoverMode},
    engine::{GroupError, Groups, Sandboxes, SnapshotOptions},
    events::MoveEvent,
    export::{BackingFile, Changes},
    fetch::PeerTraffic,
    inherit::{Forked, NewFork},
    local::QuotaStatus,
    peers::{CallError, CallHandler, Connection, Network, PeerError, PeerOptions, Peers},
    replicas::Replicas,
    snapshot_times::SnapshotTimes,
};
