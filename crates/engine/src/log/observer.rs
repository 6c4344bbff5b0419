//! Telling an observer of every change to the log, so that it can keep a copy elsewhere.

use std::sync::Arc;

use super::{Log, LogExtent};

/// Writers wait while this many parts of the index are read.
const REPLAY_PARTS: usize = 4096;

/// Its methods are called in the order of the changes, under the lock that writers need.
pub trait Observer: Send + Sync {
    /// The extent stays readable for as long as it lives.
    fn written(&self, offset: u64, extent: LogExtent);
    /// A checkpoint has frozen the writes so far, which end at `sequence`.
    fn frozen(&self, sequence: u64);
    /// The backing has the writes up to `sequence`.
    fn released(&self, sequence: u64);
    /// The log has gone back to a snapshot, which no copy can follow. This is the last call.
    fn rolled_back(&self);
}

impl Log {
    pub fn add_observer(&self, observer: Arc<dyn Observer>) {
        let mut tail = self.tail.lock();
        if tail.is_rolled_back() { observer.rolled_back() } else { tail.observers.push(observer) }
    }

    pub fn remove_observer(&self, observer: &dyn Observer) {
        self.tail.lock().observers.retain(|it| !std::ptr::addr_eq(&**it, observer));
    }

    /// Tells an observer of some of what the log has from `offset` on, as if that were written now.
    /// It returns where to go on, or `None` at the end.
    pub fn replay(&self, observer: &dyn Observer, offset: u64) -> Option<u64> {
        let _no_writes = self.tail.lock();
        let (parts, _) = self.plan(offset..u64::MAX, REPLAY_PARTS);
        let end = parts.last()?.bytes.end;
        for part in parts {
            part.extent.into_iter().for_each(|extent| observer.written(part.bytes.start, extent));
        }
        (end < u64::MAX).then_some(end)
    }
}
