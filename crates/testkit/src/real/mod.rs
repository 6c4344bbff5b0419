//! Real processes: the `mica` binary, S3 servers, and clients.

mod api;
mod docker;
mod guest;
pub mod job;
pub mod measure;
mod mica;
mod migration;
mod namespaces;
mod nbd;
pub mod peer;
mod postgres;
mod process;
mod proxy;
mod s3;
mod virtio;
mod vmm;
mod volume;
mod writer;

pub use api::Reply;
pub use docker::Docker;
pub use guest::{Guest, boot};
pub use mica::{Node, Outcome, StoreAccess};
pub use migration::{Qemu, VerifyingGuest};
pub use namespaces::Hosts;
pub use nbd::Nbd;
pub use postgres::Postgres;
pub use process::{Process, free_port, is_root_or_skip, run, script, tool, tools_dir, wait_until};
pub use proxy::{Fault, Proxy, Seen};
pub use s3::S3Server;
pub use virtio::{Virtio, VirtioQueue};
pub use vmm::Vmm;
pub use volume::Volume;
pub use writer::Writer;
