//! Moving the log onto a device, in rounds. A round takes all that is dirty when it begins, at the
//! pace of the cleaning policy, and the log lets go of it only when the device has flushed it all.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use futures::{StreamExt, stream};
use mica_store::host::Work;
use parking_lot::Mutex;
use tokio::select;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::Disk;
use super::checkpoint::Turn;
use super::rot::Unreadable;
use crate::base::part;
use crate::cache::{Keep, Place};
use crate::device::Device;
use crate::device::fingerprint::RegionData;
use crate::device::strokes::{self, Dirty, MAX_STROKE_BYTES, Stroke};
use crate::files::{Aligned, Drive, Wait};
use crate::log::{Frozen, Parts, lay_over};
use crate::policy::Cleaning;
use crate::stats::Count;
use crate::{Event, Result};

/// So many writes are in flight, or so many MiB.
const IN_FLIGHT: usize = 64;
const RETRY_PAUSE: Duration = Duration::from_secs(5);
const LEAST_PAUSE: Duration = Duration::from_millis(1);
const FOR_GOOD: Duration = Duration::from_secs(365 * 24 * 3600);

enum Pace {
    /// So many lines, and then a pause.
    Step(u64, Duration),
    Wait(Duration),
}

const HURRY: Pace = Pace::Step(u64::MAX, Duration::ZERO);

/// What the policies go by, besides the log.
pub(super) struct Pacer {
    requests: u64,
    /// When that count was first seen.
    idle_since: Instant,
    next_step: Instant,
}

/// The memory of a round's writes.
struct Room {
    mebibytes: Semaphore,
    /// Of long strokes, for which fresh pages would cost more than the rest of the work.
    spares: Mutex<Vec<Aligned>>,
}

impl Disk {
    pub(super) async fn keep_cleaning(&self, device: &Arc<Device>) {
        let mut pacer =
            Pacer { requests: 0, idle_since: Instant::now(), next_step: Instant::now() };
        loop {
            self.until_due(&mut pacer, false).await;
            let turn = self.take_turn().await;
            if self.check_running().is_ok() {
                let cleaned = self.clean(device, &turn, Some(&mut pacer)).await;
                drop(turn);
                if self.settle(cleaned).await.is_err() {
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// Returns how many lines to clean, and the pause after them.
    async fn until_due(&self, pacer: &mut Pacer, is_in_round: bool) -> (u64, Duration) {
        loop {
            let (mut pressure, wanted) =
                (self.log.budget().watch_pressure(), self.turn_wanted.notified());
            match self.pace(pacer, is_in_round) {
                Pace::Step(lines, pause) => return (lines, pause),
                Pace::Wait(pause) => select! {
                    biased;
                    () = self.log.dirtied.notified() => {}
                    () = wanted => {}
                    _ = pressure.changed() => {}
                    () = sleep(pause.max(LEAST_PAUSE)) => {}
                },
            }
        }
    }

    fn pace(&self, pacer: &mut Pacer, is_in_round: bool) -> Pace {
        let (unsaved, caching, budget) = (self.log.unsaved(), self.caching(), self.log.budget());
        let Some(age) =
            unsaved.since.map(|since| since.elapsed()).filter(|_| self.check_running().is_ok())
        else {
            return if is_in_round { HURRY } else { Pace::Wait(FOR_GOOD) };
        };
        let requests = self.requests.load(Relaxed);
        if requests != pacer.requests {
            (pacer.requests, pacer.idle_since) = (requests, Instant::now());
        }
        if self.mode().waits()
            || self.is_pressed()
            || (is_in_round && self.turn_waiters.load(SeqCst) > 0)
        {
            return HURRY;
        }
        let is_overdue = age >= caching.alru_max_age
            || unsaved.bytes >= budget.limit_bytes() / 100 * caching.alru_dirty_percent;
        match caching.cleaning {
            Cleaning::Nop => Pace::Wait(FOR_GOOD),
            Cleaning::Acp if pacer.next_step > Instant::now() => {
                Pace::Wait(pacer.next_step - Instant::now())
            }
            Cleaning::Acp => Pace::Step(caching.acp_lines, caching.acp_wake),
            Cleaning::Alru
                if is_overdue
                    || (age >= caching.alru_staleness
                        && pacer.idle_since.elapsed() >= caching.alru_idle) =>
            {
                Pace::Step(caching.alru_lines, Duration::ZERO)
            }
            Cleaning::Alru => Pace::Wait(caching.alru_wake.min(caching.alru_max_age - age)),
        }
    }

    /// One round. Without a `pacer`, it hurries.
    pub(super) async fn clean(
        &self,
        device: &Arc<Device>,
        _: &Turn<'_>,
        pacer: Option<&mut Pacer>,
    ) -> Result<()> {
        if self.log.unsaved().since.is_none() {
            return self.flush_device(device).await;
        }
        let frozen = self.log.freeze();
        // The device must never be ahead of the log, which a restart lays over it.
        self.sync_log().await?;
        let mut identity = self.identity().unwrap_or_default();
        let regions = identity.regions(device.size_bytes);
        let (mut data, mut unreadable) = self.expect_fingerprint(device, regions, &frozen).await?;
        let (failed, failed_flushes) =
            (self.device_error(device), device.write_cache.failed_flushes());
        unreadable.extend(self.write_round(device, &frozen, pacer).await.map_err(&failed)?);
        self.flush_device(device).await?;
        if device.write_cache.failed_flushes() != failed_flushes {
            let cause = "it failed a flush during cleaning, which has to be repeated";
            return Err(failed(io::Error::other(cause)));
        }
        self.check_readable(unreadable).await?;
        data.drop_samples(std::mem::take(&mut identity.samples).len());
        let (covered, fingerprint) = (frozen.sequence(), data.fingerprint());
        // Before the release, after which newer writes may go straight to the device.
        self.update(move |state| {
            state.covered = covered;
            if let Some(identity) = &mut state.device {
                (identity.samples, identity.fingerprints) = (Vec::new(), vec![fingerprint]);
            }
        })
        .await?;
        *device.fingerprinted.lock() = identity.regions(device.size_bytes);
        *device.region_data.lock() = Some(data);
        frozen.release();
        self.node.announce(&self.name, Event::Committed(None));
        Ok(())
    }

    /// Notes the fingerprint that the round is going to leave, beside the one that it finds.
    async fn expect_fingerprint(
        &self,
        device: &Arc<Device>,
        regions: Vec<Range<u64>>,
        frozen: &Frozen<'_>,
    ) -> Result<(RegionData, Unreadable)> {
        let known = device.region_data.lock().take();
        let before = match known {
            Some(known) => known,
            None => self.read_regions(device, regions).await?,
        };
        let changes = before.changes(frozen);
        let ((after, unreadable), before) =
            self.store().host().run(Work::Blocking, move || (before.with(&changes), before)).await;
        if after != before {
            let both = vec![before.fingerprint(), after.fingerprint()];
            self.update_identity(|it| it.fingerprints = both).await?;
        }
        Ok((after, unreadable))
    }

    /// What cannot be written keeps nothing else from the device.
    async fn write_round(
        &self,
        device: &Arc<Device>,
        frozen: &Frozen<'_>,
        mut pacer: Option<&mut Pacer>,
    ) -> io::Result<Unreadable> {
        let mut dirty: Vec<_> = frozen
            .ranges()
            .into_iter()
            .map(|(bytes, is_zeros, age)| Dirty { bytes, is_zeros, age })
            .collect();
        match self.caching().cleaning {
            Cleaning::Alru => dirty.sort_by_key(|it| it.age),
            _ => strokes::dirtiest_region_first(&mut dirty),
        }
        let room = Room { mebibytes: Semaphore::new(IN_FLIGHT), spares: Mutex::default() };
        let (mut rest, mut outcome) = (&mut dirty[..], Ok(Vec::new()));
        while !rest.is_empty() {
            let (lines, pause) = match &mut pacer {
                Some(pacer) => self.until_due(pacer, true).await,
                None => (u64::MAX, Duration::ZERO),
            };
            let mut left_bytes = lines.saturating_mul(self.node.cache.line_bytes());
            let fits = |it: &&Dirty| {
                let fits = left_bytes > 0;
                left_bytes = left_bytes.saturating_sub(it.bytes.end - it.bytes.start);
                fits
            };
            let batch;
            let count = rest.iter().take_while(fits).count();
            (batch, rest) = rest.split_at_mut(count);
            let planned = strokes::plan(batch, device.drive()?.latency());
            let writes = stream::iter(planned)
                .map(|stroke| self.write_stroke(device, frozen, stroke, &room));
            let gather = |all: io::Result<Unreadable>, one: io::Result<Unreadable>| {
                std::future::ready(all.and_then(|mut all| {
                    all.extend(one?);
                    Ok(all)
                }))
            };
            outcome = writes.buffer_unordered(IN_FLIGHT).fold(outcome, gather).await;
            pacer.iter_mut().for_each(|pacer| pacer.next_step = Instant::now() + pause);
        }
        outcome
    }

    async fn write_stroke(
        &self,
        device: &Arc<Device>,
        frozen: &Frozen<'_>,
        stroke: Stroke,
        room: &Room,
    ) -> io::Result<Unreadable> {
        let Stroke { bytes, is_zeros } = stroke;
        let (start, len) = (bytes.start, bytes.end - bytes.start);
        if is_zeros {
            let zero =
                move |device: &Device, drive: &dyn Drive| device.zero(drive, start..start + len);
            return device.with_pages(&bytes, zero).await.map(|()| Vec::new());
        }
        let _room = room.mebibytes.acquire_many(len.div_ceil(1 << 20) as u32).await;
        let mut parts = Parts::new();
        frozen.plan(bytes.clone(), &mut parts);
        let (written, is_long) = (self.places(&parts), len > MAX_STROKE_BYTES / 2);
        let mut memory = is_long.then(|| room.spares.lock().pop()).flatten().unwrap_or_default();
        let write = move |device: &Device, drive: &dyn Drive| {
            let data = memory.take(len as usize);
            let unreadable = assemble(device, drive, &parts, start, data)?;
            device.write(drive, start, data, &written).map(|()| (memory, written, unreadable))
        };
        let outcome = device.with_pages(&bytes, write).await;
        let (memory, written, unreadable) =
            outcome.inspect_err(|_| self.counters.add(0, Count::WriteErrors, 1))?;
        self.counters.add(0, Count::WriteErrors, u64::from(!unreadable.is_empty()));
        room.spares.lock().extend(is_long.then_some(memory));
        for (bytes, place) in written {
            self.counters.add(place.class, Count::BackingWrittenBytes, bytes.end - bytes.start);
            self.health.lock().staged_bytes += bytes.end - bytes.start;
        }
        Ok(unreadable)
    }

    /// Where in the cache the dirty `parts` go. Neighbours that go the same way are one range.
    fn places(&self, parts: &Parts) -> Vec<(Range<u64>, Place)> {
        let mut places: Vec<(Range<u64>, Place)> = Vec::new();
        for it in parts.iter().filter(|it| it.piece.is_some()) {
            let place = self.place_written(&it.bytes);
            // Whether a line has the older version is asked once for each range.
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

/// Fills `data`, which starts at `start`, with the log's `parts` over what the device has.
fn assemble(
    device: &Device,
    drive: &dyn Drive,
    parts: &Parts,
    start: u64,
    data: &mut [u8],
) -> io::Result<Unreadable> {
    let mut gaps = parts.iter().filter(|it| it.piece.is_none());
    if !gaps
        .all(|gap| device.read_cached(gap.bytes.start, part(data, start, &gap.bytes), Wait::Yes))
    {
        drive.read(data, start)?;
    }
    let unreadable = lay_over(parts, start, data);
    unreadable.iter().try_for_each(|it| drive.read(part(data, start, it), it.start))?;
    Ok(unreadable)
}
