//! The lines of a shard, by class and by their last use, and which of them is evicted next.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mica_format::gc::Prefixes;

use super::counters::{Totals, Versions};
use super::groups::{Groups, Origin};
use super::recent::Recent;
use super::record::TRANSIT;
use super::table::{ADOPTED, Key, Line, List, Slot, Table};
use crate::policy::Classes;

const TRANSIT_PERCENT: u8 = 12;
/// Only the data of this class is adopted, since segments are evicted in one order.
pub const ADOPTED_CLASS: u8 = 0;

pub struct Lines {
    table: Table,
    /// There is one queue for each class.
    queues: Vec<Queue>,
    /// The adopted lines, in the order of their first segments.
    adopted: List,
    pub groups: Groups,
    pub recent: Recent,
    /// These frames are never evicted, whatever their class.
    pub pinned: Arc<Prefixes>,
    totals: Arc<Totals>,
    versions: Arc<Versions>,
}

#[derive(Clone, Default)]
struct Queue {
    lines: List,
    priority: Option<u8>,
    max_lines: usize,
}

/// The adopted segments, as one shard sees them.
#[derive(Clone, Copy, Default)]
pub struct AdoptedShare {
    /// How many of the shard's slots must stay unused to make up for them.
    pub slots: u32,
    /// When the oldest was adopted, if it may be evicted.
    pub oldest: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Victim {
    /// The line in this slot has been evicted.
    Line(Slot),
    /// The oldest segment is next, and the caller has to evict it.
    Segment,
}

impl Lines {
    pub fn new(recent: Recent, totals: Arc<Totals>, versions: Arc<Versions>) -> Self {
        let (table, queues) = (Table::new(), vec![Queue::default(); usize::from(TRANSIT) + 1]);
        let (adopted, groups, pinned) = Default::default();
        Self { table, queues, adopted, groups, recent, pinned, totals, versions }
    }

    /// The lines of a class that is gone are evicted first.
    pub fn set_classes(&mut self, classes: &Classes, capacity: u32) {
        let mut set = |id: u8, priority, percent: u8| {
            let queue = &mut self.queues[usize::from(id)];
            (queue.priority, queue.max_lines) =
                (priority, (capacity as usize * usize::from(percent)).div_ceil(100));
        };
        (0..TRANSIT).for_each(|id| set(id, None, 0));
        classes.all().iter().for_each(|class| set(class.id, class.priority, class.share_percent));
        set(TRANSIT, classes.all()[0].priority.or(Some(u8::MAX)), TRANSIT_PERCENT);
    }

    /// Counts the ordinary lines.
    pub fn len(&self) -> usize {
        self.queues.iter().map(|queue| queue.lines.len).sum()
    }

    pub fn at(&self, slot: Slot) -> Option<Line> {
        self.table.get(slot)
    }

    pub fn peek(&self, key: Key) -> Option<(Slot, Line)> {
        self.table.find(key)
    }

    /// Returns the line, and marks it as recently used.
    pub fn get(&mut self, key: Key) -> Option<(Slot, Line)> {
        let (slot, line) = self.table.find(key)?;
        if slot < ADOPTED {
            self.promote(slot, self.groups.origin(line).class);
        } else {
            self.table.line_mut(slot).mark_read();
        }
        Some((slot, line))
    }

    fn promote(&mut self, slot: Slot, class: u8) {
        self.table.line_mut(slot).used = self.totals.now();
        self.table.promote(&mut self.queues[usize::from(class)].lines, slot);
    }

    /// Returns the lines that have pages in the segments up to `number`.
    pub fn adopted_up_to(&self, number: u32) -> impl Iterator<Item = (Slot, Line)> {
        self.table.iter(&self.adopted).take_while(move |(_, line)| line.first_segment() <= number)
    }

    /// Returns the slot that is left over: that of the line which it replaces, or its own if the
    /// line cannot be kept.
    pub fn put(&mut self, slot: Slot, line: Line, origin: Origin) -> Option<Slot> {
        let has_pages = line.pages != 0;
        let Some(group) = has_pages.then(|| self.groups.add(origin, line)).flatten() else {
            return Some(slot);
        };
        let old = self.table.find(line.key()).map(|(old, _)| old);
        old.inspect(|&old| self.remove(old));
        let list = if slot < ADOPTED {
            self.totals.lines.fetch_add(1, Relaxed);
            &mut self.queues[usize::from(origin.class)].lines
        } else {
            &mut self.adopted
        };
        self.table.insert(list, slot, line);
        self.table.line_mut(slot).group = group;
        old
    }

    /// The slot then belongs to the caller.
    pub fn remove(&mut self, slot: Slot) {
        let Some(line) = self.table.get(slot) else { return };
        let list = if slot < ADOPTED {
            self.totals.lines.fetch_sub(1, Relaxed);
            &mut self.queues[usize::from(self.groups.origin(line).class)].lines
        } else {
            &mut self.adopted
        };
        self.table.remove(list, slot);
        self.groups.remove(line);
        self.recent.remove(slot);
        self.versions.advance(slot);
    }

    pub fn has_room_only_for_transit(&self, capacity: u32, adopted: AdoptedShare) -> bool {
        let transit = &self.queues[usize::from(TRANSIT)];
        self.len() + adopted.slots as usize - transit.lines.len + transit.max_lines
            >= capacity as usize
    }

    /// Compares the room that a class takes with its share.
    pub fn compare_with_share(&self, class: u8, adopted: AdoptedShare) -> std::cmp::Ordering {
        let queue = &self.queues[usize::from(class)];
        let adopted = if class == ADOPTED_CLASS { adopted.slots as usize } else { 0 };
        (queue.lines.len + adopted).cmp(&queue.max_lines)
    }

    /// Makes room for a line of `class`. If the class has its share already, it gives up one of
    /// its own. Otherwise a class that exceeds its share does, or else the one of the lowest
    /// priority. The oldest segment competes like a line that was last used at its adoption.
    pub fn evict_for(&mut self, class: u8, adopted: AdoptedShare) -> Option<Victim> {
        let (own, now) = (self.queues[usize::from(class)].priority, self.totals.now());
        let is_full = self.compare_with_share(class, adopted).is_ge();
        // `None` stands for the segment, which is of `ADOPTED_CLASS`.
        let candidate = |(queue, used): (Option<u8>, u16)| {
            let id = queue.unwrap_or(ADOPTED_CLASS);
            let priority = self.queues[usize::from(id)].priority;
            let is_over = self.compare_with_share(id, adopted).is_gt();
            let yields = priority.is_some() && priority >= own;
            let is_fair = if is_full { id == class && yields } else { is_over || yields };
            is_fair.then_some((Reverse((is_over, priority, now.wrapping_sub(used))), queue))
        };
        let oldest = (0..)
            .zip(&self.queues)
            .filter_map(|(id, queue)| Some((Some(id), self.table.get(queue.lines.oldest?)?.used)));
        let segment = adopted.oldest.map(|used| (None, used));
        let mut candidates: smallvec::SmallVec<[_; 4]> =
            oldest.chain(segment).filter_map(candidate).collect();
        candidates.sort_unstable();
        candidates.into_iter().find_map(|(_, queue)| match queue {
            Some(id) => {
                let segment = adopted.oldest.filter(|_| id == ADOPTED_CLASS);
                let min_age = segment.map_or(0, |used| now.wrapping_sub(used));
                self.evict_of(id, min_age).map(Victim::Line)
            }
            None => Some(Victim::Segment),
        })
    }

    /// A pinned frame moves to the back of the queue instead. The lines behind it may be too young
    /// to go before a segment, which `min_age` says.
    fn evict_of(&mut self, class: u8, min_age: u16) -> Option<Slot> {
        for _ in 0..self.queues[usize::from(class)].lines.len {
            let slot = self.queues[usize::from(class)].lines.oldest?;
            let line = self.table.get(slot)?;
            if self.totals.now().wrapping_sub(line.used) < min_age {
                return None;
            }
            if !self.pinned.contains(line.prefix) {
                self.remove(slot);
                return Some(slot);
            }
            self.promote(slot, class);
        }
        None
    }
}
