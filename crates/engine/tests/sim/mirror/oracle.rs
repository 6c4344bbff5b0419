//! The oracle: no owner ever reads a sector that is older than a write whose flush was acknowledged,
//! by itself or by an earlier owner. That includes flushes which are acknowledged after the read.

use std::collections::BTreeMap;

pub const SECTOR: usize = 512;
pub const SECTORS: usize = 256;

/// Names one write. A later owner's are greater, and so are one owner's later ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp {
    epoch: u64,
    number: u64,
}

impl Stamp {
    pub fn contents(self, sector: usize) -> Vec<u8> {
        let sector = if self == Self::default() { 0 } else { sector as u64 };
        [self.epoch, self.number, sector, self.number]
            .map(u64::to_le_bytes)
            .concat()
            .repeat(SECTOR / 32)
    }

    pub fn of(sector: usize, data: &[u8]) -> Self {
        let [epoch, number] =
            [0, 8].map(|at| u64::from_le_bytes(data[at..at + 8].try_into().unwrap()));
        let stamp = Self { epoch, number };
        assert!(data == stamp.contents(sector), "nobody wrote what sector {sector} holds");
        stamp
    }
}

pub type Stamps = [Stamp; SECTORS];

#[derive(Default)]
pub struct Oracle {
    last_number: u64,
    /// The newest flushed writes of each epoch.
    flushed: BTreeMap<u64, Stamps>,
    /// The oldest writes that each epoch has read.
    read: BTreeMap<u64, Stamps>,
    pub flushes: u64,
}

impl Oracle {
    pub fn next_stamp(&mut self, epoch: u64) -> Stamp {
        self.last_number += 1;
        Stamp { epoch, number: self.last_number }
    }

    /// What a read in `epoch` that begins now has to find at least.
    pub fn floor(&self, epoch: u64) -> Stamps {
        let newest = |sector: usize| self.flushed.range(..=epoch).map(|(_, it)| it[sector]).max();
        std::array::from_fn(|sector| newest(sector).unwrap_or_default())
    }

    pub fn check_read(&mut self, epoch: u64, floor: &Stamps, disk: &[u8]) {
        let found: Stamps = std::array::from_fn(|it| Stamp::of(it, &disk[it * SECTOR..][..SECTOR]));
        let oldest = self.read.entry(epoch).or_insert(found);
        (0..SECTORS).for_each(|it| oldest[it] = oldest[it].min(found[it]));
        assert_no_older(epoch, &found, floor);
        // An earlier owner may have acknowledged a flush during the read.
        self.flushed
            .range(..epoch)
            .for_each(|(_, flushed)| assert_no_older(epoch, &found, flushed));
    }

    pub fn check_flush(&mut self, epoch: u64, written: &Stamps) {
        self.flushes += 1;
        let flushed = self.flushed.entry(epoch).or_insert(*written);
        (0..SECTORS).for_each(|it| flushed[it] = flushed[it].max(written[it]));
        self.read
            .range(epoch + 1..)
            .for_each(|(&later, read)| assert_no_older(later, read, written));
    }
}

fn assert_no_older(epoch: u64, read: &Stamps, flushed: &Stamps) {
    if let Some(at) = (0..SECTORS).find(|&it| read[it] < flushed[it]) {
        panic!(
            "epoch {epoch} read {:?} in sector {at}, but {:?} was flushed",
            read[at], flushed[at]
        );
    }
}
