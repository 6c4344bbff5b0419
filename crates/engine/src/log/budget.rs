//! The node-wide bounds on all logs together: their bytes on the SSD, and their indexes in memory.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use mica_format::segment::MAX_SEGMENT_BYTES;
use tokio::sync::Notify;

use super::releases::Releases;
use crate::watch;

/// This is about 200 MiB of index, or 16 GiB of random 4 KiB writes.
pub(super) const MAX_EXTENTS: u64 = 4 << 20;

/// The last eighth of a bound is a reserve for the logs that have less than an equal share of it.
pub(super) fn without_reserve(limit: u64) -> u64 {
    limit - limit / 8
}

/// A total that each log adds its share to.
#[derive(Default)]
pub struct Gauge(AtomicU64);

impl Gauge {
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Replaces a share of `old` with one of `new`.
    pub fn change(&self, old: u64, new: u64) {
        if old != new {
            self.0.fetch_add(new.wrapping_sub(old), Relaxed);
        }
    }
}

pub struct Budget {
    limit_bytes: u64,
    /// The size of the segment files that hold entries.
    pub held_bytes: Gauge,
    /// The size of the segment files that wait to be used again.
    pub spare_bytes: Gauge,
    pub extents: Gauge,
    pub logs: Gauge,
    /// The logs whose writes are being slowed. They share the room that is left.
    pub slowed_logs: Gauge,
    pub releases: Releases,
    starved_writes: AtomicUsize,
    /// How many of the starved writes need every log to be saved.
    urgent_writes: AtomicUsize,
    pressure: watch::Sender<()>,
    /// This is notified whenever a waiting write might now go ahead.
    pub room: Notify,
}

impl Budget {
    pub fn new(limit_bytes: u64) -> Self {
        let (held_bytes, spare_bytes, extents, logs, starved_writes, pressure, room) =
            Default::default();
        let urgent_writes = 0.into();
        Self {
            limit_bytes,
            held_bytes,
            spare_bytes,
            extents,
            logs,
            slowed_logs: Gauge::default(),
            releases: Releases::default(),
            starved_writes,
            urgent_writes,
            pressure,
            room,
        }
    }

    /// Returns a second budget of the same size. Both signal their pressure to the same watchers.
    pub fn sibling(&self) -> Self {
        Self { pressure: self.pressure.clone(), ..Self::new(self.limit_bytes) }
    }

    pub fn limit_bytes(&self) -> u64 {
        self.limit_bytes
    }

    pub fn file_bytes(&self) -> u64 {
        self.held_bytes.get() + self.spare_bytes.get()
    }

    /// A segment is small enough that a part of the limit can be freed while the rest is in use.
    pub fn segment_bytes(&self) -> u32 {
        (self.limit_bytes / 16).clamp(64 << 10, MAX_SEGMENT_BYTES.into()) as u32 & !0xfff
    }

    /// `own` returns the size of the files of the log that asks.
    pub fn files_may_grow(&self, own: impl FnOnce() -> u64) -> bool {
        self.has_room_for(own, self.file_bytes(), self.limit_bytes)
    }

    pub fn index_may_grow(&self, own: impl FnOnce() -> u64) -> bool {
        self.has_room_for(own, self.extents.get(), MAX_EXTENTS)
    }

    fn has_room_for(&self, own: impl FnOnce() -> u64, all: u64, limit: u64) -> bool {
        all < without_reserve(limit) || (all < limit && own() < limit / self.logs.get().max(2))
    }

    pub fn is_half_used(&self) -> bool {
        self.held_bytes.get() > self.limit_bytes / 2 || self.extents.get() > MAX_EXTENTS / 2
    }

    /// Whether not even an empty log may grow.
    pub fn is_exhausted(&self) -> bool {
        !(self.files_may_grow(|| 0) && self.index_may_grow(|| 0))
    }

    /// Whether a write waits for room right now.
    pub fn is_starved(&self) -> bool {
        self.starved_writes.load(Relaxed) > 0
    }

    /// Whether a log of this size should be saved before its time: half of a bound is used, and
    /// this log is one of those that use it.
    pub fn is_under_pressure(&self, held_bytes: u64, extents: u64) -> bool {
        let presses =
            |own: u64, all: u64, limit: u64| all > limit / 2 && own * 2 * self.logs.get() >= all;
        self.urgent_writes.load(Relaxed) > 0
            || presses(held_bytes, self.held_bytes.get(), self.limit_bytes)
            || presses(extents, self.extents.get(), MAX_EXTENTS)
    }

    pub fn watch_pressure(&self) -> watch::Receiver<()> {
        self.pressure.subscribe()
    }

    /// Wakes every disk, if it could be time for some to save or to reclaim their logs.
    pub fn signal_pressure(&self) {
        if self.is_starved() || self.is_under_pressure(self.held_bytes.get(), self.extents.get()) {
            self.pressure.send_replace(());
        }
    }

    /// Counts a write as waiting for room until the guard is dropped. A write that is not urgent
    /// has only exceeded its own log's share, which is no reason to hurry the other logs.
    pub fn starve(&self, is_urgent: bool) -> Starving<'_> {
        let is_first_urgent = is_urgent && self.urgent_writes.fetch_add(1, Relaxed) == 0;
        if self.starved_writes.fetch_add(1, Relaxed) == 0 || is_first_urgent {
            self.signal_pressure();
        }
        Starving { budget: self, is_urgent }
    }
}

pub struct Starving<'a> {
    budget: &'a Budget,
    is_urgent: bool,
}

impl Drop for Starving<'_> {
    fn drop(&mut self) {
        self.budget.starved_writes.fetch_sub(1, Relaxed);
        self.budget.urgent_writes.fetch_sub(self.is_urgent.into(), Relaxed);
    }
}
