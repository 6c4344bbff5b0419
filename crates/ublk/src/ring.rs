//! The fixed pool of threads that serves the queues of all devices, each with one io_uring.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use io_uring::opcode::PollAdd;
use io_uring::types::Fd;
use io_uring::{IoUring, squeue};
use mica_block::{Change, IoError};
use mica_queue::Buffer;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFlags, eventfd};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use smallvec::SmallVec;
use tokio::runtime::Handle;

use crate::abi::{self, Request};
use crate::lane::{Lane, change};

const MAX_THREADS: usize = 8;
const BATCH_WRITES: usize = 32;
const BATCH_BYTES: usize = 1 << 20;
const TURN_BYTES: usize = 128 << 10;
const BELL: u64 = u64::MAX;

/// Its threads last as long as the process.
pub struct Rings {
    mailboxes: Vec<Arc<Mailbox>>,
    next: AtomicUsize,
}

/// The kernel takes a queue's answers only from the thread that asked for its requests.
struct Mailbox {
    bell: OwnedFd,
    letters: Mutex<Vec<Letter>>,
}

enum Letter {
    Serve(Lane),
    Done(Ticket, Result<(), IoError>),
}

/// Names a request to its thread.
#[derive(Clone, Copy)]
struct Ticket {
    lane: u64,
    tag: u16,
}

struct Worker {
    ring: IoUring,
    mailbox: Arc<Mailbox>,
    runtime: Handle,
    /// With the number of tags that the kernel has not ended yet.
    lanes: HashMap<u64, (Arc<Lane>, u16)>,
    next_lane: u64,
    /// Writes of one lane that go into the log together. Their data is in `scratch`.
    writes: Vec<(Ticket, Request)>,
    scratch: Buffer,
}

impl Rings {
    pub fn start(runtime: &Handle) -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let start = |_| {
            let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let mailbox = Arc::new(Mailbox { bell, letters: Mutex::default() });
            let (theirs, runtime, (report, started)) =
                (mailbox.clone(), runtime.clone(), mpsc::channel());
            let work = move || match Worker::new(theirs, runtime) {
                Ok(worker) => report.send(Ok(())).map(|()| worker.serve()),
                Err(error) => report.send(Err(error)),
            };
            std::thread::Builder::new().name("mica-ublk".into()).spawn(work)?;
            started.recv().map_err(io::Error::other)?.map(|()| mailbox)
        };
        let mailboxes = (0..cores.min(MAX_THREADS)).map(start).collect::<io::Result<_>>()?;
        Ok(Self { mailboxes, next: 0.into() })
    }

    /// The thread keeps the lane until its device is stopped.
    pub(crate) fn serve(&self, lane: Lane) {
        let next = self.next.fetch_add(1, Relaxed);
        self.mailboxes[next % self.mailboxes.len()].post(Letter::Serve(lane));
    }
}

impl Mailbox {
    fn post(&self, letter: Letter) {
        let mut letters = self.letters.lock();
        letters.push(letter);
        if letters.len() == 1 {
            drop(letters);
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }
}

impl Worker {
    fn new(mailbox: Arc<Mailbox>, runtime: Handle) -> io::Result<Self> {
        let ring = IoUring::builder().setup_coop_taskrun().setup_cqsize(4096).build(256)?;
        // The kernel looks for no partitions on a device whose threads lack this capability.
        let mut sets = capabilities(None)?;
        sets.effective.remove(CapabilitySet::SYS_ADMIN);
        set_capabilities(None, sets)?;
        let (lanes, writes, scratch) = Default::default();
        Ok(Self { ring, mailbox, runtime, lanes, next_lane: 0, writes, scratch })
    }

    /// One system call sends all answers and waits for more requests.
    fn serve(mut self) {
        let (mut arrived, mut moved) = (Vec::new(), Vec::new());
        self.read_mail();
        loop {
            let _ = self.ring.submit_and_wait(arrived.is_empty().into());
            arrived.extend(self.ring.completion().map(|done| (done.user_data(), done.result())));
            let is_alone = arrived.len() == 1 && self.lanes.len() == 1;
            moved.clear();
            arrived.retain(|&(key, result)| {
                let ticket = Ticket { lane: key >> 16, tag: key as u16 };
                match result {
                    _ if key == BELL => self.read_mail(),
                    0 if !self.has_turn(ticket, &mut moved) => return true,
                    0 => self.take(ticket, is_alone),
                    _ => self.end(ticket, result),
                }
                false
            });
            self.write_batch(is_alone);
        }
    }

    /// `moved` has the bytes of each lane in this round. Past its share, a request waits for the next.
    fn has_turn(&self, ticket: Ticket, moved: &mut Vec<(u64, usize)>) -> bool {
        let Some((lane, _)) = self.lanes.get(&ticket.lane).filter(|_| self.lanes.len() > 1) else {
            return true;
        };
        let bytes = lane.request(ticket.tag).data_bytes();
        match moved.iter_mut().find(|(lane, _)| *lane == ticket.lane) {
            Some((_, so_far)) if *so_far >= TURN_BYTES => return false,
            Some((_, so_far)) => *so_far += bytes,
            None => moved.push((ticket.lane, bytes)),
        }
        true
    }

    fn read_mail(&mut self) {
        let _ = rustix::io::read(&self.mailbox.bell, &mut [0; 8]);
        let letters = std::mem::take(&mut *self.mailbox.letters.lock());
        for letter in letters {
            match letter {
                Letter::Done(ticket, outcome) => self.answer(ticket, outcome),
                Letter::Serve(lane) => {
                    self.next_lane += 1;
                    for tag in 0..lane.depth {
                        self.push(lane.exchange(tag, None), self.next_lane << 16 | u64::from(tag));
                    }
                    let tags = lane.depth;
                    self.lanes.insert(self.next_lane, (Arc::new(lane), tags));
                }
            }
        }
        let bell = Fd(self.mailbox.bell.as_raw_fd());
        self.push(PollAdd::new(bell, PollFlags::IN.bits().into()).build(), BELL);
    }

    /// `is_alone` says that no other request needs this thread now, and no other device ever.
    fn take(&mut self, ticket: Ticket, is_alone: bool) {
        let Some(lane) = self.lane(ticket) else { return };
        let request = lane.request(ticket.tag);
        let is_write = matches!(request.kind(), abi::WRITE | abi::DISCARD | abi::WRITE_ZEROES);
        if !is_write
            || self.writes.len() == BATCH_WRITES
            || self.scratch.len() >= BATCH_BYTES
            || self.writes.first().is_some_and(|(first, _)| first.lane != ticket.lane)
        {
            self.write_batch(false);
        }
        let data = self.scratch.room(request.data_bytes());
        match request.kind() {
            _ if *lane.closing.borrow() => self.answer(ticket, Err(IoError::Failed)),
            abi::READ if lane.block.try_read(request.offset(), data) => {
                let given = lane.give(ticket.tag, data);
                self.answer(ticket, given);
            }
            abi::READ => self.defer(lane, ticket),
            abi::FLUSH => self.flush(&lane, ticket, is_alone),
            _ if is_write && lane.take(ticket.tag, data).is_ok() => {
                self.scratch.filled(request.data_bytes());
                self.writes.push((ticket, request));
            }
            _ => self.answer(ticket, Err(IoError::Failed)),
        }
    }

    fn write_batch(&mut self, is_alone: bool) {
        let Some(lane) = self.writes.first().and_then(|(ticket, _)| self.lane(*ticket)) else {
            return;
        };
        let mut data = self.scratch.data();
        let changes: SmallVec<[Change; BATCH_WRITES]> = (self.writes.iter())
            .map(|(_, it)| change(it, data.split_off(..it.data_bytes()).unwrap_or_default()))
            .collect();
        let done = lane.block.try_write(&changes);
        drop(changes);
        self.scratch.consume(self.scratch.len());
        let mut writes = std::mem::take(&mut self.writes);
        for (index, (ticket, request)) in writes.drain(..).enumerate() {
            if index >= done {
                self.defer(lane.clone(), ticket);
            } else if request.wants_flush() {
                self.flush(&lane, ticket, is_alone);
            } else {
                self.answer(ticket, Ok(()));
            }
        }
        self.writes = writes;
    }

    fn flush(&mut self, lane: &Lane, ticket: Ticket, is_alone: bool) {
        if is_alone && lane.block.try_flush() {
            return self.answer(ticket, Ok(()));
        }
        let mailbox = self.mailbox.clone();
        lane.block.flush(Box::new(move |outcome| mailbox.post(Letter::Done(ticket, outcome))));
    }

    fn defer(&self, lane: Arc<Lane>, ticket: Ticket) {
        let mailbox = self.mailbox.clone();
        self.runtime.spawn(async move {
            let mut closing = lane.closing.clone();
            let outcome = tokio::select! {
                biased;
                _ = closing.wait_for(|closing| *closing) => Err(IoError::Failed),
                outcome = lane.wait_for(ticket.tag) => outcome,
            };
            mailbox.post(Letter::Done(ticket, outcome));
        });
    }

    fn answer(&mut self, ticket: Ticket, outcome: Result<(), IoError>) {
        if let Some((lane, _)) = self.lanes.get(&ticket.lane) {
            let entry = lane.exchange(ticket.tag, Some(lane.result(ticket.tag, outcome)));
            self.push(entry, ticket.lane << 16 | u64::from(ticket.tag));
        }
    }

    /// The kernel sends nothing more under this tag.
    fn end(&mut self, ticket: Ticket, result: i32) {
        if result != -Errno::NODEV.raw_os_error() {
            tracing::error!("ublk refused a command: {}", io::Error::from_raw_os_error(-result));
        }
        if let Some((_, tags)) = self.lanes.get_mut(&ticket.lane) {
            *tags -= 1;
            if *tags == 0 {
                self.lanes.remove(&ticket.lane);
            }
        }
    }

    fn lane(&self, ticket: Ticket) -> Option<Arc<Lane>> {
        self.lanes.get(&ticket.lane).map(|(lane, _)| lane.clone())
    }

    fn push(&mut self, entry: squeue::Entry, key: u64) {
        let entry = entry.user_data(key);
        // SAFETY: these entries point at no memory, and their descriptors stay open until they end.
        #[expect(unsafe_code)]
        while unsafe { self.ring.submission().push(&entry) }.is_err() {
            let _ = self.ring.submit();
        }
    }
}
