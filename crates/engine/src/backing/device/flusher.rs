//! Flushing the device, and making sure that someone hears of the writes that a failed flush lost.

use std::sync::Arc;

use mica_block::{FlushDone, IoError};

use super::cached::CachedDevice;
use super::fault::Fault;
use super::state::{read_state, update_state};
use super::write_cache::Listener;
use crate::Result;
use crate::local::LocalDisk;

#[derive(Clone)]
pub struct Flusher {
    pub local: Arc<LocalDisk>,
    pub device: Arc<CachedDevice>,
}

impl Flusher {
    /// If the flush may have lost a guest's writes, the state records that before this returns.
    pub async fn flush(&self) -> Result<()> {
        let flushed = self.device.flush().await.map_err(|cause| self.device.error(cause));
        self.record_loss().await;
        flushed
    }

    /// Records in the state whether a loss is yet to be reported, since a guest outlives a restart.
    pub async fn record_loss(&self) {
        let loss = self.check_no_lost_writes().err();
        loss.iter().for_each(|loss| self.local.health.report_damage(loss.to_string()));
        let is_pending = self.device.write_cache.has_unconfirmed_loss();
        if read_state(&self.local, |it| it.has_unreported_loss) != is_pending {
            let device = self.device.clone();
            let record = update_state(&self.local, move |it| {
                it.has_unreported_loss = device.write_cache.has_unconfirmed_loss()
            });
            // If the SSD fails as well, that shows in the status.
            let _ = record.await;
        }
    }

    pub fn check_no_lost_writes(&self) -> Result<()> {
        let has_loss = self.device.write_cache.has_unreported_loss();
        if has_loss { Err(self.device.error(Fault::LostWrites)) } else { Ok(()) }
    }

    /// Fails once if the guest has not been told of a loss, since the guest may be gone.
    pub fn report_loss_to_detach(&self) -> Result<()> {
        let write_cache = &self.device.write_cache;
        let is_news = write_cache.answer(write_cache.ask(Listener::Detach));
        if is_news { Err(self.device.error(Fault::LostWrites)) } else { Ok(()) }
    }

    /// Makes a guest's flush fail if an earlier flush may have lost the writes that it covers.
    pub fn reporting_loss(&self, done: FlushDone, is_for_fua: bool) -> FlushDone {
        let listener = if is_for_fua { Listener::Fua } else { Listener::Flush };
        let (device, question) = (self.device.clone(), self.device.write_cache.ask(listener));
        Box::new(move |outcome| match device.write_cache.answer(question) {
            true => done(Err(IoError::Failed)),
            false => done(outcome),
        })
    }
}
