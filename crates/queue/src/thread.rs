//! One queue thread: its epoll loop, and what it shares with its registrations.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use tokio::runtime::Handle;

use crate::buffer::{Buffer, Pool};
use crate::scheduler::Scheduler;

/// The epoll token of [`Queue::wakeup`].
const WAKEUP: u64 = u64::MAX;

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
    pub fn start(runtime: Handle, poll_for: Duration) -> io::Result<Arc<Self>> {
        let (buffers, updates, disks, is_contended) = Default::default();
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &wakeup, EventData::new_u64(WAKEUP), EventFlags::IN)?;
        let queue =
            Arc::new(Self { epoll, wakeup, updates, buffers, runtime, disks, is_contended });
        let served = queue.clone();
        std::thread::Builder::new()
            .name("mica-queue".into())
            .spawn(move || served.serve(poll_for))?;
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

    fn serve(&self, poll_for: Duration) {
        let (mut sources, mut scheduler) = (Sources::new(), Scheduler::default());
        let mut events = [MaybeUninit::uninit(); 64];
        let mut scratch = Buffer::default();
        let (mut idle_since, mut polling) = (Instant::now(), false);
        loop {
            let must_poll = !scheduler.is_empty() || (polling && idle_since.elapsed() < poll_for);
            let timeout = must_poll.then_some(Timespec::default());
            let Ok((ready, _)) = epoll::wait(&self.epoll, &mut events, timeout.as_ref()) else {
                continue;
            };
            for event in ready {
                let token = event.data.u64();
                if !sources.contains_key(&token) {
                    self.apply_updates(&mut sources);
                }
                sources.get(&token).inspect(|it| scheduler.mark_ready(token, it.disk, event.flags));
            }
            if scheduler.is_empty() {
                continue;
            }
            polling = idle_since.elapsed() < poll_for;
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
