//! HTTP and JSON on the control socket, under `/v1`.

pub mod cache;
pub mod image;
mod routes;
mod service;
pub mod stats;
pub mod types;
pub mod upkeep;

pub(crate) use routes::router;
pub(crate) use service::{Ending, Peer, Service};
