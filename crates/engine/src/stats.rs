//! What the cache has done for a disk, by IO class.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::policy::MAX_CLASSES;

/// In the order of [`COUNTERS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    ReadHits,
    ReadPartialMisses,
    ReadFullMisses,
    ReadPassThrough,
    WriteHits,
    WritePartialMisses,
    WriteFullMisses,
    WritePassThrough,
    ClientReadBytes,
    ClientWrittenBytes,
    CacheReadBytes,
    CacheWrittenBytes,
    BackingReadBytes,
    BackingWrittenBytes,
    ReadErrors,
    WriteErrors,
}

pub const COUNTERS: [&str; 16] = [
    "read_hits",
    "read_partial_misses",
    "read_full_misses",
    "read_pass_through",
    "write_hits",
    "write_partial_misses",
    "write_full_misses",
    "write_pass_through",
    "client_read_bytes",
    "client_written_bytes",
    "cache_read_bytes",
    "cache_written_bytes",
    "backing_read_bytes",
    "backing_written_bytes",
    "read_errors",
    "write_errors",
];

#[derive(Clone, Copy, Debug, Default)]
pub struct ClassStats {
    /// In the cache.
    pub clean_bytes: u64,
    /// In the log.
    pub dirty_bytes: u64,
    pub counts: [u64; COUNTERS.len()],
}

pub(crate) struct Counters([[AtomicU64; COUNTERS.len()]; MAX_CLASSES]);

impl Counters {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| Default::default()))
    }

    pub fn add(&self, class: u8, count: Count, amount: u64) {
        if amount > 0 {
            self.0[usize::from(class)][count as usize].fetch_add(amount, Relaxed);
        }
    }

    pub fn read(&self, reset: bool) -> [ClassStats; MAX_CLASSES] {
        let read = |counter: &AtomicU64| {
            if reset { counter.swap(0, Relaxed) } else { counter.load(Relaxed) }
        };
        self.0
            .each_ref()
            .map(|class| ClassStats { counts: class.each_ref().map(read), ..ClassStats::default() })
    }
}
