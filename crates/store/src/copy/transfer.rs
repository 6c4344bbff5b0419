//! Bringing a root in the destination up to a root in the source.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::RemoteHandle;
use mica_format::copy::{PartialCopy, Span};
use mica_format::node::Root;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::frames::NodeCache;
use super::pages::PageReader;
use super::source_map::SourceMap;
use super::steps::{Step, Steps};
use crate::{Batch, Error, PackNumbers, Progress, Result, Store, Writer};

const DOWNLOADS_IN_FLIGHT: usize = 8;
/// Each takes about 4 MiB. Downloads that share a link end together. Those that are queued behind
/// them keep the link busy while the writer waits for the destination.
const BATCHES_AHEAD: usize = DOWNLOADS_IN_FLIGHT + 4;
/// A transfer pauses this often to have its progress saved, which idles the link for a moment.
const SAVE_EVERY: Duration = Duration::from_secs(30);

/// The two stores of a run, and what all of its transfers share.
pub struct Link {
    pub source: Store,
    pub destination: Store,
    pub source_nodes: Arc<NodeCache>,
    pub destination_nodes: Arc<NodeCache>,
    pub progress: Arc<Progress>,
}

/// Why [`Transfer::advance`] has returned. All that the new root needs is in the destination.
pub enum Advance {
    Done(Root),
    /// If the source has failed, the error comes with it, and the transfer cannot go on.
    Partial(PartialCopy, Option<Error>),
}

pub struct Transfer<'a> {
    link: &'a Link,
    start: &'a PartialCopy,
    target: &'a Root,
    packs: PackNumbers,
    steps: Steps<'a>,
    pages: PageReader,
    downloads: VecDeque<(Step, RemoteHandle<Result<Batch>>)>,
    slots: Arc<Semaphore>,
    /// The root in the destination. It equals the target in the pages before `done`.
    root: Root,
    done: u64,
}

impl<'a> Transfer<'a> {
    pub fn new(
        link: &'a Link,
        start: &'a PartialCopy,
        target: &'a Root,
        packs: PackNumbers,
    ) -> Self {
        let (steps, pages) = (Steps::new(&start.spans, target), PageReader::new(&link.source));
        let (downloads, root) = (VecDeque::new(), start.root.clone());
        let slots = Arc::new(Semaphore::new(DOWNLOADS_IN_FLIGHT));
        Self { link, start, target, packs, steps, pages, downloads, slots, root, done: 0 }
    }

    /// Copies for a while. Downloads go on in the background after it has returned.
    pub async fn advance(&mut self, map: &mut SourceMap) -> Result<Advance> {
        let Link { destination, destination_nodes, progress, .. } = self.link;
        let (packs, base) = (self.packs.clone(), self.root.clone());
        let mut writer = Writer::new(destination, destination_nodes.clone(), packs, base)
            .with_progress(progress.clone());
        let (began, mut is_done, mut failure) = (Instant::now(), false, None);
        while !is_done && failure.is_none() && began.elapsed() < SAVE_EVERY {
            match self.next_batch(map).await {
                Ok(Some((step, batch))) => {
                    step.zeros.into_iter().for_each(|pages| writer.zero(pages));
                    writer.add(batch).await?;
                    self.done = step.end;
                }
                Ok(None) => is_done = true,
                Err(error) if self.done == 0 => return Err(error),
                Err(error) => failure = Some(error),
            }
        }
        self.root = writer.finish(self.target.size_bytes).await?;
        map.wait_for_saves(0).await?;
        if is_done {
            return Ok(Advance::Done(self.root.clone()));
        }
        let rest = self.start.spans.iter().filter(|span| span.end > self.done).cloned();
        let spans = [Span { end: self.done, root: self.target.clone() }].into_iter().chain(rest);
        let partial =
            PartialCopy { root: self.root.clone(), spans: spans.collect(), ..*self.start };
        Ok(Advance::Partial(partial, failure))
    }

    async fn next_batch(&mut self, map: &mut SourceMap) -> Result<Option<(Step, Batch)>> {
        while self.downloads.len() < BATCHES_AHEAD
            && let Some(step) = self.steps.next(map).await?
        {
            let (read, slots) = (self.pages.read(&step.data, step.whole_chunk), self.slots.clone());
            let download = async move {
                let _slot = slots.acquire().await;
                read.await
            };
            let (download, batch) = download.remote_handle();
            tokio::spawn(download);
            self.downloads.push_back((step, batch));
        }
        let Some((step, batch)) = self.downloads.pop_front() else { return Ok(None) };
        Ok(Some((step, batch.await?)))
    }
}
