//! Assigning frames to objects, and uploading the objects.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::try_join_all;
use mica_format::frame::{FrameKind, FrameRef};
use mica_format::node::Node;
use mica_format::pack::PackBuilder;
use mica_format::{Hash, ObjectId, PAGE_BYTES, WriterId};
use tokio::task::JoinSet;

use super::batch::{Encoded, EncodedFrame};
use super::progress::Progress;
use crate::gc_lists::{self, Reservation, intent_key};
use crate::host::Work;
use crate::map::{Frames, NodeSink};
use crate::{Result, Store};

const PACK_BYTES: usize = 16 << 20;
const MIXED_PACK_BYTES: usize = 256 << 10;
/// Bounds the memory of a huge merge, which then waits for its uploads now and then.
const MAX_UNSENT_NODES: usize = 2048;

/// Hands out a writer's pack numbers, each once.
#[derive(Clone, Debug)]
pub struct PackNumbers {
    writer: WriterId,
    next: Arc<AtomicU64>,
}

impl PackNumbers {
    /// `run` must be greater than in any earlier process that had this writer's claim.
    pub fn new(writer: WriterId, run: u64) -> Self {
        Self { writer, next: Arc::new(AtomicU64::new(run << 30)) }
    }

    pub fn next_unused(&self) -> u64 {
        self.next.load(Ordering::Relaxed)
    }

    fn take(&self) -> u64 {
        self.next.fetch_add(1, Ordering::Relaxed)
    }
}

pub(super) struct Objects {
    store: Store,
    frames: Arc<dyn Frames>,
    numbers: PackNumbers,
    pub progress: Arc<Progress>,
    pack: Option<PackBuilder>,
    /// The pages of data in `pack`, which leaves out those of nodes.
    pack_data_pages: u64,
    uploads: JoinSet<Result<()>>,
    /// The pages and bytes of each object since the last [`Self::flush`].
    sizes: BTreeMap<ObjectId, (u32, u32)>,
    /// The most recently reserved chunks that are already in the store.
    existing: HashSet<Hash>,
    /// Nodes that cannot be fetched yet.
    unsent_nodes: HashMap<Hash, Arc<Node>>,
}

impl Objects {
    pub fn new(store: Store, frames: Arc<dyn Frames>, numbers: PackNumbers) -> Self {
        let (progress, pack, pack_data_pages, uploads, sizes, existing, unsent_nodes) =
            Default::default();
        Self {
            store,
            frames,
            numbers,
            progress,
            pack,
            pack_data_pages,
            uploads,
            sizes,
            existing,
            unsent_nodes,
        }
    }

    /// Gives each of these batches its chunk object, unless a collector has doomed that, or it is
    /// archived. Then it goes into a pack, because Azure refuses to overwrite an archived object.
    pub async fn reserve(&mut self, batches: &mut [Encoded]) -> Result<()> {
        let chunks: Vec<_> = batches.iter().filter_map(|batch| batch.chunk).collect();
        if chunks.is_empty() {
            return Ok(());
        }
        let intent = intent_key(self.numbers.writer, self.numbers.take());
        let reservations = gc_lists::reserve_chunks(&self.store, &intent, &chunks).await?;
        // A chunk that exists is safe from the collector only now that it is reserved.
        let this = &*self;
        let look_up = |(&chunk, &reservation): (&Hash, &Reservation)| async move {
            let object = ObjectId::Chunk(chunk);
            if reservation == Reservation::Doomed || this.sizes.contains_key(&object) {
                return Ok(None);
            }
            this.store.client.metadata(&object.key()).await
        };
        let found = try_join_all(chunks.iter().zip(&reservations).map(look_up)).await?;
        self.existing.clear();
        let batches = batches.iter_mut().filter(|batch| batch.chunk.is_some());
        for ((batch, reservation), found) in batches.zip(reservations).zip(found) {
            if reservation == Reservation::Doomed || found.is_some_and(|it| it.is_archived) {
                batch.chunk = None;
            } else if let Some(chunk) = batch.chunk
                && reservation == Reservation::Granted
                && found.is_some_and(|it| it.bytes == batch.bytes.len() as u64)
            {
                self.existing.insert(chunk);
            }
        }
        Ok(())
    }

    /// Returns where each frame will be after [`Self::flush`]. The batch's chunk must be reserved.
    pub async fn place(&mut self, batch: &mut Encoded) -> Result<Vec<FrameRef>> {
        let mut placed = Vec::with_capacity(batch.frames.len());
        self.progress.advance(batch.zero_pages() * PAGE_BYTES);
        let bytes = std::mem::take(&mut batch.bytes);
        let Some(hash) = batch.chunk else {
            for frame in &batch.frames {
                self.pack_data_pages += u64::from(frame.pages);
                placed.push(
                    self.pack_frame(frame.id, frame.pages, &bytes[frame.range.clone()]).await?,
                );
            }
            return Ok(placed);
        };
        let object = ObjectId::Chunk(hash);
        for &EncodedFrame { id, pages, ref range } in &batch.frames {
            let (offset, len) = (range.start as u32, range.len() as u32);
            placed.push(FrameRef { id, pages, object, offset, len });
        }
        let data_bytes = u64::from(batch.stored_pages()) * PAGE_BYTES;
        if self.sizes.insert(object, (batch.stored_pages(), bytes.len() as u32)).is_none()
            && !self.existing.contains(&hash)
        {
            self.upload(object, bytes, data_bytes).await?;
        } else {
            self.progress.advance(data_bytes);
        }
        Ok(placed)
    }

    /// Closes a large pack of data, so that a single live map node cannot keep it from being
    /// collected.
    pub async fn end_data(&mut self) -> Result<()> {
        match &self.pack {
            Some(pack) if pack.bytes_so_far() >= MIXED_PACK_BYTES => self.close_pack().await,
            _ => Ok(()),
        }
    }

    async fn pack_frame(&mut self, id: Hash, pages: u8, bytes: &[u8]) -> Result<FrameRef> {
        let pack = self.pack.get_or_insert_with(|| {
            PackBuilder::new(ObjectId::Pack {
                writer: self.numbers.writer,
                number: self.numbers.take(),
            })
        });
        if pack.bytes_so_far() >= PACK_BYTES / 8 {
            // The last frame and the directory come on top.
            pack.reserve(PACK_BYTES + PACK_BYTES / 32);
        }
        let placed = pack.push_bytes(id, pages, bytes);
        let (pages, bytes) = self.sizes.entry(placed.object).or_default();
        (*pages, *bytes) = (*pages + u32::from(placed.pages), *bytes + placed.len);
        if pack.bytes_so_far() >= PACK_BYTES {
            self.close_pack().await?;
        }
        Ok(placed)
    }

    async fn close_pack(&mut self) -> Result<()> {
        let Some(pack) = self.pack.take() else { return Ok(()) };
        let data_bytes = std::mem::take(&mut self.pack_data_pages) * PAGE_BYTES;
        self.upload(pack.id(), pack.finish(self.store.codec()).into(), data_bytes).await
    }

    /// Starts the upload as soon as the node has a slot for it. It counts as `data_bytes` of progress.
    async fn upload(&mut self, object: ObjectId, bytes: Bytes, data_bytes: u64) -> Result<()> {
        while let Some(ended) = self.uploads.try_join_next() {
            ended.expect("an upload neither panics nor is aborted")?;
        }
        let slot = self.store.client.upload_slot(self.uploads.is_empty()).await;
        let (store, progress) = (self.store.clone(), self.progress.clone());
        progress.start(data_bytes);
        self.uploads.spawn(async move {
            let _slot = slot;
            store.client.put(&object.key(), bytes).await.inspect(|()| progress.finish(data_bytes))
        });
        Ok(())
    }

    /// Returns once every frame that was placed is in the store.
    pub async fn flush(&mut self) -> Result<()> {
        self.sizes.clear();
        self.finish_uploads().await
    }

    async fn finish_uploads(&mut self) -> Result<()> {
        self.close_pack().await?;
        while let Some(ended) = self.uploads.join_next().await {
            ended.expect("an upload neither panics nor is aborted")?;
        }
        self.unsent_nodes.clear();
        Ok(())
    }
}

#[async_trait]
impl NodeSink for Objects {
    async fn load(&mut self, frames: &[FrameRef]) -> Result<Vec<Arc<Node>>> {
        let unsent = |frame: &FrameRef| self.unsent_nodes.get(&frame.id).cloned();
        let wanted: Vec<_> =
            frames.iter().filter(|frame| unsent(frame).is_none()).copied().collect();
        let mut loaded = self.frames.load_nodes(&wanted, &[]).await?.into_iter();
        Ok(frames.iter().filter_map(|frame| unsent(frame).or_else(|| loaded.next())).collect())
    }

    async fn store(&mut self, node: Node) -> Result<FrameRef> {
        let (codec, frames, node) =
            (self.store.codec().clone(), self.frames.clone(), Arc::new(node));
        let to_encode = node.clone();
        let encode = move || {
            let plain = to_encode.encode();
            let frame = codec.encode(FrameKind::Node, &plain);
            frames.keep(&frame.id, &plain);
            frame
        };
        let frame = self.store.host().run(Work::Background, encode).await;
        if self.unsent_nodes.len() >= MAX_UNSENT_NODES {
            self.finish_uploads().await?;
        }
        self.unsent_nodes.insert(frame.id, node);
        self.pack_frame(frame.id, frame.pages, &frame.bytes).await
    }

    fn note_replaced(&self, node: &FrameRef) {
        self.frames.note_replaced(node);
    }

    fn size_of(&self, object: &ObjectId) -> (u32, u32) {
        self.sizes.get(object).copied().unwrap_or_default()
    }
}
