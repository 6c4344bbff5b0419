//! The ages of the last snapshots, copies, GC and verification.

use std::sync::Arc;
use std::time::Duration;

use mica_api::types::{Ages, SnapshotAge};
use mica_engine::units::parse_time;
use mica_engine::{Block, Disk};

use crate::last_runs::LastRuns;
use crate::storage::Storage;

/// A scrape waits this long for a listing of the snapshots, which then goes on without it.
const LISTING_PATIENCE: Duration = Duration::from_secs(1);

pub async fn ages(storage: &Storage, last_runs: &LastRuns) -> Ages {
    let engine = storage.engine().await;
    let (mut disks, store, times) =
        (engine.disks(), engine.store().clone(), engine.snapshot_times().clone());
    drop(engine);
    disks.retain(|it| {
        !(it.is_ephemeral() || it.is_on_device() || it.is_read_only() || it.is_incoming())
    });
    if !disks.is_empty() {
        let listing = tokio::spawn(times.clone().refresh(store.clone()));
        let _ = tokio::time::timeout(LISTING_PATIENCE, listing).await;
    }
    let now_ms = store.host().wall_ms();
    let age = |time_ms: u64| now_ms.saturating_sub(time_ms);
    let of_disk = |disk: &Arc<Disk>| {
        let contents = disk.description();
        let interval = contents.settings.get("snapshot-every").and_then(|it| parse_time(it).ok());
        let interval_ms = interval.map(|it| it.as_millis() as u64).filter(|&ms| ms > 0);
        // A schedule that has never worked must raise the alert too.
        let created_ms = interval_ms.filter(|_| times.is_known()).map(|_| contents.created_ms);
        let time_ms = times.newest_ms(disk.name(), &contents).or(created_ms)?;
        Some(SnapshotAge { disk: disk.name().to_string(), age_ms: age(time_ms), interval_ms })
    };
    let store_id = storage.known_store().map(|known| known.id).unwrap_or_default();
    let finished = last_runs.of(&store_id);
    Ages {
        store_id,
        gc_age_ms: finished.gc_ms.map(age),
        verify_age_ms: finished.verify_ms.map(age),
        verify_problems: finished.verify_problems,
        copy_ages_ms: finished.copies_ms.into_iter().map(|(url, ms)| (url, age(ms))).collect(),
        snapshots: disks.iter().filter_map(of_disk).collect(),
    }
}
