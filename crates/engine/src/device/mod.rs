//! A slow local device as a disk's backing.
//!
//! What the cache has of a page is what the device has, except while that page is locked.

mod catalog;
pub mod fingerprint;
pub mod layout;
mod locks;
pub mod strokes;
mod write_cache;

use std::io;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use catalog::Catalog;
pub use catalog::Survivor;
use fingerprint::RegionData;
use locks::Locks;
use mica_format::segment::pages_of;
use mica_format::{Hash, Id, Name, PAGE_BYTES, SECTOR_BYTES};
use mica_store::host::{Host, Work};
use minicbor::{Decode, Encode};
use parking_lot::Mutex;
use write_cache::WriteCache;

use crate::base::part;
use crate::cache::{FRAME_BYTES, Keep, Place};
use crate::engine::Shared;
use crate::files::{Drive, Wait};
use crate::units::format_size;
use crate::{Cache, Error, FlushDone, IoError, Result};

/// What a disk notes of its device.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Identity {
    #[n(0)]
    pub path: String,
    /// While it is being cleaned: from before, and from after. With none, anything is accepted.
    #[n(1)]
    pub fingerprints: Vec<Vec<u32>>,
    #[cbor(n(2), default)]
    pub read_only: bool,
    /// The node that last opened it. A copy of that node's root has a log that may be stale.
    #[n(3)]
    pub node: Option<Id>,
    /// Whether the last round of cleaning left only what has rotted in the log.
    #[cbor(n(4), default)]
    pub has_rot: bool,
    /// Where the device's partitions and other volumes start. Their superblocks are fingerprinted.
    #[cbor(n(5), default)]
    pub volumes: Vec<u64>,
    /// Fingerprinted pages that the log would overwrite.
    #[cbor(n(6), default)]
    pub samples: Vec<u64>,
    /// Whether a failed flush may have lost writes, and no guest has been told yet.
    #[cbor(n(7), default)]
    pub has_unreported_loss: bool,
    /// The device's sector size when the disk was created. A disk that has none noted has 512.
    #[n(8)]
    pub sector_bytes: Option<u64>,
}

impl Identity {
    pub fn regions(&self, size_bytes: u64) -> Vec<Range<u64>> {
        fingerprint::regions(size_bytes, &self.volumes, &self.samples)
    }

    /// Whether the device and the log are taken as they are found.
    pub fn accepts_anything(&self) -> bool {
        self.fingerprints.is_empty()
    }
}

pub struct Device {
    pub path: String,
    pub size_bytes: u64,
    /// The sector size that guests see.
    pub sector_bytes: u64,
    pub can_discard: bool,
    /// Tells this attachment's pages in the cache from all others.
    pub owner: u64,
    /// `None` after a detach.
    drive: Mutex<Option<Arc<dyn Drive>>>,
    cache: Arc<Cache>,
    host: Arc<dyn Host>,
    locks: Arc<Locks>,
    /// Held while its lines are changed.
    changing: Mutex<()>,
    /// The regions that no write may reach past the log.
    pub fingerprinted: Mutex<Vec<Range<u64>>>,
    /// `None` unless the regions in the disk's state are known to hold this durably.
    pub region_data: Mutex<Option<RegionData>>,
    pub write_cache: WriteCache,
}

/// Says what to do about it.
pub fn refusal(name: &Name, path: &str, cause: io::Error) -> Error {
    let cause = match cause.kind() {
        io::ErrorKind::NotFound => "it is missing. Connect it, and try again.".into(),
        io::ErrorKind::ResourceBusy => {
            "it is mounted, or in use. Unmount it, or stop what holds it.".into()
        }
        _ => format!("{cause}."),
    };
    Error::Device { name: name.clone(), path: path.into(), cause, unsaved_bytes: 0 }
}

impl Device {
    /// It waits for the device. One that has grown is accepted only for a disk that `is_attached`.
    pub fn open(
        node: &Shared,
        name: &Name,
        identity: &Identity,
        size_bytes: u64,
        is_attached: bool,
    ) -> Result<Arc<Self>> {
        let Identity { path, read_only, .. } = identity;
        let refused = |cause| refusal(name, path, cause);
        let drive = node.files.open_drive(path.as_ref()).map_err(refused)?;
        if drive.is_read_only() && !read_only {
            return Err(refused(io::Error::other(
                "it is read-only. Make it writable, or attach the disk with --read-only",
            )));
        }
        if drive.size_bytes() < size_bytes || (drive.size_bytes() > size_bytes && !is_attached) {
            let remedy = if is_attached {
                "Connect the right one"
            } else {
                "If it is the right one, delete the disk and create it again"
            };
            let [now, then] = [drive.size_bytes(), size_bytes].map(format_size);
            return Err(refused(io::Error::other(format!(
                "it has {now}, and had {then}. {remedy}"
            ))));
        }
        let host = node.store.host().clone();
        Ok(Arc::new(Self {
            path: path.into(),
            size_bytes,
            sector_bytes: identity.sector_bytes.unwrap_or(SECTOR_BYTES),
            can_discard: drive.can_discard(),
            owner: host.random(),
            drive: Mutex::new(Some(drive)),
            cache: node.cache.clone(),
            host,
            locks: Arc::default(),
            changing: Mutex::default(),
            fingerprinted: Mutex::default(),
            region_data: Mutex::default(),
            write_cache: WriteCache::new(identity.has_unreported_loss),
        }))
    }

    pub fn drive(&self) -> io::Result<Arc<dyn Drive>> {
        self.drive.lock().clone().ok_or_else(|| io::Error::other("the disk is detached"))
    }

    /// The frames that `bytes` lie in, each with those bytes, and where they start in it.
    fn frames(&self, bytes: Range<u64>) -> impl Iterator<Item = (Hash, Range<u64>, u64)> {
        let numbers = if bytes.is_empty() {
            0..0
        } else {
            bytes.start / FRAME_BYTES..bytes.end.div_ceil(FRAME_BYTES)
        };
        numbers.map(move |number| {
            let mut id = [0; 32];
            // The first word spreads them over the shards.
            for (into, word) in
                id.chunks_mut(8).zip([self.owner.wrapping_add(number), self.owner, number])
            {
                into.copy_from_slice(&word.to_be_bytes());
            }
            let start = bytes.start.max(number * FRAME_BYTES);
            (Hash(id), start..bytes.end.min((number + 1) * FRAME_BYTES), start % FRAME_BYTES)
        })
    }

    /// How many of `bytes` are in frames of which the cache has all that they touch.
    pub fn cached_bytes(&self, bytes: Range<u64>) -> u64 {
        let cached = |(id, bytes, at): (Hash, Range<u64>, u64)| {
            Some(bytes.end - bytes.start).filter(|len| self.cache.has(&id, at..at + len))
        };
        self.frames(bytes).filter_map(cached).sum()
    }

    pub fn read_cached(&self, offset: u64, buffer: &mut [u8], wait: Wait) -> bool {
        self.frames(offset..offset + buffer.len() as u64)
            .all(|(id, bytes, at)| self.cache.read(&id, at, part(buffer, offset, &bytes), wait))
    }

    /// Runs `work` on another thread, alone on the pages that `bytes` touch. The lock lasts until
    /// it ends, even if the future is dropped.
    pub async fn with_pages<T: Send + 'static>(
        self: &Arc<Self>,
        bytes: &Range<u64>,
        work: impl FnOnce(&Self, &dyn Drive) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (lock, device) = (self.locks.lock(pages_of(bytes.clone())).await, self.clone());
        let run = move || {
            let _lock = lock;
            work(&device, &*device.drive()?)
        };
        self.host.run(Work::Blocking, run).await
    }

    /// Runs `work` on another thread, for a caller that changes no page.
    pub async fn with_drive<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &dyn Drive) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.with_pages(&(0..0), work).await
    }

    pub fn is_fingerprinted(&self, bytes: &Range<u64>) -> bool {
        self.fingerprinted.lock().iter().any(|it| it.start < bytes.end && bytes.start < it.end)
    }

    /// The start of `bytes`, up to where a fingerprinted region begins or ends.
    pub fn up_to_region_edge(&self, bytes: Range<u64>) -> Range<u64> {
        let regions = self.fingerprinted.lock();
        let edges = regions.iter().flat_map(|it| [it.start, it.end]);
        bytes.start..edges.filter(|&edge| edge > bytes.start).fold(bytes.end, u64::min)
    }

    /// The whole pages around `bytes`, and where they start.
    pub async fn read(
        self: &Arc<Self>,
        bytes: Range<u64>,
        place: Place,
    ) -> io::Result<(u64, Vec<u8>)> {
        let pages = pages_of(bytes.clone());
        let (start, end) = (pages.start * PAGE_BYTES, pages.end * PAGE_BYTES);
        self.with_pages(&bytes, move |device, drive| {
            let mut pages = vec![0; (end - start) as usize];
            drive.read(&mut pages[..(end.min(device.size_bytes) - start) as usize], start)?;
            if place.keep == Keep::Yes {
                device.remember(start, &pages, place);
            }
            Ok((start, pages))
        })
        .await
    }

    /// Under the lock. `written` has the ranges that are new, and where each goes in the cache.
    pub fn write(
        &self,
        drive: &dyn Drive,
        offset: u64,
        data: &[u8],
        written: &[(Range<u64>, Place)],
    ) -> io::Result<()> {
        let outcome = drive.write(data, offset);
        for (bytes, place) in written {
            let start = bytes.start.next_multiple_of(PAGE_BYTES).min(bytes.end);
            let end = if outcome.is_ok() {
                (bytes.end - bytes.end % PAGE_BYTES).max(start)
            } else {
                start
            };
            self.forget(bytes.start..start);
            self.remember(start, &data[(start - offset) as usize..(end - offset) as usize], *place);
            self.forget(end..bytes.end);
        }
        outcome
    }

    /// Under the lock.
    pub fn zero(&self, drive: &dyn Drive, bytes: Range<u64>) -> io::Result<()> {
        let outcome = drive.zero(bytes.clone());
        self.forget(bytes);
        outcome
    }

    /// The caller holds the lock on the pages.
    pub fn discard(&self, drive: &dyn Drive, bytes: Range<u64>) -> io::Result<()> {
        let outcome = drive.discard(bytes.clone());
        self.forget(bytes);
        outcome
    }

    fn remember(&self, offset: u64, pages: &[u8], place: Place) {
        for (id, bytes, at) in self.frames(offset..offset + pages.len() as u64) {
            let _alone = self.changing.lock();
            self.cache.change(
                &id,
                at,
                &pages[(bytes.start - offset) as usize..(bytes.end - offset) as usize],
                place,
            );
        }
    }

    fn forget(&self, bytes: Range<u64>) {
        for (id, bytes, at) in self.frames(bytes) {
            let _alone = self.changing.lock();
            self.cache.forget(&id, at..at + bytes.end - bytes.start);
        }
    }

    /// Makes the writes that have ended survive a power cut, unless an earlier flush lost them.
    pub async fn flush(self: &Arc<Self>) -> io::Result<()> {
        self.with_drive(|device, drive| {
            // After a failure the device may lack what the cache has.
            device.write_cache.flush(|| drive.sync().inspect_err(|_| device.forget_all()))
        })
        .await
    }

    /// Makes a guest's flush fail if an earlier flush may have lost the writes that it covers.
    pub fn reporting_loss(self: &Arc<Self>, done: FlushDone) -> FlushDone {
        let (device, flush) = (self.clone(), self.write_cache.begin_guest_flush());
        Box::new(move |outcome| match device.write_cache.end_guest_flush(flush) {
            true => done(Err(IoError::Failed)),
            false => done(outcome),
        })
    }

    fn forget_all(&self) {
        let _alone = self.changing.lock();
        self.cache.forget_owner(self.owner);
    }

    /// Returns when all requests that have begun are over.
    pub async fn settle(&self) {
        self.locks.lock(0..u64::MAX).await;
    }

    /// Leaves the device to others.
    pub async fn close(self: &Arc<Self>) {
        let close = |device: &Self, _: &dyn Drive| {
            device.drive.lock().take();
            device.forget_all();
            Ok(())
        };
        let _ = self.with_pages(&(0..self.size_bytes), close).await;
    }
}
