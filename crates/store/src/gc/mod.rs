//! Garbage collection, which runs concurrently with writers. `docs/design/gc.md` explains why that
//! is safe.

mod collector;
mod mark;
mod prune;
mod retention;
mod run;

pub use collector::Report;
pub use prune::Options;
pub use retention::Retention;
