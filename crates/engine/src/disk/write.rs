//! Writes: into the log as soon as it has room, or past it to a device.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mica_format::PAGE_BYTES;
use mica_format::segment::ENTRY_PAGES;
use smallvec::SmallVec;
use tokio::time::{Instant, timeout};

use super::Disk;
use crate::device::Device;
use crate::log::Refusal;
use crate::stats::Count;
use crate::{Block, Change, IoError};

/// Nothing announces that a filesystem has room again.
const ROOM_POLL: Duration = Duration::from_millis(200);

impl Disk {
    /// How many of `changes` the log took without a wait.
    pub(super) fn write_in_place(&self, changes: &[Change]) -> usize {
        if !self.is_anchored.load(Relaxed) {
            return 0;
        }
        let mut allowance = self.write_allowance().unwrap_or(0);
        let allowed = changes.iter().take_while(|change| {
            let fits = allowance > 0;
            allowance = allowance.saturating_sub(change.data_bytes());
            fits && self.admit_write(change).is_ok() && !self.bypasses_log(change)
        });
        let outcomes: SmallVec<[_; 32]> =
            allowed.map(|change| self.write_outcome(change)).collect();
        let changes = &changes[..outcomes.len()];
        let done = self.log.append(changes).map_or_else(|(done, _)| done, |()| changes.len());
        for (change, outcome) in changes[..done].iter().zip(outcomes) {
            self.count_write(change, outcome);
        }
        done
    }

    /// Writes to the log, or straight to the device if the cache mode says so, and returns which
    /// statistic to count.
    pub(super) async fn write_somewhere(&self, change: Change<'_>) -> Result<Count, IoError> {
        self.anchor().await.map_err(|_| IoError::Failed)?;
        let outcome = self.write_outcome(&change);
        let is_past_cache = match &self.device {
            Some(device) if change.is_discard && device.can_discard => {
                self.discard(device, change.bytes()).await.map(|()| false)
            }
            Some(device) => self.write_with_device(device, change).await,
            None => self.write_log(change).await.map(|()| false),
        }?;
        Ok(if is_past_cache { Count::WritePassThrough } else { outcome })
    }

    /// Returns whether the data went past the cache.
    async fn write_with_device(
        &self,
        device: &Arc<Device>,
        change: Change<'_>,
    ) -> Result<bool, IoError> {
        let bypasses_log = self.bypasses_log(&change);
        if bypasses_log
            && self.can_bypass_log(device, change.bytes())
            && let Some(is_past_cache) = self.write_device(device, change).await?
        {
            return Ok(is_past_cache);
        }
        match self.write_log(change).await {
            Err(_) if self.log.is_retired() && self.admit(0, 0).is_ok() => {
                self.write_device(device, change).await?.ok_or(IoError::Failed)
            }
            // The background task cleans, since a caller that dropped this future would cancel it.
            Ok(()) if bypasses_log && self.mode().waits() => {
                self.until_on_backing().await.map(|()| false)
            }
            written => written.map(|()| false),
        }
    }

    /// The log has no entry for a discard. So the range is split: the parts that may bypass the log
    /// are discarded on the device, and the others become zeros in the log.
    async fn discard(&self, device: &Arc<Device>, mut bytes: Range<u64>) -> Result<(), IoError> {
        loop {
            let first = self.log.plan(bytes.clone(), 1).0.first().map(|part| part.bytes.clone());
            let Some(part) = first.map(|part| device.up_to_region_edge(part)) else {
                return Ok(());
            };
            self.write_with_device(device, Change::discard(part.start, part.end - part.start))
                .await?;
            bytes.start = part.end;
        }
    }

    /// In steps, so that a write which is larger than the log's limit gets through.
    async fn write_log(&self, mut change: Change<'_>) -> Result<(), IoError> {
        let (bytes, mut mends) = (change.bytes(), false);
        let mut is_exempt = || {
            mends = mends || self.mends(&bytes);
            mends
        };
        while change.len > 0 {
            let step_bytes = change.data.map_or(u64::MAX, |_| self.step_bytes());
            let (step, rest) = change.split_at(change.len.min(step_bytes));
            self.write_when_there_is_room(step, &mut is_exempt).await?;
            change = rest;
        }
        Ok(())
    }

    pub(super) fn admit_write(&self, change: &Change) -> Result<(), IoError> {
        if self.is_read_only() {
            Err(IoError::ReadOnly)
        } else {
            self.admit(change.offset, change.len).map(drop)
        }
    }

    /// How much the disk's own settings let it write now, or why they let it write nothing.
    fn write_allowance(&self) -> Result<u64, &'static str> {
        let settings = *self.settings.read();
        if settings.wait_when_behind && self.is_behind() {
            return Err("the disk is behind, and wait-when-behind is set");
        }
        let Some(max_bytes) = settings.max_unsaved_bytes else { return Ok(u64::MAX) };
        let unsaved_bytes = self.log.unsaved().bytes;
        if unsaved_bytes >= max_bytes / 2 {
            self.log.dirtied.notify_one();
        }
        max_bytes
            .checked_sub(unsaved_bytes)
            .filter(|&left| left > 0)
            .ok_or("the disk has reached its max-unsaved")
    }

    fn step_bytes(&self) -> u64 {
        (ENTRY_PAGES * PAGE_BYTES).min(u64::from(self.log.budget().segment_bytes()) / 2)
    }

    async fn write_when_there_is_room(
        &self,
        change: Change<'_>,
        is_exempt: &mut impl FnMut() -> bool,
    ) -> Result<(), IoError> {
        let (mut waiting, mut starving) = (None, None);
        loop {
            let budget = self.log.budget();
            let mut room = pin!(budget.room.notified());
            room.as_mut().enable();
            self.admit_write(&change)?;
            let appended = match is_exempt() {
                true => Ok(self.log.append_past_limit(&[change])),
                false => self.write_allowance().map(|_| self.log.append(&[change])),
            };
            let cause = match appended {
                Ok(Ok(())) => return Ok(()),
                Ok(Err((_, Refusal::Failed))) => return Err(IoError::Failed),
                Ok(Err((_, Refusal::NoDescriptors))) => "the daemon has too many open files",
                Ok(Err((_, Refusal::Paused))) => "the disk is being detached",
                Ok(Err((_, Refusal::LogLimit))) => {
                    starving.replace(budget.starve(budget.is_exhausted()));
                    match self.is_ephemeral() {
                        true => {
                            "the ephemeral disks have filled their log, until one is detached or --log-limit is raised"
                        }
                        false => {
                            "the node's log is full, until checkpoints catch up or --log-limit is raised"
                        }
                    }
                }
                Ok(Err((_, Refusal::FilesystemFull))) => {
                    starving.replace(budget.starve(true));
                    self.node.make_room().await;
                    "no space is left on the filesystem of the node's root, which is full"
                }
                Err(cause) => cause,
            };
            if self.impatience.load(Relaxed) > 0 {
                return Err(IoError::Failed);
            }
            waiting.get_or_insert_with(|| Waiting::new(self));
            self.health.lock().blocked.cause = cause;
            let _ = timeout(ROOM_POLL, room).await;
        }
    }
}

/// Shows a write as waiting in the disk's status, until it is dropped.
struct Waiting<'a>(&'a Disk);

impl<'a> Waiting<'a> {
    fn new(disk: &'a Disk) -> Self {
        let blocked = &mut disk.health.lock().blocked;
        blocked.count += 1;
        blocked.since.get_or_insert_with(Instant::now);
        Self(disk)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let blocked = &mut self.0.health.lock().blocked;
        blocked.count -= 1;
        blocked.since = (blocked.count > 0).then(Instant::now);
    }
}
