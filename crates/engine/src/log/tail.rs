//! The writing end of the log: its files, and how far each is written and synced.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mica_format::record::RecordId;

use super::Observer;
use super::layer::BaseLayer;
use super::pool::SegmentRef;
use super::segment::Segment;
use crate::files::File;

/// Spare files are kept, because overwriting a file is faster than allocating a new one.
const SPARES: usize = 16;

/// Numbers a segment file, and its place in the file of marks.
pub type Slot = u32;

pub struct Tail {
    /// The segment that is appended to.
    pub active: Option<ActiveSegment>,
    /// Every segment with entries, the active segment included.
    pub held: BTreeMap<Slot, UsedSegment>,
    pub spare: Vec<Spare>,
    /// The slots that have a file, whether that is in use, spare or being deleted.
    pub taken_slots: BTreeSet<Slot>,
    /// The held segments whose files have another name, and so must not be written again.
    pub shared: BTreeSet<Slot>,
    pub shared_since_freeze: usize,
    pub last_sequence: u64,
    /// Entries up to here survive a power cut, or were replaced by ones that do.
    pub synced: u64,
    /// Entries up to here are in `base`.
    pub covered: u64,
    pub base: RecordId,
    /// A checkpoint is reading the entries up to here.
    pub frozen: Option<u64>,
    /// It stays until a commit has its writes.
    pub layer: Option<BaseLayer>,
    /// The latest freeze, whether or not it has ended, had the entries up to here.
    pub last_frozen: u64,
    pub folder_is_synced: bool,
    pub paused: bool,
    pub observers: Vec<Arc<dyn Observer>>,
    /// A write of entries has failed, so a restart may find some that the index lacks.
    pub may_have_unindexed_entries: bool,
}

pub struct ActiveSegment {
    pub slot: Slot,
    pub segment: Arc<Segment>,
    /// Where the page that takes further entries is, and how much of it is used. A sync closes it.
    pub block: Option<(u32, usize)>,
    /// Every entry so far is kept here for the seal.
    pub entries: Vec<u8>,
}

pub struct UsedSegment {
    pub segment: Arc<Segment>,
    pub file_bytes: u64,
    /// Where the used part of the file ends.
    pub end: u32,
    pub first_sequence: u64,
    pub last_sequence: u64,
    pub synced: u64,
    /// A flush has covered entries in it, or may have.
    pub is_flushed: bool,
    /// It may have a mark, which must go before the segment does.
    pub is_marked: bool,
    /// For a segment that a restart found, this is the entry before its first torn one. Such a file
    /// is never written again, so that what is torn in it stays torn.
    pub recovered_to: Option<u64>,
    /// Some of it could not be read, so it cannot be emptied by copying.
    pub is_stuck: bool,
    /// A cut has put the file into the pool, which counts its size instead of the log.
    pub pooled: Option<SegmentRef>,
}

pub struct Spare {
    pub slot: Slot,
    pub file: Arc<dyn File>,
    pub file_bytes: u64,
}

impl UsedSegment {
    pub fn is_dead(&self) -> bool {
        // A file in the pool is never written again, so whoever reads it does not need its name here.
        if self.pooled.is_some() {
            self.live_bytes() == 0
        } else {
            Arc::strong_count(&self.segment) == 1
        }
    }

    /// Whether a layer keeps the file, so that dropping it here would free nothing.
    pub fn is_in_layer(&self) -> bool {
        self.pooled.as_ref().is_some_and(|it| !it.is_last())
    }

    pub fn live_bytes(&self) -> u64 {
        self.segment.live_bytes.load(Relaxed)
    }
}

impl Tail {
    pub fn new(base: RecordId, covered: u64) -> Self {
        let (active, held, spare, taken_slots, shared, frozen) = Default::default();
        let (last_sequence, synced) = (covered, covered);
        let (folder_is_synced, paused) = (false, false);
        Self {
            active,
            held,
            spare,
            taken_slots,
            shared,
            shared_since_freeze: 0,
            observers: Vec::new(),
            layer: None,
            last_frozen: covered,
            last_sequence,
            synced,
            covered,
            base,
            frozen,
            folder_is_synced,
            paused,
            may_have_unindexed_entries: false,
        }
    }

    /// Whether nothing would miss the segment, now or after a power cut. A flushed write has to
    /// stay until the write that replaced it is durable too.
    pub fn can_drop(&self, held: &UsedSegment) -> bool {
        held.is_dead()
            && (!held.is_flushed
                || held.last_sequence <= self.covered
                || held.segment.replaced_at.load(Relaxed) <= self.synced.max(self.covered))
    }

    pub fn is_rolled_back(&self) -> bool {
        self.layer.as_ref().is_some_and(|it| it.is_rollback)
    }

    /// A log that has given files away is likely to need as many before its next commit.
    pub fn max_spares(&self) -> usize {
        SPARES.max(self.shared_since_freeze)
    }

    pub fn file_bytes(&self) -> u64 {
        self.held_bytes() + self.spare_bytes()
    }

    pub fn spare_bytes(&self) -> u64 {
        self.spare.iter().map(|spare| spare.file_bytes).sum()
    }

    pub fn held_bytes(&self) -> u64 {
        self.held.values().map(|held| held.file_bytes).sum()
    }
}
