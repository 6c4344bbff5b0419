//! Predicting a disk's next reads from its last ones.

use std::collections::VecDeque;
use std::ops::Range;

const STREAMS: usize = 16;
/// Reads that are sent together arrive in any order.
const REORDER_BYTES: u64 = 512 << 10;
/// A shorter run is taken for a small file, which the fetch window covers.
const MIN_RUN_BYTES: u64 = 512 << 10;
const RECENT_MISSES: usize = 8;
/// A read is a miss's neighbour if it is at most this far away, and outside the miss's own frame.
const NEAR_BYTES: Range<u64> = 64 << 10..1 << 20;
/// While this share of the misses is followed by a read nearby, the whole window is worth its cost.
const ENOUGH_NEIGHBOURS: f64 = 0.3;
const LEARNING_RATE: f64 = 0.125;
/// After this many reads that needed nothing from the store, reads are no longer tracked.
const WATCHED_READS: u32 = 4096;

pub struct Pattern {
    /// The stream that was used last comes first.
    streams: VecDeque<Stream>,
    /// The offsets of recent misses. One becomes `None` when a read nearby has followed it.
    misses: VecDeque<Option<u64>>,
    neighbours: f64,
    reads_to_watch: u32,
}

struct Stream {
    run_bytes: u64,
    end: u64,
    /// How far the stream has been fetched. This is `None` until it has had a miss.
    fetched_to: Option<u64>,
}

impl Pattern {
    pub fn new() -> Self {
        let (streams, misses) = Default::default();
        Self { streams, misses, neighbours: 2.0 * ENOUGH_NEIGHBOURS, reads_to_watch: 0 }
    }

    pub fn wants_reads(&self) -> bool {
        self.reads_to_watch > 0
    }

    /// This is called when prefetch has found something to download.
    pub fn mark_cold(&mut self) {
        self.reads_to_watch = WATCHED_READS;
    }

    /// How much of the fetch window is worth its cost: from 0 to 1.
    pub fn window_share(&self) -> f64 {
        (self.neighbours / ENOUGH_NEIGHBOURS).min(1.0).powi(3)
    }

    /// Returns what to fetch ahead, which ends at most `reach_bytes` past the read.
    pub fn add_read(
        &mut self,
        read: Range<u64>,
        was_cold: bool,
        reach_bytes: u64,
    ) -> Option<Range<u64>> {
        self.reads_to_watch = self.reads_to_watch.saturating_sub(1);
        self.count_neighbour(&read);
        if was_cold {
            self.mark_cold();
            self.neighbours *= 1.0 - LEARNING_RATE;
            self.misses.truncate(RECENT_MISSES - 1);
            self.misses.push_front(Some(read.start));
        }
        let stream = self.follow(read);
        if was_cold {
            // What was fetched ahead may have been given up, or evicted.
            stream.fetched_to = Some(stream.end);
        }
        let from = stream.fetched_to.filter(|_| stream.run_bytes >= MIN_RUN_BYTES)?.max(stream.end);
        let ahead_bytes = (2 * stream.run_bytes).min(reach_bytes);
        // The range grows in steps, which make large GETs and end where chunks do.
        let step = 1 << (ahead_bytes / 2).clamp(1, mica_format::CHUNK_BYTES).ilog2();
        let to = (stream.end + ahead_bytes) / step * step;
        (to > from).then(|| {
            stream.fetched_to = Some(to);
            from..to
        })
    }

    /// How far the stream of the last read has run.
    pub fn run_bytes(&self) -> u64 {
        self.streams.front().map_or(0, |stream| stream.run_bytes)
    }

    fn count_neighbour(&mut self, read: &Range<u64>) {
        let is_near = |at: &mut u64| {
            [read.start, read.end].iter().any(|it| NEAR_BYTES.contains(&it.abs_diff(*at)))
        };
        if self.misses.iter_mut().any(|miss| miss.take_if(is_near).is_some()) {
            self.neighbours = (self.neighbours + LEARNING_RATE).min(1.0);
        }
    }

    /// Returns the stream that `read` continues or begins.
    fn follow(&mut self, read: Range<u64>) -> &mut Stream {
        let len = read.end - read.start;
        let slack = (32 * len).min(REORDER_BYTES.max(4 * len));
        let found = self.streams.iter().position(|stream| read.start.abs_diff(stream.end) <= slack);
        let stream = match found.and_then(|index| self.streams.remove(index)) {
            Some(old) => Stream {
                run_bytes: old.run_bytes + len.min(read.end.abs_diff(old.end)),
                end: old.end.max(read.end),
                ..old
            },
            None => Stream { run_bytes: len, end: read.end, fetched_to: None },
        };
        if self.streams.len() == STREAMS {
            // Scattered reads must not push out a real stream.
            let is_short = |stream: &Stream| stream.run_bytes < MIN_RUN_BYTES;
            let oldest =
                self.streams.iter().rposition(is_short).filter(|&index| index >= STREAMS / 4);
            self.streams.remove(oldest.unwrap_or(STREAMS - 1));
        }
        self.streams.push_front(stream);
        &mut self.streams[0]
    }
}
