//! Choosing the records that are no longer needed.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use mica_format::group::is_member;
use mica_format::record::{Contents, Point, RecordId, RecordKind};

use super::retention::{Retention, has_passed, is_thinned_out};
use crate::catalog::{ListedRecords, StoredCommit};
use crate::gc_lists::WEEK;
use crate::{Error, Listing, Result, Store, Subject};

#[derive(Clone, Copy)]
pub struct Options {
    /// Younger objects are kept. This is a second safeguard: the protocol is safe without it.
    pub grace: Duration,
    /// This applies to the names that have no setting of their own.
    pub retention: Retention,
    pub retention_of: fn(&Contents) -> Option<Retention>,
    /// For a disk that commits at every flush, returns the interval in which to keep only one
    /// commit.
    pub spacing_of: fn(&Contents) -> Option<Duration>,
    pub dry_run: bool,
    /// Replaces another node's run, and deletes superseded commits that are damaged, whatever their age.
    pub force: bool,
}

/// A name's records, as one listing showed them.
struct Records<'a> {
    listing: &'a Listing,
    received_ms: &'a BTreeMap<Point, u64>,
    commits: &'a [StoredCommit],
    now_ms: u64,
}

pub(super) struct Stale {
    pub records: Vec<RecordId>,
    /// The commits among `records`, and the claims of the writers that those commits voided.
    pub dropped: Vec<RecordId>,
}

/// Chooses the records of `subject` to delete.
pub(super) async fn stale_records(
    store: &Store,
    subject: &Subject,
    listed: ListedRecords,
    options: &Options,
    now_ms: u64,
) -> Result<Stale> {
    let (received_ms, ListedRecords { listing, stamps }) = (listed.received_ms(), listed);
    let (commits, damaged) = store.commits(subject, &listing, &stamps).await?;
    for commit in &commits {
        commit.features.check_gc().map_err(Error::format(&subject.key(&commit.id)))?;
    }
    let records =
        Records { listing: &listing, received_ms: &received_ms, commits: &commits, now_ms };
    let mut stale = records.expired_commits(options);
    // A damaged commit is retained like any other, in case an intact copy of it is restored.
    let superseded_ms = listing.state().map_or(now_ms, |state| received_ms[&state.point()]);
    let newest = commits.iter().find_map(|commit| commit.record.contents.as_ref());
    let retention = newest.and_then(options.retention_of).unwrap_or(options.retention);
    let has_expired = |id: &RecordId| {
        let retained = retention.keeps(received_ms[&id.point()], superseded_ms, false, now_ms);
        Some(*id) != listing.state() && (options.force || !retained)
    };
    stale.extend(damaged.iter().map(|(id, _)| *id).filter(has_expired));
    if !stale.is_empty() {
        let floor = claimed_from(store, subject, &listing).await?;
        stale.retain(|commit| floor.is_none_or(|floor| commit.point() < floor));
    }
    let chosen: HashSet<_> = stale.iter().collect();
    let voiding = commits.iter().filter(|commit| !commit.void && chosen.contains(&commit.id));
    let dropped =
        voiding.flat_map(|commit| records.claims_passed_by(commit)).chain(stale.clone()).collect();
    stale.extend(records.obsolete_non_commits());
    Ok(Stale { records: stale, dropped })
}

/// Returns the oldest commit that someone who is claiming the name may start from.
///
/// One listing can show a commit and miss a claim that was made before it. A second one cannot.
async fn claimed_from(store: &Store, subject: &Subject, first: &Listing) -> Result<Option<Point>> {
    let second = store.all_records(subject).await?.listing;
    let epoch = first.state().map_or(0, |state| state.epoch);
    let claims = first
        .0
        .iter()
        .chain(&second.0)
        .filter(|record| record.kind == RecordKind::Claim && record.epoch > epoch);
    let mut floor = None;
    for claim in claims.filter(|claim| !second.is_withdrawn(claim.writer)) {
        let named = store
            .record(subject, claim)
            .await?
            .0
            .follows
            .map_or(Point { epoch: 0, sequence: 0 }, |id| id.point());
        floor = Some(floor.map_or(named, |floor: Point| floor.min(named)));
    }
    Ok(floor)
}

/// Returns the commit from which the quota of the disk is counted. `chain` is from new to old.
fn source_of_quota(chain: &[&StoredCommit]) -> Option<RecordId> {
    let newest = chain.first()?.record.contents.as_ref();
    let uuid = newest.filter(|it| mica_format::quota::needs_first_commit(it))?.uuid;
    let is_own =
        |it: &&&StoredCommit| it.record.contents.as_ref().is_some_and(|it| it.uuid == uuid);
    chain.iter().rfind(is_own).map(|commit| commit.id)
}

/// Returns the commits that first had the data of those commits of a group's member that stay. Such a
/// commit is part of a cut, which says what the other members had at that instant.
fn cuts_behind(chain: &[&StoredCommit], expired: &HashSet<RecordId>) -> HashSet<RecordId> {
    let is_of_member = |it: &&&StoredCommit| it.record.contents.as_ref().is_some_and(is_member);
    let kept = chain.iter().filter(is_of_member).filter(|it| !expired.contains(&it.id));
    kept.filter_map(|commit| commit.record.same_since).collect()
}

impl Records<'_> {
    /// Returns the later of the times that the commit's writer and the store gave it.
    fn time_ms(&self, commit: &StoredCommit) -> u64 {
        commit.record.time_ms.max(self.received_ms.get(&commit.id.point()).copied().unwrap_or(0))
    }

    fn is_a_week_old(&self, id: &RecordId) -> bool {
        self.received_ms.get(&id.point()).is_some_and(|&ms| has_passed(WEEK, ms, self.now_ms))
    }

    /// Whether `commit` must stay in order to void what a replaced owner still sends. The commit
    /// before it then stays too, for a rescue of that owner's log.
    fn fences_someone(&self, commit: &StoredCommit) -> bool {
        commit.id.kind == RecordKind::Takeover && !self.is_a_week_old(&commit.id)
    }

    fn claims_passed_by(&self, commit: &StoredCommit) -> impl Iterator<Item = RecordId> {
        let passed = commit.record.follows.map_or(0, |id| id.epoch) + 1..commit.id.epoch;
        let candidates = if passed.is_empty() { &[][..] } else { &self.listing.0 };
        candidates
            .iter()
            .copied()
            .filter(move |claim| claim.kind == RecordKind::Claim && passed.contains(&claim.epoch))
    }

    fn expired_commits(&self, options: &Options) -> Vec<RecordId> {
        let chain: Vec<_> = self.commits.iter().filter(|commit| !commit.void).collect();
        let fencing = chain.iter().filter(|commit| self.fences_someone(commit));
        let mut pinned: HashSet<_> =
            fencing.flat_map(|commit| [Some(commit.id), commit.record.follows]).flatten().collect();
        pinned.extend(source_of_quota(&chain));
        let mut expired: Vec<_> =
            self.commits.iter().filter(|commit| commit.void).map(|commit| commit.id).collect();
        // A takeover has to outlast what it voids. Other voided writers are published as dropped.
        let voids_one = |commit: &StoredCommit| {
            let from = commit.record.follows.map(|id| id.point());
            self.commits.iter().any(|other| {
                other.void && Some(other.id.point()) > from && other.id.point() < commit.id.point()
            })
        };

        // A disk's setting is the one in its newest commit.
        let mut rules: Option<(_, Retention)> = None;

        for (index, commit) in chain.iter().enumerate() {
            if let Some(contents) = commit
                .record
                .contents
                .as_ref()
                .filter(|contents| rules.is_none_or(|(uuid, _)| uuid != contents.uuid))
            {
                rules = Some((
                    contents.uuid,
                    (options.retention_of)(contents).unwrap_or(options.retention),
                ));
            }
            let is_expired = match (index.checked_sub(1).map(|newer| chain[newer]), rules) {
                // Without its tombstone, an older commit or claim would bring the name back.
                (None, _) => {
                    commit.id.kind == RecordKind::Tombstone
                        && self.listing.0 == [commit.id]
                        && self.is_a_week_old(&commit.id)
                }
                (Some(_), _) if commit.id.kind == RecordKind::Tombstone => {
                    self.is_a_week_old(&commit.id)
                }
                (Some(next), Some((_, retention))) => {
                    let is_last = next.id.kind == RecordKind::Tombstone
                        && next.record.follows == Some(commit.id);
                    let (from_ms, until_ms) = (commit.record.time_ms, self.until_ms(commit, next));
                    let is_plain = [commit, next].iter().all(|it| it.id.kind == RecordKind::Commit);
                    let spacing = commit
                        .record
                        .contents
                        .as_ref()
                        .filter(|_| is_plain)
                        .and_then(options.spacing_of);
                    !retention.keeps(from_ms, until_ms, is_last, self.now_ms)
                        || spacing
                            .is_some_and(|it| is_thinned_out(from_ms, until_ms, it, self.now_ms))
                }
                (Some(_), None) => false,
            };
            if is_expired
                && !pinned.contains(&commit.id)
                && !(commit.id.kind == RecordKind::Takeover && voids_one(commit))
            {
                expired.push(commit.id);
            }
        }
        let cuts = cuts_behind(&chain, &expired.iter().copied().collect());
        expired.retain(|id| !cuts.contains(id));
        expired
    }

    /// Returns when `commit` stopped being the state. If its successor was collected, it is
    /// credited with the time up to the next remaining commit, which errs towards keeping it.
    fn until_ms(&self, commit: &StoredCommit, next: &StoredCommit) -> u64 {
        self.time_ms(next).max(commit.record.time_ms)
    }

    /// Returns the claims, withdrawals and pending records that no longer have any effect.
    fn obsolete_non_commits(&self) -> impl Iterator<Item = RecordId> {
        let listing = self.listing;
        let state_epoch = listing.state().map_or(0, |state| state.epoch);
        listing.0.iter().copied().filter(move |record| {
            let is_over = record.epoch <= state_epoch || listing.is_withdrawn(record.writer);
            let is_alone =
                || !listing.0.iter().any(|other| other.writer == record.writer && other != record);
            match record.kind {
                RecordKind::Pending => !listing.is_pending(record),
                RecordKind::Claim => is_over && self.is_a_week_old(record),
                // A withdrawal is deleted only after its claim, which would otherwise be open
                // again.
                RecordKind::Withdrawal => self.is_a_week_old(record) && is_alone(),
                _ => false,
            }
        })
    }
}
