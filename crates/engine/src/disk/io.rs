//! The block interface: every request is admitted, held to the disk's limits, served and timed.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use mica_format::SECTOR_BYTES;
use tokio::time::Instant;

use super::Disk;
use crate::stats::{Count, Operation};
use crate::{Block, Change, FlushDone, IoError, Span};

#[async_trait]
impl Block for Disk {
    fn size_bytes(&self) -> u64 {
        self.size_bytes.load(Relaxed)
    }

    fn sector_bytes(&self) -> u32 {
        self.device.as_ref().map_or(SECTOR_BYTES, |device| device.sector_bytes) as u32
    }

    fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    fn try_read_in_steps(
        &self,
        offset: u64,
        len: usize,
        step: &mut [u8],
        deliver: &mut dyn FnMut(&[u8]),
    ) -> bool {
        let (began, len) = (Instant::now(), len as u64);
        let is_local = self.throttle.is_open()
            && self.admit(offset, len).is_ok_and(|range| self.read_in_place(range, step, deliver));
        if is_local {
            self.throttle.charge(len);
            self.counters.time(Operation::Read, began.elapsed());
        }
        is_local
    }

    fn try_write(&self, changes: &[Change]) -> usize {
        let began = Instant::now();
        let done = self.write_in_place(&changes[..self.throttle.allows(changes)]);
        let took = began.elapsed();
        for change in &changes[..done] {
            self.throttle.charge(change.data_bytes());
            self.counters.time(Operation::of(change), took);
        }
        done
    }

    fn try_flush(&self) -> bool {
        let began = Instant::now();
        let is_flushed = self.admit(0, 0).is_ok()
            && !self.flush_needs_backing()
            && self.log.is_quick_to_sync()
            && self.log.sync().is_ok();
        if is_flushed {
            self.counters.time(Operation::Flush, began.elapsed());
        }
        is_flushed
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, IoError> {
        let (began, range) = (Instant::now(), self.admit(offset, len as u64)?);
        self.throttle.pass(len as u64).await;
        let read = self.until_read(offset, len as u64, |range| self.read_once(range)).await;
        self.counters.time(Operation::Read, began.elapsed());
        read.inspect_err(|_| self.count_error(&range, Count::ReadErrors))
    }

    async fn write(&self, change: Change<'_>) -> Result<(), IoError> {
        let began = Instant::now();
        self.admit_write(&change)?;
        self.throttle.pass(change.data_bytes()).await;
        let outcome = self.write_somewhere(change).await;
        self.counters.time(Operation::of(&change), began.elapsed());
        outcome
            .map(|outcome| self.count_write(&change, outcome))
            .inspect_err(|_| self.count_error(&change.bytes(), Count::WriteErrors))
    }

    fn flush(&self, done: FlushDone) {
        let done = self.counters.timed_flush(done);
        let done = match &self.device {
            Some(device) => device.reporting_loss(done),
            None => done,
        };
        match self.admit(0, 0) {
            Ok(_) if self.flush_needs_backing() => self.flush_to_backing(done),
            Ok(_) if !self.log.is_synced() => self.log.flush(done),
            outcome => done(outcome.map(drop)),
        }
    }

    async fn spans(&self, offset: u64, len: u64) -> Result<Vec<Span>, IoError> {
        self.until_read(offset, len, |range| self.spans_once(range)).await
    }
}

impl Disk {
    pub(super) fn admit(&self, offset: u64, len: u64) -> Result<Range<u64>, IoError> {
        if self.stopped.get().is_some() || self.log.failure().is_some() {
            return Err(IoError::Failed);
        }
        if !self.used.load(Relaxed) && !self.used.swap(true, Relaxed) {
            self.became_used.notify_one();
        }
        let end = offset.checked_add(len).filter(|&end| end <= self.size_bytes());
        Ok(offset..end.ok_or(IoError::OutOfRange)?)
    }

    fn count_error(&self, request: &Range<u64>, errors: Count) {
        self.counters.add(self.classify(request, errors == Count::WriteErrors).class, errors, 1);
    }
}
