//! An attached disk, which joins its local half to its backing.

mod io;
mod locate;
mod plan;
mod read;
mod read_ahead;
mod status;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use io::DiskIo;
use mica_block::{Block, Change, FlushDone, IoError, PlannedRead, Span};
use mica_format::record::{Contents, RecordId};
use mica_format::{Name, WriterId};
use mica_store::{Head, Recovery};
pub use status::{Condition, DiskStatus};

use crate::backing::{Backing, Catalog, MirrorStatus, Moves};
use crate::local::{LocalDisk, Phase, QuotaStatus};
use crate::policy::{MAX_CLASSES, Mode};
use crate::services::Services;
use crate::settings::{Edit, Settings};
use crate::state::{State, StateCopies};
use crate::stats::{Activity, ClassStats};
use crate::{Error, Result};

/// An edit waits this long for the count of a new quota, so that the next status has it.
const QUOTA_COUNT_WAIT: Duration = Duration::from_secs(1);

pub struct Disk {
    pub(crate) local: Arc<LocalDisk>,
    pub(crate) backing: Arc<Backing>,
    io: DiskIo,
}

impl Disk {
    /// Opens the disk whose folder has `copies`. It waits for the SSD, and for a device.
    pub(crate) fn open(
        services: &Arc<Services>,
        catalog: &Catalog,
        name: &Name,
        copies: StateCopies,
        state: State,
    ) -> Result<Arc<Self>> {
        let (dir, properties) = (copies.dir.clone(), Backing::properties(&state));
        let local = LocalDisk::open(services, name, copies, state, properties);
        let local = local.map_err(Error::file(&dir))?;
        let backing = Arc::new(Backing::open(&local, catalog)?);
        Ok(Arc::new(Self { io: DiskIo::new(local.clone(), backing.clone()), local, backing }))
    }

    /// Runs the disk's background work until it is detached.
    pub(crate) async fn run(self: Arc<Self>) {
        tokio::select! {
            biased;
            () = self.local.lifecycle.until_detached() => {}
            _ = async { tokio::join!(biased; self.backing.run(), self.local.run()) } => {}
        }
        self.backing.close_flushes();
    }

    pub fn name(&self) -> &Name {
        &self.local.name
    }

    /// The newest commit that the store has confirmed.
    pub fn head(&self) -> Head {
        self.local.head()
    }

    /// The size, settings and labels as they are on this node. The store may not have them yet.
    pub fn description(&self) -> Contents {
        self.local.state.get().description.clone()
    }

    /// This is `None` if the disk has no claim in the store.
    pub fn writer(&self) -> Option<WriterId> {
        self.local.state.get().claim.as_ref().map(|claim| claim.writer())
    }

    pub fn claimed_ms(&self) -> u64 {
        self.local.state.get().claim.as_ref().map_or(0, |claim| claim.claimed_ms())
    }

    /// A text that the caller has stored with the disk, such as how it serves it.
    pub fn attachment(&self) -> String {
        self.local.state.get().attachment.clone()
    }

    pub async fn set_attachment(&self, attachment: String) -> Result<()> {
        self.local.state.update(move |state| state.attachment = attachment).await
    }

    pub fn mode(&self) -> Mode {
        self.local.settings.mode()
    }

    pub fn is_on_device(&self) -> bool {
        self.backing.is_device()
    }

    /// Whether a disk that reads as blank is known to hold nobody's data.
    pub fn may_be_formatted(&self) -> bool {
        self.backing.may_be_formatted()
    }

    /// Whether an edit takes its full effect only with the next [`Self::sync`].
    pub fn edit_needs_sync(&self) -> bool {
        self.backing.edit_needs_sync(self.mode())
    }

    pub fn is_ephemeral(&self) -> bool {
        self.local.lifecycle.is_ephemeral()
    }

    pub fn is_detached(&self) -> bool {
        self.local.lifecycle.phase() == Phase::Detached
    }

    /// The error says why the disk serves no I/O.
    pub fn check_running(&self) -> Result<()> {
        self.local.check_running()
    }

    /// Fails if the disk is ephemeral.
    pub fn check_persistent(&self) -> Result<()> {
        self.local.lifecycle.check_persistent()
    }

    /// Stops the disk if the store shows that it was taken over, or has lost its last commit.
    pub async fn check_ownership(&self) -> Result<()> {
        self.backing.check_ownership().await
    }

    pub fn status(&self) -> DiskStatus {
        DiskStatus::of(&self.local, &self.backing)
    }

    /// Whether the log has writes that the backing lacks.
    #[doc(hidden)]
    pub fn has_unsaved_writes(&self) -> bool {
        self.local.log.is_dirty()
    }

    /// The consistency group that the disk is in. A read-only or ephemeral disk is in none.
    #[doc(hidden)]
    pub fn membership(&self) -> Option<mica_format::group::Membership> {
        self.local.state.get().membership()
    }

    /// This is `None` for a disk that wants no mirror, or has stopped.
    #[doc(hidden)]
    pub fn mirror(&self) -> Option<MirrorStatus> {
        self.backing.mirror()
    }

    /// This is `None` for a disk without a quota, and for one that takes no writes on this node.
    #[doc(hidden)]
    pub fn quota(&self) -> Option<QuotaStatus> {
        self.local.quota.status()
    }

    pub(crate) fn recount_quota(&self) {
        self.local.quota.recount();
    }

    /// This is set for an ephemeral fork that is read-only. All those with the same id and size have
    /// the same bytes, and keep them.
    #[doc(hidden)]
    pub fn snapshot_version(&self) -> Option<mica_format::Id> {
        self.local.state.get().snapshot_version
    }

    /// This is `None` for a disk that cannot move.
    #[doc(hidden)]
    pub fn moves(&self) -> Option<Moves<'_>> {
        self.backing.moves()
    }

    /// Whether another node owns the disk, and it is or was moving to this one.
    #[doc(hidden)]
    pub fn is_incoming(&self) -> bool {
        self.local.lifecycle.is_incoming()
    }

    /// What the new owner of a fenced disk has of the writes that were flushed here.
    #[doc(hidden)]
    pub async fn recovery(&self) -> Result<Recovery> {
        self.backing.recovery().await
    }

    /// The last data that was found to be unreadable.
    pub fn damage(&self) -> Option<String> {
        self.local.health.damage.lock().clone()
    }

    /// How many flushes of the guest's have failed because the backing had lost its writes.
    pub fn reported_losses(&self) -> u64 {
        self.backing.reported_losses()
    }

    /// How many writes were slowed because they outran the backing.
    pub fn slowed_writes(&self) -> u64 {
        self.local.appender.slowdown.slowed_writes()
    }

    pub fn activity(&self) -> Activity {
        self.local.counters.activity(self.local.throttle.delayed())
    }

    /// The result is indexed by class id. `reset` sets the counts back to 0 afterwards.
    pub async fn stats(self: &Arc<Self>, reset: bool) -> [ClassStats; MAX_CLASSES] {
        let local = self.local.clone();
        self.local.services.blocking(move || status::class_stats(&local, reset)).await
    }

    /// The edit takes effect at once, even while the store is down, and goes into the next commit.
    pub async fn edit(&self, edit: Edit) -> Result<()> {
        self.check_running().and_then(|()| self.local.check_owned())?;
        let (local, backing, name) = (&self.local, self.backing.clone(), self.name().clone());
        if self.is_read_only() {
            return Err(Error::ReadOnly(name));
        }
        backing.check_edit(&edit)?;
        let edited = local.clone();
        let change = move |state: &mut State| {
            if edited.log.is_paused() {
                return Err(Error::Leaving(name));
            }
            if edited.save_lock.is_of_group() {
                edit.check_for_member(&name, &state.description)?;
            }
            let size_bytes = state.description.root.size_bytes;
            edit.apply(&mut state.description)?;
            if state.is_ephemeral {
                edit.check_for_ephemeral()?;
            }
            if state.description.root.size_bytes != size_bytes {
                state.check_not_outgoing(&name, "resized")?;
            }
            backing.record_edit(&state.description)?;
            // A detach deletes an ephemeral disk, so nothing can protect it.
            let is_futile = state.is_ephemeral && Settings::of(&state.description.settings).protect;
            if is_futile { Err(Error::Ephemeral(name)) } else { Ok(()) }
        };
        local.state.try_update(change).await?;
        local.apply_description();
        self.backing.after_edit();
        let _ = tokio::time::timeout(QUOTA_COUNT_WAIT, local.quota.until_ready()).await;
        Ok(())
    }

    /// Returns the commit that holds every write which was acknowledged before the call.
    pub async fn sync(&self) -> Result<Head> {
        self.check_persistent().and_then(|()| self.local.check_owned())?;
        self.despite_rollbacks(|| async {
            let guard = self.local.save_lock.acquire().await;
            self.backing.sync(&guard).await.map(|()| self.head())
        })
        .await
    }

    /// As [`Self::sync`], with the guest at rest. `quiesce` brings it to rest, such as by freezing
    /// its filesystem, and returns a guard. That is dropped before any upload begins.
    pub async fn sync_at<F: Future>(&self, quiesce: impl Fn() -> F) -> Result<Head> {
        self.sync_at_then(quiesce, || self.head()).await
    }

    /// As [`Self::sync_at`]. `read` is called before the disk or its group can commit again.
    pub(crate) async fn sync_at_then<F: Future, T>(
        &self,
        quiesce: impl Fn() -> F,
        read: impl Fn() -> T,
    ) -> Result<T> {
        self.check_persistent().and_then(|()| self.local.check_owned())?;
        self.despite_rollbacks(|| async {
            self.backing.sync_quiesced(&quiesce).await.map(|_guard| read())
        })
        .await
    }

    /// Saves again if `save` was preempted, and the disk has gone on.
    async fn despite_rollbacks<T, F: Future<Output = Result<T>>>(
        &self,
        save: impl Fn() -> F,
    ) -> Result<T> {
        loop {
            match save().await {
                Err(Error::Leaving(_)) if self.check_running().is_ok() => {}
                saved => return saved,
            }
        }
    }

    /// Makes every write so far survive a power cut of this node.
    pub async fn sync_log(&self) -> Result<()> {
        self.local.sync_log().await
    }

    /// Gives an ephemeral disk a name and a claim in the store. [`Self::sync`] then saves its writes.
    pub async fn persist(&self) -> Result<()> {
        let guard = self.local.save_lock.acquire().await;
        self.check_running().and_then(|()| self.local.check_owned())?;
        if self.snapshot_version().is_some() {
            return Err(Error::ReadOnly(self.name().clone()));
        }
        if self.is_ephemeral() { self.backing.persist(&guard).await } else { Ok(()) }
    }

    /// While the result lives, the writes of an ephemeral disk fail instead of waiting for room.
    /// A process cannot exit while its write waits, and so would keep the disk from being detached.
    pub fn fail_waiting_writes(&self) -> Option<impl Sized> {
        self.is_ephemeral().then(|| self.local.appender.fail_blocked_writes())
    }

    /// Makes the disk quick to open for the next daemon. Writes may go on.
    pub async fn prepare_for_restart(&self) {
        self.backing.prepare_for_restart().await;
        let log = self.local.log.clone();
        self.local.services.blocking(move || log.seal_active()).await;
    }

    /// Leaves a device's cached data to the next daemon. Whatever needs the device waits from now
    /// on, so the process has to end right afterwards.
    pub async fn hand_over(&self) {
        self.backing.hand_over().await;
    }

    /// Leaves the disk as safe as it can be, for a daemon that is about to exit.
    pub async fn shut_down(&self) -> Result<()> {
        self.prepare_for_restart().await;
        self.backing.shut_down().await;
        self.sync_log().await
    }

    /// Saves everything, releases the disk, deletes its files, and returns its last commit.
    /// With `discard` it drops what is unsaved instead.
    ///
    /// A disk that is moving to another node is handed over, unless `discard` is set. A disk that is
    /// moving to this one stays with its owner.
    ///
    /// After an error, the disk serves I/O again if [`Self::check_running`] says so.
    pub async fn detach(&self, discard: bool) -> Result<RecordId> {
        let local = &self.local;
        if let Some(moves) = self.moves().filter(|_| self.is_incoming()) {
            return Ok(moves.call_off(discard).await.map(|()| self.head().id)?);
        }
        let outgoing = || {
            self.moves().filter(|it| it.is_outgoing() && !discard && self.check_running().is_ok())
        };
        let guard = loop {
            if let Some(moves) = outgoing() {
                moves.begin_hand_over().await?;
            }
            let guard = local.save_lock.acquire().await;
            local.log.set_paused(true);
            // An edit or a move that began before the pause ends first. The last commit has that edit.
            local.state.until_written().await;
            if outgoing().is_none() {
                break guard;
            }
            local.resume_writes();
        };
        let detached =
            if self.is_detached() { Ok(()) } else { self.backing.detach(&guard, discard).await };
        local.resume_writes();
        detached.map(|()| self.head().id)
    }
}

#[async_trait]
impl Block for Disk {
    fn size_bytes(&self) -> u64 {
        self.local.lifecycle.size_bytes()
    }

    fn sector_bytes(&self) -> u32 {
        self.backing.sector_bytes()
    }

    fn is_read_only(&self) -> bool {
        self.local.lifecycle.is_read_only()
    }

    fn try_read_in_steps(
        &self,
        offset: u64,
        len: usize,
        step: &mut [u8],
        deliver: &mut dyn FnMut(&[u8]),
    ) -> bool {
        self.io.try_read(offset, len as u64, step, deliver)
    }

    fn plan_read(&self, offset: u64, len: usize) -> Option<Box<dyn PlannedRead>> {
        self.io.plan_read(offset, len as u64)
    }

    fn try_write(&self, changes: &[Change]) -> usize {
        self.io.try_write(changes)
    }

    fn try_flush(&self) -> bool {
        self.io.try_flush()
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, IoError> {
        self.io.read(offset, len as u64).await
    }

    async fn write(&self, change: Change<'_>) -> Result<(), IoError> {
        self.io.write(change).await
    }

    fn flush(&self, done: FlushDone) {
        self.io.flush(done, false);
    }

    fn flush_for_fua(&self, done: FlushDone) {
        self.io.flush(done, true);
    }

    fn repeat_flush_error(&self) {
        self.backing.repeat_flush_error();
    }

    async fn spans(&self, offset: u64, len: u64) -> Result<Vec<Span>, IoError> {
        self.io.spans(offset, len).await
    }
}
