//! Reads of data on the SSD that a front end carries out on its own thread.

use std::ops::Range;
use std::sync::Arc;

use mica_block::{PlannedRead, Transfer};
use mica_format::{FRAME_PAGES, PAGE, PAGE_BYTES, page_crcs};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::locate::Located;
use super::read::DiskReader;
use crate::pages::whole_pages;
use crate::stats::Operation;

/// A longer read would take too much of a ring for itself.
const MAX_BYTES: u64 = 4 << 20;

pub struct SsdRead {
    reader: Arc<DiskReader>,
    request: Range<u64>,
    located: Located,
    /// There is one for each run of `located`.
    transfers: SmallVec<[Transfer; 1]>,
    began: Instant,
}

impl SsdRead {
    /// Returns `None` unless the SSD has all of the request's data, in whole pages.
    pub fn plan(reader: &Arc<DiskReader>, request: Range<u64>) -> Option<Box<Self>> {
        let (began, pages) = (Instant::now(), whole_pages(&request));
        if request.is_empty() || request.end - request.start > MAX_BYTES {
            return None;
        }
        let (mut located, mut transfers, mut is_cold) =
            (Located::default(), SmallVec::new(), false);
        located.add(&reader.local, &reader.backing, request.clone()).then_some(())?;
        for (offset, run) in &located.runs {
            let target = run.file.read_target(run.bytes())?;
            let (start, descriptor) = ((offset - pages.start) as usize, target.descriptor);
            let into = start..start + run.crcs.len() * PAGE;
            transfers.push(Transfer { descriptor, at: run.at, into });
            is_cold |= target.is_cold;
        }
        reader.read_ahead.begin_read(&request, is_cold);
        Some(Box::new(Self { reader: reader.clone(), request, located, transfers, began }))
    }
}

impl PlannedRead for SsdRead {
    fn buffer_bytes(&self) -> usize {
        let pages = whole_pages(&self.request);
        (pages.end - pages.start) as usize
    }

    fn transfers(&self) -> &[Transfer] {
        &self.transfers
    }

    fn finish(self: Box<Self>, buffer: &mut [u8]) -> Option<Range<usize>> {
        let Self { reader, request, located, .. } = &*self;
        let mut filled_to = 0;
        for (Transfer { into, .. }, (_, run)) in self.transfers.iter().zip(&located.runs) {
            buffer[filled_to..into.start].fill(0);
            filled_to = into.end;
            let crcs: SmallVec<[u32; FRAME_PAGES]> = page_crcs(&buffer[into.clone()]).collect();
            (crcs == run.crcs).then_some(())?;
        }
        buffer[filled_to..].fill(0);
        located.is_current(&reader.local.services.cache).then_some(())?;
        reader.count_hit(request.clone());
        reader.local.counters.time(Operation::Read, self.began.elapsed());
        let skip = (request.start % PAGE_BYTES) as usize;
        Some(skip..skip + (request.end - request.start) as usize)
    }
}

impl Drop for SsdRead {
    fn drop(&mut self) {
        self.reader.read_ahead.end_read(&self.request);
    }
}
