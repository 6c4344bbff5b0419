//! The node's clean data on the SSD: frames by their hash, shared by all disks.
//!
//! Nothing here is ever synced. Every page is checked when it is read, so whatever a crash or a
//! bad SSD has done to the files is only a miss.

mod pins;
mod shard;

use std::path::{Path, PathBuf};

use mica_format::Hash;
use parking_lot::Mutex;
pub use pins::CachePin;
pub(crate) use pins::Pinned;
use shard::Shard;

use crate::files::{Files, Wait};
use crate::{Error, Result};

const MAX_SHARDS: u64 = 16;
/// Fewer lines than this in a shard would fill the shards unevenly.
const MIN_SHARD_LINES: u64 = 4096;

pub struct Cache {
    dir: PathBuf,
    shards: Vec<Shard>,
    pins: Mutex<pins::Pins>,
    limit_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheUsage {
    pub limit_bytes: u64,
    pub used_bytes: u64,
    pub frames: u64,
}

impl Cache {
    pub fn open(files: &dyn Files, dir: &Path, limit_bytes: u64) -> Result<Self> {
        let lines = limit_bytes / shard::BYTES_PER_LINE;
        let count = 1 << (lines / MIN_SHARD_LINES).clamp(1, MAX_SHARDS).ilog2();
        let open = || {
            files.create_dir(dir)?;
            (count..MAX_SHARDS).for_each(|unused| Shard::remove(files, dir, unused));
            let capacity = u32::try_from(lines / count).unwrap_or(u32::MAX);
            let shard = |number| {
                Shard::open(files, dir, number, capacity, |id| id.prefix() % count == number)
            };
            (0..count).map(shard).collect::<std::io::Result<_>>()
        };
        let (shards, pins) =
            (open().map_err(Error::file(dir))?, Mutex::new(pins::load(files, dir)));
        let cache = Self { dir: dir.into(), shards, pins, limit_bytes };
        cache.enforce(&cache.pins.lock());
        Ok(cache)
    }

    pub(crate) fn limit_bytes(&self) -> u64 {
        self.limit_bytes
    }

    /// How many frames it can hold.
    pub(crate) fn lines(&self) -> u64 {
        self.limit_bytes / shard::BYTES_PER_LINE
    }

    fn shard(&self, id: &Hash) -> &Shard {
        &self.shards[(id.prefix() % self.shards.len() as u64) as usize]
    }

    pub(crate) fn contains(&self, id: &Hash) -> bool {
        self.shard(id).contains(id)
    }

    /// As [`Self::contains`], and counts as a use of the frame.
    pub(crate) fn touch(&self, id: &Hash) -> bool {
        self.shard(id).touch(id)
    }

    /// Fills `buffer` from byte `at` of the frame, and says whether it could.
    pub(crate) fn read(&self, id: &Hash, at: u64, buffer: &mut [u8], wait: Wait) -> bool {
        self.shard(id).read(id, at, buffer, wait)
    }

    /// Evicts the line that was used longest ago, if it has to. It may wait for the SSD.
    pub(crate) fn insert(&self, id: &Hash, pages: &[u8]) {
        self.shard(id).insert(id, pages);
    }

    pub fn usage(&self) -> CacheUsage {
        let frames = self.shards.iter().map(Shard::lines).sum();
        CacheUsage { limit_bytes: self.limit_bytes, used_bytes: frames * shard::LINE_BYTES, frames }
    }

    /// Drops everything that is not pinned.
    pub fn prune(&self) {
        self.shards.iter().for_each(Shard::prune);
    }

    /// Gives half of its space back to a filesystem that is full, and does not take it again soon.
    /// Unsaved writes go before pins.
    pub(crate) fn make_room(&self) {
        for shard in &self.shards {
            shard.stop_growing();
            shard.shrink(|slots| slots / 2);
        }
    }
}
