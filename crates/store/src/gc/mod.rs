//! Garbage collection, which runs concurrently with writers. `docs/design/gc.md` explains why that
//! is safe.

mod collector;
mod mark;
mod prune;
mod retention;
mod run;
mod shares;
mod tables;

pub use collector::Report;
pub use prune::Options;
pub use retention::Retention;
#[doc(hidden)]
pub use shares::{Share, Shares, User};
