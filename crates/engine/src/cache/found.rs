//! Telling where on a disk the pages belong that the cache has located.

use mica_format::PAGE_BYTES;

use super::Lease;
use crate::pages::Run;

/// Takes each run with the offset of its first page on the disk.
pub type FoundPages<'a> = dyn FnMut(u64, Run, Lease) + 'a;

/// Takes runs that follow each other on the disk, from the page that has byte `offset` on.
pub fn from_offset(offset: u64, found: &mut FoundPages) -> impl FnMut(Run, Lease) {
    let mut next = offset - offset % PAGE_BYTES;
    move |run, lease| {
        let offset = next;
        next += run.len();
        found(offset, run, lease);
    }
}
