//! Reading a whole snapshot, or what it has changed since another.

mod changes;
mod layout;
mod qcow2;

use std::ops::Range;
use std::sync::Arc;

pub use changes::Changes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
pub use layout::BackingFile;
use mica_format::node::Root;
use mica_format::{CHUNK_PAGES, PAGE_BYTES};

use crate::Result;
use crate::fetch::RootReader;
use crate::fetch::Window;

const CHUNKS_IN_FLIGHT: usize = 8;

/// A snapshot's data as offsets and bytes, in order. What it leaves out is zeros.
pub struct Export {
    pub size_bytes: u64,
    pub data: BoxStream<'static, Result<(u64, Vec<u8>)>>,
}

impl Export {
    pub(crate) fn of(reader: Arc<RootReader>, root: Root) -> Self {
        let (size_bytes, root) = (root.size_bytes, Arc::new(root));
        let (scan_reader, scan_root) = (reader.clone(), root.clone());
        let ranges = stream::try_unfold(0, move |page| {
            next_data(scan_reader.clone(), scan_root.clone(), page)
        });
        let read = move |bytes: Range<u64>| {
            let (reader, root) = (reader.clone(), root.clone());
            async move { Ok((bytes.start, read_range(&reader, &root, bytes).await?)) }
        };
        Self { size_bytes, data: ranges.map_ok(read).try_buffered(CHUNKS_IN_FLIGHT).boxed() }
    }
}

async fn read_range(reader: &RootReader, root: &Root, bytes: Range<u64>) -> Result<Vec<u8>> {
    let mut buffer = vec![0; (bytes.end - bytes.start) as usize];
    let ranges = std::slice::from_ref(&bytes);
    reader
        .read(root, ranges, bytes.start, &mut buffer, Window::default(), Default::default())
        .await?;
    Ok(buffer)
}

/// Returns the bytes from the first page with data at or after `page` to the end of its chunk, and
/// the page after them.
async fn next_data(
    reader: Arc<RootReader>,
    root: Arc<Root>,
    mut page: u64,
) -> Result<Option<(Range<u64>, u64)>> {
    let end_page = root.size_bytes.div_ceil(PAGE_BYTES);
    while let Some(extent) = reader.extents(&root, page..end_page, 1).await?.pop() {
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
