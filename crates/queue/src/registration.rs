//! Assigning event sources to the queue threads.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::epoll::{self, EventData, EventFlags};
use tokio::runtime::Handle;

use crate::buffer::Pool;
use crate::poller::Poller;
use crate::thread::{EventSource, Queue};

const MAX_THREADS: usize = 8;
const QUANTUM_BYTES: usize = 4 << 20;
const CONTENDED_QUANTUM_BYTES: usize = 64 << 10;

/// The pool of queue threads, which last as long as the process.
pub struct Queues {
    queues: Vec<Arc<Queue>>,
    next_token: AtomicU64,
}

impl Queues {
    pub fn start(runtime: &Handle) -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let start = |_| Queue::start(runtime.clone(), Poller::new(cores));
        Ok(Self {
            queues: (0..cores.min(MAX_THREADS)).map(start).collect::<io::Result<_>>()?,
            next_token: 0.into(),
        })
    }

    /// Chooses the least loaded thread. If there are several threads, one `disk` never gets them
    /// all.
    pub fn register(&self, disk: usize) -> Registration {
        let has_it = |queue: &&Arc<Queue>| queue.disks.lock().contains(&disk);
        let may_spread = self.queues.iter().filter(has_it).count() < (self.queues.len() - 1).max(1);
        let allowed = self.queues.iter().filter(|queue| may_spread || has_it(queue));
        let queue =
            allowed.min_by_key(|queue| queue.disks.lock().len()).unwrap_or(&self.queues[0]).clone();
        queue.disks.lock().push(disk);
        Registration { queue, token: self.next_token.fetch_add(1, Relaxed), disk }
    }
}

/// The assignment of one event source to a thread.
pub struct Registration {
    queue: Arc<Queue>,
    token: u64,
    disk: usize,
}

impl Registration {
    /// Starts serving `source`, until it ends or [`Self::deregister`] is called.
    pub fn activate(&self, source: Arc<dyn EventSource>, interest: EventFlags) -> io::Result<()> {
        self.queue.add(self.token, self.disk, source, interest)
    }

    pub fn deregister(&self) {
        self.queue.request_removal(self.token);
    }

    pub fn set_interest(&self, fd: impl AsFd, interest: EventFlags) -> io::Result<()> {
        Ok(epoll::modify(&self.queue.epoll, fd, EventData::new_u64(self.token), interest)?)
    }

    /// Whether this is the thread's only registration.
    pub fn is_alone(&self) -> bool {
        self.queue.disks.lock().len() == 1
    }

    /// Whether another disk has used the thread recently.
    pub fn is_contended(&self) -> bool {
        self.queue.is_contended.load(Relaxed)
    }

    /// A source yields the thread after this many bytes, or after one request if that is longer.
    pub fn quantum_bytes(&self) -> usize {
        if self.is_contended() { CONTENDED_QUANTUM_BYTES } else { QUANTUM_BYTES }
    }

    pub fn buffers(&self) -> &Pool {
        &self.queue.buffers
    }

    /// Returns the runtime for requests that cannot finish inline.
    pub fn runtime(&self) -> &Handle {
        &self.queue.runtime
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut disks = self.queue.disks.lock();
        disks.iter().position(|disk| *disk == self.disk).map(|index| disks.swap_remove(index));
    }
}
