//! Downloading the pages of a batch from the source.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use lru::LruCache;
use mica_format::frame::FrameRef;
use mica_format::node::Extent;
use mica_format::{Hash, PAGE};

use super::frames::{read_run, runs};
use crate::{Batch, Result, Store};

const RUNS_IN_FLIGHT: usize = 8;
/// They take up to 64 MiB.
const KEPT_FRAMES: NonZeroUsize = NonZeroUsize::new(1024).expect("it is not zero");

type Download = Shared<BoxFuture<'static, Result<Bytes>>>;

/// Some bytes of a frame, and where they go in the batch.
struct Placement {
    from: Range<usize>,
    to: usize,
}

pub struct PageReader {
    store: Store,
    /// The frames that a batch has used only in part. Scattered writes share a frame, so later
    /// batches are likely to want the rest.
    kept: LruCache<Hash, Download>,
}

impl PageReader {
    pub fn new(store: &Store) -> Self {
        Self { store: store.clone(), kept: LruCache::new(KEPT_FRAMES) }
    }

    /// Returns the download of the extents' pages, which has not started yet.
    pub fn read(
        &mut self,
        extents: &[Extent],
        whole_chunk: bool,
    ) -> BoxFuture<'static, Result<Batch>> {
        let mut batch = Batch { whole_chunk, ..Batch::default() };
        let (mut placements, mut frames) = (HashMap::<Hash, Vec<Placement>>::new(), Vec::new());
        for (extent, data) in extents.iter().filter_map(|it| Some((it, it.data?))) {
            let start = usize::from(data.slot) * PAGE;
            let from = start..start + extent.count as usize * PAGE;
            let of_frame = placements.entry(data.frame.id).or_insert_with(|| {
                frames.push(data.frame);
                Vec::new()
            });
            of_frame.push(Placement { from, to: batch.pages.len() * PAGE });
            batch.pages.extend((extent.start..extent.end()).map(|page| (page, data.lost_sectors)));
        }
        let is_partial = |frame: &FrameRef| {
            let used_bytes: usize = placements[&frame.id].iter().map(|it| it.from.len()).sum();
            used_bytes < usize::from(frame.pages) * PAGE
        };
        let runs: Vec<_> = self.downloads(frames, is_partial).into_iter().map(await_run).collect();
        let assemble = async move {
            batch.data = vec![0; batch.pages.len() * PAGE];
            let mut runs = stream::iter(runs).buffer_unordered(RUNS_IN_FLIGHT);
            while let Some(run) = runs.try_next().await? {
                for (id, pages) in run {
                    for Placement { from, to } in &placements[&id] {
                        batch.data[*to..][..from.len()].copy_from_slice(&pages[from.clone()]);
                    }
                }
            }
            Ok(batch)
        };
        assemble.boxed()
    }

    /// Returns a download for each frame, grouped by the request that they share.
    fn downloads(
        &mut self,
        mut frames: Vec<FrameRef>,
        is_partial: impl Fn(&FrameRef) -> bool,
    ) -> Vec<Vec<(Hash, Download)>> {
        let mut groups = Vec::new();
        frames.retain(|frame| {
            let kept = self.kept.get(&frame.id).map(|it| groups.push(vec![(frame.id, it.clone())]));
            kept.is_none()
        });
        for run in runs(frames) {
            let request = read_run(self.store.clone(), run.clone()).map(|it| it.map(Arc::new));
            let (request, mut group) = (request.boxed().shared(), Vec::new());
            for (index, frame) in run.iter().enumerate() {
                let pages = request.clone().map(move |run| run.map(|run| run[index].clone()));
                let download = pages.boxed().shared();
                if is_partial(frame) {
                    self.kept.put(frame.id, download.clone());
                }
                group.push((frame.id, download));
            }
            groups.push(group);
        }
        groups
    }
}

async fn await_run(run: Vec<(Hash, Download)>) -> Result<Vec<(Hash, Bytes)>> {
    let mut frames = Vec::new();
    for (id, download) in run {
        frames.push((id, download.await?));
    }
    Ok(frames)
}
