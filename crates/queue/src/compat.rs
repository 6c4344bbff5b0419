//! Release 1's names for what has been renamed.

use std::io;
use std::sync::Arc;

use rustix::event::epoll::EventFlags;

use crate::registration::{Queues, Registration};
use crate::thread::EventSource;
pub use crate::thread::EventSource as Port;

#[deprecated = "use `Registration`"]
pub type Seat = Registration;

impl Queues {
    #[deprecated = "use `register`"]
    pub fn seat(&self, disk: usize) -> Registration {
        self.register(disk)
    }
}

impl Registration {
    #[deprecated = "use `activate`"]
    pub fn occupy(&self, source: Arc<dyn EventSource>, interest: EventFlags) -> io::Result<()> {
        self.activate(source, interest)
    }

    #[deprecated = "use `deregister`"]
    pub fn vacate(&self) {
        self.deregister();
    }

    #[deprecated = "use `quantum_bytes`"]
    pub fn turn_bytes(&self) -> usize {
        self.quantum_bytes()
    }
}
