//! The conversation with one VMM.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::net::UnixStream;
use tokio::sync::watch;
use zerocopy::IntoBytes;

use crate::blk::{self, MAX_QUEUES};
use crate::inflight::Inflight;
use crate::memory::{MAX_REGIONS, Memory};
use crate::parked::{Descriptors, Parked, Position, RingState, SessionState};
use crate::queue::Running;
use crate::ring::Ring;
use crate::server::{Device, until_set};
use crate::wire::{self, Inbox, InflightShape, Message, Region, RingAddresses};
use crate::{Fault, require};

const CONFIG_HEADER_BYTES: usize = 12;

pub struct Session {
    device: Arc<Device>,
    inbox: Inbox,
    features: u64,
    protocol_features: u64,
    inflight: Option<Inflight>,
    rings: BTreeMap<usize, Setup>,
    /// Of the rings that were closed, and may not be at rest yet.
    closing: Vec<watch::Sender<bool>>,
}

/// What the VMM has said of a ring.
#[derive(Default)]
struct Setup {
    size: u16,
    addresses: RingAddresses,
    position: Position,
    kick: Option<OwnedFd>,
    call: Option<Arc<OwnedFd>>,
    /// `None` leaves it to the features.
    is_enabled: Option<bool>,
    running: Option<Running>,
}

/// Why a conversation has ended without a fault.
#[derive(PartialEq, Eq)]
pub enum Ended {
    HungUp,
    /// No message is half answered, so [`Session::park`] may follow.
    ToPark,
}

/// Its body and its descriptor.
type Reply = (Vec<u8>, Option<OwnedFd>);

fn plain(body: &[u8]) -> Option<Reply> {
    Some((body.into(), None))
}

impl Session {
    pub fn new(device: Arc<Device>) -> Self {
        device.is_connected.store(true, Relaxed);
        let (inbox, inflight, rings, closing) = Default::default();
        Self { device, inbox, features: 0, protocol_features: 0, inflight, rings, closing }
    }

    /// Even if it is cut short, [`Self::end`] has to follow.
    pub async fn converse(
        &mut self,
        socket: &UnixStream,
        mut parking: watch::Receiver<bool>,
    ) -> Result<Ended, Fault> {
        loop {
            let received = tokio::select! {
                biased;
                () = until_set(&mut parking) => return Ok(Ended::ToPark),
                received = self.inbox.receive(socket) => received?,
            };
            let Some(mut message) = received else { return Ok(Ended::HungUp) };
            // Only stopping a ring waits, for as long as its requests take. That can be repeated.
            let outcome = tokio::select! {
                biased;
                outcome = self.obey(&mut message) => outcome,
                () = wire::until_hung_up(socket) => return Ok(Ended::HungUp),
                () = until_set(&mut parking) => return Ok(Ended::ToPark),
            };
            self.inbox = Inbox::default();
            let wants_ack = message.needs_reply && self.protocol_features & wire::REPLY_ACK != 0;
            let ack = plain(u64::from(outcome.is_err()).as_bytes()).filter(|_| wants_ack);
            let (reply, fault) =
                outcome.map_or_else(|fault| (None, Some(fault)), |reply| (reply, None));
            if let Some((body, descriptor)) = reply.or(ack) {
                wire::reply(socket, message.request, &body, descriptor.as_ref()).await?;
            }
            fault.map_or(Ok(()), Err)?;
        }
    }

    /// Stops the rings where they are, and saves the session. [`Self::end`] has to follow.
    pub async fn park(&mut self, socket: &UnixStream) -> io::Result<Parked> {
        let (mut descriptors, mut rings) = (Descriptors::default(), BTreeMap::new());
        for (&index, setup) in &mut self.rings {
            if let Some(running) = setup.running.take() {
                setup.position = running.park().await;
            }
            let ring = RingState {
                size: setup.size,
                addresses: setup.addresses,
                position: setup.position.clone(),
                kick: setup.kick.as_ref().map(|kick| descriptors.add(kick)).transpose()?,
                call: setup.call.as_ref().map(|call| descriptors.add(call)).transpose()?,
                is_enabled: setup.is_enabled,
            };
            rings.insert(index as u32, ring);
        }
        let (memory, channel) = (self.device.memory.read(), self.device.channel.lock());
        let state = SessionState {
            socket: descriptors.add(socket)?,
            message: self.inbox.bytes.clone(),
            message_descriptors: (self.inbox.descriptors.iter())
                .map(|descriptor| descriptors.add(descriptor))
                .collect::<io::Result<_>>()?,
            features: self.features,
            protocol_features: self.protocol_features,
            channel: channel.as_ref().map(|channel| descriptors.add(channel)).transpose()?,
            memory: (memory.regions())
                .map(|(region, file)| Ok((region, descriptors.add(file)?)))
                .collect::<io::Result<_>>()?,
            inflight: (self.inflight.as_ref().map(Inflight::source))
                .map(|(file, shape)| descriptors.add(file).map(|slot| (shape, slot)))
                .transpose()?,
            rings,
        };
        Ok(Parked { state: serde_json::to_vec(&state)?, descriptors: descriptors.0 })
    }

    /// Makes a new session go on where a parked one stopped, and returns its socket.
    pub fn restore(&mut self, parked: Parked) -> Result<UnixStream, Fault> {
        let state: SessionState = serde_json::from_slice(&parked.state).map_err(io::Error::from)?;
        let descriptors = Descriptors(parked.descriptors);
        let get = |slot| descriptors.get(slot);
        self.inbox = Inbox {
            bytes: state.message,
            descriptors: state
                .message_descriptors
                .into_iter()
                .map(get)
                .collect::<Result<_, _>>()?,
        };
        (self.features, self.protocol_features) = (state.features, state.protocol_features);
        *self.device.channel.lock() = state.channel.map(get).transpose()?;
        let mut memory = Memory::default();
        for (region, slot) in state.memory {
            memory.add(region, get(slot)?)?;
        }
        *self.device.memory.write() = Arc::new(memory);
        self.inflight =
            state.inflight.map(|(shape, slot)| Inflight::open(get(slot)?, shape)).transpose()?;
        for (index, ring) in state.rings {
            *self.ring(index)? = Setup {
                size: ring.size,
                addresses: ring.addresses,
                position: ring.position,
                kick: ring.kick.map(get).transpose()?,
                call: ring.call.map(get).transpose()?.map(Arc::new),
                is_enabled: ring.is_enabled,
                running: None,
            };
            self.start(index)?;
        }
        Ok(UnixStream::from_std(get(state.socket)?.into())?)
    }

    /// What is in flight stays noted, for the VMM's next connection.
    pub async fn end(mut self) {
        self.closing.extend(self.rings.into_values().filter_map(|it| Some(it.running?.close())));
        for closing in self.closing {
            closing.closed().await;
        }
        *self.device.memory.write() = Arc::default();
        *self.device.channel.lock() = None;
        self.device.is_connected.store(false, Relaxed);
    }

    async fn obey(&mut self, message: &mut Message) -> Result<Option<Reply>, Fault> {
        let block = &*self.device.block;
        match message.request {
            wire::GET_FEATURES => {
                return Ok(plain((blk::features(block) | wire::HAS_PROTOCOL_FEATURES).as_bytes()));
            }
            wire::GET_PROTOCOL_FEATURES => return Ok(plain(wire::PROTOCOL_FEATURES.as_bytes())),
            wire::GET_QUEUE_NUM => return Ok(plain((MAX_QUEUES as u64).as_bytes())),
            wire::GET_MAX_MEM_SLOTS => return Ok(plain((MAX_REGIONS as u64).as_bytes())),
            wire::GET_CONFIG => {
                // A VMM asks for as much as its own headers know. What is beyond ours reads as zeros.
                let (config, [offset, ..]) = (blk::config(block), message.field::<[u32; 3]>(0)?);
                for (at, byte) in (offset as usize..).zip(&mut message.body[CONFIG_HEADER_BYTES..])
                {
                    *byte = config.get(at).copied().unwrap_or(0);
                }
                return Ok(plain(&message.body));
            }
            wire::GET_INFLIGHT_FD => {
                let (file, shape) = Inflight::create(message.field(0)?)?;
                self.inflight = Some(Inflight::open(file.try_clone()?, shape)?);
                message.body[..size_of::<InflightShape>()].copy_from_slice(shape.as_bytes());
                return Ok(Some((message.body.clone(), Some(file))));
            }
            wire::GET_VRING_BASE => {
                let index = message.field::<u32>(0)?;
                let ring = self.stop(index).await?;
                ring.kick = None;
                return Ok(plain([index, ring.position.next_available.into()].as_bytes()));
            }
            wire::SET_FEATURES => self.features = message.field(0)?,
            wire::SET_PROTOCOL_FEATURES => self.protocol_features = message.field(0)?,
            wire::SET_INFLIGHT_FD => {
                self.inflight = Some(Inflight::open(message.descriptor()?, message.field(0)?)?)
            }
            wire::SET_BACKEND_REQ_FD => *self.device.channel.lock() = Some(message.descriptor()?),
            wire::SET_MEM_TABLE | wire::ADD_MEM_REG | wire::REM_MEM_REG => {
                self.change_memory(message)?
            }
            wire::RESET_OWNER => {
                for index in self.rings.keys().copied().collect::<Vec<_>>() {
                    *self.stop(index as u32).await? = Setup::default();
                }
            }
            wire::SET_OWNER | wire::SET_CONFIG | wire::SET_VRING_ERR => {}
            _ => self.set_up_ring(message).await?,
        }
        Ok(None)
    }

    fn change_memory(&mut self, message: &mut Message) -> Result<(), Fault> {
        let mut memory = Memory::clone(&self.device.memory.read());
        match message.request {
            wire::ADD_MEM_REG => memory.add(message.field(8)?, message.descriptor()?)?,
            wire::REM_MEM_REG => memory.remove(message.field(8)?),
            _ => {
                memory = Memory::default();
                let files = std::mem::take(&mut message.descriptors);
                require(
                    files.len() == message.field::<u32>(0)? as usize,
                    "a region of memory lacks its descriptor",
                )?;
                for (index, file) in files.into_iter().enumerate() {
                    memory.add(message.field(8 + index * size_of::<Region>())?, file)?;
                }
            }
        }
        *self.device.memory.write() = Arc::new(memory);
        Ok(())
    }

    async fn set_up_ring(&mut self, message: &mut Message) -> Result<(), Fault> {
        let state = message.field::<[u32; 2]>(0);
        let index_of_event = || message.field::<u64>(0).map(|it| it as u32 & 0xff);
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
                // A ring counts as enabled until it has stopped, in case the session is parked first.
                let ring = if enable != 0 { self.ring(index)? } else { self.stop(index).await? };
                ring.is_enabled = Some(enable != 0);
                self.start(index)?;
            }
            _ => return Err(Fault::Invalid("it asks for something that was not offered")),
        }
        Ok(())
    }

    fn ring(&mut self, index: u32) -> Result<&mut Setup, Fault> {
        require((index as usize) < MAX_QUEUES, "there is no such queue")?;
        Ok(self.rings.entry(index as usize).or_default())
    }

    /// Unless it runs, or the VMM has yet to start or enable it.
    fn start(&mut self, index: u32) -> Result<(), Fault> {
        let Some(setup) = self.rings.get_mut(&(index as usize)).filter(|it| it.running.is_none())
        else {
            return Ok(());
        };
        let is_enabled =
            setup.is_enabled.unwrap_or(self.features & wire::HAS_PROTOCOL_FEATURES == 0);
        let Some(kick) = setup.kick.as_ref().filter(|_| is_enabled) else { return Ok(()) };
        let tracker =
            self.inflight.as_ref().map(|it| it.of_queue(index as usize, setup.size)).transpose()?;
        let ring = Ring::new(
            &self.device.memory.read(),
            setup.addresses,
            setup.size,
            setup.position.clone(),
            self.features,
            tracker,
        )?;
        *self.device.fault.lock() = None;
        let writes_through = self.features & blk::FLUSH == 0;
        setup.running = Some(Running::start(
            &self.device,
            ring,
            kick.try_clone()?,
            setup.call.clone(),
            writes_through,
        )?);
        Ok(())
    }

    /// Returns once each request that was taken from the ring is answered.
    async fn stop(&mut self, index: u32) -> Result<&mut Setup, Fault> {
        let setup = self.ring(index)?;
        if let Some(running) = &setup.running {
            setup.position = Position::at(running.drain().await);
            let closed = setup.running.take().map(Running::close);
            self.closing.extend(closed);
            for closing in &self.closing {
                closing.closed().await;
            }
            self.closing.clear();
        }
        self.ring(index)
    }
}
