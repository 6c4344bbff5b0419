//! The fixed pool of threads that serves the queues of all devices, each with one io_uring.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use io_uring::IoUring;
use io_uring::opcode::PollAdd;
use io_uring::types::Fd;
use mica_block::{Batch, IoError, ReadRing, Transport};
use mica_queue::Buffer;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tokio::runtime::Handle;

use crate::mailbox::{Mailbox, Message, RequestId};
use crate::queue::Queue;
use crate::transport::{RingTransport, push};

const MAX_THREADS: usize = 8;
/// What a queue may move in one round if it shares its thread.
const QUANTUM_BYTES: usize = 128 << 10;
/// The user data of the poll on the mailbox.
const WAKEUP: u64 = u64::MAX;
/// The user data of the poll on the thread's [`ReadRing`].
const READS: u64 = u64::MAX - 1;

/// The threads last as long as the process.
pub struct Rings {
    mailboxes: Vec<Arc<Mailbox>>,
    next: AtomicUsize,
    pub(crate) runtime: Handle,
}

struct Worker {
    ring: IoUring,
    mailbox: Arc<Mailbox>,
    queues: HashMap<u64, Served>,
    next_queue: u64,
    /// Counts the passes of the thread's loop.
    round: u64,
    scratch: Buffer,
}

struct Served {
    queue: Arc<Queue>,
    /// The number of tags that the kernel has not ended yet.
    live_tags: u16,
    /// The last round in which the queue was served, and the bytes that it moved then.
    round: u64,
    moved_bytes: usize,
}

/// An entry of the completion queue. A result of 0 for a tag means that a request has arrived.
#[derive(Clone, Copy)]
struct Event {
    id: RequestId,
    result: i32,
}

impl Event {
    fn is_request(&self) -> bool {
        self.result == 0 && self.id.user_data() < READS
    }
}

impl Rings {
    pub fn start(runtime: &Handle) -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let start = |_| {
            let mailbox = Arc::new(Mailbox::new()?);
            let (theirs, (report, started)) = (mailbox.clone(), mpsc::channel());
            let work = move || match Worker::new(theirs) {
                Ok(worker) => report.send(Ok(())).map(|()| worker.serve()),
                Err(error) => report.send(Err(error)),
            };
            std::thread::Builder::new().name("mica-ublk".into()).spawn(work)?;
            started.recv().map_err(io::Error::other)?.map(|()| mailbox)
        };
        let mailboxes = (0..cores.min(MAX_THREADS)).map(start).collect::<io::Result<_>>()?;
        Ok(Self { mailboxes, next: 0.into(), runtime: runtime.clone() })
    }

    /// Gives the queue to a thread, which keeps it until its device is stopped.
    pub(crate) fn serve(&self, queue: Queue) {
        let next = self.next.fetch_add(1, Relaxed);
        self.mailboxes[next % self.mailboxes.len()].post(Message::Serve(queue));
    }
}

impl Worker {
    fn new(mailbox: Arc<Mailbox>) -> io::Result<Self> {
        let ring = IoUring::builder().setup_coop_taskrun().setup_cqsize(4096).build(256)?;
        // The kernel scans for no partitions on a device whose threads lack this capability.
        let mut sets = capabilities(None)?;
        sets.effective.remove(CapabilitySet::SYS_ADMIN);
        set_capabilities(None, sets)?;
        let (queues, scratch) = Default::default();
        Ok(Self { ring, mailbox, queues, next_queue: 0, round: 0, scratch })
    }

    /// In each round, one system call sends all completions and waits for more requests.
    fn serve(mut self) {
        let (mut events, mut postponed) = (Vec::new(), Vec::new());
        self.read_mailbox();
        // Without a ring for reads, the dispatcher defers those that wait for the SSD.
        let mut completions = -1;
        let reads = ReadRing::install(|descriptor| {
            completions = descriptor.as_raw_fd();
            self.watch(completions, READS);
            Ok(())
        });
        let reads = reads.as_deref().ok();
        loop {
            let may_wait = reads.is_none_or(ReadRing::submit) && events.is_empty();
            let _ = self.ring.submit_and_wait(may_wait.into());
            reads.map(ReadRing::complete);
            events.extend(self.ring.completion().map(|entry| Event {
                id: RequestId::from_user_data(entry.user_data()),
                result: entry.result(),
            }));
            self.round += 1;
            let is_idle = events.len() == 1 && self.queues.len() == 1;
            let share_a_batch =
                |a: &Event, b: &Event| a.is_request() && b.is_request() && a.id.queue == b.id.queue;
            for run in events.chunk_by(share_a_batch) {
                match run[0] {
                    first if first.is_request() => {
                        postponed.extend_from_slice(self.serve_requests(run, is_idle))
                    }
                    first if first.id.user_data() == WAKEUP => self.read_mailbox(),
                    first if first.id.user_data() == READS => self.watch(completions, READS),
                    first => self.end_tag(first),
                }
            }
            events.clear();
            events.append(&mut postponed);
        }
    }

    /// Serves requests of one queue, and returns those that exceed its quantum for this round.
    fn serve_requests<'a>(&mut self, mut run: &'a [Event], is_idle: bool) -> &'a [Event] {
        let Self { ring, mailbox, queues, round, scratch, .. } = self;
        let quantum = if queues.len() > 1 { QUANTUM_BYTES } else { usize::MAX };
        let Some(served) = queues.get_mut(&run[0].id.queue) else { return &[] };
        if served.round != *round {
            (served.round, served.moved_bytes) = (*round, 0);
        }
        let queue = &served.queue;
        let mut batch =
            Batch::new(&queue.dispatcher, RingTransport { ring, mailbox, queue, scratch, is_idle });
        while served.moved_bytes < quantum
            && let Some(event) = run.split_off_first()
        {
            let request = queue.request(event.id.tag);
            served.moved_bytes += request.data_bytes();
            match request.to_block_request().filter(|_| !queue.dispatcher.is_closing()) {
                Some(request) => batch.submit(event.id, request),
                None => batch.transport.complete(event.id, Err(IoError::Failed)),
            }
        }
        batch.submit_writes();
        run
    }

    fn read_mailbox(&mut self) {
        for message in self.mailbox.take() {
            match message {
                Message::Done(id, outcome) => {
                    if let Some(served) = self.queues.get(&id.queue) {
                        push(
                            &mut self.ring,
                            served.queue.completion(id.tag, outcome),
                            id.user_data(),
                        );
                    }
                }
                Message::Serve(queue) => {
                    self.next_queue += 1;
                    for tag in 0..queue.depth {
                        let id = RequestId { queue: self.next_queue, tag };
                        push(&mut self.ring, queue.io_command(tag, None), id.user_data());
                    }
                    let served = Served {
                        live_tags: queue.depth,
                        queue: Arc::new(queue),
                        round: 0,
                        moved_bytes: 0,
                    };
                    self.queues.insert(self.next_queue, served);
                }
            }
        }
        self.watch(self.mailbox.wakeup.as_raw_fd(), WAKEUP);
    }

    /// Asks for one event, as soon as the descriptor is readable.
    fn watch(&mut self, descriptor: RawFd, user_data: u64) {
        let poll = PollAdd::new(Fd(descriptor), PollFlags::IN.bits().into());
        push(&mut self.ring, poll.build(), user_data);
    }

    /// The kernel sends no more requests with this tag. The queue is dropped with its last tag.
    fn end_tag(&mut self, Event { id, result }: Event) {
        if result != -Errno::NODEV.raw_os_error() {
            tracing::error!("ublk refused a command: {}", io::Error::from_raw_os_error(-result));
        }
        if let Some(served) = self.queues.get_mut(&id.queue) {
            served.live_tags -= 1;
            if served.live_tags == 0 {
                self.queues.remove(&id.queue);
            }
        }
    }
}
