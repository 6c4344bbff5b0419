//! The daemon: one node's root, its engine and front ends, and the API that the CLI speaks.

pub mod access;
pub mod api;
mod attachment;
pub mod config;
pub mod daemon;
mod disks;
mod doctor;
mod error;
mod node;
pub mod root;
mod stores;
mod upkeep;

pub use doctor::doctor;
pub use error::{Error, ErrorKind, Result};
pub use mica_engine::{settings, units};
pub use mica_format::{MAX_DISK_BYTES, Name, is_zero};
pub use stores::init_store;
