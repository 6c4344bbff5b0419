//! What a device's volatile write cache may hold, and what a failed flush may have lost.
//!
//! A device that fails a flush may drop every write that it had not yet made durable, and then
//! pass the next flush. So a failure concerns all writers, whoever asked for the flush. The cleaner
//! still has its data in the log, and writes it again. A guest's writes that bypassed the log have
//! no other copy, so a flush of the guest's has to report the loss.

use std::io;

use parking_lot::Mutex;

pub struct WriteCache {
    /// This is held during a flush. Linux reports an error to only one of two flushes that overlap.
    flushing: Mutex<()>,
    counts: Mutex<Counts>,
}

/// A guest's writes are numbered from 1, in the order in which they ended.
#[derive(Clone, Copy, Default)]
struct Counts {
    written: u64,
    /// The last write that a successful flush covered.
    flushed: u64,
    /// The last write that a failed flush may have dropped.
    lost: u64,
    /// For each [`Listener`], the last of the lost writes that it has been told of.
    reported: [u64; 3],
    /// The last of the lost writes whose report a later flush of the guest's has followed.
    confirmed: u64,
    /// How many of a guest's flushes have reported a loss.
    reports: u64,
    failed_flushes: u64,
}

/// Each is told of a loss at most once. None uses up the error that a guest's flush is owed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listener {
    /// A guest's flush, which answers for all earlier writes.
    Flush,
    /// The flush that follows a write with FUA, which answers only for that write.
    Fua,
    /// A detach, which may find the guest gone.
    Detach,
}

/// How things stood when a listener asked whether its writes are safe.
pub struct Question {
    listener: Listener,
    before: Counts,
}

impl WriteCache {
    /// `has_unreported_loss` carries a loss over from the previous process.
    pub fn new(has_unreported_loss: bool) -> Self {
        let lost = has_unreported_loss.into();
        let counts = Counts { written: lost, flushed: lost, lost, ..Counts::default() };
        Self { flushing: Mutex::default(), counts: Mutex::new(counts) }
    }

    /// Counts a write that has ended, and that the log has no copy of.
    pub fn count_guest_write(&self) {
        self.counts.lock().written += 1;
    }

    /// A writer compares two readings to tell whether a flush failed while it was writing.
    pub fn failed_flushes(&self) -> u64 {
        self.counts.lock().failed_flushes
    }

    pub fn has_unflushed_writes(&self) -> bool {
        let counts = self.counts.lock();
        counts.flushed < counts.written
    }

    pub fn reports(&self) -> u64 {
        self.counts.lock().reports
    }

    /// Whether the guest has not flushed again since a loss was reported. Until then the reply
    /// may be lost in a restart, so the next daemon has to report the loss once more.
    pub fn has_unconfirmed_loss(&self) -> bool {
        let counts = self.counts.lock();
        counts.confirmed < counts.lost
    }

    /// Takes back a report that did not reach the guest.
    pub fn report_again(&self) {
        let counts = &mut *self.counts.lock();
        counts.reported = counts.reported.map(|reported| reported.min(counts.confirmed));
    }

    /// Whether the guest's next flush will fail.
    pub fn has_unreported_loss(&self) -> bool {
        let counts = self.counts.lock();
        counts.reported[Listener::Flush as usize] < counts.lost
    }

    /// Runs `flush`, which waits for the device, and records its outcome.
    pub fn flush(&self, flush: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let _alone = self.flushing.lock();
        let covered = self.counts.lock().written;
        let outcome = flush();
        let counts = &mut *self.counts.lock();
        if outcome.is_ok() {
            counts.flushed = covered;
        } else {
            counts.failed_flushes += 1;
            if counts.flushed < counts.written {
                counts.lost = counts.written;
            }
        }
        outcome
    }

    pub fn ask(&self, listener: Listener) -> Question {
        Question { listener, before: *self.counts.lock() }
    }

    /// Returns whether the listener has to get an error, because writes from before its question
    /// may be lost. A guest's flush answers for all writes, so after it the other listeners
    /// need no error.
    pub fn answer(&self, Question { listener, before }: Question) -> bool {
        let counts = &mut *self.counts.lock();
        let (lost, own) = (counts.lost.min(before.written), listener as usize);
        counts.reported[own] = counts.reported[own].max(lost);
        let is_news = before.reported[own].max(before.reported[Listener::Flush as usize]) < lost;
        if listener == Listener::Flush && !is_news {
            counts.confirmed = counts.confirmed.max(before.reported[own].min(counts.reported[own]));
        }
        counts.reports += u64::from(is_news && listener != Listener::Detach);
        is_news
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fail_a_flush(cache: &WriteCache) {
        assert!(cache.flush(|| Err(io::Error::other("refused"))).is_err());
    }

    #[test]
    fn failed_flush_with_no_unflushed_guest_write_loses_nothing() {
        let cache = WriteCache::new(false);
        cache.count_guest_write();
        cache.flush(|| Ok(())).unwrap();
        fail_a_flush(&cache);
        assert!(!cache.answer(cache.ask(Listener::Flush)));
    }

    #[test]
    fn loss_fails_every_flush_that_was_waiting_and_no_later_one() {
        let cache = WriteCache::new(false);
        cache.count_guest_write();
        let waiting = [cache.ask(Listener::Flush), cache.ask(Listener::Flush)];
        fail_a_flush(&cache);
        cache.flush(|| Ok(())).unwrap();
        assert_eq!(waiting.map(|flush| cache.answer(flush)), [true, true]);
        assert!(!cache.answer(cache.ask(Listener::Flush)));
    }

    #[test]
    fn flush_reports_no_write_that_came_after_it() {
        let cache = WriteCache::new(false);
        cache.count_guest_write();
        let early = cache.ask(Listener::Flush);
        cache.count_guest_write();
        fail_a_flush(&cache);
        assert!(cache.answer(early));
        assert!(cache.answer(cache.ask(Listener::Flush)));
    }

    #[test]
    fn only_a_real_flush_uses_up_the_error_that_the_guest_is_owed() {
        let cache = WriteCache::new(true);
        for listener in [Listener::Fua, Listener::Detach, Listener::Flush] {
            assert!(cache.has_unreported_loss());
            assert_eq!([(); 2].map(|()| cache.answer(cache.ask(listener))), [true, false]);
        }
        assert!(!cache.has_unreported_loss());
    }
}
