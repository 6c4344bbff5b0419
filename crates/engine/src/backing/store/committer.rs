//! Sending a disk's records. Each is prepared on the SSD first, so that a restart can finish it.

use std::time::Duration;

use mica_format::mirror::Session;
use mica_format::record::{Contents, Coverage, RecordKind};
use mica_store::{Commit, PreparedCommit, Subject};

use super::caching::Adoption;
use super::gate::Protection;
use super::ownership::Ownership;
use crate::local::{LocalDisk, SaveGuard};
use crate::{Event, Result};

/// After this long without a check, GC may have deleted the records that would show a takeover.
const TRUST_CLAIM_FOR: Duration = Duration::from_secs(24 * 3600);

/// The instant at which a checkpoint froze the log.
pub struct Cut {
    pub log_sequence: u64,
    pub time_ms: u64,
    pub adoption: Option<Adoption>,
}

/// One exists only while the save lock is held, so a disk's records go out one at a time.
pub struct Committer<'a> {
    local: &'a LocalDisk,
    ownership: &'a Ownership,
}

impl<'a> Committer<'a> {
    pub fn new(local: &'a LocalDisk, ownership: &'a Ownership, _: &'a SaveGuard<'_>) -> Self {
        Self { local, ownership }
    }

    /// After a restart or a failure, checks ownership and finishes a prepared commit. A checkpoint
    /// begins with this, so that it freezes and encodes nothing while the store is down.
    pub async fn catch_up(&self) -> Result<()> {
        let prepared = self.local.state.get().prepared.clone();
        if self.ownership.confirmed_at().is_none_or(|at| at.elapsed() >= TRUST_CLAIM_FOR) {
            let (claim, store) = (self.ownership.claim()?, &self.local.services.store);
            self.local.preemptible(claim.confirm(store, prepared.as_ref())).await?;
            self.ownership.mark_confirmed();
        }
        match prepared.filter(|prepared| prepared.id.kind.keeps_hold()) {
            Some(prepared) => {
                self.send_commit(&prepared).await.map(|it| self.local.log.release(&it))
            }
            None => Ok(()),
        }
    }

    /// Commits `contents`, and releases the log up to `cut`. A commit without a cut is maintenance,
    /// such as compaction, and covers no more of the log than the last one.
    pub async fn commit(&self, contents: Contents, cut: Option<Cut>) -> Result<()> {
        let next_pack = self.ownership.packs()?.next_unused();
        let prepared = self.prepare(RecordKind::Commit, contents, cut.as_ref(), next_pack).await?;
        match (self.send_commit(&prepared).await, cut.and_then(|cut| cut.adoption)) {
            (sent, None) => self.local.log.release(&sent?),
            (Ok(commit), Some(adoption)) => adoption.finish(self.local, commit).await,
            (Err(error), Some(adoption)) => {
                adoption.give_up(&self.local.services).await;
                return Err(error);
            }
        }
        Ok(())
    }

    /// Commits the same root again, to name another mirror or none. A checkpoint may be uploading
    /// meanwhile, with packs from `next_pack` on.
    pub async fn change_mirror(&self, next_pack: u64) -> Result<()> {
        let prepared =
            self.prepare(RecordKind::Commit, self.local.head().contents, None, next_pack);
        self.send_commit(&prepared.await?).await.map(drop)
    }

    pub async fn prepare_release(&self) -> Result<()> {
        let next_pack = self.ownership.packs()?.next_unused();
        self.prepare(RecordKind::Release, self.local.head().contents, None, next_pack)
            .await
            .map(drop)
    }

    async fn prepare(
        &self,
        kind: RecordKind,
        contents: Contents,
        cut: Option<&Cut>,
        next_pack: u64,
    ) -> Result<PreparedCommit> {
        let (store, state) = (&self.local.services.store, &self.local.state);
        let log_sequence = cut.map_or_else(|| state.get().covered, |cut| cut.log_sequence);
        let time_ms = cut.map_or_else(|| store.host().wall_ms(), |cut| cut.time_ms);
        let coverage = Coverage { log_sequence, next_pack, maintenance: cut.is_none() };
        store.open().await?;
        let claim = self.ownership.claim()?;
        let session = match kind.keeps_hold() {
            true => self.choose_mirror(&contents, log_sequence, claim.next_sequence()).await,
            false => None,
        };
        let prepared =
            claim.prepare_mirrored(store, kind, Some(contents), coverage, time_ms, session);
        let kept = prepared.clone();
        state.update(move |state| state.prepared = Some(kept)).await?;
        Ok(prepared)
    }

    /// Returns the session for the record number `record`, which has the log up to `covered`. By
    /// then, every flush so far is safe under that record, and later ones will wait until they are.
    async fn choose_mirror(
        &self,
        contents: &Contents,
        covered: u64,
        record: u64,
    ) -> Option<Session> {
        loop {
            let (protection, feed) = self.ownership.gate.propose(contents, covered);
            let Protection::Mirror(session) = protection else { return None };
            let Some(feed) = feed else { return Some(session) };
            // If the session ends first, the gate will propose something else.
            if feed.sync(self.local.log.last_sequence(), Some(record)).await {
                return Some(session);
            }
        }
    }

    /// The caller releases the log.
    async fn send_commit(&self, prepared: &PreparedCommit) -> Result<Commit> {
        let (local, mut claim) = (self.local, self.ownership.claim()?);
        let send = async {
            self.store_deferred_pins(prepared).await?;
            claim.commit(&local.services.store.patient(), prepared).await
        };
        let commit = local.preemptible(send).await?;
        self.ownership.mark_confirmed();
        let (head, covered) = (commit.head().clone(), commit.log_sequence());
        let had_pin = local.state.get().pin.is_some();
        let record = local.state.update(move |state| {
            (state.claim, state.head, state.prepared) = (Some(claim), head, None);
            // A rollback may have come after the commit was prepared.
            state.covered = state.covered.max(covered);
            if state.layer.take_if(|layer| layer.sequence <= covered).is_some() {
                state.pin = None;
            }
        });
        record.await?;
        if had_pin {
            self.ownership.pin.reload();
        }
        self.ownership.gate.reload();
        local.announce(Event::Committed(Some(commit.head().id.point())));
        Ok(commit)
    }

    /// The claim keeps only the disk's last commit from GC, and snapshots may lie on that. A snapshot
    /// that is taken from now on lies on `prepared` instead.
    async fn store_deferred_pins(&self, prepared: &PreparedCommit) -> mica_store::Result<()> {
        self.local.services.pins.store_deferred(&Subject::disk(&self.local.name), prepared.id).await
    }

    /// Sends the release or the hand-over that is prepared.
    pub async fn send_release(&self) -> Result<()> {
        let Some(prepared) = self.local.state.get().prepared.clone() else { return Ok(()) };
        let (store, mut claim) = (&self.local.services.store, self.ownership.claim()?);
        if self.ownership.confirmed_at().is_none() && prepared.is_hand_over() {
            // A rival's claim may yet be withdrawn, so only a newer commit makes the record needless.
            if claim
                .newest_record(store)
                .await?
                .is_none_or(|it| it.sequence >= prepared.id.sequence)
            {
                return Ok(());
            }
        } else if self.ownership.confirmed_at().is_none() {
            claim.confirm(store, Some(&prepared)).await?;
        }
        self.store_deferred_pins(&prepared).await?;
        claim.send(&store.patient(), &prepared).await?;
        self.local.state.get().head.id = prepared.id;
        Ok(())
    }
}
