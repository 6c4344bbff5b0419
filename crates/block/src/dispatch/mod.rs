//! Running the requests of every front end.
//!
//! A request runs *inline*, on the thread that received it, if the disk can finish it without
//! waiting ([`Batch`]). A read that waits only for the SSD stays on that thread too, in its
//! [`ReadRing`](crate::ReadRing). Any other request is *deferred* to other threads
//! ([`Dispatcher::defer`]). A front end supplies the data and sends the replies, through [`Transport`] and [`Deferred`] respectively.

mod deferred;
mod inline;
mod limits;
mod request;
#[cfg(test)]
mod tests;

pub use deferred::{Deferred, Dispatcher};
pub use inline::{Batch, InlineRead, Transport};
pub use limits::{Backlog, MemoryLimit};
pub use request::{FlushKind, Op, Request};
