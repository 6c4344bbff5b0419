//! The receiving half of a connection, which runs on a queue thread.

use std::io;
use std::mem::take;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use mica_block::{Batch, Block, Checksums, Dispatcher};
use mica_queue::{Buffer, EventFlags, EventSource, Queues};
use minicbor::{Decode, Encode};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use tokio::sync::watch;

use crate::outbox::{Intake, Outbox, SEND_BYTES};
use crate::phase::Phase;
use crate::transport::{Received, SocketTransport};
use crate::wire::{self, Command, Request, Terms};

const RECEIVE_BYTES: usize = 256 << 10;

/// With this and the socket, another process can resume the connection.
#[derive(Default, Encode, Decode)]
pub struct ConnectionState {
    #[n(0)]
    terms: Terms,
    /// Requests that were received but not answered. The last may be incomplete.
    #[cbor(n(1), with = "minicbor::bytes")]
    unserved: Vec<u8>,
    #[cbor(n(2), with = "minicbor::bytes")]
    unsent: Vec<u8>,
}

impl From<Terms> for ConnectionState {
    fn from(terms: Terms) -> Self {
        Self { terms, ..Self::default() }
    }
}

/// The lock of `connection` is always taken before the outbox's own.
pub struct Client {
    pub outbox: Arc<Outbox>,
    connection: Mutex<Connection>,
}

impl Client {
    pub fn start(
        queues: &Queues,
        socket: OwnedFd,
        block: Arc<dyn Block>,
        ConnectionState { terms, unserved, unsent }: ConnectionState,
        alive: watch::Receiver<Phase>,
    ) -> io::Result<Arc<Self>> {
        let outbox = Arc::new(Outbox::new(socket, queues.register(block.id()), unsent, alive));
        let runtime = outbox.registration.runtime().clone();
        let connection = Mutex::new(Connection {
            dispatcher: Dispatcher::new(block, runtime, outbox.closed.subscribe()),
            terms,
            outbox: outbox.clone(),
            input: unserved.into(),
            checksums: Checksums::default(),
            intake: Intake::Paused,
            flushes_to_defer: 0,
        });
        let client = Arc::new(Self { outbox, connection });
        client.outbox.registration.activate(client.clone(), Outbox::FIRST_INTEREST)?;
        Ok(client)
    }

    /// Stops serving the client and leaves its socket open. Returns `None` if the connection has
    /// ended.
    pub fn hand_over(&self) -> Option<(OwnedFd, ConnectionState)> {
        let connection = self.connection.lock();
        let socket =
            self.outbox.socket.try_clone().ok().filter(|_| !*self.outbox.closed.borrow())?;
        let (mut unserved, unsent) = self.outbox.hand_over();
        unserved.extend(connection.input.data());
        Some((socket, ConnectionState { terms: connection.terms, unserved, unsent }))
    }
}

impl EventSource for Client {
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
    dispatcher: Dispatcher,
    terms: Terms,
    outbox: Arc<Outbox>,
    input: Buffer,
    /// The checksums of the write at the start of `input`.
    checksums: Checksums,
    intake: Intake,
    flushes_to_defer: u32,
}

/// The stream is broken, or does not follow the protocol.
struct Hangup;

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
            self.input = self.outbox.registration.buffers().take();
        }
        let served = self.receive(events).and_then(|()| self.serve(replies));
        self.outbox.send(replies);
        if self.input.is_empty() {
            self.outbox.registration.buffers().give(take(&mut self.input));
        }
        served.is_ok() && self.outbox.set_intake(self.intake)
    }

    fn receive(&mut self, events: EventFlags) -> Result<(), Hangup> {
        if self.intake != Intake::Open || !events.contains(EventFlags::IN) {
            return Ok(());
        }
        // The rest of a long write is read up to the next header, so that little has to be moved.
        let begun =
            self.input.data().first_chunk().and_then(|header| Request::parse(header, self.terms));
        let missing = begun.map_or(0, |request| {
            (Request::BYTES + request.payload_bytes).saturating_sub(self.input.len())
        });
        let long = begun.is_some_and(|request| request.payload_bytes >= RECEIVE_BYTES);
        // The buffer grows with the bytes that have arrived, not with those that a header promises.
        let at_most = self.input.len().max(4 * RECEIVE_BYTES);
        let room = self.input.room(if long {
            (missing + Request::BYTES).min(at_most)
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
            self.checksums.update(&payload[..payload.len().min(request.payload_bytes)]);
        }
        Ok(())
    }

    /// Serves the requests that have arrived whole.
    fn serve(&mut self, replies: &mut Buffer) -> Result<(), Hangup> {
        let transport = SocketTransport {
            outbox: &self.outbox,
            replies,
            moved_bytes: 0,
            flushes_to_defer: &mut self.flushes_to_defer,
            is_last: false,
        };
        let mut batch = Batch::new(&self.dispatcher, transport);
        let mut checksums = Some(&self.checksums);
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
            if batch.transport.moved_bytes >= self.outbox.registration.quantum_bytes()
                || !self.outbox.has_room()
            {
                self.intake = Intake::Paused;
                break;
            }
            batch.transport.is_last = after.is_empty();
            batch.transport.moved_bytes += payload.len();
            let received = Received { request, payload, checksums: checksums.take() };
            if let Some(block_request) = request.to_block_request() {
                batch.submit(received, block_request);
            } else if request.command == Command::Disconnect {
                // The request stays in the input, for a process that takes the connection over.
                self.intake = Intake::Ended;
                break;
            } else {
                batch.submit_writes();
                batch.transport.replies.push(&request.refusal(wire::Errno::Invalid));
            }
            if batch.transport.replies.len() >= SEND_BYTES {
                self.outbox.send(batch.transport.replies);
            }
            rest = after;
        }
        batch.submit_writes();
        let consumed = self.input.len() - rest.len();
        drop(batch);
        self.input.consume(consumed);
        if consumed > 0 {
            self.checksums.clear();
        }
        Ok(())
    }
}
