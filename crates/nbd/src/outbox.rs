//! The sending half of a connection. Any thread may reply, and none waits for the client.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::epoll::{self, EventFlags};
use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};
use tokio::sync::watch;

use crate::buffer::Buffer;
use crate::queue::Queue;

/// Past any of these, the connection takes no further request until some have been answered.
const MAX_UNSENT_BYTES: usize = 1 << 20;
const MAX_DEFERRED_BYTES: usize = 64 << 20;
const MAX_DEFERRED_REQUESTS: usize = 1024;

pub struct Outbox {
    pub socket: OwnedFd,
    pub queue: Arc<Queue>,
    /// Names the connection to its queue.
    pub token: u64,
    state: Mutex<State>,
    pub closed: watch::Sender<bool>,
    /// Tells the server, by being dropped, that nothing more of this connection can reach the disk.
    _alive: watch::Receiver<bool>,
}

struct State {
    unsent: VecDeque<Buffer>,
    unsent_bytes: usize,
    deferred_requests: usize,
    deferred_bytes: usize,
    intake: Intake,
    interest: EventFlags,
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
        self.unsent_bytes < MAX_UNSENT_BYTES && self.may_defer()
    }

    fn may_defer(&self) -> bool {
        self.deferred_bytes < MAX_DEFERRED_BYTES && self.deferred_requests < MAX_DEFERRED_REQUESTS
    }

    fn is_drained(&self) -> bool {
        self.unsent.is_empty() && self.deferred_requests == 0
    }
}

impl Outbox {
    pub fn new(
        socket: OwnedFd,
        queue: Arc<Queue>,
        token: u64,
        alive: watch::Receiver<bool>,
    ) -> Self {
        let (unsent, intake, interest) = (VecDeque::new(), Intake::Open, EventFlags::IN);
        let state = State {
            unsent,
            unsent_bytes: 0,
            deferred_requests: 0,
            deferred_bytes: 0,
            intake,
            interest,
        };
        Self {
            socket,
            queue,
            token,
            state: Mutex::new(state),
            closed: watch::Sender::new(false),
            _alive: alive,
        }
    }

    pub fn has_room(&self) -> bool {
        self.state.lock().has_room()
    }

    /// Counts a request that another thread will [`Self::complete`].
    pub fn defer(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.deferred_requests += 1;
        state.deferred_bytes += bytes;
    }

    pub fn complete(&self, bytes: usize, reply: impl IntoIterator<Item = Vec<u8>>) {
        let mut state = self.state.lock();
        state.deferred_requests -= 1;
        state.deferred_bytes -= bytes;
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
            state.unsent.push_back(std::mem::replace(replies, self.queue.buffers.take()));
        }
    }

    /// For the queue's thread, when it has done what it can. Returns whether the connection lives on.
    pub fn rest(&self, intake: Intake) -> bool {
        let mut state = self.state.lock();
        state.intake = intake;
        self.update_interest(&mut state);
        !(intake == Intake::Ended && state.is_drained())
    }

    /// Ends the connection. Its queue sees that as a hang-up.
    pub fn close(&self) {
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
                .for_each(|sent| self.queue.buffers.give(sent));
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
                self.close();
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
        interest.set(EventFlags::RDHUP, state.intake == Intake::Paused && !state.may_defer());
        interest.set(EventFlags::OUT, needs_queue || !state.unsent.is_empty());
        if std::mem::replace(&mut state.interest, interest) != interest
            && epoll::modify(
                &self.queue.epoll,
                &self.socket,
                epoll::EventData::new_u64(self.token),
                interest,
            )
            .is_err()
        {
            self.close();
        }
    }
}
