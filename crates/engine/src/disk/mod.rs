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
mod rescue;
mod stage;
mod status;
mod tasks;
mod through;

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

use crate::device::Device;
use crate::engine::Shared;
use crate::files::is_full;
use crate::log::{Home, Log};
use crate::pins::Share;
use crate::policy::admission::{Misses, Streams};
use crate::settings::{Edit, Settings};
use crate::stats::Counters;
use crate::{Block, Error, FlushDone, Result};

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
    /// Opens the disk in `dir`, which `ledger` and `state` are from. It waits for the SSD.
    pub(crate) fn open(
        node: &Arc<Shared>,
        name: &Name,
        dir: PathBuf,
        ledger: Ledger,
        mut state: State,
    ) -> std::io::Result<Arc<Self>> {
        let host = node.store.host();
        // The clock keeps a root that was restored from a backup from using its numbers again.
        state.run = (state.run + 1).max(host.wall_ms() / 1000);
        // A root that was copied to another machine is another node, and holds no claim.
        state.fenced |=
            state.claim.as_ref().is_some_and(|claim| claim.holder().node != node.holder.node);

        if let Some((_, pin)) = &mut state.pin {
            pin.adopt(node.holder.node, host.random());
        }
        // Whoever asks for an ephemeral disk is in a hurry, and has nothing to lose yet.
        let is_anchored = !state.ephemeral || state.generation > 0;
        if is_anchored {
            ledger.write(&mut state)?;
            ledger::sync_folder(&*node.files, &dir)?;
        } else {
            ledger.write_unsynced(&mut state)?;
        }

        let home = Home {
            dir: dir.clone(),
            files: node.files.clone(),
            host: host.clone(),
            first_budget: if state.ephemeral { &node.ephemeral_budget } else { &node.budget }
                .clone(),
            later_budget: OnceLock::new(),
            disk: state.head.contents.uuid,
            epoch: state.log_epoch,
        };
        let noted_sequence =
            state.noted.as_ref().map_or(0, |noted| noted.record.coverage.log_sequence);
        let stop = if state.is_leaving() {
            Some(Stop::Leaving)
        } else {
            state.fenced.then_some(Stop::Fenced)
        };
        let log = Log::open(home, &state.head, state.covered, noted_sequence)?;
        let device = open_device(node, name, &log, &ledger, &mut state)?;
        let [a, b, c, d, e, f, g, h, ..] = state.head.contents.uuid.0;
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            owner: device
                .as_ref()
                .map_or(u64::from_le_bytes([a, b, c, d, e, f, g, h]), |it| it.owner),
            device,
            counters: Counters::new(),
            requests: 0.into(),
            streams: Default::default(),
            misses: Mutex::new(Misses::new()),
            flushes: Mutex::new(Some(Vec::new())),
            flush_wanted: Notify::new(),
            name: name.clone(),
            dir,
            node: node.clone(),
            log,
            is_read_only: state.claim.is_none() && !state.ephemeral && state.device.is_none(),
            packs: SetOnce::new_with(
                state.claim.as_ref().map(|claim| PackNumbers::new(claim.writer(), state.run)),
            ),
            pin: Mutex::new(state.pin.as_ref().map(|(origin, pin)| {
                Arc::new(node.pins.share(origin, &state.head.contents.root, Some(pin)))
            })),
            size_bytes: state.wanted.root.size_bytes.into(),
            settings: RwLock::new(Settings::of(&state.wanted.settings)),
            ledger: Arc::new(Mutex::new(ledger)),
            state: Arc::new(Mutex::new(state)),
            turn: Default::default(),
            turn_waiters: 0.into(),
            turn_wanted: Notify::new(),
            saved: Notify::new(),
            stopped: stop.map_or_else(OnceLock::new, OnceLock::from),
            health: Mutex::default(),
            used: false.into(),
            became_used: Notify::new(),
            gone: watch::Sender::new(false),
            impatience: 0.into(),
            is_anchored: is_anchored.into(),
            ahead: ahead::Ahead::new(),
            boot: OnceLock::new(),
        }))
    }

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
            // If this fails, the next start finds it out again from the store.
            let _ = self.update(|state| state.fenced = true).await;
        }
    }
}

/// Refuses a device that has changed under a log with unsaved writes.
fn open_device(
    node: &Shared,
    name: &Name,
    log: &Log,
    ledger: &Ledger,
    state: &mut State,
) -> std::io::Result<Option<Arc<Device>>> {
    let Some(identity) = &mut state.device else { return Ok(None) };
    let unsaved_bytes = log.unsaved().bytes;
    let is_attached = unsaved_bytes > 0 || !identity.fingerprints.is_empty();
    let opened =
        Device::open(node, name, &identity.path, state.wanted.root.size_bytes, is_attached);
    let device = opened.map_err(|error| match error {
        Error::Device { name, path, cause, .. } => {
            std::io::Error::other(Error::Device { name, path, cause, unsaved_bytes })
        }
        other => std::io::Error::other(other),
    })?;
    if let Some(found) = device.landmarks.lock().clone() {
        let known = &identity.fingerprints;
        if log.unsaved().since.is_some() && !known.is_empty() && !found.is_among(known) {
            return Err(std::io::Error::other(Error::Diverged {
                name: name.clone(),
                path: device.path.clone(),
                unsaved_bytes,
            }));
        }
        // What was just read may still be lost to a power cut, if the last process wrote it.
        device.drive()?.sync().map_err(|cause| {
            std::io::Error::other(crate::device::refusal(name, &device.path, cause))
        })?;
        identity.fingerprints = vec![found.fingerprint()];
    }
    ledger.write(state).map(|()| Some(device))
}
