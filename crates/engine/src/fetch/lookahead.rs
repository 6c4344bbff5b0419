//! Finding what else a stream will need from a pack, so that one GET can bring it all.
//!
//! On a disk that has been overwritten at random, each range has a few frames in the pack of every
//! checkpoint. A pack is in the order of addresses, so the frames of the next ranges follow them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use mica_format::ObjectId;
use mica_format::frame::FrameRef;
use mica_format::node::{Extent, Root};

/// With fewer packs than this, reading each range by itself takes few GETs.
const SCATTERED_PACKS: usize = 4;

/// The frames that packs hold of a wide range of one root.
pub struct Lookahead {
    root: Root,
    pages: Range<u64>,
    /// The frames are by their object and their offset in it.
    frames: BTreeMap<(ObjectId, u32), Needed>,
}

struct Needed {
    frame: FrameRef,
    first_page: u64,
}

fn is_in_pack(frame: &FrameRef) -> bool {
    matches!(frame.object, ObjectId::Pack { .. })
}

pub fn is_scattered(frames: &[FrameRef]) -> bool {
    let packs = frames.iter().filter(|frame| is_in_pack(frame)).map(|frame| frame.object);
    packs.collect::<BTreeSet<_>>().len() >= SCATTERED_PACKS
}

impl Lookahead {
    /// `extents` are those of `pages` in `root`.
    pub fn new(root: Root, pages: Range<u64>, extents: &[Extent]) -> Self {
        let mut frames = BTreeMap::new();
        for extent in extents {
            if let Some(frame) = extent.data.map(|data| data.frame).filter(is_in_pack) {
                let needed = Needed { frame, first_page: extent.start };
                frames.entry((frame.object, frame.offset)).or_insert(needed);
            }
        }
        Self { root, pages, frames }
    }

    /// Another root may have its frames elsewhere, and GC may delete the objects of this one.
    pub fn covers(&self, root: &Root, pages: &Range<u64>) -> bool {
        self.root == *root && self.pages.start <= pages.start && pages.end <= self.pages.end
    }

    /// Returns the frames after `frame` in its pack that the first half of `pages` needs, and some
    /// of those for the second half. How many differs from pack to pack. Otherwise the stream would
    /// run out of all packs at once, and then wait for all of them.
    pub fn following(&self, frame: &FrameRef, pages: &Range<u64>) -> Vec<FrameRef> {
        let half = (pages.end - pages.start) / 2;
        let end = pages.end - frame.id.prefix() % (half + 1);
        let in_pack = self.frames.range((frame.object, frame.offset)..=(frame.object, u32::MAX));
        let later = in_pack.map(|(_, it)| it).filter(|it| it.frame.offset > frame.offset);
        later.take_while(|it| it.first_page < end).map(|it| it.frame).collect()
    }
}

#[test]
fn following_frames_are_of_the_same_pack_and_within_the_range() {
    use mica_format::node::Pages;
    use mica_format::{Hash, WriterId};

    // The pages take turns between four packs.
    let frame = |page: u64| FrameRef {
        id: Hash([page as u8; 32]),
        pages: 1,
        object: ObjectId::Pack { writer: WriterId(1), number: page % 4 },
        offset: page as u32 / 4 * 100,
        len: 100,
    };
    let extent = |start| {
        let data = Some(Pages { frame: frame(start), slot: 0, lost_sectors: 0 });
        Extent { start, count: 1, data }
    };
    let extents: Vec<_> = (0..100).map(extent).collect();
    let lookahead = Lookahead::new(Root::default(), 0..100, &extents);
    assert_eq!(lookahead.following(&frame(0), &(0..16)), [4, 8, 12].map(frame));
    assert!(lookahead.following(&frame(1), &(0..16)).starts_with(&[frame(5)]));
    assert!(is_scattered(&[0, 1, 2, 3].map(frame)) && !is_scattered(&[0, 1, 2, 4].map(frame)));
    assert!(!lookahead.covers(&Root::default(), &(50..101)));
    assert!(!lookahead.covers(&Root { size_bytes: 1, ..Root::default() }, &(0..16)));
}
