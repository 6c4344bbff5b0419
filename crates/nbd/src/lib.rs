//! An NBD server for one [`mica_block::Block`] per socket.
//!
//! The handshake runs on tokio. Then the connection moves to one of a fixed pool of queue threads,
//! which finishes inline every request whose data is local.

mod compat;
mod connection;
pub mod handshake;
mod outbox;
mod phase;
mod server;
mod transport;
pub mod wire;

pub use compat::*;
pub use server::{Address, Handover, Server, bind_private};
