//! Which slots of a file are unused, and which of those take no space on the SSD.

use std::ops::Range;

#[derive(Default)]
pub struct Slots {
    /// How many slots the file has.
    pub count: u32,
    pub free: SlotSet,
    /// These are unused too, and their space has gone back to the filesystem.
    pub holes: SlotSet,
}

impl Slots {
    /// How many have a line, or are being written.
    pub fn in_use(&self) -> u32 {
        self.allocated() - self.free.len
    }

    pub fn allocated(&self) -> u32 {
        self.count - self.holes.len
    }

    /// Takes a slot that has no space yet, from a file of at most `capacity` slots.
    pub fn grow(&mut self, capacity: u32) -> Option<u32> {
        self.holes.pop().or_else(|| {
            let slot = Some(self.count).filter(|&count| count < capacity)?;
            self.count += 1;
            Some(slot)
        })
    }

    pub fn truncate(&mut self, count: u32) {
        self.count = self.count.min(count);
        self.free.truncate(count);
        self.holes.truncate(count);
    }
}

/// A set with a bit for each slot.
#[derive(Default)]
pub struct SlotSet {
    words: Vec<u64>,
    /// The words before this one are zero.
    first_word: usize,
    len: u32,
}

impl SlotSet {
    /// The slot must not be in the set.
    pub fn insert(&mut self, slot: u32) {
        let word = slot as usize / 64;
        self.words.resize(self.words.len().max(word + 1), 0);
        self.words[word] |= 1 << (slot % 64);
        self.first_word = self.first_word.min(word);
        self.len += 1;
    }

    /// Takes the lowest slot, which keeps the file compact.
    pub fn pop(&mut self) -> Option<u32> {
        self.len = self.len.checked_sub(1)?;
        self.first_word += self.words[self.first_word..].iter().position(|&word| word != 0)?;
        let word = &mut self.words[self.first_word];
        let bit = word.trailing_zeros();
        *word &= *word - 1;
        Some(self.first_word as u32 * 64 + bit)
    }

    fn truncate(&mut self, count: u32) {
        self.words.truncate(count as usize / 64 + 1);
        if let Some(last) = self.words.get_mut(count as usize / 64) {
            *last &= (1 << (count % 64)) - 1;
        }
        (self.first_word, self.len) = (0, self.words.iter().map(|word| word.count_ones()).sum());
    }
}

/// Joins the neighbours among sorted `slots`.
pub fn runs(slots: &[u32]) -> impl Iterator<Item = Range<u64>> {
    slots
        .chunk_by(|a, b| a + 1 == *b)
        .map(|run| run[0].into()..u64::from(run[0]) + run.len() as u64)
}

#[test]
fn slots_are_taken_from_the_lowest_and_holes_before_the_end() {
    let mut slots = Slots { count: 200, ..Slots::default() };
    [130, 7, 64, 199].into_iter().for_each(|slot| slots.free.insert(slot));
    slots.holes.insert(3);
    slots.truncate(130);
    assert_eq!((slots.in_use(), slots.allocated()), (127, 129));
    assert_eq!([(); 3].map(|()| slots.free.pop()), [Some(7), Some(64), None]);
    assert_eq!([(); 3].map(|()| slots.grow(131)), [Some(3), Some(130), None]);
}
