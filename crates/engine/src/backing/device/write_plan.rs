//! Planning the writes that clean some dirty ranges.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::files::Latency;
use crate::log::DirtyRange;

pub const MAX_WRITE_BYTES: u64 = 4 << 20;
/// Zeros are written in steps of this size, so that reads of the device do not starve.
pub const MAX_ZEROS_BYTES: u64 = 256 << 20;
const REGION_BYTES: u64 = 100 << 20;
/// This is a hard disk's rate. A quicker drive has such short latencies that little is bridged
/// anyway.
const BYTES_PER_SECOND: f64 = 150e6;

/// One write to the device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceWrite {
    pub bytes: Range<u64>,
    /// A write of zeros needs no data from the log.
    pub is_zeros: bool,
}

pub fn dirtiest_region_first(dirty: &mut [DirtyRange]) {
    let (region, mut regions) =
        (|it: &DirtyRange| it.bytes.start / REGION_BYTES, BTreeMap::<u64, u64>::new());
    dirty
        .iter()
        .for_each(|it| *regions.entry(region(it)).or_default() += it.bytes.end - it.bytes.start);
    dirty.sort_by_key(|it| (Reverse(regions[&region(it)]), it.bytes.start));
}

/// Returns the writes in the order of their offsets. A write spans gaps where reading and rewriting
/// those takes less time than more writes would.
pub fn plan(dirty: &mut [DirtyRange], latency: Latency) -> Vec<DeviceWrite> {
    dirty.sort_unstable_by_key(|it| it.bytes.start);
    let (read_s, write_s) = (latency.read.as_secs_f64(), latency.write.as_secs_f64());
    let is_long_zeros =
        |it: &DirtyRange| it.is_zeros && it.bytes.end - it.bytes.start >= MAX_WRITE_BYTES / 4;
    let mut writes = Vec::new();
    let mut rest = &*dirty;
    while let [first, ..] = rest {
        let is_zeros = is_long_zeros(first);
        let joins = |pair: &[DirtyRange]| {
            let gap_s = (pair[1].bytes.start - pair[0].bytes.end) as f64 / BYTES_PER_SECOND;
            !is_zeros
                && !is_long_zeros(&pair[1])
                && 2.0 * gap_s <= write_s
                && pair[1].bytes.end - first.bytes.start <= MAX_WRITE_BYTES
        };
        let group;
        (group, rest) = rest.split_at(1 + rest.windows(2).take_while(|pair| joins(pair)).count());
        let span = |run: &[DirtyRange]| run[0].bytes.start..run[run.len() - 1].bytes.end;
        let seconds = |bytes: &Range<u64>| (bytes.end - bytes.start) as f64 / BYTES_PER_SECOND;
        let mut runs: Vec<_> =
            group.chunk_by(|a, b| a.bytes.end == b.bytes.start).map(span).collect();
        let apart_s: f64 = runs.iter().map(|run| write_s + seconds(run)).sum();
        if read_s + write_s + 2.0 * seconds(&span(group)) < apart_s {
            runs.splice(.., [span(group)]);
        }
        let step = if is_zeros { MAX_ZEROS_BYTES } else { MAX_WRITE_BYTES };
        for run in runs {
            writes.extend(
                run.clone()
                    .step_by(step as usize)
                    .map(|at| DeviceWrite { bytes: at..run.end.min(at + step), is_zeros }),
            );
        }
    }
    writes
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn planned(pages: &[u64], latency_us: u64) -> Vec<Range<u64>> {
        let page = |at: &u64| DirtyRange {
            bytes: at * 4096..(at + 1) * 4096,
            is_zeros: false,
            order: (0, 0),
        };
        let latency = Duration::from_micros(latency_us);
        let writes = plan(
            &mut pages.iter().map(page).collect::<Vec<_>>(),
            Latency { read: latency, write: latency },
        );
        writes.iter().map(|it| it.bytes.start / 4096..it.bytes.end / 4096).collect()
    }

    #[test]
    fn gaps_are_bridged_only_on_a_slow_device() {
        assert_eq!(planned(&[8, 0, 1, 4, 9000], 8000), [0..9, 9000..9001]);
        assert_eq!(planned(&[8, 0, 1, 4], 10), [0..2, 4..5, 8..9]);
    }
}
