//! Giving a disk and its history another name. `docs/design/ownership.md` explains the steps.

mod history;

use std::collections::HashSet;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use history::{CopiedPoint, NameHistory, Placement};
use mica_format::WriterId;
use mica_format::record::{Contents, Coverage, Holder, Record, RecordId, RecordKind};
use mica_format::rename::UnfinishedRename;

use crate::{Claim, Error, Head, Origin, Purpose, Result, Store, Subject, gc_lists};

const RECORDS_IN_FLIGHT: usize = 32;
/// A rename changes nothing that a guest could see.
const MAINTENANCE: Coverage = Coverage { log_sequence: 0, next_pack: 0, maintenance: true };

/// Each name comes with the handle that counts the holds on it.
pub struct Rename<'a> {
    pub old: &'a Subject,
    pub old_store: &'a Store,
    pub new: &'a Subject,
    pub new_store: &'a Store,
    pub holder: &'a Holder,
}

#[derive(Clone, Debug)]
pub struct Renamed {
    pub head: Head,
    /// This was added to the epoch of every restore point, because the new name had used theirs.
    pub epoch_shift: u64,
    /// Whether the old name keeps the history too, as that of a deleted disk.
    pub has_left_history: bool,
}

impl Renamed {
    fn earlier(head: Head) -> Self {
        Self { head, epoch_shift: 0, has_left_history: false }
    }
}

impl Rename<'_> {
    /// Renames a disk that nobody holds, if `allow` lets it, or finishes an earlier attempt.
    pub async fn run<E: From<Error>>(
        &self,
        allow: impl FnOnce(&Contents) -> Result<(), E>,
    ) -> Result<Renamed, E> {
        let Self { old, old_store, new, new_store, holder } = *self;
        let leftover = self.new_head().await?;
        if let Some(head) = &leftover
            && let Some(head) = Box::pin(self.finish_earlier(head)).await?
        {
            return Ok(Renamed::earlier(head));
        }
        let (mut claim, head) = old_store.claim_existing(old, holder, Purpose::Open).await?;
        if let Err(error) = allow(&head.contents) {
            return Err(claim.abandon(old_store, error).await);
        }
        let (sequence, kind) = (claim.next_sequence(), RecordKind::Tombstone);
        let tombstone = RecordId { epoch: claim.epoch(), sequence, writer: claim.writer(), kind };
        let copy = async {
            let history = NameHistory::read(old_store, old).await?;
            let copied = self.copy(&history, &head, tombstone, leftover.as_ref()).await?;
            Ok::<_, Error>((history, copied))
        };
        let (history, (marked, epoch_shift)) = match Box::pin(copy).await {
            Ok(copied) => copied,
            Err(error) => return Err(claim.abandon(old_store, error).await.into()),
        };
        let has_left_history = history.has_to_stay(old_store.host().wall_ms());
        if !has_left_history {
            claim.follow(history.before(head.contents.uuid), None);
        }
        claim.finish(&old_store.patient(), None, MAINTENANCE).await?;
        let finished = new_store.finish_rename(new, marked).await?;
        let head = finished.ok_or_else(|| Error::Fenced(old.clone()))?;
        Ok(Renamed { head, epoch_shift, has_left_history })
    }

    async fn new_head(&self) -> Result<Option<Head>> {
        match self.new_store.summary(self.new).await {
            Err(Error::NotFound(_)) => Ok(None),
            summary => Ok(Some(summary?.head)),
        }
    }

    /// The new name has this `head`. It returns `None` if an earlier attempt has to begin again.
    async fn finish_earlier(&self, head: &Head) -> Result<Option<Head>> {
        let Self { old, old_store, new, new_store, .. } = *self;
        if UnfinishedRename::of(&head.contents).is_some_and(|it| it.old_name == old.name) {
            return new_store.finish_rename(new, head.id).await;
        }
        if old_store.listing(old).await?.live_state().is_some() {
            return Err(Error::Exists(new.clone()));
        }
        match NameHistory::read(old_store, old).await?.last_disk() == Some(head.contents.uuid) {
            true => Ok(Some(head.clone())),
            false => Err(Error::NotFound(old.clone())),
        }
    }

    /// Puts the disk and its history under the new name, where nobody can write to it yet. It
    /// returns the marked commit, and the shift of the epochs.
    async fn copy(
        &self,
        history: &NameHistory,
        head: &Head,
        tombstone: RecordId,
        leftover: Option<&Head>,
    ) -> Result<(RecordId, u64)> {
        let Self { old, new, new_store: store, .. } = *self;
        if leftover.is_some_and(|it| it.contents.uuid != head.contents.uuid) {
            return Err(Error::Exists(new.clone()));
        }
        let occupied = NameHistory::read(store, new).await?;
        let placement = occupied.place(history.points_up_to(old, head)?, head.contents.uuid);
        let mut claim = self.claim_above(&placement, &occupied, leftover).await?;
        let origin = Origin { subject: old.clone(), id: head.id };
        if let Err(error) = claim.protect_root(store, &head.contents, &origin).await {
            return Err(claim.abandon(store, error).await);
        }
        let (copies, mut contents) = (placement.copies(claim.writer()), head.contents.clone());
        let (old_name, began_ms) = (old.name.clone(), store.host().wall_ms());
        let pending_records = copies.len() as u64;
        UnfinishedRename { old_name, tombstone, began_ms, pending_records }.mark(&mut contents);
        claim.follow(Some(copies[0].id), Some(placement.id_of(head.same_since, claim.writer())));
        let marked = store.release(claim, contents, MAINTENANCE).await?.id;
        self.write_history(marked, copies).await?;
        match store.listing(new).await?.state() == Some(marked) {
            true => Ok((marked, placement.shift)),
            false => Err(Error::Contended(new.clone())),
        }
    }

    /// Claims the new name in an epoch above all those of the history.
    async fn claim_above(
        &self,
        placement: &Placement,
        occupied: &NameHistory,
        leftover: Option<&Head>,
    ) -> Result<Claim> {
        let Self { new, new_store: store, holder, .. } = *self;
        // A claim takes the epoch after the highest that it sees, and a withdrawal has no other effect.
        let (epoch, writer) = (placement.top_epoch(), WriterId(store.host().random()));
        let floor = RecordId { epoch, sequence: u64::MAX, writer, kind: RecordKind::Withdrawal };
        store.client.put(&new.key(&floor), Default::default()).await?;
        let purpose = if leftover.is_some() { Purpose::Delete } else { Purpose::Create };
        let claim = store.claim_at(new, holder, purpose, leftover).await?.claim;
        let known: HashSet<_> = occupied.records.listing.0.iter().chain([&floor]).collect();
        let is_intruder = |id: &RecordId| id.epoch <= epoch && !known.contains(id);
        let error = match store.all_records(new).await {
            Ok(now) if !now.listing.0.iter().any(is_intruder) => return Ok(claim),
            Ok(_) => Error::Contended(new.clone()),
            Err(error) => error,
        };
        Err(claim.abandon(store, error).await)
    }

    /// Writes the restore points below the `marked` commit. GC may be dropping their originals, so
    /// each first gets a pending record, which keeps its root until the mark is removed.
    async fn write_history(&self, marked: RecordId, mut copies: Vec<CopiedPoint>) -> Result<()> {
        let pending = (marked.sequence + 1..).zip(&copies).map(|(sequence, copy)| {
            (RecordId { sequence, kind: RecordKind::Pending, ..marked }, copy.record.clone())
        });
        self.put_all(pending.collect()).await?;
        let remaining: HashSet<_> =
            self.old_store.all_records(self.old).await?.listing.0.into_iter().collect();
        // A collector publishes its list before it deletes, so the list is read second.
        let dropped = gc_lists::dropped(self.old_store).await?;
        copies.retain(|it| remaining.contains(&it.origin) && !dropped.has(self.old, &it.origin));
        self.put_all(copies.into_iter().map(|copy| (copy.id, copy.record)).collect()).await
    }

    async fn put_all(&self, records: Vec<(RecordId, Record)>) -> Result<()> {
        let store = self.new_store.patient();
        let put = |(id, record)| Claim::put_record(&store, self.new, id, record).boxed();
        let puts: Vec<_> = records.into_iter().map(put).collect();
        stream::iter(puts).buffer_unordered(RECORDS_IN_FLIGHT).try_collect().await
    }
}
