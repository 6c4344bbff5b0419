//! Sending a guest's write to the log, or straight to the device if the cache mode says so.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use mica_block::{Change, IoError};

use super::cached::CachedDevice;
use super::corruption::Corruption;
use super::fingerprinter::Fingerprinter;
use super::write_plan::MAX_ZEROS_BYTES;
use crate::backing::types::Written;
use crate::cache::{Keep, Placement};
use crate::files::Drive;
use crate::local::{Direction, LocalDisk};
use crate::stats::Count;

const DETACH_POLL: Duration = Duration::from_millis(500);

pub struct DeviceWriter {
    pub local: Arc<LocalDisk>,
    pub device: Arc<CachedDevice>,
    pub fingerprinter: Arc<Fingerprinter>,
    pub corruption: Arc<Corruption>,
}

/// What became of one step of a write to the device.
enum Step {
    Done,
    /// The disk is being detached.
    Paused,
    /// The fingerprint has come to cover its bytes, so it has to go through the log.
    Fingerprinted,
}

impl DeviceWriter {
    /// Whether the policies send a write past the log.
    pub fn bypasses_log(&self, change: &Change) -> bool {
        self.local.settings.mode().waits() || self.is_rejected(change) || self.is_discard(change)
    }

    fn is_rejected(&self, change: &Change) -> bool {
        change.data.is_some() && self.local.cache_policy.rejects_write(&change.bytes())
    }

    fn is_discard(&self, change: &Change) -> bool {
        change.is_discard && self.device.can_discard
    }

    /// Older data in the log would hide a write that went past it, and only cleaning keeps the
    /// fingerprint up to date.
    fn may_bypass_log(&self, bytes: Range<u64>) -> bool {
        !self.fingerprinter.covers(&bytes)
            && self.local.log.plan(bytes, 2).0.iter().all(|it| it.extent.is_none())
    }

    pub async fn write(&self, change: Change<'_>) -> Result<Written, IoError> {
        if !self.is_discard(&change) {
            return self.route(change).await;
        }
        // The log has no entry for a discard. So the range is split: the parts that may bypass the
        // log are discarded on the device, and the others become zeros in the log.
        let mut rest = change.bytes();
        loop {
            let first = self.local.log.plan(rest.clone(), 1).0.first().map(|it| it.bytes.clone());
            let Some(part) = first.map(|part| self.fingerprinter.up_to_region_edge(part)) else {
                return Ok(Written::Cached);
            };
            self.route(Change::discard(part.start, part.end - part.start)).await?;
            rest.start = part.end;
        }
    }

    async fn route(&self, change: Change<'_>) -> Result<Written, IoError> {
        let (local, bypasses_log) = (&self.local, self.bypasses_log(&change));
        if bypasses_log
            && self.may_bypass_log(change.bytes())
            && let Some(written) = self.write_to_device(change).await?
        {
            return Ok(written);
        }
        let is_behind = || local.health.has_save_error();
        let repairs = || self.corruption.is_repaired_by(&change.bytes());
        match local.appender.append(change, is_behind, repairs).await {
            Err(_) if local.log.is_disabled() && local.lifecycle.admit(0, 0).is_ok() => {
                return self.write_to_device(change).await?.ok_or(IoError::Failed);
            }
            // The background task cleans, since a caller that dropped this future would cancel it.
            Ok(()) if bypasses_log && local.settings.mode().waits() => {
                local.flushes.push_and_wait().await?
            }
            appended => appended?,
        }
        Ok(Written::Cached)
    }

    /// Returns `None` if the write has to go through the log after all.
    async fn write_to_device(&self, mut change: Change<'_>) -> Result<Option<Written>, IoError> {
        let (local, device) = (&self.local, &self.device);
        let place = if change.data.is_some() && !self.is_rejected(&change) {
            local.cache_policy.place_written(&change.bytes())
        } else {
            Placement {
                keep: Keep::No,
                ..local.cache_policy.classify(&change.bytes(), Direction::Write)
            }
        };
        local.counters.add(place.class, Count::BackingWrittenBytes, change.data_bytes());
        while change.len > 0 {
            let (step, rest) = change.split_at(change.len.min(MAX_ZEROS_BYTES));
            let failed_flushes = device.write_cache.failed_flushes();
            match self.write_step(step, place).await {
                Ok(Step::Done) if device.write_cache.failed_flushes() == failed_flushes => {
                    change = rest
                }
                // A flush failed meanwhile and may have dropped it, so it is written again.
                Ok(Step::Done) => {}
                Ok(Step::Fingerprinted) => return Ok(None),
                Ok(Step::Paused) => {
                    tokio::time::sleep(DETACH_POLL).await;
                    local.lifecycle.check_running().map_err(|_| IoError::Failed)?;
                }
                Err(cause) => {
                    let (offset, error) = (step.offset, device.error(cause));
                    local
                        .health
                        .report_damage(format!("a write at offset {offset} failed: {error}"));
                    return Err(IoError::Failed);
                }
            }
        }
        Ok(Some(if place.keep == Keep::No { Written::PastCache } else { Written::Cached }))
    }

    async fn write_step(&self, step: Change<'_>, place: Placement) -> std::io::Result<Step> {
        let (bytes, data, is_discard) =
            (step.bytes(), step.data.map(<[u8]>::to_vec), self.is_discard(&step));
        let (log, fingerprinter) = (self.local.log.clone(), self.fingerprinter.clone());
        // A detach and a sampling change these two conditions, and then wait for every page lock
        // that was taken before.
        let write = move |device: &CachedDevice, drive: &dyn Drive| {
            match data {
                _ if log.is_paused() => return Ok(Step::Paused),
                _ if fingerprinter.covers(&bytes) && !log.is_disabled() => {
                    return Ok(Step::Fingerprinted);
                }
                Some(data) => device.write(drive, bytes.start, &data, &[(bytes, place)]),
                None if is_discard => device.discard(drive, bytes),
                None => device.zero(drive, bytes),
            }?;
            device.write_cache.count_guest_write();
            Ok(Step::Done)
        };
        self.device.with_pages(&step.bytes(), write).await
    }
}
