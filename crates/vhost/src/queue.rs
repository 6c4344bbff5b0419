//! A ring while it is being served: which requests are in flight, and their answers.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use mica_block::Dispatcher;
use mica_queue::Registration;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::blk::Status;
use crate::export::Export;
use crate::fault::Fault;
use crate::memory::Memory;
use crate::ring::{Chain, Ring};

pub struct Queue {
    pub export: Arc<Export>,
    pub kick: OwnedFd,
    pub registration: Registration,
    /// Whether the guest has not negotiated flushes, so that each write is followed by one.
    pub writes_through: bool,
    pub state: Arc<Mutex<State>>,
    pub drained: Notify,
    pub dispatcher: Dispatcher,
}

pub struct State {
    pub ring: Ring,
    pub call: Option<Arc<OwnedFd>>,
    pub unanswered: usize,
    pub intake: Intake,
}

/// Which requests a queue takes from its ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intake {
    All,
    /// The ring is being stopped, but the requests that an earlier daemon took must still be
    /// answered.
    Inherited,
    None,
}

impl State {
    pub fn takes_requests(&self) -> bool {
        match self.intake {
            Intake::All => true,
            Intake::Inherited => self.ring.has_inherited(),
            Intake::None => false,
        }
    }
}

pub fn signal(event: impl AsFd) {
    let _ = rustix::io::write(event, &1u64.to_ne_bytes());
}

impl Queue {
    pub fn take(&self, memory: &Memory) -> Result<Option<Chain>, Fault> {
        let mut state = self.state.lock();
        let chain = if state.takes_requests() { state.ring.take(memory)? } else { None };
        state.unanswered += usize::from(chain.is_some());
        Ok(chain)
    }

    pub fn complete<E>(&self, chain: &Chain, outcome: Result<(), E>) {
        self.answer(chain, if outcome.is_ok() { Status::Done } else { Status::Failed }, 0);
    }

    /// Answers a request that was not carried out, so that only its status is written.
    pub fn refuse(&self, chain: &Chain, status: Status) {
        self.answer(chain, status, chain.writable.len() - 1);
    }

    fn answer(&self, chain: &Chain, status: Status, dirty_from: usize) {
        let len = chain.writable.len();
        let is_told =
            chain.writable.write(&self.export.memory.read(), len - 1, &[status as u8]).is_ok();
        let written_bytes = if status == Status::Done { len as u32 } else { is_told.into() };
        let mut state = self.state.lock();
        let wants_interrupt = state.ring.answer(chain, dirty_from, written_bytes).unwrap_or(true);
        if let Some(call) = state.call.as_ref().filter(|_| wants_interrupt) {
            signal(call);
        }
        state.unanswered -= 1;
        if state.unanswered == 0 && !state.takes_requests() {
            self.drained.notify_one();
        }
    }
}
