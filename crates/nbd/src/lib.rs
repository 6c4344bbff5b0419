//! An NBD server for one [`mica_engine::Block`] per socket.
//!
//! The handshake runs on tokio. Then the connection moves to one of a fixed pool of queue threads,
//! which finishes in place every request whose data is local.

mod buffer;
mod connection;
mod deferred;
pub mod handshake;
mod outbox;
mod queue;
mod server;
pub mod wire;

pub use queue::Queues;
pub use server::{Address, Server, bind_private};
