//! Reads and writes.

use std::ops::Range;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use mica_format::PAGE_BYTES;
use mica_format::node::Root;
use mica_format::segment::{ENTRY_PAGES, pages_of};
use mica_store::host::Work;
use smallvec::SmallVec;
use tokio::time::{sleep, timeout};

use super::Disk;
use crate::base::part;
use crate::cache::{FRAME_BYTES, Keep};
use crate::files::Wait;
use crate::log::{Part, Refusal};
use crate::pages::ReadFault;
use crate::policy::Mode;
use crate::stats::Count;
use crate::{Block, Change, Error, FlushDone, IoError, Span};

/// A download that was damaged on its way, or that raced with a commit, is whole the next time.
const READ_ATTEMPTS: u32 = 3;
const STORE_RETRY_PAUSE: Duration = Duration::from_millis(500);
/// Nothing announces that a filesystem has room again.
const ROOM_POLL: Duration = Duration::from_millis(200);
const MAX_SPANS: usize = 4096;

#[async_trait]
impl Block for Disk {
    fn size_bytes(&self) -> u64 {
        self.size_bytes.load(Relaxed)
    }

    fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    fn try_read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        let Ok(range) = self.admit(offset, buffer.len() as u64) else { return false };
        let (parts, root) = self.log.plan(range.clone(), usize::MAX);
        let is_filled = parts.iter().all(|it| {
            self.local(&root).read(it, part(buffer, offset, &it.bytes), Wait::No).unwrap_or(false)
        });
        if is_filled {
            self.record_read(&range);
            self.count_read(&range, None);
            self.note_read(range, false);
        }
        is_filled
    }

    fn try_write(&self, changes: &[Change]) -> usize {
        if !self.is_anchored.load(Relaxed) {
            return 0;
        }
        let mut allowance = self.write_allowance().unwrap_or(0);
        let allowed = changes.iter().take_while(|change| {
            let fits = allowance > 0;
            allowance = allowance.saturating_sub(change.data.map_or(0, |_| change.len));
            fits && self.admit_write(change).is_ok() && !self.bypasses_log(change)
        });
        let outcomes: SmallVec<[_; 16]> =
            allowed.map(|change| self.write_outcome(change)).collect();
        let changes = &changes[..outcomes.len()];
        let done = self.log.append(changes).map_or_else(|(done, _)| done, |()| changes.len());
        changes[..done]
            .iter()
            .zip(outcomes)
            .for_each(|(change, outcome)| self.count_write(change, outcome));
        done
    }

    fn try_flush(&self) -> bool {
        self.admit(0, 0).is_ok()
            && !self.flush_needs_backing()
            && self.log.is_quick_to_sync()
            && self.log.sync().is_ok()
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, IoError> {
        let read = self.until_read(offset, len as u64, |range| self.read_once(range)).await;
        read.inspect_err(|error| self.count_error(*error, offset, len as u64, false))
    }

    async fn write(&self, change: Change<'_>) -> Result<(), IoError> {
        self.admit_write(&change)?;
        let outcome = self.write_somewhere(change).await;
        outcome
            .map(|outcome| self.count_write(&change, outcome))
            .inspect_err(|error| self.count_error(*error, change.offset, change.len, true))
    }

    fn flush(&self, done: FlushDone) {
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

/// What the SSD has of a disk, over one root.
struct Local<'a> {
    disk: &'a Disk,
    root: &'a Root,
}

impl Local<'_> {
    /// Whether `into` could be filled without the backing.
    fn read(&self, part: &Part, into: &mut [u8], wait: Wait) -> Result<bool, ReadFault> {
        match (&part.piece, &self.disk.device) {
            (Some(piece), _) => piece.read(into, wait).map(|()| true),
            (None, Some(device)) => Ok(self.disk.mode() != Mode::PassThrough
                && device.read_cached(part.bytes.start, into, wait)),
            (None, None) => {
                Ok(self.disk.node.base.read_local(self.root, part.bytes.start, into, wait))
            }
        }
    }
}

impl Disk {
    fn local<'a>(&'a self, root: &'a Root) -> Local<'a> {
        Local { disk: self, root }
    }

    fn count_error(&self, error: IoError, offset: u64, len: u64, is_write: bool) {
        if error == IoError::Failed {
            let class = self.classify(&(offset..offset.saturating_add(len)), is_write).class;
            self.counters.add(
                class,
                if is_write { Count::WriteErrors } else { Count::ReadErrors },
                1,
            );
        }
    }

    /// Returns what it counts as.
    async fn write_somewhere(&self, mut change: Change<'_>) -> Result<Count, IoError> {
        self.anchor().await.map_err(|_| IoError::Failed)?;
        let outcome = self.write_outcome(&change);
        let bypassed = self.device.as_ref().filter(|_| self.bypasses_log(&change));
        if let Some(device) = bypassed.filter(|device| self.can_bypass_log(device, change.bytes()))
        {
            return Ok(if self.write_device(device, change).await? {
                Count::WritePassThrough
            } else {
                outcome
            });
        }
        while change.len > 0 {
            // In steps, so that a write which is larger than the log's limit gets through.
            let step_bytes = change.data.map_or(u64::MAX, |_| self.step_bytes());
            let (step, rest) = change.split_at(change.len.min(step_bytes));
            self.write_when_there_is_room(step).await?;
            change = rest;
        }
        if bypassed.is_some() && self.mode().waits() {
            // Not here, where the round would be given up with this future.
            (self as &dyn Block).flushed().await?;
        }
        Ok(outcome)
    }

    fn admit(&self, offset: u64, len: u64) -> Result<Range<u64>, IoError> {
        if self.stopped.get().is_some() || self.log.failure().is_some() {
            return Err(IoError::Failed);
        }
        if !self.used.load(Relaxed) && !self.used.swap(true, Relaxed) {
            self.became_used.notify_one();
        }
        let end = offset.checked_add(len).filter(|&end| end <= self.size_bytes());
        Ok(offset..end.ok_or(IoError::OutOfRange)?)
    }

    fn admit_write(&self, change: &Change) -> Result<(), IoError> {
        if self.is_read_only() {
            Err(IoError::ReadOnly)
        } else {
            self.admit(change.offset, change.len).map(drop)
        }
    }

    /// How much the disk's own settings let it write now, or why they let it write nothing.
    fn write_allowance(&self) -> Result<u64, &'static str> {
        let settings = *self.settings.read();
        if settings.wait_when_behind && self.is_behind() {
            return Err("the disk is behind, and wait-when-behind is set");
        }
        let Some(max_bytes) = settings.max_unsaved_bytes else { return Ok(u64::MAX) };
        let unsaved_bytes = self.log.unsaved().bytes;
        if unsaved_bytes >= max_bytes / 2 {
            self.log.dirtied.notify_one();
        }
        max_bytes
            .checked_sub(unsaved_bytes)
            .filter(|&left| left > 0)
            .ok_or("the disk has reached its max-unsaved")
    }

    fn step_bytes(&self) -> u64 {
        (ENTRY_PAGES * PAGE_BYTES).min(u64::from(self.log.budget().segment_bytes()) / 2)
    }

    async fn write_when_there_is_room(&self, change: Change<'_>) -> Result<(), IoError> {
        let (mut waiting, mut starving) = (None, None);
        loop {
            let budget = self.log.budget();
            let mut room = pin!(budget.room.notified());
            room.as_mut().enable();
            self.admit_write(&change)?;
            let cause = match self.write_allowance().map(|_| self.log.append(&[change])) {
                Ok(Ok(())) => return Ok(()),
                Ok(Err((_, Refusal::Failed))) => return Err(IoError::Failed),
                Ok(Err((_, Refusal::NoDescriptors))) => "the daemon has too many open files",
                Ok(Err((_, Refusal::Paused))) => "the disk is being detached",
                Ok(Err((_, Refusal::LogLimit))) => {
                    starving.replace(budget.starve());
                    match self.is_ephemeral() {
                        true => {
                            "the ephemeral disks have filled their log, until one is detached or --log-limit is raised"
                        }
                        false => {
                            "the node's log is full, until checkpoints catch up or --log-limit is raised"
                        }
                    }
                }
                Ok(Err((_, Refusal::FilesystemFull))) => {
                    starving.replace(budget.starve());
                    self.node.make_room().await;
                    "no space is left on the filesystem of the node's root, which is full"
                }
                Err(cause) => cause,
            };
            if self.impatience.load(Relaxed) > 0 {
                return Err(IoError::Failed);
            }
            waiting.get_or_insert_with(|| Waiting::new(self));
            self.health.lock().waiting.0 = cause;
            let _ = timeout(ROOM_POLL, room).await;
        }
    }

    /// Waits for as long as the store is down, and fails only if the data is not to be had.
    async fn until_read<T, F>(
        &self,
        offset: u64,
        len: u64,
        read: impl Fn(Range<u64>) -> F,
    ) -> Result<T, IoError>
    where
        F: Future<Output = crate::Result<T>>,
    {
        let mut failures = 0;
        loop {
            match read(self.admit(offset, len)?).await {
                Ok(result) => {
                    self.health.lock().read_error = None;
                    return Ok(result);
                }
                Err(Error::Store(error)) if error.is_transient() => {
                    self.health.lock().read_error = Some(format!("reads wait: {error}"));
                    sleep(self.node.store.host().jitter(STORE_RETRY_PAUSE)).await;
                }
                Err(_) if failures + 1 < READ_ATTEMPTS => failures += 1,
                Err(error) => {
                    self.report_damage(format!(
                        "a read of {len} bytes at offset {offset} failed: {error}"
                    ));
                    return Err(IoError::Failed);
                }
            }
        }
    }

    async fn read_once(&self, range: Range<u64>) -> crate::Result<Vec<u8>> {
        let (offset, len) = (range.start, (range.end - range.start) as usize);
        self.record_read(&range);
        let (parts, root) = self.log.plan(range.clone(), usize::MAX);
        let (disk, local_root) =
            (self.this.upgrade().ok_or_else(|| Error::Leaving(self.name.clone()))?, root.clone());
        let read_what_is_local = move || {
            let (mut buffer, mut misses) = (vec![0; len], Vec::<Range<u64>>::new());
            for it in parts {
                // A device's frames hit or miss each by itself.
                let step = if disk.device.is_some() && it.piece.is_none() {
                    FRAME_BYTES
                } else {
                    u64::MAX
                };
                let mut at = it.bytes.start;
                while at < it.bytes.end {
                    let bytes = at..it.bytes.end.min((at / step + 1) * step);
                    at = bytes.end;
                    let into = part(&mut buffer, offset, &bytes);
                    let it = Part { bytes, piece: it.piece.clone() };
                    if !disk.local(&local_root).read(&it, into, Wait::Yes)? {
                        misses.push(it.bytes);
                    }
                }
            }
            Ok::<_, ReadFault>((buffer, misses))
        };
        let local = self.node.store.host().run(Work::Blocking, read_what_is_local).await;
        let (mut buffer, misses) = local.map_err(Error::file(&self.dir))?;
        let missed = (!misses.is_empty())
            .then(|| (misses.iter().map(|it| it.end - it.start).sum(), self.place_miss(&range)));
        let was_cold = match (missed, &self.device) {
            (None, _) => false,
            (Some((_, place)), Some(device)) => self
                .read_device(device, &misses, offset, &mut buffer, place)
                .await
                .map(|()| false)?,
            (Some((_, place)), None) => {
                self.until_profile_is_known().await;
                let window =
                    if place.keep == Keep::Yes { self.window() } else { Default::default() };
                self.node.base.read(&root, &misses, offset, &mut buffer, window, place).await?
            }
        };
        self.count_read(&range, missed);
        self.note_read(range, was_cold);
        Ok(buffer)
    }

    async fn spans_once(&self, range: Range<u64>) -> crate::Result<Vec<Span>> {
        let (parts, root) = self.log.plan(range, MAX_SPANS);
        let parts: Vec<_> = parts
            .into_iter()
            .map(|it| {
                (
                    it.bytes,
                    it.piece.map(|piece| !piece.is_zeros()).or(self.device.as_ref().map(|_| true)),
                )
            })
            .collect();
        let mut spans: Vec<Span> = Vec::new();
        let mut push = |len: u64, has_data: bool| match spans.last_mut() {
            Some(last) if last.has_data == has_data => last.len += len,
            _ => spans.extend((len > 0).then_some(Span { len, has_data })),
        };
        for (bytes, in_log) in parts {
            if let Some(has_data) = in_log {
                push(bytes.end - bytes.start, has_data);
                continue;
            }
            let extents = self.node.base.extents(&root, pages_of(bytes.clone()), MAX_SPANS).await?;
            let mut next = bytes.start;
            for extent in &extents {
                let (start, end) = (
                    (extent.start * PAGE_BYTES).max(next),
                    (extent.end() * PAGE_BYTES).min(bytes.end),
                );
                push(start - next, false);
                push(end - start, extent.data.is_some());
                next = end;
            }
            if extents.len() == MAX_SPANS {
                break;
            }
            push(bytes.end - next, false);
        }
        Ok(spans)
    }
}

/// Shows a write as waiting in the disk's status, until it is dropped.
struct Waiting<'a>(&'a Disk);

impl<'a> Waiting<'a> {
    fn new(disk: &'a Disk) -> Self {
        disk.health.lock().waiting.1 += 1;
        Self(disk)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.health.lock().waiting.1 -= 1;
    }
}
