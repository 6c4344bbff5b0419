//! Raw images into snapshots, and out again.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use mica_format::node::Root;
use mica_format::record::{Contents, Coverage};
use mica_format::{CHUNK_BYTES, CHUNK_PAGES, MAX_DISK_BYTES, Name, PAGE, PAGE_BYTES};
use mica_store::{Batch, Claim, Head, PackNumbers, Purpose, Store, Subject, Writer};

use crate::base::Base;
use crate::settings::check_size;
use crate::{Engine, Error, Result};

const CHUNKS_IN_FLIGHT: usize = 8;

/// A snapshot that is being written. Until it is finished, nobody sees it.
pub struct Import {
    store: Store,
    claim: Claim,
    contents: Contents,
    writer: Writer,
    /// Where `chunk` starts in the image.
    chunk_at: u64,
    chunk: Vec<u8>,
}

/// A snapshot's data as offsets and bytes, in order. What it leaves out is zeros.
pub struct Export {
    pub size_bytes: u64,
    pub data: BoxStream<'static, Result<(u64, Vec<u8>)>>,
}

impl Engine {
    pub async fn import(&self, name: &Name) -> Result<Import> {
        let store = self.store().clone();
        let claim =
            store.claim(&Subject::snapshot(name), self.holder(), Purpose::Create).await?.claim;
        let writer = Writer::new(
            &store,
            self.node.base.clone(),
            PackNumbers::new(claim.writer(), 0),
            Root::default(),
        );
        Ok(Import {
            store,
            claim,
            contents: self.new_contents(),
            writer,
            chunk_at: 0,
            chunk: Vec::new(),
        })
    }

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
                base.read(&root, std::slice::from_ref(&bytes), bytes.start, &mut buffer).await?;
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

impl Import {
    /// Offsets must rise. What is skipped is zeros.
    pub async fn write(&mut self, mut offset: u64, mut data: &[u8]) -> Result<()> {
        if offset < self.written_bytes()
            || offset.saturating_add(data.len() as u64) > MAX_DISK_BYTES
        {
            return Err(Error::Invalid(
                "an image's data must come in order, and end within 64 TiB.".into(),
            ));
        }
        while !data.is_empty() {
            if offset >= self.chunk_at + CHUNK_BYTES {
                self.end_chunk().await?;
                self.chunk_at = offset / CHUNK_BYTES * CHUNK_BYTES;
                self.chunk.reserve_exact(CHUNK_BYTES as usize);
            }
            self.chunk.resize((offset - self.chunk_at) as usize, 0);
            let (now, rest) =
                data.split_at(data.len().min(CHUNK_BYTES as usize - self.chunk.len()));
            self.chunk.extend_from_slice(now);
            (offset, data) = (offset + now.len() as u64, rest);
        }
        Ok(())
    }

    fn written_bytes(&self) -> u64 {
        self.chunk_at + self.chunk.len() as u64
    }

    async fn end_chunk(&mut self) -> Result<()> {
        let mut chunk = take(&mut self.chunk);
        chunk.resize(chunk.len().next_multiple_of(PAGE), 0);
        Ok(self.writer.add(Batch::chunk(self.chunk_at / PAGE_BYTES, chunk)).await?)
    }

    /// Commits the snapshot. A size that is no multiple of 512 is padded.
    pub async fn finish(mut self, size_bytes: u64) -> Result<Head> {
        let size_bytes = size_bytes.max(self.written_bytes());
        let last_chunk = self.end_chunk().await;
        let root = async { Ok(self.writer.finish(last_chunk.and(check_size(size_bytes))?).await?) };
        match root.await {
            Ok(root) => Ok(self
                .store
                .release(self.claim, Contents { root, ..self.contents }, Coverage::default())
                .await?),
            Err(error) => Err(self.claim.abandon(&self.store, error).await),
        }
    }

    /// Frees the name because of `error`, which it returns.
    pub async fn abandon<E>(self, error: E) -> E {
        drop(self.writer);
        self.claim.abandon(&self.store, error).await
    }
}
