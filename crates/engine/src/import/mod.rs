//! An image's bytes into a new snapshot.

mod likeness;

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;

use likeness::{Difference, Likeness};
use mica_format::node::Root;
use mica_format::record::{Contents, Coverage};
use mica_format::{CHUNK_BYTES, CHUNK_PAGES, MAX_DISK_BYTES, Name, PAGE, PAGE_BYTES};
use mica_store::{Batch, Claim, Head, PackNumbers, Purpose, Subject, Writer};
use tokio::task::JoinHandle;

use crate::catalog::despite_collection;
use crate::journal::Operation;
use crate::settings::check_size;
use crate::{Engine, Error, Result, Source};

const CHUNKS_COMPARED_AT_ONCE: usize = 8;

/// An earlier snapshot, whose data need not be uploaded again.
pub struct ImportBase {
    pub snapshot: Name,
    /// Equal pages may lie elsewhere in it. Finding those takes a download of all of it.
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
    likeness: Option<Arc<Likeness>>,
    comparing: VecDeque<JoinHandle<Result<Difference>>>,
    /// The first page that has not been compared.
    compared_to: u64,
}

impl Engine {
    pub async fn import(&self, name: &Name, base: Option<&ImportBase>) -> Result<Import> {
        let source = base.map(|base| Source::Snapshot(base.snapshot.clone()));
        let found = match &source {
            Some(source) => Some(despite_collection(|| self.resolve(source)).await?),
            None => None,
        };
        let subject = Subject::snapshot(name);
        let operation = self.node.journal.begin_on(&subject).await;
        let store = operation.store.clone();
        let mut claim = store.claim(&subject, self.holder(), Purpose::Create).await?.claim;
        let borrow = async {
            let Some(((contents, Some(origin)), base)) = found.as_ref().zip(base) else {
                return Ok(None);
            };
            claim.borrow(&store, contents, origin).await?;
            let likeness =
                Likeness::new(&store, &self.node.base, contents.root.clone(), base.is_rearranged);
            Ok(Some(Arc::new(likeness.await?)))
        };
        let likeness = match borrow.await {
            Ok(likeness) => likeness,
            Err(error) => return Err(claim.abandon(&store, error).await),
        };
        let root = found.map_or_else(Root::default, |(contents, _)| contents.root);
        let writer =
            Writer::new(&store, self.node.base.clone(), PackNumbers::new(claim.writer(), 0), root);
        let (chunk_at, chunk, comparing, compared_to) = Default::default();
        Ok(Import {
            operation,
            claim,
            contents: self.new_contents(),
            writer,
            chunk_at,
            chunk,
            likeness,
            comparing,
            compared_to,
        })
    }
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
        let (mut chunk, first_page) = (take(&mut self.chunk), self.chunk_at / PAGE_BYTES);
        let Some(likeness) = self.likeness.clone() else {
            chunk.resize(chunk.len().next_multiple_of(PAGE), 0);
            return Ok(self.writer.add(Batch::chunk(first_page, chunk)).await?);
        };
        self.zero_up_to(first_page);
        self.compared_to = first_page + CHUNK_PAGES;
        chunk.resize(CHUNK_BYTES as usize, 0);
        self.comparing.push_back(tokio::spawn(likeness.compare(first_page, chunk)));
        self.add_differences(CHUNKS_COMPARED_AT_ONCE).await
    }

    /// What the image skips, the base may have data in.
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
            self.writer.point(moved);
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
        if self.likeness.is_some() {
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
