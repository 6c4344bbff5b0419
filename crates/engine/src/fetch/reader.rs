//! Reading the data of a root, through its map.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use mica_block::Span;
use mica_format::frame::{Codec, FrameRef};
use mica_format::node::{Extent, Node, Pages, Root};
use mica_format::segment::pages_of;
use mica_format::{CHUNK_PAGES, Hash, PAGE, PAGE_BYTES};
use mica_store::Store;
use mica_store::map::{self, Frames, Stop};

use super::fetcher::{Fetched, Fetcher};
use super::nodes::NodeCache;
use super::peers::Route;
use super::window::Window;
use crate::cache::{FoundPages, Placement, from_offset};
use crate::files::Wait;
use crate::pages::{sector_mask, slice_of};
use crate::peers::Peers;
use crate::{Cache, Error, Result};

/// A node's siblings are small, and likely to be wanted.
const NODE_WINDOW: Window = Window { behind_bytes: 256 << 10, ahead_bytes: 256 << 10 };

#[derive(Clone)]
pub struct RootReader {
    cache: Arc<Cache>,
    nodes: Arc<NodeCache>,
    pub fetcher: Arc<Fetcher>,
    pub route: Route,
}

/// The bytes of a request that one extent holds.
struct Slice {
    pages: Pages,
    /// Where they are on the disk.
    bytes: Range<u64>,
    /// Where they start in the frame.
    frame_at: u64,
}

impl Slice {
    fn of(extent: &Extent, request: &Range<u64>) -> Option<Self> {
        let (pages, start) = (extent.data?, extent.start * PAGE_BYTES);
        let bytes = start.max(request.start)..(extent.end() * PAGE_BYTES).min(request.end);
        Some(Self {
            pages,
            frame_at: u64::from(pages.slot) * PAGE_BYTES + bytes.start - start,
            bytes,
        })
    }

    fn touches_lost_sector(&self) -> bool {
        let within = |page: u64| {
            self.bytes.start.max(page * PAGE_BYTES)..self.bytes.end.min((page + 1) * PAGE_BYTES)
        };
        self.pages.lost_sectors != 0
            && pages_of(self.bytes.clone())
                .any(|page| sector_mask(within(page)) & self.pages.lost_sectors != 0)
    }
}

impl RootReader {
    /// The reader asks no peer. One that [`Self::via`] returns does.
    pub fn new(store: &Store, cache: Arc<Cache>, peers: Arc<Peers>) -> Self {
        let fetcher = Fetcher::new(store, Box::new(store.patient()), cache.clone(), peers);
        Self { fetcher, cache, nodes: Arc::new(NodeCache::new()), route: Route::default() }
    }

    pub fn via(&self, route: Route) -> Self {
        Self { route, ..self.clone() }
    }

    /// Whether the cache has the frame. Reads find the nodes of a map in memory, so the cache may
    /// have evicted one that is in use. Such a node is put back.
    pub fn ensure_cached(&self, frame: &FrameRef, codec: &Codec) -> bool {
        if !self.cache.contains(&frame.id)
            && let Some(pages) = self.cached_node(frame).map(|node| node.encode())
            && codec.hash(&pages) == frame.id
        {
            self.cache.insert(&frame.id, &pages, Placement::default());
        }
        self.cache.contains(&frame.id)
    }

    /// Fills `buffer` if the cache and the map in memory have all of it, and returns whether they
    /// did.
    pub fn read_cached(&self, root: &Root, offset: u64, buffer: &mut [u8], wait: Wait) -> bool {
        let request = offset..offset + buffer.len() as u64;
        let mut filled_to = offset;
        let mut read = |extent: Extent| {
            let Some(slice) = Slice::of(&extent, &request) else { return Ok(()) };
            slice_of(buffer, offset, &(filled_to..slice.bytes.start)).fill(0);
            filled_to = slice.bytes.end;
            let into = slice_of(buffer, offset, &slice.bytes);
            let hit = !slice.touches_lost_sector()
                && self.cache.read(&slice.pages.frame.id, slice.frame_at, into, wait);
            if hit { Ok(()) } else { Err(Stop::Enough) }
        };
        let walked = map::walk(
            &root.layers,
            pages_of(request.clone()),
            &|frame| self.cached_node(frame),
            &mut read,
        );
        walked.is_ok_and(|()| {
            slice_of(buffer, offset, &(filled_to..request.end)).fill(0);
            true
        })
    }

    /// Gives `found` the cached pages with data that `bytes` touch, in order. It returns false if
    /// the cache or the map in memory lacks some.
    pub fn locate(&self, root: &Root, bytes: Range<u64>, found: &mut FoundPages) -> bool {
        let mut locate = |extent: Extent| {
            let Some(slice) = Slice::of(&extent, &bytes) else { return Ok(()) };
            let in_frame = slice.frame_at..slice.frame_at + slice.bytes.end - slice.bytes.start;
            let hit = !slice.touches_lost_sector()
                && self.cache.locate(
                    &slice.pages.frame.id,
                    in_frame,
                    &mut from_offset(slice.bytes.start, found),
                );
            if hit { Ok(()) } else { Err(Stop::Enough) }
        };
        let pages = pages_of(bytes.clone());
        map::walk(&root.layers, pages, &|frame| self.cached_node(frame), &mut locate).is_ok()
    }

    /// Whether the page has data, and the cache has that.
    pub fn is_cached(&self, root: &Root, page: u64) -> bool {
        let mut is_cached = false;
        let _ = map::walk(
            &root.layers,
            page..page + 1,
            &|frame| self.cached_node(frame),
            &mut |extent| {
                is_cached |= extent.data.is_some_and(|data| self.cache.contains(&data.frame.id));
                Ok(())
            },
        );
        is_cached
    }

    /// Reads `ranges` of the disk into `buffer`, which starts at `offset`. It returns whether it
    /// had to begin a GET.
    pub async fn read(
        &self,
        root: &Root,
        ranges: &[Range<u64>],
        offset: u64,
        buffer: &mut [u8],
        window: Window,
        place: Placement,
    ) -> Result<bool> {
        let mut slices = Vec::new();
        for range in ranges {
            slice_of(buffer, offset, range).fill(0);
            let extents = self.extents(root, pages_of(range.clone()), usize::MAX).await?;
            slices.extend(extents.iter().filter_map(|extent| Slice::of(extent, range)));
        }
        if let Some(lost) = slices.iter().find(|slice| slice.touches_lost_sector()) {
            return Err(Error::Lost(lost.bytes.start));
        }
        let wanted: Vec<_> = slices.iter().map(|slice| slice.pages.frame).collect();
        let around = ranges.last().filter(|_| window.ahead_bytes > 0 && !wanted.is_empty());
        let nearby =
            around.map_or(Vec::new(), |last| self.frames_around(root, last.end / PAGE_BYTES));
        let Fetched { frames, was_cold } =
            self.fetcher.frames(&wanted, &nearby, window, place, self.route).await?;
        for slice in slices {
            let into = slice_of(buffer, offset, &slice.bytes);
            into.copy_from_slice(
                &frames[&slice.pages.frame.id][slice.frame_at as usize..][..into.len()],
            );
        }
        Ok(was_cold)
    }

    /// Returns one page and the mask of its lost sectors, which are no error here.
    pub async fn page(&self, root: &Root, page: u64) -> mica_store::Result<(Vec<u8>, u8)> {
        let extent = self.extents(root, page..page + 1, 1).await?.pop();
        match extent.and_then(|extent| extent.data.map(|data| (extent, data.lost_sectors))) {
            Some((extent, lost_sectors)) => Ok((self.bytes_of(&[extent]).await?, lost_sectors)),
            None => Ok((vec![0; PAGE], 0)),
        }
    }

    /// Returns the pages of those `extents` that have data, back to back.
    pub async fn bytes_of(&self, extents: &[Extent]) -> mica_store::Result<Vec<u8>> {
        let runs = extents.iter().filter_map(|extent| Some((extent.data?, extent.count as usize)));
        let frames = self
            .fetcher
            .frames(
                &runs.clone().map(|(data, _)| data.frame).collect::<Vec<_>>(),
                &[],
                Window::default(),
                Placement::default(),
                self.route,
            )
            .await?
            .frames;
        let slices: Vec<_> = runs
            .map(|(data, count)| {
                &frames[&data.frame.id][usize::from(data.slot) * PAGE..][..count * PAGE]
            })
            .collect();
        Ok(slices.concat())
    }

    pub async fn extents(
        &self,
        root: &Root,
        pages: Range<u64>,
        limit: usize,
    ) -> mica_store::Result<Vec<Extent>> {
        map::extents(self, &root.layers, pages, limit).await
    }

    /// Says where `bytes` has data. It stops early once it has seen `limit` extents.
    pub async fn spans(
        &self,
        root: &Root,
        bytes: Range<u64>,
        limit: usize,
    ) -> mica_store::Result<Vec<Span>> {
        let extents = self.extents(root, pages_of(bytes.clone()), limit).await?;
        let (mut spans, mut next) = (Vec::new(), bytes.start);
        for extent in &extents {
            let start = (extent.start * PAGE_BYTES).max(next);
            let end = (extent.end() * PAGE_BYTES).min(bytes.end);
            spans.push(Span { len: start - next, has_data: false });
            spans.push(Span { len: end - start, has_data: extent.data.is_some() });
            next = end;
        }
        spans.extend(
            (extents.len() < limit).then_some(Span { len: bytes.end - next, has_data: false }),
        );
        Ok(spans)
    }

    /// Returns the frames that a read of `pages` needs. A node of the map comes before its
    /// children.
    pub async fn frames_of(
        &self,
        root: &Root,
        pages: Range<u64>,
    ) -> mica_store::Result<Vec<FrameRef>> {
        self.extents(root, pages.clone(), usize::MAX).await?;
        let frames = RefCell::new(Vec::new());
        let node = |frame: &FrameRef| {
            frames.borrow_mut().push(*frame);
            self.cached_node(frame)
        };
        let _ = map::walk(&root.layers, pages, &node, &mut |extent| {
            frames.borrow_mut().extend(extent.data.map(|data| data.frame));
            Ok(())
        });
        Ok(frames.into_inner())
    }

    /// Returns the frames within a chunk's length of `page`, as far as the map is in memory.
    fn frames_around(&self, root: &Root, page: u64) -> Vec<FrameRef> {
        let (mut frames, start) = (Vec::new(), page.saturating_sub(CHUNK_PAGES));
        let middle = page / CHUNK_PAGES * CHUNK_PAGES;
        for pages in [start..middle, middle..page, page..page + CHUNK_PAGES] {
            let _ =
                map::walk(&root.layers, pages, &|frame| self.cached_node(frame), &mut |extent| {
                    frames.extend(extent.data.map(|data| data.frame));
                    Ok(())
                });
        }
        frames
    }
}

#[async_trait]
impl Frames for RootReader {
    fn cached_node(&self, frame: &FrameRef) -> Option<Arc<Node>> {
        self.nodes.get(&frame.id)
    }

    async fn load_nodes(
        &self,
        wanted: &[FrameRef],
        nearby: &[FrameRef],
    ) -> mica_store::Result<Vec<Arc<Node>>> {
        let known: Vec<_> = wanted.iter().map(|frame| (frame, self.cached_node(frame))).collect();
        let lacking: Vec<_> =
            known.iter().filter(|(_, node)| node.is_none()).map(|(frame, _)| **frame).collect();
        let place = Placement::default();
        let fetched =
            self.fetcher.frames(&lacking, nearby, NODE_WINDOW, place, self.route).await?.frames;
        let decode = |frame: &FrameRef| {
            let node = Node::decode(&fetched[&frame.id])
                .map_err(mica_store::Error::format(&frame.object.key()))?;
            let node = Arc::new(node);
            self.nodes.insert(frame.id, node.clone());
            Ok(node)
        };
        known.into_iter().map(|(frame, node)| node.map_or_else(|| decode(frame), Ok)).collect()
    }

    fn note_replaced(&self, node: &FrameRef) {
        self.nodes.mark_replaced(&node.id);
    }

    fn keep(&self, id: &Hash, pages: &[u8]) {
        self.cache.insert(id, pages, Placement::default());
    }
}
