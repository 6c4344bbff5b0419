//! A name's restore points, and making it safe to build on one.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::envelope::Features;
use mica_format::record::{Point, Record, RecordId, RecordKind};

use crate::gc::lists::DROPPED;
use crate::{Error, Head, Listing, Result, Store, Subject};

const RECORDS_IN_FLIGHT: usize = 32;

/// The commit that a root was taken from.
#[derive(Clone, Debug)]
pub struct Origin {
    pub subject: Subject,
    pub id: RecordId,
}

/// A moment in a disk's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    Point(Point),
    /// The newest commit made by then, in milliseconds since 1970.
    Time(u64),
}

impl When {
    fn matches(self, head: &Head) -> bool {
        match self {
            Self::Point(point) => head.id.point() == point,
            Self::Time(ms) => head.time_ms <= ms,
        }
    }
}

/// A commit as it is stored.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub id: RecordId,
    pub record: Record,
    pub features: Features,
    /// A newer commit began from something older, so this one never counted.
    pub void: bool,
}

impl Store {
    /// Every record of the name, newest first, with the time at which the store received it.
    pub(crate) async fn all_records(
        &self,
        subject: &Subject,
    ) -> Result<(Listing, BTreeMap<Point, u64>)> {
        let folder = subject.folder();
        let objects = self.list_objects(&folder).await?;
        let parse = |object: &crate::bucket::Listed| {
            Some((RecordId::from_file_name(object.key.strip_prefix(&folder)?)?, object.modified_ms))
        };
        let records: Vec<_> = objects.iter().filter_map(parse).collect();
        let mut received = BTreeMap::new();
        for (id, modified_ms) in &records {
            let newest = received.entry(id.point()).or_insert(0);
            *newest = (*modified_ms).max(*newest);
        }
        Ok((Listing(records.into_iter().map(|(id, _)| id).collect()), received))
    }

    /// The commits in `listing`, newest first, but for those that were deleted since.
    pub(crate) async fn commits(
        &self,
        subject: &Subject,
        listing: &Listing,
    ) -> Result<Vec<Stored>> {
        let ids: Vec<_> = listing.0.iter().copied().filter(|id| id.kind.is_commit()).collect();
        let read = async |id: RecordId| match self.record(subject, &id).await {
            Ok((record, features)) => Ok(Some(Stored { id, record, features, void: false })),
            Err(Error::Missing(_)) => Ok(None),
            Err(error) => Err(error),
        };
        let reads: Vec<_> = ids.into_iter().map(read).collect();
        let found: Vec<_> = stream::iter(reads).buffered(RECORDS_IN_FLIGHT).try_collect().await?;
        let mut commits: Vec<_> = found.into_iter().flatten().collect();
        let mut follows = None;
        for commit in &mut commits {
            commit.void =
                follows.is_some_and(|follows: Option<Point>| Some(commit.id.point()) > follows);
            if !commit.void {
                follows = Some(commit.record.follows.map(|id| id.point()));
            }
        }
        Ok(commits)
    }

    /// The restore points, newest first. Those of a deleted disk stay until they are collected.
    pub async fn history(&self, subject: &Subject) -> Result<Vec<Head>> {
        self.open().await?;
        let (listing, _) = self.all_records(subject).await?;
        let commits = self.commits(subject, &listing).await?;
        let dropped = if commits.len() > 1 { self.lists(DROPPED).await? } else { Vec::new() };
        let is_dropped = |id: &RecordId| {
            dropped.iter().any(|list| list.contains(self.record_prefix(subject, id)))
        };
        // A name that was used again has another disk's commits below its tombstone.
        let uuid = commits
            .iter()
            .find_map(|commit| commit.record.contents.as_ref().filter(|_| !commit.void))
            .map(|contents| contents.uuid);
        let points = commits.into_iter().filter(|commit| !commit.void && !is_dropped(&commit.id));
        let heads = points.filter_map(|Stored { id, record, .. }| {
            Some(Head { id, time_ms: record.time_ms, contents: record.contents? })
        });
        let heads: Vec<_> = heads.filter(|head| Some(head.contents.uuid) == uuid).collect();
        if heads.is_empty() { Err(Error::NotFound(subject.clone())) } else { Ok(heads) }
    }

    pub async fn restore_point(&self, subject: &Subject, when: When) -> Result<Head> {
        let head = self
            .history(subject)
            .await?
            .into_iter()
            .find(|head| when.matches(head))
            .ok_or_else(|| Error::NoPoint(subject.clone()))?;
        self.head_at(subject, head.id).await
    }

    /// The newest commit, if nothing but maintenance came after the restore point `when`.
    pub async fn unchanged_since(&self, subject: &Subject, when: When) -> Result<Head> {
        let history = self.history(subject).await?;
        let moved = || Error::Moved { subject: subject.clone(), to: history[0].id.point() };
        let index = history.iter().position(|head| when.matches(head)).ok_or_else(moved)?;
        for (newer, older) in history[..index].iter().zip(&history[1..]) {
            let (record, _) = self.record(subject, &newer.id).await?;
            // After a takeover someone else is at work, even if the bytes are still the same.
            let is_harmless = record.coverage.maintenance
                && newer.id.kind != RecordKind::Takeover
                && record.follows == Some(older.id);
            if !is_harmless {
                return Err(moved());
            }
        }
        Ok(history[0].clone())
    }

    /// The last commit of a name that is deleted.
    pub async fn last_before_deletion(&self, subject: &Subject) -> Result<Head> {
        let state =
            self.listing(subject).await?.state().ok_or_else(|| Error::NotFound(subject.clone()))?;
        if state.kind != RecordKind::Tombstone {
            return Err(Error::Exists(subject.clone()));
        }
        let last = self
            .record(subject, &state)
            .await?
            .0
            .follows
            .ok_or_else(|| Error::NotFound(subject.clone()))?;
        self.head_at(subject, last).await.map_err(|error| error.or_collected(subject))
    }

    /// Checks that no collector has given up `origin`. To be called once a pending record or a
    /// pin holds its root: a collector that gives it up later is then sure to see that.
    pub(crate) async fn check_origin(&self, origin: &Origin) -> Result<()> {
        let Origin { subject, id } = origin;
        if self.listing(subject).await?.state() == Some(*id) {
            return Ok(());
        }
        // A PUT that lands late can bring a collected record back, without its objects.
        let exists = self.size_of(&subject.key(id)).await?.is_some();
        let prefix = self.record_prefix(subject, id);
        if exists && !self.lists(DROPPED).await?.iter().any(|list| list.contains(prefix)) {
            return Ok(());
        }
        Err(Error::Collected(subject.clone()))
    }

    pub(crate) fn record_prefix(&self, subject: &Subject, id: &RecordId) -> u64 {
        self.codec().hash(subject.key(id).as_bytes()).prefix()
    }
}
