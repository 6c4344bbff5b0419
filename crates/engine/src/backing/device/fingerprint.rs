//! Noticing that someone else wrote to a device while no daemon held it.
//!
//! A fingerprint is a checksum of each sector in some regions of the device. They are the
//! superblocks of the device and of its volumes, which a mount changes, and a sample of the pages
//! that the log would overwrite. Writes to these regions never bypass the log, so only cleaning
//! changes them, and it records the new fingerprint first.

use std::io;
use std::ops::Range;

use mica_format::{PAGE_BYTES, SECTOR_BYTES, crc32c};

use super::layout::BTRFS_SUPERBLOCK_AT;
use crate::files::Drive;
use crate::log::{Frozen, Parts, lay_over};

/// Each sample costs a hard disk a seek when a daemon starts.
const MAX_SAMPLES: usize = 32;

/// The regions of a device, given where its volumes and the sampled pages start. Format 1 has
/// only the first three, so the others follow them.
pub fn regions(size_bytes: u64, volumes: &[u64], samples: &[u64]) -> Vec<Range<u64>> {
    let page = |at: u64| at..at.saturating_add(PAGE_BYTES);
    let own =
        [0..8 << 10, page(BTRFS_SUPERBLOCK_AT), size_bytes.saturating_sub(8 << 10)..size_bytes];
    let superblocks = volumes.iter().flat_map(|&at| [at, at.saturating_add(BTRFS_SUPERBLOCK_AT)]);
    own.into_iter()
        .chain(superblocks.chain(samples.iter().copied()).map(page))
        .map(|region| region.start.min(size_bytes)..region.end.min(size_bytes))
        .collect()
}

/// Chooses pages among the `dirty` ranges, which are in order. Half are spread evenly over the
/// ranges, which favours a filesystem's metadata, and half over the bytes, which favours its files.
pub fn choose_samples(dirty: &[Range<u64>]) -> Vec<u64> {
    const HALF: usize = MAX_SAMPLES / 2;
    let by_range = dirty.iter().step_by(dirty.len().div_ceil(HALF).max(1)).map(|it| it.start);
    let mut samples: Vec<_> = by_range.collect();
    let step = dirty.iter().map(|it| it.end - it.start).sum::<u64>().div_ceil(HALF as u64);
    let mut skip = step / 2;
    for range in dirty {
        while skip < range.end - range.start {
            samples.push(range.start + skip);
            skip += step;
        }
        skip -= range.end - range.start;
    }
    samples.iter_mut().for_each(|at| *at -= *at % PAGE_BYTES);
    samples.sort_unstable();
    samples.dedup();
    samples
}

/// The offset and the bytes of each region.
#[derive(Clone, PartialEq, Eq)]
pub struct RegionData(Vec<(u64, Vec<u8>)>);

impl RegionData {
    pub fn read(drive: &dyn Drive, regions: &[Range<u64>]) -> io::Result<Self> {
        let read = |region: &Range<u64>| {
            let mut bytes = vec![0; (region.end - region.start) as usize];
            if !bytes.is_empty() {
                drive.read(&mut bytes, region.start)?;
            }
            Ok((region.start, bytes))
        };
        regions.iter().map(read).collect::<io::Result<_>>().map(Self)
    }

    /// Forgets the last `count` regions, which are the samples.
    pub fn drop_samples(&mut self, count: usize) {
        self.0.truncate(self.0.len() - count);
    }

    /// Returns the frozen writes to each region.
    pub fn changes(&self, frozen: &Frozen) -> Vec<Parts> {
        let plan = |(at, bytes): &(u64, Vec<u8>)| {
            let mut parts = Parts::new();
            frozen.plan(*at..at + bytes.len() as u64, &mut parts);
            parts
        };
        self.0.iter().map(plan).collect()
    }

    /// Returns the regions with `changes` applied, and the ranges of those that are unreadable and
    /// so left out. It waits for the SSD.
    pub fn with(&self, changes: &[Parts]) -> (Self, Vec<Range<u64>>) {
        let (mut changed, mut unreadable) = (self.clone(), Vec::new());
        for (((at, bytes), (_, old)), parts) in changed.0.iter_mut().zip(&self.0).zip(changes) {
            for range in lay_over(parts, *at, bytes) {
                let within = (range.start - *at) as usize..(range.end - *at) as usize;
                bytes[within.clone()].copy_from_slice(&old[within]);
                unreadable.push(range);
            }
        }
        (changed, unreadable)
    }

    /// Returns a CRC of each sector.
    pub fn fingerprint(&self) -> Vec<u32> {
        self.0
            .iter()
            .flat_map(|(_, bytes)| bytes.chunks(SECTOR_BYTES as usize).map(crc32c))
            .collect()
    }

    /// Whether each sector matches at least one of the `fingerprints`.
    pub fn is_among(&self, fingerprints: &[Vec<u32>]) -> bool {
        let is_known = |(sector, crc)| {
            fingerprints.iter().any(|known: &Vec<u32>| known.get(sector) == Some(crc))
        };
        self.fingerprint().iter().enumerate().all(is_known)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_reach_both_many_small_writes_and_one_long_one() {
        let small = (0..1000).map(|page| page * 8192..page * 8192 + 512);
        let dirty: Vec<_> = small.chain(std::iter::once(1 << 30..2 << 30)).collect();
        let samples = choose_samples(&dirty);
        let in_long = samples.iter().filter(|&&at| at >= 1 << 30).count();
        assert_eq!((samples.len(), in_long), (MAX_SAMPLES, MAX_SAMPLES / 2));
        assert!(samples.iter().all(|at| dirty.iter().any(|range| range.contains(at))));
        assert!(choose_samples(&[]).is_empty());
    }
}
