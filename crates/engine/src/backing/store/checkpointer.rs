//! Checkpoints: freezing the log, uploading it and committing the result, when that is due.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use mica_format::PAGE_BYTES;
use mica_format::node::Root;
use mica_format::record::Contents;
use mica_format::segment::pages_of;
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, timeout};

use super::caching::Adoption;
use super::committer::{Committer, Cut};
use super::gate::Step;
use super::ownership::Ownership;
use super::upload::upload;
use crate::Result;
use crate::local::{Access, LocalDisk, Phase, SaveGuard, sleep_until_some};
use crate::log::Frozen;

/// To come to rest, a guest may need writes that wait for a checkpoint. After this long, the save
/// lock is released for that checkpoint.
const QUIESCE_WAIT: Duration = Duration::from_secs(2);
/// If that checkpoint is slow, the guest is resumed and quiesced again, up to this many times.
const QUIESCE_ATTEMPTS: u32 = 4;
/// After an upload that took this long, the check that ran beside it is made again.
const LONG_UPLOAD: Duration = Duration::from_secs(1);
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
    /// What a restart finds unsaved is saved at once.
    found_unsaved: bool,
    /// This is notified after each checkpoint.
    pub committed: Notify,
}

impl Checkpointer {
    pub fn new(local: Arc<LocalDisk>, ownership: Arc<Ownership>) -> Self {
        let new = Self { local, ownership, found_unsaved: false, committed: Notify::new() };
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
        self.save_at_rest(guard, ()).await
    }

    /// Saves the disk as it is while the value that `quiesce` returns lives.
    pub async fn sync_quiesced<F: Future>(&self, quiesce: impl Fn() -> F) -> Result<()> {
        let (local, ownership) = (&self.local, &self.ownership);
        for attempts_left in (0..QUIESCE_ATTEMPTS).rev() {
            let guard = local.save_lock.acquire().await;
            local.lifecycle.check_running()?;
            ownership.check().await?;
            ownership
                .record_outcome(Committer::new(local, ownership, &guard).catch_up().await)
                .await?;
            let mut quiescing = pin!(quiesce());
            let (guard, at_rest) = match timeout(QUIESCE_WAIT, &mut quiescing).await {
                Ok(at_rest) => (guard, at_rest),
                Err(_) => {
                    drop(guard);
                    let at_rest = quiescing.await;
                    let wait = if attempts_left > 0 { QUIESCE_WAIT } else { Duration::MAX };
                    let Ok(guard) = timeout(wait, local.save_lock.acquire()).await else {
                        continue;
                    };
                    (guard, at_rest)
                }
            };
            self.save_at_rest(&guard, at_rest).await?;
            break;
        }
        Ok(())
    }

    async fn save_at_rest<T>(&self, guard: &SaveGuard<'_>, at_rest: T) -> Result<()> {
        self.local.lifecycle.check_running()?;
        let outcome =
            if self.has_unsaved() { self.checkpoint(guard, at_rest).await } else { Ok(()) };
        self.ownership.record_outcome(outcome).await
    }

    /// `at_rest` is dropped as soon as the log is frozen.
    async fn checkpoint<T>(&self, guard: &SaveGuard<'_>, at_rest: T) -> Result<()> {
        let (local, ownership) = (&self.local, &self.ownership);
        let committer = Committer::new(local, ownership, guard);
        committer.catch_up().await?;
        if !self.has_unsaved() {
            return Ok(());
        }
        if local.log.is_rolled_back() {
            local.preemptible(ownership.check_base()).await?;
        }
        let mut description = local.state.get().description.clone();
        let may_change_mirror = ownership.gate.before_freeze(&description);
        let frozen = local.log.freeze();
        let time_ms = local.services.store.host().wall_ms();
        drop(at_rest);
        let _saving = local.appender.slowdown.begin_save(page_bytes(&frozen));
        // This is read after the freeze, so that the size covers every frozen write.
        description.root.size_bytes = local.state.get().description.root.size_bytes;
        let (base, began) = (local.state.get().base().contents.root.clone(), Instant::now());
        let adoption = Adoption::plan(local, &frozen);
        let uploading = upload(
            local,
            frozen.index(),
            adoption.as_ref(),
            base,
            ownership.packs()?,
            description.root.size_bytes,
        );
        let root = self.keep_mirrored_during(uploading, &committer, may_change_mirror).await?;
        if began.elapsed() > LONG_UPLOAD {
            ownership.check_last_record().await?;
        }
        // A commit that is finished after a power cut must not be ahead of the log on top of it.
        local.sync_log().await?;
        let cut = Cut { log_sequence: frozen.sequence(), time_ms, adoption };
        committer.commit(Contents { root, ..description }, Some(cut)).await?;
        self.committed.notify_one();
        Ok(())
    }

    /// Checks the last record beside an upload, and then commits each change of mirror. Flushes wait
    /// for that commit, and an upload may take minutes.
    async fn keep_mirrored_during(
        &self,
        uploading: impl Future<Output = Result<Root>>,
        committer: &Committer<'_>,
        may_change_mirror: bool,
    ) -> Result<Root> {
        let (ownership, is_over) = (&self.ownership, SetOnce::new());
        let first_pack = ownership.packs()?.next_unused();
        // A failed upload must not cancel a commit halfway, so its error is returned last.
        let upload = async {
            let root = self.local.preemptible(uploading).await;
            let _ = is_over.set(());
            Result::<_>::Ok(root)
        };
        let beside = async {
            ownership.check_last_record().await?;
            loop {
                tokio::select! {
                    biased;
                    _ = is_over.wait() => return Ok(()),
                    () = ownership.gate.until(|gate| gate.next_step() == Some(Step::NameMirror)), if may_change_mirror => {}
                }
                committer.change_mirror(first_pack).await?;
            }
        };
        tokio::try_join!(biased; upload, beside)?.0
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
            committer.change_mirror(ownership.packs()?.next_unused()).await
        };
        ownership.record_failure(commit.await).await
    }
}

/// The size of the pages that the frozen writes have data for. A checkpoint uploads whole pages.
fn page_bytes(frozen: &Frozen) -> u64 {
    let (mut from, mut next_page, mut count) = (0, 0, 0);
    loop {
        // This goes in steps, because writers wait while the index is read.
        let extents = frozen.extents(from, 4096);
        let Some((offset, last)) = extents.last() else { return count * PAGE_BYTES };
        from = offset + last.len;
        for (offset, extent) in extents.iter().filter(|(_, extent)| !extent.is_zeros()) {
            let pages = pages_of(*offset..offset + extent.len);
            count += pages.end - pages.start.max(next_page);
            next_page = pages.end;
        }
    }
}
