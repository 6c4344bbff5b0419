//! A slow local device as a disk's backing. Cleaning moves the log onto it.
//!
//! Three rules keep it right:
//!
//! - Whoever reads or writes the device locks those pages, and updates the cache before unlocking.
//! - A write bypasses the log only if the log has nothing older for its bytes.
//! - The log releases a round only after the device has flushed it, and the state records that.

mod cached;
mod catalog;
mod cleaner;
mod corruption;
mod fault;
mod fingerprint;
mod fingerprinter;
mod flusher;
mod layout;
mod locks;
mod pacing;
mod restart;
mod round;
mod state;
mod write_cache;
mod write_plan;
mod writer;

use std::ops::Range;
use std::sync::Arc;

use cached::CachedDevice;
pub use catalog::DeviceCatalog;
pub use catalog::check_edit;
use cleaner::Cleaner;
use fingerprinter::Fingerprinter;
use flusher::Flusher;
use mica_block::{Change, FlushDone, IoError};
use mica_format::Name;
use mica_format::node::Root;
use mica_format::record::Contents;
use restart::Handover;
use writer::DeviceWriter;

use super::types::Written;
use crate::cache::{FRAME_BYTES, FoundPages, Placement};
use crate::files::Wait;
use crate::local::{Access, BackingProperties, Direction, FlushQueue, LocalDisk, Phase, SaveGuard};
use crate::policy::Mode;
use crate::settings::Edit;
use crate::state::DeviceState;
use crate::{Error, Result};

/// [`Backing`](super::Backing) says what each method does.
pub struct DeviceBacking {
    local: Arc<LocalDisk>,
    catalog: Arc<DeviceCatalog>,
    device: Arc<CachedDevice>,
    flusher: Flusher,
    fingerprinter: Arc<Fingerprinter>,
    cleaner: Cleaner,
    writer: DeviceWriter,
    handover: Handover,
}

impl DeviceBacking {
    pub fn properties(state: &DeviceState, log_epoch: u64) -> BackingProperties {
        BackingProperties {
            access: if state.read_only { Access::Reader } else { Access::Writer },
            default_mode: Mode::WriteThrough,
            // This is random for each attach, since the device may change while it is detached.
            cache_owner: log_epoch,
            reads_ahead: false,
            log_is_optional: true,
            accepts_missing_entries: state.accepts_anything(),
        }
    }

    pub fn open(
        local: &Arc<LocalDisk>,
        catalog: &Arc<DeviceCatalog>,
        state: DeviceState,
    ) -> Result<Self> {
        let unsaved_bytes = local.log.unsaved().bytes;
        let is_resumed = unsaved_bytes > 0 || !state.accepts_anything();
        let with_unsaved = |error| match error {
            Error::Device { name, path, cause, .. } => {
                Error::Device { name, path, cause, unsaved_bytes }
            }
            other => other,
        };
        let is_fingerprinted = !state.accepts_anything();
        let opened = CachedDevice::open(local, &state, is_resumed).and_then(|device| {
            let flusher = Flusher { local: local.clone(), device };
            Ok((Arc::new(Fingerprinter::open(flusher.clone(), state, is_resumed)?), flusher))
        });
        let checked = opened.as_ref().ok().filter(|_| is_fingerprinted);
        restart::inherit_pages(local, checked.map(|(_, flusher)| &flusher.device));
        let (fingerprinter, flusher) = opened.map_err(with_unsaved)?;
        let device = flusher.device.clone();
        let cleaner = Cleaner::new(flusher.clone(), fingerprinter.clone());
        let writer = DeviceWriter {
            local: local.clone(),
            device: device.clone(),
            fingerprinter: fingerprinter.clone(),
            corruption: cleaner.corruption.clone(),
        };
        let (local, catalog) = (local.clone(), catalog.clone());
        let handover = Handover::default();
        Ok(Self { local, catalog, device, flusher, fingerprinter, cleaner, writer, handover })
    }

    pub fn name(&self) -> &Name {
        &self.local.name
    }

    pub async fn run(&self) {
        let serve_flushes = async {
            loop {
                self.local.serve_flushes(self.flush()).await;
                self.flusher.record_loss().await;
            }
        };
        tokio::join!(biased; self.cleaner.run(), serve_flushes, self.fingerprinter.run());
    }

    pub fn is_behind(&self) -> bool {
        self.local.health.has_save_error() || self.device.write_cache.has_unreported_loss()
    }

    pub fn sector_bytes(&self) -> u64 {
        self.device.sector_bytes
    }

    pub fn read_cached(&self, _: &Root, offset: u64, into: &mut [u8], wait: Wait) -> bool {
        self.local.settings.mode() != Mode::PassThrough
            && self.device.read_cached(offset, into, wait)
    }

    pub fn locate(&self, _: &Root, bytes: Range<u64>, found: &mut FoundPages) -> bool {
        self.local.settings.mode() != Mode::PassThrough && self.device.locate(bytes, found)
    }

    pub fn miss_unit_bytes(&self) -> u64 {
        FRAME_BYTES
    }

    pub async fn read(
        &self,
        misses: &[Range<u64>],
        offset: u64,
        buffer: &mut [u8],
        place: Placement,
    ) -> Result<()> {
        let read = self.device.read_ranges(misses, offset, buffer, place);
        read.await.map_err(|cause| self.device.error(cause))
    }

    pub fn after_read(&self) {
        self.cleaner.count_request();
    }

    pub fn cached_bytes(&self, bytes: Range<u64>) -> u64 {
        self.device.cached_bytes(bytes)
    }

    pub fn bypasses_log(&self, change: &Change) -> bool {
        self.writer.bypasses_log(change)
    }

    pub async fn write(&self, change: Change<'_>) -> Result<Written, IoError> {
        self.writer.write(change).await
    }

    pub fn after_write(&self, request: &Range<u64>) {
        self.cleaner.count_request();
        self.local.cache_policy.track_stream(request, Direction::Write);
    }

    pub fn begin_flush(&self, done: FlushDone, is_for_fua: bool) -> FlushDone {
        self.flusher.reporting_loss(done, is_for_fua)
    }

    pub fn repeat_flush_error(&self) {
        self.device.write_cache.report_again();
    }

    pub fn reported_losses(&self) -> u64 {
        self.device.write_cache.reports()
    }

    pub fn flushes(&self) -> &FlushQueue {
        &self.local.flushes
    }

    pub fn must_flush(&self) -> bool {
        let write_cache = &self.device.write_cache;
        write_cache.has_unflushed_writes()
            || write_cache.has_unconfirmed_loss()
            || self.local.flush_needs_save()
    }

    async fn flush(&self) -> Result<()> {
        if self.local.flush_needs_save() {
            return self.cleaner.save(&self.local.save_lock.acquire().await).await;
        }
        if self.device.write_cache.has_unflushed_writes() {
            self.flusher.flush().await?;
        }
        self.local.sync_log().await
    }

    pub async fn sync(&self, guard: &SaveGuard<'_>) -> Result<()> {
        self.cleaner.save(guard).await?;
        self.flusher.check_no_lost_writes()
    }

    pub fn check_edit(&self, edit: &Edit) -> Result<()> {
        catalog::check_edit(self.name(), edit)
    }

    pub fn record_edit(&self, description: &Contents) -> Result<()> {
        self.catalog.set_description(self.name(), description)
    }

    pub async fn prepare_for_restart(&self) {
        self.fingerprinter.prepare_for_restart().await;
    }

    pub async fn hand_over(&self) {
        self.handover.hand_over(&self.flusher).await;
    }

    pub async fn shut_down(&self) {
        // The next daemon flushes the device too.
        let _ = self.flusher.flush().await;
    }

    pub async fn detach(&self, guard: &SaveGuard<'_>, discard: bool) -> Result<()> {
        self.device.until_idle().await;
        let saves_all = !discard && self.local.lifecycle.phase() == Phase::Serving;
        if saves_all {
            self.cleaner.save(guard).await?;
            self.flusher.report_loss_to_detach()?;
        } else if discard {
            self.cleaner.save_what_is_left(guard).await?;
        }
        let erased = self.local.erase(guard).await;
        self.device.close().await;
        match erased {
            // The device has everything, so it need not wait for a broken SSD.
            Err(error) if saves_all => tracing::warn!("{error}"),
            erased => erased?,
        }
        self.local.finish_detach();
        Ok(())
    }
}
