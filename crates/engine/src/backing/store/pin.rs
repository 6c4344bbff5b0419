//! The pin by which a read-only or ephemeral disk keeps its commit from GC.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::Result;
use crate::local::{LocalDisk, SaveGuard};
use crate::pins::PinShare;

const RETRY_PAUSE: Duration = Duration::from_secs(60);
/// A timer stands still while the machine is suspended, so a day's wait is taken in steps.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

pub struct PinKeeper {
    local: Arc<LocalDisk>,
    share: Mutex<Option<Arc<PinShare>>>,
}

impl PinKeeper {
    pub fn new(local: Arc<LocalDisk>) -> Self {
        let root = local.head().contents.root;
        let pin = local.state.get().pin.clone();
        let share = pin.map(|(origin, pin)| local.services.pins.share(&origin, &root, Some(&pin)));
        Self { local, share: Mutex::new(share) }
    }

    /// Renews the pin once a day, until it is released.
    pub async fn run(&self) {
        while self.share.lock().is_some() {
            // The lock keeps a share that is being released from creating its pin again.
            let guard = self.local.save_lock.acquire_when_free().await;
            let Some(share) = self.share.lock().clone() else { return };
            let renewed = self.renew(&share).await;
            let error = renewed.as_ref().err();
            *self.local.health.save_error.lock() =
                error.map(|error| format!("its pin could not be renewed: {error}"));
            drop(guard);
            tokio::time::sleep(renewed.unwrap_or(RETRY_PAUSE).min(LONGEST_SLEEP)).await;
        }
    }

    /// Returns how long the pin needs no further renewal.
    async fn renew(&self, share: &PinShare) -> Result<Duration> {
        let ((pin, left), state) = (share.ensure().await?, &self.local.state);
        if state.get().pin.as_ref().is_some_and(|(_, stored)| *stored != pin) {
            state
                .update(|state| state.pin.as_mut().map_or((), |(_, stored)| *stored = pin))
                .await?;
        }
        Ok(left)
    }

    /// Makes sure that the store has the pin now.
    pub async fn ensure(&self) -> Result<()> {
        let Some(share) = self.share.lock().clone() else { return Ok(()) };
        Ok(share.ensure().await.map(drop)?)
    }

    pub async fn release(&self, _: &SaveGuard<'_>) {
        let share = self.share.lock().take();
        if let Some(share) = share {
            share.release().await;
        }
    }
}
