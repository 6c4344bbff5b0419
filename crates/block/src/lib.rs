//! The one interface between the engine and its front ends.
//!
//! The engine implements [`Block`]. A front end translates its protocol into [`Request`]s, and the
//! [`Dispatcher`] decides how each of them runs.

#![doc(hidden)]

mod block;
mod change;
mod compat;
mod dispatch;
mod ssd;

pub use block::{Block, FlushDone, IoError, Span, wait_for_flush};
pub use change::{Change, Checksums};
pub use dispatch::{
    Backlog, Batch, Deferred, Dispatcher, FlushKind, InlineRead, MemoryLimit, Op, Request,
    Transport,
};
pub use ssd::{PlannedRead, ReadRing, Transfer};
