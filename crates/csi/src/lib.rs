//! The Container Storage Interface (CSI), served by a client of the daemon's API.
//!
//! The driver keeps no state. Each call reads what it needs from the daemon and from the kernel's
//! table of mounts, and takes only the steps that are still missing. So any call can be repeated,
//! and the driver can be killed at any point.
//!
//! The modules form layers, and each uses only those above it:
//!
//! 1. `spec`: the messages;
//! 2. `names`, `parameters`, `access`, `capacity` and `fencing`: what a request's fields mean, without I/O;
//! 3. `daemon`: requests to the daemon;
//! 4. `identity`, `controller` and `node`: the calls;
//! 5. `server` and `client`: gRPC.

#![doc(hidden)]

mod access;
mod capacity;
mod client;
mod controller;
mod daemon;
mod fencing;
mod identity;
mod names;
mod node;
mod parameters;
mod server;
pub mod spec;

pub use client::Client;
pub use identity::DRIVER_NAME;
pub use server::{Endpoint, serve};
pub use tonic::{Code, Status};

type Result<T, E = Status> = std::result::Result<T, E>;
