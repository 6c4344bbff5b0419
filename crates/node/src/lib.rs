//! The daemon: one node's root, its engine and front ends, and the server of its API.
//!
//! The modules are listed in layers, and none uses a later layer. `locks` states the order
//! in which their locks are taken.

// The futures of the routes nest more deeply than the default allows.
#![recursion_limit = "256"]

// The node's files and processes.
mod audit;
pub mod bill;
pub mod config;
mod failure;
pub mod helper;
pub mod keeper;
mod last_runs;
mod locks;
mod ports;
mod published;
pub mod root;
pub mod service;

// The parts that own the cache, the engine, the front ends and the network.
mod cache;
mod endpoints;
mod peers;
mod storage;

// The parts that carry out operations.
mod attachments;
mod catalog;
mod copies;
mod doctor;
mod filesystems;
mod groups;
mod keys;
mod maintenance;
mod mounts;
mod reports;
mod shares;
mod volumes;

// The node, which joins the parts, and what acts on all of it.
mod drain;
mod node;
mod shutdown;

// The API's server, and the process that runs it.
pub mod daemon;
mod sandboxes;
mod server;

mod compat;

pub use compat::*;
#[doc(hidden)]
pub use copies::check_destination;
pub use doctor::doctor;
pub use mica_engine::{settings, units};
pub use mica_format::is_zero;
#[doc(hidden)]
pub use peers::calls::{PeerAnswer, PeerCall};
pub use published::files::folder_of as files_folder;
#[doc(hidden)]
pub use storage::audit_command;
pub use storage::init_store;
