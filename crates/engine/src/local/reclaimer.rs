//! The background task that gives a log's dead space back, and syncs a log that has gone quiet.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::log::Log;
use crate::services::Services;

/// While writes wait for room, the log is reclaimed this often.
const STARVED_PAUSE: Duration = Duration::from_millis(250);
/// After this long without a write the log is synced, so that a restart need not check it.
const SYNC_WHEN_QUIET_FOR: Duration = Duration::from_secs(10);
/// After this long without a write the log deletes its spare files.
const SHRINK_WHEN_QUIET_FOR: Duration = Duration::from_secs(30);

pub async fn run(services: &Services, log: &Arc<Log>) {
    let mut pressure = log.budget().watch_pressure();
    let (mut last_sequence, mut quiet_since) = (log.last_sequence(), Instant::now());
    loop {
        let sequence = log.last_sequence();
        if sequence != last_sequence {
            (last_sequence, quiet_since) = (sequence, Instant::now());
        }
        let (quiet_for, shared) = (quiet_since.elapsed(), log.clone());
        let is_idle = quiet_for >= SHRINK_WHEN_QUIET_FOR;
        let reclaim = move || {
            if quiet_for >= SYNC_WHEN_QUIET_FOR {
                // A failure stops the disk, and shows in its status.
                let _ = shared.sync();
            }
            shared.failure().is_none() && !shared.is_disabled() && shared.reclaim(is_idle)
        };
        if services.blocking(reclaim).await {
            continue;
        }
        let pause = if log.budget().is_starved() { STARVED_PAUSE } else { SYNC_WHEN_QUIET_FOR };
        let deadline = (!is_idle || log.is_dirty()).then(|| Instant::now() + pause);
        tokio::select! {
            biased;
            () = log.reclaimable.notified() => {}
            _ = pressure.changed() => {}
            () = sleep_until_some(deadline) => {}
        }
    }
}

/// Without a deadline, it sleeps for ever.
pub async fn sleep_until_some(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}
