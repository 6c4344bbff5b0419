//! Holding a disk to its `iops` and `bandwidth`.
//!
//! A request passes while the disk has no debt, and then owes the time that it is worth. So a
//! request of any size gets through, and the rate holds over any longer time.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use mica_block::Change;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// How much unused time a disk may make up for. It covers a timer that wakes late.
const CREDIT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub iops: Option<u64>,
    pub bytes_per_second: Option<u64>,
}

pub(crate) struct Throttle {
    /// While this is false, a request takes no lock here.
    is_limited: AtomicBool,
    account: Mutex<Account>,
    /// Requests that have to wait pass in the order in which they came.
    queue: tokio::sync::Mutex<()>,
    changed: Notify,
    delayed: AtomicU64,
}

#[derive(Clone, Copy)]
struct Account {
    limits: Limits,
    /// When the debts for requests and for bytes are paid.
    paid_at: [Instant; 2],
}

impl Account {
    fn new(limits: Limits) -> Self {
        Self { limits, paid_at: [Instant::now(); 2] }
    }

    fn opens_at(&self) -> Instant {
        self.paid_at[0].max(self.paid_at[1])
    }

    fn charge(&mut self, bytes: u64, now: Instant) {
        let costs = [(1, self.limits.iops), (bytes, self.limits.bytes_per_second)];
        for (paid_at, (amount, rate)) in self.paid_at.iter_mut().zip(costs) {
            if let Some(rate) = rate {
                let from = now.checked_sub(CREDIT).unwrap_or(now).max(*paid_at);
                *paid_at = from + Duration::from_secs_f64(amount as f64 / rate as f64);
            }
        }
    }
}

impl Throttle {
    pub fn new(limits: Limits) -> Self {
        let (queue, changed, delayed) = Default::default();
        let is_limited = (limits != Limits::default()).into();
        Self { is_limited, account: Mutex::new(Account::new(limits)), queue, changed, delayed }
    }

    /// A change of the limits forgives all debt.
    pub fn set(&self, limits: Limits) {
        let mut account = self.account.lock();
        if account.limits != limits {
            *account = Account::new(limits);
            self.is_limited.store(limits != Limits::default(), Relaxed);
            self.changed.notify_waiters();
        }
    }

    /// Whether a request may be served now. If it is, [`Self::charge`] follows.
    pub fn is_open(&self) -> bool {
        !self.is_limited.load(Relaxed)
            || (self.queue.try_lock().is_ok() && self.account.lock().opens_at() <= Instant::now())
    }

    /// Returns how many of `changes`, from the first on, may be served now.
    pub fn allows(&self, changes: &[Change]) -> usize {
        if !self.is_limited.load(Relaxed) {
            return changes.len();
        }
        let Ok(_nobody_waits) = self.queue.try_lock() else { return 0 };
        let (mut account, now) = (*self.account.lock(), Instant::now());
        let passes = |change: &&Change| {
            let is_open = account.opens_at() <= now;
            account.charge(change.data_bytes(), now);
            is_open
        };
        changes.iter().take_while(passes).count()
    }

    pub fn charge(&self, bytes: u64) {
        if self.is_limited.load(Relaxed) {
            self.account.lock().charge(bytes, Instant::now());
        }
    }

    /// Waits until a request may be served, and charges for it.
    pub async fn pass(&self, bytes: u64) {
        if !self.is_open() {
            self.delayed.fetch_add(1, Relaxed);
            let _first = self.queue.lock().await;
            loop {
                let mut changed = pin!(self.changed.notified());
                changed.as_mut().enable();
                let opens_at = self.account.lock().opens_at();
                if opens_at <= Instant::now() {
                    return self.charge(bytes);
                }
                let _ = timeout_at(opens_at, changed).await;
            }
        }
        self.charge(bytes);
    }

    /// How many requests have had to wait.
    pub fn delayed(&self) -> u64 {
        self.delayed.load(Relaxed)
    }
}
