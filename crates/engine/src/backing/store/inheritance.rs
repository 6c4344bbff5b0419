//! Copying the cache of the node that had a disk before.
//!
//! This node walks its own map, and asks the last owner for the frames that it finds. The store is
//! never asked. Where the last owner lacks a part of the map, the pages under it are skipped.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use async_trait::async_trait;
use mica_format::frame::FrameRef;
use mica_format::node::{Node, Root};
use mica_format::peer::Reply;
use mica_format::supply::{MAX_LISTED, Query};
use mica_format::{Hash, Id, PAGE_BYTES};
use mica_store::map::{self, Frames};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::hot_set::HotSet;
use crate::cache::{Keep, Placement};
use crate::fetch::{Order, Patience, Supplier};
use crate::local::{Direction, LocalDisk};
use crate::peers::PeerError;

const FRAMES_AT_ONCE: usize = 256;
const EXTENTS_AT_ONCE: usize = 1024;
/// Of a longer read, only this many pages are copied ahead of the other reads.
const MAX_READ_PAGES: u32 = 4096;
/// A copy may fill the cache up to this. In a fuller cache, it may replace half of the contents.
const FULL_PERCENT: u64 = 90;

pub struct Inheritance {
    local: Arc<LocalDisk>,
    last_owner: Mutex<Option<Id>>,
    wanted: Notify,
}

/// One pass over a root.
struct Copier<'a> {
    local: &'a LocalDisk,
    supplier: &'a Supplier,
    root: Root,
    max_frames: u64,
    copied_frames: AtomicU64,
    has_failed: AtomicBool,
}

/// The frames for the next query, which all go to one place in the cache.
#[derive(Default)]
struct Batch {
    frames: Vec<FrameRef>,
    place: Placement,
}

impl Inheritance {
    pub fn new(local: Arc<LocalDisk>) -> Self {
        Self { local, last_owner: Mutex::default(), wanted: Notify::new() }
    }

    /// This is `None` on a node without a peer address.
    pub fn last_owner(&self) -> Option<Id> {
        *self.last_owner.lock()
    }

    pub fn set_last_owner(&self, node: Id) {
        if self.local.services.peers.own().is_some_and(|own| own.node != node) {
            *self.last_owner.lock() = Some(node);
        }
    }

    /// Starts the copy, or starts it again with the present root.
    pub fn begin_copy(&self) {
        self.wanted.notify_one();
    }

    /// Returns the last owner if it is known to be a peer.
    pub fn supplier(&self) -> Option<Supplier> {
        self.local.services.reader.fetcher.peers.known(self.last_owner()?)
    }

    /// If the last owner is of no help, the hot set in the store takes its place.
    pub async fn run(&self, hot_set: &HotSet) {
        self.wanted.notified().await;
        loop {
            tokio::select! {
                biased;
                () = self.wanted.notified() => {}
                has_helped = self.copy(hot_set) => {
                    if has_helped != Some(true) {
                        hot_set.fetch();
                    }
                    self.wanted.notified().await;
                }
            }
        }
    }

    /// Copies the recent reads, newest first, and then the rest. It returns whether it got anything.
    async fn copy(&self, hot_set: &HotSet) -> Option<bool> {
        let local = &*self.local;
        let node = self.last_owner().filter(|_| local.settings.mode().keeps_misses())?;
        if self.supplier().is_none() {
            local.services.peers.with_id(node).await.ok()?;
        }
        let supplier = self.supplier()?;
        let reads = self.ask_for_reads(&supplier, hot_set).await?;
        hot_set.reads.inherit(&reads);

        let cache = &local.services.cache;
        let percent = FULL_PERCENT.saturating_sub(cache.occupancy_percent()).max(50);
        let copier = Copier {
            local,
            supplier: &supplier,
            root: local.head().contents.root,
            max_frames: cache.capacity_frames() * percent / 100,
            copied_frames: 0.into(),
            has_failed: false.into(),
        };
        let mut batch = Batch::default();
        for pages in reads.into_iter().rev().chain(std::iter::once(0..u64::MAX)) {
            copier.copy_range(pages, &mut batch).await;
        }
        copier.fetch(&batch.frames, batch.place).await;
        Some(!copier.has_failed.load(Relaxed) && copier.copied_frames.load(Relaxed) > 0)
    }

    /// A lost node does not answer at all, so the store's hot set is fetched once it is late.
    async fn ask_for_reads(
        &self,
        supplier: &Supplier,
        hot_set: &HotSet,
    ) -> Option<Vec<Range<u64>>> {
        let peers = &self.local.services.reader.fetcher.peers;
        let query = Query::Reads(self.local.head().contents.uuid);
        let mut asking = std::pin::pin!(peers.query(supplier, query));
        let reply = tokio::select! {
            biased;
            reply = &mut asking => reply,
            () = peers.until_late(supplier, Patience::Long) => {
                peers.avoid(supplier, &PeerError::Slow);
                hot_set.fetch();
                asking.await
            }
        };
        let Ok(Reply::Reads(reads)) = reply else { return None };
        let range = |(start, pages): (u64, u32)| {
            start..start.saturating_add(pages.min(MAX_READ_PAGES).into())
        };
        Some(reads.into_iter().take(MAX_LISTED).map(range).collect())
    }
}

impl Copier<'_> {
    fn is_over(&self) -> bool {
        self.has_failed.load(Relaxed) || self.copied_frames.load(Relaxed) >= self.max_frames
    }

    async fn copy_range(&self, mut pages: Range<u64>, batch: &mut Batch) {
        while !pages.is_empty() && !self.is_over() {
            let (extents, stopped) =
                map::extents_until_error(self, &self.root.layers, pages.clone(), EXTENTS_AT_ONCE)
                    .await;
            pages.start = match (stopped, extents.last()) {
                (Some((skipped, _)), _) => skipped.end,
                (None, Some(last)) if extents.len() == EXTENTS_AT_ONCE => last.end(),
                (None, _) => pages.end,
            };
            for (extent, data) in extents.into_iter().filter_map(|it| Some((it, it.data?))) {
                let bytes = extent.start * PAGE_BYTES..extent.end() * PAGE_BYTES;
                let place = self.local.cache_policy.classify(&bytes, Direction::Read);
                if place.keep != Keep::Yes || self.local.services.cache.touch(&data.frame.id) {
                    continue;
                }
                if place != batch.place || batch.frames.len() == FRAMES_AT_ONCE {
                    self.fetch(&std::mem::take(&mut batch.frames), batch.place).await;
                    batch.place = place;
                }
                if batch.frames.iter().all(|frame| frame.id != data.frame.id) {
                    batch.frames.push(data.frame);
                }
            }
            tokio::task::yield_now().await;
        }
    }

    /// No reader waits for these frames, since the copy may be slower than the store.
    async fn fetch(&self, frames: &[FrameRef], place: Placement) {
        if self.is_over() {
            return;
        }
        let room = self.max_frames - self.copied_frames.load(Relaxed);
        let order = Order::new(&frames[..frames.len().min(room as usize)], place, None);
        let outcome = self.local.services.reader.fetcher.peers.ask(self.supplier, &order).await;
        self.has_failed.fetch_or(outcome.is_err(), Relaxed);
        self.copied_frames.fetch_add(order.arrived_frames() as u64, Relaxed);
    }
}

#[async_trait]
impl Frames for Copier<'_> {
    fn cached_node(&self, frame: &FrameRef) -> Option<Arc<Node>> {
        self.local.services.reader.cached_node(frame)
    }

    async fn load_nodes(
        &self,
        wanted: &[FrameRef],
        _: &[FrameRef],
    ) -> mica_store::Result<Vec<Arc<Node>>> {
        let services = &self.local.services;
        let lacking = || wanted.iter().copied().filter(|it| !services.cache.contains(&it.id));
        let frames: Vec<_> = lacking().collect();
        self.fetch(&frames, Placement::default()).await;
        let missing = lacking().next();
        match missing {
            Some(frame) => Err(mica_store::Error::Missing(frame.object.key())),
            None => services.reader.load_nodes(wanted, &[]).await,
        }
    }

    fn keep(&self, _: &Hash, _: &[u8]) {}
}
