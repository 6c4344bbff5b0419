//! Finding the pages that a disk's checkpoints have added to its source. It reads only the maps.

use mica_format::node::{Extent, Root};
use mica_format::record::Contents;
use mica_store::{Result, Subject};

use super::pages::PageSet;
use crate::services::Services;

const EXTENTS_AT_ONCE: usize = 1 << 14;

/// Returns the pages of `root` whose data is not that of the disk's source. A fork's first commit
/// has the source's root, whatever has become of the source since.
pub async fn own_pages(
    services: &Services,
    disk: &Subject,
    description: &Contents,
    root: &Root,
) -> Result<PageSet> {
    let source = match description.parent {
        Some(_) => services.store.first_commit(disk, description.uuid).await?.contents.root,
        None => Root::default(),
    };
    let (mut pages, mut from) = (PageSet::default(), 0);
    if root.layers == source.layers {
        return Ok(pages);
    }
    loop {
        let new = services.reader.extents(root, from..u64::MAX, EXTENTS_AT_ONCE).await?;
        let Some(end) = new.last().map(Extent::end) else { break };
        let old = services.reader.extents(&source, from..end, EXTENTS_AT_ONCE).await?;
        let end = old.get(EXTENTS_AT_ONCE - 1).map_or(end, Extent::end);
        for extent in new.iter().filter_map(|it| it.clip(from..end)) {
            add_difference(&mut pages, &extent, &old);
        }
        from = end;
    }
    Ok(pages)
}

fn add_difference(pages: &mut PageSet, new: &Extent, old: &[Extent]) {
    if new.data.is_none() {
        return;
    }
    pages.insert(new.start..new.end());
    let first = old.partition_point(|it| it.end() <= new.start);
    for old in old[first..].iter().map_while(|it| it.clip(new.start..new.end())) {
        if new.clip(old.start..old.end()) == Some(old) {
            pages.remove(old.start..old.end());
        }
    }
}
