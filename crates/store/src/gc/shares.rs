//! Which disks and snapshots the store's bytes belong to. As in a collection, the objects are listed
//! a round at a time, and looked up in the tables of uses.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::ObjectId;
use mica_format::frame::FrameRef;
use mica_format::record::Contents;

use super::collector::{ObjectListing, ROUND_OBJECTS};
use super::mark::NAMES_IN_FLIGHT;
use super::tables::visit_objects;
use crate::catalog::ListedRecords;
use crate::{Error, Origin, Result, Store, Subject, gc_lists};

/// A disk or a snapshot that has restore points.
pub struct User<'a> {
    pub subject: &'a Subject,
    /// These are from its newest commit.
    pub contents: &'a Contents,
    /// Whether it was deleted or replaced.
    pub is_deleted: bool,
}

/// The bytes of the objects that a group of users needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    pub exclusive_bytes: u64,
    /// Another group needs these too.
    pub shared_bytes: u64,
}

pub struct Shares<K> {
    pub groups: Vec<(K, Share)>,
    /// Here each object counts once, however many groups need it.
    pub used_bytes: u64,
    /// No restore point needs these.
    pub other_bytes: u64,
}

struct Object {
    bytes: u64,
    /// The last group that was found to need it.
    group: Option<usize>,
    is_shared: bool,
}

/// The objects of one round.
type Round = HashMap<ObjectId, Object>;
/// The tables of a group's restore points, each with its commit.
type Tables = Vec<(FrameRef, Origin)>;

impl Store {
    /// Measures the groups into which `group_of` sorts all disks and snapshots, with their histories.
    #[doc(hidden)]
    pub async fn shares<K: Ord + Clone + Send + Sync>(
        &self,
        group_of: &(dyn Fn(&User) -> K + Sync),
    ) -> Result<Shares<K>> {
        let groups = self.tables_by_group(group_of).await?;
        let empty = groups.keys().map(|key| (key.clone(), Share::default())).collect();
        let mut shares = Shares { groups: empty, used_bytes: 0, other_bytes: 0 };
        let (store, mut listing) = (self.patient(), ObjectListing::new());
        while let Some(mut round) = next_round(&store, &mut listing).await? {
            for (group, tables) in groups.values().enumerate() {
                shares.groups[group].1.shared_bytes +=
                    mark(&store, &mut round, group, tables).await?;
            }
            for Object { bytes, group, is_shared } in round.into_values() {
                let Some(group) = group else {
                    shares.other_bytes += bytes;
                    continue;
                };
                shares.used_bytes += bytes;
                if !is_shared {
                    shares.groups[group].1.shared_bytes -= bytes;
                    shares.groups[group].1.exclusive_bytes += bytes;
                }
            }
        }
        Ok(shares)
    }

    async fn tables_by_group<K: Ord + Clone + Send + Sync>(
        &self,
        group_of: &(dyn Fn(&User) -> K + Sync),
    ) -> Result<BTreeMap<K, Tables>> {
        let names = self.records_of_all().await?.into_iter();
        let reads: Vec<_> =
            names.map(|(subject, records)| self.tables_of(subject, records, group_of)).collect();
        let mut reads = stream::iter(reads).buffered(NAMES_IN_FLIGHT);
        let mut groups = BTreeMap::<K, Tables>::new();
        while let Some(users) = reads.try_next().await? {
            for (key, tables) in users {
                groups.entry(key).or_default().extend(tables);
            }
        }
        Ok(groups)
    }

    /// Returns the group and the tables of each disk or snapshot that has had the name.
    async fn tables_of<K>(
        &self,
        subject: Subject,
        records: ListedRecords,
        group_of: &(dyn Fn(&User) -> K + Sync),
    ) -> Result<Vec<(K, Tables)>> {
        let (commits, _) = self.commits(&subject, &records.listing, &records.stamps).await?;
        let counting = commits.iter().filter(|commit| !commit.void);
        let points: Vec<_> =
            counting.filter_map(|it| Some((it.id, it.record.contents.as_ref()?))).collect();
        let mut users = Vec::new();
        for own in points.chunk_by(|(_, a), (_, b)| a.uuid == b.uuid) {
            let is_deleted = !users.is_empty() || records.listing.live_state().is_none();
            let key = group_of(&User { subject: &subject, contents: own[0].1, is_deleted });
            let table_of = |&(id, contents): &(_, &Contents)| {
                Some((contents.root.table?, Origin { subject: subject.clone(), id }))
            };
            users.push((key, own.iter().filter_map(table_of).collect()));
        }
        Ok(users)
    }
}

async fn next_round(store: &Store, listing: &mut ObjectListing) -> Result<Option<Round>> {
    let mut round = Round::new();
    while round.len() < ROUND_OBJECTS
        && let Some(page) = listing.next(store).await?
    {
        for listed in page {
            let object = Object { bytes: listed.bytes, group: None, is_shared: false };
            round.extend(ObjectId::from_key(&listed.key).map(|id| (id, object)));
        }
    }
    Ok(Some(round).filter(|round| !round.is_empty()))
}

/// Notes which of the round's objects the group needs, and returns their bytes.
async fn mark(store: &Store, round: &mut Round, group: usize, tables: &Tables) -> Result<u64> {
    let (mut visited, mut bytes) = (HashSet::new(), 0);
    for (table, Origin { subject, id }) in tables {
        let note = |id: &ObjectId| {
            if let Some(object) = round.get_mut(id).filter(|it| it.group != Some(group)) {
                object.is_shared |= object.group.replace(group).is_some();
                bytes += object.bytes;
            }
        };
        let is_new = |node: &FrameRef| visited.insert(*node);
        let Err(cause) = visit_objects(store, *table, is_new, note).await else { continue };
        // A collection may have deleted the commit since it was listed.
        if !matches!(cause, Error::Missing(_)) || !gc_lists::dropped(store).await?.has(subject, id)
        {
            return Err(cause);
        }
        visited.clear();
    }
    Ok(bytes)
}
