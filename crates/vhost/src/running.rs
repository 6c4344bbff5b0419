//! Starting and stopping a queue, and taking its requests on a queue thread.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use mica_block::{Batch, Dispatcher, Op, Request};
use mica_queue::{Buffer, EventFlags, EventSource};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, watch};

use crate::blk::Command;
use crate::dirty_log::RingLog;
use crate::export::Export;
use crate::fault::Fault;
use crate::handover::Position;
use crate::queue::{Intake, Queue, State, signal};
use crate::ring::{Chain, Ring};
use crate::transport::{COPY_STEP_BYTES, GuestTransport};

/// What a request counts against the quantum, besides its data.
const REQUEST_BYTES: usize = 512;

/// The session's handle to a ring that is being served.
pub struct RunningQueue {
    queue: Arc<Queue>,
    /// Everything that can reach the disk or the guest holds a receiver.
    closing: watch::Sender<bool>,
}

impl RunningQueue {
    pub fn start(
        export: &Arc<Export>,
        ring: Ring,
        kick: OwnedFd,
        call: Option<Arc<OwnedFd>>,
        writes_through: bool,
    ) -> Result<Self, Fault> {
        let (closing, watching) = watch::channel(false);
        let registration = export.queues.register(export.block.id());
        let dispatcher =
            Dispatcher::new(export.block.clone(), registration.runtime().clone(), watching);
        let queue = Arc::new(Queue {
            export: export.clone(),
            kick,
            registration,
            writes_through,
            state: Arc::new(Mutex::new(State {
                ring,
                call: None,
                unanswered: 0,
                intake: Intake::All,
            })),
            drained: Notify::new(),
            dispatcher: dispatcher.with_limit(export.deferred_limit.clone()),
        });
        let running = Self { queue, closing };
        running.set_call(call);
        // The kick is edge-triggered, so its eventfd never has to be read.
        running
            .queue
            .registration
            .activate(running.queue.clone(), EventFlags::IN | EventFlags::ET)?;
        signal(&running.queue.kick);
        Ok(running)
    }

    /// Also sends an interrupt, since the guest may have missed one while no descriptor was set.
    pub fn set_call(&self, call: Option<Arc<OwnedFd>>) {
        self.queue.state.lock().call.clone_from(&call);
        call.iter().for_each(signal);
    }

    /// Every answer from now on uses `log`, also that to a request which is already in flight.
    pub fn set_log(&self, log: RingLog) {
        self.queue.state.lock().ring.set_log(log);
    }

    /// Stops taking requests, waits for those in flight, and returns the next available index.
    pub async fn drain(&self) -> u16 {
        loop {
            {
                let mut state = self.queue.state.lock();
                if state.intake == Intake::All {
                    state.intake = Intake::Inherited;
                }
                if state.unanswered == 0 && !state.takes_requests() {
                    return state.ring.position().next_available;
                }
            }
            self.queue.drained.notified().await;
        }
    }

    /// Cancels the deferred requests. Once `closed` of the returned sender completes, none can
    /// reach the disk or the guest.
    pub fn close(self) -> watch::Sender<bool> {
        self.queue.state.lock().intake = Intake::None;
        self.queue.registration.deregister();
        self.closing.send_replace(true);
        self.closing
    }

    /// Closes the queue without waiting for the disk, and returns where the next daemon resumes.
    pub async fn hand_over(self) -> Position {
        let state = self.queue.state.clone();
        let closing = self.close();
        closing.closed().await;
        state.lock().ring.position()
    }
}

impl EventSource for Queue {
    fn fd(&self) -> BorrowedFd<'_> {
        self.kick.as_fd()
    }

    fn advance(self: Arc<Self>, _: EventFlags, scratch: &mut Buffer) -> bool {
        let memory = self.export.memory.read().clone();
        let mut batch = Batch::new(&self.dispatcher, GuestTransport::new(&self, &memory, scratch));
        let served = serve(&mut batch);
        batch.submit_writes();
        let Err(fault) = served else { return true };
        self.state.lock().intake = Intake::None;
        self.drained.notify_one();
        self.export.report(format!(
            "a queue has stopped until the guest resets the device, since {fault}."
        ));
        false
    }
}

/// Serves requests until the ring is empty or the quantum is used up.
fn serve(batch: &mut Batch<GuestTransport>) -> Result<(), Fault> {
    let GuestTransport { queue, memory, .. } = batch.transport;
    let mut moved_bytes = 0;
    while moved_bytes < queue.registration.quantum_bytes() {
        let Some(chain) = queue.take(memory)? else {
            batch.submit_writes();
            let state = queue.state.lock();
            if state.takes_requests() && state.ring.ask_for_kick()? {
                continue;
            }
            return Ok(());
        };
        moved_bytes += REQUEST_BYTES + chain.readable.len() + chain.writable.len();
        match Command::parse(&chain, memory, queue.dispatcher.block(), queue.writes_through) {
            Ok(Command::Io(request)) if request.data_bytes() > COPY_STEP_BYTES => {
                serve_long(batch, chain, request)
            }
            Ok(Command::Io(request)) => batch.submit(chain, request),
            Ok(Command::Serial) => {
                let serial = &queue.export.serial;
                let fitting = &serial[..serial.len().min(chain.writable.len() - 1)];
                queue.complete(&chain, chain.writable.write(memory, 0, fitting));
            }
            Err(status) => queue.refuse(&chain, status),
        }
    }
    // The kick brings the thread back here after it has served the other disks.
    signal(&queue.kick);
    Ok(())
}

/// A long write reaches the disk on its own, while its data is still in the processor's cache. A long
/// read may go to another thread.
fn serve_long(batch: &mut Batch<GuestTransport>, chain: Chain, request: Request) {
    batch.submit_writes();
    let queue = batch.transport.queue;
    let Some(permit) = offload_permit(queue, &request) else {
        batch.submit(chain, request);
        return batch.submit_writes();
    };
    let (runtime, queue) = (queue.registration.runtime(), queue.clone());
    runtime.spawn(async move {
        let (memory, buffers) = (queue.export.memory.read().clone(), queue.registration.buffers());
        let mut scratch = buffers.take();
        Batch::new(&queue.dispatcher, GuestTransport::new(&queue, &memory, &mut scratch))
            .submit(chain, request);
        buffers.give(scratch);
        drop(permit);
    });
}

/// One core cannot copy at the speed of memory, so long reads use other threads while more wait.
/// Those have no ring, so this is not done while reads go to the SSD.
fn offload_permit(queue: &Queue, request: &Request) -> Option<OwnedSemaphorePermit> {
    let is_worthwhile = request.op == Op::Read
        && !queue.dispatcher.needs_steps(request)
        && !queue.registration.is_contended()
        && !mica_block::ReadRing::is_busy_on_this_thread()
        && matches!(queue.state.lock().ring.has_request(), Ok(true));
    is_worthwhile.then(|| queue.export.offloaded_reads.clone().try_acquire_owned().ok())?
}
