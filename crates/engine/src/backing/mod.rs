//! Where a disk's data is kept for good: in the store, or on a slow device of this node.
//!
//! Only this folder knows which backing a disk has. A backing is a folder with a type that has the
//! methods which [`Backing`] passes on, and a catalog of its detached disks for [`Catalog`].
//!
//! The methods that upload return boxed futures. An `async fn` would be compiled again in each
//! crate that awaits it, and without optimisation in the daemon's.

mod catalog;
mod device;
mod moves;
mod store;
mod types;

use std::ops::Range;
use std::sync::Arc;

pub use catalog::Catalog;
use device::DeviceBacking;
use futures::future::BoxFuture;
use mica_block::{Change, FlushDone, IoError, Span};
use mica_format::SECTOR_BYTES;
use mica_format::node::Root;
use mica_format::record::Contents;
use mica_store::{Head, Recovery, Subject};
pub use moves::Moves;
use store::StoreBacking;
pub use store::{Begun, GroupChange, GroupTaker, Presence, capture};
pub use store::{Capture, LocalSnapshot, NewSnapshot, SnapshotEvent, Snapshots};
pub use store::{
    Forwarder, HandedOver, MirrorState, MirrorStatus, MoveDirection, MoveError, MoveState,
    MoveStatus, Refusal, TakeoverError, TakeoverMode,
};
pub use types::{AttachOptions, PendingAttach, Written};

use crate::cache::{FoundPages, Placement};
use crate::compact::Policy;
use crate::files::Wait;
use crate::local::{BackingProperties, LocalDisk, SaveGuard};
use crate::policy::Mode;
use crate::settings::Edit;
use crate::state::State;
use crate::{Error, Result};

pub enum Backing {
    Store(Box<StoreBacking>),
    Device(Box<DeviceBacking>),
}

/// Evaluates `$call` with `$it` bound to whichever backing it is.
macro_rules! each {
    ($backing:expr, $it:ident => $call:expr) => {
        match $backing {
            Backing::Store($it) => $call,
            Backing::Device($it) => $call,
        }
    };
}

/// Opening, and the life of a disk.
impl Backing {
    pub fn properties(state: &State) -> BackingProperties {
        match &state.device {
            None => StoreBacking::properties(state),
            Some(device) => DeviceBacking::properties(device, state.log_epoch),
        }
    }

    /// It waits for the SSD and for a device, but makes no request to the store.
    pub fn open(local: &Arc<LocalDisk>, catalog: &Catalog) -> Result<Self> {
        let device = local.state.get().device.clone();
        Ok(match device {
            None => {
                Self::Store(StoreBacking::open(local, &catalog.replicas, &catalog.groups).into())
            }
            Some(state) => {
                Self::Device(DeviceBacking::open(local, &catalog.devices, state)?.into())
            }
        })
    }

    /// This is only for reports, which name the backing.
    pub fn is_device(&self) -> bool {
        matches!(self, Self::Device(_))
    }

    pub fn may_be_formatted(&self) -> bool {
        match self {
            Self::Store(_) => true,
            // A device had its contents before mica had the device.
            Self::Device(_) => false,
        }
    }

    pub fn edit_needs_sync(&self, mode: Mode) -> bool {
        match self {
            Self::Store(_) => true,
            // Its settings need no commit, but a mode whose writes wait needs an empty log.
            Self::Device(_) => mode.waits(),
        }
    }

    /// The backing's background work. It never ends.
    pub async fn run(&self) {
        each!(self, it => it.run().await)
    }

    /// Whether saving lags or fails.
    pub fn is_behind(&self) -> bool {
        each!(self, it => it.is_behind())
    }

    /// Saves every write that was acknowledged before the call.
    pub fn sync<'a>(&'a self, guard: &'a SaveGuard<'_>) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move { each!(self, it => it.sync(guard).await) })
    }

    /// Saves or discards what is in the log, gives the disk up, and erases its local half.
    pub fn detach<'a>(
        &'a self,
        guard: &'a SaveGuard<'_>,
        discard: bool,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move { each!(self, it => it.detach(guard, discard).await) })
    }

    pub fn check_edit(&self, edit: &Edit) -> Result<()> {
        self.device().map_or(Ok(()), |it| it.check_edit(edit))
    }

    /// Keeps new settings and labels for the time after a detach, unless a commit will carry them.
    pub fn record_edit(&self, description: &Contents) -> Result<()> {
        self.device().map_or(Ok(()), |it| it.record_edit(description))
    }

    pub async fn prepare_for_restart(&self) {
        if let Some(device) = self.device() {
            device.prepare_for_restart().await;
        }
    }

    pub async fn hand_over(&self) {
        if let Some(device) = self.device() {
            device.hand_over().await;
        }
    }

    pub async fn shut_down(&self) {
        if let Some(device) = self.device() {
            device.shut_down().await;
        }
    }

    fn device(&self) -> Option<&DeviceBacking> {
        if let Self::Device(device) = self { Some(device) } else { None }
    }
}

/// The I/O path.
impl Backing {
    pub fn sector_bytes(&self) -> u32 {
        self.device().map_or(SECTOR_BYTES, DeviceBacking::sector_bytes) as u32
    }

    /// Fills `into` from the cache, and returns whether that had all of it.
    pub fn read_cached(&self, root: &Root, offset: u64, into: &mut [u8], wait: Wait) -> bool {
        each!(self, it => it.read_cached(root, offset, into, wait))
    }

    /// Gives `found` the cached pages that `bytes` touch, in order, and leaves out those that are
    /// known to be zeros. It returns false if the cache lacks some.
    pub fn locate(&self, root: &Root, bytes: Range<u64>, found: &mut FoundPages) -> bool {
        each!(self, it => it.locate(root, bytes, found))
    }

    /// A long read hits or misses the cache in aligned units of this size.
    pub fn miss_unit_bytes(&self) -> u64 {
        each!(self, it => it.miss_unit_bytes())
    }

    /// Reads the `misses` into `buffer`, which starts at `offset` of the disk. It returns whether
    /// the read was cold, which means that it had to begin a download.
    pub async fn read(
        &self,
        root: &Root,
        misses: &[Range<u64>],
        offset: u64,
        buffer: &mut [u8],
        place: Placement,
    ) -> Result<bool> {
        match self {
            Self::Store(it) => it.read(root, misses, offset, buffer, place).await,
            Self::Device(it) => it.read(misses, offset, buffer, place).await.map(|()| false),
        }
    }

    /// Says where `bytes` has data. It may stop early, after `limit` runs of data or zeros.
    pub async fn spans(&self, root: &Root, bytes: Range<u64>, limit: usize) -> Result<Vec<Span>> {
        match self {
            Self::Store(it) => it.spans(root, bytes, limit).await,
            Self::Device(_) => Ok(vec![Span { len: bytes.end - bytes.start, has_data: true }]),
        }
    }

    pub fn before_read(&self, request: &Range<u64>) {
        if let Self::Store(it) = self {
            it.before_read(request);
        }
    }

    pub fn after_read(&self, request: Range<u64>, was_cold: bool) {
        match self {
            Self::Store(it) => it.after_read(request, was_cold),
            Self::Device(it) => it.after_read(),
        }
    }

    /// How many of `bytes` are in the cache, if that is cheap enough to ask for every write.
    pub fn cached_bytes(&self, bytes: Range<u64>) -> u64 {
        self.device().map_or(0, |it| it.cached_bytes(bytes))
    }

    /// Whether the write should go past the log, and so has to go through [`Self::write`].
    pub fn bypasses_log(&self, change: &Change) -> bool {
        self.device().is_some_and(|it| it.bypasses_log(change))
    }

    /// Writes to the log, or straight to the backing. It waits for as long as the log is full.
    pub async fn write(&self, change: Change<'_>) -> Result<Written, IoError> {
        each!(self, it => it.write(change).await)
    }

    pub fn after_write(&self, request: &Range<u64>) {
        self.device().inspect(|it| it.after_write(request));
    }

    /// Lets the backing make a guest's flush fail, if it has lost writes that the flush covers.
    pub fn begin_flush(&self, done: FlushDone, is_for_fua: bool) -> FlushDone {
        match self {
            Self::Store(_) => done,
            Self::Device(it) => it.begin_flush(done, is_for_fua),
        }
    }

    pub fn repeat_flush_error(&self) {
        self.device().inspect(|it| it.repeat_flush_error());
    }

    pub fn reported_losses(&self) -> u64 {
        self.device().map_or(0, DeviceBacking::reported_losses)
    }

    /// Whether a flush has to wait for the backing. If not, a sync of the log is enough.
    pub fn must_flush(&self) -> bool {
        each!(self, it => it.must_flush())
    }

    /// Answers a flush that has to wait for the backing.
    pub fn queue_flush(&self, done: FlushDone) {
        match self {
            Self::Store(it) => it.ownership.gate.flush(done),
            Self::Device(it) => it.flushes().push(done),
        }
    }

    /// Fails the flushes that wait, and all later ones.
    pub fn close_flushes(&self) {
        match self {
            Self::Store(it) => {
                it.ownership.gate.close();
                it.incoming.close();
            }
            Self::Device(it) => it.flushes().close(),
        }
    }
}

/// What only a disk with commits can do.
impl Backing {
    fn store(&self) -> Result<&StoreBacking> {
        match self {
            Self::Store(it) => Ok(it),
            Self::Device(it) => Err(Error::OnDevice(it.name().clone())),
        }
    }

    /// This is called for a disk that was attached just now, and not for one that is resumed.
    pub fn after_attach(&self, prefetch: usize, last_owner: Option<mica_format::Id>) {
        if let Self::Store(it) = self {
            it.after_attach(prefetch, last_owner);
        }
    }

    /// The disk's new settings apply by now.
    pub fn after_edit(&self) {
        if let Self::Store(it) = self {
            it.ownership.gate.settings_changed();
        }
    }

    pub async fn recovery(&self) -> Result<Recovery> {
        if let Self::Store(it) = self { it.ownership.recovery().await } else { Ok(Recovery::None) }
    }

    pub fn moves(&self) -> Option<Moves<'_>> {
        if let Self::Store(it) = self { Some(Moves(it)) } else { None }
    }

    pub fn mirror(&self) -> Option<MirrorStatus> {
        self.store().ok()?.mirror.status()
    }

    pub async fn check_ownership(&self) -> Result<()> {
        if let Self::Store(it) = self { it.ownership.check().await } else { Ok(()) }
    }

    pub async fn sync_quiesced<F: Future>(&self, quiesce: impl Fn() -> F) -> Result<SaveGuard<'_>> {
        self.store()?.checkpointer.sync_quiesced(quiesce).await
    }

    pub async fn persist(&self, guard: &SaveGuard<'_>) -> Result<()> {
        self.store()?.persist(guard).await
    }

    pub fn change_group<'a>(
        &'a self,
        group: &'a mica_format::Name,
        change: &'a GroupChange,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move { self.store()?.change_group(group, change).await })
    }

    pub fn roll_back(&self, to: Capture) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { self.store()?.roll_back(to).await })
    }

    pub async fn compact(&self, policy: Policy) -> Result<bool> {
        self.store()?.compact(policy).await
    }

    pub fn rescue<'a>(&'a self, new: &'a Subject) -> BoxFuture<'a, Result<Head>> {
        Box::pin(async move { self.store()?.rescue(new).await })
    }
}
