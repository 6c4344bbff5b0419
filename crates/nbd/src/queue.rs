//! The fixed pool of threads that serves the connections of all disks.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use mica_engine::Block;
use parking_lot::Mutex;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::buffer::{Buffer, Pool};
use crate::connection::Connection;
use crate::outbox::Outbox;
use crate::wire::Terms;

const MAX_THREADS: usize = 8;
/// Waking a thread takes longer than serving a request. So while requests come this close
/// together, the thread looks for the next one instead of sleeping.
const POLL_FOR: Duration = Duration::from_micros(50);

/// Its threads last as long as the process.
pub struct Queues {
    queues: Vec<Arc<Queue>>,
    next_token: AtomicU64,
}

pub(crate) struct Queue {
    pub epoll: OwnedFd,
    pub buffers: Pool,
    /// Where requests go that cannot be finished in place.
    pub runtime: Handle,
    /// Connections that the thread has not had an event of yet.
    arrivals: Mutex<Vec<Connection>>,
    connections: AtomicUsize,
}

impl Queues {
    pub fn start(runtime: &Handle) -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // On one core, polling would only keep the client from running.
        let poll_for = if cores > 1 { POLL_FOR } else { Duration::ZERO };
        let start = |_| {
            let (buffers, arrivals, connections) = Default::default();
            let epoll = epoll::create(CreateFlags::CLOEXEC)?;
            let queue =
                Arc::new(Queue { epoll, buffers, runtime: runtime.clone(), arrivals, connections });
            let served = queue.clone();
            std::thread::Builder::new()
                .name("mica-queue".into())
                .spawn(move || served.serve(poll_for))?;
            Ok(queue)
        };
        Ok(Self {
            queues: (0..cores.min(MAX_THREADS)).map(start).collect::<io::Result<_>>()?,
            next_token: 0.into(),
        })
    }

    /// Gives the connection to the thread that has the fewest.
    pub(crate) fn add(
        &self,
        socket: OwnedFd,
        block: Arc<dyn Block>,
        terms: Terms,
        alive: watch::Receiver<bool>,
    ) -> io::Result<Arc<Outbox>> {
        let queue = self
            .queues
            .iter()
            .min_by_key(|queue| queue.connections.load(Relaxed))
            .expect("there is a core");
        let token = self.next_token.fetch_add(1, Relaxed);
        let outbox = Arc::new(Outbox::new(socket, queue.clone(), token, alive));
        let mut arrivals = queue.arrivals.lock();
        epoll::add(&queue.epoll, &outbox.socket, EventData::new_u64(token), EventFlags::IN)?;
        arrivals.push(Connection::new(block, terms, outbox.clone()));
        queue.connections.fetch_add(1, Relaxed);
        Ok(outbox)
    }
}

impl Queue {
    pub fn has_one_connection(&self) -> bool {
        self.connections.load(Relaxed) == 1
    }

    fn serve(&self, poll_for: Duration) {
        let mut connections: HashMap<u64, Connection> = HashMap::new();
        let mut events = [MaybeUninit::uninit(); 64];
        let mut replies = Buffer::default();
        let (mut idle_since, mut polling) = (Instant::now(), false);
        loop {
            let timeout =
                (polling && idle_since.elapsed() < poll_for).then_some(Timespec::default());
            let Ok((ready, _)) = epoll::wait(&self.epoll, &mut events, timeout.as_ref()) else {
                continue;
            };
            if ready.is_empty() {
                continue;
            }
            polling = idle_since.elapsed() < poll_for;
            for event in ready {
                let token = event.data.u64();
                if !connections.contains_key(&token) {
                    connections
                        .extend(self.arrivals.lock().drain(..).map(|new| (new.outbox.token, new)));
                }
                if connections
                    .get_mut(&token)
                    .is_some_and(|connection| !connection.advance(event.flags, &mut replies))
                    && let Some(ended) = connections.remove(&token)
                {
                    let _ = epoll::delete(&self.epoll, &ended.outbox.socket);
                    self.connections.fetch_sub(1, Relaxed);
                }
            }
            idle_since = Instant::now();
        }
    }
}
