//! The bucket's side of mica: the map from pages to frames, records, ownership and GC.
//!
//! A [`Claim`] makes its holder the one writer of a name. The holder stages a new root with a
//! [`Writer`], and commits it. [`map`] finds a page in a root.
//!
//! Each layer adds its own operations to [`Store`], and uses only the layers listed after it:
//! `copy`, `gc` and `verify`; `catalog`; `ownership` and `write`; `gc_lists` and `map`; `store`; `client`.

pub mod bucket;
mod catalog;
mod client;
mod compat;
#[doc(hidden)]
pub mod copy;
mod error;
pub mod gc;
mod gc_lists;
pub mod host;
pub mod map;
mod ownership;
mod store;
mod subject;
mod verify;
mod write;

#[doc(hidden)]
pub use catalog::Registrations;
pub use catalog::{NameRange, Profile, Summary, When};
#[doc(hidden)]
pub use catalog::{Rename, Renamed};
pub use client::{Pace, Tally, VERBS};
pub use compat::*;
pub use error::{Error, Result};
#[doc(hidden)]
pub use ownership::{Arrival, CutRecord, Member, Received, Recovery, Takeover, unchanged};
pub use ownership::{Claim, Claimed, Commit, Head, Listing, Origin, Pin, PreparedCommit, Purpose};
pub use store::{KeyInfo, Opened, Store, Usage};
pub use subject::Subject;
pub use verify::{Problem, Verifier};
pub use write::{Batch, PackNumbers, Progress, Writer};
