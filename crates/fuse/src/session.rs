//! The state of one FUSE connection, and the order in which a request is journalled and answered.

use std::io::IoSlice;
use std::os::fd::OwnedFd;

use mica_block::Dispatcher;
use mica_queue::{EventFlags, Registration};
use parking_lot::Mutex;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::journal::{Inbox, Journal, Outcome};
use crate::wire::{self, Reply, Request};

/// The lock of `inbox` is always taken before that of `free_slots`.
pub struct Session {
    pub connection: OwnedFd,
    pub registration: Registration,
    pub journal: Journal,
    pub inbox: Mutex<Inbox>,
    /// No request is read while no slot is free.
    pub free_slots: Mutex<Vec<usize>>,
    pub dispatcher: Dispatcher,
}

impl Session {
    pub fn has_room(&self) -> bool {
        let free_slots = self.free_slots.lock();
        if free_slots.is_empty() {
            let _ = self.registration.set_interest(&self.connection, EventFlags::empty());
        }
        !free_slots.is_empty()
    }

    /// Answers the request in the inbox without data. It is marked as done first.
    pub fn complete_inbox(&self, inbox: &mut Inbox, outcome: Outcome) {
        inbox.mark_done(outcome);
        self.acknowledge(&inbox.request(), outcome);
        inbox.clear();
    }

    /// Copies the request in the inbox to a free slot of the journal.
    pub fn save_to_slot(&self, inbox: &Inbox) -> Option<usize> {
        let slot = self.free_slots.lock().pop()?;
        if self.journal.save(slot, inbox.request(), inbox.payload()).is_err() {
            self.free_slots.lock().push(slot);
            return None;
        }
        Some(slot)
    }

    pub fn complete_slot(&self, slot: usize, request: Request, outcome: Outcome) {
        // The slot's page was written before, so this needs no memory and does not fail.
        let _ = self.journal.mark_done(slot, request, outcome);
        self.acknowledge(&request, outcome);
        self.free(slot, request);
    }

    pub fn free(&self, slot: usize, request: Request) {
        self.journal.free(slot, request);
        let mut free_slots = self.free_slots.lock();
        if free_slots.is_empty() {
            let _ = self.registration.set_interest(&self.connection, EventFlags::IN);
        }
        free_slots.push(slot);
    }

    fn acknowledge(&self, request: &Request, outcome: Outcome) {
        let written = [request.io_bytes() as u32, 0];
        let body = if request.opcode == wire::WRITE { written.as_bytes() } else { &[] };
        self.reply(request, outcome.map(|()| body));
    }

    /// Errors are ignored: the kernel refuses an answer that is repeated or no longer awaited.
    pub fn reply(&self, request: &Request, body: Result<&[u8], Errno>) {
        let (error, body) =
            body.map_or_else(|errno| (-errno.raw_os_error(), &[][..]), |it| (0, it));
        let len = (size_of::<Reply>() + body.len()) as u32;
        let header = Reply { len, error, unique: request.unique };
        let parts = [IoSlice::new(header.as_bytes()), IoSlice::new(body)];
        let _ = rustix::io::writev(&self.connection, &parts);
    }
}
