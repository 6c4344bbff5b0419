//! Finding what an image has in common with an earlier snapshot, page by page.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::frame::{Codec, FrameRef};
use mica_format::node::{ALL_SECTORS, Extent, Pages, Root};
use mica_format::{CHUNK_PAGES, Hash, ObjectId, PAGE, is_zero};
use mica_store::host::Work;
use mica_store::{Batch, Store, map};

use crate::Result;
use crate::fetch::RootReader;
use crate::fetch::Window;

/// These hold 16 GiB. The pages of further frames are found only at their old offsets.
const MAX_INDEXED_FRAMES: usize = 1 << 18;
const FRAMES_AT_ONCE: usize = 64;
const BATCHES_IN_FLIGHT: usize = 8;

pub struct BaseIndex {
    store: Store,
    reader: Arc<RootReader>,
    root: Root,
    /// No page is shared with these objects.
    damaged: HashSet<ObjectId>,
    frames: Vec<FrameRef>,
    /// For the hash of each page, the index of its frame in `frames` and its slot there.
    index: HashMap<Hash, (u32, u8)>,
}

/// The changes that turn a chunk of the base into the image's.
pub struct Difference {
    pub new: Batch,
    /// Pages that the base has elsewhere.
    pub moved: Vec<Extent>,
}

/// A chunk of the image beside the base's.
struct Pair {
    first_page: u64,
    data: Vec<u8>,
    /// For each page, what the base has there.
    old: Vec<Option<Pages>>,
    is_same: Vec<bool>,
}

impl BaseIndex {
    pub async fn new(
        store: &Store,
        reader: &Arc<RootReader>,
        root: Root,
        is_rearranged: bool,
    ) -> Result<Self> {
        let damaged = store.patient().damaged_among(map::rows(&**reader, &root).await?).await?;
        let (frames, index) = Default::default();
        let mut base_index =
            Self { store: store.clone(), reader: reader.clone(), root, damaged, frames, index };
        if is_rearranged {
            let extents = reader.extents(&base_index.root, 0..u64::MAX, MAX_INDEXED_FRAMES).await?;
            let mut seen = HashSet::new();
            let frames = extents.iter().filter_map(|extent| Some(extent.data?.frame));
            base_index.frames = frames
                .filter(|it| !base_index.damaged.contains(&it.object) && seen.insert(it.id))
                .collect();
            base_index.index = base_index.make_index().await?;
        }
        Ok(base_index)
    }

    async fn make_index(&self) -> Result<HashMap<Hash, (u32, u8)>> {
        let hash_batch = async |first: usize| {
            let frames: Vec<_> =
                self.frames.iter().copied().skip(first).take(FRAMES_AT_ONCE).collect();
            let (fetched, codec) = (self.fetch(&frames).await?, self.store.codec().clone());
            let hash = move || {
                let pages = (first as u32..)
                    .zip(frames)
                    .filter_map(|(number, frame)| Some((number, fetched.get(&frame.id)?)));
                let pages = pages.flat_map(|(number, pages)| {
                    (0..).zip(pages.chunks(PAGE)).map(move |(slot, page)| (page, (number, slot)))
                });
                pages.map(|(page, place)| (codec.hash(page), place)).collect::<Vec<_>>()
            };
            Ok::<_, crate::Error>(self.store.host().run(Work::Background, hash).await)
        };
        let batches: Vec<_> =
            (0..self.frames.len()).step_by(FRAMES_AT_ONCE).map(hash_batch).collect();
        let (mut batches, mut index) =
            (stream::iter(batches).buffered(BATCHES_IN_FLIGHT), HashMap::new());
        while let Some(pages) = batches.try_next().await? {
            index.extend(pages);
        }
        Ok(index)
    }

    /// If any of the frames is damaged, this returns none, and the image's own pages are uploaded.
    async fn fetch(&self, frames: &[FrameRef]) -> Result<HashMap<Hash, bytes::Bytes>> {
        let (window, place, route) = (Window::default(), Default::default(), self.reader.route);
        match self.reader.fetcher.frames(frames, &[], window, place, route).await {
            Err(error) if !error.is_transient() => Ok(HashMap::new()),
            fetched => Ok(fetched?.frames),
        }
    }

    /// `data` is the whole chunk that starts at `first_page`.
    pub async fn compare(self: Arc<Self>, first_page: u64, data: Vec<u8>) -> Result<Difference> {
        let distrust = |old: Pages| {
            if self.damaged.contains(&old.frame.object) {
                Pages { lost_sectors: ALL_SECTORS, ..old }
            } else {
                old
            }
        };
        let mut old = vec![None; CHUNK_PAGES as usize];
        for extent in self
            .reader
            .extents(&self.root, first_page..first_page + CHUNK_PAGES, usize::MAX)
            .await?
        {
            for page in extent.start..extent.end() {
                old[(page - first_page) as usize] =
                    extent.clip(page..page + 1).and_then(|it| it.data).map(distrust);
            }
        }
        let (host, codec) = (self.store.host().clone(), self.store.codec().clone());
        let pair = Pair { first_page, data, is_same: vec![false; old.len()], old };
        let mut pair = host.run(Work::Background, move || pair.match_whole_frames(&codec)).await;

        let doubtful = pair.open().filter(|&number| !is_zero(pair.page(number)));
        let frames = self
            .fetch(&doubtful.filter_map(|number| Some(pair.old[number]?.frame)).collect::<Vec<_>>())
            .await?;
        for number in pair.open().collect::<Vec<_>>() {
            let old = pair.old[number].and_then(|old| {
                Some(&frames.get(&old.frame.id)?[usize::from(old.slot) * PAGE..][..PAGE])
            });
            pair.is_same[number] = old == Some(pair.page(number));
        }
        Ok(host.run(Work::Background, move || self.difference(pair)).await)
    }

    fn difference(&self, pair: Pair) -> Difference {
        let (mut new, mut moved) = (Batch::default(), Vec::<Extent>::new());
        for number in (0..pair.old.len()).filter(|&number| !pair.is_same[number]) {
            let (start, page) = (pair.first_page + number as u64, pair.page(number));
            let is_sought = !self.index.is_empty() && !is_zero(page);
            match is_sought.then(|| self.index.get(&self.store.codec().hash(page))).flatten() {
                Some(&(frame, slot)) => {
                    let data =
                        Some(Pages { frame: self.frames[frame as usize], slot, lost_sectors: 0 });
                    let extent = Extent { start, count: 1, data };
                    if !moved.last_mut().is_some_and(|last| last.absorb(&extent)) {
                        moved.push(extent);
                    }
                }
                None if is_zero(page) && pair.old[number].is_none() => {}
                None => {
                    new.pages.push((start, 0));
                    new.data.extend_from_slice(page);
                }
            }
        }
        new.whole_chunk = moved.is_empty() && !pair.is_same.contains(&true);
        Difference { new, moved }
    }
}

impl Pair {
    fn page(&self, number: usize) -> &[u8] {
        &self.data[number * PAGE..][..PAGE]
    }

    /// Returns the pages where the base has intact data that is not yet known to be the same.
    fn open(&self) -> impl Iterator<Item = usize> {
        (0..self.old.len()).filter(|&it| {
            !self.is_same[it] && self.old[it].is_some_and(|old| old.lost_sectors == 0)
        })
    }

    /// A frame's id is the hash of its pages, so it takes no download to see that they have stayed.
    fn match_whole_frames(mut self, codec: &Codec) -> Self {
        let open: Vec<_> =
            self.open().filter_map(|number| Some((self.old[number]?, number))).collect();
        for run in open.chunk_by(|(a, _), (b, _)| a.frame == b.frame && a.slot + 1 == b.slot) {
            let (frame, numbers) = (run[0].0.frame, run.iter().map(|(_, number)| *number));
            let pages =
                || numbers.clone().map(|number| self.page(number)).collect::<Vec<_>>().concat();
            if run.len() == usize::from(frame.pages) && codec.hash(&pages()) == frame.id {
                numbers.for_each(|number| self.is_same[number] = true);
            }
        }
        self
    }
}
