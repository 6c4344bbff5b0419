//! A disk that lives on this node only, and how it becomes an ordinary one.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mica_format::record::Contents;
use mica_store::host::Work;
use mica_store::{Head, PackNumbers, Purpose, Store, Subject};

use super::Disk;
use super::ledger::sync_folder;
use crate::{Block, Error, Result};

const ANCHOR_DELAY: Duration = Duration::from_secs(1);

impl Disk {
    pub fn is_ephemeral(&self) -> bool {
        !self.is_read_only() && !self.packs.initialized() && self.device.is_none()
    }

    /// While the result lives, the writes of an ephemeral disk fail instead of waiting for room.
    /// A process cannot exit while its write waits, and so would keep the disk from being detached.
    pub fn fail_waiting_writes(&self) -> Option<impl Sized> {
        struct Impatient<'a>(&'a AtomicUsize);
        impl Drop for Impatient<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }
        self.is_ephemeral().then(|| {
            self.impatience.fetch_add(1, Relaxed);
            self.log.budget().room.notify_waiters();
            Impatient(&self.impatience)
        })
    }

    pub fn check_lasting(&self) -> Result<()> {
        if self.is_ephemeral() { Err(Error::Ephemeral(self.name.clone())) } else { Ok(()) }
    }

    /// Makes a new ephemeral disk survive a power cut.
    pub(super) async fn anchor(&self) -> Result<()> {
        if self.is_anchored.load(Relaxed) {
            return Ok(());
        }
        let (ledger, log, files, dir) =
            (self.ledger.clone(), self.log.clone(), self.node.files.clone(), self.dir.clone());
        let sync = move || {
            let ledger = ledger.lock();
            let synced = ledger.sync().and_then(|()| sync_folder(&*files, &dir));
            synced
                .inspect_err(|error| log.fail(format!("its state could not be written ({error})")))
                .map_err(Error::file(&dir))
        };
        self.store().host().run(Work::Blocking, sync).await?;
        self.is_anchored.store(true, Relaxed);
        Ok(())
    }

    pub(super) async fn anchor_soon(&self) {
        if !self.is_anchored.load(Relaxed) {
            tokio::time::sleep(ANCHOR_DELAY).await;
            // A detach must not erase the folder meanwhile. A failure shows in the status.
            let _turn = self.take_turn().await;
            if self.stopped.get().is_none() {
                let _ = self.anchor().await;
            }
        }
    }

    pub(super) async fn secure_pin(&self) -> Result<()> {
        let Some(share) = self.pin.lock().clone() else { return Ok(()) };
        Ok(share.secure().await.map(drop)?)
    }

    /// Gives an ephemeral disk its name in the store, and a claim. [`Self::sync`] then saves its writes.
    pub async fn persist(&self) -> Result<()> {
        let turn = self.take_turn().await;
        self.check_running()?;
        if !self.is_ephemeral() {
            return Ok(());
        }
        // The pin lasts until a commit has the same root, so a collector sees one or the other.
        self.secure_pin().await?;
        let (subject, holder) = (Subject::disk(&self.name), &self.node.holder);
        // The pin is no proof if an older copy of the bucket was put back.
        self.store().check_root(&self.head().contents.root).await?;
        let operation = self.node.journal.begin_on(&subject).await;
        let created = self.create_in_store(&operation.store, &subject).await?;
        let claim =
            operation.store.claim_at(&subject, holder, Purpose::Open, Some(&created)).await?;
        let (claim, head) = (claim.claim, claim.head.unwrap_or(created));
        let packs = PackNumbers::new(claim.writer(), self.state.lock().run);
        self.update(move |state| {
            (state.claim, state.head, state.pin, state.ephemeral) = (Some(claim), head, None, false)
        })
        .await?;
        operation.hand_over();
        self.health.lock().save_error = None;
        self.confirmed();
        self.log.move_to(&self.node.budget);
        let _ = self.packs.set(packs);
        self.log.dirtied.notify_one();
        self.give_up_pin(&turn).await;
        Ok(())
    }

    /// As it was before any write. An attempt that was cut short may have done that already.
    async fn create_in_store(&self, store: &Store, subject: &Subject) -> Result<Head> {
        let own = self.head().contents;
        let is_own = |found: &Contents| (found.uuid, &found.root) == (own.uuid, &own.root);
        match store.create(subject, &self.node.holder, own.clone(), None).await {
            Err(mica_store::Error::Exists(_)) => {
                let found = store.summary(subject).await?.head;
                if is_own(&found.contents) {
                    Ok(found)
                } else {
                    Err(Error::NameTaken(self.name.clone()))
                }
            }
            created => Ok(created?),
        }
    }
}
