//! How far a writer has come.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// It counts the bytes of pages before compression. Those that need no upload finish at once.
#[derive(Debug, Default)]
pub struct Progress {
    started_bytes: AtomicU64,
    finished_bytes: AtomicU64,
}

impl Progress {
    /// This includes the finished bytes.
    pub fn started_bytes(&self) -> u64 {
        self.started_bytes.load(Relaxed)
    }

    pub fn finished_bytes(&self) -> u64 {
        self.finished_bytes.load(Relaxed)
    }

    pub(super) fn start(&self, bytes: u64) {
        self.started_bytes.fetch_add(bytes, Relaxed);
    }

    pub(super) fn finish(&self, bytes: u64) {
        self.finished_bytes.fetch_add(bytes, Relaxed);
    }

    /// Counts bytes as both started and finished.
    pub fn advance(&self, bytes: u64) {
        self.start(bytes);
        self.finish(bytes);
    }

    pub fn reset(&self) {
        self.finished_bytes.store(0, Relaxed);
        self.started_bytes.store(0, Relaxed);
    }
}
