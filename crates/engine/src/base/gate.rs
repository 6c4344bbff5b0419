//! Lets prefetch onto the link only behind the guests' own misses.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mica_store::Store;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, timeout_at};

use super::window::depth_bytes;

#[derive(Default)]
pub struct Gate {
    /// Prefetches pass in the order in which they came.
    line: Mutex<()>,
    misses: AtomicU64,
    /// Of prefetches, asked for and not yet here.
    owed_bytes: AtomicU64,
    eased: Notify,
}

/// A reader waits for a GET of its own, for as long as this lives.
pub struct Miss<'a>(&'a Gate);

/// A prefetch's room on the link.
pub struct Pass {
    gate: Arc<Gate>,
    owed_bytes: AtomicU64,
}

impl Gate {
    pub fn miss(&self) -> Miss<'_> {
        self.misses.fetch_add(1, SeqCst);
        Miss(self)
    }

    pub async fn pass(self: &Arc<Self>, store: &Store, bytes: u64) -> Pass {
        // By then the misses of now are served. A guest that never pauses must not stop prefetch for good.
        let deadline = Instant::now() + 2 * store.pace().latency + Duration::from_millis(10);
        let _first = self.line.lock().await;
        loop {
            let mut eased = pin!(self.eased.notified());
            eased.as_mut().enable();
            if self.owed_bytes.load(SeqCst) >= depth_bytes(store.pace()) {
                eased.await;
            } else if self.misses.load(SeqCst) == 0 || timeout_at(deadline, eased).await.is_err() {
                self.owed_bytes.fetch_add(bytes, SeqCst);
                return Pass { gate: self.clone(), owed_bytes: bytes.into() };
            }
        }
    }
}

impl Drop for Miss<'_> {
    fn drop(&mut self) {
        self.0.misses.fetch_sub(1, SeqCst);
        self.0.eased.notify_waiters();
    }
}

impl Pass {
    pub fn note_arrival(&self, bytes: u64) {
        let before = self.owed_bytes.update(SeqCst, SeqCst, |owed| owed.saturating_sub(bytes));
        self.gate.owed_bytes.fetch_sub(bytes.min(before), SeqCst);
        self.gate.eased.notify_waiters();
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.note_arrival(u64::MAX);
    }
}
