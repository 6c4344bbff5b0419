//! Compaction: rewriting what is still used in mostly dead objects, so that GC can delete them, and
//! in small packs, so that a scan needs fewer GETs.

mod policy;

use std::collections::BTreeSet;
use std::sync::Arc;

use mica_format::node::{ALL_SECTORS, Extent, ObjectUse, Root};
use mica_format::record::{Contents, Coverage, Holder};
use mica_format::{CHUNK_PAGES, Name, ObjectId, PAGE, Space};
use mica_store::{Batch, PackNumbers, Purpose, Store, Subject, Summary, Writer, map};
pub use policy::{MIN_SMALL_PACKS, Policy};

use crate::Result;
use crate::fetch::RootReader;
use crate::services::Services;

const SCAN_EXTENTS: usize = 1 << 14;

/// One commit's worth of work.
pub enum Step {
    /// Merges the layers of the map.
    Fold,
    /// Moves all that is still used out of these objects.
    Vacate(BTreeSet<ObjectId>),
}

pub struct Compactor<'a> {
    store: &'a Store,
    reader: &'a Arc<RootReader>,
    holder: &'a Holder,
    policy: Policy,
    /// If this is set, a page that cannot be read is marked as lost, and reported here.
    on_lost_page: Option<&'a (dyn Fn(u64) + Sync)>,
    /// See [`Self::among`].
    listed: Option<&'a ListedNames>,
}

/// The store's disks and snapshots, each in the order of their names.
pub struct ListedNames {
    pub disks: Vec<Summary>,
    pub snapshots: Vec<Summary>,
}

impl<'a> Compactor<'a> {
    pub fn new(Services { store, reader, holder, .. }: &'a Services, policy: Policy) -> Self {
        Self { store, reader, holder, policy, on_lost_page: None, listed: None }
    }

    /// Plans with these names, instead of listing them again for each disk.
    pub fn among(self, listed: &'a ListedNames) -> Self {
        Self { listed: Some(listed), ..self }
    }

    /// Goes on where pages are missing. It marks them as lost, and calls `report` with each.
    pub fn salvaging(self, report: &'a (dyn Fn(u64) + Sync)) -> Self {
        Self { on_lost_page: Some(report), ..self }
    }

    /// Returns `None` if no step is worth its cost.
    pub async fn plan(&self, disk: &Subject, contents: &Contents) -> Result<Option<Step>> {
        if self.policy.should_fold(&contents.root) {
            return Ok(Some(Step::Fold));
        }
        let rows = map::rows(&**self.reader, &contents.root).await?;
        let wanted = self.policy.victims(&rows, &BTreeSet::new());
        if wanted.is_empty() {
            return Ok(None);
        }
        let victims = self.policy.victims(&rows, &self.shared(disk, contents, &rows).await?);
        Ok((!victims.is_empty()).then_some(Step::Vacate(victims)))
    }

    /// Returns the disk's objects that a snapshot or its parent uses too. Copying those would free
    /// nothing.
    async fn shared(
        &self,
        disk: &Subject,
        contents: &Contents,
        uses: &[ObjectUse],
    ) -> Result<BTreeSet<ObjectId>> {
        let parent = contents.parent.as_ref().and_then(|parent| {
            parent.strip_prefix("disk:")?.split('@').next()?.parse::<Name>().ok()
        });
        let mut fetched;
        let others: Vec<&Summary> = match self.listed {
            Some(ListedNames { disks, snapshots }) => {
                let find =
                    |name: Name| disks.binary_search_by(|it| it.subject.name.cmp(&name)).ok();
                snapshots.iter().chain(parent.and_then(find).map(|index| &disks[index])).collect()
            }
            None => {
                fetched = self.store.summaries(Space::Snapshot, "").await?;
                if let Some(parent) = parent {
                    fetched.extend(self.store.summary(&Subject::disk(&parent)).await.ok());
                }
                fetched.iter().collect()
            }
        };
        let own: BTreeSet<_> = uses.iter().map(|row| row.object).collect();
        let mut shared = BTreeSet::new();
        for other in others.iter().filter(|other| other.head.contents.uuid != contents.uuid) {
            // A snapshot that was deleted meanwhile shares nothing.
            let rows =
                map::rows(&**self.reader, &other.head.contents.root).await.unwrap_or_default();
            shared.extend(rows.iter().map(|row| row.object).filter(|object| own.contains(object)));
        }
        // A copy of the source's data would count against the quota. Finding the source takes
        // requests, so that waits until something is left to copy.
        if mica_format::quota::needs_first_commit(contents)
            && !self.policy.victims(uses, &shared).is_empty()
        {
            let source = self.store.first_commit(disk, contents.uuid).await?.contents.root;
            shared.extend(map::rows(&**self.reader, &source).await?.iter().map(|row| row.object));
        }
        Ok(shared)
    }

    /// Uploads the result of `step`, and returns the new root, which has the same data.
    pub async fn stage(&self, step: &Step, root: &Root, packs: PackNumbers) -> Result<Root> {
        let mut writer = Writer::new(self.store, self.reader.clone(), packs, root.clone());
        let Step::Vacate(victims) = step else {
            return Ok(writer.finish_compacted(&BTreeSet::new()).await?);
        };
        let reader = self.reader.clone();
        writer = writer
            .with_observer(move |_, id, pages| mica_store::map::Frames::keep(&*reader, id, pages));
        let (mut from, mut moving, mut pages) = (0, Vec::new(), 0);
        loop {
            let extents = self.reader.extents(root, from..u64::MAX, SCAN_EXTENTS).await?;
            let Some(last) = extents.last() else { break };
            from = last.end();
            for extent in extents.into_iter().filter(|extent| {
                extent.data.is_some_and(|data| victims.contains(&data.frame.object))
            }) {
                for page in extent.start..extent.end() {
                    moving.extend(extent.clip(page..page + 1));
                    pages += 1;
                    if pages % CHUNK_PAGES == 0 {
                        writer.add(self.read(&std::mem::take(&mut moving)).await?).await?;
                    }
                }
            }
        }
        writer.add(self.read(&moving).await?).await?;
        Ok(writer.finish_compacted(victims).await?)
    }

    /// Each of `pages` is an extent of one page.
    async fn read(&self, pages: &[Extent]) -> Result<Batch> {
        let mut batch = Batch::default();
        let is_together = |a: &Extent, b: &Extent| {
            self.on_lost_page.is_none() || a.data.map(|it| it.frame) == b.data.map(|it| it.frame)
        };
        for run in pages.chunk_by(is_together) {
            let (data, lost) = match (self.reader.bytes_of(run).await, self.on_lost_page) {
                (Err(error), Some(report)) if !error.is_transient() => {
                    run.iter().for_each(|page| report(page.start));
                    (vec![0; run.len() * PAGE], ALL_SECTORS)
                }
                (data, _) => (data?, 0),
            };
            let lost_sectors = |page: &Extent| page.data.map_or(0, |data| data.lost_sectors) | lost;
            batch.pages.extend(run.iter().map(|page| (page.start, lost_sectors(page))));
            batch.data.extend(data);
        }
        Ok(batch)
    }

    /// Commits one step for a disk that nobody holds, and returns whether there was one to take.
    /// Its claim gives way to anyone who attaches the disk.
    pub async fn compact_detached(&self, subject: &Subject) -> Result<bool> {
        let store = self.store;
        let summary = store.summary(subject).await?;
        if summary.held.is_some() {
            return Ok(false);
        }
        let Some(step) = self.plan(subject, &summary.head.contents).await? else {
            return Ok(false);
        };
        let (claim, head) = store.claim_existing(subject, self.holder, Purpose::Maintain).await?;
        let packs = PackNumbers::new(claim.writer(), 0);
        let root = match self.stage(&step, &head.contents.root, packs).await {
            Ok(root) => root,
            Err(error) => return Err(claim.abandon(store, error).await),
        };
        let coverage = Coverage { maintenance: true, ..Coverage::default() };
        store.release(claim, Contents { root, ..head.contents }, coverage).await?;
        Ok(true)
    }
}
