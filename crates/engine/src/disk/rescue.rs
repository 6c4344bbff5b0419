//! Turning the log of a fenced, failed or ephemeral disk into a new disk.

use std::collections::BTreeSet;

use mica_format::record::{Contents, Coverage};
use mica_store::{Claim, Head, Origin, PackNumbers, Purpose, Subject, map};

use super::{Disk, Stop};
use crate::compact::{Compactor, Policy, Step};
use crate::{Error, Result};

impl Disk {
    /// Creates `subject` as this disk was here when it was fenced, and then detaches this one.
    /// Of a log that has failed it takes what is left, and the log stays. An ephemeral disk goes on.
    pub(crate) async fn rescue(&self, subject: &Subject, new: Contents) -> Result<Head> {
        let _turn = self.take_turn().await;
        let stays = self.log.failure().is_some() || self.is_ephemeral();
        if !(stays || self.stopped.get() == Some(&Stop::Fenced)) || self.is_detached() {
            return Err(Error::NotFenced(self.name.clone()));
        }
        let operation = self.node.journal.begin_on(subject).await;
        let store = &operation.store;
        let mut claim = store.claim(subject, &self.node.holder, Purpose::Create).await?.claim;
        let contents = match self.stage_rescue(&mut claim, new).await {
            Ok(contents) => contents,
            Err(error) => return Err(claim.abandon(store, error).await),
        };
        let head = store.release(claim, contents, Coverage::default()).await?;
        if stays { Ok(head) } else { self.erase().await.map(|()| head) }
    }

    async fn stage_rescue(&self, claim: &mut Claim, new: Contents) -> Result<Contents> {
        let packs = PackNumbers::new(claim.writer(), 0);
        let base = match self.borrow_base(claim).await {
            // Unless it is fenced, the disk's own commit is gone only if the store has lost it.
            Err(Error::Store(error)) if error.is_collected() && self.log.failure().is_some() => {
                self.upload_base_again(packs.clone()).await?
            }
            borrowed => borrowed?,
        };
        let (frozen, here) = (self.log.freeze(), self.description());
        let root = self.stage(&frozen, base.contents.root, packs, here.root.size_bytes).await?;
        let parent = Some(format!("disk:{}@{}", self.name, base.id.point()));
        Ok(Contents { uuid: new.uuid, created_ms: new.created_ms, parent, root, ..here })
    }

    /// The last commit, with whatever the store lacks of it uploaded again from the cache.
    async fn upload_base_again(&self, packs: PackNumbers) -> Result<Head> {
        let (store, base, mut head) = (self.store(), &self.node.base, self.head());
        let root = &head.contents.root;
        let rows = map::rows(&**base, root).await?;
        let mut lacking: BTreeSet<_> = store.hurt_among(rows).await?.into_iter().collect();
        // The table does not list the objects that hold its own nodes.
        let table = map::nodes_under(&**base, root.table.into_iter().collect()).await?;
        lacking.extend(table.iter().map(|node| node.object));
        let compactor = Compactor { store, base, policy: Policy::THOROUGH };
        head.contents.root = compactor.stage(&Step::Vacate(lacking), root, packs).await?;
        Ok(head)
    }

    /// The log lies on the last commit that counted, and just as well on one that was noted after
    /// it. GC keeps whichever of the two the new owner started from.
    async fn borrow_base(&self, claim: &mut Claim) -> Result<Head> {
        let state = self.state.lock().clone();
        if state.ephemeral {
            return self.secure_pin().await.map(|()| state.head);
        }
        let noted = state.noted.and_then(|noted| Head::of(noted.id, noted.record));
        let subject = Subject::disk(&self.name);
        for base in [Some(state.head), noted].into_iter().flatten() {
            match claim
                .borrow(
                    self.store(),
                    &base.contents,
                    &Origin { subject: subject.clone(), id: base.id },
                )
                .await
            {
                Err(error) if error.is_collected() => {}
                borrowed => return Ok(borrowed.map(|()| base)?),
            }
        }
        Err(mica_store::Error::Collected(subject).into())
    }
}
