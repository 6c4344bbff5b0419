//! The writes of one round of cleaning.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::cached::CachedDevice;
use super::write_plan::{self, DeviceWrite, MAX_WRITE_BYTES};
use crate::cache::{Keep, Placement};
use crate::files::{Aligned, Drive, Wait};
use crate::local::LocalDisk;
use crate::log::{DirtyRange, Frozen, Parts, lay_over};
use crate::pages::slice_of;
use crate::policy::Cleaning;
use crate::stats::Count;

/// At most this many writes are in flight, and at most this many MiB.
const IN_FLIGHT: usize = 64;

/// Ranges of the disk that the log cannot read. The device keeps what it has there.
type Unreadable = Vec<Range<u64>>;

pub struct Round<'a> {
    local: &'a LocalDisk,
    device: &'a Arc<CachedDevice>,
    frozen: &'a Frozen<'a>,
    /// These are in the order of the cleaning policy.
    dirty: Vec<DirtyRange>,
    done: usize,
    /// A write that fails keeps no other from the device, so the first error waits here.
    outcome: io::Result<Unreadable>,
    mebibytes: Semaphore,
    /// Long writes reuse their buffers, since fresh pages would cost more than the rest of the work.
    spare_buffers: Mutex<Vec<Aligned>>,
}

impl<'a> Round<'a> {
    pub fn new(
        local: &'a LocalDisk,
        device: &'a Arc<CachedDevice>,
        frozen: &'a Frozen<'a>,
    ) -> Self {
        let mut dirty = frozen.ranges();
        match local.settings.caching().cleaning {
            Cleaning::Alru => dirty.sort_by_key(|it| it.order),
            Cleaning::Acp | Cleaning::Nop => write_plan::dirtiest_region_first(&mut dirty),
        }
        let (mebibytes, spare_buffers) = (Semaphore::new(IN_FLIGHT), Mutex::default());
        Self {
            local,
            device,
            frozen,
            dirty,
            done: 0,
            outcome: Ok(Vec::new()),
            mebibytes,
            spare_buffers,
        }
    }

    pub fn is_done(&self) -> bool {
        self.done == self.dirty.len()
    }

    pub fn finish(self) -> io::Result<Unreadable> {
        self.outcome
    }

    /// Writes the next ranges, up to about the size of `lines` cache lines.
    pub async fn write_next(&mut self, lines: u64) -> io::Result<()> {
        let mut left_bytes = lines.saturating_mul(self.local.services.cache.line_bytes());
        let fits = |it: &&DirtyRange| {
            let fits = left_bytes > 0;
            left_bytes = left_bytes.saturating_sub(it.bytes.end - it.bytes.start);
            fits
        };
        let rest = &mut self.dirty[self.done..];
        let count = rest.iter().take_while(fits).count();
        let planned = write_plan::plan(&mut rest[..count], self.device.drive()?.latency());
        self.done += count;
        let gather = |all: io::Result<Unreadable>, one: io::Result<Unreadable>| {
            std::future::ready(all.and_then(|mut all| {
                all.extend(one?);
                Ok(all)
            }))
        };
        let so_far = std::mem::replace(&mut self.outcome, Ok(Vec::new()));
        let writes = stream::iter(planned).map(|write| self.write(write));
        self.outcome = writes.buffer_unordered(IN_FLIGHT).fold(so_far, gather).await;
        Ok(())
    }

    async fn write(&self, DeviceWrite { bytes, is_zeros }: DeviceWrite) -> io::Result<Unreadable> {
        let (start, len, counters) = (bytes.start, bytes.end - bytes.start, &self.local.counters);
        if is_zeros {
            let zero = move |device: &CachedDevice, drive: &dyn Drive| {
                device.zero(drive, start..start + len)
            };
            return self.device.with_pages(&bytes, zero).await.map(|()| Vec::new());
        }
        let _memory = self.mebibytes.acquire_many(len.div_ceil(1 << 20) as u32).await;
        let mut parts = Parts::new();
        self.frozen.plan(bytes.clone(), &mut parts);
        let (written, is_long) = (self.placements(&parts), len > MAX_WRITE_BYTES / 2);
        let mut buffer =
            is_long.then(|| self.spare_buffers.lock().pop()).flatten().unwrap_or_default();
        let write = move |device: &CachedDevice, drive: &dyn Drive| {
            let data = buffer.take(len as usize);
            let unreadable = assemble(device, drive, &parts, start, data)?;
            device.write(drive, start, data, &written).map(|()| (buffer, written, unreadable))
        };
        let outcome = self.device.with_pages(&bytes, write).await;
        let (buffer, written, unreadable) =
            outcome.inspect_err(|_| counters.add(0, Count::WriteErrors, 1))?;
        counters.add(0, Count::WriteErrors, u64::from(!unreadable.is_empty()));
        self.spare_buffers.lock().extend(is_long.then_some(buffer));
        for (bytes, place) in written {
            counters.add(place.class, Count::BackingWrittenBytes, bytes.end - bytes.start);
            self.local.health.staged_bytes.fetch_add(bytes.end - bytes.start, Relaxed);
            self.local.appender.slowdown.progress.advance(bytes.end - bytes.start);
        }
        Ok(unreadable)
    }

    /// Where in the cache the dirty `parts` go. Neighbours that go the same way become one range.
    fn placements(&self, parts: &Parts) -> Vec<(Range<u64>, Placement)> {
        let mut places: Vec<(Range<u64>, Placement)> = Vec::new();
        for it in parts.iter().filter(|it| it.extent.is_some()) {
            let place = self.local.cache_policy.place_written(&it.bytes);
            // The cache is asked once for each range whether it has the older version.
            match places.last_mut().filter(|_| place.keep != Keep::IfCached) {
                Some((bytes, last)) if bytes.end == it.bytes.start && *last == place => {
                    bytes.end = it.bytes.end
                }
                _ => places.push((it.bytes.clone(), place)),
            }
        }
        places
    }
}

/// Fills `data`, which starts at `start`, with the log's `parts` on top of what the device has.
fn assemble(
    device: &CachedDevice,
    drive: &dyn Drive,
    parts: &Parts,
    start: u64,
    data: &mut [u8],
) -> io::Result<Unreadable> {
    let mut gaps = parts.iter().filter(|it| it.extent.is_none()).map(|it| &it.bytes);
    if !gaps.all(|gap| device.read_cached(gap.start, slice_of(data, start, gap), Wait::Yes)) {
        drive.read(data, start)?;
    }
    let unreadable = lay_over(parts, start, data);
    unreadable.iter().try_for_each(|it| drive.read(slice_of(data, start, it), it.start))?;
    Ok(unreadable)
}
