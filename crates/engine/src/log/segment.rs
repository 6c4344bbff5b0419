//! A segment, which is one use of a log file.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use mica_format::segment::pages_of;
use mica_format::{PAGE, PAGE_BYTES};

use crate::files::{File, Wait};
use crate::pages::{ReadFault, Run, read_checked};

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);

/// Whatever needs a segment's entries holds a reference to it: an index, a read, a sync. So the
/// file can be used again when the log's own reference is the last.
pub struct Segment {
    pub file: Arc<dyn File>,
    pub nonce: u64,
    /// A segment that this process opens or begins later has a greater one.
    pub serial: u64,
    /// The CRC of each page of the file. It is set before an index refers to the page.
    crcs: Box<[AtomicU32]>,
    /// The room that the extents in the indexes would take if they were written again.
    pub live_bytes: AtomicU64,
    /// The newest entry that replaced any part of this segment.
    pub replaced_at: AtomicU64,
}

impl Segment {
    pub fn new(file: Arc<dyn File>, nonce: u64, capacity_bytes: u32) -> Arc<Self> {
        let crcs = (0..capacity_bytes as usize / PAGE).map(|_| AtomicU32::new(0)).collect();
        Self::with_crcs(file, nonce, crcs)
    }

    fn with_crcs(file: Arc<dyn File>, nonce: u64, crcs: Box<[AtomicU32]>) -> Arc<Self> {
        let (serial, (live_bytes, replaced_at)) =
            (NEXT_SERIAL.fetch_add(1, SeqCst), Default::default());
        Arc::new(Self { file, nonce, serial, crcs, live_bytes, replaced_at })
    }

    pub fn next_serial() -> u64 {
        NEXT_SERIAL.load(SeqCst)
    }

    /// Returns the same segment for another log, which has opened its file as `file`.
    pub fn copy(&self, file: Arc<dyn File>) -> Arc<Self> {
        Self::with_crcs(
            file,
            self.nonce,
            self.crcs.iter().map(|crc| crc.load(Relaxed).into()).collect(),
        )
    }

    /// Records the CRCs of the pages from `at` on, as the iterator yields them.
    pub fn record_crcs(
        &self,
        at: u32,
        crcs: impl Iterator<Item = u32>,
    ) -> impl Iterator<Item = u32> {
        self.crcs[at as usize / PAGE..].iter().zip(crcs).map(|(slot, crc)| {
            slot.store(crc, Relaxed);
            crc
        })
    }

    /// Returns the pages that these bytes of the file touch.
    pub fn run(&self, bytes: Range<u64>) -> Run {
        let pages = pages_of(bytes);
        let crcs = &self.crcs[pages.start as usize..pages.end as usize];
        let crcs = crcs.iter().map(|crc| crc.load(Relaxed)).collect();
        Run { file: self.file.clone(), at: pages.start * PAGE_BYTES, crcs }
    }

    pub fn read(&self, at: u32, buffer: &mut [u8], wait: Wait) -> Result<(), ReadFault> {
        read_checked(&*self.file, at.into(), buffer, wait, |page| {
            self.crcs[page as usize].load(Relaxed)
        })
    }
}
