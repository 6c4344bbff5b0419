//! Which reads of the SSD go through the kernel's page cache.
//!
//! Direct I/O costs less, and most data of a cache that is many times the size of memory is not read
//! again soon. So data enters the page cache only when it is read a second time within a window.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use mica_format::PAGE_BYTES;

/// The number is the same on every architecture.
const SYS_CACHESTAT: libc::c_long = 451;
const REMEMBERED_READS: usize = 1 << 18;
/// A second read counts if no more than this was read from the SSD since the first.
const WINDOW_BYTES: u64 = 1 << 30;
/// The age of a read is counted in these units.
const TICK_BYTES: u64 = 64 << 20;

pub static RECENT_READS: LazyLock<RecentReads> = LazyLock::new(RecentReads::new);

/// Returns how many pages of `bytes` are in the page cache, without starting to read any. Linux can
/// tell since 6.5.
pub fn resident_bytes(file: &fs::File, bytes: &Range<u64>) -> Option<u64> {
    let (range, mut counts) = ([bytes.start, bytes.end - bytes.start], [0u64; 5]);
    // SAFETY: the kernel reads two numbers from `range`, and writes five to `counts`.
    #[expect(unsafe_code)]
    let result =
        unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), &range, &raw mut counts, 0) };
    (result == 0).then(|| counts[0] * rustix::param::page_size() as u64)
}

/// A hash table in which a newer read replaces an older one.
pub struct RecentReads {
    /// Each holds a tag in its upper half, and a tick in the lower.
    slots: Box<[AtomicU32]>,
    hasher: RandomState,
    read_bytes: AtomicU64,
}

impl RecentReads {
    fn new() -> Self {
        let slots = (0..REMEMBERED_READS).map(|_| AtomicU32::new(0)).collect();
        Self { slots, hasher: RandomState::new(), read_bytes: 0.into() }
    }

    /// Records a read, and returns whether a recent one began at the same page.
    pub fn is_repeated(&self, file: u64, bytes: &Range<u64>) -> bool {
        let read_bytes = self.read_bytes.fetch_add(bytes.end - bytes.start, Relaxed);
        let hash = self.hasher.hash_one((file, bytes.start / PAGE_BYTES));
        let (tag, tick) = ((hash >> 48) as u32 | 1, (read_bytes / TICK_BYTES) as u16);
        let slot = &self.slots[hash as usize % REMEMBERED_READS];
        let old = slot.swap(tag << 16 | u32::from(tick), Relaxed);
        old >> 16 == tag && u64::from(tick.wrapping_sub(old as u16)) * TICK_BYTES <= WINDOW_BYTES
    }
}

#[test]
fn loop_is_admitted_only_if_it_fits_the_window() {
    const STEP: u64 = 1 << 20;
    let (reads, bytes) = (RecentReads::new(), |step| step * STEP..(step + 1) * STEP);
    let pass = |file, steps| (0..steps).filter(|&it| reads.is_repeated(file, &bytes(it))).count();
    assert!(pass(1, 512) < 3 && pass(1, 512) > 500);
    assert!(pass(2, 4096) < 10 && pass(2, 4096) < 10);
}
