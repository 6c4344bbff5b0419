//! The lock that lets one task at a time move a disk's data to its backing, or detach the disk.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::futures::Notified;
use tokio::sync::{Mutex, MutexGuard, Notify};

/// Background work that holds it can see that someone waits, and then hurries or gives up.
#[derive(Default)]
pub struct SaveLock {
    lock: Mutex<()>,
    waiters: AtomicUsize,
    requested: Notify,
    /// How many wait in [`Self::preempt`].
    preempting: AtomicUsize,
}

/// A function that needs the lock takes a reference to this.
pub type SaveGuard<'a> = MutexGuard<'a, ()>;

/// Adds 1 to a count for as long as it lives.
pub struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    pub fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, SeqCst);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl SaveLock {
    /// Makes compaction give the lock up, and cleaning hurry.
    pub async fn acquire(&self) -> SaveGuard<'_> {
        let _waiting = Counted::new(&self.waiters);
        self.requested.notify_waiters();
        self.lock.lock().await
    }

    /// As [`Self::acquire`], and makes a checkpoint give up whatever it awaits from the store.
    pub async fn preempt(&self) -> SaveGuard<'_> {
        let _preempting = Counted::new(&self.preempting);
        self.acquire().await
    }

    /// The holder runs `work`, unless someone preempts it first.
    pub async fn unless_preempted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let preempted = async {
            loop {
                let requested = self.requested.notified();
                if self.preempting.load(SeqCst) > 0 {
                    return;
                }
                requested.await;
            }
        };
        tokio::select! {
            biased;
            () = preempted => None,
            done = work => Some(done),
        }
    }

    /// Waits without disturbing the holder.
    pub async fn acquire_when_free(&self) -> SaveGuard<'_> {
        self.lock.lock().await
    }

    pub fn try_acquire(&self) -> Option<SaveGuard<'_>> {
        self.lock.try_lock().ok()
    }

    /// Whether anyone waits in [`Self::acquire`].
    pub fn has_waiters(&self) -> bool {
        self.waiters.load(SeqCst) > 0
    }

    /// Completes at the next call of [`Self::acquire`].
    pub fn requested(&self) -> Notified<'_> {
        self.requested.notified()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn holder_learns_only_of_waiters_that_ask_it_to_hurry() {
        let lock = SaveLock::default();
        let (_held, mut requested) = (lock.try_acquire(), Box::pin(lock.requested()));
        let mut patient = Box::pin(lock.acquire_when_free());
        assert!((&mut patient).now_or_never().is_none());
        assert!(!lock.has_waiters() && (&mut requested).now_or_never().is_none());

        let mut urgent = Box::pin(lock.acquire());
        assert!((&mut urgent).now_or_never().is_none());
        assert!(lock.has_waiters() && requested.now_or_never().is_some());
        drop(urgent);
        assert!(!lock.has_waiters());
    }
}
