//! Appending: a batch of changes becomes one write of their payloads and one of their entries.

use std::io::{self, IoSlice};

use mica_block::Change;
use mica_format::segment::{
    ENTRY_PAGES, Entry, FIRST_BLOCK_AT, SEAL_POINTER_AT, SealPointer, SegmentHeader, pages_of,
};
use mica_format::{PAGE, PAGE_BYTES, crc32c, envelope, page_crcs};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::Log;
use super::index::LogExtent;
use super::segment::Segment;
use super::tail::{ActiveSegment, Spare, Tail, UsedSegment};
use crate::files::{is_full, lacks_descriptors};

static ZEROS: [u8; PAGE] = [0; PAGE];
/// A segment ends once its seal would be this long, which only entries without data bring about.
const MAX_SEAL_BYTES: usize = 1 << 20;
/// Any disk may hold this much, even when the others have used up the node's limit.
const GUARANTEED_BYTES: u64 = 64 << 10;
const GROUP_ENTRIES: usize = 32;
/// Writes of this length go past the page cache, once the log has `CACHED_BYTES` that are unsaved.
const LONG_WRITE_BYTES: u32 = 128 << 10;
const CACHED_BYTES: u64 = 64 << 20;

/// Why a change was not appended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    LogLimit,
    FilesystemFull,
    NoDescriptors,
    Paused,
    Failed,
}

/// Entries that go into one block, with payloads that follow each other.
#[derive(Default)]
struct Group<'a> {
    entries: SmallVec<[Entry; GROUP_ENTRIES]>,
    payloads: SmallVec<[IoSlice<'a>; GROUP_ENTRIES]>,
    payload_bytes: u32,
    /// How many changes end in this group.
    completes: usize,
}

impl Log {
    /// Appends `changes` in order. An error tells how many of them are done. The next one may be
    /// done in part.
    pub fn append(&self, changes: &[Change]) -> Result<(), (usize, Refusal)> {
        self.append_locked(&mut self.tail.lock(), changes, true)
    }

    pub fn append_past_limit(&self, changes: &[Change]) -> Result<(), (usize, Refusal)> {
        self.append_locked(&mut self.tail.lock(), changes, false)
    }

    pub(super) fn append_locked(
        &self,
        tail: &mut Tail,
        changes: &[Change],
        limited: bool,
    ) -> Result<(), (usize, Refusal)> {
        if tail.paused {
            return Err((0, Refusal::Paused));
        }
        let mut done = 0;
        let mut rest = changes.first().copied();
        while let Some(next) = rest {
            if self.failure().is_some() || self.is_disabled() {
                return Err((done, Refusal::Failed));
            }
            if limited && !self.has_room(tail, &next) {
                return Err((done, Refusal::LogLimit));
            }
            match self.append_group(tail, &mut rest, &changes[done + 1..]) {
                Ok(completed) => done += completed,
                Err(error) if lacks_descriptors(&error) => {
                    return Err((done, Refusal::NoDescriptors));
                }
                Err(error) if is_full(&error) => return Err((done, Refusal::FilesystemFull)),
                Err(error) => {
                    let cause = format!("a write to the SSD failed ({error})");
                    if self.options.is_optional
                        && !tail.may_have_unindexed_entries
                        && !self.is_dirty()
                    {
                        tracing::error!(
                            "going on without the log in {}: {cause}",
                            self.options.dir.display()
                        );
                        let _ = self.disabled_by.set(cause);
                    } else {
                        self.fail(cause);
                    }
                    return Err((done, Refusal::Failed));
                }
            }
        }
        Ok(())
    }

    fn has_room(&self, tail: &mut Tail, change: &Change) -> bool {
        let budget = self.options.budget();
        let index_may_grow = budget.index_may_grow(|| self.view.read().extents());
        if index_may_grow && budget.files_may_grow(|| tail.file_bytes()) {
            return true;
        }
        self.recycle_unflushed(tail);
        let needed =
            change.data.map_or(0, |_| change.len.min(ENTRY_PAGES * PAGE_BYTES)) + 2 * PAGE_BYTES;
        let active = tail.active.as_ref().map(|active| &tail.held[&active.slot]);
        let fits_active =
            active.is_some_and(|held| u64::from(held.end) + needed <= held.file_bytes);
        let active_is_ending =
            active.is_none_or(|held| u64::from(held.end) + needed > budget.segment_bytes().into());
        let in_own_files = fits_active || (active_is_ending && !tail.spare.is_empty());
        (in_own_files && index_may_grow) || tail.held_bytes() < GUARANTEED_BYTES
    }

    /// Writes as much of `next` and `later` as one block of entries can describe, and leaves in
    /// `next` what has to be written after that. Returns how many changes it completed.
    fn append_group<'a>(
        &self,
        tail: &mut Tail,
        next: &mut Option<Change<'a>>,
        later: &[Change<'a>],
    ) -> io::Result<usize> {
        let capacity = self.options.budget().segment_bytes();
        let has_space = |active: &ActiveSegment| {
            tail.held[&active.slot].end + 2 * PAGE as u32 <= capacity
                && active.entries.len() < MAX_SEAL_BYTES
        };
        if !tail.active.as_ref().is_some_and(has_space) {
            self.roll(tail)?;
        }
        let Tail {
            active: Some(active),
            held,
            last_sequence,
            may_have_unindexed_entries,
            observers,
            ..
        } = tail
        else {
            unreachable!("a roll leaves a active")
        };
        let held = held.get_mut(&active.slot).expect("the active segment is held");

        let first_bytes = next.map_or(0, |change| entry_bytes(&change));
        let open = active.block.filter(|(_, used)| used + first_bytes <= PAGE);
        let (block_at, block_used) = open.unwrap_or((held.end, 0));
        let payload_at = if open.is_some() { held.end } else { held.end + PAGE as u32 };
        let entries_from = active.entries.len();

        let mut group = Group::default();
        while let Some(change) = *next {
            let free_pages = u64::from(capacity - payload_at - group.payload_bytes) / PAGE_BYTES;
            let fits = block_used + active.entries.len() - entries_from + entry_bytes(&change)
                <= PAGE
                && (free_pages > 0 || change.data.is_none())
                && group.entries.len() < GROUP_ENTRIES
                && u64::from(group.payload_bytes) < ENTRY_PAGES * PAGE_BYTES;
            if !fits {
                break;
            }
            let (now, rest) = split_for_entry(change, free_pages);
            if now.len > 0 {
                let sequence = *last_sequence + 1 + group.entries.len() as u64;
                let at = now.data.map(|_| payload_at + group.payload_bytes);
                let entry = Entry {
                    sequence,
                    synced: held.synced,
                    offset: now.offset,
                    len: now.len,
                    payload_at: at,
                };
                let crcs = active.segment.record_crcs(at.unwrap_or(0), payload_crcs(&now));
                entry.encode(active.segment.nonce, crcs, &mut active.entries);
                group.push(entry, &now);
            }
            group.completes += usize::from(rest.len == 0);
            *next = if rest.len > 0 { Some(rest) } else { later.get(group.completes - 1).copied() };
        }
        if group.entries.is_empty() {
            return Ok(group.completes);
        }

        // The entries go last, so that a failed write leaves none behind. A new block is written
        // whole, or the kernel would read it first.
        let entries = &active.entries[entries_from..];
        let padding = if open.is_some() { &[][..] } else { &ZEROS[entries.len()..] };
        let file = &active.segment.file;
        let written = match observers.is_empty() && self.is_bulk(&group) {
            true => file.write_uncached(&mut group.payloads, payload_at.into()),
            false => file.write_at(&mut group.payloads, payload_at.into()),
        };
        let written = written.and_then(|()| {
            file.write_at(
                &mut [IoSlice::new(entries), IoSlice::new(padding)],
                u64::from(block_at) + block_used as u64,
            )
            .inspect_err(|_| *may_have_unindexed_entries = true)
        });
        if let Err(error) = written {
            active.entries.truncate(entries_from);
            return Err(error);
        }
        active.block = Some((block_at, block_used + entries.len()));
        held.end = payload_at + group.payload_bytes;
        *last_sequence += group.entries.len() as u64;
        held.last_sequence = *last_sequence;
        self.grow(held, held.end.into());
        let segment = active.segment.clone();
        self.publish(tail, &group.entries, &segment);
        Ok(group.completes)
    }

    /// Whether the group is part of a large amount of new data. The SSD then begins on it at once,
    /// and it pushes nothing else out of memory. Data that is overwritten again and again stays in
    /// memory, because most of it never has to reach the SSD.
    fn is_bulk(&self, group: &Group) -> bool {
        group.payload_bytes / group.entries.len() as u32 >= LONG_WRITE_BYTES && {
            let (view, Entry { offset, len, .. }) = (self.view.read(), group.entries[0]);
            view.active.index.unsaved_bytes() + view.frozen.index.unsaved_bytes() >= CACHED_BYTES
                && view.active.index.within(offset..offset + len).next().is_none()
        }
    }

    fn publish(&self, tail: &Tail, entries: &[Entry], segment: &std::sync::Arc<Segment>) {
        let was_clean = self.change_view(tail, |view| {
            for entry in entries {
                view.active.index.insert(
                    entry.offset,
                    LogExtent::of(entry, segment),
                    entry.sequence,
                );
            }
            view.active.since.is_none() && view.active.since.replace(Instant::now()).is_none()
        });
        for observer in &tail.observers {
            entries.iter().for_each(|it| observer.written(it.offset, LogExtent::of(it, segment)));
        }
        if was_clean {
            self.dirtied.notify_one();
            self.reclaimable.notify_one();
        }
    }

    /// Accounts for a file that now reaches at least to `end`.
    pub(super) fn grow(&self, held: &mut UsedSegment, end: u64) {
        if end > held.file_bytes {
            self.options.budget().held_bytes.change(held.file_bytes, end);
            held.file_bytes = end;
        }
    }

    /// Seals the active segment, and begins another.
    fn roll(&self, tail: &mut Tail) -> io::Result<()> {
        self.seal(tail);
        self.recycle_unflushed(tail);
        let spare = match tail.spare.pop() {
            Some(spare) => spare,
            None => self.new_file(tail)?,
        };
        let header = SegmentHeader {
            nonce: self.options.host.random(),
            first_sequence: tail.last_sequence + 1,
            created_ms: self.options.host.wall_ms(),
            disk: self.options.disk,
            epoch: self.options.epoch,
            base: tail.base,
        };
        let mut pages = envelope::seal(&header, "");
        pages.resize(FIRST_BLOCK_AT as usize, 0);
        if let Err(error) = spare.file.write(&pages, 0) {
            tail.spare.push(spare);
            return Err(error);
        }
        let budget = self.options.budget();
        let file_bytes = spare.file_bytes.max(FIRST_BLOCK_AT.into());
        budget.spare_bytes.change(spare.file_bytes, 0);
        budget.held_bytes.change(0, file_bytes);
        let segment = Segment::new(spare.file, header.nonce, budget.segment_bytes());
        let held = UsedSegment {
            segment: segment.clone(),
            file_bytes,
            end: FIRST_BLOCK_AT,
            first_sequence: header.first_sequence,
            last_sequence: tail.last_sequence,
            synced: tail.last_sequence,
            is_flushed: false,
            is_marked: false,
            recovered_to: None,
            is_stuck: false,
            pooled: None,
        };
        tail.held.insert(spare.slot, held);
        tail.active =
            Some(ActiveSegment { slot: spare.slot, segment, block: None, entries: Vec::new() });
        self.reclaimable.notify_one();
        budget.signal_pressure();
        Ok(())
    }

    fn new_file(&self, tail: &mut Tail) -> io::Result<Spare> {
        let slot = (0..)
            .find(|slot| !tail.taken_slots.contains(slot))
            .expect("there are fewer files than numbers");
        let file = self.options.files.open(&self.options.segment_path(slot))?;
        tail.taken_slots.insert(slot);
        tail.folder_is_synced = false;
        Ok(Spare { slot, file, file_bytes: 0 })
    }

    /// Ends the active segment with a copy of all its entries. A restart then need not search for
    /// them, and survives damage to the originals. A segment is valid without this seal.
    pub(super) fn seal(&self, tail: &mut Tail) {
        let Some(ActiveSegment { slot, segment, mut entries, .. }) = tail.active.take() else {
            return;
        };
        let held = tail.held.get_mut(&slot).expect("the active segment is held");
        let pointer = SealPointer { nonce: segment.nonce, at: held.end, len: entries.len() as u32 };
        let mut pointer_page = envelope::seal(&pointer, "");
        pointer_page.resize(PAGE, 0);
        entries.resize(entries.len().next_multiple_of(PAGE), 0);
        if segment.file.write(&entries, pointer.at.into()).is_ok() {
            self.grow(held, u64::from(pointer.at) + entries.len() as u64);
            if let Err(error) = segment.file.write(&pointer_page, SEAL_POINTER_AT) {
                tracing::debug!("a segment stays unsealed: {error}");
            }
        }
    }
}

impl<'a> Group<'a> {
    fn push(&mut self, entry: Entry, change: &Change<'a>) {
        self.entries.push(entry);
        let Some(data) = change.data else { return };
        let before = (change.offset % PAGE_BYTES) as usize;
        let after = entry.payload_pages() * PAGE - before - data.len();
        let parts = [&ZEROS[..before], data, &ZEROS[..after]];
        self.payloads.extend(parts.into_iter().filter(|part| !part.is_empty()).map(IoSlice::new));
        self.payload_bytes += (entry.payload_pages() * PAGE) as u32;
    }
}

/// Returns the most bytes that the next entry of `change` can take in a block.
fn entry_bytes(change: &Change) -> usize {
    let pages = change.data.map_or(0..0, |_| pages_of(change.offset..change.offset + change.len));
    Entry::encoded_bytes((pages.end - pages.start).min(ENTRY_PAGES) as usize)
}

fn split_for_entry(change: Change, free_pages: u64) -> (Change, Change) {
    let most = change.data.map_or(u64::MAX, |_| {
        free_pages.min(ENTRY_PAGES) * PAGE_BYTES - change.offset % PAGE_BYTES
    });
    change.split_at(change.len.min(most))
}

/// The CRC of each page of the payload, padding included.
fn payload_crcs<'a>(change: &Change<'a>) -> impl Iterator<Item = u32> + 'a {
    let (data, skip) = (change.data.unwrap_or_default(), (change.offset % PAGE_BYTES) as usize);
    let (first, rest) = data.split_at(data.len().min((PAGE - skip) % PAGE));
    let (whole, last) = rest.split_at(rest.len() / PAGE * PAGE);
    let padded = |bytes: &[u8], at: usize| {
        (!bytes.is_empty()).then(|| {
            let mut page = [0; PAGE];
            page[at..][..bytes.len()].copy_from_slice(bytes);
            crc32c(&page)
        })
    };
    padded(first, skip)
        .into_iter()
        .chain(change.crcs.iter().copied())
        .chain(page_crcs(&whole[change.crcs.len() * PAGE..]))
        .chain(padded(last, 0))
}
