//! Slowing the writes that outrun the backing, so that they never have to stop at a limit.
//!
//! Room comes back only when a whole save ends. So the room that is left is spread over the time
//! that the save still needs. A disk that was slowed starts its next save at once, which keeps the
//! link busy, and its writes settle at the rate of the link.

mod ceiling;
mod forecast;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::Duration;

use ceiling::{Ceiling, Outlook, Verdict};
use forecast::Forecast;
use mica_format::PAGE_BYTES;
use mica_store::Progress;
use parking_lot::Mutex;
use tokio::sync::MutexGuard;
use tokio::time::{Instant, sleep};

use super::lifecycle::Lifecycle;
use super::settings::LiveSettings;
use crate::log::{Log, Release};

/// A disk counts as slowed until this many saves have ended since a write had to wait.
const SLOWED_FOR_SAVES: u8 = 3;
/// This stands in for the time left while no save runs. One starts as soon as a write has to wait.
const TIME_WITHOUT_A_SAVE: Duration = Duration::from_secs(5);
/// A waiting write looks again after a time in this range, since the estimate keeps changing.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub struct Slowdown {
    log: Arc<Log>,
    lifecycle: Arc<Lifecycle>,
    settings: Arc<LiveSettings>,
    /// The progress of the running save, which the backing reports.
    pub progress: Arc<Progress>,
    /// This counts down from [`SLOWED_FOR_SAVES`].
    slowed_for_saves: AtomicU8,
    slowed_writes: AtomicU64,
    /// Writes that have to wait pass in the order in which they came.
    queue: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    save: Option<Save>,
    /// The bytes a second of the last save.
    last_rate: f64,
    is_failing: bool,
    ceilings: Ceilings,
}

struct Save {
    began: Instant,
    total_bytes: u64,
    forecast: Forecast,
}

#[derive(Default)]
struct Ceilings {
    files: Ceiling,
    index: Ceiling,
    unsaved: Ceiling,
}

/// A save counts as running until this is dropped.
pub struct Saving<'a>(&'a Slowdown);

impl Slowdown {
    pub fn new(log: Arc<Log>, lifecycle: Arc<Lifecycle>, settings: Arc<LiveSettings>) -> Self {
        let (progress, slowed_for_saves, slowed_writes, queue, state) = Default::default();
        Self { log, lifecycle, settings, progress, slowed_for_saves, slowed_writes, queue, state }
    }

    /// Whether the disk has been outrunning its backing, so that its next save is due at once.
    pub fn is_slowed(&self) -> bool {
        self.slowed_for_saves.load(Relaxed) > 0
    }

    /// How many writes have had to wait.
    pub fn slowed_writes(&self) -> u64 {
        self.slowed_writes.load(Relaxed)
    }

    /// While this is false, no write is slowed, unless the disk is past half of its `max-unsaved`.
    pub fn may_apply(&self) -> bool {
        self.is_slowed() || self.log.budget().is_half_used()
    }

    /// How many bytes may be written now, ahead of no write that waits.
    pub fn allowance(&self) -> u64 {
        match self.check() {
            Verdict::Allow(bytes) if self.queue.try_lock().is_ok() => bytes,
            _ => 0,
        }
    }

    /// Waits until a write may be appended, or until `is_cancelled`. The next write is considered
    /// only when the result is dropped, so that it sees how much this one has taken.
    pub async fn wait(&self, is_cancelled: impl Fn() -> bool) -> Admitted<'_> {
        let mut has_waited = self.queue.try_lock().is_err() && self.is_slowed();
        let first = self.queue.lock().await;
        while let Verdict::Wait(pause) = self.check()
            && !is_cancelled()
        {
            has_waited = true;
            self.set_slowed(|_| SLOWED_FOR_SAVES);
            sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        }
        Admitted { _first: first, has_waited }
    }

    pub fn count_slowed_write(&self) {
        self.slowed_writes.fetch_add(1, Relaxed);
    }

    /// The verdict of the strictest bound, in bytes.
    fn check(&self) -> Verdict {
        let max_unsaved = self.settings.own.read().max_unsaved_bytes;
        let is_ephemeral = self.lifecycle.is_ephemeral();
        let State { save, is_failing, ceilings, .. } = &mut *self.state.lock();
        let (now, finished) = (Instant::now(), self.progress.finished_bytes());
        // If no save is going to free room, waiting gains nothing.
        if is_ephemeral || (*is_failing && (save.is_none() || finished == 0)) {
            return Verdict::Allow(u64::MAX);
        }
        let time_left = save.as_mut().map_or(TIME_WITHOUT_A_SAVE, |save| {
            save.forecast.update(now - save.began, self.progress.started_bytes(), finished)
        });
        let is_slowed = self.is_slowed();
        let sharers = self.log.budget().slowed_logs.get() + u64::from(!is_slowed);
        let outlook = Outlook { time_left, sharers, is_slowed };
        let (files, mut for_files) = (self.log.file_usage(), outlook);
        if let Some(save) = save.as_ref().filter(|_| is_slowed && sharers > 1) {
            // Segments that also hold newer writes stay, so only a part of the save is counted on.
            let bytes = save.total_bytes.min(files.own.saturating_sub(files.unfrozen)) / 2;
            let (releases, own) =
                (&self.log.budget().releases, Release { after: time_left, bytes });
            for_files.time_left = releases.horizon(self.key(), own, files.room, now);
        }
        let unsaved = max_unsaved.map(|limit| self.log.unsaved_usage(limit));
        let bounds = [
            (&mut ceilings.files, Some(files), for_files, 1),
            (&mut ceilings.index, Some(self.log.index_usage()), outlook, PAGE_BYTES),
            (&mut ceilings.unsaved, unsaved, outlook, 1),
        ];
        let (mut allowed, mut longest) = (u64::MAX, None);
        for (ceiling, usage, outlook, bytes_each) in bounds {
            match usage.map(|usage| ceiling.check(usage, outlook, now)) {
                Some(Verdict::Allow(units)) => {
                    allowed = allowed.min(units.saturating_mul(bytes_each))
                }
                Some(Verdict::Wait(pause)) => longest = longest.max(Some(pause)),
                None => {}
            }
        }
        longest.map_or(Verdict::Allow(allowed), Verdict::Wait)
    }

    /// Tells this disk from the others that share its budget.
    fn key(&self) -> usize {
        Arc::as_ptr(&self.log).addr()
    }

    fn set_slowed(&self, change: impl Fn(u8) -> u8) {
        let old = self.slowed_for_saves.update(Relaxed, Relaxed, &change);
        let (was_slowed, is_slowed) = (old > 0, change(old) > 0);
        self.log.budget().slowed_logs.change(was_slowed.into(), is_slowed.into());
        if is_slowed && !was_slowed {
            self.log.dirtied.notify_one();
        }
    }

    /// `total_bytes` is what [`Self::progress`] will have counted when the save is done.
    pub fn begin_save(&self, total_bytes: u64) -> Saving<'_> {
        let mut state = self.state.lock();
        self.progress.reset();
        let forecast = Forecast::new(total_bytes, state.last_rate, self.is_slowed());
        state.save = Some(Save { began: Instant::now(), total_bytes, forecast });
        Saving(self)
    }

    /// Records whether the last attempt to save has failed.
    pub fn set_failing(&self, is_failing: bool) {
        self.state.lock().is_failing = is_failing;
        if is_failing {
            self.set_slowed(|_| 0);
        }
    }
}

/// A write's place at the head of the queue.
pub struct Admitted<'a> {
    _first: MutexGuard<'a, ()>,
    pub has_waited: bool,
}

impl Drop for Saving<'_> {
    fn drop(&mut self) {
        let Self(slowdown) = self;
        let mut state = slowdown.state.lock();
        let took = state.save.take().map_or(0.0, |save| save.began.elapsed().as_secs_f64());
        state.last_rate = slowdown.progress.finished_bytes() as f64 / took.max(1e-3);
        slowdown.log.budget().releases.withdraw(slowdown.key());
        state.ceilings = Ceilings::default();
        let is_dirty = slowdown.log.is_dirty();
        slowdown.set_slowed(|saves| if is_dirty { saves.saturating_sub(1) } else { 0 });
    }
}

impl Drop for Slowdown {
    fn drop(&mut self) {
        self.set_slowed(|_| 0);
    }
}
