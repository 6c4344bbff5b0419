//! Moving the data of a connection's requests, and replying to them.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use mica_block::{Change, Checksums, Deferred, InlineRead, IoError, Op, Span, Transport};
use mica_queue::Buffer;

use crate::outbox::Outbox;
use crate::wire::Request;

/// After a request has had to wait behind an inline flush, this many flushes are deferred.
const FLUSHES_TO_DEFER: u32 = 255;

/// A request that is still in the connection's input buffer.
pub struct Received<'a> {
    pub request: Request,
    pub payload: &'a [u8],
    /// Only the first request in the buffer can have had its checksums taken while it arrived.
    pub checksums: Option<&'a Checksums>,
}

pub struct SocketTransport<'a> {
    pub outbox: &'a Arc<Outbox>,
    pub replies: &'a mut Buffer,
    /// The bytes that count against the connection's quantum.
    pub moved_bytes: usize,
    pub flushes_to_defer: &'a mut u32,
    /// Whether the client has sent nothing after the current request.
    pub is_last: bool,
}

impl<'a> Transport for SocketTransport<'a> {
    type Tag = Received<'a>;
    type Deferred = DeferredRequest;

    fn read(&mut self, tag: Received<'a>, read: InlineRead) -> Option<Received<'a>> {
        let header = tag.request.data_header();
        let len = header.len() + read.len;
        let (head, data) = self.replies.room(len).split_at_mut(header.len());
        if !read.fill(data) {
            return Some(tag);
        }
        head.copy_from_slice(&header);
        self.replies.filled(len);
        self.moved_bytes += len;
        None
    }

    fn write<'b>(&'b self, tag: &'b Received<'a>, offset: u64, _: Range<usize>) -> Change<'b> {
        let change = Change::write(offset, tag.payload);
        tag.checksums.map_or(change, |checksums| checksums.attach_to(change))
    }

    fn is_idle(&self) -> bool {
        self.is_last
            && self.replies.is_empty()
            && *self.flushes_to_defer == 0
            && self.outbox.registration.is_alone()
    }

    fn complete(&mut self, tag: Received<'a>, outcome: Result<(), IoError>) {
        self.replies.push(&tag.request.reply(outcome));
    }

    fn complete_flush(&mut self, tag: Received<'a>) {
        if rustix::io::ioctl_fionread(&self.outbox.socket) != Ok(0) {
            *self.flushes_to_defer = FLUSHES_TO_DEFER;
        }
        self.complete(tag, Ok(()));
    }

    fn defer(&mut self, tag: Received<'a>, op: Op) -> Option<DeferredRequest> {
        // After a handover, the next process must not repeat a write of which only the flush remains.
        let (remaining, payload) = if op == Op::Flush {
            *self.flushes_to_defer = self.flushes_to_defer.saturating_sub(1);
            (tag.request.as_flush(), Arc::default())
        } else {
            (tag.request, Arc::<[u8]>::from(tag.payload))
        };
        let (id, outbox) = (self.outbox.defer(remaining, payload.clone()), self.outbox.clone());
        Some(DeferredRequest { id, request: tag.request, payload, reply: Vec::new(), outbox })
    }
}

pub struct DeferredRequest {
    id: u64,
    request: Request,
    payload: Arc<[u8]>,
    /// The parts of a reply that carries data.
    reply: Vec<Vec<u8>>,
    outbox: Arc<Outbox>,
}

impl Deferred for DeferredRequest {
    fn payload(&self, bytes: Range<usize>) -> Result<Cow<'_, [u8]>, IoError> {
        Ok(self.payload[bytes].into())
    }

    fn deliver(&mut self, _: usize, data: Vec<u8>) -> Result<(), IoError> {
        self.reply = vec![self.request.data_header().to_vec(), data];
        Ok(())
    }

    fn complete_read(self, data: &[u8], more_follows: bool) {
        self.outbox.complete_read(self.id, &self.request.data_header(), data, more_follows);
    }

    fn deliver_spans(&mut self, spans: &[Span]) {
        self.reply = vec![self.request.spans_reply(spans)];
    }

    fn is_client_gone(&self) -> bool {
        !self.outbox.expects_reply(self.id)
    }

    fn complete(self, outcome: Result<(), IoError>) {
        match outcome {
            Ok(()) if !self.reply.is_empty() => self.outbox.complete(self.id, self.reply),
            _ => self.outbox.complete(self.id, [self.request.reply(outcome).to_vec()]),
        }
    }

    /// No reply is due: either the client is gone, or the next process serves the request.
    fn cancel(self) {}
}
