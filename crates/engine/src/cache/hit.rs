//! A line that a lookup has found, and reading its pages.

use std::ops::Range;
use std::sync::Arc;

use mica_format::PAGE_BYTES;
use mica_format::segment::pages_of;

use super::record::{Place, Record};
use super::segments::Segments;
use super::table::Slot;
use crate::files::{File, Wait};
use crate::pages::{ReadFault, Run, read_checked, slice_of};

/// Names one use of a place in the cache.
#[derive(Clone, Copy)]
pub struct Lease {
    pub(super) shard: u32,
    pub(super) slot: Slot,
    pub(super) version: u32,
}

pub struct Hit<'a> {
    pub record: Record,
    pub lease: Lease,
    /// An ordinary line's pages are in this file, from `data_at` on.
    pub data: &'a Arc<dyn File>,
    pub data_at: u64,
    pub segments: &'a Segments,
}

/// Whether the second page comes right after the first, in one file.
pub fn is_next(one: &Place, other: &Place) -> bool {
    one.segment == other.segment && one.page.checked_add(1) == Some(other.page)
}

impl Hit<'_> {
    /// Gives `found` the pages that `bytes` of the line touch, in order. With each run comes its
    /// offset in the line.
    pub fn runs(
        &self,
        bytes: Range<u64>,
        wait: Wait,
        mut found: impl FnMut(u64, Run) -> Result<(), ReadFault>,
    ) -> Result<(), ReadFault> {
        let Range { start, end } = pages_of(bytes);
        let (mut page, end) = (start as usize, end as usize);
        let Some(places) = &self.record.places else {
            let (at, crcs) = (start * PAGE_BYTES, self.record.crcs[page..end].into());
            return found(at, Run { file: self.data.clone(), at: self.data_at + at, crcs });
        };
        for run in places.pages[page..end].chunk_by(is_next) {
            let segment = places.first_segment.saturating_add(run[0].segment.into());
            let file = self.segments.file(segment, places.nonce, wait)?;
            let at = u64::from(run[0].page) * PAGE_BYTES;
            let crcs = self.record.crcs[page..][..run.len()].into();
            found(page as u64 * PAGE_BYTES, Run { file, at, crcs })?;
            page += run.len();
        }
        Ok(())
    }

    /// Fills `buffer` from byte `at` of the line, and checks each page.
    pub fn read(&self, at: u64, buffer: &mut [u8], wait: Wait) -> Result<(), ReadFault> {
        let end = at + buffer.len() as u64;
        self.runs(at..end, wait, |run_at, run| {
            let bytes = at.max(run_at)..end.min(run_at + run.crcs.len() as u64 * PAGE_BYTES);
            let crc = |page: u64| run.crcs[(page - run.at / PAGE_BYTES) as usize];
            let into = slice_of(buffer, at, &bytes);
            read_checked(&*run.file, run.at + bytes.start - run_at, into, wait, crc)
        })
    }
}
