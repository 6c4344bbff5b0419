//! The sending half of a connection. Any thread may reply, and none waits for the client.

use std::collections::{BTreeMap, VecDeque};
use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use mica_block::Backlog;
use mica_queue::{Buffer, EventFlags, Registration};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};
use tokio::sync::watch;

use crate::phase::Phase;
use crate::wire::{Command, Request};

/// While this much is unsent, the connection takes no further request.
const MAX_UNSENT_BYTES: usize = 1 << 20;
/// Replies are sent once this much has gathered, so that the client can work while more are made.
pub const SEND_BYTES: usize = 16 << 10;

pub struct Outbox {
    pub socket: OwnedFd,
    pub registration: Registration,
    state: Mutex<State>,
    pub closed: watch::Sender<bool>,
    /// Dropping this tells the server that the connection can no longer reach the disk.
    _alive: watch::Receiver<Phase>,
}

struct State {
    unsent: VecDeque<Buffer>,
    unsent_bytes: usize,
    deferred: BTreeMap<u64, (Request, Arc<[u8]>)>,
    backlog: Backlog,
    next_id: u64,
    intake: Intake,
    interest: EventFlags,
    /// The socket now belongs to another process, so it must not be shut down.
    is_handed_over: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intake {
    Open,
    /// Requests wait until the backlog shrinks.
    Paused,
    /// The client has asked to disconnect, and waits for its last replies.
    Ended,
}

impl State {
    fn has_room(&self) -> bool {
        self.unsent_bytes < MAX_UNSENT_BYTES && self.backlog.has_room()
    }

    fn is_drained(&self) -> bool {
        self.unsent.is_empty() && self.deferred.is_empty()
    }
}

/// Returns the memory that a request holds while it is deferred.
fn cost(request: &Request) -> usize {
    if request.command == Command::Read { request.len as usize } else { request.payload_bytes }
}

impl Outbox {
    /// A new socket is writable, so this makes the queue thread serve it once right away.
    pub const FIRST_INTEREST: EventFlags = EventFlags::OUT;

    pub fn new(
        socket: OwnedFd,
        registration: Registration,
        unsent: Vec<u8>,
        alive: watch::Receiver<Phase>,
    ) -> Self {
        let state = State {
            unsent_bytes: unsent.len(),
            unsent: [unsent.into()].into(),
            deferred: BTreeMap::new(),
            backlog: Backlog::default(),
            next_id: 0,
            intake: Intake::Paused,
            interest: Self::FIRST_INTEREST,
            is_handed_over: false,
        };
        Self {
            socket,
            registration,
            state: Mutex::new(state),
            closed: watch::Sender::new(false),
            _alive: alive,
        }
    }

    pub fn has_room(&self) -> bool {
        self.state.lock().has_room()
    }

    /// Records a deferred request, and returns the id to pass to [`Self::complete`].
    pub fn defer(&self, request: Request, payload: Arc<[u8]>) -> u64 {
        let mut state = self.state.lock();
        let id = state.next_id;
        state.next_id += 1;
        state.backlog.add(cost(&request));
        state.deferred.insert(id, (request, payload));
        id
    }

    /// Whether the client is still connected, and this process still owes it that reply.
    pub fn expects_reply(&self, id: u64) -> bool {
        let state = self.state.lock();
        state.intake != Intake::Ended && state.deferred.contains_key(&id)
    }

    pub fn complete(&self, id: u64, reply: impl IntoIterator<Item = Vec<u8>>) {
        let mut state = self.state.lock();
        let Some((request, _)) = state.deferred.remove(&id) else { return };
        state.backlog.remove(cost(&request));
        for part in reply {
            state.unsent_bytes += part.len();
            state.unsent.push_back(part.into());
        }
        self.send_unsent(&mut state, false);
        self.update_interest(&mut state);
    }

    /// Replies to a read on the queue thread. A short reply waits for the next if `more_follows`.
    pub fn complete_read(&self, id: u64, header: &[u8], data: &[u8], more_follows: bool) {
        let mut state = self.state.lock();
        let Some((request, _)) = state.deferred.remove(&id) else { return };
        state.backlog.remove(cost(&request));
        let is_long = data.len() >= SEND_BYTES;
        let sent = if state.unsent.is_empty() && (is_long || !more_follows) {
            self.send_parts(&[header, data].map(IoSlice::new))
        } else {
            0
        };
        let rest = [&header[sent.min(header.len())..], &data[sent.saturating_sub(header.len())..]];
        if !rest[1].is_empty() {
            if state.unsent.back().is_none_or(|last| last.len() >= SEND_BYTES) {
                state.unsent.push_back(self.registration.buffers().take());
            }
            state
                .unsent
                .back_mut()
                .into_iter()
                .for_each(|last| rest.iter().for_each(|it| last.push(it)));
            state.unsent_bytes += rest[0].len() + rest[1].len();
        }
        if more_follows && state.unsent_bytes < SEND_BYTES {
            return;
        }
        self.send_unsent(&mut state, true);
        self.update_interest(&mut state);
    }

    /// Sends the unsent bytes and then `replies`, which it leaves empty. The queue thread calls it.
    pub fn send(&self, replies: &mut Buffer) {
        let mut state = self.state.lock();
        self.send_unsent(&mut state, true);
        if state.unsent.is_empty() {
            self.send_some(replies);
        }
        if !replies.is_empty() {
            state.unsent_bytes += replies.len();
            state.unsent.push_back(std::mem::replace(replies, self.registration.buffers().take()));
        }
    }

    /// The queue thread calls this after serving the connection. Returns false if that has ended.
    pub fn set_intake(&self, intake: Intake) -> bool {
        let mut state = self.state.lock();
        state.intake = intake;
        self.update_interest(&mut state);
        !(intake == Intake::Ended && state.is_drained())
    }

    /// Stops without hanging up. Returns the deferred requests as they were sent, and the bytes
    /// that the client is still owed.
    pub fn hand_over(&self) -> (Vec<u8>, Vec<u8>) {
        let mut state = self.state.lock();
        state.is_handed_over = true;
        self.closed.send_replace(true);
        self.registration.deregister();
        let deferred = std::mem::take(&mut state.deferred).into_values();
        let requests: Vec<_> =
            deferred.map(|(request, payload)| [&request.encode()[..], &payload].concat()).collect();
        (requests.concat(), state.unsent.iter().map(Buffer::data).collect::<Vec<_>>().concat())
    }

    /// Ends the connection. Its queue sees that as a hang-up.
    pub fn close(&self) {
        if !self.state.lock().is_handed_over {
            self.hang_up();
        }
    }

    fn hang_up(&self) {
        self.closed.send_replace(true);
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
    }

    fn send_unsent(&self, state: &mut State, reuse: bool) {
        while let Some(front) = state.unsent.front_mut() {
            state.unsent_bytes -= self.send_some(front);
            if !front.is_empty() {
                return;
            }
            state
                .unsent
                .pop_front()
                .into_iter()
                .filter(|_| reuse)
                .for_each(|sent| self.registration.buffers().give(sent));
        }
    }

    fn send_some(&self, buffer: &mut Buffer) -> usize {
        if buffer.is_empty() {
            return 0;
        }
        let sent = self.send_parts(&[IoSlice::new(buffer.data())]);
        buffer.consume(sent);
        sent
    }

    /// Returns how many bytes need not be sent again, which is all of them once the client is gone.
    fn send_parts(&self, parts: &[IoSlice]) -> usize {
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        match rustix::net::sendmsg(&self.socket, parts, &mut Default::default(), flags) {
            Ok(sent) => sent,
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Err(_) => {
                self.hang_up();
                parts.iter().map(|part| part.len()).sum()
            }
        }
    }

    fn update_interest(&self, state: &mut State) {
        // A socket is nearly always writable, so asking for that event also wakes the queue thread.
        let needs_queue = match state.intake {
            Intake::Open => false,
            Intake::Paused => state.has_room(),
            Intake::Ended => state.is_drained(),
        };
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, state.intake == Intake::Open);
        // Over TCP, this is the only sign that a client has gone while all its requests are
        // deferred.
        interest
            .set(EventFlags::RDHUP, state.intake == Intake::Paused && !state.backlog.has_room());
        interest.set(EventFlags::OUT, needs_queue || !state.unsent.is_empty());
        if std::mem::replace(&mut state.interest, interest) != interest
            && self.registration.set_interest(&self.socket, interest).is_err()
        {
            self.hang_up();
        }
    }
}
