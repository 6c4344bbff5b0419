//! Keeping a device's pages in the cache through an orderly restart.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;

use super::cached::CachedDevice;
use super::flusher::Flusher;
use super::locks::Lock;
use crate::cache::DeviceVersion;
use crate::local::LocalDisk;

/// A device that hangs must not keep the daemon from ending.
const PATIENCE: Duration = Duration::from_secs(2);
/// No stamp shows a write by another machine, so a longer absence is not trusted.
const MAX_ABSENCE_MS: u64 = 60_000;

/// Drops the pages that the last daemon has cached, unless it has handed them over and nobody has
/// written to the device since. `device` is `None` if it cannot be trusted in any case.
pub fn inherit_pages(local: &LocalDisk, device: Option<&Arc<CachedDevice>>) {
    let (cache, owner) = (&local.services.cache, local.cache_policy.owner);
    let is_unchanged = |then: DeviceVersion| {
        let absence_ms = local.services.store.host().wall_ms().abs_diff(then.time_ms);
        let stamp = device.and_then(|it| it.drive().ok()?.change_stamp());
        absence_ms <= MAX_ABSENCE_MS && stamp == Some(then.stamp)
    };
    if !cache.take_inherited(owner).is_some_and(is_unchanged) {
        cache.forget_owner(owner);
    }
}

#[derive(Default)]
pub struct Handover {
    /// After a handover, this locks all pages for as long as the process lasts.
    lock: Mutex<Option<Lock>>,
}

impl Handover {
    /// Stops all reads and writes of the device for good, and leaves its pages to the next daemon.
    pub async fn hand_over(&self, flusher: &Flusher) {
        let Flusher { local, device } = flusher;
        let hand_over = async {
            let lock = device.lock_all().await;
            *self.lock.lock() = Some(lock);
            // A flush that failed later would leave the device without pages that the cache has.
            flusher.flush().await.ok()?;
            let (services, owner) = (local.services.clone(), local.cache_policy.owner);
            let save = device.with_drive(move |_, drive| {
                let Some(stamp) = drive.change_stamp() else { return Ok(()) };
                let version = DeviceVersion { stamp, time_ms: services.store.host().wall_ms() };
                services.cache.hand_over(&*services.files, owner, version)
            });
            save.await.ok()
        };
        // Whatever fails here only makes the next daemon start without the pages.
        let _ = timeout(PATIENCE, hand_over).await;
    }
}
