//! Reads: from the log, or else from the cache, or else from the backing.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use mica_block::{IoError, Span};
use mica_format::PAGE_BYTES;
use mica_format::node::Root;

use super::read_ahead::SsdReadAhead;
use crate::backing::Backing;
use crate::cache::Keep;
use crate::files::Wait;
use crate::local::{Direction, LocalDisk};
use crate::log::{Part, Parts};
use crate::pages::{ReadFault, slice_of};
use crate::{Error, Result};

/// A download that was damaged on its way, or that raced with a commit, is whole the next time.
const READ_ATTEMPTS: u32 = 3;
const STORE_RETRY_PAUSE: Duration = Duration::from_millis(500);
const MAX_SPANS: usize = 4096;

pub struct DiskReader {
    pub local: Arc<LocalDisk>,
    pub backing: Arc<Backing>,
    pub read_ahead: SsdReadAhead,
}

impl DiskReader {
    pub fn new(local: Arc<LocalDisk>, backing: Arc<Backing>) -> Self {
        Self { read_ahead: SsdReadAhead::new(local.clone(), backing.clone()), local, backing }
    }

    /// Passes the range through `step` to `deliver`. It returns `false` as soon as it meets data
    /// that is not in the page cache.
    pub fn read_from_memory(
        &self,
        range: Range<u64>,
        step: &mut [u8],
        deliver: &mut dyn FnMut(&[u8]),
    ) -> bool {
        for at in range.clone().step_by(step.len().max(1)) {
            let bytes = at..range.end.min(at + step.len() as u64);
            let (parts, root) = self.local.log.plan(bytes.clone(), usize::MAX);
            let read = |part: &Part| {
                let into = slice_of(step, at, &part.bytes);
                read_part(&self.backing, &root, part, into, Wait::No).unwrap_or(false)
            };
            if bytes.is_empty() || !parts.iter().all(read) {
                return false;
            }
            deliver(slice_of(step, at, &bytes));
        }
        self.read_ahead.follow(&range, false);
        self.count_hit(range);
        true
    }

    /// Counts a read that has needed nothing from the backing.
    pub fn count_hit(&self, range: Range<u64>) {
        self.backing.before_read(&range);
        self.count(&range, 0, false);
        self.backing.after_read(range, false);
    }

    pub async fn read(&self, offset: u64, len: u64) -> Result<Vec<u8>, IoError> {
        self.retry(offset, len, |range| self.read_once(range)).await
    }

    pub async fn spans(&self, offset: u64, len: u64) -> Result<Vec<Span>, IoError> {
        self.retry(offset, len, |range| self.spans_once(range)).await
    }

    /// Waits for as long as the store is down, and fails only if the data is damaged or gone.
    async fn retry<T, F: Future<Output = Result<T>>>(
        &self,
        offset: u64,
        len: u64,
        attempt: impl Fn(Range<u64>) -> F,
    ) -> Result<T, IoError> {
        let (health, mut failures) = (&self.local.health, 0);
        loop {
            match attempt(self.local.lifecycle.admit(offset, len)?).await {
                Ok(result) => {
                    *health.read_error.lock() = None;
                    return Ok(result);
                }
                Err(Error::Store(error)) if error.is_transient() => {
                    *health.read_error.lock() = Some(format!("reads wait: {error}"));
                    self.local.services.back_off(STORE_RETRY_PAUSE).await;
                }
                Err(_) if failures + 1 < READ_ATTEMPTS => failures += 1,
                Err(error) => {
                    health.report_damage(format!(
                        "a read of {len} bytes at offset {offset} failed: {error}"
                    ));
                    return Err(IoError::Failed);
                }
            }
        }
    }

    async fn read_once(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let local = &self.local;
        self.backing.before_read(&range);
        let (parts, root) = local.log.plan(range.clone(), usize::MAX);
        let from_ssd = {
            let (backing, root, range) = (self.backing.clone(), root.clone(), range.clone());
            local.services.blocking(move || read_ssd(&backing, &root, range, parts))
        };
        let (mut buffer, misses) = from_ssd.await.map_err(Error::file(&local.state.dir))?;
        let (mut is_kept, mut was_cold) = (false, false);
        if !misses.is_empty() {
            let place = local.cache_policy.place_miss(&range);
            is_kept = place.keep == Keep::Yes;
            was_cold = self.backing.read(&root, &misses, range.start, &mut buffer, place).await?;
        }
        self.count(&range, misses.iter().map(|miss| miss.end - miss.start).sum(), is_kept);
        self.backing.after_read(range, was_cold);
        Ok(buffer)
    }

    fn count(&self, request: &Range<u64>, missed_bytes: u64, is_kept: bool) {
        let policy = &self.local.cache_policy;
        let class = policy.classify(request, Direction::Read).class;
        self.local.counters.add_read(class, request.end - request.start, missed_bytes, is_kept);
        policy.track_stream(request, Direction::Read);
    }

    async fn spans_once(&self, range: Range<u64>) -> Result<Vec<Span>> {
        let (parts, root) = self.local.log.plan(range, MAX_SPANS);
        // The extents are dropped here, so that their segments can be reclaimed during a download.
        let parts: Vec<_> =
            parts.into_iter().map(|it| (it.bytes, it.extent.map(|it| !it.is_zeros()))).collect();
        let mut spans: Vec<Span> = Vec::new();
        for (bytes, has_data_in_log) in parts {
            let len = bytes.end - bytes.start;
            let found = match has_data_in_log {
                Some(has_data) => vec![Span { len, has_data }],
                None => self.backing.spans(&root, bytes, MAX_SPANS).await?,
            };
            let is_cut_short = found.iter().map(|span| span.len).sum::<u64>() < len;
            for span in found.into_iter().filter(|span| span.len > 0) {
                match spans.last_mut() {
                    Some(last) if last.has_data == span.has_data => last.len += span.len,
                    _ => spans.push(span),
                }
            }
            if is_cut_short {
                break;
            }
        }
        Ok(spans)
    }
}

/// Fills `into` from the log or the cache, and returns whether one of them had the data.
fn read_part(
    backing: &Backing,
    root: &Root,
    part: &Part,
    into: &mut [u8],
    wait: Wait,
) -> Result<bool, ReadFault> {
    match &part.extent {
        Some(extent) => extent.read(into, wait).map(|()| true),
        None => Ok(backing.read_cached(root, part.bytes.start, into, wait)),
    }
}

/// Returns the request's bytes as far as the SSD has them, and the ranges that it lacks.
fn read_ssd(
    backing: &Backing,
    root: &Root,
    request: Range<u64>,
    parts: Parts,
) -> Result<(Vec<u8>, Vec<Range<u64>>), ReadFault> {
    let (mut buffer, mut misses) = (vec![0; (request.end - request.start) as usize], Vec::new());
    let mut read = |part: &Part, wait| {
        read_part(backing, root, part, slice_of(&mut buffer, request.start, &part.bytes), wait)
    };
    // The SSD is asked for all parts first, so that it works on them in parallel.
    if request.end - request.start > PAGE_BYTES {
        parts.iter().for_each(|part| _ = read(part, Wait::Later));
    }
    for Part { bytes, extent } in parts {
        let step = if extent.is_some() { u64::MAX } else { backing.miss_unit_bytes() };
        let mut at = bytes.start;
        while at < bytes.end {
            let part =
                Part { bytes: at..bytes.end.min((at / step + 1) * step), extent: extent.clone() };
            at = part.bytes.end;
            if !read(&part, Wait::Yes)? {
                misses.push(part.bytes);
            }
        }
    }
    Ok((buffer, misses))
}
