//! A disk as a virtio block device for a VMM, over vhost-user.
//!
//! The VMM's messages (`session`) set up guest memory and rings. Each ring (`ring`) is served on a
//! queue thread (`queue`). Nothing in guest memory is trusted, and it may change at any time: every
//! field is read once, and data is copied before the disk sees it.

mod blk;
mod inflight;
mod memory;
mod parked;
mod queue;
mod ring;
mod server;
mod session;
mod wire;

pub use parked::Parked;
pub use server::Server;

/// What ends a queue, or the conversation with a VMM.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("{0}")]
    Invalid(&'static str),
    #[error("an address lies outside of the shared memory")]
    Address(#[from] vm_memory::VolatileMemoryError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault::Invalid(otherwise)) }
}
