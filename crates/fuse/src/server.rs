//! Receiving the requests of one FUSE connection, after those that an earlier process left.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use mica_block::{Batch, Block, Dispatcher};
use mica_queue::{Buffer, EventFlags, EventSource, Queues};
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::sync::watch;

use crate::journal::{Inbox, Journal, SLOTS, Unanswered};
use crate::session::Session;
use crate::transport::{DeferredRequest, InboxTransport};
use crate::{Descriptors, metadata, wire};

/// After this many requests, the other disks on the thread are served.
const QUANTUM_REQUESTS: usize = 32;

/// Serves until it is closed, or the filesystem is gone.
pub struct Server {
    session: Arc<Session>,
    /// Everything that can reach the disk holds a receiver.
    closing: watch::Sender<bool>,
}

impl Server {
    /// First finishes the requests that an earlier process left unanswered.
    pub fn start(
        queues: &Queues,
        descriptors: &Descriptors,
        block: Arc<dyn Block>,
    ) -> io::Result<Self> {
        let (journal, inbox) = Journal::open(descriptors.journal.try_clone()?.into())?;
        let unanswered = journal.unanswered(&inbox)?;
        let is_free = |slot: &usize| unanswered.iter().all(|it| it.slot != Some(*slot));
        let (closing, watching) = watch::channel(false);
        let registration = queues.register(block.id());
        let session = Arc::new(Session {
            connection: descriptors.connection.try_clone()?,
            dispatcher: Dispatcher::new(block, registration.runtime().clone(), watching),
            registration,
            journal,
            inbox: Mutex::new(inbox),
            free_slots: Mutex::new((0..SLOTS).rev().filter(is_free).collect()),
        });
        let mut inbox = session.inbox.lock();
        session.registration.activate(session.clone(), EventFlags::IN)?;
        if unanswered.iter().all(|it| it.slot.is_some()) {
            inbox.clear();
        }
        // The inbox comes last in the list, and has to be empty before anything else is answered.
        for Unanswered { slot, request, payload, outcome } in unanswered.into_iter().rev() {
            match (slot, outcome) {
                (Some(slot), Some(outcome)) => session.complete_slot(slot, request, outcome),
                (Some(slot), None) => match request.to_block_request(session.dispatcher.block()) {
                    Ok(block_request) => {
                        let deferred = DeferredRequest {
                            slot,
                            request,
                            data: payload,
                            session: session.clone(),
                        };
                        session.dispatcher.defer(block_request, deferred);
                    }
                    Err(errno) => session.complete_slot(slot, request, Err(errno)),
                },
                (None, Some(outcome)) => session.complete_inbox(&mut inbox, outcome),
                (None, None) => serve(&session, &mut inbox, &mut Buffer::default()),
            }
        }
        drop(inbox);
        Ok(Self { session, closing })
    }

    /// Whether any process, in any namespace, has the file open or mapped.
    pub fn is_open(&self) -> bool {
        self.session.inbox.lock().opens() > 0
    }

    /// Tells the kernel that the disk has grown. The kernel ignores a size that it asks for while
    /// a write completes, and direct reads past the old end would then fail.
    ///
    /// Use this only for the file of a loop device, which is never read through the page cache.
    pub fn announce_size(&self, size_bytes: u64) -> io::Result<()> {
        rustix::io::write(&self.session.connection, &wire::size_notification(size_bytes))?;
        Ok(())
    }

    /// Fails the deferred requests. Once this returns, no request can reach the disk.
    pub async fn close(self) {
        let Self { session, closing } = self;
        closing.send_replace(true);
        session.registration.deregister();
        drop(session);
        closing.closed().await;
    }
}

impl EventSource for Session {
    fn fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }

    fn advance(self: Arc<Self>, events: EventFlags, scratch: &mut Buffer) -> bool {
        let mut inbox = self.inbox.lock();
        let mut moved_bytes = 0;
        for _ in 0..QUANTUM_REQUESTS {
            if moved_bytes >= self.registration.quantum_bytes() || !self.has_room() {
                break;
            }
            match inbox.receive(self.fd()) {
                Ok(true) => {
                    moved_bytes += inbox.request().io_bytes();
                    serve(&self, &mut inbox, scratch);
                }
                Ok(false) => break,
                Err(errno) => return errno != Errno::NODEV && errno != Errno::CONNABORTED,
            }
        }
        !events.contains(EventFlags::ERR)
    }
}

/// Serves the request in the inbox, and leaves the inbox empty.
fn serve(session: &Arc<Session>, inbox: &mut Inbox, scratch: &mut Buffer) {
    let (request, block) = (inbox.request(), session.dispatcher.block());
    match request.opcode {
        wire::READ | wire::WRITE | wire::FALLOCATE | wire::FSYNC => {
            match request.to_block_request(block) {
                Ok(block_request) => {
                    // The inbox holds one request, so a batch does too.
                    let mut batch =
                        Batch::new(&session.dispatcher, InboxTransport { session, inbox, scratch });
                    batch.submit((), block_request);
                    batch.submit_writes();
                }
                Err(errno) => session.complete_inbox(inbox, Err(errno)),
            }
        }
        wire::FORGET | wire::BATCH_FORGET => inbox.clear(),
        _ => {
            let body = metadata::answer(&request, inbox, block.size_bytes());
            session.reply(&request, body.as_deref().map_err(|errno| *errno));
            inbox.clear();
        }
    }
}
