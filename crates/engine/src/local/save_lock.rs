//! The lock that lets one task at a time move a disk's data to its backing, or detach the disk.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::futures::OwnedNotified;
use tokio::sync::{Mutex, Notify, OwnedMutexGuard};

/// Background work that holds it can see that someone waits, and then hurries or gives up.
///
/// The members of a consistency group share one, since they are saved together.
#[derive(Default)]
pub struct SaveLock(parking_lot::Mutex<Arc<SharedLock>>);

#[derive(Default)]
pub struct SharedLock {
    lock: Arc<Mutex<()>>,
    waiters: AtomicUsize,
    requested: Arc<Notify>,
    /// How many wait in [`SaveLock::preempt`].
    preempting: AtomicUsize,
    is_of_group: bool,
}

impl SharedLock {
    pub fn for_group() -> Self {
        Self { is_of_group: true, ..Self::default() }
    }
}

/// A function that needs the lock takes a reference to this.
pub struct SaveGuard<'a> {
    _guard: OwnedMutexGuard<()>,
    _lock: PhantomData<&'a SaveLock>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    Patient,
    Waiting,
    Preempting,
}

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
    fn current(&self) -> Arc<SharedLock> {
        self.0.lock().clone()
    }

    pub fn is(&self, lock: &Arc<SharedLock>) -> bool {
        Arc::ptr_eq(&self.0.lock(), lock)
    }

    pub fn is_shared_with(&self, other: &Self) -> bool {
        self.is(&other.current())
    }

    /// Whether the disk is in a group, or is about to join one.
    pub fn is_of_group(&self) -> bool {
        self.0.lock().is_of_group
    }

    /// Uses `lock` from now on. The guard is given up, since it no longer keeps anyone out.
    pub fn replace(&self, _: SaveGuard<'_>, lock: Arc<SharedLock>) {
        *self.0.lock() = lock;
    }

    async fn acquire_with(&self, urgency: Urgency) -> SaveGuard<'_> {
        loop {
            let shared = self.current();
            let _preempting =
                (urgency == Urgency::Preempting).then(|| Counted::new(&shared.preempting));
            let _waiting = (urgency >= Urgency::Waiting).then(|| Counted::new(&shared.waiters));
            if urgency >= Urgency::Waiting {
                shared.requested.notify_waiters();
            }
            let guard = shared.lock.clone().lock_owned().await;
            // The last holder may have replaced the lock.
            if self.is(&shared) {
                return SaveGuard { _guard: guard, _lock: PhantomData };
            }
        }
    }

    /// Makes compaction give the lock up, and cleaning hurry.
    pub async fn acquire(&self) -> SaveGuard<'_> {
        self.acquire_with(Urgency::Waiting).await
    }

    /// As [`Self::acquire`], and makes a checkpoint give up whatever it awaits from the store.
    pub async fn preempt(&self) -> SaveGuard<'_> {
        self.acquire_with(Urgency::Preempting).await
    }

    /// The holder runs `work`, unless someone preempts it first.
    pub async fn unless_preempted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let shared = self.current();
        let preempted = async {
            loop {
                let requested = shared.requested.notified();
                if shared.preempting.load(SeqCst) > 0 {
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
        self.acquire_with(Urgency::Patient).await
    }

    pub fn try_acquire(&self) -> Option<SaveGuard<'_>> {
        let guard = self.0.lock().lock.clone().try_lock_owned().ok()?;
        Some(SaveGuard { _guard: guard, _lock: PhantomData })
    }

    /// Whether anyone waits in [`Self::acquire`].
    pub fn has_waiters(&self) -> bool {
        self.0.lock().waiters.load(SeqCst) > 0
    }

    /// Completes at the next call of [`Self::acquire`].
    pub fn requested(&self) -> OwnedNotified {
        self.0.lock().requested.clone().notified_owned()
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

    #[test]
    fn waiter_follows_a_disk_into_its_group() {
        let (first, second, group) = (SaveLock::default(), SaveLock::default(), Arc::default());
        first.replace(first.try_acquire().unwrap(), Arc::clone(&group));
        let (of_group, own) = (first.try_acquire(), second.try_acquire().unwrap());
        let mut waiter = Box::pin(second.acquire());
        assert!((&mut waiter).now_or_never().is_none());
        second.replace(own, group);
        assert!((&mut waiter).now_or_never().is_none() && first.has_waiters());
        drop(of_group);
        assert!(waiter.now_or_never().is_some());
    }
}
