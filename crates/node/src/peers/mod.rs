//! This node among the others of its store.

pub mod calls;
pub mod nodes;
pub mod owners;
mod start;

pub use start::{listen, options};
