//! The sending half of a connection. Any thread may reply, and none waits for the client.

use std::collections::{BTreeMap, VecDeque};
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

/// Past any of these, the connection takes no further request until some have been answered.
const MAX_UNSENT_BYTES: usize = 1 << 20;

pub struct Outbox {
    pub socket: OwnedFd,
    pub registration: Registration,
    state: Mutex<State>,
    pub closed: watch::Sender<bool>,
    /// Tells the server, by being dropped, that nothing more of this connection can reach the disk.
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
    /// The socket is another process's now.
    is_handed_over: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intake {
    Open,
    /// Requests wait until the backlog shrinks.
    Paused,
    /// The client has said goodbye, and waits for its last replies.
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

/// The memory that a request holds while it waits.
fn cost(request: &Request) -> usize {
    if request.command == Command::Read { request.len as usize } else { request.payload_bytes }
}

impl Outbox {
    /// A socket is writable at first, so the queue looks at it once without being asked to.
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

    /// Notes a request that another thread will [`Self::complete`].
    pub fn defer(&self, request: Request, payload: Arc<[u8]>) -> u64 {
        let mut state = self.state.lock();
        let id = state.next_id;
        state.next_id += 1;
        state.backlog.add(cost(&request));
        state.deferred.insert(id, (request, payload));
        id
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

    /// For the queue's thread: sends what waits, and then `replies`, which are left empty.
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

    /// For the queue's thread, when it has done what it can. Returns whether the connection lives on.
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
        let sent = match rustix::net::send(
            &self.socket,
            buffer.data(),
            SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
        ) {
            Ok(sent) => sent,
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Err(_) => {
                self.hang_up();
                buffer.len()
            }
        };
        buffer.consume(sent);
        sent
    }

    fn update_interest(&self, state: &mut State) {
        // A socket is nearly always writable, so asking for that also gets the queue to look.
        let needs_queue = match state.intake {
            Intake::Open => false,
            Intake::Paused => state.has_room(),
            Intake::Ended => state.is_drained(),
        };
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, state.intake == Intake::Open);
        // Over TCP, that is the only sign that a client whose requests all wait has gone.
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
