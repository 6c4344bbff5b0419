//! The types of mica's API, and a client for it. The API is HTTP and JSON on a Unix socket.
//!
//! A program that only talks to the daemon needs this crate alone.

#![doc(hidden)]

pub mod client;
#[cfg(feature = "daemon")]
pub mod daemon;
mod error;
pub mod image;
pub mod types;

pub use error::{Error, ErrorKind, Result};
pub use mica_format::Name;
