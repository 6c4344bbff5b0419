//! Adopting a log's segments after a commit, so that their pages need not be written again.
//!
//! The cache gives a segment a second name, and the log deletes its own as usual. A frame's pages
//! in segments that are not worth adopting are copied into a new segment.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use mica_format::segment::MAX_SEGMENT_BYTES;
use mica_format::{FRAME_PAGES, Hash, PAGE, PAGE_BYTES};
use smallvec::SmallVec;

use super::hit::is_next;
use super::lines::ADOPTED_CLASS;
use super::record::{Place, Places, Record};
use super::segments::SegmentName;
use super::shards::{Piece, Shards};
use super::table::Key;
use crate::files::{File, Wait};
use crate::pages::{ReadFault, read_checked};

/// A segment with this share of live pages is always worth adopting.
const DENSE_PERCENT: u64 = 75;
/// A sparser one wastes room, and costs the log a file whose blocks are written. That pays only in
/// a full cache, which has such a file to give back.
const SPARSE_PERCENT: u64 = 45;
const FULL_PERCENT: u64 = 90;
/// A segment is evicted whole, so it may be at most one in this many parts of the cache.
const MIN_SEGMENTS: u64 = 4;
/// The SSD is asked for this many frames or pages at once.
pub const READS_AT_ONCE: usize = 256;

/// A segment of a log.
pub struct LogFile {
    pub file: Arc<dyn File>,
    pub bytes: u64,
    /// Whether the log will write no more to it, and is willing to share it.
    pub is_offered: bool,
}

/// A frame whose pages are all in a log. Its places count the [`LogFile`]s that come with it.
pub struct LoggedFrame {
    pub id: Hash,
    pub owner: u64,
    pub crcs: SmallVec<[u32; FRAME_PAGES]>,
    pub places: SmallVec<[Place; FRAME_PAGES]>,
}

impl LoggedFrame {
    pub fn read(&self, files: &[LogFile], wait: Wait) -> Result<Vec<u8>, ReadFault> {
        let (mut pages, mut done) = (vec![0; self.places.len() * PAGE], 0);
        for run in self.places.chunk_by(is_next) {
            let (file, first) = (&files[usize::from(run[0].segment)].file, u64::from(run[0].page));
            let crc = |page: u64| self.crcs[done + (page - first) as usize];
            let into = &mut pages[done * PAGE..][..run.len() * PAGE];
            read_checked(&**file, first * PAGE_BYTES, into, wait, crc)?;
            done += run.len();
        }
        Ok(pages)
    }
}

/// Whether a file is worth adopting, for a cache of `capacity` bytes that holds `used`.
fn is_worth_adopting(file_bytes: u64, live_bytes: u64, used: u64, capacity: u64) -> bool {
    let is_full = (used + file_bytes) * 100 >= capacity * FULL_PERCENT;
    let percent = if is_full { SPARSE_PERCENT } else { DENSE_PERCENT };
    file_bytes * MIN_SEGMENTS <= capacity && live_bytes * 100 >= file_bytes * percent
}

pub struct Adopter {
    shards: Arc<Shards>,
    /// This is set if the logs are on another filesystem, or that has no hard links.
    cannot_link: AtomicBool,
}

impl Adopter {
    pub fn new(shards: Arc<Shards>) -> Self {
        Self { shards, cannot_link: false.into() }
    }

    pub fn wants(&self, file_bytes: u64, live_bytes: u64) -> bool {
        let shape = self.shards.shape;
        let capacity = shape.lines() * shape.line_bytes;
        !self.cannot_link.load(Relaxed)
            && self.shards[0].space().may_grow()
            && is_worth_adopting(file_bytes, live_bytes, self.shards.used_bytes(), capacity)
    }

    /// Adopts those `files` that are worth it, and returns the frames that are still to be cached.
    /// `link` gives the file with that index another name. No segment may be added or evicted
    /// meanwhile.
    pub fn adopt(
        &self,
        files: &[LogFile],
        frames: Vec<LoggedFrame>,
        nonce: u64,
        link: &dyn Fn(usize, &Path) -> io::Result<()>,
    ) -> Vec<LoggedFrame> {
        let segments = &self.shards.segments;
        // Places count the segments from this one, in 16 bits.
        let first = segments.next_number();
        let fits =
            files.len() < usize::from(u16::MAX) / 2 && first < u32::MAX - u32::from(u16::MAX);
        if !fits || segments.create_folder().is_err() {
            return frames;
        }
        let mut live_bytes = vec![0; files.len()];
        for place in frames.iter().flat_map(|frame| &frame.places) {
            live_bytes[usize::from(place.segment)] += PAGE_BYTES;
        }
        let adopt = |(index, LogFile { file, bytes, is_offered }): (usize, &LogFile)| {
            let name = SegmentName { number: segments.next_number(), nonce, bytes: *bytes };
            if !is_offered || !self.wants(*bytes, live_bytes[index]) {
                return None;
            }
            link(index, &segments.path(name)).inspect_err(|error| self.report(error)).ok()?;
            self.add(name, file.clone());
            Some((name.number - first) as u16)
        };
        let adopted: Vec<_> = files.iter().enumerate().map(adopt).collect();

        let is_adopted = |place: &Place| adopted[usize::from(place.segment)].is_some();
        let (mut kept, mut left): (Vec<_>, Vec<_>) =
            frames.into_iter().partition(|frame| frame.places.iter().any(is_adopted));
        let places = kept.iter().flat_map(|frame| &frame.places);
        let missing: Vec<_> = places.filter(|place| !is_adopted(place)).copied().collect();
        let mut copies = self
            .copy(files, &missing, first, nonce)
            .unwrap_or_else(|_| {
                left.extend(kept.extract_if(.., |frame| !frame.places.iter().all(is_adopted)));
                Vec::new()
            })
            .into_iter();
        for place in kept.iter_mut().flat_map(|frame| &mut frame.places) {
            *place = match adopted[usize::from(place.segment)] {
                Some(segment) => Place { segment, ..*place },
                None => copies.next().expect("each missing page has a copy"),
            };
        }
        self.insert_lines(&kept, first, nonce);
        left
    }

    fn report(&self, error: &io::Error) {
        use ErrorKind::{CrossesDevices, PermissionDenied, Unsupported};
        if matches!(error.kind(), CrossesDevices | PermissionDenied | Unsupported) {
            tracing::info!(
                "the cache copies committed data, since it cannot link to logs: {error}"
            );
            self.cannot_link.store(true, Relaxed);
        }
    }

    fn add(&self, name: SegmentName, file: Arc<dyn File>) {
        let Shards { segments, totals, shape, .. } = &*self.shards;
        segments.add(name, totals.now(), Some(file));
        totals.advance(name.bytes / shape.line_bytes);
    }

    /// Copies pages of `files` into new segments, and returns their places there.
    fn copy(
        &self,
        files: &[LogFile],
        pages: &[Place],
        first: u32,
        nonce: u64,
    ) -> io::Result<Vec<Place>> {
        let (segments, mut copies) = (&self.shards.segments, Vec::new());
        let largest = files.iter().map(|file| file.bytes).max().unwrap_or(0);
        let most_pages = largest.clamp(PAGE_BYTES, MAX_SEGMENT_BYTES.into()) / PAGE_BYTES;
        for pages in pages.chunks(most_pages as usize) {
            let number = segments.next_number();
            let name = SegmentName { number, nonce, bytes: pages.len() as u64 * PAGE_BYTES };
            let file = segments.create_folder()?.open(&segments.path(name))?;
            copy_pages(files, pages, &*file).inspect_err(|_| segments.delete(name))?;
            self.add(name, file);
            let segment = (number - first) as u16;
            copies.extend((0..pages.len() as u16).map(|page| Place { segment, page }));
        }
        Ok(copies)
    }

    /// The places of `frames` count the segments from `first`.
    fn insert_lines(&self, frames: &[LoggedFrame], first: u32, nonce: u64) {
        let pages_of = |piece: &Piece| piece.among.start / PAGE..piece.among.end / PAGE;
        let mut lines = Vec::new();
        for frame in frames {
            for piece in self.shards.split(0..frame.places.len() as u64 * PAGE_BYTES) {
                let oldest = frame.places[pages_of(&piece)].iter().map(|it| it.segment).min();
                lines.push((oldest.unwrap_or(0), frame, piece));
            }
        }
        lines.sort_by_key(|(oldest, ..)| *oldest);
        for (oldest, frame, piece) in lines {
            let mut places =
                Places { nonce, first_segment: first + u32::from(oldest), ..Places::default() };
            for (into, place) in places.pages.iter_mut().zip(&frame.places[pages_of(&piece)]) {
                *into = Place { segment: place.segment - oldest, ..*place };
            }
            let mut record = Record {
                ends_frame: pages_of(&piece).end == frame.places.len(),
                places: Some(places),
                ..Record::new(frame.id, piece.part, ADOPTED_CLASS, frame.owner)
            };
            record.add_pages(0, frame.crcs[pages_of(&piece)].iter().copied());
            if self.shards.touch(Key::of(&frame.id, piece.part)).is_none() {
                self.shards.home(&frame.id).insert_adopted(record);
            }
        }
    }
}

/// The pages are not checked here, since their CRCs stay the same.
fn copy_pages(files: &[LogFile], pages: &[Place], to: &dyn File) -> io::Result<()> {
    let mut buffer = vec![0; READS_AT_ONCE * PAGE];
    for (index, pages) in pages.chunks(READS_AT_ONCE).enumerate() {
        for wait in [Wait::Later, Wait::Yes] {
            for (place, into) in pages.iter().zip(buffer.chunks_mut(PAGE)) {
                let at = u64::from(place.page) * PAGE_BYTES;
                files[usize::from(place.segment)].file.read_at(into, at, wait)?;
            }
        }
        to.write(&buffer[..pages.len() * PAGE], (index * buffer.len()) as u64)?;
    }
    Ok(())
}

#[test]
fn half_empty_segment_is_worth_adopting_only_in_a_full_cache() {
    assert!(is_worth_adopting(100, 80, 0, 1000));
    assert!(!is_worth_adopting(100, 50, 0, 1000));
    assert!(is_worth_adopting(100, 50, 850, 1000));
    assert!(!is_worth_adopting(100, 40, 1000, 1000));
    assert!(!is_worth_adopting(300, 300, 0, 1000));
}
