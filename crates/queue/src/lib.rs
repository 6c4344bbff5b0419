//! The fixed pool of threads that serves the sockets, FUSE sessions and virtio rings of all disks.

mod buffer;
mod compat;
mod poller;
mod registration;
mod scheduler;
mod thread;

pub use buffer::{Buffer, Pool};
pub use compat::*;
pub use registration::{Queues, Registration};
pub use rustix::event::epoll::EventFlags;
pub use thread::EventSource;
