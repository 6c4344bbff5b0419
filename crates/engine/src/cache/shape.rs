//! How many shards the cache has, and how many lines each of them holds.

use super::record::{FRAME_BYTES, RECORD_BYTES};
use super::table::MAX_SLOTS;

/// Each shard keeps three files open.
pub const MAX_SHARDS: u64 = 256;
/// The first read of a shard waits until its index is loaded, so shards are kept this small.
const MAX_SHARD_LINES: u64 = 128 << 10;
/// Even a small cache has this many shards, so that threads rarely wait for each other.
const CONCURRENT_SHARDS: u64 = 16;
/// Fewer frames than this in a shard would fill the shards unevenly.
const EVEN_SHARD_FRAMES: u64 = 4096;
/// A cache that is made smaller keeps its shards, unless each would have fewer frames than this.
const MIN_SHARD_FRAMES: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// This is a power of two.
    pub shards: u64,
    pub shard_lines: u32,
    pub line_bytes: u64,
}

impl Shape {
    /// `stored_bytes` has the size of each data file that exists, by the number of its shard.
    pub fn choose(limit_bytes: u64, line_bytes: u64, stored_bytes: &[u64]) -> Self {
        let lines = limit_bytes / (line_bytes + RECORD_BYTES as u64);
        let with_frames =
            |frames: u64| 1 << (lines * line_bytes / FRAME_BYTES / frames).max(1).ilog2();
        let ideal = lines.div_ceil(MAX_SHARD_LINES).next_power_of_two().min(MAX_SHARDS);
        let ideal = ideal.max(CONCURRENT_SHARDS.min(with_frames(EVEN_SHARD_FRAMES)));

        let used = stored_bytes.iter().rposition(|&bytes| bytes > 0).map_or(0, |last| last + 1);
        let mut shards = (used as u64).next_power_of_two().min(with_frames(MIN_SHARD_FRAMES));
        // Lines never move to another shard, so no shard is made smaller for the sake of more.
        let largest = stored_bytes.iter().max().map_or(0, |bytes| bytes.div_ceil(line_bytes));
        while shards < ideal && lines / (2 * shards) >= largest {
            shards *= 2;
        }
        Self { shards, shard_lines: (lines / shards).min(MAX_SLOTS.into()) as u32, line_bytes }
    }

    pub fn lines(&self) -> u64 {
        self.shards * u64::from(self.shard_lines)
    }

    /// The shard that takes the new lines of a frame.
    pub fn home(&self, prefix: u64) -> usize {
        (prefix & (self.shards - 1)) as usize
    }

    /// The other shards that were the frame's home when the cache had fewer.
    pub fn former_homes(&self, prefix: u64) -> impl Iterator<Item = usize> + use<> {
        let without_top_bit = |number: &usize| Some(number ^ (1 << number.checked_ilog2()?));
        std::iter::successors(Some(self.home(prefix)), without_top_bit).skip(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn shards(limit_bytes: u64, line_bytes: u64, stored_bytes: &[u64]) -> u64 {
        Shape::choose(limit_bytes, line_bytes, stored_bytes).shards
    }

    #[test]
    fn larger_cache_has_more_shards() {
        let sizes = [0, 16 << 20, GIB, 100 * GIB, 2048 * GIB];
        assert_eq!(sizes.map(|bytes| shards(bytes, FRAME_BYTES, &[])), [1, 1, 2, 16, 256]);
        assert_eq!(shards(100 * GIB, 4096, &[]), 256);
    }

    #[test]
    fn no_shard_is_cut_short_unless_the_cache_shrinks() {
        let full = [6 * GIB; 16];
        assert_eq!(shards(2048 * GIB, FRAME_BYTES, &full), 256);
        assert_eq!(shards(100 * GIB, 4096, &full), 16);
        assert_eq!(shards(GIB, FRAME_BYTES, &full), 16);
        assert_eq!(shards(16 << 20, FRAME_BYTES, &full), 1);
    }

    #[test]
    fn former_homes_are_those_of_every_smaller_shape() {
        let shape = Shape { shards: 16, shard_lines: 1, line_bytes: 4096 };
        assert_eq!(shape.former_homes(0b11_1101).collect::<Vec<_>>(), [0b101, 1, 0]);
    }
}
