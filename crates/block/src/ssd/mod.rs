//! Reading data that is on the SSD but not in memory, without leaving the front end's thread.
//!
//! The disk says where the data is ([`PlannedRead`]). The thread's own io_uring ([`ReadRing`]) reads
//! it, and the disk then verifies it. A read for which any of this fails is deferred like any other.

mod buffers;
mod plan;
mod ring;

pub use plan::{PlannedRead, Transfer};
pub use ring::ReadRing;
