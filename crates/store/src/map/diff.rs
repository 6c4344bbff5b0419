//! The pages in which two roots differ, found from their maps alone.
//!
//! A cursor moves through each layer of both roots. Wherever the layers that have anything are under
//! the same nodes on both sides, and in the same order, those nodes are skipped unread. So the work
//! follows the nodes that only one root has, however the layers are stacked.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use mica_format::frame::FrameRef;
use mica_format::node::{Extent, Node, Root};
use mica_format::{Hash, PAGE_BYTES};

use super::Frames;
use super::cursor::{Cursor, Found};
use crate::Result;

/// Along with a node, up to this many of its siblings are read.
const READ_AHEAD_NODES: usize = 32;
/// This bounds the memory of the nodes that were read ahead.
const MAX_HELD_NODES: usize = 512;

/// A range of a disk that has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChangedRange {
    pub bytes: Range<u64>,
    /// Whether it has become zeros.
    pub is_zero: bool,
}

/// Finds the pages of a new root that differ from an old one. The old one counts as zeros past its end.
///
/// Pages are equal if they are the same page of the same frame. So equal bytes that were written
/// again, or that compaction has put into another frame, may count as changed.
pub struct Diff<'a> {
    frames: &'a dyn Frames,
    /// The layers of the old root and of the new one, each from newest to oldest.
    sides: [Vec<Cursor>; 2],
    held: HashMap<Hash, Arc<Node>>,
    /// The pages that have not been compared yet.
    pages: Range<u64>,
    size_bytes: u64,
    /// An extent that was found, but did not continue the last range.
    peeked: Option<Extent>,
}

impl<'a> Diff<'a> {
    pub fn new(frames: &'a dyn Frames, old: &Root, new: &Root, from_page: u64) -> Self {
        Self {
            frames,
            sides: [old, new].map(|root| root.layers.iter().rev().map(Cursor::new).collect()),
            held: HashMap::new(),
            pages: from_page..new.size_bytes.div_ceil(PAGE_BYTES),
            size_bytes: new.size_bytes,
            peeked: None,
        }
    }

    /// Makes the diff end before `page`.
    pub fn until(mut self, page: u64) -> Self {
        self.pages.end = self.pages.end.min(page);
        self
    }

    /// Returns the next extent of the new root that differs.
    pub async fn next(&mut self) -> Result<Option<Extent>> {
        if let Some(extent) = self.peeked.take() {
            return Ok(Some(extent));
        }
        while !self.pages.is_empty() {
            // All nodes may be in memory, and then nothing else would let other tasks run.
            tokio::task::coop::consume_budget().await;
            for cursor in self.sides.iter_mut().flatten() {
                cursor.seek(self.pages.start)?;
            }
            if let Some(end) = self.shared_until() {
                self.pages.start = end;
                continue;
            }
            // Reading a node that the other side lacks may show children that both have.
            let unshared = self.unread(|side, cursor| !self.is_shared(side, cursor));
            if !unshared.is_empty() {
                self.open(unshared).await?;
                continue;
            }
            match [0, 1].map(|side| visible(&self.sides[side], self.pages.clone())) {
                [Ok(old), Ok(new)] => {
                    let new = Extent { count: old.count.min(new.count), ..new };
                    self.pages.start = new.end();
                    if identity(&old) != identity(&new) {
                        return Ok(Some(new));
                    }
                }
                unread => {
                    let needed = unread.into_iter().enumerate();
                    let needed = needed.filter_map(|(side, it)| Some((side, it.err()?))).collect();
                    self.open(needed).await?;
                }
            }
        }
        Ok(None)
    }

    /// As [`Self::next`], in bytes, and joins the extents that are adjacent and of one kind.
    pub async fn next_range(&mut self) -> Result<Option<ChangedRange>> {
        let Some(first) = self.next().await? else { return Ok(None) };
        let (mut end, is_zero) = (first.end(), first.data.is_none());
        while let Some(next) = self.next().await? {
            if next.start != end || next.data.is_none() != is_zero {
                self.peeked = Some(next);
                break;
            }
            end = next.end();
        }
        let bytes = first.start * PAGE_BYTES..(end * PAGE_BYTES).min(self.size_bytes);
        Ok(Some(ChangedRange { bytes, is_zero }))
    }

    /// Returns the page up to which the roots are equal, if every layer either has a gap here or
    /// pairs up with one on the other side.
    fn shared_until(&self) -> Option<u64> {
        let (mut old, mut new, mut end) = (&self.sides[0][..], &self.sides[1][..], self.pages.end);
        while !old.is_empty() || !new.is_empty() {
            let pair = old.first().zip(new.first());
            let until = if let Some(until) = pair.and_then(|(old, new)| old.shared_until(new)) {
                (old, new) = (&old[1..], &new[1..]);
                until
            } else if let Some(until) = unshared_gap(old, new) {
                old = &old[1..];
                until
            } else {
                let until = unshared_gap(new, old)?;
                new = &new[1..];
                until
            };
            end = end.min(until);
        }
        Some(end)
    }

    fn is_shared(&self, side: usize, cursor: &Cursor) -> bool {
        self.sides[1 - side].iter().any(|other| cursor.shared_until(other).is_some())
    }

    /// Returns the side and the index of each cursor that is at an unread node, if it is `wanted`.
    fn unread(&self, wanted: impl Fn(usize, &Cursor) -> bool) -> Vec<(usize, usize)> {
        let mut unread = Vec::new();
        for (side, cursors) in self.sides.iter().enumerate() {
            for (index, cursor) in cursors.iter().enumerate() {
                if matches!(cursor.found, Found::Unread(_)) && wanted(side, cursor) {
                    unread.push((side, index));
                }
            }
        }
        unread
    }

    /// Gives these cursors their unread nodes, in one round trip.
    async fn open(&mut self, cursors: Vec<(usize, usize)>) -> Result<()> {
        let (mut waiting, mut wanted) = (Vec::new(), Vec::new());
        for (side, index) in cursors {
            let Found::Unread(frame) = self.sides[side][index].found else { continue };
            match self.held.get(&frame.id).cloned().or_else(|| self.frames.cached_node(&frame)) {
                Some(node) => self.sides[side][index].open(node),
                None => {
                    waiting.push((side, index, frame.id));
                    wanted.push(frame);
                    wanted.extend(self.likely_siblings(side, index));
                }
            }
        }
        if waiting.is_empty() {
            return Ok(());
        }
        let mut seen = HashSet::new();
        wanted.retain(|frame| seen.insert(frame.id));
        if self.held.len() + wanted.len() > MAX_HELD_NODES {
            self.held.clear();
        }
        let nodes = self.frames.load_nodes(&wanted, &[]).await?;
        self.held.extend(wanted.iter().map(|frame| frame.id).zip(nodes));
        for (side, index, id) in waiting {
            self.sides[side][index].open(self.held[&id].clone());
        }
        Ok(())
    }

    /// Returns the later siblings of a cursor's node that the other side lacks, or that lie under
    /// an extent of a leaf which only one side has.
    fn likely_siblings(&self, side: usize, index: usize) -> Vec<FrameRef> {
        let theirs = self.sides[1 - side].iter().flat_map(Cursor::known_children);
        let theirs: HashSet<Hash> = theirs.map(|child| child.node.id).collect();
        let mut unshared = Vec::new();
        for (side, cursors) in self.sides.iter().enumerate() {
            unshared.extend(cursors.iter().filter(|cursor| !self.is_shared(side, cursor)));
        }
        // Under a node that both sides have, the other side may just not have read the branch.
        let may_differ = !self.is_shared(side, &self.sides[side][index]);
        let is_likely = |(frame, pages): &(FrameRef, Range<u64>)| {
            pages.start < self.pages.end
                && !self.held.contains_key(&frame.id)
                && ((may_differ && !theirs.contains(&frame.id))
                    || unshared.iter().any(|it| it.has_extent_in(pages)))
        };
        let siblings = self.sides[side][index].later_siblings().into_iter();
        siblings.filter(is_likely).map(|(frame, _)| frame).take(READ_AHEAD_NODES).collect()
    }
}

/// Returns where the gap in the first of `layers` ends. If one of the `others` is under the same
/// node, pairing the two skips further.
fn unshared_gap(layers: &[Cursor], others: &[Cursor]) -> Option<u64> {
    let first = layers.first()?;
    let Found::Gap { end } = first.found else { return None };
    others.iter().all(|other| first.shared_until(other).is_none()).then_some(end)
}

/// Returns what the root has at the start of `pages`, or the index of a layer that has to be read
/// to tell.
fn visible(layers: &[Cursor], mut pages: Range<u64>) -> Result<Extent, usize> {
    for (index, cursor) in layers.iter().enumerate() {
        match cursor.found {
            Found::Gap { end } => pages.end = pages.end.min(end),
            Found::Extent(extent) => {
                return Ok(Extent { count: extent.count.min(pages.end - pages.start), ..extent });
            }
            Found::Unread(_) => return Err(index),
        }
    }
    Ok(Extent::zeros(pages))
}

/// A frame's id is the hash of its pages, so its place in the store does not matter.
fn identity(extent: &Extent) -> Option<(Hash, u8, u8)> {
    extent.data.map(|data| (data.frame.id, data.slot, data.lost_sectors))
}
