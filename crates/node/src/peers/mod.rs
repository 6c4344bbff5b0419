//! This node among the others of its store.

pub mod nodes;
mod start;

pub use start::{listen, options};
