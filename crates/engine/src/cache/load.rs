//! Finding a shard's lines on the SSD after a restart.

use std::collections::BTreeMap;

use super::counters::Totals;
use super::groups::Origin;
use super::record::Record;
use super::segments::Segments;
use super::shard_files::ShardFiles;
use super::table::{ADOPTED, Line, Slot};

pub struct StoredLine {
    pub slot: Slot,
    pub line: Line,
    pub origin: Origin,
    stamp: u64,
}

pub struct Stored {
    /// The adopted lines come first, by their segments. The others follow from old to new.
    pub lines: Vec<StoredLine>,
    /// The digest of each device's lines, by owner.
    pub digests: BTreeMap<u64, u64>,
    pub slots: u32,
    pub adopted_slots: u32,
    pub next_stamp: u64,
}

impl Stored {
    /// Reads the records of up to `capacity` ordinary slots, and those of the adopted lines.
    pub fn read(files: &ShardFiles, segments: &Segments, capacity: u32) -> Self {
        let (slots, adopted_slots) = (files.data_slots().min(capacity), files.adopted_slots());
        let stored = |slot, record: &Record| {
            let (line, origin) = (Line::new(record, 0), Origin::of(record));
            StoredLine { slot, line, origin, stamp: record.stamp }
        };
        let mut lines = Vec::new();
        files.scan(ADOPTED..ADOPTED + adopted_slots, |slot, record| {
            if record.places.is_some_and(|it| segments.contains(it.first_segment, it.nonce)) {
                lines.push(stored(slot, &record));
            }
        });
        lines.sort_unstable_by_key(|it| it.line.first_segment());

        let adopted = lines.len();
        files.scan(0..slots, |slot, record| lines.push(stored(slot, &record)));
        let ordinary = &mut lines[adopted..];
        ordinary.sort_unstable_by_key(|it| it.stamp);
        let next_stamp = ordinary.last().map_or(0, |it| it.stamp.wrapping_add(1));
        let (count, mut digests) = (ordinary.len(), BTreeMap::<u64, u64>::new());
        for (index, StoredLine { line, origin, .. }) in ordinary.iter_mut().enumerate() {
            line.used = Totals::time_before_start(index, count);
            if origin.is_of_device {
                let digest = digests.entry(origin.owner).or_default();
                *digest = digest.wrapping_add(line.digest());
            }
        }
        Self { lines, digests, slots, adopted_slots, next_stamp }
    }
}
