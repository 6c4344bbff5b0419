//! A [`mica_block::Block`] as a block device of the kernel's ublk driver.
//!
//! A device outlives the process that serves it. The kernel holds its requests until another
//! process recovers the device, and then sends the unanswered ones again.

mod abi;
mod control;
mod limit;
mod mailbox;
mod queue;
mod ring;
mod server;
mod transport;

pub use control::{Device, probe};
pub use ring::Rings;
pub use server::Server;
