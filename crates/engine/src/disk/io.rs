//! The path of a request: it is admitted, throttled, served, counted and timed. The requests of an
//! incoming disk go to its owner instead, which does all of that.

use std::ops::Range;
use std::sync::Arc;

use mica_block::{Change, FlushDone, IoError, PlannedRead, Span};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::plan::SsdRead;
use super::read::DiskReader;
use crate::backing::{Backing, Forwarder, Written};
use crate::local::{Direction, LocalDisk};
use crate::log::Part;
use crate::stats::{Count, Operation};

/// Its methods are those of [`Block`](crate::Block).
pub struct DiskIo {
    local: Arc<LocalDisk>,
    backing: Arc<Backing>,
    reader: Arc<DiskReader>,
}

impl DiskIo {
    pub fn new(local: Arc<LocalDisk>, backing: Arc<Backing>) -> Self {
        let reader = Arc::new(DiskReader::new(local.clone(), backing.clone()));
        Self { local, backing, reader }
    }

    fn forwarder(&self) -> Option<&Forwarder> {
        self.local.lifecycle.is_incoming().then(|| self.backing.moves())?.map(|it| it.forwarder())
    }

    /// Whether a request may be served at once.
    fn is_open(&self) -> bool {
        self.local.throttle.is_open() && !self.local.lifecycle.is_incoming()
    }

    pub fn try_read(
        &self,
        offset: u64,
        len: u64,
        step: &mut [u8],
        deliver: &mut dyn FnMut(&[u8]),
    ) -> bool {
        let began = Instant::now();
        let read = |range| self.reader.read_from_memory(range, step, deliver);
        let is_done = self.is_open() && self.local.lifecycle.admit(offset, len).is_ok_and(read);
        if is_done {
            self.local.throttle.charge(len);
            self.local.counters.time(Operation::Read, began.elapsed());
        }
        is_done
    }

    pub fn plan_read(&self, offset: u64, len: u64) -> Option<Box<dyn PlannedRead>> {
        let range = self.local.lifecycle.admit(offset, len).ok().filter(|_| self.is_open())?;
        let plan = SsdRead::plan(&self.reader, range)?;
        self.local.throttle.charge(len);
        Some(plan)
    }

    pub async fn read(&self, offset: u64, len: u64) -> Result<Vec<u8>, IoError> {
        let (began, range) = (Instant::now(), self.local.lifecycle.admit(offset, len)?);
        if let Some(forwarder) = self.forwarder()
            && let Some(read) = Box::pin(forwarder.read(offset, len)).await
        {
            self.local.counters.time(Operation::Read, began.elapsed());
            return read;
        }
        self.local.throttle.pass(len).await;
        let read = self.reader.read(offset, len).await;
        self.local.counters.time(Operation::Read, began.elapsed());
        read.inspect_err(|_| self.count_error(&range, Direction::Read, Count::ReadErrors))
    }

    /// Appends the first of `changes` that the log takes without a wait, and returns how many.
    pub fn try_write(&self, changes: &[Change]) -> usize {
        let (local, began) = (&*self.local, Instant::now());
        if !local.state.is_durable() || local.lifecycle.is_incoming() {
            return 0;
        }
        let mut allowance = local.appender.allowance(|| self.backing.is_behind()).unwrap_or(0);
        let allowed = changes[..self.local.throttle.allows(changes)].iter().take_while(|change| {
            let fits = allowance > 0;
            allowance = allowance.saturating_sub(change.data_bytes());
            fits && local.lifecycle.admit_write(change).is_ok()
                && !self.backing.bypasses_log(change)
                && local.quota.try_admit(change)
        });
        let outcomes: SmallVec<[_; 32]> = allowed.map(|change| self.hit_or_miss(change)).collect();
        let changes = &changes[..outcomes.len()];
        let done = local.log.append(changes).map_or_else(|(done, _)| done, |()| changes.len());
        let took = began.elapsed();
        for (change, outcome) in changes[..done].iter().zip(outcomes) {
            self.count_write(change, outcome);
            self.local.throttle.charge(change.data_bytes());
            local.counters.time(Operation::of(change), took);
        }
        done
    }

    pub async fn write(&self, change: Change<'_>) -> Result<(), IoError> {
        let began = Instant::now();
        self.local.lifecycle.admit_write(&change)?;
        if let Some(forwarder) = self.forwarder()
            && let Some(written) = Box::pin(forwarder.write(change)).await
        {
            self.local.counters.time(Operation::of(&change), began.elapsed());
            return written;
        }
        self.local.throttle.pass(change.data_bytes()).await;
        let write = async {
            self.local.state.make_durable().await.map_err(|_| IoError::Failed)?;
            self.local.quota.admit(&change).await?;
            let outcome = self.hit_or_miss(&change);
            Ok(match self.backing.write(change).await? {
                Written::Cached => outcome,
                Written::PastCache => Count::WritePassThrough,
            })
        };
        let outcome = write.await;
        self.local.counters.time(Operation::of(&change), began.elapsed());
        outcome.map(|outcome| self.count_write(&change, outcome)).inspect_err(|_| {
            self.count_error(&change.bytes(), Direction::Write, Count::WriteErrors)
        })
    }

    pub fn try_flush(&self) -> bool {
        let (local, began) = (&*self.local, Instant::now());
        let is_flushed = local.lifecycle.admit(0, 0).is_ok()
            && !local.lifecycle.is_incoming()
            && !self.backing.must_flush()
            && local.log.is_quick_to_sync()
            && local.log.sync().is_ok();
        if is_flushed {
            local.counters.time(Operation::Flush, began.elapsed());
        }
        is_flushed
    }

    pub fn flush(&self, done: FlushDone, is_for_fua: bool) {
        let done = self.backing.begin_flush(self.local.counters.timed_flush(done), is_for_fua);
        let Some(forwarder) = self.forwarder() else {
            return flush_here(&self.local, &self.backing, done);
        };
        let (local, backing) = (self.local.clone(), self.backing.clone());
        forwarder.flush(move |flushed| match flushed {
            Some(outcome) => done(outcome),
            None => flush_here(&local, &backing, done),
        });
    }

    pub async fn spans(&self, offset: u64, len: u64) -> Result<Vec<Span>, IoError> {
        match self.forwarder() {
            Some(_) => {
                self.local.lifecycle.admit(offset, len).map(|_| vec![Span { len, has_data: true }])
            }
            None => self.reader.spans(offset, len).await,
        }
    }

    /// A write is a hit if the SSD has all of the data that it replaces.
    fn hit_or_miss(&self, change: &Change) -> Count {
        if change.data.is_none() {
            return Count::WriteFullMisses;
        }
        let on_ssd = |part: &Part| match part.extent {
            Some(_) => part.bytes.end - part.bytes.start,
            None => self.backing.cached_bytes(part.bytes.clone()),
        };
        match self.local.log.plan(change.bytes(), usize::MAX).0.iter().map(on_ssd).sum::<u64>() {
            0 => Count::WriteFullMisses,
            bytes if bytes < change.len => Count::WritePartialMisses,
            _ => Count::WriteHits,
        }
    }

    /// Zeros and discards are left out of the cache's statistics.
    fn count_write(&self, change: &Change, outcome: Count) {
        if change.data.is_some() {
            let class = self.local.cache_policy.classify(&change.bytes(), Direction::Write).class;
            self.local.counters.add_write(class, change.len, outcome);
            self.backing.after_write(&change.bytes());
        }
    }

    fn count_error(&self, request: &Range<u64>, direction: Direction, errors: Count) {
        let class = self.local.cache_policy.classify(request, direction).class;
        self.local.counters.add(class, errors, 1);
    }
}

fn flush_here(local: &LocalDisk, backing: &Backing, done: FlushDone) {
    match local.lifecycle.admit(0, 0) {
        Ok(_) if backing.must_flush() => backing.queue_flush(done),
        Ok(_) if !local.log.is_synced() => local.log.flush(done),
        outcome => done(outcome.map(drop)),
    }
}
