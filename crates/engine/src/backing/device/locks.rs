//! Locks on ranges of pages, granted in the order in which they were asked for.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub struct Locks {
    queue: Mutex<Queue>,
    released: Notify,
}

#[derive(Default)]
struct Queue {
    last_ticket: u64,
    /// The tickets that hold or wait for a lock, oldest first, each with its pages.
    tickets: Vec<(u64, Range<u64>)>,
}

pub struct Lock {
    locks: Arc<Locks>,
    ticket: u64,
}

impl Locks {
    pub async fn lock(self: &Arc<Self>, pages: Range<u64>) -> Lock {
        let lock = {
            let Queue { last_ticket, tickets } = &mut *self.queue.lock();
            *last_ticket += 1;
            tickets.push((*last_ticket, pages.clone()));
            Lock { locks: self.clone(), ticket: *last_ticket }
        };
        let is_in_the_way = |(ticket, other): &(u64, Range<u64>)| {
            *ticket < lock.ticket && other.start < pages.end && pages.start < other.end
        };
        loop {
            let mut released = pin!(self.released.notified());
            released.as_mut().enable();
            if !self.queue.lock().tickets.iter().any(is_in_the_way) {
                return lock;
            }
            released.await;
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.locks.queue.lock().tickets.retain(|(ticket, _)| *ticket != self.ticket);
        self.locks.released.notify_waiters();
    }
}
