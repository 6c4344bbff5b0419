//! Two versions of a disk, and the ranges in which they differ.

use std::sync::Arc;

use mica_format::PAGE_BYTES;
use mica_format::node::Root;
use mica_store::map::{ChangedRange, Diff};

use crate::Result;
use crate::fetch::RootReader;

/// What a target has changed since its base. An empty base makes that all of its data.
pub struct Changes {
    pub(crate) reader: Arc<RootReader>,
    pub(crate) base: Root,
    pub(crate) target: Root,
}

impl Changes {
    pub fn size_bytes(&self) -> u64 {
        self.target.size_bytes
    }

    /// Returns a text that is different once the base or the target has other contents.
    pub fn version(&self) -> String {
        let describe = |root: &Root| {
            let tops = root.layers.iter().map(|layer| layer.top.id.prefix());
            format!("{:016x}", tops.fold(root.size_bytes, |sum, top| sum.rotate_left(7) ^ top))
        };
        describe(&self.base) + &describe(&self.target)
    }

    /// Returns up to `limit` ranges at or after `offset`, and where the next one starts, if any does.
    pub async fn page(
        &self,
        offset: u64,
        limit: usize,
    ) -> Result<(Vec<ChangedRange>, Option<u64>)> {
        let (mut diff, mut ranges) = (self.diff_from(offset), Vec::new());
        while let Some(mut range) = diff.next_range().await? {
            range.bytes.start = range.bytes.start.max(offset);
            if range.bytes.is_empty() {
                continue;
            }
            if ranges.len() == limit {
                return Ok((ranges, Some(range.bytes.start)));
            }
            ranges.push(range);
        }
        Ok((ranges, None))
    }

    pub(super) fn diff_from(&self, offset: u64) -> Diff<'_> {
        Diff::new(&*self.reader, &self.base, &self.target, offset / PAGE_BYTES)
    }
}
