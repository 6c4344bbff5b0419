//! Moving the data of FUSE requests, and replying to them.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use mica_block::{Change, Deferred, InlineRead, IoError, Op, Transport};
use mica_queue::Buffer;
use rustix::io::Errno;

use crate::journal::Inbox;
use crate::session::Session;
use crate::wire::{self, Request};

/// Serves the one request that is in the inbox, which therefore needs no tag.
pub struct InboxTransport<'a> {
    pub session: &'a Arc<Session>,
    pub inbox: &'a mut Inbox,
    pub scratch: &'a mut Buffer,
}

impl Transport for InboxTransport<'_> {
    type Tag = ();
    type Deferred = DeferredRequest;

    fn read(&mut self, (): (), read: InlineRead) -> Option<()> {
        let data = self.scratch.room(read.len);
        if !data.is_empty() && !read.fill(data) {
            return Some(());
        }
        self.session.reply(&self.inbox.request(), Ok(data));
        self.inbox.clear();
        None
    }

    fn write<'a>(&'a self, (): &'a (), offset: u64, _: Range<usize>) -> Change<'a> {
        Change::write(offset, self.inbox.payload())
    }

    fn is_idle(&self) -> bool {
        self.session.registration.is_alone()
    }

    fn complete(&mut self, (): (), outcome: Result<(), IoError>) {
        self.session.complete_inbox(self.inbox, outcome.map_err(errno));
    }

    fn defer(&mut self, (): (), _: Op) -> Option<DeferredRequest> {
        let Some(slot) = self.session.save_to_slot(self.inbox) else {
            self.session.complete_inbox(self.inbox, Err(Errno::NOMEM));
            return None;
        };
        let (request, data) = (self.inbox.request(), self.inbox.payload().to_vec());
        self.inbox.clear();
        Some(DeferredRequest { slot, request, data, session: self.session.clone() })
    }
}

pub struct DeferredRequest {
    pub slot: usize,
    pub request: Request,
    /// A write's payload, or a read's result.
    pub data: Vec<u8>,
    pub session: Arc<Session>,
}

impl Deferred for DeferredRequest {
    fn payload(&self, bytes: Range<usize>) -> Result<Cow<'_, [u8]>, IoError> {
        Ok(self.data[bytes].into())
    }

    fn deliver(&mut self, _: usize, data: Vec<u8>) -> Result<(), IoError> {
        self.data = data;
        Ok(())
    }

    /// Repeating a read does no harm, so it is not marked as done.
    fn complete_read(self, data: &[u8], _: bool) {
        self.session.reply(&self.request, Ok(data));
        self.session.free(self.slot, self.request);
    }

    fn complete(mut self, outcome: Result<(), IoError>) {
        if self.request.opcode == wire::READ && outcome.is_ok() {
            let data = std::mem::take(&mut self.data);
            self.complete_read(&data, false);
        } else {
            self.session.complete_slot(self.slot, self.request, outcome.map_err(errno));
        }
    }
}

fn errno(error: IoError) -> Errno {
    match error {
        IoError::OutOfRange => Errno::NOSPC,
        IoError::ReadOnly => Errno::ROFS,
        IoError::Failed => Errno::IO,
    }
}
