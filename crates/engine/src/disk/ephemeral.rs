//! A disk that lives on this node only, and how it becomes an ordinary one.

use mica_format::record::Contents;
use mica_store::{Head, PackNumbers, Purpose, Subject};

use super::Disk;
use crate::{Block, Error, Result};

impl Disk {
    pub fn is_ephemeral(&self) -> bool {
        !self.is_read_only() && !self.packs.initialized()
    }

    pub(super) fn check_lasting(&self) -> Result<()> {
        if self.is_ephemeral() { Err(Error::Ephemeral(self.name.clone())) } else { Ok(()) }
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
        let created = self.create_in_store(&subject).await?;
        let claim = self.store().claim_at(&subject, holder, Purpose::Open, Some(&created)).await?;
        let (claim, head) = (claim.claim, claim.head.unwrap_or(created));
        let packs = PackNumbers::new(claim.writer(), self.state.lock().run);
        self.update(move |state| {
            (state.claim, state.head, state.pin, state.ephemeral) = (Some(claim), head, None, false)
        })
        .await?;
        self.health.lock().save_error = None;
        self.confirmed();
        let _ = self.packs.set(packs);
        self.log.dirtied.notify_one();
        self.give_up_pin(&turn).await;
        Ok(())
    }

    /// As it was before any write. An attempt that was cut short may have done that already.
    async fn create_in_store(&self, subject: &Subject) -> Result<Head> {
        let (store, own) = (self.store(), self.head().contents);
        let is_own = |found: &Contents| (found.uuid, &found.root) == (own.uuid, &own.root);
        match store.create(subject, &self.node.holder, own.clone(), None).await {
            Err(exists @ mica_store::Error::Exists(_)) => {
                let found = store.summary(subject).await?.head;
                if is_own(&found.contents) { Ok(found) } else { Err(exists.into()) }
            }
            created => Ok(created?),
        }
    }
}
