//! Compacting a disk while it is attached.

use std::pin::pin;

use mica_format::record::Contents;

use super::committer::Committer;
use super::ownership::Ownership;
use crate::Result;
use crate::compact::{Compactor, MIN_SMALL_PACKS, Policy};
use crate::local::LocalDisk;

/// Looks for waste whenever checkpoints have added an eighth to the disk's objects, or may have
/// added many small packs.
pub async fn run(local: &LocalDisk, ownership: &Ownership) {
    let stored_bytes = || local.state.get().head.contents.root.stored_bytes;
    let (mut baseline, mut checkpoints) = (stored_bytes(), 0);
    loop {
        ownership.checkpointed.notified().await;
        let now = stored_bytes();
        checkpoints += 1;
        if now >= baseline + Policy::BACKGROUND.min_gain_bytes.max(baseline / 8)
            || checkpoints >= MIN_SMALL_PACKS
        {
            while step(local, ownership, Policy::BACKGROUND).await.unwrap_or(false) {}
            if !local.save_lock.has_waiters() {
                (baseline, checkpoints) = (stored_bytes(), 0);
            }
        }
        baseline = baseline.min(now);
    }
}

/// Commits one step of compaction if one is worth it, and returns whether it did. It gives up as
/// soon as anyone else wants the save lock, so it never delays a checkpoint.
pub async fn step(local: &LocalDisk, ownership: &Ownership, policy: Policy) -> Result<bool> {
    let guard = local.save_lock.acquire_when_free().await;
    local.lifecycle.check_running()?;
    let mut requested = pin!(local.save_lock.requested());
    requested.as_mut().enable();
    if local.save_lock.has_waiters() {
        return Ok(false);
    }
    let committer = Committer::new(local, ownership, &guard);
    ownership.record_failure(committer.catch_up().await).await?;
    let staged = tokio::select! {
        biased;
        () = requested => None,
        staged = stage(local, ownership, policy) => staged?,
    };
    let Some(contents) = staged else { return Ok(false) };
    ownership.record_failure(ownership.check_last_record().await).await?;
    ownership.record_failure(committer.commit(contents, None).await).await.map(|()| true)
}

async fn stage(
    local: &LocalDisk,
    ownership: &Ownership,
    policy: Policy,
) -> Result<Option<Contents>> {
    let (compactor, contents) = (Compactor::new(&local.services, policy), local.head().contents);
    let Some(step) = compactor.plan(&mica_store::Subject::disk(&local.name), &contents).await?
    else {
        return Ok(None);
    };
    let root = compactor.stage(&step, &contents.root, ownership.packs()?).await?;
    Ok(Some(Contents { root, ..contents }))
}
