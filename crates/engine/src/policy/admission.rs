//! Tracking sequential streams and repeated misses, which decide whether a request is cached.

use std::ops::Range;

use lru::LruCache;
use mica_format::segment::pages_of;

const STREAMS: usize = 32;
/// Requests that are sent together arrive in any order.
const REORDER_REQUESTS: u64 = 8;
const MAX_COUNTED_PAGES: u64 = 1 << 20;

/// Runs of requests that follow each other. The one that was used last comes first.
#[derive(Default)]
pub struct Streams(Vec<Stream>);

#[derive(Clone, Copy)]
struct Stream {
    end: u64,
    run_bytes: u64,
}

impl Streams {
    /// Returns the index of the stream that `request` continues, and that stream with `request`
    /// added.
    fn continued(&self, request: &Range<u64>) -> (Option<usize>, Stream) {
        let len = request.end - request.start;
        let is_near =
            |stream: &Stream| request.start.abs_diff(stream.end) <= REORDER_REQUESTS * len;
        let index = self.0.iter().position(is_near);
        let old = index.map_or(Stream { end: request.start, run_bytes: 0 }, |index| self.0[index]);
        // Neither a range that is read again and again nor one that is skipped makes a stream longer.
        let progress = request.end.saturating_sub(old.end);
        (index, Stream { end: old.end + progress, run_bytes: old.run_bytes + progress.min(len) })
    }

    pub fn run_bytes(&self, request: &Range<u64>) -> u64 {
        self.continued(request).1.run_bytes
    }

    pub fn add(&mut self, request: &Range<u64>) {
        let (index, stream) = self.continued(request);
        // Scattered requests push out each other, and not the long streams.
        let shortest = || (STREAMS / 2..STREAMS).rev().min_by_key(|&index| self.0[index].run_bytes);
        let index = index.or_else(|| (self.0.len() == STREAMS).then(shortest).flatten());
        index.map(|index| self.0.remove(index));
        self.0.insert(0, stream);
    }
}

/// How often pages have missed.
pub struct Misses(LruCache<u64, u16>);

impl Misses {
    pub fn new() -> Self {
        Self(LruCache::unbounded())
    }

    /// Counts a miss, and returns whether each of its pages has now missed `threshold` times.
    pub fn promotes(&mut self, miss: &Range<u64>, threshold: u64, cache_pages: u64) -> bool {
        let mut least = u16::MAX;
        for page in pages_of(miss.clone()) {
            let count = self.0.get_or_insert_mut(page, || 0);
            *count = count.saturating_add(1);
            least = least.min(*count);
        }
        let promotes = u64::from(least) >= threshold;
        if promotes {
            pages_of(miss.clone()).for_each(|page| _ = self.0.pop(&page));
        }
        while self.0.len() as u64 > (2 * cache_pages).min(MAX_COUNTED_PAGES) {
            self.0.pop_lru();
        }
        promotes
    }
}
