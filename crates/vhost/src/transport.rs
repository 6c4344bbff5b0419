//! Copying the data of requests from and to the guest's memory, and answering them.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, Weak};

use mica_block::{Change, Checksums, Deferred, InlineRead, IoError, Op, Transport};
use mica_queue::Buffer;

use crate::blk::HEADER_BYTES;
use crate::memory::Memory;
use crate::queue::Queue;
use crate::ring::Chain;

/// This much data stays in the processor's cache between its copy and its checksum.
pub const COPY_STEP_BYTES: usize = 128 << 10;

pub struct GuestTransport<'a> {
    pub queue: &'a Arc<Queue>,
    pub memory: &'a Memory,
    scratch: &'a mut Buffer,
    /// The checksums of a write that is longer than one step. A batch has at most one such write.
    checksums: Checksums,
}

impl<'a> GuestTransport<'a> {
    pub fn new(queue: &'a Arc<Queue>, memory: &'a Memory, scratch: &'a mut Buffer) -> Self {
        Self { queue, memory, scratch, checksums: Checksums::default() }
    }
}

impl Transport for GuestTransport<'_> {
    type Tag = Chain;
    type Deferred = DeferredRequest;

    const MAX_BATCH_BYTES: usize = 256 << 10;

    fn read(&mut self, chain: Chain, read: InlineRead) -> Option<Chain> {
        let (memory, mut at, mut outcome) = (self.memory, 0, Ok(()));
        let mut deliver = |data: &[u8]| {
            chain.writable.write(memory, at, data).unwrap_or_else(|fault| outcome = Err(fault));
            at += data.len();
        };
        let step = self.scratch.room(read.len.min(COPY_STEP_BYTES));
        if !read.in_steps(step, &mut deliver) {
            return Some(chain);
        }
        self.queue.complete(&chain, outcome);
        None
    }

    fn stage(&mut self, chain: &Chain, len: usize) -> Result<(), IoError> {
        let (data, is_long) = (self.scratch.room(len), len > COPY_STEP_BYTES);
        if is_long {
            self.checksums.clear();
        }
        for at in (0..len).step_by(COPY_STEP_BYTES) {
            let end = len.min(at + COPY_STEP_BYTES);
            let copied = chain.readable.read(self.memory, HEADER_BYTES + at, &mut data[at..end]);
            copied.map_err(|_| IoError::Failed)?;
            if is_long {
                self.checksums.update(&data[..end]);
            }
        }
        self.scratch.filled(len);
        Ok(())
    }

    fn write<'a>(&'a self, _: &'a Chain, offset: u64, staged: Range<usize>) -> Change<'a> {
        let is_long = staged.len() > COPY_STEP_BYTES;
        let change = Change::write(offset, &self.scratch.data()[staged]);
        if is_long { self.checksums.attach_to(change) } else { change }
    }

    fn unstage(&mut self) {
        self.scratch.consume(self.scratch.len());
    }

    fn is_idle(&self) -> bool {
        self.queue.registration.is_alone() && {
            let state = self.queue.state.lock();
            state.unanswered == 1 && matches!(state.ring.has_request(), Ok(false))
        }
    }

    fn complete(&mut self, chain: Chain, outcome: Result<(), IoError>) {
        self.queue.complete(&chain, outcome);
    }

    fn defer(&mut self, chain: Chain, _: Op) -> Option<DeferredRequest> {
        Some(DeferredRequest { chain, queue: Arc::downgrade(self.queue) })
    }
}

pub struct DeferredRequest {
    chain: Chain,
    /// The reference is weak so that closing the queue does not wait for a flush.
    queue: Weak<Queue>,
}

impl Deferred for DeferredRequest {
    fn payload(&self, bytes: Range<usize>) -> Result<Cow<'_, [u8]>, IoError> {
        let (queue, mut data) =
            (self.queue.upgrade().ok_or(IoError::Failed)?, vec![0; bytes.len()]);
        let copied = self.chain.readable.read(
            &queue.export.memory.read(),
            HEADER_BYTES + bytes.start,
            &mut data,
        );
        copied.map(|()| data.into()).map_err(|_| IoError::Failed)
    }

    fn deliver(&mut self, at: usize, data: Vec<u8>) -> Result<(), IoError> {
        let queue = self.queue.upgrade().ok_or(IoError::Failed)?;
        self.chain
            .writable
            .write(&queue.export.memory.read(), at, &data)
            .map_err(|_| IoError::Failed)
    }

    fn complete_read(self, data: &[u8], _: bool) {
        let Some(queue) = self.queue.upgrade() else { return };
        let outcome = self.chain.writable.write(&queue.export.memory.read(), 0, data);
        queue.complete(&self.chain, outcome);
    }

    fn is_client_gone(&self) -> bool {
        self.queue.strong_count() == 0
    }

    fn complete(self, outcome: Result<(), IoError>) {
        self.queue.upgrade().inspect(|queue| queue.complete(&self.chain, outcome));
    }

    /// The request stays in flight, to be served after a handover or when the VMM reconnects.
    fn cancel(self) {}
}
