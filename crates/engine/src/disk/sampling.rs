//! Keeping a device's fingerprint in step with its layout, and with what the log would overwrite.

use std::sync::Arc;
use std::time::Duration;

use mica_store::host::Work;
use tokio::time::{sleep, timeout};

use super::Disk;
use super::checkpoint::Turn;
use crate::Result;
use crate::device::fingerprint::{self, RegionData};
use crate::device::{Device, layout};

const POLL: Duration = Duration::from_secs(1);
/// Sampling takes a hard disk about half a second.
const PAUSE: Duration = Duration::from_secs(15);
/// A device that hangs must not keep the daemon from ending.
const LAST_SAMPLE_PATIENCE: Duration = Duration::from_secs(5);

impl Disk {
    /// Samples soon after the disk becomes dirty, and again whenever its dirty data has doubled.
    pub(super) async fn keep_sampling(&self) {
        let Some(device) = &self.device else { return };
        let mut sampled_bytes = 0;
        loop {
            sleep(POLL).await;
            let has_samples = self.identity().is_some_and(|it| !it.samples.is_empty());
            let unsaved_bytes = self.log.unsaved().bytes;
            if unsaved_bytes == 0 || (has_samples && unsaved_bytes < 2 * sampled_bytes) {
                continue;
            }
            // It waits for a round of cleaning without hurrying it, as `take_turn` would.
            let turn = self.turn.lock().await;
            // If the device fails, the last fingerprint stays valid, and cleaning reports the error.
            if self.sample(device, &turn).await.is_ok() {
                sampled_bytes = unsaved_bytes;
            }
            drop(turn);
            sleep(PAUSE).await;
        }
    }

    /// Samples for a daemon that is about to end, unless a round of cleaning is under way.
    pub(super) async fn sample_once_more(&self) {
        if let (Some(device), Ok(turn)) = (&self.device, self.turn.try_lock()) {
            let _ = timeout(LAST_SAMPLE_PATIENCE, self.sample(device, &turn)).await;
        }
    }

    async fn sample(&self, device: &Arc<Device>, _: &Turn<'_>) -> Result<()> {
        self.check_running()?;
        if self.log.unsaved().since.is_none() {
            return Ok(());
        }
        let (log, drive) = (self.log.clone(), device.drive().map_err(self.device_error(device))?);
        let size_bytes = device.size_bytes;
        let choose = move || {
            let dirty: Vec<_> = log.dirty_parts(size_bytes).map(|part| part.bytes).collect();
            (layout::volume_starts(&*drive), fingerprint::choose_samples(&dirty))
        };
        let (volumes, samples) = self.store().host().run(Work::Blocking, choose).await;
        let regions = fingerprint::regions(size_bytes, &volumes, &samples);
        // The old regions count until the state has the new ones.
        device.fingerprinted.lock().extend(regions.clone());
        device.region_data.lock().take();
        device.settle().await;
        let data = self.read_regions(device, regions.clone()).await?;
        let fingerprints = vec![data.fingerprint()];
        self.update_identity(move |it| {
            (it.volumes, it.samples, it.fingerprints) = (volumes, samples, fingerprints)
        })
        .await?;
        (*device.fingerprinted.lock(), *device.region_data.lock()) = (regions, Some(data));
        Ok(())
    }

    /// Flushes the device first, so that no power cut can undo what is read.
    pub(super) async fn read_regions(
        &self,
        device: &Arc<Device>,
        regions: Vec<std::ops::Range<u64>>,
    ) -> Result<RegionData> {
        self.flush_device(device).await?;
        let read = device.with_drive(move |_, drive| RegionData::read(drive, &regions));
        read.await.map_err(self.device_error(device))
    }
}
