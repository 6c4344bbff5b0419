//! Reading the restore points of a name.

use std::sync::Arc;

use futures::{StreamExt, stream};
use mica_format::envelope::Features;
use mica_format::record::{Point, Record, RecordId, RecordKind};

use super::listed::Stamp;
use crate::{Error, Head, Listing, Result, Store, Subject, gc_lists};

const RECORDS_IN_FLIGHT: usize = 32;

/// A moment in a disk's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    Point(Point),
    /// The newest commit whose data is from this time or earlier, in milliseconds since 1970.
    Time(u64),
}

/// A commit as it is stored.
#[derive(Clone, Debug)]
pub struct StoredCommit {
    pub id: RecordId,
    pub record: Record,
    pub features: Features,
    /// A newer commit began from something older, so this one never counted.
    pub void: bool,
}

impl Store {
    /// Reads the commits in `listing`, newest first, and skips those that were deleted since.
    /// Damaged ones are returned separately, with their errors. Without `stamps`, all are read
    /// from the store.
    pub(crate) async fn commits(
        &self,
        subject: &Subject,
        listing: &Listing,
        stamps: &[Stamp],
    ) -> Result<(Vec<StoredCommit>, Vec<(RecordId, Error)>)> {
        let read = async |(index, id): (usize, RecordId)| {
            let stored = self.listed_record(subject.key(&id), stamps.get(index).copied()).await;
            (id, stored.map(Arc::unwrap_or_clone))
        };
        let ids = listing.0.iter().copied().enumerate();
        let reads: Vec<_> = ids.filter(|(_, id)| id.kind.is_commit()).map(read).collect();
        let (mut commits, mut damaged) = (Vec::new(), Vec::new());
        let mut reads = stream::iter(reads).buffered(RECORDS_IN_FLIGHT);
        while let Some((id, read)) = reads.next().await {
            match read {
                Ok((record, features)) => {
                    commits.push(StoredCommit { id, record, features, void: false })
                }
                Err(Error::Missing(_)) => {}
                Err(error) if error.is_damage() => damaged.push((id, error)),
                Err(error) => return Err(error),
            }
        }
        let mut follows = None;
        for commit in &mut commits {
            commit.void =
                follows.is_some_and(|follows: Option<Point>| Some(commit.id.point()) > follows);
            if !commit.void {
                follows = Some(commit.record.follows.map(|id| id.point()));
            }
        }
        Ok((commits, damaged))
    }

    /// Returns the restore points, newest first. Those of a deleted disk stay until they are
    /// collected.
    pub async fn history(&self, subject: &Subject) -> Result<Vec<Head>> {
        let mut heads = self.all_history(subject).await?;
        let uuid = heads[0].contents.uuid;
        heads.retain(|head| head.contents.uuid == uuid);
        Ok(heads)
    }

    /// As [`Self::history`], with the points of earlier disks that had the name.
    pub async fn all_history(&self, subject: &Subject) -> Result<Vec<Head>> {
        let (heads, damaged) = self.points(subject).await?;
        let nothing = || {
            damaged.into_iter().next().map_or(Error::NotFound(subject.clone()), |(_, error)| error)
        };
        Some(heads).filter(|heads| !heads.is_empty()).ok_or_else(nothing)
    }

    /// Returns every restore point, and the commits that are damaged.
    pub(crate) async fn points(
        &self,
        subject: &Subject,
    ) -> Result<(Vec<Head>, Vec<(RecordId, Error)>)> {
        self.open().await?;
        let listing = self.all_records(subject).await?.listing;
        let (commits, damaged) = self.commits(subject, &listing, &[]).await?;
        let dropped = if commits.len() > 1 { Some(gc_lists::dropped(self).await?) } else { None };
        let counts = |commit: &StoredCommit| {
            !commit.void && dropped.as_ref().is_none_or(|dropped| !dropped.has(subject, &commit.id))
        };
        Ok((
            commits
                .into_iter()
                .filter(counts)
                .filter_map(|commit| Head::of(commit.id, commit.record))
                .collect(),
            damaged,
        ))
    }

    /// Returns the newest commit, if the disk was neither written nor taken over after `when`.
    pub async fn unchanged_since(&self, subject: &Subject, when: When) -> Result<Head> {
        let head = self.summary(subject).await?.head;
        let point = match when {
            When::Point(point) => point,
            When::Time(_) => self.restore_point(subject, when).await?.id.point(),
        };
        match (head.same_since.point()..=head.id.point()).contains(&point) {
            true => Ok(head),
            false => Err(Error::Moved { subject: subject.clone(), to: head.id.point() }),
        }
    }

    /// Returns the oldest commit that the store has of the disk with this `uuid`.
    #[doc(hidden)]
    pub async fn first_commit(&self, subject: &Subject, uuid: mica_format::Id) -> Result<Head> {
        self.open().await?;
        let listing = self.all_records(subject).await?.listing;
        for id in listing.0.into_iter().rev().filter(|id| id.kind.is_commit()) {
            match self.record(subject, &id).await.map(|(record, _)| Head::of(id, record)) {
                Ok(Some(head)) if head.contents.uuid == uuid => return Ok(head),
                Ok(_) | Err(Error::Missing(_)) => {}
                Err(error) if error.is_damage() => {}
                Err(error) => return Err(error),
            }
        }
        Err(Error::NotFound(subject.clone()))
    }

    /// Whether the name is deleted, and its history was given up with it.
    pub async fn is_purged(&self, subject: &Subject) -> Result<bool> {
        let mut last = self.listing(subject).await?.state();
        while let Some(id) = last.filter(|id| id.kind == RecordKind::Tombstone) {
            let (record, _) = self.record(subject, &id).await?;
            // The tombstone that ends an interrupted create follows nothing either.
            if record.follows.is_none() {
                return Ok(!record.coverage.maintenance);
            }
            last = record.follows;
        }
        Ok(false)
    }

    /// Returns the last commit of a deleted name.
    pub async fn last_before_deletion(&self, subject: &Subject) -> Result<Head> {
        let state =
            self.listing(subject).await?.state().ok_or_else(|| Error::NotFound(subject.clone()))?;
        if state.kind != RecordKind::Tombstone {
            return Err(Error::Exists(subject.clone()));
        }
        // Releasing an interrupted create of the name adds another tombstone.
        let mut last = state;
        while last.kind == RecordKind::Tombstone {
            let read = self.record(subject, &last).await.map_err(|it| it.or_collected(subject));
            last = read?.0.follows.ok_or_else(|| Error::NotFound(subject.clone()))?;
        }
        self.head_at(subject, last).await.map_err(|error| error.or_collected(subject))
    }
}
