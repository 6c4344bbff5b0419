//! A thread's io_uring, and the reads that are in flight on it.

use std::cell::{OnceCell, RefCell};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use io_uring::types::Fd;
use io_uring::{IoUring, opcode};
use slab::Slab;

use super::buffers::{AlignedBuffer, BufferPool};
use super::plan::PlannedRead;

const MAX_TRANSFERS: usize = 1024;
const MAX_BYTES: usize = 32 << 20;
/// The SSD begins on this many transfers while the thread plans further ones.
const SUBMIT_AFTER: usize = 8;

thread_local! {
    static RING: OnceCell<Rc<ReadRing>> = const { OnceCell::new() };
}

/// Gets the verified data, or `None` if the read has to be repeated in another way. The flag says
/// that data for the same client follows at once.
pub type ReadDone = Box<dyn FnOnce(Option<&[u8]>, bool)>;

/// The thread that installs one calls [`Self::submit`] before it waits, and [`Self::complete`] after.
pub struct ReadRing(RefCell<State>);

struct State {
    uring: IoUring,
    reads: Slab<Read>,
    /// These count what has not completed yet.
    transfers: usize,
    bytes: usize,
    buffers: BufferPool,
}

struct Read {
    plan: Box<dyn PlannedRead>,
    buffer: AlignedBuffer,
    transfers_left: usize,
    /// A transfer that fails or is cut short leaves this above 0.
    missing_bytes: usize,
    client: usize,
    done: ReadDone,
}

struct Finished {
    buffer: AlignedBuffer,
    data: Option<Range<usize>>,
    client: usize,
    done: ReadDone,
}

impl ReadRing {
    /// Fails where io_uring is not permitted.
    pub fn check() -> io::Result<()> {
        Self::new().map(drop)
    }

    fn new() -> io::Result<Self> {
        // The flag spares the thread an interrupt for each completion. Linux has it since 5.19.
        let uring = IoUring::builder().setup_coop_taskrun().build(MAX_TRANSFERS as u32);
        let uring = uring.or_else(|_| IoUring::new(MAX_TRANSFERS as u32))?;
        let (reads, buffers) = Default::default();
        Ok(Self(RefCell::new(State { uring, reads, transfers: 0, bytes: 0, buffers })))
    }

    /// Gives this thread a ring. `watch` has to make the thread wake up whenever the descriptor is
    /// readable, which it is while reads have completed.
    pub fn install(watch: impl FnOnce(BorrowedFd) -> io::Result<()>) -> io::Result<Rc<Self>> {
        let ring = Self::new()?;
        watch(ring.0.borrow().uring.as_fd())?;
        Ok(RING.with(|it| it.get_or_init(|| Rc::new(ring)).clone()))
    }

    pub(crate) fn of_this_thread() -> Option<Rc<Self>> {
        RING.with(|ring| ring.get().cloned())
    }

    /// Whether this thread has a ring on which reads are in flight.
    pub fn is_busy_on_this_thread() -> bool {
        Self::of_this_thread().is_some_and(|ring| ring.is_busy())
    }

    /// Whether reads are in flight.
    pub fn is_busy(&self) -> bool {
        self.0.borrow().transfers > 0
    }

    pub(crate) fn has_room_for(&self, plan: &dyn PlannedRead) -> bool {
        let state = self.0.borrow();
        (1..=MAX_TRANSFERS - state.transfers).contains(&plan.transfers().len())
            && state.bytes + plan.buffer_bytes() <= MAX_BYTES
    }

    /// The ring must have room for the plan. `client` tells one client's reads from another's.
    pub(crate) fn start(&self, plan: Box<dyn PlannedRead>, client: usize, done: ReadDone) {
        let State { uring, reads, transfers, bytes, buffers } = &mut *self.0.borrow_mut();
        let (mut buffer, entry) = (buffers.take(plan.buffer_bytes()), reads.vacant_entry());
        let (memory, mut queue) = (buffer.bytes().as_mut_ptr_range(), uring.submission());
        let mut missing_bytes = 0;
        for transfer in plan.transfers() {
            let (into, len) = (memory.start.wrapping_add(transfer.into.start), transfer.into.len());
            assert!(transfer.into.end <= memory.end.addr() - memory.start.addr());
            let read = opcode::Read::new(Fd(transfer.descriptor), into, len as u32);
            let read = read.offset(transfer.at).build().user_data(entry.key() as u64);
            // SAFETY: the memory lies within the buffer, which is neither touched nor freed until
            // all of the plan's transfers have completed.
            #[expect(unsafe_code)]
            unsafe { queue.push(&read) }.expect("the queue has room for all that is in flight");
            missing_bytes += len;
        }
        let (transfers_left, unsubmitted) = (plan.transfers().len(), queue.len());
        drop(queue);
        (*transfers, *bytes) = (*transfers + transfers_left, *bytes + plan.buffer_bytes());
        entry.insert(Read { plan, buffer, transfers_left, missing_bytes, client, done });
        if unsubmitted >= SUBMIT_AFTER {
            let _ = uring.submit();
        }
    }

    /// Hands the new transfers to the kernel. It returns false if the kernel has not taken them
    /// all, and the thread must then call it again instead of sleeping.
    pub fn submit(&self) -> bool {
        let uring = &mut self.0.borrow_mut().uring;
        if !uring.submission().is_empty() {
            let _ = uring.submit();
        }
        uring.submission().is_empty()
    }

    /// Finishes the reads that have completed, and returns whether there were any.
    pub fn complete(&self) -> bool {
        let mut finished = self.0.borrow_mut().reap().into_iter().peekable();
        let has_any = finished.len() > 0;
        while let Some(Finished { mut buffer, data, client, done }) = finished.next() {
            let more_follows =
                finished.peek().is_some_and(|next| next.client == client && next.data.is_some());
            done(data.map(|range| &buffer.bytes()[range]), more_follows);
            self.0.borrow_mut().buffers.give(buffer);
        }
        has_any
    }
}

impl State {
    fn reap(&mut self) -> Vec<Finished> {
        let mut finished = Vec::new();
        for completion in self.uring.completion() {
            let key = completion.user_data() as usize;
            let read = &mut self.reads[key];
            read.missing_bytes -= usize::try_from(completion.result()).unwrap_or(0);
            read.transfers_left -= 1;
            self.transfers -= 1;
            if read.transfers_left == 0 {
                let Read { plan, mut buffer, missing_bytes, client, done, .. } =
                    self.reads.remove(key);
                self.bytes -= plan.buffer_bytes();
                let data = (missing_bytes == 0).then(|| plan.finish(buffer.bytes())).flatten();
                finished.push(Finished { buffer, data, client, done });
            }
        }
        finished
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // The kernel may still write to the buffers of the reads in flight.
        self.reads.drain().for_each(std::mem::forget);
    }
}
