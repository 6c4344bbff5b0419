//! Whether a disk's data enters the cache, and in which IO class.

use std::ops::Range;
use std::sync::Arc;

use mica_format::{Name, PAGE_BYTES};
use parking_lot::Mutex;

use super::settings::LiveSettings;
use crate::Cache;
use crate::cache::{Keep, Placement, TRANSIT};
use crate::policy::admission::{Misses, Streams};
use crate::policy::{Caching, Cutoff, Mode};

/// The cache counts as full from here on, because its shards fill unevenly.
const FULL_PERCENT: u64 = 95;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

pub struct CachePolicy {
    /// Marks the disk's lines in the cache.
    pub owner: u64,
    name: Name,
    cache: Arc<Cache>,
    settings: Arc<LiveSettings>,
    /// Whether the backing sends more than was asked for, which needs room for a moment.
    reads_ahead: bool,
    /// These are indexed by [`Direction`].
    streams: [Mutex<Streams>; 2],
    misses: Mutex<Misses>,
}

impl CachePolicy {
    pub fn new(
        name: &Name,
        cache: Arc<Cache>,
        settings: Arc<LiveSettings>,
        owner: u64,
        reads_ahead: bool,
    ) -> Self {
        let (streams, misses) = (Default::default(), Mutex::new(Misses::new()));
        Self { owner, name: name.clone(), cache, settings, reads_ahead, streams, misses }
    }

    /// Places a request by its IO class alone.
    pub fn classify(&self, request: &Range<u64>, direction: Direction) -> Placement {
        let classes = self.cache.classes.read();
        let class = classes.of(&self.name, request, direction == Direction::Write);
        let keep = if class.share_percent == 0 { Keep::No } else { Keep::Yes };
        Placement { keep, class: class.id, owner: self.owner, is_stream: false }
    }

    /// Follows sequential streams, for the sequential cutoff.
    pub fn track_stream(&self, request: &Range<u64>, direction: Direction) {
        self.streams[direction as usize].lock().add(request);
    }

    /// Whether the IO class or the sequential cutoff keeps the request out of the cache.
    pub fn rejects_write(&self, request: &Range<u64>) -> bool {
        self.classify(request, Direction::Write).keep == Keep::No
            || self.is_cut_off(request, Direction::Write)
    }

    /// The cutoff policy that applies. None does unless the request is part of a long stream.
    fn cutoff_of(&self, request: &Range<u64>, direction: Direction) -> Cutoff {
        let Caching { cutoff, cutoff_bytes, .. } = self.settings.caching();
        let is_long = || self.streams[direction as usize].lock().run_bytes(request) >= cutoff_bytes;
        if cutoff != Cutoff::Never && is_long() { cutoff } else { Cutoff::Never }
    }

    fn is_cut_off(&self, request: &Range<u64>, direction: Direction) -> bool {
        match self.cutoff_of(request, direction) {
            Cutoff::Full => self.cache.occupancy_percent() >= FULL_PERCENT,
            cutoff => cutoff == Cutoff::Always,
        }
    }

    fn nhit_is_active(&self) -> bool {
        let caching = self.settings.caching();
        caching.is_nhit && self.cache.occupancy_percent() >= caching.nhit_trigger_percent
    }

    /// Counts a miss, and returns whether the promotion policy admits its pages now.
    fn is_promoted(&self, miss: &Range<u64>) -> bool {
        let threshold = self.settings.caching().nhit_threshold;
        let cache_pages = self.cache.limit_bytes() / PAGE_BYTES;
        !self.nhit_is_active() || self.misses.lock().promotes(miss, threshold, cache_pages)
    }

    fn place_read(&self, request: &Range<u64>, is_promoted: impl FnOnce() -> bool) -> Placement {
        let place = self.classify(request, Direction::Read);
        let nowhere = Placement { keep: Keep::No, ..place };
        if place.keep == Keep::No || !self.settings.mode().keeps_misses() {
            nowhere
        } else if self.is_cut_off(request, Direction::Read) || !is_promoted() {
            if self.reads_ahead { Placement { class: TRANSIT, ..place } } else { nowhere }
        } else {
            let is_stream =
                self.reads_ahead && self.cutoff_of(request, Direction::Read) == Cutoff::Full;
            Placement { is_stream, ..place }
        }
    }

    pub fn place_miss(&self, request: &Range<u64>) -> Placement {
        self.place_read(request, || self.is_promoted(request))
    }

    /// Places what is fetched ahead of `request`. `None` means that it should not be fetched.
    pub fn place_read_ahead(&self, request: &Range<u64>) -> Option<Placement> {
        Some(self.place_read(request, || !self.nhit_is_active())).filter(|it| it.keep == Keep::Yes)
    }

    /// Places data that has just reached the backing.
    pub fn place_written(&self, bytes: &Range<u64>) -> Placement {
        let place = self.classify(bytes, Direction::Write);
        let keep = match self.settings.mode() {
            _ if place.keep == Keep::No => Keep::No,
            Mode::WriteInvalidate | Mode::PassThrough => Keep::No,
            Mode::WriteAround => Keep::IfCached,
            _ if !self.is_promoted(bytes) => Keep::IfCached,
            _ => Keep::Yes,
        };
        Placement { keep, ..place }
    }
}
