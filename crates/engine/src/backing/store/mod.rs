//! The store as a disk's backing. Checkpoints move the log into it, and each ends in a commit.

mod boot;
mod caching;
mod catalog;
mod checkpoint;
mod checkpointer;
mod committer;
mod compaction;
mod feed;
mod gate;
mod group;
mod hot_set;
mod inheritance;
mod mirror;
mod moves;
mod ownership;
mod persist;
mod pin;
mod read_ahead;
mod rescue;
mod snapshots;
mod takeover;
mod upload;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use boot::Boot;
pub use catalog::StoreCatalog;
use checkpointer::{Backoff, Checkpointer};
use committer::Committer;
pub use group::{AttachedGroups, GroupChange, stop_others};
use group::{GroupCut, Registration};
use hot_set::HotSet;
use inheritance::Inheritance;
use mica_block::{Change, IoError, Span};
use mica_format::node::Root;
use mica_format::supply::Fill;
use mica_format::{Id, Name};
use mica_store::bucket::BucketError;
use mica_store::{Head, Subject};
use mirror::Mirror;
pub use mirror::{MirrorState, MirrorStatus};
pub use moves::{
    Caller, Forwarder, HandedOver, MoveDirection, MoveError, MoveState, MoveStatus, begin_incoming,
};
use moves::{Departure, Incoming, Outgoing};
use ownership::Ownership;
use read_ahead::ReadAhead;
pub use snapshots::{Capture, LocalSnapshot, NewSnapshot, SnapshotEvent, Snapshots, capture};
pub use takeover::{
    Begun, GroupTaker, Presence, Refusal, Taken, TakeoverError, TakeoverMode, begin_takeover,
};

use super::types::Written;
use crate::cache::{FoundPages, Keep, Placement};
use crate::compact::Policy;
use crate::fetch::{RootReader, Route, Window};
use crate::files::Wait;
use crate::local::{Access, BackingProperties, LocalDisk, Phase, SaveGuard};
use crate::policy::Mode;
use crate::replicas::Replicas;
use crate::state::{Move, State};
use crate::{Error, Result};

/// [`Backing`](super::Backing) says what each method does.
pub struct StoreBacking {
    local: Arc<LocalDisk>,
    pub ownership: Arc<Ownership>,
    pub checkpointer: Checkpointer,
    pub mirror: Arc<Mirror>,
    pub outgoing: Outgoing,
    pub departure: Departure,
    pub incoming: Incoming,
    read_ahead: ReadAhead,
    /// This is set for a fork of a snapshot, unless it was resumed after a restart.
    boot: OnceLock<Boot>,
    hot_set: HotSet,
    inheritance: Inheritance,
    groups: Arc<AttachedGroups>,
    _registration: Registration,
}

impl StoreBacking {
    pub fn properties(state: &State) -> BackingProperties {
        let [a, b, c, d, e, f, g, h, ..] = state.head.contents.uuid.0;
        BackingProperties {
            access: match state {
                _ if state.incoming().is_some() => Access::Incoming,
                State { is_ephemeral: true, .. } => Access::Ephemeral,
                State { claim: Some(_), .. } => Access::Writer,
                State { claim: None, .. } => Access::Reader,
            },
            default_mode: Mode::WriteBack,
            cache_owner: u64::from_le_bytes([a, b, c, d, e, f, g, h]),
            reads_ahead: true,
            log_is_optional: false,
            accepts_missing_entries: false,
        }
    }

    pub fn open(
        local: &Arc<LocalDisk>,
        replicas: &Arc<Replicas>,
        groups: &Arc<AttachedGroups>,
    ) -> Self {
        let ownership = Arc::new(Ownership::new(local.clone()));
        let mirror = Arc::new(Mirror::new(local.clone(), ownership.clone()));
        let sessions = &mirror.sessions;
        Self {
            local: local.clone(),
            checkpointer: Checkpointer::new(ownership.clone(), groups.clone()),
            groups: groups.clone(),
            _registration: groups.register(&ownership),
            outgoing: Outgoing::new(local.clone(), ownership.gate.clone(), sessions.clone()),
            departure: Departure::new(
                local.clone(),
                ownership.clone(),
                sessions.clone(),
                replicas.clone(),
            ),
            incoming: Incoming::new(
                local.clone(),
                ownership.clone(),
                mirror.clone(),
                replicas.clone(),
            ),
            mirror,
            ownership,
            read_ahead: ReadAhead::new(local.clone()),
            boot: OnceLock::new(),
            hot_set: HotSet::new(local.clone()),
            inheritance: Inheritance::new(local.clone()),
        }
    }

    pub fn after_attach(&self, prefetch: usize, last_owner: Option<Id>) {
        if self.local.lifecycle.is_incoming() {
            return;
        }
        self.ownership.mark_confirmed();
        if let Some(boot) = Boot::begin(&self.local.services, self.local.head().contents, prefetch)
        {
            let _ = self.boot.set(boot);
        }
        self.hot_set.after_attach(prefetch);
        match last_owner {
            Some(node) if prefetch > 0 => self.inherit_cache(node),
            Some(node) => self.inheritance.set_last_owner(node),
            None => {}
        }
        if self.inheritance.supplier().is_none() {
            self.hot_set.fetch();
        }
    }

    /// Makes `node` the first source of this disk's frames, and copies what it has cached of the
    /// present root in the background. A further call copies only what is still lacking.
    fn inherit_cache(&self, node: Id) {
        self.inheritance.set_last_owner(node);
        self.inheritance.begin_copy();
    }

    /// Returns a reader that asks the disk's peers before the store.
    fn reader(&self) -> RootReader {
        let (image, is_unchanged) = {
            let contents = &self.local.state.get().head.contents;
            (contents.image, contents.root.image() == contents.image)
        };
        // What a guest wrote is of no use to other forks, so the image's home should not get it.
        let is_shared = is_unchanged || self.boot.get().is_some_and(Boot::is_booting);
        self.local.services.reader.via(Route {
            last_owner: self.inheritance.last_owner(),
            image: Some(image).filter(|&id| id != Id::default()),
            fill: is_shared.then_some(Fill::Objects),
            is_for_peer: false,
        })
    }

    /// An idle disk makes no request in any of these tasks, but for a pin's daily renewal.
    pub async fn run(&self) {
        let save = async {
            while self.local.lifecycle.phase() != Phase::Detached {
                self.checkpointer.run().await;
                self.finish_interrupted_detach().await;
            }
        };
        let record_boot = async {
            if let Some(boot) = self.boot.get() {
                boot.run().await;
            }
        };
        let arrive = async {
            let Some(moving) = self.incoming.get() else { return };
            self.inherit_cache(moving.from.node);
            self.incoming.run().await;
            // The root may be newer by now.
            if !self.local.lifecycle.is_incoming() {
                self.inherit_cache(moving.from.node);
            }
        };
        tokio::join!(
            biased;
            save,
            self.ownership.run(),
            compaction::run(&self.local, &self.ownership),
            self.ownership.pin.run(),
            self.read_ahead.run(|| self.reader(), || self.is_profile_streaming()),
            record_boot,
            self.hot_set.run(),
            self.inheritance.run(&self.hot_set),
            self.mirror.run(),
            self.checkpointer.serve_flushes(),
            self.outgoing.run(),
            arrive,
        );
    }

    pub fn is_ephemeral(&self) -> bool {
        self.local.lifecycle.is_ephemeral()
    }

    pub fn is_behind(&self) -> bool {
        let limit = 2 * self.local.settings.checkpoint_interval();
        !self.local.lifecycle.is_ephemeral()
            && self.local.log.unsaved().since.is_some_and(|since| since.elapsed() > limit)
    }

    pub fn read_cached(&self, root: &Root, offset: u64, into: &mut [u8], wait: Wait) -> bool {
        self.local.services.reader.read_cached(root, offset, into, wait)
    }

    pub fn locate(&self, root: &Root, bytes: Range<u64>, found: &mut FoundPages) -> bool {
        self.local.services.reader.locate(root, bytes, found)
    }

    /// A miss needs no splitting, because the fetcher takes from the cache what that has of it.
    pub fn miss_unit_bytes(&self) -> u64 {
        u64::MAX
    }

    pub async fn read(
        &self,
        root: &Root,
        misses: &[Range<u64>],
        offset: u64,
        buffer: &mut [u8],
        place: Placement,
    ) -> Result<bool> {
        if let Some(boot) = self.boot.get() {
            boot.until_profile_is_known().await;
        }
        self.hot_set.until_known().await;
        let window = match place.keep {
            Keep::Yes => self.read_ahead.window(self.is_profile_streaming()),
            Keep::IfCached | Keep::No => Window::default(),
        };
        self.reader().read(root, misses, offset, buffer, window, place).await
    }

    pub async fn spans(&self, root: &Root, bytes: Range<u64>, limit: usize) -> Result<Vec<Span>> {
        Ok(self.reader().spans(root, bytes, limit).await?)
    }

    pub fn before_read(&self, request: &Range<u64>) {
        self.boot.get().inspect(|boot| boot.record_read(request));
        self.hot_set.record_read(request);
    }

    pub fn after_read(&self, request: Range<u64>, was_cold: bool) {
        self.read_ahead.after_read(request, was_cold);
    }

    fn is_profile_streaming(&self) -> bool {
        self.boot.get().is_some_and(Boot::is_profile_streaming) || self.hot_set.is_streaming()
    }

    pub async fn write(&self, change: Change<'_>) -> Result<Written, IoError> {
        self.local.appender.append(change, || self.is_behind(), || false).await?;
        Ok(Written::Cached)
    }

    pub fn must_flush(&self) -> bool {
        self.ownership.gate.applies() && self.local.log.is_dirty()
    }

    pub async fn sync(&self, guard: &SaveGuard<'_>) -> Result<()> {
        if !self.checkpointer.has_unsaved() {
            // With nothing to commit, only this shows that the last commit is still the disk.
            self.ownership.check().await?;
        }
        self.checkpointer.save_with_group(guard).await
    }

    pub async fn persist(&self, guard: &SaveGuard<'_>) -> Result<()> {
        persist::persist(&self.local, &self.ownership, guard).await
    }

    /// Commits the change for all disks that it concerns. They share the save lock of `group` by now.
    pub async fn change_group(&self, group: &Name, change: &GroupChange) -> Result<()> {
        let guard = self.local.save_lock.acquire().await;
        GroupCut::for_change(&self.groups, &self.local, group, change, &guard).run(()).await
    }

    pub async fn roll_back(&self, to: Capture) -> Result<()> {
        snapshots::roll_back(&self.local, &self.ownership, to).await
    }

    pub async fn compact(&self, policy: Policy) -> Result<bool> {
        compaction::step(&self.local, &self.ownership, policy).await
    }

    pub async fn rescue(&self, new: &Subject) -> Result<Head> {
        rescue::rescue(&self.local, &self.ownership.pin, new).await
    }

    pub async fn detach(&self, guard: &SaveGuard<'_>, discard: bool) -> Result<()> {
        let LocalDisk { lifecycle, log, .. } = &*self.local;
        // A release would also drop the mirror's log, which may be the only good one.
        let discarded = self.local.state.get().discarded_member.clone();
        let awaits_failover = discard
            && log.failure().is_some()
            && self.local.has_mirrored_log()
            && discarded.is_none_or(|member| !member.is_released);
        if lifecycle.access() == Access::Writer
            && lifecycle.phase() != Phase::Fenced
            && !awaits_failover
        {
            match self.release(guard, discard).await {
                Ok(()) | Err(Error::Fenced { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        if !(discard && lifecycle.is_ephemeral()) {
            self.departure.finish(guard).await?;
        }
        if !discard && lifecycle.phase() == Phase::Fenced && log.is_dirty() {
            lifecycle.check_running()?;
        }
        if discard {
            Box::pin(group::before_discard(&self.groups, &self.ownership, false, guard)).await?;
        }
        let was_fenced = lifecycle.phase() == Phase::Fenced;
        self.local.erase(guard).await?;
        self.ownership.cache_hold.lock().take();
        self.local.finish_detach();
        self.ownership.pin.release(guard).await;
        let may_upload = !discard && self.departure.outcome.get().is_none();
        if let Some(boot) = self.boot.get().filter(|_| may_upload) {
            boot.finish_for_detach().await;
        }
        if may_upload && !was_fenced {
            self.hot_set.save_for_detach().await;
        }
        Ok(())
    }

    /// On the incoming node, this also detaches the disk.
    pub async fn call_off_move(&self, force: bool) -> Result<(), MoveError> {
        if let Some(moving) = self.outgoing.get() {
            return self.outgoing.call_off(moving, Caller::User { force }).await;
        }
        if self.local.state.get().moving == Some(Move::Abandoned) {
            let forget =
                |state: &mut State| drop(state.moving.take_if(|it| *it == Move::Abandoned));
            return Ok(self.local.state.update(forget).await?);
        }
        let guard = self.local.save_lock.acquire().await;
        self.incoming.call_off(&guard, force).await?;
        if self.local.lifecycle.phase() != Phase::Detached {
            self.detach(&guard, true).await?;
        }
        Ok(())
    }

    /// Gives up the claim. Once the release is prepared, the disk cannot go on.
    async fn release(&self, guard: &SaveGuard<'_>, discard: bool) -> Result<()> {
        let committer = Committer::new(&self.local, &self.ownership, guard);
        if self.local.lifecycle.phase() == Phase::Serving {
            if !discard {
                self.checkpointer.save(guard).await?;
            }
            // This finds out whether the store is there while the disk can still go on.
            self.ownership.mark_unconfirmed();
            match committer.catch_up().await {
                Err(Error::Store(error)) if discard && is_gone(&error) => return Ok(()),
                caught_up => self.ownership.record_outcome(caught_up).await?,
            }
            if discard {
                Box::pin(group::before_discard(&self.groups, &self.ownership, true, guard)).await?;
            }
            committer.prepare_release().await?;
            self.local.lifecycle.begin_leaving();
            self.local.log.dirtied.notify_one();
        }
        match committer.send_release().await {
            // The next owner started from this disk's last commit, or from this very release.
            Err(Error::Store(mica_store::Error::Fenced(_))) => Ok(()),
            Err(Error::Store(error)) if discard && is_gone(&error) => Ok(()),
            outcome => self.ownership.record_outcome(outcome).await,
        }
    }

    async fn finish_interrupted_detach(&self) {
        let mut backoff = Backoff::default();
        loop {
            let guard = self.local.save_lock.acquire().await;
            if self.local.lifecycle.phase() != Phase::Leaving
                || self.detach(&guard, false).await.is_ok()
            {
                return;
            }
            drop(guard);
            self.local.services.back_off(backoff.next_pause()).await;
        }
    }
}

/// Whether the store that gave the claim is gone, so that nobody can be told of a release.
fn is_gone(error: &mica_store::Error) -> bool {
    use mica_store::Error::{Bucket, Moved, NoStore, OtherStore};
    matches!(
        error,
        Moved { .. } | NoStore(_) | OtherStore(_) | Bucket { cause: BucketError::NoBucket, .. }
    )
}
