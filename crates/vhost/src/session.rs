//! The vhost-user session with one VMM.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::net::UnixStream;
use tokio::sync::watch;
use zerocopy::IntoBytes;

use crate::blk::{self, MAX_QUEUES};
use crate::dirty_log::DirtyLog;
use crate::export::Export;
use crate::fault::{Fault, require};
use crate::handover::{Descriptors, Handover, SessionState};
use crate::inflight::Inflight;
use crate::memory::{MAX_REGIONS, Memory};
use crate::rings::Rings;
use crate::wire::{self, Inbox, InflightLayout, LogLayout, Message, Region};

/// Where the first region starts in a message about memory.
const REGIONS_AT: usize = 8;
const CONFIG_HEADER_BYTES: usize = 12;

pub struct Session {
    export: Arc<Export>,
    inbox: Inbox,
    protocol_features: u64,
    rings: Rings,
}

/// Why a session has ended without a fault.
#[derive(PartialEq, Eq)]
pub enum Ended {
    HungUp,
    /// No message is half answered, so [`Session::hand_over`] may follow.
    ForHandover,
}

/// A reply's body, and the descriptor to send with it.
type Reply = (Vec<u8>, Option<OwnedFd>);

fn plain(body: &[u8]) -> Option<Reply> {
    Some((body.into(), None))
}

impl Session {
    pub fn new(export: Arc<Export>) -> Self {
        export.is_connected.store(true, Relaxed);
        Self {
            rings: Rings::new(export.clone()),
            export,
            inbox: Inbox::default(),
            protocol_features: 0,
        }
    }

    /// Answers the VMM's messages. [`Self::end`] has to follow, even if this is cancelled.
    pub async fn serve_messages(
        &mut self,
        socket: &UnixStream,
        mut handing_over: watch::Receiver<bool>,
    ) -> Result<Ended, Fault> {
        loop {
            let received = tokio::select! {
                biased;
                () = until_set(&mut handing_over) => return Ok(Ended::ForHandover),
                received = self.inbox.receive(socket) => received?,
            };
            let Some(mut message) = received else { return Ok(Ended::HungUp) };
            // Only a message that stops a ring waits. It is safe for the next daemon to handle it
            // again.
            let outcome = tokio::select! {
                biased;
                outcome = self.handle(&mut message) => outcome,
                () = wire::until_hung_up(socket) => return Ok(Ended::HungUp),
                () = until_set(&mut handing_over) => return Ok(Ended::ForHandover),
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
    pub async fn hand_over(&mut self, socket: &UnixStream) -> io::Result<Handover> {
        let mut descriptors = Descriptors::default();
        let rings = self.rings.hand_over(&mut descriptors).await?;
        let (memory, channel) = (self.export.memory.read(), self.export.channel.lock());
        let state = SessionState {
            socket: descriptors.add(socket)?,
            message: self.inbox.bytes.clone(),
            message_descriptors: (self.inbox.descriptors.iter())
                .map(|descriptor| descriptors.add(descriptor))
                .collect::<io::Result<_>>()?,
            features: self.rings.features,
            protocol_features: self.protocol_features,
            channel: channel.as_ref().map(|channel| descriptors.add(channel)).transpose()?,
            memory: (memory.regions())
                .map(|(region, file)| Ok((region, descriptors.add(file)?)))
                .collect::<io::Result<_>>()?,
            inflight: (self.rings.inflight.as_ref().map(Inflight::source))
                .map(|(file, layout)| descriptors.add(file).map(|slot| (layout, slot)))
                .transpose()?,
            dirty_log: (self.rings.dirty_log().map(DirtyLog::source))
                .map(|(file, layout)| descriptors.add(file).map(|slot| (layout, slot)))
                .transpose()?,
            rings,
        };
        Ok(Handover { state: serde_json::to_vec(&state)?, descriptors: descriptors.0 })
    }

    /// Loads a session that was handed over into this new one, and returns its socket.
    pub fn restore(&mut self, handover: Handover) -> Result<UnixStream, Fault> {
        let state: SessionState =
            serde_json::from_slice(&handover.state).map_err(io::Error::from)?;
        let descriptors = Descriptors(handover.descriptors);
        let get = |slot| descriptors.get(slot);
        self.inbox = Inbox {
            bytes: state.message,
            descriptors: state
                .message_descriptors
                .into_iter()
                .map(get)
                .collect::<Result<_, _>>()?,
        };
        (self.rings.features, self.protocol_features) = (state.features, state.protocol_features);
        *self.export.channel.lock() = state.channel.map(get).transpose()?;
        let mut memory = Memory::default();
        for (region, slot) in state.memory {
            memory.add(region, get(slot)?)?;
        }
        *self.export.memory.write() = Arc::new(memory);
        self.rings.inflight =
            state.inflight.map(|(layout, slot)| Inflight::open(get(slot)?, layout)).transpose()?;
        if let Some((layout, slot)) = state.dirty_log {
            self.rings.set_dirty_log(DirtyLog::open(get(slot)?, layout)?)?;
        }
        for (index, ring) in state.rings {
            self.rings.restore(index, ring, &descriptors)?;
        }
        Ok(UnixStream::from_std(get(state.socket)?.into())?)
    }

    /// Requests in flight stay in the VMM's table, to be served on its next connection.
    pub async fn end(self) {
        self.rings.close().await;
        *self.export.memory.write() = Arc::default();
        *self.export.channel.lock() = None;
        self.export.is_connected.store(false, Relaxed);
    }

    async fn handle(&mut self, message: &mut Message) -> Result<Option<Reply>, Fault> {
        let block = &*self.export.block;
        match message.request {
            wire::GET_FEATURES => {
                let features = blk::features(block) | wire::HAS_PROTOCOL_FEATURES | wire::LOG_ALL;
                return Ok(plain(features.as_bytes()));
            }
            wire::GET_PROTOCOL_FEATURES => return Ok(plain(wire::PROTOCOL_FEATURES.as_bytes())),
            wire::GET_QUEUE_NUM => return Ok(plain((MAX_QUEUES as u64).as_bytes())),
            wire::GET_MAX_MEM_SLOTS => return Ok(plain((MAX_REGIONS as u64).as_bytes())),
            wire::GET_CONFIG => {
                // A VMM asks for the structure's size as it knows it. Fields that mica lacks read
                // as zeros.
                let (config, [offset, ..]) = (blk::config(block), message.field::<[u32; 3]>(0)?);
                for (at, byte) in (offset as usize..).zip(&mut message.body[CONFIG_HEADER_BYTES..])
                {
                    *byte = config.get(at).copied().unwrap_or(0);
                }
                return Ok(plain(&message.body));
            }
            wire::GET_INFLIGHT_FD => {
                let (file, layout) = Inflight::create(message.field(0)?)?;
                self.rings.inflight = Some(Inflight::open(file.try_clone()?, layout)?);
                message.body[..size_of::<InflightLayout>()].copy_from_slice(layout.as_bytes());
                return Ok(Some((message.body.clone(), Some(file))));
            }
            wire::GET_VRING_BASE => {
                let index = message.field::<u32>(0)?;
                let base = self.rings.take_base(index).await?;
                return Ok(plain([index, base.into()].as_bytes()));
            }
            wire::SET_LOG_BASE => {
                let layout: LogLayout = message.field(0)?;
                self.rings.set_dirty_log(DirtyLog::open(message.descriptor()?, layout)?)?;
                return Ok(plain(layout.as_bytes()));
            }
            wire::SET_FEATURES => {
                self.rings.features = message.field(0)?;
                self.rings.update_logging()?;
            }
            wire::SET_PROTOCOL_FEATURES => self.protocol_features = message.field(0)?,
            wire::SET_INFLIGHT_FD => {
                self.rings.inflight =
                    Some(Inflight::open(message.descriptor()?, message.field(0)?)?)
            }
            wire::SET_BACKEND_REQ_FD => *self.export.channel.lock() = Some(message.descriptor()?),
            wire::SET_MEM_TABLE | wire::ADD_MEM_REG | wire::REM_MEM_REG => {
                self.change_memory(message)?
            }
            wire::RESET_OWNER => self.rings.reset().await?,
            wire::SET_OWNER | wire::SET_CONFIG | wire::SET_VRING_ERR | wire::SET_LOG_FD => {}
            _ => self.rings.set_up(message).await?,
        }
        Ok(None)
    }

    fn change_memory(&mut self, message: &mut Message) -> Result<(), Fault> {
        let mut memory = Memory::clone(&self.export.memory.read());
        match message.request {
            wire::ADD_MEM_REG => memory.add(message.field(REGIONS_AT)?, message.descriptor()?)?,
            wire::REM_MEM_REG => memory.remove(message.field(REGIONS_AT)?),
            _ => {
                memory = Memory::default();
                let files = std::mem::take(&mut message.descriptors);
                require(
                    files.len() == message.field::<u32>(0)? as usize,
                    "a region of memory lacks its descriptor",
                )?;
                for (index, file) in files.into_iter().enumerate() {
                    memory.add(message.field(REGIONS_AT + index * size_of::<Region>())?, file)?;
                }
            }
        }
        *self.export.memory.write() = Arc::new(memory);
        self.rings.update_logging()
    }
}

/// Waits until the flag is set or its sender is dropped.
pub async fn until_set(flag: &mut watch::Receiver<bool>) {
    let _ = flag.wait_for(|is_set| *is_set).await;
}
