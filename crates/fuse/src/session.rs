//! Serving the requests of one FUSE connection.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use mica_block::{Block, Change, IoError};
use mica_queue::{Buffer, EventFlags, Port, Queues, Seat};
use parking_lot::Mutex;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use tokio::sync::watch;
use zerocopy::IntoBytes;

use crate::Descriptors;
use crate::journal::{Inbox, Journal, Outcome, PLACES, Unanswered};
use crate::wire::{self, Access, Attributes, Reply, Request};

/// What one disk may ask before the others on its thread have their turn.
const TURN_REQUESTS: usize = 32;

/// Serves until it is closed, or the filesystem is gone.
pub struct Server {
    session: Arc<Session>,
    /// Everything that can reach the disk holds a receiver.
    closing: watch::Sender<bool>,
}

struct Session {
    connection: OwnedFd,
    block: Arc<dyn Block>,
    seat: Seat,
    journal: Journal,
    inbox: Mutex<Inbox>,
    /// No request is read while none is left.
    free_places: Mutex<Vec<usize>>,
    closing: watch::Receiver<bool>,
}

impl Server {
    /// First finishes what an earlier process left unanswered.
    pub fn start(
        queues: &Queues,
        descriptors: &Descriptors,
        block: Arc<dyn Block>,
    ) -> io::Result<Self> {
        let (journal, inbox) = Journal::open(descriptors.journal.try_clone()?.into())?;
        let left = journal.unanswered(&inbox)?;
        let is_free = |place: &usize| left.iter().all(|it| it.place != Some(*place));
        let (closing, watching) = watch::channel(false);
        let session = Arc::new(Session {
            connection: descriptors.connection.try_clone()?,
            seat: queues.seat(block.id()),
            block,
            journal,
            inbox: Mutex::new(inbox),
            free_places: Mutex::new((0..PLACES).rev().filter(is_free).collect()),
            closing: watching,
        });
        let mut inbox = session.inbox.lock();
        session.seat.occupy(session.clone(), EventFlags::IN)?;
        if left.iter().all(|it| it.place.is_some()) {
            inbox.clear();
        }
        // The inbox comes last in `left`, and has to be empty before anything else is answered.
        for Unanswered { place, request, payload, settled } in left.into_iter().rev() {
            match (place, settled) {
                (Some(place), Some(outcome)) => session.finish(place, request, outcome),
                (Some(place), None) => session.run(place, request, payload),
                (None, Some(outcome)) => session.conclude(&mut inbox, outcome),
                (None, None) => session.serve(&mut inbox, &mut Buffer::default()),
            }
        }
        drop(inbox);
        Ok(Self { session, closing })
    }

    /// Whether any process, in any namespace, has the file open or mapped.
    pub fn is_open(&self) -> bool {
        self.session.inbox.lock().opens() > 0
    }

    /// Fails the requests that wait. Once it returns, none can reach the disk.
    pub async fn close(self) {
        let Self { session, closing } = self;
        closing.send_replace(true);
        session.seat.vacate();
        drop(session);
        closing.closed().await;
    }
}

impl Port for Session {
    fn fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }

    fn advance(self: Arc<Self>, events: EventFlags, scratch: &mut Buffer) -> bool {
        let mut inbox = self.inbox.lock();
        let mut moved_bytes = 0;
        for _ in 0..TURN_REQUESTS {
            if moved_bytes >= self.seat.turn_bytes() || !self.has_room() {
                break;
            }
            match inbox.receive(self.fd()) {
                Ok(true) => {
                    moved_bytes += inbox.request().io_bytes();
                    self.serve(&mut inbox, scratch);
                }
                Ok(false) => break,
                Err(errno) => return errno != Errno::NODEV && errno != Errno::CONNABORTED,
            }
        }
        !events.contains(EventFlags::ERR)
    }
}

impl Session {
    fn has_room(&self) -> bool {
        let free_places = self.free_places.lock();
        if free_places.is_empty() {
            let _ = self.seat.set_interest(&self.connection, EventFlags::empty());
        }
        !free_places.is_empty()
    }

    /// Leaves the inbox empty.
    fn serve(self: &Arc<Self>, inbox: &mut Inbox, scratch: &mut Buffer) {
        let request = inbox.request();
        match request.opcode {
            wire::READ => {
                let data = scratch.room(self.readable_bytes(&request));
                if data.is_empty() || self.block.try_read(request.offset, data) {
                    self.reply(&request, Ok(data));
                    return inbox.clear();
                }
            }
            wire::WRITE | wire::FALLOCATE => match change(&request, inbox.payload()) {
                Ok(change) if self.block.try_write(&[change]) == 0 => {}
                done => {
                    let outcome = done.map(drop);
                    return self.conclude(inbox, outcome);
                }
            },
            wire::FSYNC if self.seat.is_alone() && self.block.try_flush() => {
                return self.conclude(inbox, Ok(()));
            }
            wire::FSYNC => {}
            wire::FORGET | wire::BATCH_FORGET => return inbox.clear(),
            _ => {
                self.reply(
                    &request,
                    self.describe(&request, inbox).as_deref().map_err(|errno| *errno),
                );
                return inbox.clear();
            }
        }
        self.defer(inbox);
    }

    fn readable_bytes(&self, request: &Request) -> usize {
        let to_end = self.block.size_bytes().saturating_sub(request.offset);
        to_end.min(request.io_bytes().min(wire::MAX_IO_BYTES) as u64) as usize
    }

    fn describe(&self, request: &Request, inbox: &mut Inbox) -> Result<Vec<u8>, Errno> {
        if request.opcode == wire::SETATTR {
            let (old, size_bytes) = (inbox.access(), self.block.size_bytes());
            let new = inbox
                .new_attributes()
                .filter(|_| old.mode != 0)
                .and_then(|it| it.apply(old, size_bytes));
            inbox.set_access(new.ok_or(Errno::PERM)?);
        }
        if matches!(request.opcode, wire::OPEN | wire::RELEASE) {
            inbox.count_open(if request.opcode == wire::OPEN { 1 } else { -1 });
        }
        let attributes = |inode: u64| {
            let Access { mode, uid, gid } = inbox.access();
            let (mode, size) = match mode {
                0 if inode == wire::ROOT => (0o40700, 0),
                0 => (0o100600, self.block.size_bytes()),
                mode => (mode, self.block.size_bytes()),
            };
            let (blocks, links, block_bytes) = (size / 512, 1, 4096);
            Attributes {
                inode,
                size,
                blocks,
                mode,
                links,
                uid,
                gid,
                block_bytes,
                ..Attributes::default()
            }
        };
        match request.opcode {
            wire::INIT => Ok(wire::init()),
            wire::LOOKUP => Ok(wire::entry(&attributes(wire::FILE))),
            wire::GETATTR | wire::SETATTR => Ok(wire::attributes(&attributes(request.node))),
            wire::OPEN => Ok(wire::opened()),
            wire::STATFS => Ok(wire::filesystem(self.block.size_bytes())),
            wire::RELEASE | wire::DESTROY => Ok(Vec::new()),
            _ => Err(Errno::NOSYS),
        }
    }

    /// Answers the request in the inbox, which returns no data.
    fn conclude(&self, inbox: &mut Inbox, outcome: Outcome) {
        inbox.settle(outcome);
        self.acknowledge(&inbox.request(), outcome);
        inbox.clear();
    }

    fn defer(self: &Arc<Self>, inbox: &mut Inbox) {
        let (request, place) = (inbox.request(), self.free_places.lock().pop());
        let Some(place) = place else { return self.conclude(inbox, Err(Errno::NOMEM)) };
        if self.journal.keep(place, request, inbox.payload()).is_err() {
            self.free_places.lock().push(place);
            return self.conclude(inbox, Err(Errno::NOMEM));
        }
        let payload = inbox.payload().to_vec();
        inbox.clear();
        self.run(place, request, payload);
    }

    fn run(self: &Arc<Self>, place: usize, request: Request, payload: Vec<u8>) {
        let session = self.clone();
        if request.opcode == wire::FSYNC {
            return self.block.flush(Box::new(move |outcome| {
                session.finish(place, request, outcome.map_err(errno));
            }));
        }
        self.seat.runtime().spawn(async move {
            let mut closing = session.closing.clone();
            let done = tokio::select! {
                biased;
                _ = closing.wait_for(|closing| *closing) => Err(Errno::IO),
                done = session.wait_for(&request, &payload) => done,
            };
            match done {
                Ok(data) if request.opcode == wire::READ => {
                    session.reply(&request, Ok(&data));
                    session.free(place, request);
                }
                done => session.finish(place, request, done.map(drop)),
            }
        });
    }

    async fn wait_for(&self, request: &Request, payload: &[u8]) -> Result<Vec<u8>, Errno> {
        if request.opcode == wire::READ {
            return self
                .block
                .read(request.offset, self.readable_bytes(request))
                .await
                .map_err(errno);
        }
        self.block.write(change(request, payload)?).await.map(|()| Vec::new()).map_err(errno)
    }

    fn finish(&self, place: usize, request: Request, outcome: Outcome) {
        // The page was written before, so this needs no memory and does not fail.
        let _ = self.journal.settle(place, request, outcome);
        self.acknowledge(&request, outcome);
        self.free(place, request);
    }

    fn free(&self, place: usize, request: Request) {
        self.journal.free(place, request);
        let mut free_places = self.free_places.lock();
        if free_places.is_empty() {
            let _ = self.seat.set_interest(&self.connection, EventFlags::IN);
        }
        free_places.push(place);
    }

    fn acknowledge(&self, request: &Request, outcome: Outcome) {
        let written = [request.io_bytes() as u32, 0];
        let body = if request.opcode == wire::WRITE { written.as_bytes() } else { &[] };
        self.reply(request, outcome.map(|()| body));
    }

    /// The kernel refuses an answer that it has had before, or no longer waits for.
    fn reply(&self, request: &Request, body: Result<&[u8], Errno>) {
        let (error, body) =
            body.map_or_else(|errno| (-errno.raw_os_error(), &[][..]), |it| (0, it));
        let len = (size_of::<Reply>() + body.len()) as u32;
        let header = Reply { len, error, unique: request.unique };
        let parts = [IoSlice::new(header.as_bytes()), IoSlice::new(body)];
        let _ = rustix::io::writev(&self.connection, &parts);
    }
}

fn change<'a>(request: &Request, payload: &'a [u8]) -> Result<Change<'a>, Errno> {
    let zeroing = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
    match request.opcode {
        wire::WRITE => Ok(Change::write(request.offset, payload)),
        _ if request.mode & zeroing.bits() != 0 => {
            Ok(Change::zero(request.offset, request.range_bytes()))
        }
        _ => Err(Errno::OPNOTSUPP),
    }
}

fn errno(error: IoError) -> Errno {
    match error {
        IoError::OutOfRange => Errno::NOSPC,
        IoError::ReadOnly => Errno::ROFS,
        IoError::Failed => Errno::IO,
    }
}
