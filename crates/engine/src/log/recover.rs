//! Opening a log after a stop, a crash or a power cut.
//!
//! An entry at or below its segment's mark was synced: it is taken on trust, and damage to it
//! fails its reads. Any other entry may be torn, and counts only if its payload is whole.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mica_format::envelope::{self, Enveloped};
use mica_format::segment::{
    Entry, FIRST_BLOCK_AT, MAX_SEGMENT_BYTES, Mark, SEAL_POINTER_AT, SealPointer, SegmentHeader,
};
use mica_format::{PAGE, PAGE_BYTES};
use mica_store::Head;
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::LogExtent;
use super::index::Index;
use super::layer::BaseLayer;
use super::segment::Segment;
use super::shared::{Log, LogOptions, MARKS_FILE, SEGMENT_PREFIX};
use super::sync::mark_at;
use super::tail::{Slot, Tail, UsedSegment};
use super::view::{View, Writes};
use crate::files::{File, Wait};
use crate::pages::ReadFault;

/// This is far more than a log has, and little enough that the file of marks fits in memory.
pub(super) const MAX_SLOTS: u64 = 1 << 20;

pub(super) struct Found {
    pub held: UsedSegment,
    created_ms: u64,
    /// The entries that are not torn.
    pub entries: Vec<Entry>,
}

impl Log {
    /// Opens the log on top of `base`, which has the entries up to `covered`. If synced entries are
    /// gone, nobody knows which bytes they held, so the log opens as failed.
    ///
    /// A prepared commit covers the entries up to `prepared`. Some of those may have been torn and
    /// left no trace, and a new entry with one of their numbers would pass for saved.
    pub fn open(
        options: LogOptions,
        base: &Head,
        covered: u64,
        prepared: u64,
        layer: Option<BaseLayer>,
    ) -> io::Result<Arc<Self>> {
        // This comes first, so that the index tells the log's own segments from the layer's.
        let inherited = layer.as_ref().map(|it| it.layer.index().map(Index::fork)).transpose();
        let mut failure = inherited.as_ref().err().map(io::Error::to_string);
        let marks_file = options.files.open(&options.dir.join(MARKS_FILE))?;
        let marks: Vec<_> = marks_file
            .read_start(MAX_SLOTS * Mark::BYTES as u64)?
            .chunks(Mark::BYTES)
            .map(Mark::decode)
            .collect();
        let mut tail = Tail { last_sequence: covered.max(prepared), ..Tail::new(base.id, covered) };
        if let Some(BaseLayer { sequence, .. }) = layer {
            (tail.last_sequence, tail.synced) = (tail.last_sequence.max(sequence), sequence);
        }
        tail.layer = layer;
        let (mut found, mut empty) = (Vec::new(), Vec::new());
        for name in options.files.list(&options.dir)? {
            let Some(slot) =
                name.strip_prefix(SEGMENT_PREFIX).and_then(|slot| slot.parse::<Slot>().ok())
            else {
                continue;
            };
            tail.taken_slots.insert(slot);
            let (file, mark) =
                (options.files.open(&options.segment_path(slot))?, marks.get(slot as usize));
            let is_own = |it: &SegmentHeader| (it.disk, it.epoch) == (options.disk, options.epoch);
            match read_segment(file, is_own, mark.copied().flatten(), covered)? {
                Some(segment) => found.push((slot, segment)),
                None => empty.push(slot),
            }
        }
        let marks = (0..).zip(marks).filter_map(|(slot, mark)| Some((slot, mark?)));
        for (slot, mark) in marks.filter(|(_, mark)| mark.synced > covered) {
            let is_marked =
                |(at, it): &&(Slot, Found)| (*at, it.held.segment.nonce) == (slot, mark.nonce);
            let left = found.iter().find(is_marked).map(|(_, it)| it.held.last_sequence);
            if left.is_some_and(|last| last >= mark.synced) {
                continue;
            }
            if options.accepts_missing_entries {
                // What is left stays marked as synced, or damage to it would pass for a torn write.
                let lowered =
                    left.map_or([0; Mark::BYTES], |synced| Mark { synced, ..mark }.encode());
                marks_file.write(&lowered, mark_at(slot))?;
                marks_file.sync()?;
            } else {
                let path = options.segment_path(slot);
                failure
                    .get_or_insert(format!("flushed writes are missing from {}", path.display()));
            }
        }
        if failure.is_none() && !tail.taken_slots.is_empty() {
            // The last process may have cleared marks without getting to sync that.
            marks_file.sync()?;
            for slot in empty {
                options.files.remove(&options.segment_path(slot))?;
                tail.taken_slots.remove(&slot);
            }
        }

        let active = replay(&options, inherited.ok().flatten(), found, &mut tail, base.time_ms);
        options.budget().logs.change(0, 1);
        options.budget().held_bytes.change(0, tail.held_bytes());
        options.budget().extents.change(0, active.index.len());
        let view =
            View { active, frozen: Writes::default(), base: Arc::new(base.contents.root.clone()) };
        let (syncing, flushes, dirtied, reclaimable) = Default::default();
        let (tail, view) = (Mutex::new(tail), RwLock::new(view));
        let log = Self {
            options,
            marks: marks_file,
            is_closed: false.into(),
            syncing,
            tail,
            view,
            flushes,
            disabled_by: Default::default(),
            failure: OnceLock::new(),
            dirtied,
            reclaimable,
        };
        failure.into_iter().for_each(|cause| log.fail(cause));
        Ok(Arc::new(log))
    }
}

fn replay(
    options: &LogOptions,
    inherited: Option<Index>,
    mut found: Vec<(Slot, Found)>,
    tail: &mut Tail,
    base_ms: u64,
) -> Writes {
    found.sort_by_key(|(_, found)| found.held.first_sequence);
    let (mut writes, mut since) = (Vec::new(), None);
    for (slot, Found { mut held, created_ms, entries }) in found {
        held.pooled = options.pool.as_ref().and_then(|pool| pool.get(held.segment.nonce));
        if held.pooled.is_some() {
            held.file_bytes = 0;
        }
        for entry in entries.iter().filter(|entry| entry.sequence > tail.covered) {
            writes.push((entry.offset, LogExtent::of(entry, &held.segment), entry.sequence));
            since.get_or_insert_with(|| {
                let age = Duration::from_millis(
                    options.host.wall_ms().saturating_sub(created_ms.max(base_ms)),
                );
                Instant::now().checked_sub(age).unwrap_or_else(Instant::now)
            });
        }
        tail.last_sequence = tail.last_sequence.max(held.last_sequence);
        tail.held.insert(slot, held);
    }
    let Some(mut index) = inherited else { return Writes { index: Index::of(writes, 0), since } };
    writes
        .into_iter()
        .for_each(|(offset, extent, sequence)| index.insert(offset, extent, sequence));
    Writes { index, since: since.or(Some(Instant::now())) }
}

/// Returns `None` if the file is not a segment that `is_wanted`, as when its header never reached the
/// SSD.
pub(super) fn read_segment(
    file: Arc<dyn File>,
    is_wanted: impl Fn(&SegmentHeader) -> bool,
    mark: Option<Mark>,
    covered: u64,
) -> io::Result<Option<Found>> {
    let header = read_envelope::<SegmentHeader>(&*file, 0)?;
    let Some(header) = header.filter(|header| is_wanted(header) && header.first_sequence > 0)
    else {
        return Ok(None);
    };
    let file_bytes = file.size()?;
    let segment = Segment::new(file, header.nonce, MAX_SEGMENT_BYTES);
    let (mut entries, end) = match read_seal(&segment, &header, file_bytes)? {
        Some(sealed) => sealed,
        None => read_blocks(&segment, &header)?,
    };
    let before_first = header.first_sequence - 1;
    let last_sequence = before_first + entries.len() as u64;
    let marked =
        mark.filter(|mark| mark.nonce == header.nonce).map_or(before_first, |mark| mark.synced);
    let synced = entries.iter().map(|entry| entry.synced).fold(marked, u64::max);

    let mut torn = Vec::new();
    let mut payload = Vec::new();
    for entry in entries.iter().filter(|entry| entry.sequence > synced.max(covered)) {
        payload.resize(entry.payload_pages() * PAGE, 0);
        match segment.read(entry.payload_at.unwrap_or(0), &mut payload, Wait::Yes) {
            Ok(()) => {}
            Err(ReadFault::Io(error)) => return Err(error),
            Err(_) => torn.push(entry.sequence),
        }
    }
    entries.retain(|entry| torn.binary_search(&entry.sequence).is_err());
    let held = UsedSegment {
        segment,
        file_bytes,
        end,
        first_sequence: header.first_sequence,
        last_sequence,
        synced,
        is_flushed: true,
        is_marked: mark.is_some(),
        recovered_to: Some(torn.first().map_or(last_sequence, |first| first - 1)),
        is_stuck: false,
        pooled: None,
    };
    Ok(Some(Found { held, created_ms: header.created_ms, entries }))
}

/// Returns the entries in the seal and where the payloads end, if there is an intact seal.
fn read_seal(
    segment: &Segment,
    header: &SegmentHeader,
    file_bytes: u64,
) -> io::Result<Option<(Vec<Entry>, u32)>> {
    let fits = |seal: &SealPointer| {
        seal.len <= MAX_SEGMENT_BYTES && u64::from(seal.at) + u64::from(seal.len) <= file_bytes
    };
    let pointer = read_envelope::<SealPointer>(&*segment.file, SEAL_POINTER_AT)?;
    let Some(seal) = pointer
        .filter(|seal| seal.nonce == header.nonce && seal.at >= FIRST_BLOCK_AT && fits(seal))
    else {
        return Ok(None);
    };
    let mut bytes = vec![0; seal.len as usize];
    segment.file.read_at(&mut bytes, seal.at.into(), Wait::Yes)?;
    let mut entries = Vec::new();
    Ok(parse(&bytes, segment, header, &mut entries).is_empty().then_some((entries, seal.at)))
}

/// Follows the blocks of entries from the first, for as long as each continues the one before.
fn read_blocks(segment: &Segment, header: &SegmentHeader) -> io::Result<(Vec<Entry>, u32)> {
    let (mut entries, mut at) = (Vec::new(), FIRST_BLOCK_AT);
    while at < MAX_SEGMENT_BYTES
        && let Some(block) = read_page(&*segment.file, at.into())?
    {
        let known = entries.len();
        parse(&block, segment, header, &mut entries);
        if entries.len() == known {
            break;
        }
        let payload_pages: usize = entries[known..].iter().map(Entry::payload_pages).sum();
        at = at.saturating_add(((1 + payload_pages) * PAGE) as u32);
    }
    Ok((entries, at))
}

/// Appends the entries that continue `entries`, and returns the bytes that are left.
fn parse<'a>(
    mut bytes: &'a [u8],
    segment: &Segment,
    header: &SegmentHeader,
    entries: &mut Vec<Entry>,
) -> &'a [u8] {
    while let Some((entry, crcs)) =
        Entry::decode(&mut bytes, header.nonce, header.first_sequence + entries.len() as u64)
    {
        segment.record_crcs(entry.payload_at.unwrap_or(0), crcs).for_each(drop);
        entries.push(entry);
    }
    bytes
}

fn read_envelope<T: Enveloped>(file: &dyn File, at: u64) -> io::Result<Option<T>> {
    match read_page(file, at)?.map(|page| envelope::open(&page, "")) {
        Some(Ok((value, _))) => Ok(Some(value)),
        Some(Err(newer @ mica_format::Error::Newer(_))) => {
            Err(io::Error::other(format!("its log {newer}")))
        }
        Some(Err(_)) | None => Ok(None),
    }
}

/// Returns `None` past the end of the file. A page that the end cuts short is padded with zeros.
fn read_page(file: &dyn File, at: u64) -> io::Result<Option<Vec<u8>>> {
    let mut page = vec![0; PAGE];
    let len = file.size()?.saturating_sub(at).min(PAGE_BYTES) as usize;
    file.read_at(&mut page[..len], at, Wait::Yes)?;
    Ok((len > 0).then_some(page))
}
