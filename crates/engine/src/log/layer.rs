//! A layer: the writes that a log held at one instant, which snapshots and their forks share.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::{Arc, OnceLock, Weak};

use mica_format::segment::Mark;
use minicbor::{Decode, Encode};
use parking_lot::Mutex;

use super::LogExtent;
use super::index::Index;
use super::pool::{SegmentPool, SegmentRef};
use super::recover::read_segment;

/// Says which entries of a file in the pool belong to a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct LayerSegment {
    #[n(0)]
    pub(super) nonce: u64,
    /// The layer's root has the entries up to this sequence number.
    #[n(1)]
    pub(super) covered: u64,
    /// Entries after this one may have been torn before the layer was made.
    #[n(2)]
    pub(super) whole_to: u64,
    #[n(3)]
    pub(super) last: u64,
}

/// All layers of a node. Those with the same segments are one, so that they share their index.
pub struct Layers {
    pub pool: Arc<SegmentPool>,
    open: Mutex<HashMap<Arc<[LayerSegment]>, Weak<Layer>>>,
}

pub struct Layer {
    /// They are in order from old to new.
    pub segments: Arc<[LayerSegment]>,
    /// There is one for each segment, unless its file is missing.
    pub(super) files: Vec<Option<SegmentRef>>,
    pool: Arc<SegmentPool>,
    /// A cut leaves the log's frozen and its newer writes here, until the index is first needed.
    unmerged: Mutex<Option<[Index; 2]>>,
    index: OnceLock<Index>,
}

impl Layers {
    pub fn new(pool: SegmentPool) -> Self {
        Self { pool: Arc::new(pool), open: Mutex::default() }
    }

    /// This reads nothing yet.
    pub fn open(&self, segments: &[LayerSegment]) -> Arc<Layer> {
        self.open_with(segments, None)
    }

    pub(super) fn open_with(
        &self,
        segments: &[LayerSegment],
        indexes: Option<[Index; 2]>,
    ) -> Arc<Layer> {
        let mut open = self.open.lock();
        if let Some(layer) = open.get(segments).and_then(Weak::upgrade) {
            return layer;
        }
        let files = segments.iter().map(|it| self.pool.get(it.nonce)).collect();
        let (pool, unmerged, index) = (self.pool.clone(), indexes.into(), OnceLock::new());
        let layer = Arc::new(Layer { segments: segments.into(), files, pool, unmerged, index });
        open.retain(|_, layer| layer.strong_count() > 0);
        open.insert(layer.segments.clone(), Arc::downgrade(&layer));
        layer
    }

    /// Returns the layer without the segments that `index` does not use, if there are any.
    pub(super) fn pruned(&self, layer: &Layer, index: &[Index]) -> Option<Arc<Layer>> {
        let used: HashSet<_> = index.iter().flat_map(Index::nonces).collect();
        let kept: Vec<_> =
            layer.segments.iter().copied().filter(|it| used.contains(&it.nonce)).collect();
        (kept.len() < layer.segments.len()).then(|| self.open(&kept))
    }
}

impl Layer {
    /// After a restart, the first call reads the entries of every segment from the SSD.
    pub fn index(&self) -> io::Result<&Index> {
        let mut unmerged = self.unmerged.lock();
        if let Some(index) = self.index.get() {
            return Ok(index);
        }
        let index = match unmerged.take() {
            Some(indexes) => Index::merged(indexes),
            None => self.read()?,
        };
        Ok(self.index.get_or_init(|| index))
    }

    fn read(&self) -> io::Result<Index> {
        let mut writes = Vec::new();
        for (&LayerSegment { nonce, covered, whole_to, last }, file) in
            self.segments.iter().zip(&self.files)
        {
            let path = self.pool.path(nonce);
            let missing =
                || io::Error::other(format!("writes are missing from {}", path.display()));
            let (pooled, mark) =
                (&file.as_ref().ok_or_else(missing)?.file, Mark { nonce, synced: whole_to });
            let found = read_segment(
                self.pool.files.open(&path)?,
                |it| it.nonce == nonce,
                Some(mark),
                covered,
            )?;
            let found = found.filter(|it| it.held.last_sequence >= whole_to).ok_or_else(missing)?;
            let mut opened = pooled.opened.lock();
            let segment = opened.upgrade().unwrap_or(found.held.segment);
            *opened = Arc::downgrade(&segment);
            let entries =
                found.entries.iter().filter(|it| it.sequence > covered && it.sequence <= last);
            writes.extend(entries.map(|it| (it.offset, LogExtent::of(it, &segment), 0)));
        }
        Ok(Index::of(writes, u64::MAX))
    }
}

/// The layer that a log has started from, or was rolled back to.
#[derive(Clone)]
pub struct BaseLayer {
    pub layer: Arc<Layer>,
    /// All of its writes count as the log's entry with this sequence number.
    pub sequence: u64,
    /// Whether it lies on another root than the disk's last commit.
    pub is_rollback: bool,
}
