//! A shard's lines together with its unused slots, and the choice of a slot for a new line.

use std::time::Duration;

use tokio::time::Instant;

use super::lines::{ADOPTED_CLASS, AdoptedShare, Lines, Victim};
use super::slots::Slots;
use super::table::{ADOPTED, MAX_SLOTS, Slot};

const GROWTH_PAUSE: Duration = Duration::from_secs(60);

pub struct Space {
    pub lines: Lines,
    pub slots: Slots,
    pub adopted_slots: Slots,
    pub next_stamp: u64,
    capacity: u32,
    grow_after: Option<Instant>,
}

/// What may be evicted for a new line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Evict {
    Nothing,
    Lines,
    LinesOrSegment,
    /// A line goes only if no slot is unused. The room is taken from segments, which go later.
    LastResort,
    /// A line goes even if there is room.
    Always,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NoRoom {
    /// There is room once the oldest segment has been evicted.
    SegmentIsNext,
    Full,
}

impl Space {
    pub fn new(lines: Lines, capacity: u32) -> Self {
        let (slots, adopted_slots) = Default::default();
        Self { lines, slots, adopted_slots, next_stamp: 0, capacity, grow_after: None }
    }

    pub fn stamp(&mut self) -> u64 {
        self.next_stamp = self.next_stamp.wrapping_add(1);
        self.next_stamp.wrapping_sub(1)
    }

    pub fn stop_growing(&mut self) {
        self.grow_after = Some(Instant::now() + GROWTH_PAUSE);
    }

    pub fn may_grow(&self) -> bool {
        self.grow_after.is_none_or(|after| Instant::now() >= after)
    }

    /// Returns a slot that nobody else uses.
    pub fn reserve(
        &mut self,
        class: u8,
        mut adopted: AdoptedShare,
        evict: Evict,
    ) -> Result<Slot, NoRoom> {
        let is_full = self.lines.compare_with_share(class, adopted).is_ge()
            || self.slots.in_use() + adopted.slots >= self.capacity;
        let may_add = evict == Evict::LastResort || (!is_full && evict != Evict::Always);
        if may_add && let Some(slot) = self.take_unused() {
            return Ok(slot);
        }
        adopted.oldest.take_if(|_| !is_full || evict != Evict::LinesOrSegment);
        match (evict != Evict::Nothing).then(|| self.lines.evict_for(class, adopted)).flatten() {
            Some(Victim::Line(slot)) => Ok(slot),
            Some(Victim::Segment) => Err(NoRoom::SegmentIsNext),
            None => Err(NoRoom::Full),
        }
    }

    fn take_unused(&mut self) -> Option<Slot> {
        self.slots.free.pop().or_else(|| self.may_grow().then(|| self.slots.grow(self.capacity))?)
    }

    pub fn reserve_adopted(&mut self) -> Option<Slot> {
        let slots = &mut self.adopted_slots;
        Some(ADOPTED + slots.free.pop().or_else(|| slots.grow(MAX_SLOTS))?)
    }

    /// Takes back a slot that has no line.
    pub fn free(&mut self, slot: Slot) {
        let slots = if slot < ADOPTED { &mut self.slots } else { &mut self.adopted_slots };
        slots.free.insert(slot % ADOPTED);
    }

    /// Evicts once, if the segments have taken room that the shard or their class does not have.
    pub fn evict_excess(&mut self, adopted: AdoptedShare) -> Option<Victim> {
        let is_overfull = self.lines.len() + adopted.slots as usize > self.capacity as usize;
        let exceeds_share = self.lines.compare_with_share(ADOPTED_CLASS, adopted).is_gt();
        if adopted.slots == 0 || !(is_overfull || exceeds_share) {
            return None;
        }
        self.lines.evict_for(ADOPTED_CLASS, adopted).or(is_overfull.then_some(Victim::Segment))
    }
}
