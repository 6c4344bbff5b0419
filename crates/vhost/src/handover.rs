//! A session with a VMM, in the form in which one daemon passes it to the next.
//!
//! The two daemons may be of different releases, so a new field needs a default.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use serde::{Deserialize, Serialize};

use crate::fault::Fault;
use crate::wire::{InflightLayout, LogLayout, Region, RingAddresses};

/// The VMM notices only a pause, as long as someone keeps the descriptors open.
pub struct Handover {
    pub state: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

/// An index into [`Handover::descriptors`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FdIndex(usize);

#[derive(Serialize, Deserialize)]
pub struct SessionState {
    pub socket: FdIndex,
    /// The message that was being received or carried out. The next daemon answers it.
    pub message: Vec<u8>,
    pub message_descriptors: Vec<FdIndex>,
    pub features: u64,
    pub protocol_features: u64,
    pub channel: Option<FdIndex>,
    pub memory: Vec<(Region, FdIndex)>,
    pub inflight: Option<(InflightLayout, FdIndex)>,
    #[serde(default)]
    pub dirty_log: Option<(LogLayout, FdIndex)>,
    pub rings: BTreeMap<u32, RingState>,
}

#[derive(Serialize, Deserialize)]
pub struct RingState {
    pub size: u16,
    pub addresses: RingAddresses,
    pub position: Position,
    pub kick: Option<FdIndex>,
    pub call: Option<FdIndex>,
    pub is_enabled: Option<bool>,
}

/// How far a ring has been served.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Position {
    /// The index in the available ring of the first request that was not taken.
    pub next_available: u16,
    /// The heads of the requests that were taken and not answered.
    pub unanswered: Vec<u16>,
}

impl Position {
    /// The position of a ring that has no request in flight.
    pub fn at(next_available: u16) -> Self {
        Self { next_available, unanswered: Vec::new() }
    }
}

/// The descriptors that a [`SessionState`] refers to.
#[derive(Default)]
pub struct Descriptors(pub Vec<OwnedFd>);

impl Descriptors {
    pub fn add(&mut self, descriptor: impl AsFd) -> io::Result<FdIndex> {
        self.0.push(descriptor.as_fd().try_clone_to_owned()?);
        Ok(FdIndex(self.0.len() - 1))
    }

    pub fn get(&self, FdIndex(index): FdIndex) -> Result<OwnedFd, Fault> {
        Ok(self.0.get(index).ok_or(Fault::Invalid("a descriptor is missing"))?.try_clone()?)
    }
}
