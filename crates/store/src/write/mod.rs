//! Staging a new root: pages in, uploaded objects and a [`Root`] out. Nothing is committed here.

mod batch;
mod objects;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

pub use batch::Batch;
use batch::Encoded;
use futures::FutureExt;
use futures::future::BoxFuture;
use mica_format::node::{Extent, Root};
use objects::Objects;
pub use objects::PackNumbers;

use crate::host::Work;
use crate::map::{self, Frames};
use crate::{Result, Store};

/// Changes go into the root whenever this many have gathered, which bounds the memory.
const MAX_CHANGES: usize = 1 << 19;

/// Each page may be given to a writer once.
pub struct Writer {
    store: Store,
    frames: Arc<dyn Frames>,
    cache_data: bool,
    root: Root,
    encoding: VecDeque<BoxFuture<'static, Encoded>>,
    changes: Vec<Extent>,
    objects: Objects,
}

impl Writer {
    pub fn new(store: &Store, frames: Arc<dyn Frames>, numbers: PackNumbers, base: Root) -> Self {
        let store = store.patient();
        let objects = Objects::new(store.clone(), frames.clone(), numbers);
        let (encoding, changes) = Default::default();
        Self { store, frames, cache_data: false, root: base, encoding, changes, objects }
    }

    /// Offers the data to the cache too, and not only the map.
    pub fn caching_data(self) -> Self {
        Self { cache_data: true, ..self }
    }

    pub fn zero(&mut self, pages: Range<u64>) {
        self.changes.push(Extent::zeros(pages));
    }

    /// Waits while the encoders or the uploads are busy.
    pub async fn add(&mut self, batch: Batch) -> Result<()> {
        let codec = self.store.codec().clone();
        let cache = self.cache_data.then(|| self.frames.clone());
        let encode = move || batch.encode(&codec, cache.as_deref());
        self.encoding.push_back(self.store.host().run(Work::Background, encode).boxed());
        self.place_encoded(self.store.host().cores()).await?;
        if self.changes.len() >= MAX_CHANGES {
            self.apply().await?;
        }
        Ok(())
    }

    /// The new root, once everything that it needs is in the store.
    pub async fn finish(mut self, size_bytes: u64) -> Result<Root> {
        self.apply().await?;
        Ok(Root { size_bytes, ..self.root })
    }

    async fn place_encoded(&mut self, leave: usize) -> Result<()> {
        while self.encoding.len() > leave
            && let Some(encoding) = self.encoding.pop_front()
        {
            let mut batch = encoding.await;
            let placed = self.objects.place(&mut batch).await?;
            batch.extents(&placed, &mut self.changes);
        }
        Ok(())
    }

    async fn apply(&mut self) -> Result<()> {
        self.place_encoded(0).await?;
        let mut changes = std::mem::take(&mut self.changes);
        if changes.is_empty() {
            return Ok(());
        }
        changes.sort_unstable_by_key(|extent| extent.start);
        changes.dedup_by(|next, last| last.absorb(next));
        assert!(changes.is_sorted_by(|a, b| a.end() <= b.start), "a page was given twice");
        self.root =
            map::apply(&self.root, changes, false, &*self.frames, &mut self.objects).await?;
        self.objects.flush().await
    }
}
