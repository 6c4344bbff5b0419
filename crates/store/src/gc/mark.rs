//! The mark phase, which finds the objects in use. It reads records and tables, and never a map.

use std::collections::{HashMap, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::frame::FrameRef;
use mica_format::record::{Record, RecordId, RecordKind};
use mica_format::{ObjectId, WriterId};

use super::tables::visit_objects;
use crate::bucket::Listed;
use crate::catalog::{ListedRecords, Stamp};
use crate::gc_lists::{self, INTENTS, parse_intent_key};
use crate::ownership::pin;
use crate::{Error, Result, Store, Subject};

pub const NAMES_IN_FLIGHT: usize = 8;
const READS_IN_FLIGHT: usize = 32;

/// Objects that may be garbage, sorted by [`ObjectId::position`].
pub struct Candidates {
    objects: Vec<Candidate>,
}

struct Candidate {
    id: ObjectId,
    bytes: u64,
    is_needed: bool,
}

impl Candidates {
    pub fn new(objects: impl IntoIterator<Item = (ObjectId, u64)>) -> Self {
        let mut objects: Vec<_> = objects
            .into_iter()
            .map(|(id, bytes)| Candidate { id, bytes, is_needed: false })
            .collect();
        objects.sort_unstable_by_key(|it| it.id.position());
        Self { objects }
    }

    pub fn unneeded(&self) -> impl Iterator<Item = (ObjectId, u64)> {
        self.objects.iter().filter(|it| !it.is_needed).map(|it| (it.id, it.bytes))
    }

    fn spare_at(&mut self, position: u64, matches: impl Fn(&ObjectId) -> bool) {
        let first = self.objects.partition_point(|it| it.id.position() < position);
        let there = self.objects[first..].iter_mut().take_while(|it| it.id.position() == position);
        there.for_each(|it| it.is_needed |= matches(&it.id));
    }

    fn spare(&mut self, object: &ObjectId) {
        self.spare_at(object.position(), |id| id == object);
    }
}

/// The parts of a record that marking needs.
#[derive(Clone, Copy)]
struct References {
    table: Option<FrameRef>,
    next_pack: u64,
    follows: Option<RecordId>,
}

/// A root's table to mark from. If `commit` is set, GC stops when the table cannot be read.
struct MarkRoot {
    table: FrameRef,
    commit: Option<(Subject, RecordId)>,
}

pub struct Marking<'a> {
    store: &'a Store,
    /// The keys of the records that a dry run treats as deleted.
    ignored: &'a HashSet<String>,
    /// Records never change, so each is read once in a run.
    records: parking_lot::Mutex<HashMap<String, References>>,
    /// The table nodes that have already been applied to the current candidates.
    visited: HashSet<FrameRef>,
    /// For each writer that may still commit, the lowest pack number that may be in flight.
    in_flight: HashMap<WriterId, u64>,
}

impl<'a> Marking<'a> {
    pub fn new(store: &'a Store, ignored: &'a HashSet<String>) -> Self {
        Self {
            store,
            ignored,
            records: Default::default(),
            visited: HashSet::new(),
            in_flight: HashMap::new(),
        }
    }

    pub fn forget_marks(&mut self) {
        self.visited.clear();
    }

    fn is_in_flight(&self, writer: WriterId, number: u64) -> bool {
        self.in_flight.get(&writer).is_some_and(|&lowest| number >= lowest)
    }

    /// Marks what any record, pin or active writer needs now. Returns the obsolete intents.
    pub async fn mark(&mut self, candidates: &mut Candidates) -> Result<Vec<Listed>> {
        // Intents are listed before records, so that the claim of each intent's writer is seen.
        let intents = self.store.client.list_objects(INTENTS).await?;
        let listed = self.store.records_of_all().await?.into_iter();
        let reads: Vec<_> = listed.map(|(subject, it)| self.read_name(subject, it)).collect();
        let names: Vec<_> = stream::iter(reads).buffered(NAMES_IN_FLIGHT).try_collect().await?;
        let pins = self.read_pins().await?;
        self.in_flight = names.iter().flat_map(|(_, writers)| writers.iter().copied()).collect();
        for MarkRoot { table, commit } in names.into_iter().flat_map(|(roots, _)| roots).chain(pins)
        {
            self.mark_root(table, commit, candidates).await?;
        }
        for Candidate { id, is_needed, .. } in &mut candidates.objects {
            *is_needed |= matches!(*id, ObjectId::Pack { writer, number } if self.is_in_flight(writer, number));
        }
        let parsed =
            intents.into_iter().filter_map(|intent| Some((parse_intent_key(&intent.key)?, intent)));
        let (live, obsolete): (Vec<_>, Vec<_>) =
            parsed.partition(|((writer, number), _)| self.is_in_flight(*writer, *number));
        for (_, intent) in live {
            for &prefix in
                gc_lists::get_list(self.store, &intent.key).await?.unwrap_or_default().as_slice()
            {
                candidates.spare_at(prefix, |id| matches!(id, ObjectId::Chunk(_)));
            }
        }
        Ok(obsolete.into_iter().map(|(_, intent)| intent).collect())
    }

    /// Returns the name's roots, and its writers that may still commit, each with its next pack
    /// number.
    async fn read_name(
        &self,
        subject: Subject,
        listed: ListedRecords,
    ) -> Result<(Vec<MarkRoot>, Vec<(WriterId, u64)>)> {
        let listing = &listed.listing;
        let has_root = |(id, _): &(RecordId, Stamp)| {
            id.kind.is_commit() || (id.kind == RecordKind::Pending && listing.is_pending(id))
        };
        let (ids, stamps): (Vec<_>, Vec<_>) = listed.iter().filter(has_root).unzip();
        let reads: Vec<_> =
            ids.iter().zip(stamps).map(|(id, it)| self.references(subject.key(id), it)).collect();
        let all_references: Vec<_> =
            stream::iter(reads).buffered(READS_IN_FLIGHT).try_collect().await?;

        let (mut roots, mut follows) = (Vec::new(), None::<Option<RecordId>>);
        for (id, references) in ids.iter().zip(&all_references) {
            // The state is deleted only after a newer one was written, which this listing lacks.
            let Some(references) = references else {
                match listing.state() == Some(*id) && id.kind != RecordKind::Tombstone {
                    true => return Err(Error::Missing(subject.key(id))),
                    false => continue,
                }
            };
            let counts = id.kind.is_commit()
                && follows.is_none_or(|follows| Some(id.point()) <= follows.map(|id| id.point()));
            if counts {
                follows = Some(references.follows);
            }
            roots.extend(
                references.table.map(|table| MarkRoot {
                    table,
                    commit: counts.then(|| (subject.clone(), *id)),
                }),
            );
        }
        let next_pack = |hold: RecordId| {
            ids.iter()
                .zip(&all_references)
                .find(|(id, _)| **id == hold)
                .and_then(|(_, references)| *references)
                .map_or(0, |references| references.next_pack)
        };
        Ok((roots, listing.holds().map(|hold| (hold.writer, next_pack(hold))).collect()))
    }

    async fn read_pins(&self) -> Result<Vec<MarkRoot>> {
        let mut roots = Vec::new();
        for object in self.store.client.list_objects(pin::FOLDER).await? {
            if let Some((_, Some(_))) = pin::parse_key(&object.key) {
                let stamp = Stamp::from(&object);
                roots.extend(self.references(object.key, stamp).await?.and_then(|references| {
                    Some(MarkRoot { table: references.table?, commit: None })
                }));
            }
        }
        Ok(roots)
    }

    /// Returns `None` if the record is gone.
    async fn references(&self, key: String, stamp: Stamp) -> Result<Option<References>> {
        if self.ignored.contains(&key) {
            return Ok(None);
        }
        if let Some(known) = self.records.lock().get(&key) {
            return Ok(Some(*known));
        }
        let stored = match self.store.listed_record(key.clone(), Some(stamp)).await {
            Err(Error::Missing(_)) => return Ok(None),
            read => read?,
        };
        let (Record { contents, coverage, follows, .. }, features) = &*stored;
        features.check_gc().map_err(Error::format(&key))?;
        let references = References {
            table: contents.as_ref().and_then(|contents| contents.root.table),
            next_pack: coverage.next_pack,
            follows: *follows,
        };
        self.records.lock().insert(key, references);
        Ok(Some(references))
    }

    /// A pending record, a pin, a void commit or a dropped commit may have been written after its
    /// root was collected. Any other root that cannot be read stops the run.
    async fn mark_root(
        &mut self,
        table: FrameRef,
        commit: Option<(Subject, RecordId)>,
        candidates: &mut Candidates,
    ) -> Result<()> {
        let mut marked = Vec::new();
        let is_new = |node: &FrameRef| {
            let is_new = self.visited.insert(*node);
            marked.extend(is_new.then_some(*node));
            is_new
        };
        let spare = |object: &ObjectId| candidates.spare(object);
        let Err(cause) = visit_objects(self.store, table, is_new, spare).await else {
            return Ok(());
        };
        marked.iter().for_each(|node| _ = self.visited.remove(node));
        match commit {
            None if matches!(cause, Error::Missing(_)) => Ok(()),
            Some((subject, id)) if !cause.is_transient() => {
                let was_dropped = gc_lists::dropped(self.store).await?.has(&subject, &id);
                if was_dropped {
                    Ok(())
                } else {
                    Err(Error::Unreadable { subject, point: id.point(), cause: cause.to_string() })
                }
            }
            _ => Err(cause),
        }
    }
}
