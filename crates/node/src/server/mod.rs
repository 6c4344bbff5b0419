//! The API's server: HTTP and JSON on the control socket, under `/v1`. `routes.rs` lists all of it.

mod audited;
mod call;
mod control;
mod copy;
mod events;
mod groups;
pub mod metrics;
mod openapi;
mod operations;
mod peer_calls;
mod progress;
mod router;
mod routes;
mod streams;
mod table;
mod volume_plugin;

pub use call::Server;
pub use control::{Control, Ending, StartedWith};
pub use peer_calls::answer_peers;
pub use router::serve;
