//! Moving the log onto a device, in rounds. A round takes all that is dirty when it begins, and
//! writes it at the pace of the cleaning policy.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::corruption::Corruption;
use super::fault::Fault;
use super::fingerprinter::Fingerprinter;
use super::flusher::Flusher;
use super::pacing::{self, Load, Pace, Step};
use super::round::Round;
use super::state::{read_state, update_state};
use crate::local::SaveGuard;
use crate::log::Frozen;
use crate::{Error, Event, Result};

const RETRY_PAUSE: Duration = Duration::from_secs(5);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);

pub struct Cleaner {
    flusher: Flusher,
    fingerprinter: Arc<Fingerprinter>,
    pub corruption: Arc<Corruption>,
    /// Requests served so far. Two readings tell whether the disk is idle.
    requests: AtomicU64,
}

/// What the background task remembers between steps.
struct Pacer {
    requests: u64,
    /// When that count of requests was first seen.
    idle_since: Instant,
    next_step: Instant,
}

impl Cleaner {
    pub fn new(flusher: Flusher, fingerprinter: Arc<Fingerprinter>) -> Self {
        Self { flusher, fingerprinter, corruption: Arc::default(), requests: 0.into() }
    }

    pub fn count_request(&self) {
        self.requests.fetch_add(1, Relaxed);
    }

    pub async fn run(&self) {
        let (local, now) = (&self.flusher.local, Instant::now());
        let mut pacer = Pacer { requests: 0, idle_since: now, next_step: now };
        loop {
            self.until_due(&mut pacer, false).await;
            let guard = local.save_lock.acquire().await;
            if local.lifecycle.check_running().is_ok() {
                let cleaned = self.clean(&guard, Some(&mut pacer)).await;
                drop(guard);
                if local.record_save(cleaned).is_err() {
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// Cleans everything at full speed.
    pub async fn save(&self, guard: &SaveGuard<'_>) -> Result<()> {
        self.flusher.local.lifecycle.check_running()?;
        self.flusher.local.record_save(self.clean(guard, None).await)
    }

    /// Whoever was told of corrupt pages discards in order to give up only those, so this saves the
    /// rest. If the device fails, that is an error once, and the next discard drops everything.
    pub async fn save_what_is_left(&self, guard: &SaveGuard<'_>) -> Result<()> {
        let local = &self.flusher.local;
        if !read_state(local, |it| it.has_corruption) || local.lifecycle.check_running().is_err() {
            return Ok(());
        }
        match self.save(guard).await {
            Ok(()) | Err(Error::Unreadable { .. }) => Ok(()),
            Err(error) => {
                local.state.get().device.iter_mut().for_each(|it| it.has_corruption = false);
                Err(error)
            }
        }
    }

    async fn until_due(&self, pacer: &mut Pacer, is_in_round: bool) -> Step {
        let local = &self.flusher.local;
        loop {
            let mut pressure = local.log.budget().watch_pressure();
            let requested = local.save_lock.requested();
            match self.pace(pacer, is_in_round) {
                Pace::Clean(step) => return step,
                Pace::Wait(pause) => tokio::select! {
                    biased;
                    () = local.log.dirtied.notified() => {}
                    () = requested => {}
                    _ = pressure.changed() => {}
                    () = sleep(pause.max(SHORTEST_PAUSE)) => {}
                },
            }
        }
    }

    fn pace(&self, pacer: &mut Pacer, is_in_round: bool) -> Pace {
        let (local, now) = (&self.flusher.local, Instant::now());
        let unsaved = local.log.unsaved();
        let Some(since) = unsaved.since.filter(|_| local.lifecycle.check_running().is_ok()) else {
            return if is_in_round { Pace::Clean(Step::FULL_SPEED) } else { Pace::NEVER };
        };
        let requests = self.requests.load(Relaxed);
        if requests != pacer.requests {
            (pacer.requests, pacer.idle_since) = (requests, now);
        }
        if local.settings.mode().waits()
            || local.is_under_pressure()
            || (is_in_round && local.save_lock.has_waiters())
        {
            return Pace::Clean(Step::FULL_SPEED);
        }
        let load = Load {
            dirty_bytes: unsaved.bytes,
            log_limit_bytes: local.log.budget().limit_bytes(),
            dirty_for: now - since,
            idle_for: now - pacer.idle_since,
            pause_left: pacer.next_step.saturating_duration_since(now),
        };
        pacing::pace(&local.settings.caching(), load)
    }

    /// Runs one round. Without a `pacer`, it runs at full speed.
    async fn clean(&self, _: &SaveGuard<'_>, pacer: Option<&mut Pacer>) -> Result<()> {
        let Flusher { local, device } = &self.flusher;
        if !local.log.is_dirty() {
            return self.flusher.flush().await;
        }
        let frozen = local.log.freeze();
        let _saving = local.appender.slowdown.begin_save(local.log.unsaved().bytes);
        // The device must never be ahead of the log, which a restart applies on top of it.
        local.sync_log().await?;
        let (regions, mut unreadable) = self.fingerprinter.begin_round(&frozen).await?;
        let failed_flushes = device.write_cache.failed_flushes();
        unreadable.extend(self.write(&frozen, pacer).await.map_err(|cause| device.error(cause))?);
        self.flusher.flush().await?;
        if device.write_cache.failed_flushes() != failed_flushes {
            return Err(device.error(Fault::FlushFailedInRound));
        }
        self.check_readable(unreadable).await?;
        // The state comes first, because after the release newer writes may bypass the log.
        self.fingerprinter.end_round(regions, frozen.sequence()).await?;
        frozen.release();
        local.announce(Event::Committed(None));
        Ok(())
    }

    /// Returns the ranges that the log could not read.
    async fn write(
        &self,
        frozen: &Frozen<'_>,
        mut pacer: Option<&mut Pacer>,
    ) -> io::Result<Vec<Range<u64>>> {
        let mut round = Round::new(&self.flusher.local, &self.flusher.device, frozen);
        while !round.is_done() {
            let step = match &mut pacer {
                Some(pacer) => self.until_due(pacer, true).await,
                None => Step::FULL_SPEED,
            };
            round.write_next(step.lines).await?;
            pacer.iter_mut().for_each(|pacer| pacer.next_step = Instant::now() + step.pause_after);
        }
        round.finish()
    }

    /// Fails if a round has left ranges in the log that it could not read.
    async fn check_readable(&self, mut found: Vec<Range<u64>>) -> Result<()> {
        let (local, has_corruption) = (&self.flusher.local, !found.is_empty());
        if self.corruption.replace(&mut found) && has_corruption {
            tracing::error!("disk \"{}\": its log cannot read the bytes {found:?}", local.name);
        }
        if read_state(local, |it| it.has_corruption) != has_corruption {
            update_state(local, move |it| it.has_corruption = has_corruption).await?;
        }
        let error = found.first().map(|first| Error::Unreadable {
            name: local.name.clone(),
            first: first.clone(),
            others: found.len() - 1,
        });
        error.map_or(Ok(()), Err)
    }
}
