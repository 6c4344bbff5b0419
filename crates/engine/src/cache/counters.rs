//! The cache's counters, which are read without a lock.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::table::Slot;

/// The clock ticks about this often while as much data enters the cache as that holds.
const TICKS_PER_FILL: u64 = 1024;
const VERSIONS: usize = 1024;

/// The counters that all shards share.
pub struct Totals {
    /// The ordinary lines. A shard that is not loaded yet counts as having one in each slot.
    pub lines: AtomicU64,
    /// How many lines have entered the cache.
    entered: AtomicU64,
    lines_per_tick_log2: u32,
}

impl Totals {
    pub fn new(capacity_lines: u64) -> Self {
        let lines_per_tick_log2 = (capacity_lines / TICKS_PER_FILL).max(1).ilog2();
        Self { lines: 0.into(), entered: 0.into(), lines_per_tick_log2 }
    }

    /// The clock by which lines and segments age. It wraps around, which at worst evicts data in
    /// the wrong order.
    pub fn now(&self) -> u16 {
        (self.entered.load(Relaxed) >> self.lines_per_tick_log2) as u16
    }

    pub fn advance(&self, lines: u64) {
        self.entered.fetch_add(lines, Relaxed);
    }

    /// The time of one of `count` things that a restart has found, of which only the order is
    /// known. They are spread evenly over the time before the start.
    pub fn time_before_start(index: usize, count: usize) -> u16 {
        (((count - index) as u64 * TICKS_PER_FILL).div_ceil(count as u64) as u16).wrapping_neg()
    }
}

/// Counts how often each slot of a shard has lost its line. Slots share counters, so a read is
/// now and then repeated for no reason.
pub struct Versions([AtomicU32; VERSIONS]);

impl Versions {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| 0.into()))
    }

    pub fn get(&self, slot: Slot) -> u32 {
        self.0[slot as usize % VERSIONS].load(SeqCst)
    }

    pub fn advance(&self, slot: Slot) {
        self.0[slot as usize % VERSIONS].fetch_add(1, SeqCst);
    }
}
