//! Locks on ranges of pages, granted in the order in which they were asked for.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub struct Locks {
    /// The next ticket, and those that hold or wait, oldest first.
    queue: Mutex<(u64, Vec<Ticket>)>,
    released: Notify,
}

/// Its number, and its pages.
type Ticket = (u64, Range<u64>);

pub struct Lock(Arc<Locks>, u64);

impl Locks {
    pub async fn lock(self: &Arc<Self>, pages: Range<u64>) -> Lock {
        let lock = {
            let (next, queue) = &mut *self.queue.lock();
            *next += 1;
            queue.push((*next, pages.clone()));
            Lock(self.clone(), *next)
        };
        let is_in_the_way = |(ticket, other): &Ticket| {
            *ticket < lock.1 && other.start < pages.end && pages.start < other.end
        };
        loop {
            let mut released = pin!(self.released.notified());
            released.as_mut().enable();
            if !self.queue.lock().1.iter().any(is_in_the_way) {
                return lock;
            }
            released.await;
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.0.queue.lock().1.retain(|(ticket, _)| *ticket != self.1);
        self.0.released.notify_waiters();
    }
}
