//! Staging a new root: this layer takes pages, uploads objects, and returns a root to commit.

mod batch;
mod objects;
mod progress;
mod writer;

pub use batch::Batch;
pub use objects::PackNumbers;
pub use progress::Progress;
pub use writer::Writer;
