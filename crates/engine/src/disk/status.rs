//! How a disk is doing.

use std::time::Duration;

use mica_format::Name;
use tokio::time::Instant;

use super::rot::Unreadable;
use super::{Disk, Stop};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Attached,
    /// Its oldest unsaved write is older than two checkpoint intervals, its cleaning fails, its
    /// writes hang for lack of room, or its detach is unfinished.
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
    /// See [`Disk::attachment`].
    pub attachment: String,
}

/// A write may wait this long for a checkpoint to make room. A guest gives up at about the same time.
const BLOCKED_PATIENCE: Duration = Duration::from_secs(30);
/// No checkpoint makes room for an ephemeral disk. Only overwritten entries are reclaimed.
const EPHEMERAL_BLOCKED_PATIENCE: Duration = Duration::from_millis(500);

/// The writes that wait for room in the log.
#[derive(Default)]
pub(super) struct BlockedWrites {
    pub count: usize,
    pub cause: &'static str,
    /// Since when none of them has got through.
    pub since: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Health {
    pub blocked: BlockedWrites,
    /// Why the last checkpoint failed, until one succeeds.
    pub save_error: Option<String>,
    /// Why reads wait, until one gets through.
    pub read_error: Option<String>,
    /// The last data that was found unreadable.
    pub damage: Option<String>,
    /// What kept the last round of cleaning from freeing the log, and was not written again since.
    pub unreadable: Unreadable,
    pub staged_bytes: u64,
    /// When the store last showed this node as the holder. `None` after a restart or a failure.
    pub confirmed: Option<Instant>,
}

impl Disk {
    pub fn status(&self) -> DiskStatus {
        let unsaved = self.log.unsaved();
        let condition = match self.stopped.get() {
            Some(Stop::Fenced) => Condition::Fenced,
            Some(Stop::Leaving) => Condition::Behind,
            None if self.log.failure().is_some() => Condition::Failed,
            None if self.is_behind() || self.writes_hang() => Condition::Behind,
            None => Condition::Attached,
        };
        let stopped = self.check_running().err().map(|error| error.to_string());
        let (attachment, health) = (self.attachment(), self.health.lock());
        let waiting =
            (health.blocked.count > 0).then(|| format!("writes wait: {}.", health.blocked.cause));
        let retired = self.log.retirement().map(|cause| {
            format!(
                "{cause}, so the disk is in pass-through. Mend the SSD, and restart the daemon."
            )
        });
        let trouble = health.save_error.clone().or(health.read_error.clone());
        let errors: Vec<_> = [stopped, waiting, trouble, retired, health.damage.clone()]
            .into_iter()
            .flatten()
            .collect();
        DiskStatus {
            name: self.name.clone(),
            condition,
            is_ephemeral: self.is_ephemeral(),
            attachment,
            size_bytes: crate::Block::size_bytes(self),
            unsaved_bytes: unsaved.bytes,
            unsaved_age: unsaved.since.map_or(Duration::ZERO, |since| since.elapsed()),
            staged_bytes: health.staged_bytes,
            last_error: (!errors.is_empty()).then(|| errors.join(" Also, ")),
        }
    }

    /// The last data that was found unreadable.
    pub fn damage(&self) -> Option<String> {
        self.health.lock().damage.clone()
    }

    fn writes_hang(&self) -> bool {
        let patience =
            if self.is_ephemeral() { EPHEMERAL_BLOCKED_PATIENCE } else { BLOCKED_PATIENCE };
        self.health.lock().blocked.since.is_some_and(|since| since.elapsed() >= patience)
    }

    pub(super) fn is_behind(&self) -> bool {
        if self.device.is_some() {
            return self.health.lock().save_error.is_some();
        }
        !self.is_ephemeral()
            && self.log.unsaved().since.is_some_and(|since| since.elapsed() > 2 * self.interval())
    }

    pub(super) fn report_damage(&self, damage: String) {
        let mut health = self.health.lock();
        if health.damage.as_ref() != Some(&damage) {
            tracing::error!("disk \"{}\": {damage}", self.name);
            health.damage = Some(damage);
        }
    }
}
