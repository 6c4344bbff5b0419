//! What mica asks of Linux: mounts, loop devices, accounts and helper processes.
//!
//! It knows nothing of disks or stores. Whatever opens, mounts or freezes a block device may block
//! on that device, so the daemon calls those functions only in a [`helper`] process.

#![doc(hidden)]

pub mod accounts;
pub mod block_device;
pub mod busy;
pub mod container;
pub mod device_node;
mod error;
pub mod filesystem;
pub mod helper;
mod ioctl;
pub mod loop_device;
pub mod mount_options;
pub mod mount_point;
pub mod mount_table;
pub mod mounting;
pub mod process;
pub mod programs;

pub use error::{Error, ErrorKind, Result};
