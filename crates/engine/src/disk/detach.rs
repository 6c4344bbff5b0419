//! Letting go of a disk.

use std::time::Duration;

use mica_format::record::{RecordId, RecordKind};
use mica_store::bucket::BucketError;
use mica_store::host::Work;

use super::checkpoint::Turn;
use super::{Disk, Stop, ledger};
use crate::{Error, Event, Result};

/// How long a detach that is done waits for the boot profile to be saved.
const PROFILE_PATIENCE: Duration = Duration::from_secs(30);

impl Disk {
    /// Saves everything, releases the disk and deletes its files. Returns its last commit.
    /// `discard` drops what is unsaved instead.
    ///
    /// After an error the disk serves I/O again if [`Self::check_running`] says so.
    pub async fn detach(&self, discard: bool) -> Result<RecordId> {
        let turn = self.take_turn().await;
        self.log.set_paused(true);
        // An edit that began before the pause ends first, and so is in the last commit.
        let ledger = self.ledger.clone();
        self.store().host().run(Work::Blocking, move || drop(ledger.lock())).await;
        let detached = self.leave(&turn, discard).await;
        if self.stopped.get().is_none() {
            self.log.set_paused(false);
            self.log.budget().room.notify_waiters();
        }
        if detached.is_ok() && !discard {
            self.end_boot(PROFILE_PATIENCE).await;
        }
        detached
    }

    pub fn is_detached(&self) -> bool {
        *self.gone.borrow()
    }

    pub(super) async fn leave(&self, turn: &Turn<'_>, discard: bool) -> Result<RecordId> {
        if self.is_detached() {
            return Ok(self.head().id);
        }
        let mut is_on_its_device = false;
        if let Some(device) = &self.device {
            device.settle().await;
            if discard {
                self.save_around_rot(device, turn).await?;
            } else if self.stopped.get().is_none() {
                self.save(turn).await?;
                self.check_no_lost_writes()?;
                is_on_its_device = true;
            }
        }
        if self.packs.initialized() && self.stopped.get() != Some(&Stop::Fenced) {
            match self.release(turn, discard).await {
                Ok(()) | Err(Error::Fenced { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        if !discard
            && self.stopped.get() == Some(&Stop::Fenced)
            && self.log.unsaved().since.is_some()
        {
            self.check_running()?;
        }
        match self.erase().await {
            // The device is not to wait for a broken SSD.
            Err(error) if is_on_its_device => {
                tracing::warn!("{error}");
                self.depart();
            }
            erased => erased?,
        }
        self.give_up_pin(turn).await;
        Ok(self.head().id)
    }

    async fn release(&self, turn: &Turn<'_>, discard: bool) -> Result<()> {
        if self.stopped.get().is_none() {
            if !discard {
                self.save(turn).await?;
            }
            // Finds out while the disk can still go on whether the store is there.
            self.health.lock().confirmed = None;
            match self.catch_up(turn).await {
                Err(Error::Store(error)) if discard && is_gone(&error) => return Ok(()),
                caught_up => self.settle(caught_up).await?,
            }
            self.note(turn, RecordKind::Release, self.head().contents, None).await?;
            let _ = self.stopped.set(Stop::Leaving);
            self.log.dirtied.notify_one();
        }
        match self.send_release().await {
            // Whoever came next started from this disk's last commit, or from this very release.
            Err(Error::Store(mica_store::Error::Fenced(_))) => Ok(()),
            Err(Error::Store(error)) if discard && is_gone(&error) => Ok(()),
            outcome => self.settle(outcome).await,
        }
    }

    async fn send_release(&self) -> Result<()> {
        let Some(noted) = self.state.lock().noted.clone() else { return Ok(()) };
        let mut claim = self.claim()?;
        if self.health.lock().confirmed.is_none() {
            claim.confirm(self.store(), Some(&noted)).await?;
        }
        claim.send(&self.store().patient(), &noted).await?;
        self.state.lock().head.id = noted.id;
        Ok(())
    }

    pub(super) async fn erase(&self) -> Result<()> {
        let _ = self.stopped.set(Stop::Leaving);
        // If the SSD cannot take this, erasing still leaves no log without its state.
        let _ = self.update(|state| state.detached = true).await;
        let (log, files, dir) = (self.log.clone(), self.node.files.clone(), self.dir.clone());
        let erase = move || {
            log.forget();
            ledger::erase(&*files, &dir).map_err(Error::file(&dir))
        };
        let erased = self.store().host().run(Work::Blocking, erase).await;
        if let Some(device) = &self.device {
            device.close().await;
        }
        erased.map(|()| self.depart())
    }

    fn depart(&self) {
        self.gone.send_replace(true);
        self.node.announce(&self.name, Event::Detached);
    }
}

/// Whether the store that gave the claim is gone, so that nobody can be told of a release.
fn is_gone(error: &mica_store::Error) -> bool {
    use mica_store::Error::{Bucket, Moved, NoStore, OtherStore};
    matches!(
        error,
        Moved { .. } | NoStore(_) | OtherStore(_) | Bucket { cause: BucketError::NoBucket, .. }
    )
}
