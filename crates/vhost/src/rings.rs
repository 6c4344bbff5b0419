//! The rings of one session: what the VMM has configured, and which of them run.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use mica_block::wait_for_flush;
use tokio::sync::watch;

use crate::blk::{self, MAX_QUEUES};
use crate::dirty_log::{DirtyLog, RingLog};
use crate::export::Export;
use crate::fault::{Fault, require};
use crate::handover::{Descriptors, Position, RingState};
use crate::inflight::Inflight;
use crate::ring::{self, Ring};
use crate::running::RunningQueue;
use crate::wire::{self, Message, RingAddresses};

pub struct Rings {
    export: Arc<Export>,
    /// The virtio features that the VMM has accepted.
    pub features: u64,
    pub inflight: Option<Inflight>,
    dirty_log: Option<DirtyLog>,
    setups: BTreeMap<usize, RingSetup>,
    /// One for each queue that was closed, and whose requests may not all have ended yet.
    closing: Vec<watch::Sender<bool>>,
}

/// How the VMM has configured a ring.
#[derive(Default)]
struct RingSetup {
    size: u16,
    addresses: RingAddresses,
    position: Position,
    kick: Option<OwnedFd>,
    call: Option<Arc<OwnedFd>>,
    /// Until the VMM sets this, the negotiated features decide.
    is_enabled: Option<bool>,
    running: Option<RunningQueue>,
}

impl Rings {
    pub fn new(export: Arc<Export>) -> Self {
        let (features, inflight, dirty_log, setups, closing) = Default::default();
        Self { export, features, inflight, dirty_log, setups, closing }
    }

    pub fn dirty_log(&self) -> Option<&DirtyLog> {
        self.dirty_log.as_ref()
    }

    /// Once this returns, nothing is marked in the previous log.
    pub fn set_dirty_log(&mut self, log: DirtyLog) -> Result<(), Fault> {
        // A VMM that reconnects during a migration may start the rings before it sends the log.
        let is_late = self.dirty_log.replace(log.clone()).is_none()
            && self.features & wire::LOG_ALL != 0
            && self.setups.values().any(|setup| setup.running.is_some());
        self.update_logging()?;
        if is_late {
            log.mark_all(&self.export.memory.read());
        }
        Ok(())
    }

    /// This has to follow each change of the features or the memory.
    pub fn update_logging(&self) -> Result<(), Fault> {
        self.setups.values().try_for_each(|setup| self.update_logging_of(setup))
    }

    fn update_logging_of(&self, setup: &RingSetup) -> Result<(), Fault> {
        let Some(running) = &setup.running else { return Ok(()) };
        self.log_of(setup).map(|log| running.set_log(log))
    }

    fn log_of(&self, setup: &RingSetup) -> Result<RingLog, Fault> {
        let (memory, used_bytes) = (self.export.memory.read(), ring::used_bytes(setup.size));
        RingLog::new(self.dirty_log(), self.features, &memory, setup.addresses, used_bytes)
    }

    /// Stops the rings without waiting for their requests, and returns their states.
    pub async fn hand_over(
        &mut self,
        descriptors: &mut Descriptors,
    ) -> io::Result<BTreeMap<u32, RingState>> {
        let mut states = BTreeMap::new();
        for (&index, setup) in &mut self.setups {
            if let Some(running) = setup.running.take() {
                setup.position = running.hand_over().await;
            }
            let state = RingState {
                size: setup.size,
                addresses: setup.addresses,
                position: setup.position.clone(),
                kick: setup.kick.as_ref().map(|kick| descriptors.add(kick)).transpose()?,
                call: setup.call.as_ref().map(|call| descriptors.add(call)).transpose()?,
                is_enabled: setup.is_enabled,
            };
            states.insert(index as u32, state);
        }
        Ok(states)
    }

    /// Resumes a ring that another daemon has handed over.
    pub fn restore(
        &mut self,
        index: u32,
        state: RingState,
        descriptors: &Descriptors,
    ) -> Result<(), Fault> {
        let get = |index| descriptors.get(index);
        *self.ring(index)? = RingSetup {
            size: state.size,
            addresses: state.addresses,
            position: state.position,
            kick: state.kick.map(get).transpose()?,
            call: state.call.map(get).transpose()?.map(Arc::new),
            is_enabled: state.is_enabled,
            running: None,
        };
        self.start(index)
    }

    /// Cancels all requests. Once this returns, none can reach the disk or the guest.
    pub async fn close(mut self) {
        self.closing.extend(self.setups.into_values().filter_map(|it| Some(it.running?.close())));
        for closing in self.closing {
            closing.closed().await;
        }
    }

    /// Stops all rings and forgets their configuration.
    pub async fn reset(&mut self) -> Result<(), Fault> {
        for index in self.setups.keys().copied().collect::<Vec<_>>() {
            *self.stop(index as u32).await? = RingSetup::default();
        }
        Ok(())
    }

    /// Stops a ring until it gets a new kick descriptor, and returns its next available index.
    ///
    /// It also flushes the disk. The guest may go on at another node, and would never learn that
    /// this one has lost its unflushed writes.
    pub async fn take_base(&mut self, index: u32) -> Result<u16, Fault> {
        let setup = self.stop(index).await?;
        setup.kick = None;
        let base = setup.position.next_available;
        // The reply has no place for an error, so it is left for the guest's next flush.
        if let Err(error) = wait_for_flush(|done| self.export.block.flush_for_fua(done)).await {
            self.export.report(format!("the flush for a queue that stopped has failed: {error}."));
        }
        Ok(base)
    }

    pub async fn set_up(&mut self, message: &mut Message) -> Result<(), Fault> {
        let state = message.field::<[u32; 2]>(0);
        let index_of_event = || message.field::<u64>(0).map(|it| u32::from(it as u8));
        match message.request {
            wire::SET_VRING_NUM => {
                let [index, size] = state?;
                self.ring(index)?.size = size.try_into().unwrap_or(0);
            }
            wire::SET_VRING_BASE => {
                let [index, base] = state?;
                self.ring(index)?.position = Position::at(base as u16);
            }
            wire::SET_VRING_ADDR => {
                let addresses: RingAddresses = message.field(0)?;
                self.ring(addresses.index)?.addresses = addresses;
                self.update_logging_of(&self.setups[&(addresses.index as usize)])?;
            }
            wire::SET_VRING_CALL => {
                let ring = self.ring(index_of_event()?)?;
                ring.call = message.descriptors.pop().map(Arc::new);
                ring.running.iter().for_each(|running| running.set_call(ring.call.clone()));
            }
            wire::SET_VRING_KICK => {
                let index = index_of_event()?;
                self.stop(index).await?.kick = Some(message.descriptor()?);
                self.start(index)?;
            }
            wire::SET_VRING_ENABLE => {
                let [index, enable] = state?;
                // A ring counts as enabled until it has stopped, in case the session is handed over
                // first.
                let ring = if enable != 0 { self.ring(index)? } else { self.stop(index).await? };
                ring.is_enabled = Some(enable != 0);
                self.start(index)?;
            }
            _ => return Err(Fault::Invalid("it asks for something that was not offered")),
        }
        Ok(())
    }

    fn ring(&mut self, index: u32) -> Result<&mut RingSetup, Fault> {
        require((index as usize) < MAX_QUEUES, "there is no such queue")?;
        Ok(self.setups.entry(index as usize).or_default())
    }

    /// Starts the ring, unless it is running or the VMM has yet to start or enable it.
    fn start(&mut self, index: u32) -> Result<(), Fault> {
        let Some(setup) = self.setups.get(&(index as usize)).filter(|it| it.running.is_none())
        else {
            return Ok(());
        };
        let is_enabled =
            setup.is_enabled.unwrap_or(self.features & wire::HAS_PROTOCOL_FEATURES == 0);
        let Some(kick) = setup.kick.as_ref().filter(|_| is_enabled) else { return Ok(()) };
        let tracker =
            self.inflight.as_ref().map(|it| it.of_queue(index as usize, setup.size)).transpose()?;
        let mut ring = Ring::new(
            &self.export.memory.read(),
            setup.addresses,
            setup.size,
            setup.position.clone(),
            self.features,
            tracker,
        )?;
        ring.set_log(self.log_of(setup)?);
        *self.export.fault.lock() = None;
        let writes_through = self.features & blk::FLUSH == 0;
        let running = RunningQueue::start(
            &self.export,
            ring,
            kick.try_clone()?,
            setup.call.clone(),
            writes_through,
        )?;
        self.ring(index)?.running = Some(running);
        Ok(())
    }

    /// Returns once each request that was taken from the ring is answered.
    async fn stop(&mut self, index: u32) -> Result<&mut RingSetup, Fault> {
        let setup = self.ring(index)?;
        if let Some(running) = &setup.running {
            setup.position = Position::at(running.drain().await);
            let closed = setup.running.take().map(RunningQueue::close);
            self.closing.extend(closed);
            for closing in &self.closing {
                closing.closed().await;
            }
            self.closing.clear();
        }
        self.ring(index)
    }
}
