//! Cutting the changed pages into batches for the writer.

use std::mem::take;
use std::ops::Range;

use mica_format::CHUNK_PAGES;
use mica_format::copy::Span;
use mica_format::node::{Extent, Root};

use super::changes::Changes;
use super::source_map::SourceMap;
use crate::{Batch, Result};

/// All changes from the end of the previous step up to the page `end`.
#[derive(Default)]
pub struct Step {
    pub data: Vec<Extent>,
    pub zeros: Vec<Range<u64>>,
    /// See [`Batch::whole_chunk`].
    pub whole_chunk: bool,
    pub end: u64,
    data_pages: u64,
}

impl Step {
    fn is_empty(&self) -> bool {
        self.data.is_empty() && self.zeros.is_empty()
    }
}

pub struct Steps<'a> {
    spans: &'a [Span],
    changes: Changes<'a>,
    /// The next change, which lies beyond the last chunk.
    ahead: Option<Extent>,
    /// The changes of several chunks, gathered until they fill a batch.
    scattered: Step,
    /// A whole chunk that waits for `scattered` to go first.
    waiting: Option<Step>,
}

impl<'a> Steps<'a> {
    pub fn new(spans: &'a [Span], root: &Root) -> Self {
        let changes = Changes::new(spans, root);
        Self { spans, changes, ahead: None, scattered: Step::default(), waiting: None }
    }

    pub async fn next(&mut self, map: &mut SourceMap) -> Result<Option<Step>> {
        while self.waiting.is_none()
            && self.scattered.data_pages + (self.scattered.zeros.len() as u64) < CHUNK_PAGES
            && let Some(chunk) = self.next_chunk(map).await?
        {
            if chunk.whole_chunk {
                self.waiting = Some(chunk);
            } else {
                self.scattered.data.extend(chunk.data);
                self.scattered.zeros.extend(chunk.zeros);
                self.scattered.data_pages += chunk.data_pages;
                self.scattered.end = chunk.end;
            }
        }
        Ok(Some(take(&mut self.scattered))
            .filter(|it| !it.is_empty())
            .or_else(|| self.waiting.take()))
    }

    async fn peek(&mut self, map: &mut SourceMap) -> Result<Option<Extent>> {
        if self.ahead.is_none() {
            self.ahead = self.changes.next(map).await?;
        }
        Ok(self.ahead)
    }

    /// Returns the changes in the next chunk that has any, or in several that become zeros.
    async fn next_chunk(&mut self, map: &mut SourceMap) -> Result<Option<Step>> {
        let Some(first) = self.peek(map).await? else { return Ok(None) };
        let start = first.start - first.start % CHUNK_PAGES;
        let mut step = Step { end: start + CHUNK_PAGES, ..Step::default() };
        if first.data.is_none() && first.start == start {
            step.end = step.end.max(first.end() - first.end() % CHUNK_PAGES);
        }
        let mut changed_pages = 0;
        while let Some(extent) = self.peek(map).await?
            && let Some(part) = extent.clip(start..step.end)
        {
            self.ahead = extent.clip(step.end..u64::MAX);
            changed_pages += part.count;
            if part.data.is_some() {
                step.data_pages += part.count;
                step.data.push(part);
            } else {
                step.zeros.push(part.start..part.end());
            }
        }
        let span = self.spans.iter().find(|span| span.end > start);
        let was_blank = span.is_some_and(|span| span.root.layers.is_empty());
        step.whole_chunk = step.data_pages >= Batch::CHUNK_OBJECT_MIN_PAGES as u64
            && (was_blank || changed_pages == CHUNK_PAGES);
        Ok(Some(step))
    }
}
