//! Keeping a group at one instant when the unsaved writes of one member are discarded.

use std::sync::Arc;

use mica_format::record::{Coverage, RecordKind};

use super::AttachedGroups;
use super::attached::stop;
use super::records::commit_together;
use crate::Result;
use crate::backing::store::committer::Committer;
use crate::backing::store::ownership::Ownership;
use crate::local::{Phase, SaveGuard};
use crate::state::{DiscardedMember, State};

/// Stops the other members, whose later writes may depend on those that `disk` is about to lose. Even one
/// with an empty log may have such writes, in the memory of its guest.
pub async fn before_discard(
    groups: &AttachedGroups,
    disk: &Ownership,
    is_released: bool,
    guard: &SaveGuard<'_>,
) -> Result<()> {
    let local = &disk.local;
    // A log that has failed may have lost entries, and look empty.
    let loses_writes = local.log.is_dirty() || local.log.failure().is_some();
    let is_member = local.state.get().membership().is_some();
    if !loses_writes || !is_member {
        return Ok(());
    }
    let others =
        stop_others(groups, DiscardedMember { name: local.name.clone(), is_released }).await?;
    let members: Vec<_> = others.iter().map(|it| &**it).chain([disk]).collect();
    if is_released && !others.is_empty() && members.iter().any(|it| it.local.has_mirrored_log()) {
        forget_mirrors(&members, guard).await?;
    }
    Ok(())
}

/// Stops the disks that are in a group with the `discarded` one, and returns them.
pub async fn stop_others(
    groups: &AttachedGroups,
    discarded: DiscardedMember,
) -> Result<Vec<Arc<Ownership>>> {
    let mut stopped = Vec::new();
    for other in groups.others(&discarded.name) {
        // If the whole group was taken over, that is the better thing to tell of the disk.
        let _ = other.check().await;
        if other.local.lifecycle.phase() == Phase::Serving {
            let mark = discarded.clone();
            let set = |state: &mut State| _ = state.discarded_member.get_or_insert(mark);
            other.local.state.update(set).await?;
            stop(&other.local, &discarded);
            stopped.push(other);
        }
    }
    Ok(stopped)
}

/// Commits all members again without their mirrors. A failover would otherwise recover some of the logs.
async fn forget_mirrors(members: &[&Ownership], guard: &SaveGuard<'_>) -> Result<()> {
    let (store, mut records) = (&members[0].local.services.store, Vec::new());
    for member in members {
        Committer::new(&member.local, member, guard).catch_up().await?;
    }
    let times = members.iter().map(|it| it.local.head().time_ms);
    let time_ms = times.fold(store.host().wall_ms(), u64::max);
    for member in members {
        let log_sequence = member.local.state.get().covered;
        let next_pack = member.packs()?.next_unused();
        let (coverage, contents) =
            (Coverage { log_sequence, next_pack, maintenance: true }, member.local.head().contents);
        records.push(member.claim()?.prepare_for_cut(
            store,
            RecordKind::Commit,
            contents,
            coverage,
            time_ms,
            None,
        ));
    }
    let prepared = store.prepare_cut(records, Vec::new());
    let commits = commit_together(members, &prepared, guard).await;
    // If the detach fails here, its disk goes on, and its flushes must be safe under that record too.
    members.iter().for_each(|member| member.gate.reload());
    commits.into_iter().try_for_each(|commit| commit.map(drop))
}
