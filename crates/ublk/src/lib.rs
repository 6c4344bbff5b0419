//! A [`mica_block::Block`] as a block device of the kernel's ublk driver.
//!
//! A device outlives the process that serves it. The kernel holds its requests until another takes
//! it up, and then sends the unanswered ones again.

mod abi;
mod control;
mod lane;
mod limit;
mod ring;
mod server;

pub use control::{Device, probe};
pub use ring::Rings;
pub use server::Server;
