//! A disk as a virtio block device for a VMM, over vhost-user.
//!
//! The VMM's messages (`session`) set up guest memory and rings. Each ring (`ring`) is served on a
//! queue thread (`running`). Nothing in guest memory is trusted, and it may change at any time:
//! every field is read once, and data is copied before the disk sees it.

mod blk;
mod dirty_log;
mod export;
mod fault;
mod handover;
mod inflight;
mod memory;
mod queue;
mod ring;
mod rings;
mod running;
mod server;
mod session;
mod transport;
mod wire;

pub use handover::Handover;
pub use server::Server;
