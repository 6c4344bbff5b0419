//! Where a disk's data goes in the cache, and the counts of how that went.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mica_format::{Hash, PAGE_BYTES};
use mica_store::host::Work;

use super::Disk;
use crate::cache::{Keep, Place, TRANSIT};
use crate::log::Part;
use crate::policy::{Caching, Cutoff, MAX_CLASSES, Mode};
use crate::stats::{Activity, ClassStats, Count};
use crate::{Block, Change};

/// Shards fill unevenly, so the last lines stay free for long.
const FULL_PERCENT: u64 = 95;

impl Disk {
    pub(super) fn caching(&self) -> Caching {
        self.settings.read().caching
    }

    pub fn mode(&self) -> Mode {
        let default = if self.device.is_some() { Mode::WriteThrough } else { Mode::WriteBack };
        if self.log.is_retired() {
            return Mode::PassThrough;
        }
        self.settings.read().caching.mode.unwrap_or(default)
    }

    /// By the class alone.
    pub(super) fn classify(&self, request: &Range<u64>, is_write: bool) -> Place {
        let classes = self.node.cache.classes.read();
        let class = classes.of(&self.name, request, is_write);
        Place {
            keep: if class.share_percent == 0 { Keep::No } else { Keep::Yes },
            class: class.id,
            owner: self.owner,
            is_stream: false,
        }
    }

    /// The policy that applies, if the request belongs to a stream that is long enough for one.
    fn cutoff_of(&self, request: &Range<u64>, is_write: bool) -> Cutoff {
        let Caching { cutoff, cutoff_bytes, .. } = self.caching();
        let is_long =
            || self.streams[usize::from(is_write)].lock().run_bytes(request) >= cutoff_bytes;
        if cutoff != Cutoff::Never && is_long() { cutoff } else { Cutoff::Never }
    }

    pub(super) fn is_cut_off(&self, request: &Range<u64>, is_write: bool) -> bool {
        match self.cutoff_of(request, is_write) {
            Cutoff::Full => self.node.cache.occupancy_percent() >= FULL_PERCENT,
            cutoff => cutoff == Cutoff::Always,
        }
    }

    fn nhit_is_active(&self) -> bool {
        let caching = self.caching();
        caching.is_nhit && self.node.cache.occupancy_percent() >= caching.nhit_trigger_percent
    }

    /// Counts the miss.
    fn is_promoted(&self, miss: &Range<u64>) -> bool {
        let (threshold, cache_pages) =
            (self.caching().nhit_threshold, self.node.cache.limit_bytes() / PAGE_BYTES);
        !self.nhit_is_active() || self.misses.lock().promotes(miss, threshold, cache_pages)
    }

    /// The store sends more than was asked for, which needs a place for a moment.
    fn turned_away(&self, place: Place) -> Place {
        if self.device.is_some() {
            Place { keep: Keep::No, ..place }
        } else {
            Place { class: TRANSIT, ..place }
        }
    }

    fn place_read(&self, request: &Range<u64>, is_promoted: impl FnOnce() -> bool) -> Place {
        match self.classify(request, false) {
            place if place.keep == Keep::No || !self.mode().keeps_misses() => {
                Place { keep: Keep::No, ..place }
            }
            place if self.is_cut_off(request, false) || !is_promoted() => self.turned_away(place),
            place => {
                let is_stream =
                    self.device.is_none() && self.cutoff_of(request, false) == Cutoff::Full;
                Place { is_stream, ..place }
            }
        }
    }

    pub(super) fn place_miss(&self, request: &Range<u64>) -> Place {
        self.place_read(request, || self.is_promoted(request))
    }

    /// For what is fetched ahead of `request`.
    pub(super) fn place_ahead(&self, request: &Range<u64>) -> Option<Place> {
        Some(self.place_read(request, || !self.nhit_is_active())).filter(|it| it.keep == Keep::Yes)
    }

    /// For data that has reached the backing.
    pub(super) fn place_written(&self, bytes: &Range<u64>) -> Place {
        let place = self.classify(bytes, true);
        let keep = match self.mode() {
            _ if place.keep == Keep::No => Keep::No,
            Mode::WriteInvalidate | Mode::PassThrough => Keep::No,
            Mode::WriteAround => Keep::IfCached,
            _ if !self.is_promoted(bytes) => Keep::IfCached,
            _ => Keep::Yes,
        };
        Place { keep, ..place }
    }

    /// Takes the frames of a checkpoint. Each is placed by its first page.
    pub(super) fn keeper(&self) -> impl Fn(u64, &Hash, &[u8]) + use<> {
        let (disk, root) = (self.this.clone(), self.head().contents.root);
        move |page, id, pages| {
            let Some(disk) = disk.upgrade() else { return };
            let (offset, base) = (page * PAGE_BYTES, &disk.node.base);
            let mut place = disk.place_written(&(offset..offset + pages.len() as u64));
            disk.counters.add(place.class, Count::BackingWrittenBytes, pages.len() as u64);
            if place.keep == Keep::IfCached && base.is_cached(&root, page) {
                place.keep = Keep::Yes;
            }
            disk.node.cache.insert(id, pages, place);
        }
    }

    /// `missed` is how many bytes came from the backing, and where they went.
    pub(super) fn count_read(&self, request: &Range<u64>, missed: Option<(u64, Place)>) {
        let (len, class) = (request.end - request.start, self.classify(request, false).class);
        let (missed_bytes, is_kept) =
            missed.map_or((0, false), |(bytes, place)| (bytes, place.keep == Keep::Yes));
        let outcome = match missed_bytes {
            0 => Count::ReadHits,
            _ if !is_kept => Count::ReadPassThrough,
            _ if missed_bytes < len => Count::ReadPartialMisses,
            _ => Count::ReadFullMisses,
        };
        for (count, amount) in [
            (outcome, 1),
            (Count::ClientReadBytes, len),
            (Count::CacheReadBytes, len - missed_bytes),
            (Count::BackingReadBytes, missed_bytes),
            (Count::CacheWrittenBytes, if is_kept { missed_bytes } else { 0 }),
        ] {
            self.counters.add(class, count, amount);
        }
        self.note_request(request, false);
    }

    /// Whether a write would replace data that is on the SSD: all of it, some, or none.
    pub(super) fn write_outcome(&self, change: &Change) -> Count {
        if change.data.is_none() {
            return Count::WriteFullMisses;
        }
        let local = |it: &Part| match (&it.piece, &self.device) {
            (Some(_), _) => it.bytes.end - it.bytes.start,
            (None, device) => {
                device.as_ref().map_or(0, |device| device.cached_bytes(it.bytes.clone()))
            }
        };
        match self.log.plan(change.bytes(), usize::MAX).0.iter().map(local).sum::<u64>() {
            0 => Count::WriteFullMisses,
            bytes if bytes < change.len => Count::WritePartialMisses,
            _ => Count::WriteHits,
        }
    }

    /// Zeros and discards count as no request.
    pub(super) fn count_write(&self, change: &Change, outcome: Count) {
        if change.data.is_some() {
            let class = self.classify(&change.bytes(), true).class;
            self.counters.add(class, outcome, 1);
            self.counters.add(class, Count::ClientWrittenBytes, change.len);
            if outcome != Count::WritePassThrough {
                self.counters.add(class, Count::CacheWrittenBytes, change.len);
            }
            self.note_request(&change.bytes(), true);
        }
    }

    fn note_request(&self, request: &Range<u64>, is_write: bool) {
        if self.device.is_some() {
            self.requests.fetch_add(1, Relaxed);
        } else if is_write {
            return;
        }
        self.streams[usize::from(is_write)].lock().note(request);
    }

    pub fn activity(&self) -> Activity {
        self.counters.activity(self.throttle.delayed())
    }

    /// By class id. `reset` sets the counts back to 0 afterwards.
    pub async fn stats(self: &Arc<Self>, reset: bool) -> [ClassStats; MAX_CLASSES] {
        let disk = self.clone();
        let gather = move || {
            let mut stats = disk.counters.read(reset);
            let clean = disk.node.cache.bytes_by_class(Some(disk.owner));
            stats.iter_mut().zip(clean).for_each(|(stats, bytes)| stats.clean_bytes = bytes);
            let has_data = |it: &Part| it.piece.as_ref().is_some_and(|piece| !piece.is_zeros());
            for Part { bytes, .. } in disk.log.dirty_parts(disk.size_bytes()).filter(has_data) {
                let class = disk.classify(&bytes, true).class;
                stats[usize::from(class)].dirty_bytes += bytes.end - bytes.start;
            }
            stats
        };
        self.store().host().run(Work::Blocking, gather).await
    }
}
