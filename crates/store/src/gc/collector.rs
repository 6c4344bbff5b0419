//! One collection: it deletes stale records first, and then marks and sweeps the objects.

use std::collections::HashSet;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::ObjectId;
use mica_format::envelope::Features;
use mica_format::record::Holder;

use super::mark::{Candidates, Marking, NAMES_IN_FLIGHT};
use super::prune::{Options, stale_records};
use super::retention::has_passed;
use super::run::Run;
use crate::bucket::{ListRequest, Listed};
use crate::catalog::stale_profiles;
use crate::client::Paginator;
use crate::gc_lists::{self, DOOMED, DROPPED, WEEK, is_run_key};
use crate::ownership::pin;
use crate::{Error, Result, Store};

/// How many objects are considered in one round, which bounds the memory.
pub(super) const ROUND_OBJECTS: usize = 1 << 18;
const DELETES_IN_FLIGHT: usize = 32;

/// What a run deleted, or would have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub records: u64,
    pub objects: u64,
    pub bytes: u64,
    pub kept_objects: u64,
    pub kept_bytes: u64,
}

struct Collector<'a> {
    store: &'a Store,
    options: &'a Options,
    /// This is `None` in a dry run.
    run: Option<&'a Run>,
    now_ms: u64,
    lists: u64,
    report: Report,
}

impl Store {
    /// The node must not be running another collection.
    pub async fn collect(&self, holder: &Holder, options: &Options) -> Result<Report> {
        self.check_changeable(Features::check_gc).await?;
        if options.force {
            // It deletes damaged commits, and only a download shows damage.
            self.memos().records.clear();
            self.memos().tables.clear();
        }
        let run = if options.dry_run {
            None
        } else {
            Some(Run::begin(self, holder, options.force).await?)
        };
        // The store's clock dates the objects, so it is used if it is known and not ahead of the
        // node's.
        let now_ms = run
            .as_ref()
            .map_or_else(|| self.host().wall_ms(), |run| run.began_ms.min(self.host().wall_ms()));
        let store = self.patient();
        let mut collector = Collector {
            store: &store,
            options,
            run: run.as_ref(),
            now_ms,
            lists: 0,
            report: Report::default(),
        };
        let outcome = collector.collect().await.map(|()| collector.report);
        if let Some(run) = run {
            run.end(&store).await;
        }
        outcome
    }
}

impl Collector<'_> {
    async fn collect(&mut self) -> Result<()> {
        let deleted = self.delete_records().await?;
        let mut marking = Marking::new(self.store, &deleted);
        let mut listing = ObjectListing::new();
        loop {
            // Objects are listed before records are read, so the claim of each pack's writer is seen.
            let (candidates, is_last) = self.list_candidates(&mut listing).await?;
            let obsolete_intents = self.sweep(&mut marking, candidates).await?;
            if is_last {
                self.delete(obsolete_intents.into_iter().map(|intent| intent.key)).await?;
                if self.run.is_some() {
                    self.delete(gc_lists::obsolete_damage_marks(self.store).await?).await?;
                }
                return self.delete_profiles().await;
            }
        }
    }

    async fn delete_profiles(&mut self) -> Result<()> {
        let mut stale = stale_profiles(self.store).await?;
        stale.retain(|profile| self.is_older(profile, self.options.grace));
        self.report.objects += stale.len() as u64;
        self.report.bytes += stale.iter().map(|profile| profile.bytes).sum::<u64>();
        self.delete(stale.into_iter().map(|profile| profile.key)).await.map(drop)
    }

    /// Returns the keys that a dry run would have deleted.
    async fn delete_records(&mut self) -> Result<HashSet<String>> {
        let (store, options, now_ms) = (self.store, self.options, self.now_ms);
        let stale = async |(subject, listed)| {
            Ok::<_, Error>((
                stale_records(store, &subject, listed, options, now_ms).await?,
                subject,
            ))
        };
        let names: Vec<_> = store.records_of_all().await?.into_iter().map(stale).collect();
        let names: Vec<_> = stream::iter(names).buffered(NAMES_IN_FLIGHT).try_collect().await?;
        let mut keys: Vec<_> = names
            .iter()
            .flat_map(|(stale, subject)| stale.records.iter().map(|id| subject.key(id)))
            .collect();
        keys.extend(self.expired_pins().await?);
        self.report.records = keys.len() as u64;
        let Some(run) = self.run else { return Ok(keys.into_iter().collect()) };

        for folder in [DOOMED, DROPPED] {
            let lists = store.client.list_objects(folder).await?.into_iter();
            keys.extend(
                lists
                    .filter(|list| is_run_key(folder, &list.key) && self.is_older(list, WEEK))
                    .map(|list| list.key),
            );
        }
        run.check(store).await?;
        let dropped = names.iter().flat_map(|(stale, subject)| {
            stale.dropped.iter().map(|id| gc_lists::record_prefix(store, subject, id))
        });
        self.publish(DROPPED, dropped.collect()).await?;
        self.delete(keys).await.map(|_| HashSet::new())
    }

    async fn expired_pins(&self) -> Result<Vec<String>> {
        let objects = self.store.client.list_objects(pin::FOLDER).await?;
        let pins: Vec<_> = objects
            .iter()
            .filter_map(|object| Some((pin::parse_key(&object.key)?, object)))
            .collect();
        let mut expired = Vec::new();
        for pin in pins.chunk_by(|((a, _), _), ((b, _), _)| a == b) {
            let is_released = pin.iter().any(|((_, generation), _)| generation.is_none());
            let is_expired = |((_, generation), object): &&((_, Option<u64>), &Listed)| {
                self.is_older(object, WEEK) || (is_released && generation.is_some())
            };
            expired.extend(pin.iter().filter(is_expired).map(|(_, object)| object.key.clone()));
        }
        Ok(expired)
    }

    fn is_older(&self, object: &Listed, age: Duration) -> bool {
        has_passed(age, object.modified_ms, self.now_ms)
    }

    /// Lists the next round's objects that are past the grace period, and says if they are the
    /// last.
    async fn list_candidates(&mut self, listing: &mut ObjectListing) -> Result<(Candidates, bool)> {
        let mut objects = Vec::new();
        while objects.len() < ROUND_OBJECTS {
            let Some(page) = listing.next(self.store).await? else {
                return Ok((Candidates::new(objects), true));
            };
            for (id, object) in
                page.iter().filter_map(|object| Some((ObjectId::from_key(&object.key)?, object)))
            {
                self.report.kept_objects += 1;
                self.report.kept_bytes += object.bytes;
                objects.extend(
                    self.is_older(object, self.options.grace).then_some((id, object.bytes)),
                );
            }
        }
        Ok((Candidates::new(objects), false))
    }

    /// Marks, publishes the unmarked chunks as doomed, marks again, and deletes what is still
    /// unmarked.
    async fn sweep(
        &mut self,
        marking: &mut Marking<'_>,
        mut candidates: Candidates,
    ) -> Result<Vec<Listed>> {
        marking.forget_marks();
        let obsolete_intents = marking.mark(&mut candidates).await?;
        if candidates.unneeded().next().is_none() {
            return Ok(obsolete_intents);
        }
        let chunks = candidates
            .unneeded()
            .filter(|(id, _)| matches!(id, ObjectId::Chunk(_)))
            .map(|(id, _)| id.position());
        let doomed = self.publish(DOOMED, chunks.collect()).await?;
        let marked = async {
            marking.mark(&mut candidates).await?;
            if let Some(run) = self.run { run.check(self.store).await } else { Ok(()) }
        };
        if let Err(error) = marked.await {
            return self.delete(doomed).await.and(Err(error));
        }
        // A DELETE that got no answer may still land, so its chunk has to stay doomed.
        if self.delete(candidates.unneeded().map(|(id, _)| id.key())).await? {
            self.delete(doomed).await?;
        }
        for (_, bytes) in candidates.unneeded() {
            let report = &mut self.report;
            (report.objects, report.bytes) = (report.objects + 1, report.bytes + bytes);
            (report.kept_objects, report.kept_bytes) =
                (report.kept_objects - 1, report.kept_bytes - bytes);
        }
        Ok(obsolete_intents)
    }

    /// Returns the list's key, unless there was nothing to write.
    async fn publish(
        &mut self,
        folder: &str,
        list: mica_format::gc::Prefixes,
    ) -> Result<Option<String>> {
        let Some(run) = self.run.filter(|_| !list.as_slice().is_empty()) else { return Ok(None) };
        self.lists += 1;
        let key = format!("{folder}{:016x}-{:016x}", run.number, self.lists);
        gc_lists::put_list(self.store, &key, &list).await.map(|()| Some(key))
    }

    /// Returns whether every attempt was answered.
    async fn delete(&self, keys: impl IntoIterator<Item = String, IntoIter: Send>) -> Result<bool> {
        let (mut keys, mut all_answered) = (keys.into_iter().peekable(), true);
        while self.run.is_some() && keys.peek().is_some() {
            let batch: Vec<_> = keys.by_ref().take(1024).collect();
            let deletes: Vec<_> = batch.iter().map(|key| self.store.client.remove(key)).collect();
            let answers: Vec<_> =
                stream::iter(deletes).buffer_unordered(DELETES_IN_FLIGHT).try_collect().await?;
            all_answered &= answers.into_iter().all(|at_first_attempt| at_first_attempt);
        }
        Ok(all_answered)
    }
}

/// Everything under `chunks/` and `packs/`, a page at a time.
pub(super) struct ObjectListing {
    /// The last of these is the one being read.
    listings: Vec<Paginator>,
}

impl ObjectListing {
    pub fn new() -> Self {
        Self { listings: ["packs/", "chunks/"].map(ListRequest::all).map(Paginator::new).into() }
    }

    pub async fn next(&mut self, store: &Store) -> Result<Option<Vec<Listed>>> {
        let Some(pages) = self.listings.last_mut() else { return Ok(None) };
        let page = pages.next(&store.client).await?.unwrap_or_default();
        self.listings.pop_if(|pages| pages.is_done());
        Ok(Some(page.objects))
    }
}
