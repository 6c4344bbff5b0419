//! Writing an image's bytes into a new snapshot.

mod base_index;

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;

use base_index::{BaseIndex, Difference};
use futures::future::BoxFuture;
use mica_format::node::Root;
use mica_format::record::{Contents, Coverage};
use mica_format::{CHUNK_BYTES, CHUNK_PAGES, MAX_DISK_BYTES, Name, PAGE, PAGE_BYTES};
use mica_store::{Batch, Claim, Head, Origin, PackNumbers, Subject, Writer};
use tokio::task::JoinHandle;

use crate::journal::Operation;
use crate::services::Services;
use crate::settings::check_size;
use crate::{Error, Result};

const CHUNKS_COMPARED_AT_ONCE: usize = 8;

/// An earlier snapshot, whose data need not be uploaded again.
pub struct ImportBase {
    pub snapshot: Name,
    /// Whether equal pages may lie at other offsets in it. Finding those downloads all of it.
    pub is_rearranged: bool,
}

/// A snapshot that is being written. Until it is finished, nobody sees it.
pub struct Import {
    operation: Operation,
    claim: Claim,
    contents: Contents,
    writer: Writer,
    /// Where `chunk` starts in the image.
    chunk_at: u64,
    chunk: Vec<u8>,
    /// With a base, the writer starts from that, and gets only the differences.
    base_index: Option<Arc<BaseIndex>>,
    comparing: VecDeque<JoinHandle<Result<Difference>>>,
    /// The first page that has not been compared.
    compared_to: u64,
}

impl Import {
    /// `base` comes with the contents and the commit of its snapshot. `contents` lack only the root.
    pub(crate) async fn begin(
        services: &Services,
        name: &Name,
        base: Option<(&ImportBase, Contents, Origin)>,
        contents: Contents,
        replace: bool,
    ) -> Result<Self> {
        let subject = Subject::snapshot(name);
        let operation = services.journal.begin_on(&subject).await;
        let store = operation.store.clone();
        let claimed = store.claim_to_publish(&subject, &services.holder, replace).await;
        let mut claim = claimed.map_err(|error| Error::of_publish(error, replace))?;
        let borrow = async {
            let Some((base, contents, origin)) = &base else { return Ok(None) };
            claim.protect_root(&store, contents, origin).await?;
            let base_index =
                BaseIndex::new(&store, &services.reader, contents.root.clone(), base.is_rearranged);
            Ok(Some(Arc::new(base_index.await?)))
        };
        let base_index = match borrow.await {
            Ok(base_index) => base_index,
            Err(error) => return Err(claim.abandon(&store, error).await),
        };
        let root = base.map_or_else(Root::default, |(_, contents, _)| contents.root);
        let writer =
            Writer::new(&store, services.reader.clone(), PackNumbers::new(claim.writer(), 0), root);
        let (chunk_at, chunk, comparing, compared_to) = Default::default();
        Ok(Self {
            operation,
            claim,
            contents,
            writer,
            chunk_at,
            chunk,
            base_index,
            comparing,
            compared_to,
        })
    }

    /// Offsets must rise. What is skipped is zeros.
    pub async fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        self.write_boxed(offset, data).await
    }

    /// The box keeps this code in this crate, which is optimised, and out of the daemon's.
    fn write_boxed<'a>(&'a mut self, offset: u64, data: &'a [u8]) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.append(offset, data))
    }

    async fn append(&mut self, mut offset: u64, mut data: &[u8]) -> Result<()> {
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
        let (mut chunk, first_page) = (take(&mut self.chunk), self.chunk_at / PAGE_BYTES);
        let Some(base_index) = self.base_index.clone() else {
            chunk.resize(chunk.len().next_multiple_of(PAGE), 0);
            return Ok(self.writer.add(Batch::chunk(first_page, chunk)).await?);
        };
        self.zero_up_to(first_page);
        self.compared_to = first_page + CHUNK_PAGES;
        chunk.resize(CHUNK_BYTES as usize, 0);
        self.comparing.push_back(tokio::spawn(base_index.compare(first_page, chunk)));
        self.add_differences(CHUNKS_COMPARED_AT_ONCE).await
    }

    /// Zeroes what the image skips, because the base may have data there.
    fn zero_up_to(&mut self, page: u64) {
        if self.compared_to < page {
            self.writer.zero(self.compared_to..page);
        }
    }

    async fn add_differences(&mut self, leave: usize) -> Result<()> {
        while self.comparing.len() > leave
            && let Some(comparing) = self.comparing.pop_front()
        {
            let Difference { new, moved } =
                comparing.await.expect("a comparison is never aborted")?;
            self.writer.map_extents(moved);
            self.writer.add(new).await?;
        }
        Ok(())
    }

    /// Commits the snapshot. A size that is no multiple of 512 is padded.
    pub async fn finish(mut self, size_bytes: u64) -> Result<Head> {
        let size_bytes = size_bytes.max(self.written_bytes());
        let written = self.write_the_rest().await.and(check_size(size_bytes));
        let root = async {
            let size_bytes = written?;
            Ok(Root { size_bytes, ..self.writer.finish_compacted(&Default::default()).await? })
        };
        match root.await {
            Ok(root) => {
                let contents = Contents { image: root.image(), root, ..self.contents };
                Ok(self.operation.store.release(self.claim, contents, Coverage::default()).await?)
            }
            Err(error) => Err(self.claim.abandon(&self.operation.store, error).await),
        }
    }

    async fn write_the_rest(&mut self) -> Result<()> {
        self.end_chunk().await?;
        if self.base_index.is_some() {
            self.zero_up_to(MAX_DISK_BYTES / PAGE_BYTES);
        }
        self.add_differences(0).await
    }

    /// Frees the name because of `error`, which it returns.
    pub async fn abandon<E>(self, error: E) -> E {
        drop(self.writer);
        self.claim.abandon(&self.operation.store, error).await
    }
}
