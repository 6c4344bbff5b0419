//! Back-pressure: appending a write to the log as soon as the log and the disk's settings allow it.

use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mica_block::{Change, IoError};
use mica_format::PAGE_BYTES;
use mica_format::segment::ENTRY_PAGES;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::lifecycle::Lifecycle;
use super::save_lock::Counted;
use super::settings::LiveSettings;
use super::slowdown::{Admitted, Slowdown};
use crate::log::{Log, Refusal};
use crate::services::Services;

/// Nothing announces that a filesystem has room again, so a blocked write polls.
const ROOM_POLL: Duration = Duration::from_millis(200);
/// A write may wait this long for a checkpoint to make room. A guest gives up at about that time.
const HANG_AFTER: Duration = Duration::from_secs(30);
/// While the log has room, no write is slowed for longer, however silent the backing is.
const MAX_SLOWDOWN: Duration = Duration::from_secs(5);
/// No checkpoint makes room for an ephemeral disk, so a short wait is a hang already.
const EPHEMERAL_HANG_AFTER: Duration = Duration::from_millis(500);

/// Why a write has to wait.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Blocked {
    #[error("the disk is behind, and wait-when-behind is set")]
    Behind,
    #[error("the disk has reached its max-unsaved")]
    MaxUnsaved,
    #[error("the daemon has too many open files")]
    NoDescriptors,
    #[error("the disk is being detached")]
    Detaching,
    #[error("the node's log is full, until checkpoints catch up or its log-limit is raised")]
    LogLimit,
    #[error(
        "the ephemeral disks have filled their log, until one is detached or the node's log-limit is raised"
    )]
    EphemeralLogLimit,
    #[error("no space is left on the filesystem of the node's root, which is full")]
    FilesystemFull,
}

pub struct Appender {
    services: Arc<Services>,
    log: Arc<Log>,
    lifecycle: Arc<Lifecycle>,
    settings: Arc<LiveSettings>,
    pub slowdown: Slowdown,
    blocked: Mutex<Option<BlockedWrites>>,
    /// While this is above 0, a write fails instead of waiting.
    fail_blocked_writes: AtomicUsize,
}

struct BlockedWrites {
    count: usize,
    cause: Blocked,
    /// None of them has got through since then.
    since: Instant,
}

/// Counts a write among the blocked ones until it is dropped.
struct Waiting<'a>(&'a Mutex<Option<BlockedWrites>>);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.lock().take_if(|blocked| {
            (blocked.count, blocked.since) = (blocked.count - 1, Instant::now());
            blocked.count == 0
        });
    }
}

impl Appender {
    pub fn new(
        services: Arc<Services>,
        log: Arc<Log>,
        lifecycle: Arc<Lifecycle>,
        settings: Arc<LiveSettings>,
    ) -> Self {
        let (blocked, fail_blocked_writes) = Default::default();
        let slowdown = Slowdown::new(log.clone(), lifecycle.clone(), settings.clone());
        Self { services, log, lifecycle, settings, slowdown, blocked, fail_blocked_writes }
    }

    /// How many bytes the disk may write now, without a wait.
    pub fn allowance(&self, is_behind: impl Fn() -> bool) -> Result<u64, Blocked> {
        let bytes = self.allowance_by_settings(is_behind)?;
        let may_be_slowed =
            bytes < u64::MAX && self.is_past_half_of_max_unsaved() || self.slowdown.may_apply();
        Ok(if may_be_slowed { bytes.min(self.slowdown.allowance()) } else { bytes })
    }

    fn is_past_half_of_max_unsaved(&self) -> bool {
        let max_bytes = self.settings.own.read().max_unsaved_bytes;
        max_bytes.is_some_and(|max_bytes| self.log.unsaved().bytes > max_bytes / 2)
    }

    fn allowance_by_settings(&self, is_behind: impl Fn() -> bool) -> Result<u64, Blocked> {
        let settings = *self.settings.own.read();
        if settings.wait_when_behind && is_behind() {
            return Err(Blocked::Behind);
        }
        let Some(max_bytes) = settings.max_unsaved_bytes else { return Ok(u64::MAX) };
        let unsaved_bytes = self.log.unsaved().bytes;
        if unsaved_bytes >= max_bytes / 2 {
            self.log.dirtied.notify_one();
        }
        max_bytes.checked_sub(unsaved_bytes).filter(|&left| left > 0).ok_or(Blocked::MaxUnsaved)
    }

    /// Appends in steps, so that a write which is larger than the log's limit gets through. Once
    /// `is_exempt` has returned `true`, no limit applies to the write.
    pub async fn append(
        &self,
        mut change: Change<'_>,
        is_behind: impl Fn() -> bool,
        is_exempt: impl Fn() -> bool,
    ) -> Result<(), IoError> {
        let was_exempt = OnceLock::new();
        let is_exempt =
            || was_exempt.get().is_some() || (is_exempt() && was_exempt.set(()).is_ok());
        let try_append = |step| {
            if is_exempt() {
                Ok(self.log.append_past_limit(&[step]))
            } else {
                self.allowance_by_settings(&is_behind).map(|_| self.log.append(&[step]))
            }
        };
        let (began, mut was_slowed) = (Instant::now(), false);
        while change.len > 0 {
            let half_a_segment = u64::from(self.log.budget().segment_bytes()) / 2;
            let step_bytes = (ENTRY_PAGES * PAGE_BYTES).min(half_a_segment);
            let (step, rest) =
                change.split_at(change.data.map_or(change.len, |_| change.len.min(step_bytes)));
            let admitted = if self.slowdown.may_apply() || self.is_past_half_of_max_unsaved() {
                let is_cancelled = || {
                    began.elapsed() >= MAX_SLOWDOWN
                        || self.fail_blocked_writes.load(SeqCst) > 0
                        || is_exempt()
                };
                Some(self.slowdown.wait(is_cancelled).await)
            } else {
                None
            };
            was_slowed |= admitted.as_ref().is_some_and(|admitted| admitted.has_waited);
            self.retry_until_appended(&step, admitted, || try_append(step)).await?;
            change = rest;
        }
        if was_slowed {
            self.slowdown.count_slowed_write();
        }
        Ok(())
    }

    async fn retry_until_appended(
        &self,
        change: &Change<'_>,
        mut admitted: Option<Admitted<'_>>,
        mut try_append: impl FnMut() -> Result<Result<(), (usize, Refusal)>, Blocked>,
    ) -> Result<(), IoError> {
        let (mut waiting, mut starving) = (None, None);
        loop {
            let budget = self.log.budget();
            let mut room = pin!(budget.room.notified());
            room.as_mut().enable();
            self.lifecycle.admit_write(change)?;
            let outcome = try_append();
            drop(admitted.take());
            let cause = match outcome {
                Ok(Ok(())) => return Ok(()),
                Ok(Err((_, Refusal::Failed))) => return Err(IoError::Failed),
                Ok(Err((_, Refusal::NoDescriptors))) => Blocked::NoDescriptors,
                Ok(Err((_, Refusal::Paused))) => Blocked::Detaching,
                Ok(Err((_, Refusal::LogLimit))) => {
                    starving.replace(budget.starve(budget.is_exhausted()));
                    let is_ephemeral = self.lifecycle.is_ephemeral();
                    if is_ephemeral { Blocked::EphemeralLogLimit } else { Blocked::LogLimit }
                }
                Ok(Err((_, Refusal::FilesystemFull))) => {
                    starving.replace(budget.starve(true));
                    self.services.shrink_cache().await;
                    Blocked::FilesystemFull
                }
                Err(cause) => cause,
            };
            if self.fail_blocked_writes.load(SeqCst) > 0 {
                return Err(IoError::Failed);
            }
            self.record_blocked(cause, waiting.is_none());
            waiting.get_or_insert_with(|| Waiting(&self.blocked));
            let _ = timeout(ROOM_POLL, room).await;
        }
    }

    fn record_blocked(&self, cause: Blocked, is_new: bool) {
        let mut blocked = self.blocked.lock();
        let blocked =
            blocked.get_or_insert(BlockedWrites { count: 0, cause, since: Instant::now() });
        (blocked.count, blocked.cause) = (blocked.count + usize::from(is_new), cause);
    }

    /// While the result lives, writes fail instead of waiting.
    pub fn fail_blocked_writes(&self) -> Counted<'_> {
        let counted = Counted::new(&self.fail_blocked_writes);
        self.log.budget().room.notify_waiters();
        counted
    }

    /// Why writes wait, if any does.
    pub fn blocked(&self) -> Option<Blocked> {
        self.blocked.lock().as_ref().map(|blocked| blocked.cause)
    }

    pub fn writes_hang(&self) -> bool {
        let limit = if self.lifecycle.is_ephemeral() { EPHEMERAL_HANG_AFTER } else { HANG_AFTER };
        self.blocked.lock().as_ref().is_some_and(|blocked| blocked.since.elapsed() >= limit)
    }
}
