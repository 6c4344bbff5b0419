//! Putting uploaded frames into the cache: by a copy, or by leaving their pages in the log's files.

use std::collections::{HashMap, HashSet};
use std::io;
use std::mem::take;
use std::path::Path;
use std::sync::Arc;

use mica_format::{FRAME_PAGES, Hash, PAGE, PAGE_BYTES, is_zero, page_crcs};
use mica_store::{Batch, Commit};
use parking_lot::Mutex;

use crate::cache::{ADOPTED_CLASS, Keep, LogFile, LoggedFrame, Place, Recycler};
use crate::local::LocalDisk;
use crate::log::{Frozen, FrozenSegment, Log, Part};
use crate::services::Services;
use crate::stats::Count;

/// The segments of one freeze, some of which the cache will adopt once they are committed.
pub struct Adoption {
    segments: Vec<FrozenSegment>,
    pub pending: Arc<PendingFrames>,
}

/// Collects the frames that wait for that commit, instead of being copied as they are encoded.
pub struct PendingFrames {
    /// These are in the order of the segments.
    files: Vec<LogFile>,
    index_by_nonce: HashMap<u64, u16>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// The places of the frames that are about to be encoded, by their first page.
    places: HashMap<u64, Vec<Place>>,
    frames: Vec<LoggedFrame>,
    ids: HashSet<Hash>,
}

/// Returns an observer that caches each frame. The first page of a frame decides where.
pub fn cache_frames(
    local: &Arc<LocalDisk>,
    pending: Option<Arc<PendingFrames>>,
) -> impl Fn(u64, &Hash, &[u8]) + use<> {
    let (local, root) = (Arc::downgrade(local), local.head().contents.root);
    move |page, id, pages| {
        let Some(local) = local.upgrade() else { return };
        let (offset, len, cache) = (page * PAGE_BYTES, pages.len() as u64, &local.services.cache);
        let mut place = local.cache_policy.place_written(&(offset..offset + len));
        local.counters.add(place.class, Count::BackingWrittenBytes, len);
        if place.keep == Keep::IfCached && local.services.reader.is_cached(&root, page) {
            place.keep = Keep::Yes;
        }
        let places = pending.as_ref().and_then(|it| it.take_places(page, pages.len() / PAGE));
        let may_wait = place.keep == Keep::Yes && place.class == ADOPTED_CLASS;
        match pending.as_ref().zip(places).filter(|_| may_wait && !cache.contains(id)) {
            Some((pending, places)) => {
                let (crcs, places) = (page_crcs(pages).collect(), places.into_iter().collect());
                pending.add_frame(LoggedFrame { id: *id, owner: place.owner, crcs, places });
            }
            None => cache.insert(id, pages, place),
        }
    }
}

impl PendingFrames {
    /// Records where the pages of `batch` are. `parts` cover them exactly, in order.
    pub fn add_batch(&self, batch: &Batch, parts: &[Part]) {
        let place_of = |page: u64| {
            let start = page * PAGE_BYTES;
            let part = parts.get(parts.partition_point(|part| part.bytes.end <= start))?;
            let extent = part.extent.as_ref().filter(|_| start + PAGE_BYTES <= part.bytes.end)?;
            let (nonce, page) = extent.page_at(start.checked_sub(part.bytes.start)?)?;
            Some(Place { segment: *self.index_by_nonce.get(&nonce)?, page })
        };
        // Frames are made of the pages that are left without those of zeros.
        let pages = batch.pages.iter().zip(batch.data.chunks(PAGE));
        let stored: Vec<_> = pages
            .filter(|&(&(_, lost_sectors), data)| lost_sectors != 0 || !is_zero(data))
            .map(|(&(page, lost_sectors), _)| (page, place_of(page).filter(|_| lost_sectors == 0)))
            .collect();
        let progress = &mut self.progress.lock();
        for frame in stored.chunks(FRAME_PAGES) {
            let places: Option<Vec<_>> = frame.iter().map(|(_, place)| *place).collect();
            let is_offered = |place: &Place| self.files[usize::from(place.segment)].is_offered;
            progress
                .places
                .extend(places.filter(|it| it.iter().any(is_offered)).map(|it| (frame[0].0, it)));
        }
    }

    fn take_places(&self, first_page: u64, pages: usize) -> Option<Vec<Place>> {
        self.progress.lock().places.remove(&first_page).filter(|places| places.len() == pages)
    }

    fn add_frame(&self, frame: LoggedFrame) {
        let mut progress = self.progress.lock();
        if progress.ids.insert(frame.id) {
            progress.frames.push(frame);
        }
    }

    fn take_frames(&self) -> Vec<LoggedFrame> {
        take(&mut self.progress.lock().frames)
    }
}

impl Adoption {
    /// Returns `None` if the cache wants none of the segments.
    pub fn plan(local: &LocalDisk, frozen: &Frozen) -> Option<Self> {
        let (segments, cache) = (frozen.segments(), &local.services.cache);
        let file = |it: &FrozenSegment| LogFile {
            file: it.file(),
            bytes: it.file_bytes,
            is_offered: it.can_be_shared && cache.would_adopt(it.file_bytes, it.live_bytes),
        };
        let files: Vec<_> = segments.iter().map(file).collect();
        files.iter().any(|file| file.is_offered).then(|| {
            let index_by_nonce =
                segments.iter().map(FrozenSegment::nonce).zip(0..=u16::MAX).collect();
            let pending =
                Arc::new(PendingFrames { files, index_by_nonce, progress: Mutex::default() });
            Self { segments, pending }
        })
    }

    /// Caches the frames, and then releases the log, so that no read misses in between. The files
    /// that the cache evicts for them go to the log.
    pub async fn finish(self, local: &LocalDisk, commit: Commit) {
        let (cache, log) = (local.services.cache.clone(), local.log.clone());
        let nonce = local.services.store.host().random();
        let adopt = move || {
            let link = |index: usize, to: &Path| log.share(&self.segments[index], &commit, to);
            cache.adopt(&self.pending.files, self.pending.take_frames(), nonce, &link);
            drop(self);
            commit
        };
        local.log.release(&local.services.blocking(adopt).await);

        let (cache, log) = (local.services.cache.clone(), local.log.clone());
        let balance = move || {
            log.drop_released();
            cache.add_recycler(Arc::<Log>::downgrade(&log));
            cache.balance();
        };
        local.services.blocking(balance).await;
    }

    /// Copies the frames after a failed commit, which a later attempt may still finish.
    pub async fn give_up(self, services: &Services) {
        let cache = services.cache.clone();
        let copy = move || {
            cache.copy(&self.pending.files, &self.pending.take_frames());
            drop(self);
        };
        services.blocking(copy).await;
    }
}

impl Recycler for Log {
    fn wants(&self, file_bytes: u64) -> bool {
        self.wants_spare(file_bytes)
    }

    fn take(&self, from: &Path, file_bytes: u64) -> io::Result<()> {
        self.take_spare(from, file_bytes)
    }
}
