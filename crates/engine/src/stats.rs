//! What the cache has done for a disk, by IO class, and how long its requests took.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mica_block::{Change, FlushDone};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::policy::MAX_CLASSES;

/// The variants are in the order of [`COUNTERS`].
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
    /// The bytes in the cache.
    pub clean_bytes: u64,
    /// The bytes in the log.
    pub dirty_bytes: u64,
    pub counts: [u64; COUNTERS.len()],
}

/// The variants are in the order of [`OPERATIONS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    /// A write of zeros counts as a discard too.
    Discard,
    Flush,
}

pub const OPERATIONS: [&str; 4] = ["read", "write", "discard", "flush"];

/// The upper bounds of a [`Timing`]'s buckets. One more bucket has none.
pub const LATENCY_BOUNDS_US: [u64; 12] =
    [25, 100, 250, 1000, 2500, 10_000, 25_000, 100_000, 250_000, 1_000_000, 2_500_000, 10_000_000];

impl Operation {
    pub(crate) fn of(change: &Change) -> Self {
        if change.data.is_some() { Self::Write } else { Self::Discard }
    }
}

/// How long the requests of one kind took.
#[derive(Clone, Debug, Default)]
pub struct Timing<T = u64> {
    pub buckets: [T; LATENCY_BOUNDS_US.len() + 1],
    pub total_ns: T,
}

/// All that a disk has done since its attach or the last restart. A reset does not change it.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub counts: [u64; COUNTERS.len()],
    pub timings: [Timing; OPERATIONS.len()],
    /// The requests that waited for the disk's limits.
    pub throttled: u64,
}

impl Timing<AtomicU64> {
    fn add(&self, took: Duration) {
        let ns = took.as_nanos() as u64;
        self.buckets[LATENCY_BOUNDS_US.partition_point(|us| us * 1000 < ns)].fetch_add(1, Relaxed);
        self.total_ns.fetch_add(ns, Relaxed);
    }
}

type ByClass<T> = [[T; COUNTERS.len()]; MAX_CLASSES];

pub(crate) struct Counters {
    counts: ByClass<AtomicU64>,
    at_reset: Mutex<Option<Box<ByClass<u64>>>>,
    timings: Arc<[Timing<AtomicU64>; OPERATIONS.len()]>,
}

fn load<const N: usize>(counters: &[AtomicU64; N]) -> [u64; N] {
    counters.each_ref().map(|counter| counter.load(Relaxed))
}

impl Counters {
    pub fn new() -> Self {
        let (at_reset, timings) = Default::default();
        Self { counts: std::array::from_fn(|_| Default::default()), at_reset, timings }
    }

    pub fn add(&self, class: u8, count: Count, amount: u64) {
        if amount > 0 {
            self.counts[usize::from(class)][count as usize].fetch_add(amount, Relaxed);
        }
    }

    /// `missed_bytes` came from the backing, and `is_kept` says whether the cache took them.
    pub fn add_read(&self, class: u8, len: u64, missed_bytes: u64, is_kept: bool) {
        let outcome = match missed_bytes {
            0 => Count::ReadHits,
            _ if !is_kept => Count::ReadPassThrough,
            _ if missed_bytes < len => Count::ReadPartialMisses,
            _ => Count::ReadFullMisses,
        };
        self.add(class, outcome, 1);
        self.add(class, Count::ClientReadBytes, len);
        self.add(class, Count::CacheReadBytes, len - missed_bytes);
        self.add(class, Count::BackingReadBytes, missed_bytes);
        self.add(class, Count::CacheWrittenBytes, if is_kept { missed_bytes } else { 0 });
    }

    pub fn add_write(&self, class: u8, len: u64, outcome: Count) {
        self.add(class, outcome, 1);
        self.add(class, Count::ClientWrittenBytes, len);
        if outcome != Count::WritePassThrough {
            self.add(class, Count::CacheWrittenBytes, len);
        }
    }

    pub fn time(&self, operation: Operation, took: Duration) {
        self.timings[operation as usize].add(took);
    }

    pub fn timed_flush(&self, done: FlushDone) -> FlushDone {
        let (timings, began) = (self.timings.clone(), Instant::now());
        Box::new(move |outcome| {
            timings[Operation::Flush as usize].add(began.elapsed());
            done(outcome);
        })
    }

    /// Returns the counts since the last reset.
    pub fn read(&self, reset: bool) -> [ClassStats; MAX_CLASSES] {
        let mut at_reset = self.at_reset.lock();
        let now = self.counts.each_ref().map(load);
        let since = |class: usize, count: usize| {
            now[class][count] - at_reset.as_ref().map_or(0, |then| then[class][count])
        };
        let stats = std::array::from_fn(|class| ClassStats {
            counts: std::array::from_fn(|count| since(class, count)),
            ..ClassStats::default()
        });
        if reset {
            *at_reset = Some(Box::new(now));
        }
        stats
    }

    pub fn activity(&self, throttled: u64) -> Activity {
        let sum = |count: usize| self.counts.iter().map(|class| class[count].load(Relaxed)).sum();
        let timing = |it: &Timing<AtomicU64>| Timing {
            buckets: load(&it.buckets),
            total_ns: it.total_ns.load(Relaxed),
        };
        Activity {
            counts: std::array::from_fn(sum),
            timings: self.timings.each_ref().map(timing),
            throttled,
        }
    }
}
