//! One queue thread: its epoll loop, and what it shares with its registrations.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use mica_block::ReadRing;
use parking_lot::Mutex;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use tokio::runtime::Handle;

use crate::buffer::{Buffer, Pool};
use crate::poller::{Poller, WaitingFor};
use crate::scheduler::Scheduler;

/// The epoll token of [`Queue::wakeup`].
const WAKEUP: u64 = u64::MAX;
/// The epoll token of the thread's [`ReadRing`].
const READS: u64 = u64::MAX - 1;

/// A descriptor on which requests arrive.
pub trait EventSource: Send + Sync + 'static {
    fn fd(&self) -> BorrowedFd<'_>;

    /// Does the work that `events` allow, and leaves `scratch` empty. Returns false if the source
    /// has ended and should be removed.
    fn advance(self: Arc<Self>, events: EventFlags, scratch: &mut Buffer) -> bool;
}

struct Entry {
    source: Arc<dyn EventSource>,
    disk: usize,
}

/// The sources that a thread serves, by their epoll tokens.
type Sources = HashMap<u64, Entry>;

/// A change to a thread's [`Sources`] that another thread asks for.
enum Update {
    Add(u64, Entry),
    Remove(u64),
}

pub struct Queue {
    pub epoll: OwnedFd,
    /// An eventfd that makes the thread apply its `updates`.
    wakeup: OwnedFd,
    updates: Mutex<Vec<Update>>,
    pub buffers: Pool,
    pub runtime: Handle,
    /// The disk of each registration on this thread.
    pub disks: Mutex<Vec<usize>>,
    /// Whether more than one disk has used the thread recently.
    pub is_contended: AtomicBool,
}

impl Queue {
    pub fn start(runtime: Handle, poller: Poller) -> io::Result<Arc<Self>> {
        let (buffers, updates, disks, is_contended) = Default::default();
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &wakeup, EventData::new_u64(WAKEUP), EventFlags::IN)?;
        let queue =
            Arc::new(Self { epoll, wakeup, updates, buffers, runtime, disks, is_contended });
        let served = queue.clone();
        std::thread::Builder::new()
            .name("mica-queue".into())
            .spawn(move || served.serve(poller))?;
        Ok(queue)
    }

    pub fn add(
        &self,
        token: u64,
        disk: usize,
        source: Arc<dyn EventSource>,
        interest: EventFlags,
    ) -> io::Result<()> {
        // The lock is taken first, so that the thread finds the update if an event arrives at once.
        let mut updates = self.updates.lock();
        epoll::add(&self.epoll, source.fd(), EventData::new_u64(token), interest)?;
        updates.push(Update::Add(token, Entry { source, disk }));
        Ok(())
    }

    pub fn request_removal(&self, token: u64) {
        self.updates.lock().push(Update::Remove(token));
        let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    fn serve(&self, mut poller: Poller) {
        let (mut sources, mut scheduler) = (Sources::new(), Scheduler::default());
        let mut events = [MaybeUninit::uninit(); 64];
        let (mut scratch, mut idle_since) = (Buffer::default(), Instant::now());
        // Without a ring, the dispatcher defers the reads that wait for the SSD.
        let ring = ReadRing::install(|completions| {
            Ok(epoll::add(&self.epoll, completions, EventData::new_u64(READS), EventFlags::IN)?)
        });
        let ring = ring.as_deref().ok();
        loop {
            let waiting_for = if ring.is_some_and(ReadRing::is_busy) {
                WaitingFor::Ssd
            } else {
                WaitingFor::Client
            };
            let must_poll = !ring.is_none_or(ReadRing::submit)
                || !scheduler.is_empty()
                || poller.should_poll(waiting_for, || idle_since.elapsed());
            let timeout = must_poll.then_some(Timespec::default());
            // A completion on the ring may interrupt the wait.
            let ready = epoll::wait(&self.epoll, &mut events, timeout.as_ref());
            for event in ready.into_iter().flat_map(|(ready, _)| ready) {
                let token = event.data.u64();
                if token != READS && !sources.contains_key(&token) {
                    self.apply_updates(&mut sources);
                }
                sources.get(&token).inspect(|it| scheduler.mark_ready(token, it.disk, event.flags));
            }
            let waited = idle_since.elapsed();
            if !ring.is_some_and(ReadRing::complete) && scheduler.is_empty() {
                continue;
            }
            poller.end_wait(waiting_for, waited);
            self.is_contended.store(scheduler.is_contended(idle_since), Relaxed);
            scheduler.run_round(|token, events| {
                let source = sources.get(&token).map(|it| it.source.clone());
                if source.is_some_and(|source| !source.advance(events, &mut scratch)) {
                    self.remove(&mut sources, token);
                }
            });
            idle_since = Instant::now();
        }
    }

    fn apply_updates(&self, sources: &mut Sources) {
        let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
        let updates = std::mem::take(&mut *self.updates.lock());
        for update in updates {
            match update {
                Update::Add(token, entry) => drop(sources.insert(token, entry)),
                Update::Remove(token) => self.remove(sources, token),
            }
        }
    }

    fn remove(&self, sources: &mut Sources, token: u64) {
        // Closing the descriptor would not remove it from epoll, since another process may hold it
        // too.
        sources.remove(&token).iter().for_each(|it| _ = epoll::delete(&self.epoll, it.source.fd()));
    }
}
