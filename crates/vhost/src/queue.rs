//! Serving one ring: in place on a queue thread what is local, and on tokio what has to wait.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use mica_block::{Change, Checksums, IoError};
use mica_queue::{Buffer, EventFlags, Port, Seat};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::{Notify, OwnedSemaphorePermit, watch};

use crate::Fault;
use crate::blk::{Command, HEADER_BYTES, Status};
use crate::memory::Memory;
use crate::parked::Position;
use crate::ring::{Chain, Ring};
use crate::server::Device;

/// A longer request is served in steps of this size.
const STEP_BYTES: usize = 4 << 20;
/// So much stays in the processor's cache between its copy and its checksum.
const HOT_BYTES: usize = 128 << 10;
const BATCH_WRITES: usize = 32;
const BATCH_BYTES: usize = 256 << 10;
/// What a request counts for in a turn, besides its data.
const REQUEST_BYTES: usize = 512;

/// A ring that is being served.
pub struct Running {
    queue: Arc<Queue>,
    /// Everything that can reach the disk or the guest holds a receiver.
    closing: watch::Sender<bool>,
}

struct Queue {
    device: Arc<Device>,
    kick: OwnedFd,
    seat: Seat,
    /// The guest does not know of flushes, so each write is followed by one.
    writes_through: bool,
    state: Arc<Mutex<State>>,
    drained: Notify,
    closing: watch::Receiver<bool>,
}

struct State {
    ring: Ring,
    call: Option<Arc<OwnedFd>>,
    unanswered: usize,
    intake: Intake,
}

/// Which requests a queue takes from its ring.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Intake {
    All,
    /// The ring is being stopped, and what an earlier daemon took has to be answered first.
    LeftOver,
    None,
}

impl State {
    fn takes_requests(&self) -> bool {
        match self.intake {
            Intake::All => true,
            Intake::LeftOver => self.ring.has_left_over(),
            Intake::None => false,
        }
    }
}

fn signal(event: impl AsFd) {
    let _ = rustix::io::write(event, &1u64.to_ne_bytes());
}

impl Running {
    pub fn start(
        device: &Arc<Device>,
        ring: Ring,
        kick: OwnedFd,
        call: Option<Arc<OwnedFd>>,
        writes_through: bool,
    ) -> Result<Self, Fault> {
        let (closing, watching) = watch::channel(false);
        let queue = Arc::new(Queue {
            device: device.clone(),
            kick,
            seat: device.queues.seat(device.block.id()),
            writes_through,
            state: Arc::new(Mutex::new(State {
                ring,
                call: None,
                unanswered: 0,
                intake: Intake::All,
            })),
            drained: Notify::new(),
            closing: watching,
        });
        let running = Self { queue, closing };
        running.set_call(call);
        // Each kick is an edge, so none has to be read.
        running.queue.seat.occupy(running.queue.clone(), EventFlags::IN | EventFlags::ET)?;
        signal(&running.queue.kick);
        Ok(running)
    }

    /// The guest may have missed an interrupt while there was none, or no daemon.
    pub fn set_call(&self, call: Option<Arc<OwnedFd>>) {
        self.queue.state.lock().call.clone_from(&call);
        call.iter().for_each(signal);
    }

    /// Takes no further request, and answers those that it has. Returns where to go on.
    pub async fn drain(&self) -> u16 {
        loop {
            {
                let mut state = self.queue.state.lock();
                if state.intake == Intake::All {
                    state.intake = Intake::LeftOver;
                }
                if state.unanswered == 0 && !state.takes_requests() {
                    return state.ring.position().next_available;
                }
            }
            self.queue.drained.notified().await;
        }
    }

    /// Drops the requests that wait. Once `closed` of the result returns, none can reach the disk or the guest.
    pub fn close(self) -> watch::Sender<bool> {
        self.queue.state.lock().intake = Intake::None;
        self.queue.seat.vacate();
        self.closing.send_replace(true);
        self.closing
    }

    /// Closes the queue without waiting for the disk, and returns where the next daemon goes on.
    pub async fn park(self) -> Position {
        let state = self.queue.state.clone();
        let closing = self.close();
        closing.closed().await;
        state.lock().ring.position()
    }
}

impl Port for Queue {
    fn fd(&self) -> BorrowedFd<'_> {
        self.kick.as_fd()
    }

    fn advance(self: Arc<Self>, _: EventFlags, scratch: &mut Buffer) -> bool {
        let memory = self.device.memory.read().clone();
        let mut turn = Turn { queue: &self, memory: &memory, scratch, writes: SmallVec::new() };
        let served = turn.serve();
        turn.write_batch();
        served
            .inspect_err(|fault| {
                self.state.lock().intake = Intake::None;
                self.drained.notify_one();
                self.device.report(format!(
                    "a queue has stopped until the guest resets the device, since {fault}."
                ))
            })
            .is_ok()
    }
}

/// One visit of the queue's thread.
struct Turn<'a> {
    queue: &'a Arc<Queue>,
    memory: &'a Memory,
    /// Holds the data of `writes`, which go into the log together.
    scratch: &'a mut Buffer,
    writes: SmallVec<[(Chain, Command); 8]>,
}

impl Turn<'_> {
    fn serve(&mut self) -> Result<(), Fault> {
        let mut moved_bytes = 0;
        while moved_bytes < self.queue.seat.turn_bytes() {
            let Some(chain) = self.queue.take(self.memory)? else {
                self.write_batch();
                let state = self.queue.state.lock();
                if state.takes_requests() && state.ring.ask_for_kick()? {
                    continue;
                }
                return Ok(());
            };
            moved_bytes += REQUEST_BYTES + chain.readable.len() + chain.writable.len();
            match Command::parse(&chain, self.memory, &*self.queue.device.block) {
                Ok(command) => self.start(chain, command),
                Err(status) => self.queue.answer(&chain, status),
            }
        }
        // It comes back after the other disks.
        signal(&self.queue.kick);
        Ok(())
    }

    fn start(&mut self, chain: Chain, command: Command) {
        let (queue, memory) = (self.queue, self.memory);
        let is_write = matches!(
            command,
            Command::Write { .. } | Command::Zero { .. } | Command::Discard { .. }
        );
        if !is_write || self.writes.len() == BATCH_WRITES || self.scratch.len() >= BATCH_BYTES {
            self.write_batch();
        }
        match command {
            Command::Read { len, .. } | Command::Write { len, .. } if len > STEP_BYTES => {
                queue.defer(chain, command)
            }
            Command::Read { offset, len } => match queue.helper_for(len) {
                Some(helper) => queue.read_elsewhere(chain, offset, len, helper),
                None => queue.read(chain, offset, len, memory, self.scratch),
            },
            Command::Write { offset, len } if len > HOT_BYTES => {
                self.write_long(chain, offset, len)
            }
            Command::Write { len, .. } => {
                match chain.readable.read(memory, HEADER_BYTES, self.scratch.room(len)) {
                    Ok(()) => {
                        self.scratch.filled(len);
                        self.writes.push((chain, command));
                    }
                    failed => queue.conclude(&chain, failed),
                }
            }
            Command::Zero { .. } | Command::Discard { .. } => self.writes.push((chain, command)),
            Command::Flush => queue.flush(chain),
            Command::Serial => {
                let serial = &queue.device.serial;
                let fitting = &serial[..serial.len().min(chain.writable.len() - 1)];
                queue.conclude(&chain, chain.writable.write(memory, 0, fitting));
            }
        }
    }

    fn write_long(&mut self, chain: Chain, offset: u64, len: usize) {
        self.write_batch();
        let (data, mut checksums) = (self.scratch.room(len), Checksums::default());
        for at in (0..len).step_by(HOT_BYTES) {
            let end = len.min(at + HOT_BYTES);
            if chain.readable.read(self.memory, HEADER_BYTES + at, &mut data[at..end]).is_err() {
                return self.queue.answer(&chain, Status::Failed);
            }
            checksums.follow(&data[..end]);
        }
        let done =
            self.queue.device.block.try_write(&[checksums.vouch_for(Change::write(offset, data))]);
        self.queue.after_write(chain, Command::Write { offset, len }, done == 1);
    }

    fn write_batch(&mut self) {
        if self.writes.is_empty() {
            return;
        }
        let mut data = self.scratch.data();
        let change = |(_, command): &(Chain, Command)| match *command {
            Command::Write { offset, len } => {
                Change::write(offset, data.split_off(..len).unwrap_or_default())
            }
            Command::Zero { offset, len } => Change::zero(offset, len),
            Command::Discard { offset, len } => Change::discard(offset, len),
            _ => unreachable!("only writes are batched"),
        };
        let changes: SmallVec<[Change; BATCH_WRITES]> = self.writes.iter().map(change).collect();
        let done = self.queue.device.block.try_write(&changes);
        drop(changes);
        self.scratch.consume(self.scratch.len());
        for (index, (chain, command)) in self.writes.drain(..).enumerate() {
            self.queue.after_write(chain, command, index < done);
        }
    }
}

impl Queue {
    fn take(&self, memory: &Memory) -> Result<Option<Chain>, Fault> {
        let mut state = self.state.lock();
        let chain = if state.takes_requests() { state.ring.take(memory)? } else { None };
        state.unanswered += usize::from(chain.is_some());
        Ok(chain)
    }

    fn read(
        self: &Arc<Self>,
        chain: Chain,
        offset: u64,
        len: usize,
        memory: &Memory,
        scratch: &mut Buffer,
    ) {
        let (mut at, mut outcome) = (0, Ok(()));
        let mut deliver = |data: &[u8]| {
            chain.writable.write(memory, at, data).unwrap_or_else(|fault| outcome = Err(fault));
            at += data.len();
        };
        let step = scratch.room(len.min(HOT_BYTES));
        match self.device.block.try_read_in_steps(offset, len, step, &mut deliver) {
            true => self.conclude(&chain, outcome),
            false => self.defer(chain, Command::Read { offset, len }),
        }
    }

    /// One core copies slower than memory can, so long reads are spread while more of them wait.
    fn helper_for(&self, len: usize) -> Option<OwnedSemaphorePermit> {
        let more_wait = || matches!(self.state.lock().ring.has_request(), Ok(true));
        let pays = len > HOT_BYTES && !self.seat.is_contended() && more_wait();
        pays.then(|| self.device.helpers.clone().try_acquire_owned().ok())?
    }

    fn read_elsewhere(
        self: &Arc<Self>,
        chain: Chain,
        offset: u64,
        len: usize,
        helper: OwnedSemaphorePermit,
    ) {
        let queue = self.clone();
        self.seat.runtime().spawn(async move {
            let (memory, buffers) = (queue.device.memory.read().clone(), queue.seat.buffers());
            let mut scratch = buffers.take();
            queue.read(chain, offset, len, &memory, &mut scratch);
            buffers.give(scratch);
            drop(helper);
        });
    }

    fn after_write(self: &Arc<Self>, chain: Chain, command: Command, is_done: bool) {
        match is_done {
            true if self.writes_through => self.flush(chain),
            true => self.answer(&chain, Status::Done),
            false => self.defer(chain, command),
        }
    }

    fn conclude<E>(&self, chain: &Chain, outcome: Result<(), E>) {
        self.answer(chain, if outcome.is_ok() { Status::Done } else { Status::Failed });
    }

    fn answer(&self, chain: &Chain, status: Status) {
        let len = chain.writable.len();
        let is_told =
            chain.writable.write(&self.device.memory.read(), len - 1, &[status as u8]).is_ok();
        let written_bytes = if status == Status::Done { len as u32 } else { is_told.into() };
        let mut state = self.state.lock();
        let wants_interrupt = state.ring.answer(chain.head, written_bytes).unwrap_or(true);
        if let Some(call) = state.call.as_ref().filter(|_| wants_interrupt) {
            signal(call);
        }
        state.unanswered -= 1;
        if state.unanswered == 0 && !state.takes_requests() {
            self.drained.notify_one();
        }
    }

    /// A guest that only waits for its flush is spared the hop to another thread.
    fn flush(self: &Arc<Self>, chain: Chain) {
        let is_last = || {
            let state = self.state.lock();
            state.unanswered == 1 && matches!(state.ring.has_request(), Ok(false))
        };
        if self.seat.is_alone() && is_last() && self.device.block.try_flush() {
            return self.answer(&chain, Status::Done);
        }
        let queue = Arc::downgrade(self);
        self.device.block.flush(Box::new(move |outcome| {
            queue.upgrade().inspect(|queue| queue.conclude(&chain, outcome));
        }));
    }

    fn defer(self: &Arc<Self>, chain: Chain, command: Command) {
        let queue = self.clone();
        self.seat.runtime().spawn(async move {
            let mut closing = queue.closing.clone();
            tokio::select! {
                biased;
                _ = closing.wait_for(|closing| *closing) => {}
                outcome = queue.wait_for(&chain, command) => queue.conclude(&chain, outcome),
            }
        });
    }

    async fn wait_for(&self, chain: &Chain, command: Command) -> Result<(), IoError> {
        let Device { block, memory, room, .. } = &*self.device;
        let steps =
            |len: usize| (0..len).step_by(STEP_BYTES).map(move |at| (at, STEP_BYTES.min(len - at)));
        match command {
            Command::Read { offset, len } => {
                for (at, len) in steps(len) {
                    let _room = room.acquire_many(len as u32).await;
                    let data = block.read(offset + at as u64, len).await?;
                    chain.writable.write(&memory.read(), at, &data).map_err(|_| IoError::Failed)?;
                }
                return Ok(());
            }
            Command::Write { offset, len } => {
                for (at, len) in steps(len) {
                    let (_room, mut data) = (room.acquire_many(len as u32).await, vec![0; len]);
                    chain
                        .readable
                        .read(&memory.read(), HEADER_BYTES + at, &mut data)
                        .map_err(|_| IoError::Failed)?;
                    block.write(Change::write(offset + at as u64, &data)).await?;
                }
            }
            Command::Zero { offset, len } => block.write(Change::zero(offset, len)).await?,
            Command::Discard { offset, len } => block.write(Change::discard(offset, len)).await?,
            Command::Flush | Command::Serial => unreachable!("these never wait here"),
        }
        if self.writes_through { block.flushed().await } else { Ok(()) }
    }
}
