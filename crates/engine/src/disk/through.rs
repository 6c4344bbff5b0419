//! Writes and flushes that wait for the backing.

use std::io;
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::sleep;

use super::Disk;
use crate::base::part;
use crate::cache::{Keep, Place};
use crate::device::strokes::MAX_ZEROS_BYTES;
use crate::device::{Device, Identity, refusal};
use crate::files::Drive;
use crate::stats::Count;
use crate::{Change, Error, FlushDone, IoError, Result};

const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// Misses that lie closer are read from a device as one.
const MAX_GAP_BYTES: u64 = 256 << 10;

const LOST_WRITES: &str =
    "it failed a flush, and may have lost writes that the guest had not flushed yet";

/// What became of one step of a write to a device.
enum Step {
    Written,
    /// The disk is being detached.
    Paused,
    /// The fingerprint has come to cover it, so it has to go through the log.
    Fingerprinted,
}

impl Disk {
    pub fn is_on_device(&self) -> bool {
        self.device.is_some()
    }

    pub(super) fn device_error(&self, device: &Device) -> impl Fn(io::Error) -> Error {
        move |cause| refusal(&self.name, &device.path, cause)
    }

    /// Fills these `ranges` of the disk into `buffer`, which starts at `offset`.
    pub(super) async fn read_device(
        &self,
        device: &Arc<Device>,
        ranges: &[Range<u64>],
        offset: u64,
        buffer: &mut [u8],
        place: Place,
    ) -> Result<()> {
        let groups: Vec<_> = ranges.chunk_by(|a, b| b.start - a.end <= MAX_GAP_BYTES).collect();
        let mut reads = Vec::new();
        for group in &groups {
            reads.push(device.read(group[0].start..group[group.len() - 1].end, place));
        }
        let read = try_join_all(reads).await.map_err(self.device_error(device))?;
        for (group, (start, mut pages)) in groups.into_iter().zip(read) {
            group.iter().for_each(|range| {
                part(buffer, offset, range).copy_from_slice(part(&mut pages, start, range))
            });
        }
        Ok(())
    }

    /// Whether the policies send a write past the log of a device.
    pub(super) fn bypasses_log(&self, change: &Change) -> bool {
        self.device.as_ref().is_some_and(|device| {
            self.mode().waits()
                || self.is_turned_away(change)
                || (change.is_discard && device.can_discard)
        })
    }

    fn is_turned_away(&self, change: &Change) -> bool {
        change.data.is_some()
            && (self.classify(&change.bytes(), true).keep == Keep::No
                || self.is_cut_off(&change.bytes(), true))
    }

    /// Whether a write may go straight to the device. The log would shadow one that it has older
    /// data for, and only cleaning keeps the fingerprint in step.
    pub(super) fn can_bypass_log(&self, device: &Device, bytes: Range<u64>) -> bool {
        !device.is_fingerprinted(&bytes)
            && self.log.plan(bytes, 2).0.iter().all(|it| it.piece.is_none())
    }

    /// Returns whether the data went past the cache too, or `None` if it has to go through the log.
    pub(super) async fn write_device(
        &self,
        device: &Arc<Device>,
        mut change: Change<'_>,
    ) -> Result<Option<bool>, IoError> {
        let place = match change.data {
            Some(_) if !self.is_turned_away(&change) => self.place_written(&change.bytes()),
            _ => Place { keep: Keep::No, ..self.classify(&change.bytes(), true) },
        };
        self.counters.add(place.class, Count::BackingWrittenBytes, change.data_bytes());
        while change.len > 0 {
            let (step, rest) = change.split_at(change.len.min(MAX_ZEROS_BYTES));
            let (bytes, data, log) =
                (step.bytes(), step.data.map(<[u8]>::to_vec), self.log.clone());
            let is_discard = step.is_discard && device.can_discard;
            // A detach and a sampling change these conditions, and then wait for every lock that
            // was taken before.
            let write = move |device: &Device, drive: &dyn Drive| {
                match data {
                    _ if log.is_paused() => return Ok(Step::Paused),
                    _ if device.is_fingerprinted(&bytes) && !log.is_retired() => {
                        return Ok(Step::Fingerprinted);
                    }
                    Some(data) => device.write(drive, bytes.start, &data, &[(bytes, place)]),
                    None if is_discard => device.discard(drive, bytes),
                    None => device.zero(drive, bytes),
                }?;
                device.write_cache.note_guest_write();
                Ok(Step::Written)
            };
            let failed_flushes = device.write_cache.failed_flushes();
            match device.with_pages(&step.bytes(), write).await {
                Ok(Step::Written) if device.write_cache.failed_flushes() == failed_flushes => {
                    change = rest
                }
                // A flush failed meanwhile and may have dropped it, so it is written again.
                Ok(Step::Written) => {}
                Ok(Step::Fingerprinted) => return Ok(None),
                Ok(Step::Paused) => {
                    sleep(RETRY_PAUSE).await;
                    self.check_running().map_err(|_| IoError::Failed)?;
                }
                Err(cause) => {
                    self.report_damage(format!(
                        "a write at offset {} failed: {}",
                        step.offset,
                        self.device_error(device)(cause)
                    ));
                    return Err(IoError::Failed);
                }
            }
        }
        Ok(Some(place.keep == Keep::No))
    }

    /// Flushes the device. If that may have lost a guest's writes, the state says so on return.
    pub(super) async fn flush_device(&self, device: &Arc<Device>) -> Result<()> {
        let flushed = device.flush().await.map_err(self.device_error(device));
        self.record_loss(device).await;
        flushed
    }

    /// Notes in the state whether a loss is yet to be reported, since a guest outlives a restart.
    async fn record_loss(&self, device: &Arc<Device>) {
        let is_unreported = device.write_cache.has_unreported_loss();
        if is_unreported {
            self.report_damage(
                self.device_error(device)(io::Error::other(LOST_WRITES)).to_string(),
            );
        }
        let noted = self.state.lock().device.as_ref().map(|it| it.has_unreported_loss);
        if noted != Some(is_unreported) {
            let device = device.clone();
            let note = move |it: &mut Identity| {
                it.has_unreported_loss = device.write_cache.has_unreported_loss()
            };
            // If the SSD fails as well, that shows in the status.
            let _ = self.update_identity(note).await;
        }
    }

    pub(super) fn check_no_lost_writes(&self) -> Result<()> {
        match self.device.as_ref().filter(|device| device.write_cache.has_unreported_loss()) {
            Some(device) => Err(self.device_error(device)(io::Error::other(format!(
                "{LOST_WRITES}. The guest's next flush fails for that. If the guest is gone, run `mica disk detach {} --discard`, which saves all else, and check the filesystem",
                self.name
            )))),
            None => Ok(()),
        }
    }

    /// Whether a flush has to wait for more than the log.
    pub(super) fn flush_needs_backing(&self) -> bool {
        let write_cache = self.device.as_ref().map(|device| &device.write_cache);
        write_cache.is_some_and(|it| it.has_unflushed_writes() || it.has_unreported_loss())
            || self.flush_needs_save()
    }

    fn flush_needs_save(&self) -> bool {
        self.mode().waits() && !self.is_ephemeral() && self.log.unsaved().since.is_some()
    }

    pub(super) fn flush_to_backing(&self, done: FlushDone) {
        let mut flushes = self.flushes.lock();
        match &mut *flushes {
            Some(waiting) => waiting.push(done),
            None => return done(Err(IoError::Failed)),
        }
        self.flush_wanted.notify_one();
    }

    /// Flushes that wait together share one commit.
    pub(super) async fn keep_flushing(&self) {
        loop {
            self.flush_wanted.notified().await;
            let count = self.flushes.lock().as_ref().map_or(0, Vec::len);
            let outcome = if count > 0 { self.reach_backing().await } else { continue };
            let served: Vec<_> =
                self.flushes.lock().iter_mut().flat_map(|waiting| waiting.drain(..count)).collect();
            if let Err(error) = &outcome {
                // The status names rot for as long as it lasts.
                if !matches!(error, Error::Unreadable { .. }) {
                    self.report_damage(format!("a flush failed: {error}"));
                }
                self.counters.add(0, Count::WriteErrors, 1);
            }
            served.into_iter().for_each(|done| done(outcome.clone().map_err(|_| IoError::Failed)));
            if let Some(device) = &self.device {
                self.record_loss(device).await;
            }
        }
    }

    /// Waits as a flush does, but leaves a loss of other writes for the guest's own flush to report.
    pub(super) async fn until_on_backing(&self) -> Result<(), IoError> {
        let (done, outcome) = tokio::sync::oneshot::channel();
        self.flush_to_backing(Box::new(move |outcome| _ = done.send(outcome)));
        outcome.await.unwrap_or(Err(IoError::Failed))
    }

    /// For when the disk is gone.
    pub(super) fn fail_flushes(&self) {
        take(&mut *self.flushes.lock())
            .into_iter()
            .flatten()
            .for_each(|done| done(Err(IoError::Failed)));
    }

    /// Waits for as long as the store is down.
    async fn reach_backing(&self) -> Result<()> {
        while self.flush_needs_save() {
            match self.save_all().await {
                Ok(_) => return Ok(()),
                Err(error) if self.device.is_some() || self.check_running().is_err() => {
                    return Err(error);
                }
                Err(_) => sleep(self.store().host().jitter(RETRY_PAUSE)).await,
            }
        }
        if let Some(device) = &self.device
            && device.write_cache.has_unflushed_writes()
        {
            self.flush_device(device).await?;
        }
        self.sync_log().await
    }
}
