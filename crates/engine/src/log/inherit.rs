//! Giving an empty log the writes of another log on this node, without reading or copying them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use mica_block::Change;
use mica_format::segment::Mark;
use mica_store::Head;

use super::index::Index;
use super::shared::SEGMENT_PREFIX;
use super::sync::mark_at;
use super::tail::{Slot, UsedSegment};
use super::view::Writes;
use super::{Log, LogExtent, MARKS_FILE};
use crate::files::{Files, Wait};

/// What a log holds at one instant. The extents keep their segments from being reclaimed.
struct Contents {
    covered: u64,
    last_sequence: u64,
    extents: Index,
    /// The segments that the extents are in, each as a log would hold it that had recovered it.
    segments: Vec<(Slot, UsedSegment)>,
}

impl Log {
    /// Fills this log, which must be empty and unused, with all that the paused log `from` holds. It
    /// returns [`Self::covered`]. The writes are durable by then, so it waits for the SSD.
    pub fn inherit(&self, from: &Log) -> io::Result<u64> {
        from.seal_active();
        from.sync().map_err(|_| from.fault())?;
        let Contents { covered, last_sequence, extents, segments } = from.share_contents();
        let nonces: BTreeSet<_> = segments.iter().map(|(_, held)| held.segment.nonce).collect();
        if !extents.nonces().all(|nonce| nonces.contains(&nonce)) {
            return Err(io::Error::other("the log shares writes with an ephemeral snapshot"));
        }
        {
            let mut tail = self.tail.lock();
            (tail.covered, tail.last_frozen) = (covered, covered);
            (tail.last_sequence, tail.synced) = (covered, covered);
        }
        // Recovery ignores a segment that has another epoch.
        let linked = match self.options.epoch == from.options.epoch {
            true => self.link_segments(from, segments)?,
            false => None,
        };
        match linked {
            Some(segments) => {
                self.adopt(segments, &extents, last_sequence, from.unsaved().since);
            }
            None => self.append_extents(&extents)?,
        }
        Ok(covered)
    }

    /// Puts another root under the log.
    pub fn rebase(&self, head: &Head) {
        let mut tail = self.tail.lock();
        tail.base = head.id;
        self.change_view(&tail, |view| view.base = Arc::new(head.contents.root.clone()));
    }

    fn fault(&self) -> io::Error {
        io::Error::other(self.failure().unwrap_or("there is no room for the log"))
    }

    /// The log never writes to these segments again, even if it goes on.
    fn share_contents(&self) -> Contents {
        let mut tail = self.tail.lock();
        let extents = Index::merged(self.view.read().share());
        let in_use = tail.held.iter().filter(|(_, held)| held.live_bytes() > 0);
        let as_recovered = |(&slot, held): (&Slot, &UsedSegment)| {
            let recovered = UsedSegment {
                segment: held.segment.clone(),
                pooled: None,
                synced: held.last_sequence,
                is_flushed: true,
                is_marked: true,
                recovered_to: Some(held.recovered_to.unwrap_or(held.last_sequence)),
                ..*held
            };
            (slot, recovered)
        };
        let segments: Vec<_> = in_use.map(as_recovered).collect();
        tail.shared.extend(segments.iter().map(|(slot, _)| slot));
        Contents { covered: tail.covered, last_sequence: tail.last_sequence, extents, segments }
    }

    /// Gives each segment a name and a mark here. It returns `None` if there are no hard links.
    fn link_segments(
        &self,
        from: &Log,
        mut segments: Vec<(Slot, UsedSegment)>,
    ) -> io::Result<Option<Vec<(Slot, UsedSegment)>>> {
        let files = &self.options.files;
        for (new_slot, (slot, held)) in (0..).zip(&mut segments) {
            let path = self.options.segment_path(new_slot);
            match files.link(&from.options.segment_path(*slot), &path) {
                Err(_) if new_slot == 0 => return Ok(None),
                linked => linked?,
            }
            (*slot, held.segment) = (new_slot, held.segment.copy(files.open(&path)?));
            held.file_bytes = held.segment.file.size()?;
            let synced = held.recovered_to.unwrap_or(held.last_sequence);
            self.marks
                .write(&Mark { nonce: held.segment.nonce, synced }.encode(), mark_at(*slot))?;
        }
        self.marks.sync()?;
        files.sync_dir(&self.options.dir).map(|()| Some(segments))
    }

    fn adopt(
        &self,
        segments: Vec<(Slot, UsedSegment)>,
        extents: &Index,
        last_sequence: u64,
        since: Option<tokio::time::Instant>,
    ) {
        let by_nonce: BTreeMap<_, _> =
            segments.iter().map(|(_, held)| (held.segment.nonce, &held.segment)).collect();
        let own = extents.iter().map(|(offset, extent)| {
            (*offset, LogExtent { segment: by_nonce[&extent.segment.nonce].clone(), ..*extent })
        });
        let index = Index::of_sorted(own, 0);
        let mut tail = self.tail.lock();
        tail.taken_slots.extend(segments.iter().map(|(slot, _)| slot));
        tail.held.extend(segments);
        (tail.last_sequence, tail.synced) = (last_sequence, last_sequence);
        self.options.budget().held_bytes.change(0, tail.held_bytes());
        self.change_view(&tail, |view| view.active = Writes { index, since });
        self.reclaimable.notify_one();
    }

    fn append_extents(&self, extents: &Index) -> io::Result<()> {
        let mut data = Vec::new();
        for (offset, extent) in extents.iter() {
            let change = if extent.is_zeros() {
                Change::zero(*offset, extent.len)
            } else {
                data.resize(extent.len as usize, 0);
                extent.read(&mut data, Wait::Yes).map_err(|it| io::Error::other(it.to_string()))?;
                Change::write(*offset, &data)
            };
            self.append_past_limit(&[change]).map_err(|_| self.fault())?;
        }
        self.sync().map_err(|_| self.fault())
    }
}

/// Durably deletes what an interrupted [`Log::inherit`] may have left in `dir`.
pub fn erase_files(files: &dyn Files, dir: &Path) -> io::Result<()> {
    let is_of_log = |name: &String| name.starts_with(SEGMENT_PREFIX) || name == MARKS_FILE;
    let mut names = files.list(dir)?.into_iter().filter(is_of_log);
    names.try_for_each(|name| files.remove(&dir.join(name)))?;
    files.sync_dir(dir)
}
