//! A device together with its pages in the cache.
//!
//! The cache has what the device has, for every page that is not locked.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use futures::future::try_join_all;
use mica_format::segment::pages_of;
use mica_format::{Hash, Name, PAGE_BYTES, SECTOR_BYTES};
use mica_store::host::{Host, Work};
use parking_lot::Mutex;

use super::fault::Fault;
use super::locks::{Lock, Locks};
use super::write_cache::WriteCache;
use crate::cache::{FRAME_BYTES, FoundPages, Keep, Placement, from_offset};
use crate::files::{Drive, Wait};
use crate::local::LocalDisk;
use crate::pages::slice_of;
use crate::state::DeviceState;
use crate::{Cache, Error, Result};

/// Misses that lie closer together are read as one.
const MAX_GAP_BYTES: u64 = 256 << 10;
/// Each request at the device takes a thread. A device that hangs holds no more than these.
const MAX_THREADS: usize = 64;

pub struct CachedDevice {
    pub size_bytes: u64,
    /// The sector size that guests see.
    pub sector_bytes: u64,
    pub can_discard: bool,
    pub write_cache: WriteCache,
    name: Name,
    path: String,
    /// Tells this attachment's pages in the cache from all others.
    owner: u64,
    /// This is `None` after a detach.
    drive: Mutex<Option<Arc<dyn Drive>>>,
    cache: Arc<Cache>,
    host: Arc<dyn Host>,
    locks: Arc<Locks>,
    /// This is held while the device's cache lines are changed.
    changing: Mutex<()>,
}

impl CachedDevice {
    /// It waits for the device. One that has grown is accepted only for a disk that `is_resumed`.
    pub fn open(local: &LocalDisk, state: &DeviceState, is_resumed: bool) -> Result<Arc<Self>> {
        let refused = |fault: Fault| fault.of(&local.name, &state.path);
        let drive = local.services.files.open_drive(state.path.as_ref());
        let drive = drive.map_err(|cause| refused(cause.into()))?;
        let (now, then) = (drive.size_bytes(), local.lifecycle.size_bytes());
        match is_resumed {
            _ if drive.is_read_only() && !state.read_only => return Err(refused(Fault::ReadOnly)),
            true if now < then => return Err(refused(Fault::Shrunk { now, then })),
            false if now != then => return Err(refused(Fault::Resized { now, then })),
            _ => {}
        }
        Ok(Arc::new(Self {
            size_bytes: then,
            sector_bytes: state.sector_bytes.unwrap_or(SECTOR_BYTES),
            can_discard: drive.can_discard(),
            write_cache: WriteCache::new(state.has_unreported_loss),
            name: local.name.clone(),
            path: state.path.clone(),
            owner: local.cache_policy.owner,
            drive: Mutex::new(Some(drive)),
            cache: local.services.cache.clone(),
            host: local.services.store.host().clone().limited_to(MAX_THREADS),
            locks: Arc::default(),
            changing: Mutex::default(),
        }))
    }

    pub fn error<F: Into<Fault>>(&self, cause: F) -> Error {
        cause.into().of(&self.name, &self.path)
    }

    pub fn drive(&self) -> io::Result<Arc<dyn Drive>> {
        self.drive.lock().clone().ok_or_else(|| io::Error::other("the disk is detached"))
    }

    /// Splits `bytes` by frame. Each item has the frame's id, its share of `bytes`, and where in
    /// the frame that starts.
    fn frames(&self, bytes: Range<u64>) -> impl Iterator<Item = (Hash, Range<u64>, u64)> {
        let numbers = if bytes.is_empty() {
            0..0
        } else {
            bytes.start / FRAME_BYTES..bytes.end.div_ceil(FRAME_BYTES)
        };
        numbers.map(move |number| {
            let mut id = [0; 32];
            // The first word spreads the frames over the shards.
            for (into, word) in
                id.chunks_mut(8).zip([self.owner.wrapping_add(number), self.owner, number])
            {
                into.copy_from_slice(&word.to_be_bytes());
            }
            let start = bytes.start.max(number * FRAME_BYTES);
            (Hash(id), start..bytes.end.min((number + 1) * FRAME_BYTES), start % FRAME_BYTES)
        })
    }

    /// Returns how many of `bytes` are cached. A frame's share counts only if all of it is.
    pub fn cached_bytes(&self, bytes: Range<u64>) -> u64 {
        let cached = |(id, bytes, at): (Hash, Range<u64>, u64)| {
            Some(bytes.end - bytes.start).filter(|len| self.cache.has(&id, at..at + len))
        };
        self.frames(bytes).filter_map(cached).sum()
    }

    pub fn read_cached(&self, offset: u64, buffer: &mut [u8], wait: Wait) -> bool {
        self.frames(offset..offset + buffer.len() as u64)
            .all(|(id, bytes, at)| self.cache.read(&id, at, slice_of(buffer, offset, &bytes), wait))
    }

    pub fn locate(&self, bytes: Range<u64>, found: &mut FoundPages) -> bool {
        self.frames(bytes).all(|(id, bytes, at)| {
            let in_frame = at..at + bytes.end - bytes.start;
            self.cache.locate(&id, in_frame, &mut from_offset(bytes.start, found))
        })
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

    /// Reads `ranges` of the disk into `buffer`, which starts at `offset`.
    pub async fn read_ranges(
        self: &Arc<Self>,
        ranges: &[Range<u64>],
        offset: u64,
        buffer: &mut [u8],
        place: Placement,
    ) -> io::Result<()> {
        let groups: Vec<_> = ranges.chunk_by(|a, b| b.start - a.end <= MAX_GAP_BYTES).collect();
        let mut reads = Vec::new();
        for group in &groups {
            reads.push(self.read_pages(group[0].start..group[group.len() - 1].end, place));
        }
        for (group, (start, mut pages)) in groups.into_iter().zip(try_join_all(reads).await?) {
            for range in group {
                slice_of(buffer, offset, range).copy_from_slice(slice_of(&mut pages, start, range));
            }
        }
        Ok(())
    }

    /// Returns where the whole pages around `bytes` start, and their data.
    async fn read_pages(
        self: &Arc<Self>,
        bytes: Range<u64>,
        place: Placement,
    ) -> io::Result<(u64, Vec<u8>)> {
        let pages = pages_of(bytes.clone());
        let (start, end) = (pages.start * PAGE_BYTES, pages.end * PAGE_BYTES);
        self.with_pages(&bytes, move |device, drive| {
            let mut pages = vec![0; (end - start) as usize];
            drive.read(&mut pages[..(end.min(device.size_bytes) - start) as usize], start)?;
            if place.keep == Keep::Yes {
                device.put_in_cache(start, &pages, place);
            }
            Ok((start, pages))
        })
        .await
    }

    /// The caller holds the lock on the pages. `written` has the ranges that are new, and where
    /// each goes in the cache.
    pub fn write(
        &self,
        drive: &dyn Drive,
        offset: u64,
        data: &[u8],
        written: &[(Range<u64>, Placement)],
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
            self.put_in_cache(
                start,
                &data[(start - offset) as usize..(end - offset) as usize],
                *place,
            );
            self.forget(end..bytes.end);
        }
        outcome
    }

    /// The caller holds the lock on the pages.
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

    fn put_in_cache(&self, offset: u64, pages: &[u8], place: Placement) {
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

    fn forget_all(&self) {
        let _alone = self.changing.lock();
        self.cache.forget_owner(self.owner);
    }

    /// Returns when all requests that have begun are over.
    pub async fn until_idle(&self) {
        self.lock_all().await;
    }

    pub async fn lock_all(&self) -> Lock {
        self.locks.lock(0..u64::MAX).await
    }

    /// Closes the device, so that others can use it, and drops its pages from the cache.
    pub async fn close(self: &Arc<Self>) {
        let close = |device: &Self, _: &dyn Drive| {
            device.drive.lock().take();
            device.forget_all();
            Ok(())
        };
        let _ = self.with_pages(&(0..self.size_bytes), close).await;
    }
}
