//! Bounds on the memory that deferred requests hold.

use std::sync::Arc;

use tokio::sync::{Semaphore, SemaphorePermit};

const MAX_DEFERRED_BYTES: usize = 64 << 20;
const MAX_DEFERRED_REQUESTS: usize = 1024;

/// Counts deferred requests for a front end that has to copy their data in order to receive them.
/// Such a front end stops receiving while the backlog has no room.
#[derive(Default)]
pub struct Backlog {
    requests: usize,
    bytes: usize,
}

impl Backlog {
    pub fn has_room(&self) -> bool {
        self.bytes < MAX_DEFERRED_BYTES && self.requests < MAX_DEFERRED_REQUESTS
    }

    pub fn add(&mut self, bytes: usize) {
        (self.requests, self.bytes) = (self.requests + 1, self.bytes + bytes);
    }

    pub fn remove(&mut self, bytes: usize) {
        (self.requests, self.bytes) = (self.requests - 1, self.bytes - bytes);
    }
}

/// The same bound for a front end whose data can stay in the client's memory. Requests then run in
/// steps, and each step waits for its share of the limit. Clones share the limit.
#[derive(Clone)]
pub struct MemoryLimit(Arc<Semaphore>);

impl Default for MemoryLimit {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_DEFERRED_BYTES)))
    }
}

impl MemoryLimit {
    pub(super) const STEP_BYTES: usize = 4 << 20;

    pub(super) async fn reserve(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        self.0.acquire_many(bytes as u32).await.ok()
    }
}
