//! Moving the data of ublk requests, and completing them.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, Weak};

use io_uring::{IoUring, squeue};
use mica_block::{Change, Deferred, InlineRead, IoError, Op, Transport};
use mica_queue::Buffer;

use crate::mailbox::{Mailbox, Message, RequestId};
use crate::queue::Queue;

pub struct RingTransport<'a> {
    pub ring: &'a mut IoUring,
    pub mailbox: &'a Arc<Mailbox>,
    pub queue: &'a Arc<Queue>,
    pub scratch: &'a mut Buffer,
    /// Whether the thread has no other request in this round, and no other queue.
    pub is_idle: bool,
}

impl Transport for RingTransport<'_> {
    type Tag = RequestId;
    type Deferred = DeferredRequest;

    const MAX_BATCH_BYTES: usize = 1 << 20;

    fn read(&mut self, id: RequestId, read: InlineRead) -> Option<RequestId> {
        let data = self.scratch.room(read.len);
        if !read.fill(data) {
            return Some(id);
        }
        let outcome = self.queue.copy_out(id.tag, data);
        self.complete(id, outcome);
        None
    }

    fn stage(&mut self, id: &RequestId, len: usize) -> Result<(), IoError> {
        self.queue.copy_in(id.tag, self.scratch.room(len))?;
        self.scratch.filled(len);
        Ok(())
    }

    fn write<'a>(&'a self, _: &'a RequestId, offset: u64, staged: Range<usize>) -> Change<'a> {
        Change::write(offset, &self.scratch.data()[staged])
    }

    fn unstage(&mut self) {
        self.scratch.consume(self.scratch.len());
    }

    fn is_idle(&self) -> bool {
        self.is_idle
    }

    fn complete(&mut self, id: RequestId, outcome: Result<(), IoError>) {
        push(self.ring, self.queue.completion(id.tag, outcome), id.user_data());
    }

    fn defer(&mut self, id: RequestId, _: Op) -> Option<DeferredRequest> {
        Some(DeferredRequest {
            id,
            queue: Arc::downgrade(self.queue),
            mailbox: self.mailbox.clone(),
        })
    }
}

pub struct DeferredRequest {
    id: RequestId,
    /// The thread keeps the queue for as long as the kernel waits for any of its requests.
    queue: Weak<Queue>,
    mailbox: Arc<Mailbox>,
}

impl Deferred for DeferredRequest {
    fn payload(&self, bytes: Range<usize>) -> Result<Cow<'_, [u8]>, IoError> {
        let mut data = vec![0; bytes.len()];
        self.queue.upgrade().ok_or(IoError::Failed)?.copy_in(self.id.tag, &mut data)?;
        Ok(data.into())
    }

    fn deliver(&mut self, _: usize, data: Vec<u8>) -> Result<(), IoError> {
        self.queue.upgrade().ok_or(IoError::Failed)?.copy_out(self.id.tag, &data)
    }

    fn complete_read(self, data: &[u8], _: bool) {
        let queue = self.queue.upgrade().ok_or(IoError::Failed);
        let outcome = queue.and_then(|queue| queue.copy_out(self.id.tag, data));
        self.complete(outcome);
    }

    fn complete(self, outcome: Result<(), IoError>) {
        self.mailbox.post(Message::Done(self.id, outcome));
    }
}

/// Queues a ublk command or a poll for the ring's next system call.
pub fn push(ring: &mut IoUring, entry: squeue::Entry, user_data: u64) {
    let entry = entry.user_data(user_data);
    // SAFETY: these entries point at no memory, and their descriptors stay open until they end.
    #[expect(unsafe_code)]
    while unsafe { ring.submission().push(&entry) }.is_err() {
        let _ = ring.submit();
    }
}
