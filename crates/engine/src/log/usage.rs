//! How much of the node's bounds one log uses, and how much more it may take.

use mica_format::PAGE_BYTES;

use super::Log;
use super::budget::{MAX_EXTENTS, without_reserve};

/// One log's use of one bound, in that bound's unit.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub limit: u64,
    /// What all the logs under this bound use.
    pub all: u64,
    pub own: u64,
    /// What the live writes since the last freeze need.
    pub unfrozen: u64,
    /// How far this log may grow before its writes have to wait.
    pub room: u64,
    pub logs: u64,
}

impl Usage {
    fn of_shared(limit: u64, all: u64, own: u64, unfrozen: u64, logs: u64) -> Self {
        // A small log can go on in the reserve, but must leave most of that to the others.
        let in_reserve = (limit / logs.max(16)).saturating_sub(own).min(limit.saturating_sub(all));
        let room = without_reserve(limit).saturating_sub(all).max(in_reserve);
        Self { limit, all, own, unfrozen, room, logs }
    }
}

impl Log {
    /// Its use of the node's `log-limit`. Space that it is about to reuse counts as free.
    pub fn file_usage(&self) -> Usage {
        let (tail, budget) = (self.tail.lock(), self.budget());
        let in_use =
            tail.held.values().filter(|held| held.live_bytes() > 0 && held.pooled.is_none());
        let own = in_use.map(|held| u64::from(held.end)).sum();
        let all = budget.held_bytes.get().saturating_sub(tail.held_bytes()) + own;
        let index = &self.view.read().active.index;
        let unfrozen = index.own_bytes().max(index.len() * PAGE_BYTES);
        Usage::of_shared(budget.limit_bytes(), all, own, unfrozen, budget.logs.get())
    }

    /// Its use of the node's bound on index entries.
    pub fn index_usage(&self) -> Usage {
        let (view, budget) = (self.view.read(), self.budget());
        let (all, logs) = (budget.extents.get(), budget.logs.get());
        Usage::of_shared(MAX_EXTENTS, all, view.extents(), view.active.index.len(), logs)
    }

    /// Its use of a `limit` on the unsaved bytes of this disk alone.
    pub fn unsaved_usage(&self, limit: u64) -> Usage {
        let view = self.view.read();
        let unfrozen = view.active.index.unsaved_bytes();
        let own = unfrozen + view.frozen.index.unsaved_bytes();
        Usage { limit, all: own, own, unfrozen, room: limit.saturating_sub(own), logs: 1 }
    }
}

#[test]
fn only_a_small_log_has_room_in_the_reserve() {
    let room = |all, own| Usage::of_shared(1600, all, own, 0, 2).room;
    assert_eq!([room(1000, 900), room(1400, 1300), room(1400, 30)], [400, 0, 70]);
    assert_eq!(room(1590, 30), 10);
}
