//! The receiving half of a connection, which runs on a queue thread.

use std::io;
use std::mem::take;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use mica_block::{Block, Change, Checksums};
use mica_queue::{Buffer, EventFlags, Port, Queues};
use minicbor::{Decode, Encode};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use smallvec::SmallVec;
use tokio::sync::watch;

use crate::deferred;
use crate::outbox::{Intake, Outbox};
use crate::server::Phase;
use crate::wire::{self, Command, Request, Terms};

const RECEIVE_BYTES: usize = 256 << 10;
/// Replies are gathered up to here, so that the client can work on them while more are made.
const SEND_BYTES: usize = 16 << 10;
const BATCH_WRITES: usize = 32;
/// How many flushes go to another thread after a request had to wait behind one.
const FLUSHES_ELSEWHERE: u32 = 256;

/// Where a conversation stands. With its socket, another process can go on from there.
#[derive(Default, Encode, Decode)]
pub struct Conversation {
    #[n(0)]
    terms: Terms,
    /// Requests that were received but not answered. The last may be incomplete.
    #[cbor(n(1), with = "minicbor::bytes")]
    unserved: Vec<u8>,
    #[cbor(n(2), with = "minicbor::bytes")]
    unsent: Vec<u8>,
}

impl From<Terms> for Conversation {
    fn from(terms: Terms) -> Self {
        Self { terms, ..Self::default() }
    }
}

pub struct Client {
    pub outbox: Arc<Outbox>,
    connection: Mutex<Connection>,
}

impl Client {
    pub fn start(
        queues: &Queues,
        socket: OwnedFd,
        block: Arc<dyn Block>,
        Conversation { terms, unserved, unsent }: Conversation,
        alive: watch::Receiver<Phase>,
    ) -> io::Result<Arc<Self>> {
        let outbox = Arc::new(Outbox::new(socket, queues.seat(block.id()), unsent, alive));
        let connection = Mutex::new(Connection {
            block,
            terms,
            outbox: outbox.clone(),
            input: unserved.into(),
            checksums: Checksums::default(),
            intake: Intake::Paused,
            flushes_elsewhere: 0,
        });
        let client = Arc::new(Self { outbox, connection });
        client.outbox.seat.occupy(client.clone(), Outbox::FIRST_INTEREST)?;
        Ok(client)
    }

    /// Stops serving it, and leaves the socket as it is. `None` if the connection has ended.
    pub fn park(&self) -> Option<(OwnedFd, Conversation)> {
        let connection = self.connection.lock();
        let socket =
            self.outbox.socket.try_clone().ok().filter(|_| !*self.outbox.closed.borrow())?;
        let (mut unserved, unsent) = self.outbox.park();
        unserved.extend(connection.input.data());
        Some((socket, Conversation { terms: connection.terms, unserved, unsent }))
    }
}

impl Port for Client {
    fn fd(&self) -> BorrowedFd<'_> {
        self.outbox.socket.as_fd()
    }

    fn advance(self: Arc<Self>, events: EventFlags, scratch: &mut Buffer) -> bool {
        let mut connection = self.connection.lock();
        let lives = connection.advance(events, scratch);
        if !lives {
            self.outbox.close();
        }
        lives
    }
}

struct Connection {
    block: Arc<dyn Block>,
    terms: Terms,
    outbox: Arc<Outbox>,
    input: Buffer,
    /// Of the write at the start of `input`.
    checksums: Checksums,
    intake: Intake,
    flushes_elsewhere: u32,
}

/// The stream is broken, or is no NBD.
struct Hangup;

/// One visit of the queue's thread to a connection.
struct Turn<'a> {
    block: &'a Arc<dyn Block>,
    outbox: &'a Arc<Outbox>,
    replies: &'a mut Buffer,
    /// Writes that go into the log together.
    writes: SmallVec<[(Request, &'a [u8]); BATCH_WRITES]>,
    /// Of the turn's first request. It is `None` once that is out of `writes`, or if it is no write.
    checksums: Option<&'a Checksums>,
    moved_bytes: usize,
    flushes_elsewhere: &'a mut u32,
    /// Whether the client has sent nothing after the request at hand.
    is_last: bool,
}

impl Connection {
    fn advance(&mut self, events: EventFlags, replies: &mut Buffer) -> bool {
        let hung_up = events.intersects(EventFlags::HUP | EventFlags::ERR | EventFlags::RDHUP)
            && !events.contains(EventFlags::IN);
        if hung_up || *self.outbox.closed.borrow() {
            return false;
        }
        if events.contains(EventFlags::OUT) {
            self.outbox.send(replies);
        }
        if self.input.is_empty() {
            self.input = self.outbox.seat.buffers().take();
        }
        let served = self.receive(events).and_then(|()| self.serve(replies));
        self.outbox.send(replies);
        if self.input.is_empty() {
            self.outbox.seat.buffers().give(take(&mut self.input));
        }
        served.is_ok() && self.outbox.rest(self.intake)
    }

    fn receive(&mut self, events: EventFlags) -> Result<(), Hangup> {
        if self.intake != Intake::Open || !events.contains(EventFlags::IN) {
            return Ok(());
        }
        // The rest of a long write is read up to the next header, so that little has to be moved.
        let begun =
            self.input.data().first_chunk().and_then(|header| Request::parse(header, self.terms));
        let lacking = begun.map_or(0, |request| {
            (Request::BYTES + request.payload_bytes).saturating_sub(self.input.len())
        });
        let long = begun.is_some_and(|request| request.payload_bytes >= RECEIVE_BYTES);
        // Memory follows the bytes that have come, not those that a header promises.
        let at_most = self.input.len().max(4 * RECEIVE_BYTES);
        let room = self.input.room(if long {
            (lacking + Request::BYTES).min(at_most)
        } else {
            RECEIVE_BYTES
        });
        match rustix::net::recv(&self.outbox.socket, room, RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(Hangup),
            Ok((received, _)) => self.input.filled(received),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => return Err(Hangup),
        }
        if let Some(request) = begun.filter(|_| long) {
            let payload = &self.input.data()[Request::BYTES..];
            self.checksums.follow(&payload[..payload.len().min(request.payload_bytes)]);
        }
        Ok(())
    }

    /// Serves the requests that have arrived whole.
    fn serve(&mut self, replies: &mut Buffer) -> Result<(), Hangup> {
        let mut turn = Turn {
            block: &self.block,
            outbox: &self.outbox,
            replies,
            writes: SmallVec::new(),
            checksums: Some(&self.checksums),
            moved_bytes: 0,
            flushes_elsewhere: &mut self.flushes_elsewhere,
            is_last: false,
        };
        let mut rest = self.input.data();
        if self.intake == Intake::Paused {
            self.intake = Intake::Open;
        }
        while self.intake == Intake::Open
            && let Some((header, after)) = rest.split_first_chunk()
        {
            let request = Request::parse(header, self.terms).ok_or(Hangup)?;
            let Some((payload, after)) = after.split_at_checked(request.payload_bytes) else {
                break;
            };
            if turn.moved_bytes >= self.outbox.seat.turn_bytes() || !self.outbox.has_room() {
                self.intake = Intake::Paused;
                break;
            }
            turn.is_last = after.is_empty();
            turn.moved_bytes += payload.len();
            self.intake = turn.serve(request, payload);
            // A goodbye stays in the input, for a process that takes the connection over.
            if self.intake != Intake::Ended {
                rest = after;
            }
        }
        turn.write_batch();
        let consumed = self.input.len() - rest.len();
        drop(turn);
        self.input.consume(consumed);
        if consumed > 0 {
            self.checksums.clear();
        }
        Ok(())
    }
}

impl<'a> Turn<'a> {
    fn serve(&mut self, request: Request, payload: &'a [u8]) -> Intake {
        let is_write = matches!(request.command, Command::Write | Command::Zero);
        if !is_write || self.writes.len() == BATCH_WRITES {
            self.write_batch();
        }
        match request.command {
            Command::Write | Command::Zero => self.writes.push((request, payload)),
            Command::Read => self.read(request),
            Command::Flush => self.flush(request, self.is_last),
            Command::BlockStatus => deferred::start(self.block, self.outbox, request, &[]),
            Command::Invalid => self.replies.push(&request.refusal(wire::Errno::Invalid)),
            Command::Disconnect => return Intake::Ended,
        }
        if self.replies.len() >= SEND_BYTES {
            self.outbox.send(self.replies);
        }
        Intake::Open
    }

    /// A client that only waits for its flush is spared the hop to another thread, as long as no
    /// other client needs this one.
    fn flush(&mut self, request: Request, is_last: bool) {
        *self.flushes_elsewhere = self.flushes_elsewhere.saturating_sub(1);
        let waits = is_last && self.replies.is_empty() && *self.flushes_elsewhere == 0;
        if !(waits && self.outbox.seat.is_alone() && self.block.try_flush()) {
            return deferred::flush(&**self.block, self.outbox, request);
        }
        if rustix::io::ioctl_fionread(&self.outbox.socket) != Ok(0) {
            *self.flushes_elsewhere = FLUSHES_ELSEWHERE;
        }
        self.replies.push(&request.reply(Ok(())));
    }

    fn read(&mut self, request: Request) {
        let header = request.data_header();
        let len = header.len() + request.len as usize;
        let (head, data) = self.replies.room(len).split_at_mut(header.len());
        if self.block.try_read(request.offset, data) {
            head.copy_from_slice(&header);
            self.replies.filled(len);
            self.moved_bytes += len;
        } else {
            deferred::start(self.block, self.outbox, request, &[]);
        }
    }

    fn write_batch(&mut self) {
        let checksums = self.checksums.take();
        if self.writes.is_empty() {
            return;
        }
        let mut changes: SmallVec<[Change; BATCH_WRITES]> = self
            .writes
            .iter()
            .map(|(request, payload)| deferred::change(request, payload))
            .collect();
        changes[0] = checksums.map_or(changes[0], |it| it.vouch_for(changes[0]));
        let done = self.block.try_write(&changes);
        let is_alone = self.is_last && changes.len() == 1;
        for (index, (request, payload)) in take(&mut self.writes).into_iter().enumerate() {
            if index >= done {
                deferred::start(self.block, self.outbox, request, payload);
            } else if request.wants_flush() {
                self.flush(request, is_alone);
            } else {
                self.replies.push(&request.reply(Ok(())));
            }
        }
    }
}
