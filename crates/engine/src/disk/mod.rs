//! An attached disk.

mod ahead;
mod boot;
mod caching;
mod checkpoint;
mod clean;
mod detach;
mod ephemeral;
mod io;
pub(crate) mod ledger;
mod maintain;
mod open;
mod read;
mod rescue;
mod rot;
mod sampling;
mod stage;
mod status;
mod tasks;
mod through;
mod write;

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use ledger::{Ledger, State};
use mica_format::record::Contents;
use mica_format::{Name, WriterId};
use mica_store::host::Work;
use mica_store::{Head, PackNumbers};
use parking_lot::{Mutex, RwLock};
use status::Health;
pub use status::{Condition, DiskStatus};
use tokio::sync::{Notify, SetOnce, watch};

use crate::device::{Device, Identity};
use crate::engine::Shared;
use crate::files::is_full;
use crate::log::Log;
use crate::pins::Share;
use crate::policy::admission::{Misses, Streams};
use crate::settings::{Edit, Settings};
use crate::stats::Counters;
use crate::throttle::Throttle;
use crate::{Block, Error, Event, FlushDone, Result};

pub struct Disk {
    name: Name,
    dir: PathBuf,
    node: Arc<Shared>,
    log: Arc<Log>,
    /// Held while the state is changed and written.
    ledger: Arc<Mutex<Ledger>>,
    /// What the ledger holds.
    state: Arc<Mutex<State>>,
    is_read_only: bool,
    /// Whether its folder and its state survive a power cut. Until they do, it takes no change.
    is_anchored: AtomicBool,
    /// Set once the disk has a claim.
    packs: SetOnce<PackNumbers>,
    pin: Mutex<Option<Arc<Share>>>,
    size_bytes: AtomicU64,
    settings: RwLock<Settings>,
    /// Held by whoever sends this disk's records.
    turn: tokio::sync::Mutex<()>,
    /// Who waits for the turn, for compaction to give way to.
    turn_waiters: AtomicUsize,
    turn_wanted: Notify,
    /// Told after each checkpoint.
    saved: Notify,
    /// Set once the disk serves no more I/O.
    stopped: OnceLock<Stop>,
    health: Mutex<Health>,
    /// Whether there was I/O since the last look at who holds the disk.
    used: AtomicBool,
    became_used: Notify,
    /// Turns true when the disk's files are gone, which ends its tasks.
    gone: watch::Sender<bool>,
    /// While this is above 0, a write fails instead of waiting.
    impatience: AtomicUsize,
    this: Weak<Self>,
    /// The backing, unless that is the store.
    device: Option<Arc<Device>>,
    /// Marks its lines in the cache.
    owner: u64,
    counters: Counters,
    throttle: Throttle,
    /// How many a device has served.
    requests: AtomicU64,
    /// Of reads, and of writes.
    streams: [Mutex<Streams>; 2],
    misses: Mutex<Misses>,
    /// Those that wait for the backing. `None` once the disk is gone.
    flushes: Mutex<Option<Vec<FlushDone>>>,
    flush_wanted: Notify,
    ahead: ahead::Ahead,
    /// Set for a fork of a snapshot, unless it was resumed after a restart.
    boot: OnceLock<boot::Boot>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stop {
    Fenced,
    Leaving,
}

impl Disk {
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// The newest commit that is known to count.
    pub fn head(&self) -> Head {
        self.state.lock().head.clone()
    }

    /// The size, settings and labels as they are here, which the store may lack yet.
    pub fn description(&self) -> Contents {
        self.state.lock().wanted.clone()
    }

    /// `None` without a claim.
    pub fn writer(&self) -> Option<WriterId> {
        self.state.lock().claim.as_ref().map(|claim| claim.writer())
    }

    pub fn claimed_ms(&self) -> u64 {
        self.state.lock().claim.as_ref().map_or(0, |claim| claim.claimed_ms())
    }

    pub fn attachment(&self) -> String {
        self.state.lock().attachment.clone()
    }

    pub async fn set_attachment(&self, attachment: String) -> Result<()> {
        self.update(move |state| state.attachment = attachment).await
    }

    /// Takes effect here at once, even while the store is down, and goes into the next commit.
    pub async fn edit(&self, edit: Edit) -> Result<()> {
        self.check_running()?;
        if self.is_read_only() {
            return Err(Error::ReadOnly(self.name.clone()));
        }
        if self.device.is_some() && matches!(edit, Edit::Resize(_)) {
            return Err(Error::OnDevice(self.name.clone()));
        }
        let (log, name, node, dir) =
            (self.log.clone(), self.name.clone(), self.node.clone(), self.dir.clone());
        self.try_update(move |state| {
            if log.is_paused() {
                return Err(Error::Leaving(name));
            }
            edit.apply(&mut state.wanted)?;
            if state.device.is_some() {
                node.devices.describe(&name, &state.wanted).map_err(Error::file(&dir))?;
            }
            // A detach would delete it all the same.
            let is_vain = state.ephemeral && Settings::of(&state.wanted.settings).protect;
            if is_vain { Err(Error::Ephemeral(name)) } else { Ok(()) }
        })
        .await?;
        let state = self.state.lock();
        self.size_bytes.store(state.wanted.root.size_bytes, Relaxed);
        *self.settings.write() = Settings::of(&state.wanted.settings);
        self.throttle.set(self.settings.read().limits);
        self.log.dirtied.notify_one();
        self.log.budget().room.notify_waiters();
        Ok(())
    }

    fn interval(&self) -> Duration {
        self.settings.read().checkpoint_interval.unwrap_or(self.node.checkpoint_interval)
    }

    async fn update(&self, change: impl FnOnce(&mut State) + Send + 'static) -> Result<()> {
        self.try_update(|state| {
            change(state);
            Ok(())
        })
        .await
    }

    /// `None` unless the disk is on a device.
    fn identity(&self) -> Option<Identity> {
        self.state.lock().device.clone()
    }

    async fn update_identity(
        &self,
        change: impl FnOnce(&mut Identity) + Send + 'static,
    ) -> Result<()> {
        self.update(|state| state.device.as_mut().map_or((), change)).await
    }

    /// Changes the state, first on the SSD and then in memory.
    async fn try_update(
        &self,
        change: impl FnOnce(&mut State) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.anchor().await?;
        let (ledger, shared, log, dir) =
            (self.ledger.clone(), self.state.clone(), self.log.clone(), self.dir.clone());
        let update = move || {
            let ledger = ledger.lock();
            let mut state = shared.lock().clone();
            change(&mut state)?;
            if let Err(error) = ledger.write(&mut state) {
                // Either copy may hold the new state now. Only a release makes it unsafe to go on
                // from the old one, which a full copy-on-write filesystem must otherwise allow.
                if !is_full(&error) || state.is_leaving() {
                    log.fail(format!("its state could not be written ({error})"));
                }
                return Err(Error::file(&dir)(error));
            }
            *shared.lock() = state;
            Ok(())
        };
        self.node.store.host().run(Work::Blocking, update).await
    }

    /// Why the disk serves no I/O, if it does not.
    pub fn check_running(&self) -> Result<()> {
        let name = || self.name.clone();
        match (self.stopped.get(), self.log.failure()) {
            (Some(Stop::Fenced), _) => {
                Err(Error::Fenced { name: name(), unsaved_bytes: self.log.unsaved().bytes })
            }
            (Some(Stop::Leaving), _) => Err(Error::Leaving(name())),
            (None, Some(cause)) => Err(Error::Failed { name: name(), cause: cause.into() }),
            (None, None) => Ok(()),
        }
    }

    /// Stops for good, and keeps the log.
    async fn fence(&self) {
        if self.stopped.set(Stop::Fenced).is_ok() {
            self.log.set_paused(true);
            tracing::error!(
                "disk \"{}\" now belongs to another node, and has stopped here",
                self.name
            );
            self.node.announce(&self.name, Event::Fenced);
            // If this fails, the next start finds it out again from the store.
            let _ = self.update(|state| state.fenced = true).await;
        }
    }
}
