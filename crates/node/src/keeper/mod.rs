//! The keeper: a small process that holds descriptors open while no daemon runs.
//!
//! It also holds the daemon's mount namespace. Otherwise a dying daemon could be the one that
//! unmounts a filesystem on its own device, and wait for itself. Each daemon starts a keeper of its
//! own, and the previous keeper exits when it sees that.

mod client;
mod process;
mod wire;

pub(crate) use client::Keeper;
pub use client::may_revive;
pub use process::run;
pub(crate) use wire::{Kept, MAX_DESCRIPTORS, read_state_file, state_file};
