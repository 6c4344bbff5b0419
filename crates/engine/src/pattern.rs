//! What a disk's reads say about its next ones. Numbers in, decisions out.

use std::collections::VecDeque;
use std::ops::Range;

const STREAMS: usize = 16;
/// Reads that are sent together arrive in any order.
const REORDER_BYTES: u64 = 512 << 10;
/// A shorter run is a file that the fetch window covers.
const MIN_RUN_BYTES: u64 = 512 << 10;
const RECENT_MISSES: usize = 8;
/// A read is a miss's neighbour if it is at most this far away, and outside the miss's own frame.
const NEAR_BYTES: Range<u64> = 64 << 10..1 << 20;
/// While this share of the misses gets a neighbour, the whole window pays.
const ENOUGH_NEIGHBOURS: f64 = 0.3;
const LEARNING_RATE: f64 = 0.125;
/// After so many reads that needed nothing from the store, they are no longer looked at.
const PATIENCE_READS: u32 = 4096;

pub struct Pattern {
    /// The one that was used last comes first.
    streams: VecDeque<Stream>,
    /// The offsets of those that have had no neighbour yet.
    misses: VecDeque<Option<u64>>,
    neighbours: f64,
    patience_reads: u32,
}

struct Stream {
    run_bytes: u64,
    end: u64,
    /// How far it has been fetched. `None` until it has missed.
    fetched_to: Option<u64>,
}

impl Pattern {
    pub fn new() -> Self {
        let (streams, misses) = Default::default();
        Self { streams, misses, neighbours: 2.0 * ENOUGH_NEIGHBOURS, patience_reads: 0 }
    }

    pub fn wants_reads(&self) -> bool {
        self.patience_reads > 0
    }

    /// Prefetch has found something to download.
    pub fn note_cold(&mut self) {
        self.patience_reads = PATIENCE_READS;
    }

    /// How much of the fetch window is worth its cost: from 0 to 1.
    pub fn window_share(&self) -> f64 {
        (self.neighbours / ENOUGH_NEIGHBOURS).min(1.0).powi(3)
    }

    /// Returns what to fetch ahead, which ends at most `reach_bytes` past the read.
    pub fn note_read(
        &mut self,
        read: Range<u64>,
        was_cold: bool,
        reach_bytes: u64,
    ) -> Option<Range<u64>> {
        self.patience_reads = self.patience_reads.saturating_sub(1);
        self.note_neighbour(&read);
        if was_cold {
            self.note_cold();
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
        // In steps that make large GETs, and end where chunks do.
        let step = 1 << (ahead_bytes / 2).clamp(1, mica_format::CHUNK_BYTES).ilog2();
        let to = (stream.end + ahead_bytes) / step * step;
        (to > from).then(|| {
            stream.fetched_to = Some(to);
            from..to
        })
    }

    fn note_neighbour(&mut self, read: &Range<u64>) {
        let is_near = |at: &mut u64| {
            [read.start, read.end].iter().any(|it| NEAR_BYTES.contains(&it.abs_diff(*at)))
        };
        if self.misses.iter_mut().any(|miss| miss.take_if(is_near).is_some()) {
            self.neighbours = (self.neighbours + LEARNING_RATE).min(1.0);
        }
    }

    /// The stream that `read` continues or begins.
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
