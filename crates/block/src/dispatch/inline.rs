//! Running requests on the thread that received them.
//!
//! This is the hot path. A request that finishes here costs no allocation, copy, lock or thread hop
//! beyond what its transport and the disk need.

use std::ops::Range;

use smallvec::SmallVec;

use super::deferred::{Deferred, Dispatcher};
use super::request::{FlushKind, Op, Request};
use crate::{Block, Change, IoError, ReadRing};

const MAX_BATCH_WRITES: usize = 32;

/// How a front end moves data and sends replies on the thread that receives its requests.
///
/// Each request ends in one of [`Self::read`], [`Self::complete`], [`Self::complete_flush`] and
/// [`Self::defer`].
pub trait Transport {
    /// What the front end needs in order to reply to one request.
    type Tag;
    type Deferred: Deferred;

    /// Writes are gathered until they have this much data.
    const MAX_BATCH_BYTES: usize = usize::MAX;

    /// Gives `read` memory to fill, and replies. Returns the tag if the disk declines.
    fn read(&mut self, tag: Self::Tag, read: InlineRead) -> Option<Self::Tag>;

    /// Copies a write's data behind the data that is already staged, where the client cannot change
    /// it. A transport that has already received the data needs no staging.
    fn stage(&mut self, _tag: &Self::Tag, _len: usize) -> Result<(), IoError> {
        Ok(())
    }

    /// Returns a write with its data, which is at `staged` if the transport stages data.
    fn write<'a>(&'a self, tag: &'a Self::Tag, offset: u64, staged: Range<usize>) -> Change<'a>;

    /// Discards all staged data.
    fn unstage(&mut self) {}

    /// Whether the thread has nothing else to do, so that it may wait for a flush itself.
    fn is_idle(&self) -> bool;

    /// Replies to a request that returns no data.
    fn complete(&mut self, tag: Self::Tag, outcome: Result<(), IoError>);

    /// Replies to a request for which this thread has waited for a flush.
    fn complete_flush(&mut self, tag: Self::Tag) {
        self.complete(tag, Ok(()));
    }

    /// Prepares to finish the request later, on any thread. `op` is what remains to be done: for a FUA
    /// write whose data is written, that is a flush. Returns `None` if it has replied with an error.
    fn defer(&mut self, tag: Self::Tag, op: Op) -> Option<Self::Deferred>;
}

/// A read that the disk either finishes at once or declines.
pub struct InlineRead<'a> {
    block: &'a dyn Block,
    offset: u64,
    pub len: usize,
}

impl InlineRead<'_> {
    /// Fills `buffer`, which has [`Self::len`] bytes. Returns false if the disk declines.
    #[inline]
    pub fn fill(self, buffer: &mut [u8]) -> bool {
        self.block.try_read(self.offset, buffer)
    }

    /// See [`Block::try_read_in_steps`].
    #[inline]
    pub fn in_steps(self, step: &mut [u8], deliver: &mut dyn FnMut(&[u8])) -> bool {
        self.block.try_read_in_steps(self.offset, self.len, step, deliver)
    }
}

/// Requests that arrived together. Consecutive writes among them reach the disk in one call, so the
/// caller must end with [`Self::submit_writes`].
pub struct Batch<'a, T: Transport> {
    dispatcher: &'a Dispatcher,
    pub transport: T,
    writes: SmallVec<[(T::Tag, Request); MAX_BATCH_WRITES]>,
    write_bytes: usize,
}

impl<'a, T: Transport> Batch<'a, T> {
    #[inline]
    pub fn new(dispatcher: &'a Dispatcher, transport: T) -> Self {
        Self { dispatcher, transport, writes: SmallVec::new(), write_bytes: 0 }
    }

    /// Starts the request, or adds it to the gathered writes. Those start before any other request.
    pub fn submit(&mut self, tag: T::Tag, request: Request) {
        let is_full =
            self.writes.len() == MAX_BATCH_WRITES || self.write_bytes >= T::MAX_BATCH_BYTES;
        if is_full || !request.changes_disk() {
            self.submit_writes();
        }
        let (dispatcher, transport, len) =
            (self.dispatcher, &mut self.transport, request.data_bytes());
        match request.op {
            _ if dispatcher.needs_steps(&request) => defer(dispatcher, transport, tag, request),
            Op::Read => {
                let read = InlineRead { block: dispatcher.block(), offset: request.offset, len };
                let declined = transport.read(tag, read);
                if let Some(deferred) = declined.and_then(|tag| transport.defer(tag, Op::Read)) {
                    dispatcher.read_from_ssd(request, deferred);
                }
            }
            Op::Write => match transport.stage(&tag, len) {
                Ok(()) => {
                    self.write_bytes += len;
                    self.writes.push((tag, request));
                }
                failed => transport.complete(tag, failed),
            },
            Op::Zero | Op::Discard => self.writes.push((tag, request)),
            Op::Flush => flush(dispatcher, transport, tag, FlushKind::Full, true),
            Op::BlockStatus => defer(dispatcher, transport, tag, request),
        }
    }

    /// Hands the gathered writes to the disk, and defers those that it declines.
    pub fn submit_writes(&mut self) {
        if self.writes.is_empty() {
            return;
        }
        let (done, is_single) = (self.try_writes(), self.writes.len() == 1);
        let (dispatcher, transport) = (self.dispatcher, &mut self.transport);
        transport.unstage();
        self.write_bytes = 0;
        for (index, (tag, request)) in self.writes.drain(..).enumerate() {
            if index >= done {
                defer(dispatcher, transport, tag, request);
            } else if let Some(kind) = request.flush {
                flush(dispatcher, transport, tag, kind, is_single);
            } else {
                transport.complete(tag, Ok(()));
            }
        }
    }

    fn try_writes(&self) -> usize {
        let (mut changes, mut end) = (SmallVec::<[Change; MAX_BATCH_WRITES]>::new(), 0);
        for (tag, request) in &self.writes {
            let staged = end..end + request.data_bytes();
            end = staged.end;
            changes.push(match request.op {
                Op::Write => self.transport.write(tag, request.offset, staged),
                _ => request.change_without_data(),
            });
        }
        self.dispatcher.block().try_write(&changes)
    }
}

/// A client that only waits for this flush is spared the hop to another thread.
fn flush<T: Transport>(
    dispatcher: &Dispatcher,
    transport: &mut T,
    tag: T::Tag,
    kind: FlushKind,
    is_single: bool,
) {
    if is_single
        && transport.is_idle()
        && !ReadRing::is_busy_on_this_thread()
        && dispatcher.block().try_flush()
    {
        transport.complete_flush(tag);
    } else {
        defer(dispatcher, transport, tag, Request { flush: Some(kind), ..Request::FLUSH });
    }
}

fn defer<T: Transport>(dispatcher: &Dispatcher, transport: &mut T, tag: T::Tag, request: Request) {
    if let Some(deferred) = transport.defer(tag, request.op) {
        dispatcher.defer(request, deferred);
    }
}
