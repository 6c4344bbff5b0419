//! Reading a sequential stream ahead, from the SSD into the page cache.
//!
//! The kernel cannot do this, because neighbours on a disk are not neighbours in mica's files.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use super::locate::Located;
use crate::backing::Backing;
use crate::fetch::Pattern;
use crate::local::LocalDisk;

const REACH_BYTES: u64 = 4 << 20;
/// A guest with this much in flight keeps the SSD busy by itself, and direct I/O costs less.
const DEEP_QUEUE_BYTES: u64 = 2 << 20;

pub struct SsdReadAhead {
    local: Arc<LocalDisk>,
    backing: Arc<Backing>,
    /// While this is false, a read from memory takes no lock here.
    is_watching: AtomicBool,
    in_flight_bytes: AtomicU64,
    pattern: Mutex<Pattern>,
}

impl SsdReadAhead {
    pub fn new(local: Arc<LocalDisk>, backing: Arc<Backing>) -> Self {
        let (is_watching, in_flight_bytes) = Default::default();
        Self { local, backing, is_watching, in_flight_bytes, pattern: Mutex::new(Pattern::new()) }
    }

    /// A read `is_cold` if nothing has asked the SSD for its data yet.
    pub fn begin_read(&self, read: &Range<u64>, is_cold: bool) {
        self.follow(read, is_cold);
        self.in_flight_bytes.fetch_add(read.end - read.start, Relaxed);
    }

    pub fn end_read(&self, read: &Range<u64>) {
        self.in_flight_bytes.fetch_sub(read.end - read.start, Relaxed);
    }

    pub fn follow(&self, read: &Range<u64>, is_cold: bool) {
        if !is_cold && !self.is_watching.load(Relaxed) {
            return;
        }
        let mut pattern = self.pattern.lock();
        let ahead = pattern.add_read(read.clone(), is_cold, REACH_BYTES);
        self.is_watching.store(pattern.wants_reads(), Relaxed);
        drop(pattern);
        let Some(ahead) = ahead.filter(|_| self.in_flight_bytes.load(Relaxed) < DEEP_QUEUE_BYTES)
        else {
            return;
        };
        let (local, backing) = (self.local.clone(), self.backing.clone());
        let prefetch = move || {
            let (mut located, end) = (Located::default(), local.lifecycle.size_bytes());
            located.add(&local, &backing, ahead.start..ahead.end.min(end));
            located.runs.iter().for_each(|(_, run)| run.file.prefetch(run.bytes()));
        };
        drop(self.local.services.blocking(prefetch));
    }
}
