//! What the next boot profile or hot set holds, and when one is worth its upload.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::time::Duration;

use mica_format::Hash;
use mica_format::frame::FrameRef;
use mica_format::profile::Entry;

use crate::fetch::count_gets;

const MAX_BYTES: u64 = 128 << 20;
const MAX_FRAMES: usize = 1 << 15;
/// A longer run of pages is a scan, which read-ahead serves just as well.
const SCAN_PAGES: u64 = 4096;
/// With fewer runs, a profile would save next to no round trips.
const MIN_RUNS: usize = 4;
const MIN_NEW_FRAMES: usize = 4;
/// A use that reads this many frames counts as a boot, even if the profile has far more.
const BOOT_FRAMES: usize = 256;
/// A frame is dropped once this many generations in a row have not read it.
const MAX_UNREAD: u8 = 3;
const QUICK_GENERATIONS: u32 = 4;
const LONGEST_MIN_AGE: Duration = Duration::from_secs(3600);
pub const MAX_HOT_BYTES: u64 = 64 << 20;
/// A new hot set has to save a cold node this many GETs.
const MIN_SAVED_GETS: usize = 16;

/// Returns the reads that a profile should serve, in order. A read is part of a scan if it
/// continues others exactly, and not if a scan has merely passed over the same pages.
pub fn without_scans(mut reads: Vec<Range<u64>>) -> Vec<Range<u64>> {
    let mut sorted = reads.clone();
    sorted.sort_unstable_by_key(|read| read.start);
    // `starts` maps the end of a read to the start of its run, and `ends` maps that to the run's
    // end.
    let (mut starts, mut ends) = (HashMap::<u64, u64>::new(), HashMap::<u64, u64>::new());
    for read in sorted {
        let start = starts.get(&read.start).copied().unwrap_or(read.start);
        starts.entry(read.end).and_modify(|it| *it = start.min(*it)).or_insert(start);
        ends.entry(start).and_modify(|it| *it = read.end.max(*it)).or_insert(read.end);
    }
    let is_short = |start: u64| ends[&start] - start <= SCAN_PAGES;
    let run_count = ends.keys().filter(|&&start| is_short(start)).count();
    reads.retain(|read| {
        run_count >= MIN_RUNS && is_short(starts.get(&read.start).copied().unwrap_or(read.start))
    });
    reads
}

/// Returns the entries after a use that has `read` these, or `None` if the `old` ones are good
/// enough.
pub fn next_generation(old: &[Entry], read: &[Entry]) -> Option<Vec<Entry>> {
    let ids = |entries: &[Entry]| entries.iter().map(|entry| entry.id).collect::<HashSet<Hash>>();
    let (old_ids, read_ids) = (ids(old), ids(read));
    let new = read.iter().filter(|entry| !old_ids.contains(&entry.id));
    let unread = old.iter().filter(|entry| !read_ids.contains(&entry.id));
    // A brief use of a fork may add to the profile, but says nothing about the rest of it.
    let is_boot = read.len() >= BOOT_FRAMES.min(old.len() / 2);
    let lacks_much = new.clone().count() >= MIN_NEW_FRAMES.max(old.len() / 100);
    let wastes_much = is_boot && unread.clone().count() > old.len() / 4;
    let aged = unread.map(|entry| Entry { unread: entry.unread.saturating_add(1), ..*entry });
    let next: Vec<_> = match is_boot {
        true => {
            read.iter().copied().chain(aged.filter(|entry| entry.unread < MAX_UNREAD)).collect()
        }
        false => old.iter().chain(new).copied().collect(),
    };
    let mut bytes = 0;
    let fits = |entry: &Entry| {
        bytes += u64::from(entry.len);
        bytes <= MAX_BYTES
    };
    let next: Vec<_> = next.into_iter().take(MAX_FRAMES).take_while(fits).collect();
    let differs =
        !next.iter().map(|it| (it.id, it.unread)).eq(old.iter().map(|it| (it.id, it.unread)));
    ((lacks_much || wastes_much) && differs).then_some(next)
}

/// Returns the hot set of a disk that has `read` these frames, or `None` if the `old` one is good
/// enough. A disk changes all the time, so that takes more than it does for an image.
pub fn next_hot_set(old: &[Entry], read: &[FrameRef]) -> Option<Vec<Entry>> {
    let old_ids: HashSet<_> = old.iter().map(|entry| entry.id).collect();
    let new: Vec<_> = read.iter().copied().filter(|frame| !old_ids.contains(&frame.id)).collect();
    if new.len() < read.len() / 10 || count_gets(&new) < MIN_SAVED_GETS {
        return None;
    }
    let read_ids: HashSet<_> = read.iter().map(|frame| frame.id).collect();
    let unread = old.iter().filter(|it| !read_ids.contains(&it.id) && it.unread < MAX_UNREAD - 1);
    let aged = unread.map(|entry| Entry { unread: entry.unread + 1, ..*entry });
    let mut bytes = 0;
    let fits = |entry: &Entry| {
        bytes += u64::from(entry.len);
        bytes <= MAX_HOT_BYTES
    };
    Some(read.iter().map(entry_of).chain(aged).take(MAX_FRAMES).take_while(fits).collect())
}

pub fn entry_of(frame: &FrameRef) -> Entry {
    Entry { id: frame.id, pages: frame.pages, len: frame.len, unread: 0 }
}

/// Returns how long a generation stays before it may be replaced. Forks that all read something
/// else must not each upload a profile.
pub fn min_age(generation: u32) -> Duration {
    let doublings = generation.checked_sub(QUICK_GENERATIONS);
    doublings.map_or(Duration::ZERO, |it| LONGEST_MIN_AGE.min(Duration::from_secs(60 << it.min(8))))
}
