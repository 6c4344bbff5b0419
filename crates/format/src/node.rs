//! The nodes of the copy-on-write trees that hold a disk's map and its table of objects.

use std::collections::HashMap;
use std::ops::Range;

use minicbor::{Decode, Encode};

use crate::frame::FrameRef;
use crate::{Error, Hash, Id, MAX_DISK_BYTES, ObjectId, PAGE, PAGE_BYTES, from_cbor, to_cbor};

/// The most entries that a writer puts in a node, which keeps every node within one frame.
pub const NODE_ENTRIES: usize = 256;
/// Every sector of a page, as a mask for [`Pages::lost_sectors`].
pub const ALL_SECTORS: u8 = 0xff;
const VERSION: u8 = 1;

/// A run of a disk's pages, and what they hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub start: u64,
    pub count: u64,
    /// `None` means that the pages are zeros.
    pub data: Option<Pages>,
}

/// Consecutive pages of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pages {
    pub frame: FrameRef,
    pub slot: u8,
    /// A bit for each sector of each page whose bytes were unreadable when the page was saved.
    /// Reading such a sector fails until it is written again.
    pub lost_sectors: u8,
}

impl Extent {
    pub fn zeros(pages: Range<u64>) -> Self {
        Self { start: pages.start, count: pages.end - pages.start, data: None }
    }

    pub fn end(&self) -> u64 {
        self.start + self.count
    }

    /// The part of this extent that lies within `pages`.
    pub fn clip(&self, pages: Range<u64>) -> Option<Self> {
        let (start, end) = (self.start.max(pages.start), self.end().min(pages.end));
        (start < end).then(|| Self {
            start,
            count: end - start,
            data: self
                .data
                .map(|data| Pages { slot: data.slot + (start - self.start) as u8, ..data }),
        })
    }

    /// Extends this extent by `next` if that continues it, and returns whether it did.
    pub fn absorb(&mut self, next: &Self) -> bool {
        let continues = self.end() == next.start
            && self.data.map(|data| Pages { slot: data.slot + self.count as u8, ..data })
                == next.data;
        if continues {
            self.count += next.count;
        }
        continues
    }
}

/// A subtree, which holds the keys from `start` up to the next child's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Child {
    #[n(0)]
    pub start: u64,
    #[n(1)]
    pub node: FrameRef,
}

/// A row of a root's table: an object that the root may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct ObjectUse {
    #[n(0)]
    pub object: ObjectId,
    /// How many of the object's pages the root refers to, including those that a newer layer hides.
    #[n(1)]
    pub used_pages: u64,
    /// The object's size, which is only a hint.
    #[n(2)]
    pub total_pages: u32,
    #[n(3)]
    pub total_bytes: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    Branch(Vec<Child>),
    Extents(Vec<Extent>),
    Objects(Vec<ObjectUse>),
}

/// A node as it is stored. A leaf of extents names each object and frame once.
#[derive(Default, Encode, Decode)]
struct StoredNode {
    #[n(0)]
    version: u8,
    #[n(1)]
    children: Vec<Child>,
    #[n(2)]
    uses: Vec<ObjectUse>,
    #[n(3)]
    objects: Vec<ObjectId>,
    /// Each frame's id, pages, index into `objects`, offset and length.
    #[n(4)]
    frames: Vec<(Hash, u8, u16, u32, u32)>,
    /// Each extent's gap since the previous one, pages, index into `frames`, slot and lost sectors.
    #[n(5)]
    runs: Vec<(u64, u64, Option<u16>, u8, u8)>,
}

impl Node {
    /// Encodes the node as whole pages, ready to become a frame.
    pub fn encode(&self) -> Vec<u8> {
        let mut stored = StoredNode { version: VERSION, ..StoredNode::default() };
        match self {
            Self::Branch(children) => stored.children.clone_from(children),
            Self::Objects(uses) => stored.uses.clone_from(uses),
            Self::Extents(extents) => stored.set_extents(extents),
        }
        let mut bytes = to_cbor(&stored);
        bytes.resize(bytes.len().next_multiple_of(PAGE), 0);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let stored: StoredNode = from_cbor(bytes)?;
        if stored.version != VERSION {
            return Err(Error::Newer(format!("map version {}", stored.version)));
        }
        let node = if !stored.children.is_empty() {
            let is_valid = stored.children.is_sorted_by(|a, b| a.start < b.start)
                && stored.children.iter().all(|child| child.node.check().is_ok());
            is_valid.then_some(Self::Branch(stored.children))
        } else if !stored.uses.is_empty() {
            let is_valid = stored.uses.is_sorted_by_key(|row| row.object.position());
            is_valid.then_some(Self::Objects(stored.uses))
        } else {
            stored.extents().filter(|extents| !extents.is_empty()).map(Self::Extents)
        };
        node.ok_or(Error::Damaged("a node of the map contradicts itself"))
    }

    pub fn memory_bytes(&self) -> usize {
        match self {
            Self::Branch(children) => size_of_val(&children[..]),
            Self::Extents(extents) => size_of_val(&extents[..]),
            Self::Objects(uses) => size_of_val(&uses[..]),
        }
    }
}

impl StoredNode {
    fn set_extents(&mut self, extents: &[Extent]) {
        let (mut objects, mut frames) = (HashMap::new(), HashMap::new());
        let mut end = 0;
        for extent in extents {
            let frame = extent.data.map(|Pages { frame, .. }| {
                *frames.entry(frame).or_insert_with(|| {
                    let object = *objects.entry(frame.object).or_insert_with(|| {
                        self.objects.push(frame.object);
                        self.objects.len() as u16 - 1
                    });
                    self.frames.push((frame.id, frame.pages, object, frame.offset, frame.len));
                    self.frames.len() as u16 - 1
                })
            });
            let (slot, lost) = extent.data.map_or((0, 0), |data| (data.slot, data.lost_sectors));
            self.runs.push((extent.start - end, extent.count, frame, slot, lost));
            end = extent.end();
        }
    }

    fn extents(&self) -> Option<Vec<Extent>> {
        let mut end = 0u64;
        let mut extents = Vec::with_capacity(self.runs.len());
        for &(gap, count, frame, slot, lost_sectors) in &self.runs {
            let start = end.checked_add(gap)?;
            end = start.checked_add(count).filter(|&end| end <= MAX_DISK_BYTES / PAGE_BYTES)?;
            let data = match frame {
                Some(index) => Some(Pages { frame: self.frame(index)?, slot, lost_sectors }),
                None => None,
            };
            if count == 0
                || data.is_some_and(|data| u64::from(slot) + count > data.frame.pages.into())
            {
                return None;
            }
            extents.push(Extent { start, count, data });
        }
        Some(extents)
    }

    fn frame(&self, index: u16) -> Option<FrameRef> {
        let &(id, pages, object, offset, len) = self.frames.get(usize::from(index))?;
        let frame =
            FrameRef { id, pages, object: *self.objects.get(usize::from(object))?, offset, len };
        frame.check().ok().map(|()| frame)
    }
}

/// A whole disk at one instant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Root {
    #[n(0)]
    pub size_bytes: u64,
    /// The oldest layer comes first. A page comes from the newest layer that has it, or else is
    /// zeros.
    #[n(1)]
    pub layers: Vec<Layer>,
    /// Every object that the layers use, their own nodes included.
    #[n(2)]
    pub table: Option<FrameRef>,
    /// The sum of the table's `total_bytes`, which is only a hint.
    #[n(3)]
    pub stored_bytes: u64,
}

/// One tree of extents, with the counts by which layers are merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Layer {
    #[n(0)]
    pub top: FrameRef,
    #[n(1)]
    pub extents: u64,
    #[n(2)]
    pub data_pages: u64,
    #[n(3)]
    pub zero_pages: u64,
}

impl Root {
    /// A real root has a handful. More would exhaust the stack of a lookup.
    pub const MAX_LAYERS: usize = 32;

    pub fn empty(size_bytes: u64) -> Self {
        Self { size_bytes, ..Self::default() }
    }

    pub fn check(&self) -> Result<(), Error> {
        if self.size_bytes > MAX_DISK_BYTES || self.layers.len() > Self::MAX_LAYERS {
            return Err(Error::Damaged("its root is of an impossible size"));
        }
        self.layers.iter().map(|layer| &layer.top).chain(&self.table).try_for_each(FrameRef::check)
    }

    /// Returns the id under which this root's boot profiles are stored. It is all zeros for an
    /// empty root.
    pub fn image(&self) -> Id {
        self.table.map_or_else(Id::default, |table| Id(std::array::from_fn(|at| table.id.0[at])))
    }

    /// Returns an upper bound on the disk's bytes that are not zero.
    pub fn used_bytes(&self) -> u64 {
        let pages =
            self.layers.iter().fold(0u64, |sum, layer| sum.saturating_add(layer.data_pages));
        pages.saturating_mul(PAGE_BYTES).min(self.size_bytes)
    }
}
