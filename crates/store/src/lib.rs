//! The bucket's side of mica: the map from pages to frames, records, and who may write a disk.
//!
//! A [`Claim`] makes its holder the one writer of a name. It stages a new root with a [`Writer`],
//! and commits that. [`map`] finds a page in a root.

pub mod bucket;
mod catalog;
mod claim;
mod error;
pub mod host;
mod link;
pub mod map;
mod marker;
mod records;
mod store;
mod write;

pub use catalog::{Origin, Summary};
pub use claim::{Claim, Claimed, Commit, Noted, Purpose};
pub use error::{Error, Result};
pub use records::{Head, Listing, Subject};
pub use store::{Store, UPLOADS_IN_FLIGHT};
pub use write::{Batch, PackNumbers, Writer};
