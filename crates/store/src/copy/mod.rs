//! Copying disks and snapshots to another store. `docs/design/copies.md` says why that is safe.
//!
//! A copy only reads the source. In the destination it is an ordinary writer, so the two stores may
//! have different keys, and GC may run in both.
//!
//! Each module uses only those after it: `run`; `prune` and `name`; `choose` and `bases`;
//! `destination`; `transfer`; `steps` and `pages`; `changes`; `source_map`; `frames`.

mod bases;
mod changes;
mod choose;
mod destination;
mod frames;
mod name;
mod outcome;
mod pages;
mod prune;
mod run;
mod source_map;
mod steps;
mod transfer;

pub use choose::{Options, Selector};
pub use destination::Destination;
pub use outcome::{CopyError, Outcome, Refusal};
pub use run::Run;

/// The number of pages in the largest possible disk.
const END: u64 = mica_format::MAX_DISK_BYTES / mica_format::PAGE_BYTES;
