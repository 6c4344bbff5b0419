//! Turning pages into frames. This is where a checkpoint spends its CPU time.

use std::ops::Range;

use bytes::Bytes;
use mica_format::frame::{Codec, FrameKind, FrameRef};
use mica_format::node::{Extent, Pages};
use mica_format::{CHUNK_PAGES, FRAME_PAGES, Hash, PAGE, is_zero};

pub type Observer = dyn Fn(u64, &Hash, &[u8]) + Send + Sync;

/// Up to a chunk's worth of pages, in address order.
#[derive(Default)]
pub struct Batch {
    /// Each page's number, and its lost sectors.
    pub pages: Vec<(u64, u8)>,
    /// The pages' bytes, back to back.
    pub data: Vec<u8>,
    /// The pages are all of one chunk, and the chunk's other pages are zeros.
    pub whole_chunk: bool,
}

pub(super) struct Encoded {
    /// The frames, back to back.
    pub bytes: Bytes,
    pub frames: Vec<EncodedFrame>,
    /// The name of the object that the frames make up, if they are a chunk of their own.
    pub chunk: Option<Hash>,
    /// The pages in the frames, in order.
    stored: Vec<(u64, u8)>,
    zeros: Vec<u64>,
}

pub(super) struct EncodedFrame {
    pub id: Hash,
    pub pages: u8,
    /// Where it is in the bytes of its batch.
    pub range: Range<usize>,
}

impl Batch {
    /// A chunk with less data than this goes into a pack, since objects cost per request.
    pub const CHUNK_OBJECT_MIN_PAGES: usize = 256;

    /// Makes a batch of the chunk that starts at `first_page`. `data` may end early, at a page
    /// boundary.
    pub fn chunk(first_page: u64, data: Vec<u8>) -> Self {
        debug_assert!(first_page.is_multiple_of(CHUNK_PAGES));
        let pages = (first_page..).take(data.len() / PAGE).map(|page| (page, 0)).collect();
        Self { pages, data, whole_chunk: true }
    }

    pub(super) fn encode(mut self, codec: &Codec, observer: Option<&Observer>) -> Encoded {
        let (mut stored, mut zeros) = (Vec::new(), Vec::new());
        for (index, &(page, lost_sectors)) in self.pages.iter().enumerate() {
            let bytes = index * PAGE..(index + 1) * PAGE;
            if lost_sectors == 0 && is_zero(&self.data[bytes.clone()]) {
                zeros.push(page);
                continue;
            }
            if stored.len() < index {
                self.data.copy_within(bytes, stored.len() * PAGE);
            }
            stored.push((page, lost_sectors));
        }
        let mut bytes = Vec::with_capacity(codec.max_encoded_bytes(stored.len()));
        let encode = |(plain, pages): (_, &[(u64, u8)])| {
            let start = bytes.len();
            let id = codec.encode_into(FrameKind::Data, plain, &mut bytes);
            let frame = EncodedFrame { id, pages: pages.len() as u8, range: start..bytes.len() };
            observer.inspect(|observer| observer(pages[0].0, &frame.id, plain));
            frame
        };
        let frames: Vec<_> = self.data[..stored.len() * PAGE]
            .chunks(FRAME_PAGES * PAGE)
            .zip(stored.chunks(FRAME_PAGES))
            .map(encode)
            .collect();
        let is_chunk = self.whole_chunk && stored.len() >= Self::CHUNK_OBJECT_MIN_PAGES;
        let chunk = is_chunk.then(|| codec.hash(&bytes));
        bytes.shrink_to_fit();
        Encoded { bytes: bytes.into(), frames, chunk, stored, zeros }
    }
}

impl Encoded {
    pub fn stored_pages(&self) -> u32 {
        self.stored.len() as u32
    }

    pub fn zero_pages(&self) -> u64 {
        self.zeros.len() as u64
    }

    /// Appends the batch's extents, given where each of its frames was put.
    pub fn extents(&self, placed: &[FrameRef], out: &mut Vec<Extent>) {
        let stored = self.stored.iter().enumerate().map(|(index, &(start, lost_sectors))| {
            let (frame, slot) = (placed[index / FRAME_PAGES], (index % FRAME_PAGES) as u8);
            Extent { start, count: 1, data: Some(Pages { frame, slot, lost_sectors }) }
        });
        for extent in stored.chain(self.zeros.iter().map(|&page| Extent::zeros(page..page + 1))) {
            if !out.last_mut().is_some_and(|last| last.absorb(&extent)) {
                out.push(extent);
            }
        }
    }
}
