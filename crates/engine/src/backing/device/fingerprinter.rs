//! Checking a device's fingerprint when it is opened, and keeping it up to date from then on.

use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::fingerprint::{self, RegionData};
use super::flusher::Flusher;
use super::layout;
use super::state::{read_state, update_state};
use crate::local::{LocalDisk, SaveGuard};
use crate::log::Frozen;
use crate::state::DeviceState;
use crate::{Error, Result};

const POLL: Duration = Duration::from_secs(1);
/// Sampling takes a hard disk about half a second, so it is done at most this often.
const PAUSE: Duration = Duration::from_secs(15);
/// A device that hangs must not keep the daemon from ending.
const LAST_SAMPLE_WAIT: Duration = Duration::from_secs(5);

pub struct Fingerprinter {
    flusher: Flusher,
    /// No write to these regions may bypass the log.
    regions: Mutex<Vec<Range<u64>>>,
    /// What the regions in the disk's state durably hold, if that is known.
    data: Mutex<Option<RegionData>>,
}

impl Fingerprinter {
    /// Refuses a device that has changed, and otherwise records its fingerprint. It waits for the
    /// device and for the SSD.
    pub fn open(flusher: Flusher, mut state: DeviceState, is_resumed: bool) -> Result<Self> {
        let Flusher { local, device } = &flusher;
        let failed = |cause| device.error::<std::io::Error>(cause);
        let drive = device.drive().map_err(failed)?;
        let regions = |state: &DeviceState| regions_of(state, device.size_bytes);
        let read = |state: &DeviceState| RegionData::read(&*drive, &regions(state)).map_err(failed);
        let store = |new: &DeviceState| {
            local.state.update_blocking(|state| {
                state.device = Some(new.clone());
                Ok(())
            })
        };
        let mut found = read(&state)?;
        check_unchanged(local, &state, &found)?;
        // What was just read may still be lost to a power cut, if the last daemon wrote it.
        if let Err(cause) = drive.sync() {
            state.has_unreported_loss |= is_resumed && !state.read_only;
            return store(&state).and(Err(failed(cause)));
        }
        let volumes = layout::volume_starts(&*drive);
        if volumes != state.volumes {
            state.volumes = volumes;
            found = read(&state)?;
        }
        state.fingerprints = vec![found.fingerprint()];
        state.node = Some(local.services.holder.node);
        store(&state)?;
        Ok(Self { regions: regions(&state).into(), data: Some(found).into(), flusher })
    }

    pub fn covers(&self, bytes: &Range<u64>) -> bool {
        self.regions.lock().iter().any(|it| it.start < bytes.end && bytes.start < it.end)
    }

    /// The start of `bytes`, up to where a fingerprinted region begins or ends.
    pub fn up_to_region_edge(&self, bytes: Range<u64>) -> Range<u64> {
        let regions = self.regions.lock();
        let edges = regions.iter().flat_map(|it| [it.start, it.end]);
        bytes.start..edges.filter(|&edge| edge > bytes.start).fold(bytes.end, u64::min)
    }

    fn stored_regions(&self) -> Vec<Range<u64>> {
        read_state(&self.flusher.local, |it| regions_of(it, self.flusher.device.size_bytes))
    }

    /// Records the fingerprint that cleaning `frozen` will leave, beside the present one. It
    /// returns the future data of the regions, and those of their ranges that the log cannot read.
    pub async fn begin_round(&self, frozen: &Frozen<'_>) -> Result<(RegionData, Vec<Range<u64>>)> {
        let (local, known) = (&self.flusher.local, self.data.lock().take());
        let before = match known {
            Some(known) => known,
            None => self.read_regions(self.stored_regions()).await?,
        };
        let changes = before.changes(frozen);
        let ((after, unreadable), before) =
            local.services.blocking(move || (before.with(&changes), before)).await;
        if after != before {
            let both = vec![before.fingerprint(), after.fingerprint()];
            update_state(local, |it| it.fingerprints = both).await?;
        }
        Ok((after, unreadable))
    }

    /// Records in one write that the device has the log up to `covered`, and that its regions hold
    /// `data`. The samples are dropped, since the log no longer overwrites them.
    pub async fn end_round(&self, mut data: RegionData, covered: u64) -> Result<()> {
        let local = &self.flusher.local;
        data.drop_samples(read_state(local, |it| it.samples.len()));
        let fingerprint = data.fingerprint();
        let record = local.state.update(move |state| {
            state.covered = covered;
            if let Some(device) = &mut state.device {
                (device.samples, device.fingerprints) = (Vec::new(), vec![fingerprint]);
            }
        });
        record.await?;
        self.adopt(self.stored_regions(), data);
        Ok(())
    }

    fn adopt(&self, regions: Vec<Range<u64>>, data: RegionData) {
        *self.regions.lock() = regions;
        *self.data.lock() = Some(data);
    }

    /// Samples soon after the disk becomes dirty, and again whenever its dirty data has doubled.
    pub async fn run(&self) {
        let (local, mut sampled_bytes) = (&self.flusher.local, 0);
        loop {
            sleep(POLL).await;
            let has_samples = read_state(local, |it| !it.samples.is_empty());
            let unsaved_bytes = local.log.unsaved().bytes;
            if unsaved_bytes == 0 || (has_samples && unsaved_bytes < 2 * sampled_bytes) {
                continue;
            }
            let guard = local.save_lock.acquire_when_free().await;
            // If the device fails, the last fingerprint stays valid, and cleaning reports the error.
            if self.sample(&guard).await.is_ok() {
                sampled_bytes = unsaved_bytes;
            }
            drop(guard);
            sleep(PAUSE).await;
        }
    }

    /// Samples once more, unless a round of cleaning is under way.
    pub async fn prepare_for_restart(&self) {
        let local = &self.flusher.local;
        if let Some(guard) = local.save_lock.try_acquire() {
            let _ = timeout(LAST_SAMPLE_WAIT, self.sample(&guard)).await;
        }
        if local.log.is_disabled() {
            // Writes have changed the device without updating the fingerprint. If that cannot be
            // cleared either, the next daemon takes the device for changed, and stops the disk.
            let _ = update_state(local, |it| it.fingerprints.clear()).await;
        }
    }

    async fn sample(&self, _: &SaveGuard<'_>) -> Result<()> {
        let Flusher { local, device } = &self.flusher;
        local.lifecycle.check_running()?;
        if !local.log.is_dirty() {
            return Ok(());
        }
        let (log, size_bytes) = (local.log.clone(), device.size_bytes);
        let drive = device.drive().map_err(|cause| device.error(cause))?;
        let choose = move || {
            let dirty: Vec<_> = log.dirty_parts(size_bytes).map(|part| part.bytes).collect();
            (layout::volume_starts(&*drive), fingerprint::choose_samples(&dirty))
        };
        let (volumes, samples) = local.services.blocking(choose).await;
        let regions = fingerprint::regions(size_bytes, &volumes, &samples);
        // The old regions stay protected until the state has the new ones.
        self.regions.lock().extend(regions.clone());
        self.data.lock().take();
        device.until_idle().await;
        let data = self.read_regions(regions.clone()).await?;
        let fingerprints = vec![data.fingerprint()];
        update_state(local, move |it| {
            (it.volumes, it.samples, it.fingerprints) = (volumes, samples, fingerprints)
        })
        .await?;
        self.adopt(regions, data);
        Ok(())
    }

    /// Flushes the device first, so that no power cut can undo what is read.
    async fn read_regions(&self, regions: Vec<Range<u64>>) -> Result<RegionData> {
        self.flusher.flush().await?;
        let device = &self.flusher.device;
        let read = device.with_drive(move |_, drive| RegionData::read(drive, &regions));
        read.await.map_err(|cause| device.error(cause))
    }
}

fn regions_of(state: &DeviceState, size_bytes: u64) -> Vec<Range<u64>> {
    fingerprint::regions(size_bytes, &state.volumes, &state.samples)
}

/// Refuses a device that the log may no longer apply to. That matters even if nothing is unsaved:
/// a guest may be going on from what it has read, and it may be another device altogether.
fn check_unchanged(local: &LocalDisk, state: &DeviceState, found: &RegionData) -> Result<()> {
    let (DeviceState { path, fingerprints: known, .. }, log) = (state, &local.log);
    let is_copy = state.node.is_some_and(|last| last != local.services.holder.node);
    let causes = [
        log.failure().map(str::to_owned),
        (!found.is_among(known))
            .then(|| format!("someone else has written to {path}, or it is another device")),
        is_copy.then(|| {
            format!("this root is a copy, and the original may have written to {path} since")
        }),
    ];
    let causes: Vec<_> = causes.into_iter().flatten().collect();
    if causes.is_empty() || state.accepts_anything() {
        return Ok(());
    }
    let unsaved_bytes =
        Some(log.unsaved().bytes).filter(|&bytes| bytes > 0 || log.failure().is_some());
    Err(Error::Diverged { name: local.name.clone(), cause: causes.join("; "), unsaved_bytes })
}
