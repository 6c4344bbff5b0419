//! A position in one layer of a map, which reads a node only when it is asked to.

use std::ops::Range;
use std::sync::Arc;

use mica_format::frame::FrameRef;
use mica_format::node::{Child, Extent, Layer, Node};

use super::frames::{MAX_DEPTH, misplaced};
use crate::Result;

/// What a layer has at the cursor's page.
#[derive(Clone, Copy)]
pub enum Found {
    /// The layer has nothing from here up to the page `end`.
    Gap { end: u64 },
    /// The extent starts at the cursor's page.
    Extent(Extent),
    /// The page lies under this node, which has not been read.
    Unread(FrameRef),
}

/// A node that covers the cursor's page.
struct Subtree {
    frame: FrameRef,
    /// The first page after those that it covers.
    end: u64,
    node: Option<Arc<Node>>,
}

pub struct Cursor {
    /// It starts at the layer's top, and only its last node can be unread.
    path: Vec<Subtree>,
    pub found: Found,
}

impl Cursor {
    pub fn new(layer: &Layer) -> Self {
        let top = Subtree { frame: layer.top, end: u64::MAX, node: None };
        Self { path: vec![top], found: Found::Unread(layer.top) }
    }

    /// Moves to `page`, which must not lie before the cursor, and descends to the first unread node.
    pub fn seek(&mut self, page: u64) -> Result<()> {
        self.path.retain(|subtree| subtree.end > page);
        while let Some(Subtree { frame, end, node }) = self.path.last() {
            let before = |start: Option<u64>| start.map_or(*end, |start| start.min(*end));
            self.found = match node.as_deref() {
                None => Found::Unread(*frame),
                Some(Node::Branch(children)) if self.path.len() <= MAX_DEPTH => {
                    let next = children.partition_point(|child| child.start <= page);
                    let end = before(children.get(next).map(|child| child.start));
                    if let Some(&Child { node: frame, .. }) = children[..next].last() {
                        self.path.push(Subtree { frame, end, node: None });
                        continue;
                    }
                    Found::Gap { end }
                }
                Some(Node::Extents(extents)) => {
                    let next = extents.get(extents.partition_point(|it| it.end() <= page));
                    match next.and_then(|it| it.clip(page..*end)).filter(|it| it.start == page) {
                        Some(extent) => Found::Extent(extent),
                        None => Found::Gap { end: before(next.map(|it| it.start)) },
                    }
                }
                Some(_) => return Err(misplaced(frame)),
            };
            break;
        }
        Ok(())
    }

    /// Gives the cursor the node that it has found unread. The next seek descends into it.
    pub fn open(&mut self, node: Arc<Node>) {
        if let Some(last) = self.path.last_mut() {
            last.node = Some(node);
        }
    }

    /// If both cursors are under the same node, returns the page up to which their layers are equal.
    pub fn shared_until(&self, other: &Self) -> Option<u64> {
        self.path.iter().find_map(|own| {
            let same = other.path.iter().find(|it| it.frame.id == own.frame.id)?;
            Some(own.end.min(same.end))
        })
    }

    /// Returns the children of the branches above the cursor.
    pub fn known_children(&self) -> impl Iterator<Item = &Child> {
        self.path.iter().flat_map(|subtree| match subtree.node.as_deref() {
            Some(Node::Branch(children)) => &children[..],
            _ => &[],
        })
    }

    /// Returns the siblings that follow the cursor's last node, each with the pages that it covers.
    pub fn later_siblings(&self) -> Vec<(FrameRef, Range<u64>)> {
        let [.., parent, last] = &self.path[..] else { return Vec::new() };
        let Some(Node::Branch(children)) = parent.node.as_deref() else { return Vec::new() };
        let later = &children[children.partition_point(|child| child.start < last.end)..];
        let ends = later.iter().skip(1).map(|next| next.start).chain([parent.end]);
        later.iter().zip(ends).map(|(child, end)| (child.node, child.start..end)).collect()
    }

    /// Whether the cursor is in a leaf that has an extent within `pages`.
    pub fn has_extent_in(&self, pages: &Range<u64>) -> bool {
        let leaf = self.path.last().and_then(|last| last.node.as_deref());
        let Some(Node::Extents(extents)) = leaf else { return false };
        let first = extents.get(extents.partition_point(|extent| extent.end() <= pages.start));
        first.is_some_and(|extent| extent.start < pages.end)
    }
}
