//! Finding the pages of a range of the disk on the SSD, without reading them.

use std::ops::Range;

use mica_format::PAGE_BYTES;
use smallvec::SmallVec;

use crate::Cache;
use crate::backing::Backing;
use crate::cache::Lease;
use crate::local::LocalDisk;
use crate::log::{LogExtent, Part};
use crate::pages::Run;

/// The pages between its runs are zeros.
#[derive(Default)]
pub struct Located {
    /// Each comes with its offset on the disk. They are in that order.
    pub runs: SmallVec<[(u64, Run); 1]>,
    /// These keep their segments from being used again.
    extents: SmallVec<[LogExtent; 1]>,
    leases: SmallVec<[Lease; 1]>,
}

impl Located {
    /// Adds the pages that `range` touches. It stops and returns false at one that the SSD lacks,
    /// or that would have to be put together from several places.
    pub fn add(&mut self, local: &LocalDisk, backing: &Backing, range: Range<u64>) -> bool {
        let (parts, root) = local.log.plan(range.clone(), usize::MAX);
        parts.into_iter().all(|Part { bytes, extent }| {
            if bytes.end < range.end && !bytes.end.is_multiple_of(PAGE_BYTES) {
                return false;
            }
            let Some(extent) = extent else {
                return backing.locate(&root, bytes, &mut |offset, run, lease| {
                    self.push(offset, run);
                    self.leases.push(lease);
                });
            };
            let offset = bytes.start - bytes.start % PAGE_BYTES;
            extent.run().into_iter().for_each(|run| self.push(offset, run));
            self.extents.push(extent);
            true
        })
    }

    fn push(&mut self, offset: u64, run: Run) {
        match self.runs.last_mut() {
            Some((start, last)) if *start + last.len() == offset && last.is_followed_by(&run) => {
                last.crcs.extend_from_slice(&run.crcs)
            }
            _ => self.runs.push((offset, run)),
        }
    }

    /// Whether the runs have held the same pages ever since they were found.
    pub fn is_current(&self, cache: &Cache) -> bool {
        self.leases.iter().all(|lease| cache.is_current(lease))
    }
}
