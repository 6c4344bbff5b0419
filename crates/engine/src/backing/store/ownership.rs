//! Whether this node still owns the disk, and fencing the disk once it does not.

use std::sync::Arc;
use std::time::Duration;

use mica_store::{Claim, PackNumbers, Recovery};
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, sleep, sleep_until};

use super::gate::FlushGate;
use super::pin::PinKeeper;
use crate::cache::CacheHold;
use crate::local::{LocalDisk, Phase};
use crate::{Error, Event, Result};

/// A replaced owner has to stop within a minute, and this leaves time for the check itself.
const CHECK_EVERY: Duration = Duration::from_secs(40);
const RETRY_PAUSE: Duration = Duration::from_secs(5);

pub struct Ownership {
    pub local: Arc<LocalDisk>,
    pub gate: Arc<FlushGate>,
    pub pin: PinKeeper,
    /// This is set once the disk has a claim.
    packs: SetOnce<PackNumbers>,
    /// When the store last showed this node as the owner. A restart or a failure clears it.
    confirmed_at: Mutex<Option<Instant>>,
    /// This is set from when the store is found to have lost the last commit until the detach.
    pub cache_hold: Mutex<Option<CacheHold>>,
    /// This is notified after each checkpoint.
    pub checkpointed: Notify,
}

impl Ownership {
    pub fn new(local: Arc<LocalDisk>) -> Self {
        let (packs, confirmed_at, cache_hold) = Default::default();
        let gate = Arc::new(FlushGate::new(local.clone()));
        let ownership = Self {
            pin: PinKeeper::new(local.clone()),
            local,
            gate,
            packs,
            confirmed_at,
            cache_hold,
            checkpointed: Notify::new(),
        };
        ownership.adopt_claim();
        ownership
    }

    /// Starts to act on the claim in the disk's state, if there is one.
    pub fn adopt_claim(&self) {
        let state = self.local.state.get();
        if let Some(claim) = &state.claim {
            let _ = self.packs.set(PackNumbers::new(claim.writer(), state.run));
        }
    }

    pub fn claim(&self) -> Result<Claim> {
        self.local.state.get().claim.clone().ok_or_else(|| Error::ReadOnly(self.local.name.clone()))
    }

    pub fn packs(&self) -> Result<PackNumbers> {
        self.packs.get().cloned().ok_or_else(|| Error::ReadOnly(self.local.name.clone()))
    }

    pub fn confirmed_at(&self) -> Option<Instant> {
        *self.confirmed_at.lock()
    }

    pub fn mark_confirmed(&self) {
        *self.confirmed_at.lock() = Some(Instant::now());
    }

    pub fn mark_unconfirmed(&self) {
        *self.confirmed_at.lock() = None;
    }

    /// Checks ownership from time to time while the disk has I/O, and once after a restart.
    pub async fn run(&self) {
        self.packs.wait().await;
        let (lifecycle, mut checked_at) = (&self.local.lifecycle, self.confirmed_at());
        while lifecycle.phase() == Phase::Serving {
            if let Some(at) = checked_at {
                lifecycle.until_used().await;
                sleep_until(at + CHECK_EVERY).await;
                // A commit checks ownership too.
                let confirmed_at = self.confirmed_at();
                if confirmed_at > checked_at {
                    checked_at = confirmed_at;
                    continue;
                }
            }
            lifecycle.set_used(false);
            let began = Instant::now();
            if self.check().await.is_ok() {
                checked_at = Some(began);
            } else {
                lifecycle.set_used(true);
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Stops the disk if the store shows that it was taken over, or has lost its last commit.
    pub async fn check(&self) -> Result<()> {
        let (Ok(claim), Phase::Serving) = (self.claim(), self.local.lifecycle.phase()) else {
            return Ok(());
        };
        // A commit may have been sent meanwhile, so the record is compared with the current claim.
        let is_own = |record| {
            let state = self.local.state.get();
            state.claim.as_ref().is_some_and(|it| it.accounts_for(&record, state.prepared.as_ref()))
        };
        match claim.newest_record(&self.local.services.store).await {
            Ok(newest) if newest.is_some_and(is_own) => {}
            Ok(_) => self.fence().await,
            Err(mica_store::Error::Moved { .. }) => self.stop_after_restore().await,
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Fails if the store has lost this writer's last record. A commit on top of that would
    /// replace a whole older disk with one that lacks objects.
    pub async fn check_last_record(&self) -> Result<()> {
        let (claim, store) = (self.claim()?, self.local.services.store.patient());
        self.local.preemptible(claim.check_last_record(&store)).await
    }

    /// Fails unless the store has the pinned root that the log applies to, and keeps it.
    pub async fn check_base(&self) -> Result<()> {
        self.pin.check_base().await
    }

    pub async fn recovery(&self) -> Result<Recovery> {
        if self.local.lifecycle.phase() != Phase::Fenced {
            return Ok(Recovery::None);
        }
        if self.gate.has_only_committed_flushes() {
            return Ok(Recovery::Complete);
        }
        Ok(self.claim()?.recovery(&self.local.services.store).await?)
    }

    /// Shows the outcome of an exchange with the store in the status. If the disk was taken over,
    /// or the store has lost its last commit, this stops the disk.
    pub async fn record_outcome(&self, outcome: Result<()>) -> Result<()> {
        match outcome {
            // Nothing is wrong with a checkpoint that was preempted.
            Err(Error::Leaving(_)) => return outcome,
            Err(Error::Store(mica_store::Error::Fenced(_))) => self.fence().await,
            Err(Error::Store(mica_store::Error::Moved { .. })) => self.stop_after_restore().await,
            _ => return self.local.record_save(outcome.inspect_err(|_| self.mark_unconfirmed())),
        }
        *self.local.health.save_error.lock() = None;
        self.local.lifecycle.check_running()
    }

    /// As [`Self::record_outcome`], for a commit that is no checkpoint. Its success says nothing about
    /// checkpoints, so it leaves their error in the status.
    pub async fn record_failure(&self, outcome: Result<()>) -> Result<()> {
        if outcome.is_err() { self.record_outcome(outcome).await } else { outcome }
    }

    /// Stops the disk for good, and keeps its log.
    async fn fence(&self) {
        let local = &self.local;
        if local.lifecycle.fence() {
            local.log.set_paused(true);
            self.gate.close();
            tracing::error!(
                "disk \"{}\" now belongs to another node, and has stopped here",
                local.name
            );
            local.announce(Event::Fenced);
            // If this fails, the next daemon finds it out again from the store.
            let _ = local.state.update(|state| state.is_fenced = true).await;
        }
    }

    /// The state does not record this, so a restart goes on once the store has the commit again.
    async fn stop_after_restore(&self) {
        *self.cache_hold.lock() = Some(self.local.services.cache.hold());
        let _ = self.local.sync_log().await;
        self.mark_unconfirmed();
        self.local.log.fail(format!(
            "the store has lost its last commit, {}, as when an older copy of the bucket is put back. Only this node's cache has that commit's data, and it evicts nothing until the disk is detached",
            self.local.head().id.point()
        ));
        self.gate.close();
    }
}
