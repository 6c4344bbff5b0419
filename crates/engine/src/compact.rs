//! Compaction: rewriting what is still used in mostly dead objects, so that GC can delete them.

use std::collections::BTreeSet;
use std::sync::Arc;

use mica_format::node::{Extent, ObjectUse, Root};
use mica_format::record::{Contents, Coverage};
use mica_format::{CHUNK_PAGES, Name, ObjectId, PAGE_BYTES, Space};
use mica_store::{Batch, PackNumbers, Purpose, Store, Subject, Writer, map};

use crate::base::Base;
use crate::{Engine, Error, Result};

const SCAN_EXTENTS: usize = 1 << 14;

/// When compaction pays, and how much one commit of it rewrites.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// Less than this is not worth a commit.
    pub min_gain_bytes: u64,
    pub budget_bytes: u64,
}

impl Policy {
    /// Beside a guest: small steps, and only for a clear gain.
    pub const BACKGROUND: Self = Self { min_gain_bytes: 16 << 20, budget_bytes: 256 << 20 };
    /// When GC asks for it.
    pub const THOROUGH: Self = Self { min_gain_bytes: 64 << 10, budget_bytes: 1 << 30 };

    /// The table counts pages that a newer layer hides as used, until the layers are merged.
    fn should_fold(self, root: &Root) -> bool {
        let Some((oldest, newer)) = root.layers.split_first() else { return false };
        let hiding: u64 = newer.iter().map(|layer| layer.data_pages + layer.zero_pages).sum();
        !newer.is_empty()
            && hiding >= oldest.data_pages / 8
            && hiding * PAGE_BYTES >= self.min_gain_bytes
    }

    /// The emptiest objects among those that are a third dead or more, if they hold enough waste.
    fn victims(self, rows: &[ObjectUse], shared: &BTreeSet<ObjectId>) -> BTreeSet<ObjectId> {
        let used_bytes = |row: &ObjectUse| {
            u64::from(row.total_bytes) * row.used_pages.min(row.total_pages.into())
                / u64::from(row.total_pages.max(1))
        };
        let is_sparse = |row: &&ObjectUse| {
            row.used_pages * 3 < u64::from(row.total_pages) * 2 && !shared.contains(&row.object)
        };
        let mut sparse: Vec<_> = rows.iter().filter(is_sparse).collect();
        let gain_bytes: u64 =
            sparse.iter().map(|row| u64::from(row.total_bytes) - used_bytes(row)).sum();
        if gain_bytes < self.min_gain_bytes.max(rows.iter().map(used_bytes).sum::<u64>() / 8) {
            return BTreeSet::new();
        }
        sparse.sort_by_key(|row| row.used_pages * 1000 / u64::from(row.total_pages));
        let mut spent_bytes = 0;
        let within_budget = |row: &&ObjectUse| {
            let has_room = spent_bytes < self.budget_bytes;
            spent_bytes += row.used_pages * PAGE_BYTES;
            has_room
        };
        sparse.into_iter().take_while(within_budget).map(|row| row.object).collect()
    }
}

/// One commit's worth of work.
pub enum Step {
    Fold,
    Vacate(BTreeSet<ObjectId>),
}

pub struct Compactor<'a> {
    pub store: &'a Store,
    pub base: &'a Arc<Base>,
    pub policy: Policy,
}

impl Compactor<'_> {
    /// `None` if nothing pays.
    pub async fn plan(&self, contents: &Contents) -> Result<Option<Step>> {
        if self.policy.should_fold(&contents.root) {
            return Ok(Some(Step::Fold));
        }
        let rows = map::rows(&**self.base, &contents.root).await?;
        let wanted = self.policy.victims(&rows, &BTreeSet::new());
        if wanted.is_empty() {
            return Ok(None);
        }
        let victims = self.policy.victims(&rows, &self.shared(contents, &rows).await?);
        Ok((!victims.is_empty()).then_some(Step::Vacate(victims)))
    }

    /// Those of the disk's objects that a snapshot or its parent uses too. A copy of them would free nothing.
    async fn shared(&self, contents: &Contents, own: &[ObjectUse]) -> Result<BTreeSet<ObjectId>> {
        let mut others = self.store.summaries(Space::Snapshot, "").await?;
        let parent = contents.parent.as_ref().and_then(|parent| {
            parent.strip_prefix("disk:")?.split('@').next()?.parse::<Name>().ok()
        });
        if let Some(parent) = parent {
            others.extend(self.store.summary(&Subject::disk(&parent)).await.ok());
        }
        let own: BTreeSet<_> = own.iter().map(|row| row.object).collect();
        let mut shared = BTreeSet::new();
        for other in others.iter().filter(|other| other.head.contents.uuid != contents.uuid) {
            // One that was deleted meanwhile shares nothing.
            let rows = map::rows(&**self.base, &other.head.contents.root).await.unwrap_or_default();
            shared.extend(rows.iter().map(|row| row.object).filter(|object| own.contains(object)));
        }
        Ok(shared)
    }

    /// The same disk after `step`, uploaded.
    pub async fn stage(&self, step: &Step, root: &Root, packs: PackNumbers) -> Result<Root> {
        let mut writer = Writer::new(self.store, self.base.clone(), packs, root.clone());
        let Step::Vacate(victims) = step else {
            return Ok(writer.finish_compacted(&BTreeSet::new()).await?);
        };
        let base = self.base.clone();
        writer = writer
            .showing_data(move |_, id, pages| mica_store::map::Frames::keep(&*base, id, pages));
        let (mut from, mut moving, mut pages) = (0, Vec::new(), 0);
        loop {
            let extents = self.base.extents(root, from..u64::MAX, SCAN_EXTENTS).await?;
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

    async fn read(&self, pages: &[Extent]) -> Result<Batch> {
        let lost_sectors = |extent: &Extent| extent.data.map_or(0, |data| data.lost_sectors);
        let numbers = pages.iter().map(|extent| (extent.start, lost_sectors(extent))).collect();
        Ok(Batch { pages: numbers, data: self.base.bytes_of(pages).await?, whole_chunk: false })
    }
}

impl Engine {
    /// Compacts the disk until nothing pays, and says whether it did anything. A disk that another
    /// node holds is that node's to compact. One that nobody holds gives way to anyone who attaches it.
    pub async fn compact(&self, name: &Name) -> Result<bool> {
        let mut steps = 0;
        while match self.disk(name)?.filter(|disk| disk.writer().is_some()) {
            Some(disk) => disk.compact(Policy::THOROUGH).await?,
            None => self.compact_detached(&Subject::disk(name)).await?,
        } {
            steps += 1;
        }
        Ok(steps > 0)
    }

    async fn compact_detached(&self, subject: &Subject) -> Result<bool> {
        let store = self.store();
        let compactor = Compactor { store, base: &self.node.base, policy: Policy::THOROUGH };
        let summary = store.summary(subject).await?;
        let step = if summary.held.is_none() {
            compactor.plan(&summary.head.contents).await?
        } else {
            None
        };
        let Some(step) = step else { return Ok(false) };
        let (claim, head) = store.claim_existing(subject, self.holder(), Purpose::Maintain).await?;
        match compactor.stage(&step, &head.contents.root, PackNumbers::new(claim.writer(), 0)).await
        {
            Ok(root) => {
                let coverage = Coverage { maintenance: true, ..Coverage::default() };
                store
                    .release(claim, Contents { root, ..head.contents }, coverage)
                    .await
                    .map(|_| true)
                    .map_err(Error::from)
            }
            Err(error) => Err(claim.abandon(store, error).await),
        }
    }
}
