//! Which requests a disk accepts, and every transition that changes that.
//!
//! ```text
//! Access:  Incoming ──▶ Ephemeral ──persist──▶ Writer          Reader
//!              └──────────────────────────────────▲
//!
//! Phase:   Serving ──▶ Leaving ──▶ Detached
//!             └──────▶ Fenced ──────▲
//! ```
//!
//! Only an ephemeral disk whose hand-over is called off goes back from leaving to serving.
//! In any phase, a disk whose log has failed serves no I/O.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use mica_block::{Change, IoError};
use mica_format::Name;
use tokio::sync::{Notify, SetOnce};

use crate::log::Log;
use crate::state::State;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Writer,
    Reader,
    /// The disk takes writes, but never saves them to its backing.
    Ephemeral,
    /// The disk is moving to this node, and its requests go to its owner.
    Incoming,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Serving,
    /// Another node has taken the disk over. The log is kept for a rescue.
    Fenced,
    /// A detach has passed the point from which the disk could go on.
    Leaving,
    /// The disk's files are gone, and its background tasks end.
    Detached,
}

/// Every request reads this, so it takes no lock.
pub struct Lifecycle {
    name: Name,
    log: Arc<Log>,
    access: AtomicU8,
    /// An ephemeral fork can be read-only too.
    is_read_only: bool,
    phase: AtomicU8,
    detached: SetOnce<()>,
    size_bytes: AtomicU64,
    /// Whether there has been I/O since [`Self::set_used`] last cleared this.
    is_used: AtomicBool,
    became_used: Notify,
}

impl Lifecycle {
    pub fn new(name: &Name, log: Arc<Log>, access: Access, state: &State) -> Self {
        let phase = match state {
            _ if state.is_leaving() => Phase::Leaving,
            State { is_fenced: true, .. } => Phase::Fenced,
            _ => Phase::Serving,
        };
        Self {
            name: name.clone(),
            log,
            access: (access as u8).into(),
            is_read_only: access == Access::Reader || state.snapshot_version.is_some(),
            phase: (phase as u8).into(),
            detached: SetOnce::new(),
            size_bytes: state.description.root.size_bytes.into(),
            is_used: false.into(),
            became_used: Notify::new(),
        }
    }

    pub fn access(&self) -> Access {
        let kinds = [Access::Writer, Access::Reader, Access::Ephemeral, Access::Incoming];
        kinds[usize::from(self.access.load(SeqCst))]
    }

    pub fn phase(&self) -> Phase {
        let phases = [Phase::Serving, Phase::Fenced, Phase::Leaving, Phase::Detached];
        phases[usize::from(self.phase.load(SeqCst))]
    }

    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    pub fn is_ephemeral(&self) -> bool {
        self.access() == Access::Ephemeral
    }

    pub fn is_incoming(&self) -> bool {
        self.access() == Access::Incoming
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes.load(Relaxed)
    }

    pub fn resize(&self, size_bytes: u64) {
        self.size_bytes.store(size_bytes, Relaxed);
    }

    pub fn become_writer(&self) {
        debug_assert_eq!(self.access(), Access::Ephemeral);
        self.access.store(Access::Writer as u8, SeqCst);
    }

    pub fn arrive(&self, is_ephemeral: bool) {
        debug_assert_eq!(self.access(), Access::Incoming);
        let access = if is_ephemeral { Access::Ephemeral } else { Access::Writer };
        self.access.store(access as u8, SeqCst);
    }

    /// The caller holds the save lock, and has made sure that no other node has the disk.
    pub fn stay(&self) {
        let (leaving, serving) = (Phase::Leaving as u8, Phase::Serving as u8);
        let _ = self.phase.compare_exchange(leaving, serving, SeqCst, SeqCst);
    }

    /// Returns whether the disk was still serving. If not, it stays as it is.
    pub fn fence(&self) -> bool {
        self.stop(Phase::Fenced)
    }

    /// A fenced disk stays fenced.
    pub fn begin_leaving(&self) {
        self.stop(Phase::Leaving);
    }

    fn stop(&self, phase: Phase) -> bool {
        self.phase.compare_exchange(Phase::Serving as u8, phase as u8, SeqCst, SeqCst).is_ok()
    }

    pub fn finish_leaving(&self) {
        self.phase.store(Phase::Detached as u8, SeqCst);
        let _ = self.detached.set(());
    }

    pub async fn until_detached(&self) {
        self.detached.wait().await;
    }

    /// The error says why the disk serves no I/O.
    pub fn check_running(&self) -> Result<()> {
        let name = || self.name.clone();
        match (self.phase(), self.log.failure()) {
            (Phase::Serving, None) => Ok(()),
            (Phase::Serving, Some(cause)) => {
                Err(Error::Failed { name: name(), cause: cause.into() })
            }
            (Phase::Fenced, _) => {
                Err(Error::Fenced { name: name(), unsaved_bytes: self.log.unsaved().bytes })
            }
            (Phase::Leaving | Phase::Detached, _) => Err(Error::Leaving(name())),
        }
    }

    pub fn check_persistent(&self) -> Result<()> {
        if self.is_ephemeral() { Err(Error::Ephemeral(self.name.clone())) } else { Ok(()) }
    }

    /// Checks a request, and returns its range.
    pub fn admit(&self, offset: u64, len: u64) -> Result<Range<u64>, IoError> {
        if self.phase() != Phase::Serving || self.log.failure().is_some() {
            return Err(IoError::Failed);
        }
        if !self.is_used.load(Relaxed) && !self.is_used.swap(true, Relaxed) {
            self.became_used.notify_one();
        }
        let end = offset.checked_add(len).filter(|&end| end <= self.size_bytes());
        Ok(offset..end.ok_or(IoError::OutOfRange)?)
    }

    pub fn admit_write(&self, change: &Change) -> Result<(), IoError> {
        match self.is_read_only {
            true => Err(IoError::ReadOnly),
            false => self.admit(change.offset, change.len).map(drop),
        }
    }

    pub fn set_used(&self, is_used: bool) {
        self.is_used.store(is_used, Relaxed);
    }

    pub async fn until_used(&self) {
        while !self.is_used.load(Relaxed) {
            self.became_used.notified().await;
        }
    }
}
