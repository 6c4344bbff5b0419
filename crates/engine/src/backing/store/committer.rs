//! Sending a disk's records. Each is prepared on the SSD first, so that a restart can finish it.

use std::time::Duration;

use mica_format::group;
use mica_format::mirror::Session;
use mica_format::record::{Contents, Coverage, RecordKind};
use mica_store::{Claim, Commit, CutRecord, PreparedCommit, Subject};

use super::caching::Adoption;
use super::gate::Protection;
use super::ownership::Ownership;
use crate::local::{LocalDisk, SaveGuard};
use crate::{Event, Result};

/// After this long without a check, GC may have deleted the records that would show a takeover.
const TRUST_CLAIM_FOR: Duration = Duration::from_secs(24 * 3600);

/// The instant at which a checkpoint froze the log.
pub struct FrozenAt {
    pub log_sequence: u64,
    pub time_ms: u64,
    pub adoption: Option<Adoption>,
}

/// A commit that counts, but that the disk's state does not have yet.
pub struct Sent {
    claim: Claim,
    commit: Commit,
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
                Box::pin(self.finish_cut(&prepared)).await?;
                self.send_commit(&prepared).await.map(|it| self.local.log.release(&it))
            }
            None => Ok(()),
        }
    }

    /// Sends the records of the other members first. This disk's next record would otherwise hide the
    /// only one that leads to them.
    async fn finish_cut(&self, prepared: &PreparedCommit) -> Result<()> {
        if prepared.cut().is_empty() {
            return Ok(());
        }
        let (store, disk) = (self.local.services.store.patient(), Subject::disk(&self.local.name));
        let finish = async {
            self.store_deferred_pins(prepared).await?;
            store.finish_cut_of(&disk, prepared).await
        };
        self.local.preemptible(finish).await
    }

    /// Commits `contents`, and releases the log up to `cut`. A commit without a cut is maintenance,
    /// such as compaction, and covers no more of the log than the last one.
    pub async fn commit(&self, contents: Contents, cut: Option<FrozenAt>) -> Result<()> {
        let next_pack = self.ownership.packs()?.next_unused();
        let prepared = self.prepare(RecordKind::Commit, contents, cut.as_ref(), next_pack).await?;
        self.release_log(self.send_commit(&prepared).await, cut).await
    }

    /// Drops the frozen writes if their commit was `sent`.
    pub async fn release_log(&self, sent: Result<Commit>, cut: Option<FrozenAt>) -> Result<()> {
        match (sent, cut.and_then(|cut| cut.adoption)) {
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
    /// meanwhile, with packs from `next_pack` on. The disk must have had that root at `time_ms`.
    pub async fn change_mirror(&self, next_pack: u64, time_ms: u64) -> Result<()> {
        let coverage = self.coverage(None, next_pack);
        let prepared =
            self.prepare_at(RecordKind::Commit, self.local.head().contents, coverage, time_ms);
        self.send_commit(&prepared.await?).await.map(drop)
    }

    pub async fn prepare_release(&self) -> Result<()> {
        let next_pack = self.ownership.packs()?.next_unused();
        self.prepare(RecordKind::Release, self.local.head().contents, None, next_pack)
            .await
            .map(drop)
    }

    fn coverage(&self, cut: Option<&FrozenAt>, next_pack: u64) -> Coverage {
        let log_sequence =
            cut.map_or_else(|| self.local.state.get().covered, |cut| cut.log_sequence);
        Coverage { log_sequence, next_pack, maintenance: cut.is_none() }
    }

    async fn prepare(
        &self,
        kind: RecordKind,
        contents: Contents,
        cut: Option<&FrozenAt>,
        next_pack: u64,
    ) -> Result<PreparedCommit> {
        let now_ms = || self.local.services.store.host().wall_ms();
        let time_ms = cut.map_or_else(now_ms, |cut| cut.time_ms);
        self.prepare_at(kind, contents, self.coverage(cut, next_pack), time_ms).await
    }

    async fn prepare_at(
        &self,
        kind: RecordKind,
        contents: Contents,
        coverage: Coverage,
        time_ms: u64,
    ) -> Result<PreparedCommit> {
        let store = &self.local.services.store;
        store.open().await?;
        let (claim, covered) = (self.ownership.claim()?, coverage.log_sequence);
        let session = match kind.keeps_hold() {
            true => self.choose_mirror(&contents, covered, claim.next_sequence()).await,
            false => None,
        };
        let prepared =
            claim.prepare_mirrored(store, kind, Some(contents), coverage, time_ms, session);
        self.save(prepared.clone()).await.map(|()| prepared)
    }

    /// Prepares this member's part of its group's cut.
    pub async fn prepare_for_cut(&self, contents: Contents, cut: &FrozenAt) -> Result<CutRecord> {
        let (store, claim) = (&self.local.services.store, self.ownership.claim()?);
        let coverage = self.coverage(Some(cut), self.ownership.packs()?.next_unused());
        store.open().await?;
        let session = self.choose_mirror(&contents, cut.log_sequence, claim.next_sequence()).await;
        Ok(claim.prepare_for_cut(
            store,
            RecordKind::Commit,
            contents,
            coverage,
            cut.time_ms,
            session,
        ))
    }

    pub async fn save(&self, prepared: PreparedCommit) -> Result<()> {
        self.local.state.update(move |state| state.prepared = Some(prepared)).await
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
        self.record(self.send(prepared).await?).await
    }

    pub async fn send(&self, prepared: &PreparedCommit) -> Result<Sent> {
        let (local, mut claim) = (self.local, self.ownership.claim()?);
        let send = async {
            self.store_deferred_pins(prepared).await?;
            claim.commit(&local.services.store.patient(), prepared).await
        };
        let commit = local.preemptible(send).await?;
        self.ownership.mark_confirmed();
        Ok(Sent { claim, commit })
    }

    /// Makes the commit the disk's last one. The caller releases the log.
    pub async fn record(&self, Sent { claim, commit }: Sent) -> Result<Commit> {
        let (local, head, covered) = (self.local, commit.head().clone(), commit.log_sequence());
        let is_of_group = [&head, &local.head()].iter().any(|it| group::is_member(&it.contents));
        let had_pin = local.state.get().pin.is_some();
        let record = local.state.update(move |state| {
            // A change to a group takes effect with its commit, and not before, as an edit does.
            if is_of_group {
                group::copy_settings(&head.contents, &mut state.description);
            }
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
        if is_of_group {
            local.apply_description();
        }
        self.ownership.gate.reload();
        local.announce(Event::Committed(Some(commit.head().id.point())));
        Ok(commit)
    }

    /// The claim keeps only the disk's last commit from GC, and snapshots may lie on that. A snapshot
    /// that is taken from now on lies on `prepared` instead.
    async fn store_deferred_pins(&self, prepared: &PreparedCommit) -> mica_store::Result<()> {
        let own = (self.local.name.clone(), prepared.id);
        // Whoever finds one record of a cut may send the others.
        for (disk, id) in prepared.cut().iter().filter(|it| **it != own).chain([&own]) {
            self.local.services.pins.store_deferred(&Subject::disk(disk), *id).await?;
        }
        Ok(())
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
