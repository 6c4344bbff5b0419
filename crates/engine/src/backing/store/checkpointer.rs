//! Checkpoints: freezing the log, uploading it and committing the result, when that is due.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::checkpoint::Checkpoint;
use super::committer::Committer;
use super::gate::Step;
use super::group::{AttachedGroups, GroupCut};
use super::ownership::Ownership;
use crate::Result;
use crate::local::{Access, LocalDisk, Phase, SaveGuard, sleep_until_some};

/// To come to rest, a guest may need writes that wait for a checkpoint. After this long, the save
/// lock is released for that checkpoint.
const QUIESCE_WAIT: Duration = Duration::from_secs(2);
/// If that checkpoint is slow, the guest is resumed and quiesced again, up to this many times.
const QUIESCE_ATTEMPTS: u32 = 4;
const FLUSH_RETRY_PAUSE: Duration = Duration::from_millis(500);

/// The pauses between attempts, which double from 250 ms up to 5 s.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    pub fn next_pause(&mut self) -> Duration {
        self.0 = (self.0 * 2).clamp(Duration::from_millis(250), Duration::from_secs(5));
        self.0
    }

    /// Returns true if there has been no pause yet, and counts that as the first.
    pub fn skip_once(&mut self) -> bool {
        let is_first = self.0.is_zero();
        self.0 = self.0.max(Duration::from_millis(1));
        is_first
    }
}

pub struct Checkpointer {
    local: Arc<LocalDisk>,
    ownership: Arc<Ownership>,
    groups: Arc<AttachedGroups>,
    /// What a restart finds unsaved is saved at once.
    found_unsaved: bool,
}

impl Checkpointer {
    pub fn new(ownership: Arc<Ownership>, groups: Arc<AttachedGroups>) -> Self {
        let new = Self { local: ownership.local.clone(), ownership, groups, found_unsaved: false };
        Self { found_unsaved: new.has_unsaved(), ..new }
    }

    pub fn has_unsaved(&self) -> bool {
        let state = self.local.state.get();
        !state.is_ephemeral
            && state.incoming().is_none()
            && (self.local.log.is_dirty()
                || state.prepared.is_some()
                || state.has_uncommitted_edits())
    }

    /// Makes checkpoints as they become due. It returns once a detach has stopped the disk.
    pub async fn run(&self) {
        let local = &self.local;
        let mut pressure = local.log.budget().watch_pressure();
        let (mut is_overdue, mut backoff) = (self.found_unsaved, Backoff::default());
        let due = |is_overdue: bool| is_overdue.then(Instant::now).or_else(|| self.due());
        while matches!(local.lifecycle.phase(), Phase::Serving | Phase::Fenced) {
            // A disk may have joined a group on the node that it has just moved from.
            self.groups.share_lock(local).await;
            let deadline = due(is_overdue);
            if deadline.is_none_or(|at| at > Instant::now()) {
                tokio::select! {
                    biased;
                    () = local.log.dirtied.notified() => {}
                    _ = pressure.changed() => {}
                    () = sleep_until_some(deadline) => {}
                }
                continue;
            }
            let guard = local.save_lock.acquire().await;
            // Someone else may have saved or stopped the disk during the wait for the lock.
            let is_due = local.lifecycle.check_running().is_ok()
                && due(is_overdue).is_some_and(|at| at <= Instant::now());
            is_overdue = is_due && self.save(&guard).await.is_err();
            drop(guard);
            if is_overdue {
                local.services.back_off(backoff.next_pause()).await;
            } else {
                backoff = Backoff::default();
            }
        }
    }

    fn due(&self) -> Option<Instant> {
        let local = &self.local;
        if local.lifecycle.access() != Access::Writer || local.lifecycle.check_running().is_err() {
            return None;
        }
        // A failed attempt may have left a prepared commit, even if it was compaction's.
        if local.health.has_save_error() || local.state.get().has_uncommitted_edits() {
            return Some(Instant::now());
        }
        let since = local.log.unsaved().since?;
        let is_early = local.is_under_pressure();
        Some(if is_early { since } else { since + local.settings.checkpoint_interval() })
    }

    pub async fn save(&self, guard: &SaveGuard<'_>) -> Result<()> {
        self.save_at_rest(guard, self.has_unsaved(), ()).await
    }

    /// As [`Self::save`], and saves the rest of its group even if the disk itself has not changed.
    pub async fn save_with_group(&self, guard: &SaveGuard<'_>) -> Result<()> {
        self.save_at_rest(guard, self.group_may_have_unsaved(), ()).await
    }

    fn group_may_have_unsaved(&self) -> bool {
        self.has_unsaved() || self.local.save_lock.is_of_group()
    }

    /// Saves the disk, and the rest of its group, as they are while the value that `quiesce` returns
    /// lives. No later commit comes while the result lives.
    pub async fn sync_quiesced<F: Future>(&self, quiesce: impl Fn() -> F) -> Result<SaveGuard<'_>> {
        let (local, ownership, mut attempts) = (&self.local, &self.ownership, 0);
        loop {
            attempts += 1;
            let guard = local.save_lock.acquire().await;
            local.lifecycle.check_running()?;
            ownership.check().await?;
            ownership.record_outcome(self.catch_up(&guard).await).await?;
            let mut quiescing = pin!(quiesce());
            let (guard, at_rest) = match timeout(QUIESCE_WAIT, &mut quiescing).await {
                Ok(at_rest) => (guard, at_rest),
                Err(_) => {
                    drop(guard);
                    let at_rest = quiescing.await;
                    let wait =
                        if attempts < QUIESCE_ATTEMPTS { QUIESCE_WAIT } else { Duration::MAX };
                    let Ok(guard) = timeout(wait, local.save_lock.acquire()).await else {
                        continue;
                    };
                    (guard, at_rest)
                }
            };
            let is_needed = self.group_may_have_unsaved();
            return self.save_at_rest(&guard, is_needed, at_rest).await.map(|()| guard);
        }
    }

    async fn catch_up(&self, guard: &SaveGuard<'_>) -> Result<()> {
        Committer::new(&self.local, &self.ownership, guard).catch_up().await?;
        match self.group_cut(guard) {
            Some(cut) => Box::pin(cut.catch_up()).await.map(drop),
            None => Ok(()),
        }
    }

    /// The disk's last commit must be finished, since that says which group it is in.
    fn group_cut<'a>(&'a self, guard: &'a SaveGuard<'a>) -> Option<GroupCut<'a>> {
        let membership = self.local.state.get().membership()?;
        Some(GroupCut::new(&self.groups, &self.local, membership, guard))
    }

    async fn save_at_rest<T>(
        &self,
        guard: &SaveGuard<'_>,
        is_needed: bool,
        at_rest: T,
    ) -> Result<()> {
        self.local.lifecycle.check_running()?;
        let outcome = if is_needed { self.checkpoint(guard, at_rest).await } else { Ok(()) };
        self.ownership.record_outcome(outcome).await
    }

    /// `at_rest` is dropped as soon as the log is frozen.
    async fn checkpoint<T>(&self, guard: &SaveGuard<'_>, at_rest: T) -> Result<()> {
        let (local, ownership) = (&self.local, &self.ownership);
        Committer::new(local, ownership, guard).catch_up().await?;
        if let Some(cut) = self.group_cut(guard) {
            return Box::pin(cut.run(at_rest)).await;
        }
        if !self.has_unsaved() {
            return Ok(());
        }
        if local.log.is_rolled_back() {
            local.preemptible(ownership.check_base()).await?;
        }
        let description = local.state.get().description.clone();
        Checkpoint::begin(ownership, guard, description)?.run_alone(at_rest).await
    }

    /// Makes the commits that flushes wait for. It returns once the disk has stopped.
    pub async fn serve_flushes(&self) {
        let (local, gate) = (&self.local, &self.ownership.gate);
        loop {
            gate.until(|gate| gate.next_step().is_some()).await;
            let guard = local.save_lock.acquire().await;
            let outcome = match gate.next_step() {
                _ if local.lifecycle.check_running().is_err() => return gate.close(),
                None => Ok(()),
                Some(Step::Save) if self.has_unsaved() => self.save(&guard).await,
                Some(_) => self.change_mirror(&guard).await,
            };
            drop(guard);
            if outcome.is_err() && local.lifecycle.check_running().is_ok() {
                local.services.back_off(FLUSH_RETRY_PAUSE).await;
            }
        }
    }

    async fn change_mirror(&self, guard: &SaveGuard<'_>) -> Result<()> {
        let (ownership, committer) =
            (&self.ownership, Committer::new(&self.local, &self.ownership, guard));
        let commit = async {
            committer.catch_up().await?;
            if ownership.gate.next_step().is_none() {
                return Ok(());
            }
            ownership.check_last_record().await?;
            let now_ms = self.local.services.store.host().wall_ms();
            committer.change_mirror(ownership.packs()?.next_unused(), now_ms).await
        };
        ownership.record_failure(commit.await).await
    }
}
