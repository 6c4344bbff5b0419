//! HTTP and JSON on the control socket, under `/v1`.

pub mod image;
mod routes;
pub mod types;
pub mod upkeep;

pub(crate) use routes::{Service, router};
