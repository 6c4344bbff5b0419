//! Locks by name, and the order of all the node's locks.
//!
//! Whoever needs several of these takes them in this order:
//!
//! 1. a volume's lock, in `volumes`, or a group's, in `groups`;
//! 2. the lock of a disk's mount unit, from `Filesystems::lock_unit`;
//! 3. the locks of disks' and snapshots' names, in ascending order;
//! 4. the engine's lock, for reading. It is never taken twice: a writer that queued in between
//!    would block the second read.
//!
//! `Storage::lock` takes 3 and 4 together, and nothing else can take 3. So the rule comes down to
//! this: call neither it nor `Storage::engine` while holding what one of them returned. A function
//! that needs the locks held takes `&Locked` or `&Engine`.
//!
//! Every other lock is a plain mutex inside one part. It is never held across an `await`, nor
//! while another of this crate's locks is taken.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub type Guard = tokio::sync::OwnedMutexGuard<()>;

/// One lock for each key. A lock exists only while someone holds it or waits for it.
pub struct LockMap<K>(Mutex<HashMap<K, Weak<tokio::sync::Mutex<()>>>>);

impl<K> Default for LockMap<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash> LockMap<K> {
    pub async fn lock(&self, key: K) -> Guard {
        let lock = {
            let mut locks = self.0.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(key, Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn key_is_locked_once_at_a_time_and_forgotten_afterwards() {
        let locks = LockMap::default();
        let try_lock = |key| locks.lock(key).now_or_never();
        let held = try_lock("a");
        assert!(held.is_some() && try_lock("a").is_none() && try_lock("b").is_some());
        drop(held);
        assert!(try_lock("a").is_some());
        assert_eq!(locks.0.lock().len(), 1);
    }
}
