//! The daemon: one node's root, its engine and front ends, and the API that the CLI speaks.

pub mod access;
pub mod api;
mod attach;
mod attachment;
pub mod bill;
mod caller;
pub mod config;
pub mod daemon;
mod device;
mod disks;
mod doctor;
mod drain;
mod ending;
mod error;
mod failure;
pub mod helper;
pub mod keeper;
mod metrics;
mod mknod;
mod mount;
mod node;
mod offers;
mod programs;
pub mod root;
pub mod service;
mod stores;
mod upkeep;
mod volume;

pub use device::file::folder_of as files_folder;
pub use doctor::doctor;
pub use error::{Error, ErrorKind, Result};
pub use mica_engine::{settings, units};
pub use mica_format::{Name, is_zero};
pub use mount::filesystem::Filesystem;
pub use stores::init_store;
