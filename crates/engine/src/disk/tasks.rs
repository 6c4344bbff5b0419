//! What a disk does by itself: it saves, reads ahead, tidies its log, and looks whether it was taken over.
//! An idle disk does none of it.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mica_store::host::Work;
use tokio::select;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Disk, Stop};
use crate::Block;

const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(5);
/// Leaves time for the look itself within the minute in which a replaced owner has to stop.
const LOOK_EVERY: Duration = Duration::from_secs(40);
/// After this long without a write the log is synced, so that a restart need not check it.
const SYNC_WHEN_QUIET_FOR: Duration = Duration::from_secs(10);
/// After this long without a write the log gives back its spare files.
const SHRINK_WHEN_QUIET_FOR: Duration = Duration::from_secs(30);

impl Disk {
    /// Runs until the disk is detached.
    pub(crate) async fn run(self: Arc<Self>, overdue: bool) {
        let mut gone = self.gone.subscribe();
        let work = async {
            tokio::join!(biased; self.keep_saving(overdue), self.keep_tidy(), self.keep_looking(), self.keep_compact(), self.keep_pinned(),
                self.keep_ahead(), self.keep_recording(), self.anchor_soon(), self.keep_flushing(), self.keep_sampling())
        };
        select! {
            biased;
            _ = gone.wait_for(|gone| *gone) => {}
            _ = work => {}
        }
        self.fail_flushes();
    }

    /// Writes that a restart found, or that failed to upload, are `overdue`.
    async fn keep_saving(&self, mut overdue: bool) {
        if let Some(device) = &self.device {
            return self.keep_cleaning(device).await;
        }
        let mut pressure = self.log.budget().watch_pressure();
        let mut pause = FIRST_RETRY_PAUSE;

        loop {
            let due = if overdue { Some(Instant::now()) } else { self.checkpoint_due() };
            if due.is_none_or(|due| due > Instant::now()) {
                select! {
                    biased;
                    () = self.log.dirtied.notified() => {}
                    _ = pressure.changed() => {}
                    () = sleep_until_some(due) => {}
                }
                continue;
            }
            let turn = self.take_turn().await;
            let outcome = match self.stopped.get() {
                Some(Stop::Leaving) => self.leave(&turn, false).await.map(drop),
                _ if self.check_running().is_err() => Ok(()),
                _ if overdue || self.checkpoint_due().is_some_and(|due| due <= Instant::now()) => {
                    self.save(&turn).await
                }
                _ => Ok(()),
            };
            drop(turn);
            overdue = outcome.is_err();
            if overdue {
                sleep(self.store().host().jitter(pause)).await;
            }
            pause = if overdue { (pause * 2).min(LONGEST_RETRY_PAUSE) } else { FIRST_RETRY_PAUSE };
        }
    }

    /// Whether the log should be saved before its time.
    pub(super) fn is_pressed(&self) -> bool {
        let (unsaved, max_bytes) = (self.log.unsaved(), self.settings.read().max_unsaved_bytes);
        unsaved.bytes >= max_bytes.unwrap_or(u64::MAX) / 2
            || self.log.budget().presses_on(self.log.held_bytes(), unsaved.pieces)
    }

    fn checkpoint_due(&self) -> Option<Instant> {
        if self.stopped.get() == Some(&Stop::Leaving) {
            return Some(Instant::now());
        }
        self.check_running().and(self.check_lasting()).ok()?;
        let unsaved = self.log.unsaved();
        match unsaved.since {
            // The last attempt may have left a noted commit, even if it was compaction's.
            _ if self.health.lock().save_error.is_some() && !self.is_read_only() => {
                Some(Instant::now())
            }
            _ if self.state.lock().has_unsaved_edits() => Some(Instant::now()),
            Some(since) if self.is_pressed() => Some(since),
            since => since.map(|since| since + self.interval()),
        }
    }

    async fn keep_tidy(&self) {
        let mut pressure = self.log.budget().watch_pressure();
        let mut last_write = (self.log.last_sequence(), Instant::now());
        loop {
            let sequence = self.log.last_sequence();
            if sequence != last_write.0 {
                last_write = (sequence, Instant::now());
            }
            let quiet_for = last_write.1.elapsed();
            let idle = quiet_for >= SHRINK_WHEN_QUIET_FOR;
            let log = self.log.clone();
            let tidy = move || {
                if quiet_for >= SYNC_WHEN_QUIET_FOR {
                    // A failure stops the disk, and shows in its status.
                    let _ = log.sync();
                }
                log.failure().is_none() && !log.is_retired() && log.tidy(idle)
            };
            if self.store().host().run(Work::Blocking, tidy).await {
                continue;
            }
            let pause = if self.log.budget().is_starved() {
                FIRST_RETRY_PAUSE
            } else {
                SYNC_WHEN_QUIET_FOR
            };
            select! {
                biased;
                () = self.log.untidy.notified() => {}
                _ = pressure.changed() => {}
                () = sleep_until_some((!idle || self.log.unsaved().since.is_some()).then(|| Instant::now() + pause)) => {}
            }
        }
    }

    async fn keep_looking(&self) {
        self.packs.wait().await;
        // After a restart, the first look does not wait for I/O.
        let mut looked = self.health.lock().confirmed;
        while self.stopped.get().is_none() {
            if let Some(at) = looked {
                while !self.used.load(Relaxed) {
                    self.became_used.notified().await;
                }
                sleep_until(at + LOOK_EVERY).await;
                // A checkpoint is a look too.
                let confirmed = self.health.lock().confirmed;
                if confirmed > looked {
                    looked = confirmed;
                    continue;
                }
            }
            self.used.store(false, Relaxed);
            let began = Instant::now();
            if self.look().await.is_ok() {
                looked = Some(began);
            } else {
                self.used.store(true, Relaxed);
                sleep(LONGEST_RETRY_PAUSE).await;
            }
        }
    }

    /// Stops the disk if the store shows that it was taken over, or has lost its last commit.
    pub async fn look(&self) -> crate::Result<()> {
        if let (Ok(claim), None) = (self.claim(), self.stopped.get()) {
            let newest = match claim.newest_record(self.store()).await {
                Err(mica_store::Error::Moved { .. }) => {
                    self.stop_after_rollback().await;
                    return Ok(());
                }
                newest => newest?,
            };
            if !newest.is_some_and(|record| self.state.lock().accounts_for(&record)) {
                self.fence().await;
            }
        }
        Ok(())
    }
}

async fn sleep_until_some(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}
