//! Pages that are corrupt in the log of a disk on a device.
//!
//! A device cannot mark a page as lost. So the log is kept until the page is written again, since
//! otherwise the device's older page would be served.

use std::mem::take;
use std::ops::Range;

use parking_lot::Mutex;

/// The ranges that the last round of cleaning could not read, and that were not written since.
#[derive(Default)]
pub struct Corruption(Mutex<Vec<Range<u64>>>);

impl Corruption {
    /// Replaces the ranges with `found`, which it sorts and merges. It returns whether they changed.
    pub fn replace(&self, found: &mut Vec<Range<u64>>) -> bool {
        found.sort_by_key(|it| it.start);
        found.dedup_by(|next, last| {
            let joins = next.start <= last.end;
            last.end = if joins { last.end.max(next.end) } else { last.end };
            joins
        });
        std::mem::replace(&mut *self.0.lock(), found.clone()) != *found
    }

    /// Whether a write of `bytes` repairs corruption. The log gets no room back until one does, so
    /// such a write must not wait for room. Its bytes then no longer count as corrupt, unless the
    /// next round of cleaning finds them so again.
    pub fn is_repaired_by(&self, bytes: &Range<u64>) -> bool {
        let ranges = &mut *self.0.lock();
        let repairs = ranges.iter().any(|it| it.start < bytes.end && bytes.start < it.end);
        if repairs {
            let around = |it: Range<u64>| {
                [it.start..it.end.min(bytes.start), it.start.max(bytes.end)..it.end]
            };
            *ranges =
                take(ranges).into_iter().flat_map(around).filter(|it| !it.is_empty()).collect();
        }
        repairs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_corrupt_byte_exempts_one_write() {
        let (corruption, mut found) = (Corruption::default(), vec![40..50, 10..20, 20..30]);
        assert!(corruption.replace(&mut found) && !corruption.replace(&mut found));
        assert_eq!(found, [10..30, 40..50]);
        let repairs = [30..40, 15..25, 15..25, 5..16].map(|it| corruption.is_repaired_by(&it));
        assert_eq!(repairs, [false, true, false, true]);
    }
}
