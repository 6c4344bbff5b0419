//! The bucket's side of mica: the map from pages to frames, records, ownership and GC.
//!
//! A [`Claim`] makes its holder the one writer of a name. It stages a new root with a [`Writer`],
//! and commits that. [`map`] finds a page in a root.

pub mod bucket;
mod catalog;
mod claim;
mod contend;
mod damage;
mod download;
mod error;
pub mod gc;
mod history;
pub mod host;
mod keys;
mod link;
pub mod map;
mod marker;
mod pace;
mod pages;
mod pin;
mod profile;
mod records;
mod restore_point;
mod store;
mod survey;
mod tally;
mod verify;
mod write;

pub use catalog::Summary;
pub use claim::{Claim, Commit, Noted};
pub use contend::{Claimed, Purpose};
pub use error::{Error, Result};
pub use history::{Origin, When};
pub use keys::KeyInfo;
pub use marker::Opened;
pub use pace::Pace;
pub use pin::Pin;
pub use profile::Profile;
pub use records::{Head, Listing, Subject};
pub use store::Store;
pub use survey::Usage;
pub use tally::{Tally, VERBS};
pub use verify::{Problem, Verifier};
pub use write::{Batch, PackNumbers, Writer};
