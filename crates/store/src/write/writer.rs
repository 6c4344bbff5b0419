//! Turning batches of pages into a new root.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use mica_format::node::{Extent, Root};
use mica_format::{Hash, ObjectId};

use super::batch::{Batch, Encoded, Observer};
use super::objects::{Objects, PackNumbers};
use super::progress::Progress;
use crate::host::Work;
use crate::map::{self, Frames};
use crate::{Result, Store};

/// Changes go into the root whenever this many have gathered, which bounds the memory.
const MAX_CHANGES: usize = 1 << 19;

/// How many chunks are announced to the collector in one request.
const CHUNKS_PER_INTENT: usize = 8;

/// Each page may be given to a writer once.
pub struct Writer {
    store: Store,
    frames: Arc<dyn Frames>,
    observer: Option<Arc<Observer>>,
    root: Root,
    encoding: VecDeque<BoxFuture<'static, Encoded>>,
    /// Encoded chunks that wait to be announced.
    unreserved: Vec<Encoded>,
    changes: Vec<Extent>,
    objects: Objects,
}

impl Writer {
    pub fn new(store: &Store, frames: Arc<dyn Frames>, numbers: PackNumbers, base: Root) -> Self {
        let store = store.patient();
        let objects = Objects::new(store.clone(), frames.clone(), numbers);
        let (encoding, unreserved, changes) = Default::default();
        Self { store, frames, observer: None, root: base, encoding, unreserved, changes, objects }
    }

    /// Calls `observer` with each data frame's first page number, id and pages.
    pub fn with_observer(
        self,
        observer: impl Fn(u64, &Hash, &[u8]) + Send + Sync + 'static,
    ) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    pub fn with_progress(mut self, progress: Arc<Progress>) -> Self {
        self.objects.progress = progress;
        self
    }

    pub fn zero(&mut self, pages: Range<u64>) {
        self.changes.push(Extent::zeros(pages));
    }

    /// Maps pages to frames that the base root already has.
    pub fn map_extents(&mut self, extents: impl IntoIterator<Item = Extent>) {
        self.changes.extend(extents);
    }

    /// Waits while the encoders or the uploads are busy.
    pub async fn add(&mut self, batch: Batch) -> Result<()> {
        let codec = self.store.codec().clone();
        let observer = self.observer.clone();
        let encode = move || batch.encode(&codec, observer.as_deref());
        self.encoding.push_back(self.store.host().run(Work::Background, encode).boxed());
        self.place_encoded(self.store.host().cores()).await?;
        if self.changes.len() >= MAX_CHANGES {
            self.apply(false).await?;
        }
        Ok(())
    }

    /// Returns the new root, once everything that it needs is in the store.
    pub async fn finish(mut self, size_bytes: u64) -> Result<Root> {
        self.apply(false).await?;
        Ok(Root { size_bytes, ..self.root })
    }

    /// As [`Self::finish`], with all layers merged into one, and no node left in `vacated`.
    pub async fn finish_compacted(mut self, vacated: &BTreeSet<ObjectId>) -> Result<Root> {
        self.apply(true).await?;
        let root = map::evacuate(&self.root, vacated, &mut self.objects).await?;
        self.objects.flush().await.map(|()| root)
    }

    async fn place_encoded(&mut self, leave: usize) -> Result<()> {
        while self.encoding.len() > leave
            && let Some(encoding) = self.encoding.pop_front()
        {
            match encoding.await {
                batch if batch.chunk.is_some() => self.unreserved.push(batch),
                batch => self.place(batch).await?,
            }
            if self.unreserved.len() == CHUNKS_PER_INTENT {
                self.reserve_and_place().await?;
            }
        }
        Ok(())
    }

    async fn reserve_and_place(&mut self) -> Result<()> {
        self.objects.reserve(&mut self.unreserved).await?;
        for batch in std::mem::take(&mut self.unreserved) {
            self.place(batch).await?;
        }
        Ok(())
    }

    async fn place(&mut self, mut batch: Encoded) -> Result<()> {
        let placed = self.objects.place(&mut batch).await?;
        batch.extents(&placed, &mut self.changes);
        Ok(())
    }

    async fn apply(&mut self, fold: bool) -> Result<()> {
        self.place_encoded(0).await?;
        self.reserve_and_place().await?;
        let mut changes = std::mem::take(&mut self.changes);
        if changes.is_empty() && !fold {
            return Ok(());
        }
        changes.sort_unstable_by_key(|extent| extent.start);
        changes.dedup_by(|next, last| last.absorb(next));
        assert!(changes.is_sorted_by(|a, b| a.end() <= b.start), "a page was given twice");
        self.objects.end_data().await?;
        self.root = map::apply(&self.root, changes, fold, &*self.frames, &mut self.objects).await?;
        self.objects.flush().await
    }
}
