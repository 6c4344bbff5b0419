//! Copies of recently used records, which spare most reads a read of the index file.

use super::record::Record;
use super::table::{ADOPTED, Slot};

/// All shards together keep this many records, which is about 28 MiB for 8 GiB of 64K lines.
pub const RECENT_RECORDS: u64 = 128 << 10;

/// Each slot has one place for its record, which it shares with others.
pub struct Recent {
    /// This is empty until the first use. A record's memory is then used again for the next.
    places: Vec<Option<Box<Kept>>>,
    /// This is a power of two.
    capacity: usize,
}

struct Kept {
    slot: Option<Slot>,
    record: Record,
}

impl Recent {
    pub fn new(capacity: u64) -> Self {
        Self { places: Vec::new(), capacity: capacity.next_power_of_two() as usize }
    }

    /// Both kinds of slot are numbered from 0, so they start at opposite ends.
    fn place(&self, slot: Slot) -> usize {
        (if slot < ADOPTED { slot } else { !slot }) as usize & (self.capacity - 1)
    }

    pub fn get(&self, slot: Slot) -> Option<&Record> {
        let kept = self.places.get(self.place(slot))?.as_deref()?;
        (kept.slot == Some(slot)).then_some(&kept.record)
    }

    pub fn insert(&mut self, slot: Slot, record: Record) {
        self.places.resize_with(self.capacity, || None);
        let (place, new) = (self.place(slot), Kept { slot: Some(slot), record });
        match &mut self.places[place] {
            Some(old) => **old = new,
            empty => *empty = Some(Box::new(new)),
        }
    }

    pub fn remove(&mut self, slot: Slot) {
        let place = self.place(slot);
        if let Some(Some(kept)) = self.places.get_mut(place) {
            kept.slot.take_if(|own| *own == slot);
        }
    }
}
