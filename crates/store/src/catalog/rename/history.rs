//! A disk's restore points, and the numbers that they get under a new name.

use std::collections::HashSet;

use mica_format::record::{Record, RecordId, RecordKind};
use mica_format::rename::without_mark;
use mica_format::{Id, WriterId};

use crate::catalog::{ListedRecords, StoredCommit};
use crate::gc_lists::WEEK;
use crate::{Error, Head, Result, Store, Subject};

/// All that the store has under one name. Everything is ordered from new to old.
pub struct NameHistory {
    pub records: ListedRecords,
    commits: Vec<StoredCommit>,
    has_damage: bool,
}

/// The restore points of a disk, and where they go.
pub struct Placement {
    /// There is at least one, and the newest comes first.
    points: Vec<StoredCommit>,
    /// This is added to each epoch.
    pub shift: u64,
    /// The commit that the oldest point follows.
    base: Option<RecordId>,
}

fn uuid_of(commit: &StoredCommit) -> Option<Id> {
    commit.record.contents.as_ref().map(|contents| contents.uuid)
}

impl NameHistory {
    pub async fn read(store: &Store, subject: &Subject) -> Result<Self> {
        let records = store.all_records(subject).await?;
        let (commits, damaged) = store.commits(subject, &records.listing, &records.stamps).await?;
        Ok(Self { records, commits, has_damage: !damaged.is_empty() })
    }

    fn chain(&self) -> impl Iterator<Item = &StoredCommit> {
        self.commits.iter().filter(|commit| !commit.void)
    }

    /// Returns the disk that had the name last, even if its commits are void by now.
    pub fn last_disk(&self) -> Option<Id> {
        self.commits.iter().find_map(uuid_of)
    }

    /// Returns the restore points of the disk up to `head`, which is the first of them.
    pub fn points_up_to(&self, subject: &Subject, head: &Head) -> Result<Vec<StoredCommit>> {
        let own = self.chain().filter(|commit| uuid_of(commit) == Some(head.contents.uuid));
        let points: Vec<_> = own.skip_while(|commit| commit.id != head.id).cloned().collect();
        for point in &points {
            point.features.check_write().map_err(Error::format(&subject.key(&point.id)))?;
        }
        if points.is_empty() { Err(Error::Fenced(subject.clone())) } else { Ok(points) }
    }

    /// Returns the last commit of the disks that had the name before the disk `uuid`.
    pub fn before(&self, uuid: Id) -> Option<RecordId> {
        let chain: Vec<_> = self.chain().collect();
        let last = chain.iter().position(|it| uuid_of(it).is_some_and(|other| other != uuid))?;
        let tombstone = chain[..last].last().filter(|it| it.id.kind == RecordKind::Tombstone);
        Some(tombstone.unwrap_or(&chain[last]).id)
    }

    /// Whether some commits are needed under this very name: by an owner that was replaced, for its
    /// rescue, or by someone who puts a damaged one back.
    pub fn has_to_stay(&self, now_ms: u64) -> bool {
        let is_recent = |ms: u64| u128::from(now_ms.saturating_sub(ms)) < WEEK.as_millis();
        let fences =
            |it: &StoredCommit| it.id.kind == RecordKind::Takeover && is_recent(it.record.time_ms);
        self.has_damage || self.chain().any(fences)
    }

    /// Chooses the numbers that the `points` of the disk `uuid` get under this name. They keep their
    /// own, unless other records lie among those.
    pub fn place(&self, mut points: Vec<StoredCommit>, uuid: Id) -> Placement {
        let base = self.before(uuid);
        // After an interrupted attempt, both names have maintenance commits in the same epochs.
        // Leaving those out loses no version of the disk.
        let optional = points.iter().take_while(|it| it.record.coverage.maintenance).count();
        let fits = |skipped: &usize| self.has_room_for(&points[*skipped..], base);
        let Some(skipped) = (0..=optional).find(fits) else {
            return Placement { points, shift: self.records.listing.top_epoch(), base };
        };
        Placement { points: points.split_off(skipped), shift: 0, base }
    }

    fn has_room_for(&self, points: &[StoredCommit], base: Option<RecordId>) -> bool {
        let Some((newest, oldest)) = points.first().zip(points.last()) else { return false };
        let is_copy = |commit: &&StoredCommit| {
            let found = points.binary_search_by(|it| commit.id.point().cmp(&it.id.point()));
            found.is_ok_and(|index| points[index].record.contents == commit.record.contents)
        };
        let copies: HashSet<_> = self.commits.iter().filter(is_copy).map(|it| it.id).collect();
        let is_in_the_way = |id: &RecordId| {
            (oldest.id.epoch..=newest.id.epoch).contains(&id.epoch)
                && id.kind != RecordKind::Withdrawal
                && !copies.contains(id)
        };
        base.is_none_or(|base| base.epoch < oldest.id.epoch)
            && !self.records.listing.0.iter().any(is_in_the_way)
    }
}

/// A restore point as it is written under the new name.
pub struct CopiedPoint {
    pub origin: RecordId,
    pub id: RecordId,
    pub record: Record,
}

impl Placement {
    pub fn top_epoch(&self) -> u64 {
        self.points[0].id.epoch + self.shift
    }

    /// Every attempt has another `writer`, so no key gets two contents.
    pub fn id_of(&self, origin: RecordId, writer: WriterId) -> RecordId {
        // A copy fences nobody, so GC need not keep it as it keeps a takeover.
        let kind = if origin.kind.keeps_hold() { RecordKind::Commit } else { origin.kind };
        RecordId { epoch: origin.epoch + self.shift, sequence: origin.sequence, writer, kind }
    }

    /// Returns the copies from new to old.
    pub fn copies(&self, writer: WriterId) -> Vec<CopiedPoint> {
        let older = self.points.iter().skip(1).map(|it| Some(self.id_of(it.id, writer)));
        let copy = |(point, follows): (&StoredCommit, Option<RecordId>)| {
            let record = point.record.clone();
            let same_since = record.same_since.map(|id| self.id_of(id, writer));
            let contents = record.contents.map(without_mark);
            let record = Record { follows, same_since, contents, ..record };
            CopiedPoint { origin: point.id, id: self.id_of(point.id, writer), record }
        };
        self.points.iter().zip(older.chain([self.base])).map(copy).collect()
    }
}
