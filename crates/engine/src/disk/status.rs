//! Reports on how a disk is doing.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mica_format::Name;

use crate::Error;
use crate::backing::Backing;
use crate::local::{Direction, LocalDisk, Phase};
use crate::log::Part;
use crate::policy::MAX_CLASSES;
use crate::stats::ClassStats;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Attached,
    /// Its oldest unsaved write is older than two checkpoint intervals, its cleaning fails, its
    /// device has lost writes, its writes hang for lack of room, or its detach is unfinished.
    Behind,
    /// Another node has taken it over.
    Fenced,
    /// Its log cannot be trusted.
    Failed,
}

#[derive(Clone, Debug)]
pub struct DiskStatus {
    pub name: Name,
    pub condition: Condition,
    pub size_bytes: u64,
    pub unsaved_bytes: u64,
    pub unsaved_age: Duration,
    /// How many of the unsaved bytes the running checkpoint has dealt with.
    pub staged_bytes: u64,
    pub last_error: Option<String>,
    pub is_ephemeral: bool,
    /// See [`Disk::attachment`](crate::Disk::attachment).
    pub attachment: String,
}

impl DiskStatus {
    pub(super) fn of(local: &LocalDisk, backing: &Backing) -> Self {
        let LocalDisk { log, lifecycle, appender, health, .. } = local;
        let unsaved = log.unsaved();
        let condition = match lifecycle.phase() {
            Phase::Fenced => Condition::Fenced,
            Phase::Leaving | Phase::Detached => Condition::Behind,
            Phase::Serving if log.failure().is_some() => Condition::Failed,
            Phase::Serving if backing.is_behind() || appender.writes_hang() => Condition::Behind,
            Phase::Serving => Condition::Attached,
        };
        let stopped = local.check_running().err().map(|error| match error {
            Error::Fenced { .. } if lifecycle.is_incoming() => {
                "its move to this node has ended without a hand-over. Detach it here.".into()
            }
            error => error.to_string(),
        });
        let waiting = backing.moves().and_then(|it| it.status()?.cause);
        let waiting =
            waiting.map(|cause| format!("its move waits: {}.", cause.trim_end_matches('.')));
        let blocked = appender.blocked().map(|cause| format!("writes wait: {cause}."));
        let disabled = log.disabled_by().map(|cause| {
            format!(
                "{cause}, so the disk is in pass-through. Repair the SSD, and restart the daemon."
            )
        });
        let [save_error, read_error, damage] =
            [&health.save_error, &health.read_error, &health.damage].map(|it| it.lock().clone());
        let no_mirror = backing.mirror().and_then(|it| it.cause);
        let no_mirror =
            no_mirror.map(|cause| format!("flushes wait for the store, because {cause}."));
        let errors =
            [stopped, blocked, waiting, save_error.or(read_error), no_mirror, disabled, damage];
        let errors: Vec<_> = errors.into_iter().flatten().collect();
        Self {
            name: local.name.clone(),
            condition,
            is_ephemeral: lifecycle.is_ephemeral(),
            attachment: local.state.get().attachment.clone(),
            size_bytes: lifecycle.size_bytes(),
            unsaved_bytes: unsaved.bytes,
            unsaved_age: unsaved.since.map_or(Duration::ZERO, |since| since.elapsed()),
            staged_bytes: health.staged_bytes.load(Relaxed),
            last_error: (!errors.is_empty()).then(|| errors.join(" Also, ")),
        }
    }

    /// The status of a disk whose folder could not be opened.
    pub(crate) fn of_unopened(name: &Name, error: &Error) -> Self {
        Self {
            name: name.clone(),
            condition: Condition::Failed,
            is_ephemeral: false,
            attachment: String::new(),
            size_bytes: 0,
            unsaved_bytes: error.unsaved_bytes(),
            unsaved_age: Duration::ZERO,
            staged_bytes: 0,
            last_error: Some(error.to_string()),
        }
    }
}

/// This scans the log's index, and may load the cache's, so it may take long.
pub fn class_stats(local: &LocalDisk, reset: bool) -> [ClassStats; MAX_CLASSES] {
    let mut stats = local.counters.read(reset);
    let clean = local.services.cache.bytes_by_class(Some(local.cache_policy.owner));
    stats.iter_mut().zip(clean).for_each(|(stats, bytes)| stats.clean_bytes = bytes);
    let has_data = |it: &Part| it.extent.as_ref().is_some_and(|extent| !extent.is_zeros());
    for Part { bytes, .. } in local.log.dirty_parts(local.lifecycle.size_bytes()).filter(has_data) {
        let class = local.cache_policy.classify(&bytes, Direction::Write).class;
        stats[usize::from(class)].dirty_bytes += bytes.end - bytes.start;
    }
    stats
}
