//! Finding the pages of a root that the destination lacks, from the source's maps alone.
//!
//! It may report a page that has not changed, and never misses one that has. That lets it go on
//! where the earlier root's nodes are gone, and leave alone the layers that a new one hides.

use std::collections::VecDeque;
use std::ops::Range;

use mica_format::copy::Span;
use mica_format::frame::FrameRef;
use mica_format::node::{Extent, Node, Root};

use super::END;
use super::source_map::SourceMap;
use crate::Result;
use crate::map::{MAX_DEPTH, misplaced};

/// How many of a node's later siblings are considered for downloading along with it.
const READ_AHEAD: usize = 32;

/// What one layer has in some pages.
#[derive(Clone)]
struct Entry {
    pages: Range<u64>,
    content: Content,
}

#[derive(Clone, Copy)]
enum Content {
    Subtree {
        node: FrameRef,
        depth: usize,
    },
    Extent(Extent),
    /// The node above these pages is gone.
    Unknown,
}

impl Entry {
    fn node(&self) -> Option<FrameRef> {
        if let Content::Subtree { node, .. } = self.content { Some(node) } else { None }
    }

    fn is_node(&self, other: &FrameRef) -> bool {
        self.node().is_some_and(|node| node.id == other.id)
    }

    /// Whether both have the same bytes from `page` on, for as far as both reach.
    fn agrees_with(&self, other: &Self, page: u64) -> bool {
        let data = |extent: Extent| {
            let pages = extent.clip(page..page + 1)?.data?;
            Some((pages.frame.id, pages.slot, pages.lost_sectors))
        };
        match (self.content, other.content) {
            (Content::Subtree { node, .. }, _) => other.is_node(&node),
            (Content::Extent(a), Content::Extent(b)) => data(a) == data(b),
            _ => false,
        }
    }

    /// Returns what lies under this subtree, given its top `node`.
    fn children(&self, frame: &FrameRef, node: Option<&Node>) -> Result<Vec<Self>> {
        let within = |pages: Range<u64>, content| {
            let pages = pages.start.max(self.pages.start)..pages.end.min(self.pages.end);
            (!pages.is_empty()).then_some(Self { pages, content })
        };
        Ok(match (node, self.content) {
            (None, _) => within(0..END, Content::Unknown).into_iter().collect(),
            (Some(Node::Extents(extents)), _) => {
                let entry = |it: &Extent| within(it.start..it.end(), Content::Extent(*it));
                extents.iter().filter_map(entry).collect()
            }
            (Some(Node::Branch(children)), Content::Subtree { depth, .. }) if depth < MAX_DEPTH => {
                let ends = children.iter().skip(1).map(|next| next.start).chain([END]);
                let entries = children.iter().zip(ends).filter_map(|(child, end)| {
                    within(
                        child.start..end,
                        Content::Subtree { node: child.node, depth: depth + 1 },
                    )
                });
                entries.collect()
            }
            _ => return Err(misplaced(frame)),
        })
    }
}

/// The part of a root that the comparison has yet to pass, with the newest layer first.
struct Cursor(Vec<VecDeque<Entry>>);

impl Cursor {
    fn new(root: &Root) -> Self {
        let top = |node| Entry { pages: 0..END, content: Content::Subtree { node, depth: 0 } };
        Self(root.layers.iter().rev().map(|layer| [top(layer.top)].into()).collect())
    }

    /// Moves to `page`, and returns the entries that may decide its bytes, the newest first. It
    /// lowers `end` to where they change. Zeros at the bottom are left out.
    fn entries_at(&mut self, page: u64, end: &mut u64) -> Vec<Entry> {
        for layer in &mut self.0 {
            while layer.pop_front_if(|entry| entry.pages.end <= page).is_some() {}
        }
        let mut entries = Vec::new();
        for entry in self.0.iter().filter_map(VecDeque::front) {
            if entry.pages.start > page {
                *end = entry.pages.start.min(*end);
                continue;
            }
            *end = entry.pages.end.min(*end);
            if !matches!(entry.content, Content::Extent(Extent { data: None, .. })) {
                entries.push(entry.clone());
            }
            if entry.node().is_none() {
                break;
            }
        }
        entries
    }

    fn is_at(&self, node: &FrameRef) -> bool {
        self.0.iter().filter_map(VecDeque::front).any(|entry| entry.is_node(node))
    }

    /// Returns the subtrees that follow `node` in its layer, and that `other` does not have.
    fn after(&self, node: &FrameRef, other: &Self) -> Vec<FrameRef> {
        let layers = self.0.iter().filter(|it| it.front().is_some_and(|it| it.is_node(node)));
        let later = layers.flat_map(|layer| layer.iter().skip(1).take(READ_AHEAD));
        let is_shared = |node: &FrameRef| other.0.iter().flatten().any(|it| it.is_node(node));
        later.filter_map(Entry::node).filter(|node| !is_shared(node)).collect()
    }

    /// Replaces the subtree `frame` with its children, wherever the cursor is at it.
    fn open(&mut self, frame: &FrameRef, node: Option<&Node>) -> Result<()> {
        for layer in &mut self.0 {
            let Some(subtree) = layer.pop_front_if(|entry| entry.is_node(frame)) else { continue };
            subtree.children(frame, node)?.into_iter().rev().for_each(|it| layer.push_front(it));
        }
        Ok(())
    }
}

pub struct Changes<'a> {
    /// What the destination has, from the span that holds `page` on.
    spans: &'a [Span],
    old: Cursor,
    new: Cursor,
    page: u64,
}

impl<'a> Changes<'a> {
    pub fn new(spans: &'a [Span], root: &Root) -> Self {
        let old = spans.first().map_or(Cursor(Vec::new()), |span| Cursor::new(&span.root));
        Self { spans, old, new: Cursor::new(root), page: 0 }
    }

    /// Returns the next extent to write, in the order of the pages.
    pub async fn next(&mut self, map: &mut SourceMap) -> Result<Option<Extent>> {
        while let [span, later @ ..] = self.spans {
            let (page, mut end) = (self.page, span.end);
            if page >= end {
                self.old = later.first().map_or(Cursor(Vec::new()), |it| Cursor::new(&it.root));
                self.spans = later;
                continue;
            }
            let (old, new) =
                (self.old.entries_at(page, &mut end), self.new.entries_at(page, &mut end));
            if old.len() == new.len() && old.iter().zip(&new).all(|(a, b)| a.agrees_with(b, page)) {
                self.page = end;
            } else if let Some(node) = self.subtree_to_open(&old, &new) {
                self.open(node, map).await?;
            } else {
                self.page = end;
                return Ok(match new.first().map(|entry| entry.content) {
                    Some(Content::Extent(extent)) => extent.clip(page..end),
                    _ => Some(Extent::zeros(page..end)),
                });
            }
        }
        Ok(None)
    }

    /// Returns `None` if the new root's bytes are known, and are to be written.
    fn subtree_to_open(&self, old: &[Entry], new: &[Entry]) -> Option<FrameRef> {
        let Some(first) = new.first().and_then(Entry::node) else {
            // A subtree that both roots have is hidden by a later write here.
            return old.first().and_then(Entry::node).filter(|node| !self.new.is_at(node));
        };
        // A wide subtree may hold a narrow one of the other root, which then need not be read.
        let differs = |entry: &&Entry| {
            entry.node().is_some_and(|node| !(self.old.is_at(&node) && self.new.is_at(&node)))
        };
        let widest = old.iter().chain(new).filter(differs).max_by_key(|it| it.pages.end);
        widest.and_then(Entry::node).or(Some(first))
    }

    async fn open(&mut self, frame: FrameRef, map: &mut SourceMap) -> Result<()> {
        let node = if !self.new.is_at(&frame) {
            map.earlier(frame, &self.old.after(&frame, &self.new)).await?
        } else if self.old.is_at(&frame) {
            Some(map.current(frame, &[]).await?)
        } else {
            let node = map.current(frame, &self.new.after(&frame, &self.old)).await?;
            map.save(&frame, &node).await?;
            Some(node)
        };
        self.old.open(&frame, node.as_deref())?;
        self.new.open(&frame, node.as_deref())
    }
}
