//! A disk's writes on the SSD that the store lacks.
//!
//! Writes are appended to segment files under one lock, so a killed daemon leaves no hole. An index
//! in memory says where each byte is. A checkpoint freezes that index and starts another.

mod append;
mod freeze;
mod index;
mod reclaim;
mod recover;
mod segment;
mod sync;
mod tail;
mod view;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

pub use append::Refusal;
pub use freeze::Frozen;
pub use index::Piece;
use mica_format::Id;
use mica_format::node::Root;
use mica_store::host::Host;
use parking_lot::{Mutex, RwLock};
use tail::{Slot, Tail};
use tokio::sync::Notify;
use tokio::time::Instant;
use view::View;
pub use view::{Part, Parts, lay_over};

use crate::budget::Budget;
use crate::files::{File, Files};

const SEGMENT_PREFIX: &str = "log.";
pub const MARKS_FILE: &str = "marks";

/// Where a log lives, and whose it is.
pub struct Home {
    pub dir: PathBuf,
    pub files: Arc<dyn Files>,
    pub host: Arc<dyn Host>,
    pub first_budget: Arc<Budget>,
    /// Takes the place of the first. It is set, and shares change, only under the tail's lock.
    pub later_budget: OnceLock<Arc<Budget>>,
    pub disk: Id,
    pub epoch: u64,
    /// Whether the disk can go on without it.
    pub is_optional: bool,
    /// Whether it opens with what is left, if entries that were synced are gone.
    pub accepts_loss: bool,
}

/// Locks are taken in the order of their fields.
pub struct Log {
    home: Home,
    marks: Arc<dyn File>,
    /// Held while files are synced.
    syncing: Mutex<()>,
    /// Held by whoever appends, and by whoever changes `view`.
    tail: Mutex<Tail>,
    view: RwLock<View>,
    flushes: Mutex<sync::Flushes>,
    /// Set for good: after a failed sync, Linux may have dropped the pages.
    failure: OnceLock<String>,
    /// Set for good instead of `failure` if the log is optional, and no write is or ever will be in it.
    retirement: OnceLock<String>,
    /// Told of the first write since a freeze.
    pub dirtied: Notify,
    /// Told when there may be segments to reclaim.
    pub untidy: Notify,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Unsaved {
    pub bytes: u64,
    pub pieces: u64,
    /// When the oldest write was made.
    pub since: Option<Instant>,
}

impl Home {
    fn budget(&self) -> &Budget {
        self.later_budget.get().unwrap_or(&self.first_budget)
    }

    fn segment_path(&self, slot: Slot) -> PathBuf {
        self.dir.join(format!("{SEGMENT_PREFIX}{slot}"))
    }
}

impl Log {
    /// The first `limit` parts of `range`, and the root that has those which the log lacks.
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
        batches.flatten().filter(|part| part.piece.is_some())
    }

    pub fn unsaved(&self) -> Unsaved {
        let view = self.view.read();
        Unsaved {
            bytes: view.active.index.unsaved_bytes() + view.frozen.index.unsaved_bytes(),
            pieces: view.pieces(),
            since: view.frozen.since.or(view.active.since),
        }
    }

    pub fn budget(&self) -> &Budget {
        self.home.budget()
    }

    pub fn held_bytes(&self) -> u64 {
        self.tail.lock().held_bytes()
    }

    pub fn last_sequence(&self) -> u64 {
        self.tail.lock().last_sequence
    }

    /// Once this returns with `true`, nothing is appended.
    pub fn set_paused(&self, paused: bool) {
        self.tail.lock().paused = paused;
    }

    pub fn is_paused(&self) -> bool {
        self.tail.lock().paused
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    pub fn retirement(&self) -> Option<&str> {
        self.retirement.get().map(String::as_str)
    }

    pub fn is_retired(&self) -> bool {
        self.retirement().is_some()
    }

    pub fn fail(&self, cause: String) {
        if self.failure.set(cause).is_ok() {
            tracing::error!(
                "the log in {} has stopped: {}",
                self.home.dir.display(),
                self.failure().unwrap_or_default()
            );
        }
    }

    /// Changes the view, and keeps the node's count of pieces in step. Needs the tail's lock.
    fn change_view<T>(&self, _: &Tail, change: impl FnOnce(&mut View) -> T) -> T {
        let mut view = self.view.write();
        let before = view.pieces();
        let result = change(&mut view);
        self.home.budget().pieces.change(before, view.pieces());
        result
    }

    /// Takes its shares along. It works once.
    pub fn move_to(&self, new: &Arc<Budget>) {
        let (tail, old) = (self.tail.lock(), &self.home.first_budget);
        if self.home.later_budget.set(new.clone()).is_err() {
            return;
        }
        for (from, to, share) in [
            (&old.held_bytes, &new.held_bytes, tail.held_bytes()),
            (&old.spare_bytes, &new.spare_bytes, tail.spare_bytes()),
            (&old.pieces, &new.pieces, self.view.read().pieces()),
            (&old.logs, &new.logs, 1),
        ] {
            from.change(share, 0);
            to.change(0, share);
        }
        old.room.notify_waiters();
    }

    /// Gives up its share of the node's budget, because its files are about to be deleted.
    pub fn forget(&self) {
        let mut tail = self.tail.lock();
        let budget = self.home.budget();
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
        self.home.budget().logs.change(1, 0);
    }
}
