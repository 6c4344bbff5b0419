//! The node's clean data on the SSD: frames by their hash, shared by all disks, and pages of devices.
//!
//! Nothing here is ever synced. Every page is checked when it is read, so whatever a crash or a
//! bad SSD has done to the files is only a miss.

mod classes;
mod found;
mod lines;
mod pins;
mod placement;
mod shard;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use found::{FoundPages, from_offset};
pub(crate) use lines::{FRAME_BYTES, TRANSIT};
use lines::{Key, RECORD_BYTES};
use mica_format::gc::Prefixes;
use mica_format::{Hash, PAGE_BYTES};
use parking_lot::{Mutex, RwLock};
pub use pins::CachePin;
pub(crate) use pins::Pinned;
use pins::Pins;
pub(crate) use placement::{Keep, Placement};
pub(crate) use shard::Lease;
use shard::Shard;

use crate::files::{Files, Wait};
use crate::pages::Run;
use crate::policy::{Classes, MAX_CLASSES};
use crate::units::{format_size, parse_size};
use crate::{Error, Result};

/// Pins may take this much of the cache. The rest is for what guests read and write.
const MAX_PINNED_PERCENT: u64 = 90;
const MAX_SHARDS: u64 = 16;
/// Fewer frames than this in a shard would fill the shards unevenly.
const MIN_SHARD_FRAMES: u64 = 4096;

pub struct Cache {
    dir: PathBuf,
    shards: Vec<Shard>,
    pins: Mutex<Pins>,
    pub(crate) classes: RwLock<Classes>,
    /// Each [`CacheHold`] has a reference to this.
    holds: Arc<()>,
    limit_bytes: u64,
    line_bytes: u64,
}

/// While this lives, the cache evicts nothing, because it has the only copy of some data.
pub(crate) type CacheHold = Arc<()>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheUsage {
    pub limit_bytes: u64,
    pub used_bytes: u64,
    pub line_bytes: u64,
}

impl Cache {
    pub const DEFAULT_LINE_BYTES: u64 = FRAME_BYTES;

    pub fn parse_line(text: &str) -> Result<u64, String> {
        let is_line =
            |bytes: &u64| bytes.is_power_of_two() && (PAGE_BYTES..=FRAME_BYTES).contains(bytes);
        parse_size(text).ok().filter(is_line).ok_or_else(|| {
            format!("{text:?} is no size for a cache line. Use 4K, 8K, 16K, 32K or 64K.")
        })
    }

    /// `line_bytes` is from [`Self::parse_line`]. If it differs from last time, the cache starts
    /// empty.
    pub fn open(files: &dyn Files, dir: &Path, limit_bytes: u64, line_bytes: u64) -> Result<Self> {
        let lines = limit_bytes / (line_bytes + RECORD_BYTES as u64);
        let count =
            1 << (lines * line_bytes / FRAME_BYTES / MIN_SHARD_FRAMES).clamp(1, MAX_SHARDS).ilog2();
        let open = || {
            files.create_dir(dir)?;
            (count..MAX_SHARDS).for_each(|unused| Shard::remove(files, dir, unused));
            let shape = (u32::try_from(lines / count).unwrap_or(u32::MAX), line_bytes);
            let shard =
                |number| Shard::open(files, dir, number, shape, |id| id.prefix() % count == number);
            (0..count).map(shard).collect::<std::io::Result<Vec<_>>>()
        };
        let (shards, pins) =
            (open().map_err(Error::file(dir))?, Mutex::new(Pins::load(files, dir)));
        let classes = classes::load(files, dir);
        shards.iter().for_each(|shard| shard.set_classes(&classes));
        let cache = Self {
            dir: dir.into(),
            shards,
            pins,
            classes: RwLock::new(classes),
            holds: Arc::default(),
            limit_bytes,
            line_bytes,
        };
        cache.pins.lock().enforce(&cache.shards);
        Ok(cache)
    }

    pub(crate) fn hold(&self) -> CacheHold {
        self.holds.clone()
    }

    fn may_evict(&self) -> bool {
        Arc::strong_count(&self.holds) == 1
    }

    pub(crate) fn limit_bytes(&self) -> u64 {
        self.limit_bytes
    }

    pub(crate) fn line_bytes(&self) -> u64 {
        self.line_bytes
    }

    /// How many whole frames it can hold.
    pub(crate) fn capacity_frames(&self) -> u64 {
        self.limit_bytes / (self.line_bytes + RECORD_BYTES as u64) * self.line_bytes / FRAME_BYTES
    }

    pub(crate) fn occupancy_percent(&self) -> u64 {
        self.usage().used_bytes * 100 / (self.capacity_frames() * FRAME_BYTES).max(1)
    }

    fn shard(&self, id: &Hash) -> &Shard {
        &self.shards[(id.prefix() % self.shards.len() as u64) as usize]
    }

    /// Splits `bytes` of a frame by line. Each item has the line, its own bytes, and where those
    /// are within `bytes`.
    fn split(
        &self,
        id: Hash,
        bytes: Range<u64>,
    ) -> impl Iterator<Item = (Key, Range<u64>, Range<usize>)> {
        let size = self.line_bytes;
        (bytes.start / size..bytes.end.div_ceil(size)).map(move |part| {
            let (start, end) = (bytes.start.max(part * size), bytes.end.min((part + 1) * size));
            let among = (start - bytes.start) as usize..(end - bytes.start) as usize;
            ((id, part as u8), start - part * size..end - part * size, among)
        })
    }

    pub(crate) fn contains(&self, id: &Hash) -> bool {
        let lines = self.shard(id).lines();
        (0..).map_while(|part| lines.peek(&(*id, part))).any(|line| line.ends_frame)
    }

    /// As [`Self::contains`], and marks the frame as recently used.
    pub(crate) fn touch(&self, id: &Hash) -> bool {
        let mut lines = self.shard(id).lines();
        (0..).map_while(|part| lines.get(&(*id, part))).any(|line| line.ends_frame)
    }

    /// Whether it has these bytes of the frame.
    pub(crate) fn has(&self, id: &Hash, bytes: Range<u64>) -> bool {
        self.split(*id, bytes).all(|(key, bytes, _)| self.shard(id).has(&key, &bytes))
    }

    /// Fills `buffer` from byte `at` of the frame, and says whether it could.
    pub(crate) fn read(&self, id: &Hash, at: u64, buffer: &mut [u8], wait: Wait) -> bool {
        self.split(*id, at..at + buffer.len() as u64).all(|(key, bytes, among)| {
            self.shard(id).read(&key, bytes.start, &mut buffer[among], wait)
        })
    }

    /// Gives `found` the pages that `bytes` of the frame touch, in order, and marks them as recently
    /// used. It never waits for the SSD, and returns false unless it has found them all.
    pub(crate) fn locate(
        &self,
        id: &Hash,
        bytes: Range<u64>,
        found: &mut dyn FnMut(Run, Lease),
    ) -> bool {
        self.split(*id, bytes).all(|(key, bytes, _)| {
            self.shard(id).locate(&key, &bytes).map(|(run, lease)| found(run, lease)).is_some()
        })
    }

    /// Whether the pages that came with `lease` have stayed in their place. If not, what was read
    /// there may be another disk's bytes, whatever their CRC.
    pub(crate) fn is_current(&self, lease: &Lease) -> bool {
        self.shard(&lease.key.0).lines().peek(&lease.key).is_some_and(|it| it.stamp == lease.stamp)
    }

    /// Inserts a frame of the store. It evicts if it has to, and may wait for the SSD.
    pub(crate) fn insert(&self, id: &Hash, pages: &[u8], place: Placement) {
        for (key, _, among) in
            self.split(*id, 0..pages.len() as u64).filter(|_| place.keep == Keep::Yes)
        {
            self.shard(id).insert(
                &key,
                &pages[among.clone()],
                among.end == pages.len(),
                place,
                self.may_evict(),
            );
        }
    }

    /// Replaces whole pages of a device's frame, from byte `at` on. Only one caller at a time may
    /// change or forget pages of a frame.
    pub(crate) fn change(&self, id: &Hash, at: u64, pages: &[u8], place: Placement) {
        for (key, bytes, among) in self.split(*id, at..at + pages.len() as u64) {
            match place.keep {
                Keep::No => self.shard(id).forget(&key, &bytes),
                _ => {
                    self.shard(id).change(&key, bytes.start, &pages[among], place, self.may_evict())
                }
            }
        }
    }

    /// Drops the pages that these bytes of a device's frame touch.
    pub(crate) fn forget(&self, id: &Hash, bytes: Range<u64>) {
        self.split(*id, bytes).for_each(|(key, bytes, _)| self.shard(id).forget(&key, &bytes));
    }

    pub(crate) fn forget_owner(&self, owner: u64) {
        self.shards.iter().for_each(|shard| shard.forget_owner(owner));
    }

    pub fn usage(&self) -> CacheUsage {
        let lines: usize = self.shards.iter().map(|shard| shard.lines().len()).sum();
        CacheUsage {
            limit_bytes: self.limit_bytes,
            used_bytes: lines as u64 * self.line_bytes,
            line_bytes: self.line_bytes,
        }
    }

    /// Drops everything that is not pinned. It drops nothing while the cache has the only copy of a
    /// commit that the store has lost.
    pub fn prune(&self) {
        self.shards.iter().filter(|_| self.may_evict()).for_each(Shard::prune);
    }

    /// Gives half of the cache's space back to a full filesystem, and does not take it again soon.
    /// Pinned frames go too, because unsaved writes matter more.
    pub(crate) fn make_room(&self) {
        for shard in &self.shards {
            shard.stop_growing();
            if self.may_evict() {
                shard.shrink(|slots| slots / 2);
            }
        }
    }

    pub fn classes(&self) -> Classes {
        self.classes.read().clone()
    }

    /// Replaces all IO classes, for a caller that stores them itself.
    pub fn set_classes(&self, classes: Classes) {
        let mut current = self.classes.write();
        self.shards.iter().for_each(|shard| shard.set_classes(&classes));
        *current = classes;
    }

    /// Replaces all IO classes, and stores them in the cache's folder. It waits for the SSD.
    pub fn load_classes(&self, files: &dyn Files, text: &str) -> Result<()> {
        let classes = Classes::parse(text)
            .map_err(|cause| Error::Invalid(format!("the rules are not valid: {cause}")))?;
        let _one_at_a_time = self.pins.lock();
        classes::save(files, &self.dir, text)?;
        self.set_classes(classes);
        Ok(())
    }

    /// Returns the bytes of each class, for one owner or for all. It scans every line.
    pub fn bytes_by_class(&self, owner: Option<u64>) -> [u64; MAX_CLASSES] {
        let mut bytes = [0; MAX_CLASSES];
        for shard in &self.shards {
            for (_, line) in
                shard.lines().iter().filter(|(_, line)| owner.is_none_or(|it| it == line.owner))
            {
                bytes[usize::from(line.class % TRANSIT)] += self.line_bytes;
            }
        }
        bytes
    }

    pub fn pins(&self) -> Vec<CachePin> {
        self.pins.lock().describe(&self.shards)
    }

    /// Fails unless `frames` would all fit, beside the pins of other names.
    pub(crate) fn check_room(&self, name: &str, frames: &Prefixes) -> Result<()> {
        self.check_fits(self.pins.lock().count_with(name, frames))
    }

    fn check_fits(&self, pinned_frames: u64) -> Result<()> {
        if pinned_frames * 100 <= self.capacity_frames() * MAX_PINNED_PERCENT {
            return Ok(());
        }
        let [needed, limit] = [pinned_frames * FRAME_BYTES, self.limit_bytes].map(format_size);
        Err(Error::NoRoom { needed, limit })
    }

    /// Replaces the pin of that name. It waits for the SSD.
    pub(crate) fn pin(&self, files: &dyn Files, name: &str, pinned: Pinned) -> Result<()> {
        let mut pins = self.pins.lock();
        self.check_fits(pins.count_with(name, &pinned.frames))?;
        pins.insert(files, name, pinned).map(|()| pins.enforce(&self.shards))
    }

    /// Returns whether there was such a pin.
    pub(crate) fn unpin(&self, files: &dyn Files, name: &str) -> Result<bool> {
        let mut pins = self.pins.lock();
        let removed = pins.remove(files, name);
        if !matches!(removed, Ok(false)) {
            pins.enforce(&self.shards);
        }
        removed
    }
}
