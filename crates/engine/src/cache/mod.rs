//! The node's clean data on the SSD: frames by their hash, shared by all disks, and pages of devices.
//!
//! Nothing here is ever synced. Every page is checked when it is read, so whatever a crash or a
//! bad SSD has done to the files is only a miss.
//!
//! A line's pages are in a slot of its shard, or in segments that were adopted from a log. Its
//! record on the SSD says where, and memory has only what it takes to find that record.

mod adoption;
mod classes;
mod counters;
mod eviction;
mod found;
mod groups;
mod handover;
mod hit;
mod lines;
mod load;
mod pins;
mod placement;
mod recent;
mod record;
mod segments;
mod shape;
mod shard;
mod shard_files;
mod shards;
mod slots;
mod space;
mod table;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use adoption::{Adopter, READS_AT_ONCE};
pub(crate) use adoption::{LogFile, LoggedFrame};
use eviction::Evictor;
pub(crate) use eviction::Recycler;
pub(crate) use found::{FoundPages, from_offset};
pub(crate) use handover::DeviceVersion;
use handover::Handover;
pub(crate) use hit::Lease;
pub(crate) use lines::ADOPTED_CLASS;
use mica_format::gc::Prefixes;
use mica_format::{Hash, PAGE_BYTES};
use parking_lot::{Mutex, RwLock};
pub use pins::CachePin;
pub(crate) use pins::Pinned;
use pins::Pins;
pub(crate) use placement::{Keep, Placement};
pub(crate) use record::{FRAME_BYTES, Place, TRANSIT};
use record::{RECORD_BYTES, Record};
use shard::{Shard, page_mask};
use shards::{Piece, Shards};
use space::Evict;
use table::{Key, Line};

use crate::files::{Files, Wait};
use crate::pages::Run;
use crate::policy::{Classes, MAX_CLASSES};
use crate::units::{format_size, parse_size};
use crate::{Error, Result};

/// Pins may take this much of the cache. The rest is for what guests read and write.
const MAX_PINNED_PERCENT: u64 = 90;

pub struct Cache {
    dir: PathBuf,
    shards: Arc<Shards>,
    adopter: Adopter,
    evictor: Evictor,
    pins: Mutex<Pins>,
    pub(crate) classes: RwLock<Classes>,
    /// The devices whose lines the last daemon has left, by owner.
    inherited: Mutex<BTreeMap<u64, DeviceVersion>>,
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
    /// empty. It reads no index, so another daemon may still be using the cache.
    pub fn open(files: &dyn Files, dir: &Path, limit_bytes: u64, line_bytes: u64) -> Result<Self> {
        let shards = Shards::open(files, dir, limit_bytes, line_bytes).map_err(Error::file(dir))?;
        let (shards, pins) = (Arc::new(shards), Pins::load(files, dir));
        pins.enforce(&shards);
        let cache = Self {
            dir: dir.into(),
            adopter: Adopter::new(shards.clone()),
            evictor: Evictor::new(shards.clone()),
            shards,
            pins: Mutex::new(pins),
            classes: RwLock::default(),
            inherited: Mutex::default(),
            holds: Arc::default(),
            limit_bytes,
            line_bytes,
        };
        cache.set_classes(classes::load(files, dir));
        Ok(cache)
    }

    /// Takes the cache over from the last daemon, which must have ended. Only the first call has
    /// an effect.
    pub(crate) fn start(&self, files: &Arc<dyn Files>) {
        if self.shards.segments.files.set(files.clone()).is_err() {
            return;
        }
        for (owner, Handover { version, digests }) in Handover::take_all(&**files, &self.dir) {
            if digests.len() == self.shards.len() {
                self.shards.iter().zip(digests).for_each(|(shard, it)| shard.expect(owner, it));
                self.inherited.lock().insert(owner, version);
            }
        }
    }

    /// Loads one more of the shards that no request has loaded. Once there is none left, it fits
    /// the cache to its size, and returns false.
    pub(crate) fn load_next(&self) -> bool {
        let next = self.shards.iter().find(|shard| !shard.is_loaded()).inspect(|it| it.load());
        if next.is_none() {
            self.evictor.drop_unused();
            self.balance();
        }
        next.is_some()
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

    /// It goes by the first bytes of the id alone, so a read may still miss. Soon after a restart
    /// it may wait for the SSD.
    pub(crate) fn contains(&self, id: &Hash) -> bool {
        self.shards.has_frame(id.prefix())
    }

    /// As [`Self::contains`], and marks the frame as recently used.
    pub(crate) fn touch(&self, id: &Hash) -> bool {
        (0..).map_while(|part| self.shards.touch(Key::of(id, part))).any(Line::ends_frame)
    }

    /// Whether it is known to have these bytes of the frame. It never waits for the SSD.
    pub(crate) fn has(&self, id: &Hash, bytes: Range<u64>) -> bool {
        self.shards.split(bytes).all(|piece| {
            let line = self.shards.peek(Key::of(id, piece.part), Wait::No);
            line.is_some_and(|line| page_mask(&piece.in_line) & !line.pages == 0)
        })
    }

    /// Fills `buffer` from byte `at` of the frame, and says whether it could.
    pub(crate) fn read(&self, id: &Hash, at: u64, buffer: &mut [u8], wait: Wait) -> bool {
        let mut pieces = self.shards.split(at..at + buffer.len() as u64);
        pieces.all(|piece| self.shards.read(id, &piece, &mut buffer[piece.among.clone()], wait))
    }

    /// Gives `found` the pages that `bytes` of the frame touch, in order, and marks them as recently
    /// used. It never waits for the SSD, and returns false unless it has found them all.
    pub(crate) fn locate(
        &self,
        id: &Hash,
        bytes: Range<u64>,
        found: &mut dyn FnMut(Run, Lease),
    ) -> bool {
        self.shards.split(bytes).all(|piece| self.shards.locate(id, piece, found))
    }

    /// Whether the pages that came with `lease` have stayed in their place. If not, what was read
    /// there may be another disk's bytes, whatever their CRC.
    pub(crate) fn is_current(&self, lease: &Lease) -> bool {
        self.shards.is_current(lease)
    }

    /// Inserts a frame of the store. It evicts if it has to, and may wait for the SSD.
    pub(crate) fn insert(&self, id: &Hash, pages: &[u8], place: Placement) {
        for piece in self.shards.split(0..pages.len() as u64).filter(|_| place.keep == Keep::Yes) {
            if self.shards.touch(Key::of(id, piece.part)).is_none() {
                let record = Record::new(*id, piece.part, place.class, place.owner);
                let record = Record { ends_frame: piece.among.end == pages.len(), ..record };
                self.insert_line(record, &piece, pages, place);
            }
        }
    }

    fn insert_line(&self, record: Record, piece: &Piece, pages: &[u8], place: Placement) {
        let (shard, pages) = (self.shards.home(&record.id), &pages[piece.among.clone()]);
        let insert =
            |evict| shard.insert(record, piece.in_line.start, pages, place.is_stream, evict);
        if self.may_evict() { self.evictor.with_room(insert) } else { _ = insert(Evict::Nothing) }
    }

    /// Whether it would now adopt a log's segment of which `live_bytes` are in frames.
    pub(crate) fn would_adopt(&self, file_bytes: u64, live_bytes: u64) -> bool {
        self.may_adopt() && self.adopter.wants(file_bytes, live_bytes)
    }

    /// Adopting takes room first and evicts later, so its class must be able to give room up.
    fn may_adopt(&self) -> bool {
        self.may_evict() && self.classes.read().all()[usize::from(ADOPTED_CLASS)].priority.is_some()
    }

    /// Caches committed `frames`, by adopting the `files` that hold them where that is worth it.
    /// `link` gives the file with that index another name, and `nonce` is random. The cache may
    /// then exceed its size until [`Self::balance`].
    pub(crate) fn adopt(
        &self,
        files: &[LogFile],
        mut frames: Vec<LoggedFrame>,
        nonce: u64,
        link: &dyn Fn(usize, &Path) -> io::Result<()>,
    ) {
        if self.may_adopt() {
            let _no_eviction = self.evictor.lock();
            frames = self.adopter.adopt(files, frames, nonce, link);
        }
        self.copy(files, &frames);
    }

    /// Caches `frames` by copying them out of `files`.
    pub(crate) fn copy(&self, files: &[LogFile], frames: &[LoggedFrame]) {
        for frames in frames.chunks(READS_AT_ONCE) {
            frames.iter().for_each(|frame| _ = frame.read(files, Wait::Later));
            for frame in frames {
                let place =
                    Placement { class: ADOPTED_CLASS, owner: frame.owner, ..Default::default() };
                let _ = frame.read(files, Wait::Yes).map(|it| self.insert(&frame.id, &it, place));
            }
        }
    }

    /// Offers it the files of segments that are evicted from now on.
    pub(crate) fn add_recycler(&self, recycler: Weak<dyn Recycler>) {
        self.evictor.add_recycler(recycler);
    }

    /// Evicts until the cache is within its size.
    pub(crate) fn balance(&self) {
        if self.may_evict() {
            self.evictor.balance();
        }
    }

    /// Replaces whole pages of a device's frame, from byte `at` on. Only one caller at a time may
    /// change or forget pages of a frame.
    pub(crate) fn change(&self, id: &Hash, at: u64, pages: &[u8], place: Placement) {
        let bytes = at..at + pages.len() as u64;
        if place.keep == Keep::No {
            return self.forget(id, bytes);
        }
        for piece in self.shards.split(bytes) {
            let record = Record::new(*id, piece.part, place.class, place.owner);
            let (record, keeps) =
                (Record { is_of_device: true, ..record }, place.keep == Keep::Yes);
            let needed = if keeps { u16::MAX } else { page_mask(&piece.in_line) };
            let own = &pages[piece.among.clone()];
            if !self.shards.home(id).change(record, needed, 0, piece.in_line.start, own) && keeps {
                self.insert_line(record, &piece, pages, place);
            }
        }
    }

    /// Drops the pages that these bytes of a device's frame touch.
    pub(crate) fn forget(&self, id: &Hash, bytes: Range<u64>) {
        for Piece { part, in_line, .. } in self.shards.split(bytes) {
            let pages = page_mask(&in_line);
            self.shards.home(id).change(Record::new(*id, part, 0, 0), pages, pages, 0, &[]);
        }
    }

    /// Drops all lines of a device.
    pub(crate) fn forget_owner(&self, owner: u64) {
        self.shards.iter().for_each(|shard| shard.forget_owner(owner));
    }

    /// Leaves a device's lines to the next daemon. They must not change from now on.
    pub(crate) fn hand_over(
        &self,
        files: &dyn Files,
        owner: u64,
        version: DeviceVersion,
    ) -> io::Result<()> {
        let digests = self.shards.iter().map(|shard| shard.digest(owner)).collect();
        Handover { version, digests }.save(files, &self.dir, owner)
    }

    /// Returns, once, the version of a device to which the last daemon's lines belong. Unless the
    /// device still is that version, the caller has to forget them.
    pub(crate) fn take_inherited(&self, owner: u64) -> Option<DeviceVersion> {
        self.inherited.lock().remove(&owner)
    }

    /// Adopted segments count in full. Soon after a restart, the figure is an estimate.
    pub fn usage(&self) -> CacheUsage {
        let Self { limit_bytes, line_bytes, .. } = *self;
        CacheUsage { limit_bytes, used_bytes: self.shards.used_bytes(), line_bytes }
    }

    /// As [`Self::usage`], but it waits until the whole index is loaded.
    pub fn exact_usage(&self) -> CacheUsage {
        self.shards.iter().for_each(Shard::load);
        self.usage()
    }

    /// Drops everything that is not pinned. It drops nothing while the cache has the only copy of a
    /// commit that the store has lost.
    pub fn prune(&self) {
        if self.may_evict() {
            // The lines go first, which makes room for the pinned ones in segments.
            self.shards.loaded().for_each(Shard::prune);
            self.evictor.prune();
        }
    }

    /// Gives half of the cache's space back to a full filesystem, and does not take it again soon.
    /// Pinned frames go too, because unsaved writes matter more.
    pub(crate) fn make_room(&self) {
        self.shards.iter().for_each(|shard| shard.space().stop_growing());
        if self.may_evict() {
            self.evictor.halve();
            self.shards.loaded().for_each(Shard::halve);
        }
    }

    pub fn classes(&self) -> Classes {
        self.classes.read().clone()
    }

    /// Replaces all IO classes, for a caller that stores them itself.
    pub fn set_classes(&self, classes: Classes) {
        let mut current = self.classes.write();
        let capacity = self.shards.shape.shard_lines;
        self.shards.iter().for_each(|shard| shard.space().lines.set_classes(&classes, capacity));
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

    /// Returns the bytes of each class, for one owner or for all. It may have to load shards.
    pub fn bytes_by_class(&self, owner: Option<u64>) -> [u64; MAX_CLASSES] {
        let mut bytes = [0; MAX_CLASSES];
        for shard in self.shards.loaded() {
            for group in shard.space().lines.groups.of(owner) {
                let class = usize::from(group.origin.class % TRANSIT);
                bytes[class] += u64::from(group.lines) * self.line_bytes;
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
