//! An NBD server for one [`mica_block::Block`] per socket.
//!
//! The handshake runs on tokio. Then the connection moves to one of a fixed pool of queue threads,
//! which finishes in place every request whose data is local.

mod connection;
mod deferred;
pub mod handshake;
mod outbox;
mod server;
pub mod wire;

pub use server::{Address, Parked, Server, bind_private};
