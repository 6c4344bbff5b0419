//! Reading a whole snapshot.

use std::ops::Range;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use mica_format::node::Root;
use mica_format::{CHUNK_PAGES, Name, PAGE_BYTES};
use mica_store::Subject;

use crate::base::Base;
use crate::base::window::Window;
use crate::{Engine, Result};

const CHUNKS_IN_FLIGHT: usize = 8;

/// A snapshot's data as offsets and bytes, in order. What it leaves out is zeros.
pub struct Export {
    pub size_bytes: u64,
    pub data: BoxStream<'static, Result<(u64, Vec<u8>)>>,
}

impl Engine {
    pub async fn export(&self, name: &Name) -> Result<Export> {
        let root =
            Arc::new(self.store().summary(&Subject::snapshot(name)).await?.head.contents.root);
        let (size_bytes, base) = (root.size_bytes, self.node.base.clone());
        let (scan_base, scan_root) = (base.clone(), root.clone());
        let ranges = stream::try_unfold(0, move |page| {
            next_data(scan_base.clone(), scan_root.clone(), page)
        });
        let read = move |bytes: Range<u64>| {
            let (base, root) = (base.clone(), root.clone());
            async move {
                let mut buffer = vec![0; (bytes.end - bytes.start) as usize];
                base.read(
                    &root,
                    std::slice::from_ref(&bytes),
                    bytes.start,
                    &mut buffer,
                    Window::default(),
                    Default::default(),
                )
                .await?;
                Ok((bytes.start, buffer))
            }
        };
        Ok(Export { size_bytes, data: ranges.map_ok(read).try_buffered(CHUNKS_IN_FLIGHT).boxed() })
    }
}

/// From the first page at or after `page` that the map has, to the end of its chunk.
async fn next_data(
    base: Arc<Base>,
    root: Arc<Root>,
    mut page: u64,
) -> Result<Option<(Range<u64>, u64)>> {
    let end_page = root.size_bytes.div_ceil(PAGE_BYTES);
    while let Some(extent) = base.extents(&root, page..end_page, 1).await?.pop() {
        if extent.data.is_some() {
            let next = (extent.start + 1).next_multiple_of(CHUNK_PAGES);
            return Ok(Some((
                extent.start * PAGE_BYTES..(next * PAGE_BYTES).min(root.size_bytes),
                next,
            )));
        }
        page = extent.end();
    }
    Ok(None)
}
