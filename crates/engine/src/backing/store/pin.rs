//! The pin that keeps the root under a disk's log from GC, when no claim of its own does. That is so for
//! a read-only or ephemeral disk, and for one that was rolled back and not saved since.

use std::sync::Arc;
use std::time::Duration;

use mica_format::node::Root;
use mica_store::map;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Result;
use crate::local::{Access, LocalDisk, SaveGuard, sleep_until_some};
use crate::pins::PinShare;
use crate::services::Services;

pub const RETRY_PAUSE: Duration = Duration::from_secs(60);
/// A timer stands still while the machine is suspended, so a day's wait is taken in steps.
pub const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

pub struct PinKeeper {
    local: Arc<LocalDisk>,
    share: Mutex<Option<Arc<PinShare>>>,
    changed: Notify,
}

impl PinKeeper {
    pub fn new(local: Arc<LocalDisk>) -> Self {
        let keeper = Self { local, share: Mutex::default(), changed: Notify::new() };
        keeper.reload();
        keeper
    }

    /// Takes a share of the pin in the disk's state, and gives up the one before.
    pub fn reload(&self) {
        let (state, pins) = (self.local.state.get(), &self.local.services.pins);
        let root = &state.base().contents.root;
        let share = state.pin.as_ref().map(|(origin, pin)| pins.share(origin, root, Some(pin)));
        let old = std::mem::replace(&mut *self.share.lock(), share);
        drop(old.map(|share| pins.release_on_drop(share)));
        self.changed.notify_one();
    }

    /// Renews the pin once a day. It never returns.
    pub async fn run(&self) {
        loop {
            let (share, mut due) = (self.share.lock().clone(), None);
            if let Some(share) = share {
                let renewed = self.renew(&share).await;
                // A writer's checkpoints report on the store.
                if self.local.lifecycle.access() != Access::Writer {
                    let error = renewed.as_ref().err();
                    *self.local.health.save_error.lock() =
                        error.map(|error| format!("its pin could not be renewed: {error}"));
                }
                due = Some(
                    tokio::time::Instant::now() + renewed.unwrap_or(RETRY_PAUSE).min(LONGEST_SLEEP),
                );
            }
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                () = sleep_until_some(due) => {}
            }
        }
    }

    /// Returns how long the pin needs no further renewal.
    async fn renew(&self, share: &Arc<PinShare>) -> Result<Duration> {
        let ((pin, left), state) = (share.renew_when_due().await?, &self.local.state);
        let origin = share.origin().clone();
        let is_stale =
            state.get().pin.as_ref().is_some_and(|(it, stored)| *it == origin && *stored != pin);
        if is_stale && self.share.lock().as_ref().is_some_and(|it| Arc::ptr_eq(it, share)) {
            let update = state.update(move |state| {
                state
                    .pin
                    .iter_mut()
                    .filter(|(it, _)| *it == origin)
                    .for_each(|it| it.1 = pin.clone());
            });
            update.await?;
        }
        Ok(left)
    }

    /// Makes sure that the store has the pin now.
    pub async fn ensure(&self) -> Result<()> {
        let Some(share) = self.share.lock().clone() else { return Ok(()) };
        let root = self.local.state.get().base().contents.root.clone();
        ensure_pinned(&self.local.services, &share, &root).await
    }

    /// As [`check_base`], for the root under the disk's log.
    pub async fn check_base(&self) -> Result<()> {
        let share = self.share.lock().clone();
        let root = self.local.state.get().base().contents.root.clone();
        check_base(&self.local.services, share.as_deref(), &root).await
    }

    pub async fn release(&self, _: &SaveGuard<'_>) {
        let share = self.share.lock().take();
        if let Some(share) = share {
            share.release().await;
        }
    }
}

/// Makes sure that the store still has `root`, before something is built on it.
pub async fn check_base(services: &Services, share: Option<&PinShare>, root: &Root) -> Result<()> {
    if let Some(share) = share {
        ensure_pinned(services, share, root).await?;
    }
    // The pin is no proof if an older copy of the bucket was put back.
    Ok(services.store.check_root(root).await?)
}

/// Makes sure that the store has the pin of `root`, and that it came in time.
async fn ensure_pinned(services: &Services, share: &PinShare, root: &Root) -> Result<()> {
    if !share.ensure().await?.0.is_late() {
        return Ok(());
    }
    let objects = map::rows(&*services.reader, root).await?;
    let missing = services.store.damaged_among(objects).await?.iter().map(|it| it.key()).min();
    missing.map_or(Ok(()), |key| Err(mica_store::Error::Missing(key).into()))
}
