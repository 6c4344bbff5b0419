//! A FUSE filesystem whose one file is a [`mica_block::Block`].
//!
//! Another process can resume a session, at whatever point the first one died, as long as someone
//! has kept its [`Descriptors`] open.

mod journal;
mod metadata;
mod mount;
mod server;
mod session;
mod transport;
mod wire;

pub use mount::{Descriptors, Shape, mount, mount_shared};
pub use server::Server;
