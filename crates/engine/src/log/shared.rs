//! The state that the log's operations share, and the queries on it.

use std::collections::HashSet;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use mica_block::FlushDone;
use mica_format::Id;
use mica_format::node::Root;
use mica_store::host::Host;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::LayerSegment;
use super::budget::Budget;
use super::pool::SegmentPool;
use super::tail::{Slot, Tail};
use super::view::{self, Part, Parts, View};
use crate::files::{File, Files};

pub(super) const SEGMENT_PREFIX: &str = "log.";
pub const MARKS_FILE: &str = "marks";

/// Where a log lives, and whose it is.
pub struct LogOptions {
    pub dir: PathBuf,
    pub files: Arc<dyn Files>,
    pub host: Arc<dyn Host>,
    pub first_budget: Arc<Budget>,
    /// This replaces the first budget when an ephemeral disk is persisted. It is set, and the log's
    /// shares of a budget change, only under the tail's lock.
    pub later_budget: OnceLock<Arc<Budget>>,
    /// Only the log of a disk can have segments in the pool.
    pub pool: Option<Arc<SegmentPool>>,
    pub disk: Id,
    pub epoch: u64,
    /// Whether the disk can go on without the log.
    pub is_optional: bool,
    /// Whether the log opens with what is left, if synced entries are gone.
    pub accepts_missing_entries: bool,
}

/// Locks are taken in the order of their fields.
pub struct Log {
    pub(super) options: LogOptions,
    pub(super) marks: Arc<dyn File>,
    /// This is read-locked while files are reclaimed or shared. Once it is true, they stay as they are.
    pub(super) is_closed: RwLock<bool>,
    /// This is held while files are synced.
    pub(super) syncing: Mutex<()>,
    /// This is held by whoever appends, and by whoever changes `view`.
    pub(super) tail: Mutex<Tail>,
    pub(super) view: RwLock<View>,
    pub(super) flushes: Mutex<Flushes>,
    /// A failure is final, because Linux may have dropped the pages after a failed sync.
    pub(super) failure: OnceLock<String>,
    /// This is set instead of `failure` if the log is optional and empty. It then takes no more
    /// writes.
    pub(super) disabled_by: OnceLock<String>,
    /// This is notified of the first write after a freeze, and whenever a save may have become due.
    pub dirtied: Notify,
    /// This is notified when there may be segments to reclaim.
    pub reclaimable: Notify,
}

/// The flushes that wait for the next sync of the log.
#[derive(Default)]
pub(super) struct Flushes {
    pub waiting: Vec<FlushDone>,
    pub running: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Unsaved {
    pub bytes: u64,
    pub extents: u64,
    /// When the oldest write was made.
    pub since: Option<Instant>,
}

impl LogOptions {
    pub(super) fn budget(&self) -> &Budget {
        self.later_budget.get().unwrap_or(&self.first_budget)
    }

    pub(super) fn segment_path(&self, slot: Slot) -> PathBuf {
        self.dir.join(format!("{SEGMENT_PREFIX}{slot}"))
    }
}

impl Log {
    /// Returns the first `limit` parts of `range`, and the root that has those which the log lacks.
    pub fn plan(&self, range: Range<u64>, limit: usize) -> (Parts, Arc<Root>) {
        let mut parts = Parts::new();
        let view = self.view.read();
        view::plan(&[&view.active.index, &view.frozen.index], range, limit, &mut parts);
        (parts, view.base.clone())
    }

    /// The parts of a disk of `size_bytes` that the log has, in order. Writes go on meanwhile.
    pub fn dirty_parts(&self, size_bytes: u64) -> impl Iterator<Item = Part> {
        const PARTS_AT_ONCE: usize = 4096;
        let mut at = 0;
        let batches = std::iter::from_fn(move || {
            let (parts, _) = self.plan(at..size_bytes, PARTS_AT_ONCE);
            at = parts.last()?.bytes.end;
            Some(parts)
        });
        batches.flatten().filter(|part| part.extent.is_some())
    }

    /// The dirty parts that are in none of these segments.
    pub fn parts_beyond(&self, layer: &[LayerSegment]) -> impl Iterator<Item = Part> {
        let nonces: HashSet<_> = layer.iter().map(|it| it.nonce).collect();
        let parts = self.dirty_parts(mica_format::MAX_DISK_BYTES);
        parts.filter(move |part| part.extent.iter().all(|it| !nonces.contains(&it.segment.nonce)))
    }

    pub fn unsaved(&self) -> Unsaved {
        let view = self.view.read();
        Unsaved {
            bytes: view.active.index.unsaved_bytes() + view.frozen.index.unsaved_bytes(),
            extents: view.extents(),
            since: view.frozen.since.or(view.active.since),
        }
    }

    pub fn is_dirty(&self) -> bool {
        self.unsaved().since.is_some()
    }

    pub fn budget(&self) -> &Budget {
        self.options.budget()
    }

    pub fn held_bytes(&self) -> u64 {
        self.tail.lock().held_bytes()
    }

    pub fn last_sequence(&self) -> u64 {
        self.tail.lock().last_sequence
    }

    /// The backing has the entries up to this sequence number.
    pub fn covered(&self) -> u64 {
        self.tail.lock().covered
    }

    /// Once this has returned with `paused` set, nothing is appended.
    pub fn set_paused(&self, paused: bool) {
        self.tail.lock().paused = paused;
    }

    pub fn is_paused(&self) -> bool {
        self.tail.lock().paused
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    pub fn disabled_by(&self) -> Option<&str> {
        self.disabled_by.get().map(String::as_str)
    }

    pub fn is_disabled(&self) -> bool {
        self.disabled_by().is_some()
    }

    pub fn fail(&self, cause: String) {
        if self.failure.set(cause).is_ok() {
            tracing::error!(
                "the log in {} has stopped: {}",
                self.options.dir.display(),
                self.failure().unwrap_or_default()
            );
        }
    }

    /// Changes the view, and keeps the node's count of extents in step. The caller holds the tail's
    /// lock.
    pub(super) fn change_view<T>(&self, _: &Tail, change: impl FnOnce(&mut View) -> T) -> T {
        let mut view = self.view.write();
        let before = view.extents();
        let result = change(&mut view);
        self.options.budget().extents.change(before, view.extents());
        result
    }

    /// Moves the log's shares to another budget. Only the first call has an effect.
    pub fn move_to(&self, new: &Arc<Budget>) {
        let (tail, old) = (self.tail.lock(), &self.options.first_budget);
        if self.options.later_budget.set(new.clone()).is_err() {
            return;
        }
        for (from, to, share) in [
            (&old.held_bytes, &new.held_bytes, tail.held_bytes()),
            (&old.spare_bytes, &new.spare_bytes, tail.spare_bytes()),
            (&old.extents, &new.extents, self.view.read().extents()),
            (&old.logs, &new.logs, 1),
        ] {
            from.change(share, 0);
            to.change(0, share);
        }
        old.room.notify_waiters();
    }

    /// Gives up its share of the node's budget, because its files are about to be deleted. It waits
    /// for all work on them, since their paths may soon be another log's.
    pub fn forget(&self) {
        *self.is_closed.write() = true;
        let _no_sync = self.syncing.lock();
        let mut tail = self.tail.lock();
        let budget = self.options.budget();
        self.change_view(&tail, |view| (view.active, view.frozen) = Default::default());
        budget.held_bytes.change(tail.held_bytes(), 0);
        budget.spare_bytes.change(tail.spare_bytes(), 0);
        *tail = Tail { paused: true, ..Tail::new(tail.base, tail.last_sequence) };
        budget.room.notify_waiters();
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.forget();
        self.options.budget().logs.change(1, 0);
    }
}
