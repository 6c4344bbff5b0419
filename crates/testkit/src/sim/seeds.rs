//! Running one history for each of many seeds.

use std::ops::Range;
use std::panic::{RefUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

const MAX_FAILURES: usize = 5;

/// Calls `history` with each seed, on all cores. `SEEDS=a..b` replaces the `default` range. `SEED=n`
/// replays one seed, and `history` is told so.
pub fn for_each_seed(default: Range<u64>, history: impl Fn(u64, bool) + Sync + RefUnwindSafe) {
    let replay = std::env::var("SEED").ok().map(|seed| seed.parse::<u64>().unwrap());
    let given = std::env::var("SEEDS").ok().map(|range| {
        let (start, end) = range.split_once("..").expect("SEEDS is like 0..1000");
        start.parse().unwrap()..end.parse().unwrap()
    });
    let seeds = replay.map(|seed| seed..seed + 1).or(given).unwrap_or(default);
    let (next, failed) = (AtomicU64::new(seeds.start), Mutex::new(Vec::new()));
    let work = || {
        let left = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for seed in left.take_while(|&seed| seed < seeds.end && failed.lock().len() < MAX_FAILURES)
        {
            if catch_unwind(|| history(seed, replay.is_some())).is_err() {
                failed.lock().push(format!("SEED={seed}"));
            }
        }
    };
    let cores = std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
    assert!(failed.lock().is_empty(), "replay with any of {:?}", failed.lock());
}
