//! Turning the frozen log into batches of whole pages for the store's writer.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::node::{ALL_SECTORS, Root};
use mica_format::segment::pages_of;
use mica_format::{CHUNK_BYTES, CHUNK_PAGES, Hash, PAGE, PAGE_BYTES};
use mica_store::host::Work;
use mica_store::{Batch, PackNumbers, Writer};

use super::caching::{Adoption, PendingFrames, cache_frames};
use crate::fetch::RootReader;
use crate::files::Wait;
use crate::local::LocalDisk;
use crate::log::{Index, LogExtent, Part, Parts};
use crate::pages::{ReadFault, sector_mask};
use crate::services::Services;
use crate::{Error, Result};

const SCAN_EXTENTS: usize = 4096;
const OLD_PAGES_IN_FLIGHT: usize = 32;

struct Upload<'a> {
    services: &'a Services,
    /// The disk whose log has the writes. A snapshot has none.
    local: Option<&'a LocalDisk>,
    frozen: Index,
    pending: Option<Arc<PendingFrames>>,
    base: Arc<Root>,
    writer: Writer,
    /// The dirty pages of the chunk that the scan is in.
    chunk: Vec<u64>,
    /// Dirty pages of earlier chunks, gathered until they fill a batch.
    scattered: Vec<u64>,
}

/// Uploads the frozen writes, and returns the root that has them on top of `base`.
pub async fn upload(
    local: &Arc<LocalDisk>,
    frozen: Index,
    adoption: Option<&Adoption>,
    base: Root,
    packs: PackNumbers,
    size_bytes: u64,
) -> Result<Root> {
    let pending = adoption.map(|adoption| adoption.pending.clone());
    let writer =
        Writer::new(&local.services.store, local.services.reader.clone(), packs, base.clone())
            .with_progress(local.appender.slowdown.progress.clone())
            .with_observer(cache_frames(local, pending.clone()));
    Upload::new(&local.services, Some(local), frozen, pending, base, writer).run(size_bytes).await
}

/// As [`upload`], for the writes of a snapshot. They stay in the cache.
pub async fn upload_layer(
    services: &Services,
    writes: Index,
    base: Root,
    packs: PackNumbers,
    size_bytes: u64,
) -> Result<Root> {
    let cache = services.cache.clone();
    let writer = Writer::new(&services.store, services.reader.clone(), packs, base.clone())
        .with_observer(move |_: u64, id: &Hash, pages: &[u8]| {
            cache.insert(id, pages, Default::default())
        });
    Upload::new(services, None, writes, None, base, writer).run(size_bytes).await
}

/// The pages that lie wholly within `bytes`.
fn pages_within(bytes: &Range<u64>) -> Range<u64> {
    bytes.start.div_ceil(PAGE_BYTES)..bytes.end / PAGE_BYTES
}

impl<'a> Upload<'a> {
    fn new(
        services: &'a Services,
        local: Option<&'a LocalDisk>,
        frozen: Index,
        pending: Option<Arc<PendingFrames>>,
        base: Root,
        writer: Writer,
    ) -> Self {
        let (base, (chunk, scattered)) = (Arc::new(base), Default::default());
        Self { services, local, frozen, pending, base, writer, chunk, scattered }
    }

    async fn run(mut self, size_bytes: u64) -> Result<Root> {
        let mut from = 0;
        loop {
            let extents: Vec<_> = self.frozen.within(from..u64::MAX).take(SCAN_EXTENTS).collect();
            let Some((offset, last)) = extents.last() else { break };
            from = offset + last.len;
            for (offset, extent) in extents {
                self.add_extent(offset..offset + extent.len, extent.is_zeros()).await?;
            }
        }
        self.end_chunk().await?;
        let rest = take(&mut self.scattered);
        self.send(rest, false).await?;
        Ok(self.writer.finish(size_bytes).await?)
    }

    async fn add_extent(&mut self, bytes: Range<u64>, is_zeros: bool) -> Result<()> {
        let (touched, whole) = (pages_of(bytes.clone()), pages_within(&bytes));
        if !is_zeros || whole.is_empty() {
            return self.add_pages(touched).await;
        }
        self.writer.zero(whole.clone());
        self.add_pages(touched.start..whole.start).await?;
        self.add_pages(whole.end..touched.end).await
    }

    async fn add_pages(&mut self, pages: Range<u64>) -> Result<()> {
        for page in pages {
            match self.chunk.last() {
                Some(&last) if last == page => continue,
                Some(&last) if last / CHUNK_PAGES != page / CHUNK_PAGES => self.end_chunk().await?,
                _ => {}
            }
            self.chunk.push(page);
        }
        Ok(())
    }

    async fn end_chunk(&mut self) -> Result<()> {
        let pages = take(&mut self.chunk);
        if pages.len() >= Batch::CHUNK_OBJECT_MIN_PAGES
            && self.is_whole_chunk(pages[0] / CHUNK_PAGES).await?
        {
            return self.send(pages, true).await;
        }
        self.scattered.extend(pages);
        if self.scattered.len() >= CHUNK_PAGES as usize {
            let full = self.scattered.drain(..CHUNK_PAGES as usize).collect();
            self.send(full, false).await?;
        }
        Ok(())
    }

    /// Whether every page of the chunk that the frozen writes leave alone is zeros.
    async fn is_whole_chunk(&mut self, chunk: u64) -> Result<bool> {
        let mut parts = Parts::new();
        self.frozen.plan(chunk * CHUNK_BYTES..(chunk + 1) * CHUNK_BYTES, &mut parts);
        for gap in parts.iter().filter(|part| part.extent.is_none()) {
            let extents = self
                .services
                .reader
                .extents(&self.base, pages_within(&gap.bytes), usize::MAX)
                .await?;
            if extents.iter().any(|extent| extent.data.is_some()) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn send(&mut self, pages: Vec<u64>, whole_chunk: bool) -> Result<()> {
        if pages.is_empty() {
            return Ok(());
        }

        let mut parts = Parts::new();
        for run in pages.chunk_by(|a, b| a + 1 == *b) {
            self.frozen
                .plan(run[0] * PAGE_BYTES..(run[0] + run.len() as u64) * PAGE_BYTES, &mut parts);
        }
        let old_pages = self.old_pages(&parts).await?;
        let pending = self.pending.clone();
        // A rescue saves what it can. A checkpoint must not commit a loss that a failover can avoid.
        let may_lose = self
            .local
            .is_some_and(|it| !it.has_mirrored_log() || it.lifecycle.check_running().is_err());
        let assemble = move || {
            let batch = assemble(pages, &parts, &old_pages, whole_chunk, may_lose);
            batch.inspect(|batch| pending.iter().for_each(|it| it.add_batch(batch, &parts)))
        };
        let assembled = self.services.store.host().run(Work::Background, assemble).await;
        let Some(local) = self.local else {
            let batch = assembled.map_err(Error::file(self.services.layers.pool.dir()))?;
            return Ok(self.writer.add(batch).await?);
        };
        let batch = match assembled {
            Err(ReadFault::Damaged) => {
                local.log.fail("writes in its log are corrupt".into());
                return local.check_running();
            }
            batch => batch.map_err(Error::file(&local.state.dir))?,
        };
        if let Some((page, _)) = batch.pages.iter().find(|(_, lost_sectors)| *lost_sectors != 0) {
            local.health.report_damage(Error::Lost(page * PAGE_BYTES).to_string());
        }
        local.health.staged_bytes.fetch_add(batch.data.len() as u64, Relaxed);
        Ok(self.writer.add(batch).await?)
    }

    /// Fetches the old page around each of `parts` that the log lacks, in order.
    async fn old_pages(&mut self, parts: &Parts) -> Result<Vec<OldPage>> {
        let gaps = parts.iter().filter(|part| part.extent.is_none());
        let mut partial: Vec<_> = gaps.flat_map(|gap| pages_of(gap.bytes.clone())).collect();
        partial.dedup();
        let (reader, root) = (self.services.reader.clone(), self.base.clone());
        let fetch = move |page| OldPage::fetch(reader.clone(), root.clone(), page);
        stream::iter(partial).map(fetch).buffered(OLD_PAGES_IN_FLIGHT).try_collect().await
    }
}

struct OldPage {
    page: u64,
    bytes: Vec<u8>,
    lost_sectors: u8,
}

impl OldPage {
    /// A page that the store has lost is marked as lost. It must not keep all other writes from
    /// being saved.
    async fn fetch(reader: Arc<RootReader>, root: Arc<Root>, page: u64) -> Result<Self> {
        for pause_ms in [200, 1000, 3000, 0] {
            match reader.page(&root, page).await {
                Ok((bytes, lost_sectors)) => return Ok(Self { page, bytes, lost_sectors }),
                Err(error) if error.is_transient() => return Err(error.into()),
                Err(_) => tokio::time::sleep(Duration::from_millis(pause_ms)).await,
            }
        }
        Ok(Self { page, bytes: vec![0; PAGE], lost_sectors: ALL_SECTORS })
    }
}

/// `parts` cover `pages` exactly, in order.
fn assemble(
    pages: Vec<u64>,
    parts: &[Part],
    old_pages: &[OldPage],
    whole_chunk: bool,
    may_lose: bool,
) -> Result<Batch, ReadFault> {
    let data = vec![0; pages.len() * PAGE];
    let mut batch =
        Batch { pages: pages.into_iter().map(|page| (page, 0)).collect(), data, whole_chunk };
    let (mut at, mut wait) = (0, Wait::No);
    for (index, Part { bytes, extent }) in parts.iter().enumerate() {
        let len = (bytes.end - bytes.start) as usize;
        let mut outcome = extent.as_ref().map(|it| it.read(&mut batch.data[at..][..len], wait));
        if let Some(Err(ReadFault::WouldBlock)) = outcome {
            // One by one, scattered pages would come off the SSD slower than a link carries them.
            for later in parts[index..].iter().filter_map(|it| it.extent.as_ref()) {
                let _ = later.read(&mut batch.data[at..][..later.len as usize], Wait::Later);
            }
            wait = Wait::Yes;
            outcome = extent.as_ref().map(|it| it.read(&mut batch.data[at..][..len], wait));
        }
        if let Some(Ok(())) = outcome {
            at += len;
            continue;
        }
        for page in pages_of(bytes.clone()) {
            let within = bytes.start.max(page * PAGE_BYTES)..bytes.end.min((page + 1) * PAGE_BYTES);
            let into = &mut batch.data[at..][..(within.end - within.start) as usize];
            let lost_sectors = match extent {
                Some(extent) => salvage(
                    &extent.slice(within.start - bytes.start..within.end - bytes.start),
                    into,
                    may_lose,
                )?,
                None => {
                    let old = &old_pages[old_pages.partition_point(|old| old.page < page)];
                    into.copy_from_slice(&old.bytes[at % PAGE..][..into.len()]);
                    old.lost_sectors
                }
            };
            batch.pages[at / PAGE].1 |= lost_sectors & sector_mask(within);
            at += into.len();
        }
    }
    Ok(batch)
}

/// Reads one page's share of an extent. If that is corrupt, it is saved as lost if `may_lose`,
/// and never as older data.
fn salvage(extent: &LogExtent, into: &mut [u8], may_lose: bool) -> Result<u8, ReadFault> {
    match extent.read(into, Wait::Yes) {
        Err(ReadFault::Damaged) if may_lose => {
            into.fill(0);
            Ok(ALL_SECTORS)
        }
        outcome => outcome.map(|()| 0),
    }
}
