//! Giving the guests' own misses priority over prefetch on the link to the store.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mica_store::Pace;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, timeout_at};

use super::window::depth_bytes;

#[derive(Default)]
pub struct PrefetchGate {
    /// Prefetches pass in the order in which they came.
    queue: Mutex<()>,
    misses: AtomicU64,
    /// The bytes that prefetches have asked for, and that have not arrived yet.
    pending_bytes: AtomicU64,
    changed: Notify,
}

/// While this lives, a reader waits for a GET of its own.
pub struct Miss<'a>(&'a PrefetchGate);

/// The room on the link that one prefetch has been given.
pub struct Permit {
    gate: Arc<PrefetchGate>,
    pending_bytes: AtomicU64,
}

impl PrefetchGate {
    pub fn miss(&self) -> Miss<'_> {
        self.misses.fetch_add(1, SeqCst);
        Miss(self)
    }

    pub async fn permit(self: &Arc<Self>, pace: impl Fn() -> Pace, bytes: u64) -> Permit {
        // The present misses are served by this deadline. Without one, a guest that never pauses
        // would stop prefetch for good.
        let deadline = Instant::now() + 2 * pace().latency + Duration::from_millis(10);
        let _first = self.queue.lock().await;
        loop {
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            if self.pending_bytes.load(SeqCst) >= depth_bytes(pace()) {
                changed.await;
            } else if self.misses.load(SeqCst) == 0 || timeout_at(deadline, changed).await.is_err()
            {
                self.pending_bytes.fetch_add(bytes, SeqCst);
                return Permit { gate: self.clone(), pending_bytes: bytes.into() };
            }
        }
    }
}

impl Drop for Miss<'_> {
    fn drop(&mut self) {
        self.0.misses.fetch_sub(1, SeqCst);
        self.0.changed.notify_waiters();
    }
}

impl Permit {
    pub fn count_arrival(&self, bytes: u64) {
        let before = self.pending_bytes.update(SeqCst, SeqCst, |owed| owed.saturating_sub(bytes));
        self.gate.pending_bytes.fetch_sub(bytes.min(before), SeqCst);
        self.gate.changed.notify_waiters();
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.count_arrival(u64::MAX);
    }
}
