//! A FUSE filesystem whose one file is a [`mica_block::Block`].
//!
//! A session can be taken up by another process, whenever the first one died, as long as someone
//! kept its [`Descriptors`] open.

mod journal;
mod metadata;
mod mount;
mod server;
mod session;
mod transport;
mod wire;

pub use mount::{Descriptors, Shape, mount};
pub use server::Server;
