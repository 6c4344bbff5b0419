//! A value that tasks can wait on, with the interface of tokio's `watch`.
//!
//! Tokio's own wakes its receivers in an order that no seed controls, so a simulation that used it
//! would not repeat. This one wakes them in the order in which they began to wait.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::Notify;
use tokio::task::coop::consume_budget;

pub struct Sender<T>(Arc<Shared<T>>);

pub struct Receiver<T> {
    shared: Arc<Shared<T>>,
    seen_version: u64,
}

/// The value cannot change while this lives.
pub struct Ref<'a, T>(RwLockReadGuard<'a, T>);

impl<T> Deref for Ref<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Every sender has been dropped, so the value will not change again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Closed;

struct Shared<T> {
    value: RwLock<T>,
    /// This changes only while `value` is locked for writing.
    version: AtomicU64,
    senders: AtomicUsize,
    changed: Notify,
}

impl<T> Sender<T> {
    pub fn new(value: T) -> Self {
        let (value, version, senders) = (RwLock::new(value), 0.into(), 1.into());
        Self(Arc::new(Shared { value, version, senders, changed: Notify::new() }))
    }

    /// The receiver counts the present value as seen.
    pub fn subscribe(&self) -> Receiver<T> {
        Receiver { shared: self.0.clone(), seen_version: self.0.version.load(SeqCst) }
    }

    pub fn borrow(&self) -> Ref<'_, T> {
        Ref(self.0.value.read())
    }

    /// The receivers hear of it only if `modify` returns true.
    pub fn send_if_modified(&self, modify: impl FnOnce(&mut T) -> bool) -> bool {
        let mut value = self.0.value.write();
        let is_modified = modify(&mut value);
        if is_modified {
            self.0.version.fetch_add(1, SeqCst);
            drop(value);
            self.0.changed.notify_waiters();
        }
        is_modified
    }

    pub fn send_modify(&self, modify: impl FnOnce(&mut T)) {
        self.send_if_modified(|value| {
            modify(value);
            true
        });
    }

    /// Returns the old value.
    pub fn send_replace(&self, mut new: T) -> T {
        self.send_modify(|value| std::mem::swap(value, &mut new));
        new
    }
}

impl<T: Default> Default for Sender<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        self.0.senders.fetch_add(1, SeqCst);
        Self(self.0.clone())
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        if self.0.senders.fetch_sub(1, SeqCst) == 1 {
            self.0.changed.notify_waiters();
        }
    }
}

impl<T> Receiver<T> {
    pub fn borrow(&self) -> Ref<'_, T> {
        Ref(self.shared.value.read())
    }

    pub fn borrow_and_update(&mut self) -> Ref<'_, T> {
        let value = self.shared.value.read();
        self.seen_version = self.shared.version.load(SeqCst);
        Ref(value)
    }

    pub fn mark_unchanged(&mut self) {
        self.seen_version = self.shared.version.load(SeqCst);
    }

    /// Returns once there is a value that this has not seen. It can be cancelled.
    pub async fn changed(&mut self) -> Result<(), Closed> {
        self.shared.until_newer_than(self.seen_version).await?;
        self.mark_unchanged();
        Ok(())
    }

    /// Returns once `holds` is true of the value, seen or not. It can be cancelled.
    pub async fn wait_for(
        &mut self,
        mut holds: impl FnMut(&T) -> bool,
    ) -> Result<Ref<'_, T>, Closed> {
        consume_budget().await;
        loop {
            {
                let value = self.shared.value.read();
                self.seen_version = self.shared.version.load(SeqCst);
                if holds(&value) {
                    return Ok(Ref(value));
                }
            }
            self.shared.until_newer_than(self.seen_version).await?;
        }
    }
}

impl<T> Shared<T> {
    async fn until_newer_than(&self, version: u64) -> Result<(), Closed> {
        consume_budget().await;
        loop {
            // This hears of every change from its creation on. The senders are counted before the
            // version is read, so that the last one's last change is not missed.
            let changed = self.changed.notified();
            let is_closed = self.senders.load(SeqCst) == 0;
            if self.version.load(SeqCst) != version {
                return Ok(());
            }
            if is_closed {
                return Err(Closed);
            }
            changed.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn change_is_seen_once_even_after_the_last_sender_is_gone() {
        let sender = Sender::new(0);
        let (mut receiver, other) = (sender.subscribe(), sender.clone());
        drop(sender);
        other.send_if_modified(|_| false);
        assert_eq!(receiver.changed().now_or_never(), None);
        other.send_replace(1);
        drop(other);
        assert_eq!(receiver.changed().now_or_never(), Some(Ok(())));
        assert_eq!(receiver.changed().now_or_never(), Some(Err(Closed)));
        assert!(receiver.wait_for(|it| *it == 1).now_or_never().unwrap().is_ok());
        assert!(receiver.wait_for(|it| *it == 2).now_or_never().unwrap().is_err());
    }

    #[tokio::test]
    async fn receivers_wake_in_the_order_in_which_they_waited() {
        let (sender, woken) = (Sender::new(false), Sender::new(Vec::new()));
        let mut tasks = tokio::task::JoinSet::new();
        for number in 0..20 {
            let (mut receiver, woken) = (sender.subscribe(), woken.clone());
            tasks.spawn(async move {
                receiver.wait_for(|it| *it).await.map(drop).unwrap();
                woken.send_modify(|all| all.push(number));
            });
            tokio::task::yield_now().await;
        }
        sender.send_replace(true);
        tasks.join_all().await;
        assert_eq!(*woken.borrow(), Vec::from_iter(0..20));
    }
}
