//! Finding the extents of a range of pages.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use mica_format::frame::FrameRef;
use mica_format::node::{Child, Extent, Layer, Node};

use super::frames::{Frames, MAX_DEPTH, misplaced};
use crate::{Error, Result};

/// Why a walk ended before its range did.
pub enum Stop {
    Missing(Missing),
    /// The node is of the wrong kind, or too deep.
    Misplaced(FrameRef),
    /// The visitor wants no more.
    Enough,
}

/// A node that is not in memory.
pub struct Missing {
    frame: FrameRef,
    parent: Option<Arc<Node>>,
    /// The pages of the walk that lie under it.
    pages: Range<u64>,
}

type Visit<'a> = dyn FnMut(Extent) -> Result<(), Stop> + 'a;
type Lookup<'a> = dyn Fn(&FrameRef) -> Option<Arc<Node>> + 'a;

/// Visits the extents in `pages` in order, each from the newest layer that has it. Pages that no
/// layer has are skipped. It neither waits nor allocates.
pub fn walk(
    layers: &[Layer],
    pages: Range<u64>,
    node: &Lookup,
    visit: &mut Visit,
) -> Result<(), Stop> {
    let Some((top, below)) = layers.split_last().filter(|_| !pages.is_empty()) else {
        return Ok(());
    };
    let mut next = pages.start;
    let mut fill_gaps = |extent: Extent| {
        walk(below, next..extent.start, node, visit)?;
        next = extent.end();
        visit(extent)
    };
    walk_tree(&top.top, None, 0, &pages, node, &mut fill_gaps)?;
    walk(below, next..pages.end, node, visit)
}

fn walk_tree(
    frame: &FrameRef,
    parent: Option<&Arc<Node>>,
    depth: usize,
    pages: &Range<u64>,
    node: &Lookup,
    visit: &mut Visit,
) -> Result<(), Stop> {
    let found = node(frame).ok_or_else(|| {
        Stop::Missing(Missing { frame: *frame, parent: parent.cloned(), pages: pages.clone() })
    })?;
    match &*found {
        Node::Branch(children) if depth < MAX_DEPTH => {
            let first =
                children.partition_point(|child| child.start <= pages.start).saturating_sub(1);
            let ends = children.iter().skip(first + 1).map(|next| next.start).chain([u64::MAX]);
            let mut within =
                children[first..].iter().zip(ends).take_while(|(child, _)| child.start < pages.end);
            within.try_for_each(|(child, end)| {
                let pages = pages.start.max(child.start)..pages.end.min(end);
                walk_tree(&child.node, Some(&found), depth + 1, &pages, node, visit)
            })
        }
        Node::Extents(extents) => {
            let first = extents.partition_point(|extent| extent.end() <= pages.start);
            extents[first..]
                .iter()
                .map_while(|extent| extent.clip(pages.clone()))
                .try_for_each(visit)
        }
        _ => Err(Stop::Misplaced(*frame)),
    }
}

/// Returns the first `limit` extents of [`walk`], fetching nodes as they are needed.
pub async fn extents(
    frames: &dyn Frames,
    layers: &[Layer],
    pages: Range<u64>,
    limit: usize,
) -> Result<Vec<Extent>> {
    let (found, stopped) = extents_until_error(frames, layers, pages, limit).await;
    stopped.map_or(Ok(found), |(_, error)| Err(error))
}

/// Like [`extents`], but it also returns what it found before an unreadable node, and the pages
/// that lie under that node.
pub async fn extents_until_error(
    frames: &dyn Frames,
    layers: &[Layer],
    pages: Range<u64>,
    limit: usize,
) -> (Vec<Extent>, Option<(Range<u64>, Error)>) {
    let mut found: Vec<Extent> = Vec::new();
    // This keeps the nodes of one step, even if the shared cache evicts them at once.
    let mut held = HashMap::new();
    loop {
        let from = found.last().map_or(pages.start, Extent::end);
        let before = found.len();
        let node =
            |frame: &FrameRef| held.get(&frame.id).cloned().or_else(|| frames.cached_node(frame));
        let stop = walk(layers, from..pages.end, &node, &mut |extent| {
            found.push(extent);
            if found.len() < limit { Ok(()) } else { Err(Stop::Enough) }
        });
        match stop {
            Ok(()) | Err(Stop::Enough) => return (found, None),
            Err(Stop::Misplaced(frame)) => {
                return (found, Some((from..pages.end, misplaced(&frame))));
            }
            Err(Stop::Missing(missing)) => {
                if found.len() > before && held.len() > MAX_DEPTH * layers.len() {
                    held.clear();
                }
                match frames.load_nodes(&[missing.frame], &missing.nearby(layers)).await {
                    Ok(loaded) => {
                        held.extend(loaded.into_iter().map(|node| (missing.frame.id, node)))
                    }
                    Err(error) => return (found, Some((missing.pages, error))),
                }
            }
        }
    }
}

/// Loads the nodes that a walk of `pages` can need, a level at a time. That takes few round trips,
/// whereas [`extents`] finds the missing nodes one by one.
pub async fn load_range(frames: &dyn Frames, layers: &[Layer], pages: Range<u64>) -> Result<()> {
    let mut level: Vec<_> = layers.iter().map(|layer| layer.top).collect();
    for _ in 0..=MAX_DEPTH {
        for node in frames.load_nodes(&std::mem::take(&mut level), &[]).await? {
            let Node::Branch(children) = &*node else { continue };
            let first =
                children.partition_point(|child| child.start <= pages.start).saturating_sub(1);
            let within = children[first..].iter().take_while(|child| child.start < pages.end);
            level.extend(within.map(|child| child.node));
        }
        if level.is_empty() {
            break;
        }
    }
    Ok(())
}

/// Returns every node of the layers, a level at a time.
pub async fn nodes(frames: &dyn Frames, layers: &[Layer]) -> Result<Vec<FrameRef>> {
    nodes_under(frames, layers.iter().map(|layer| layer.top).collect()).await
}

/// Returns every node of the trees that have these `tops`.
pub async fn nodes_under(frames: &dyn Frames, tops: Vec<FrameRef>) -> Result<Vec<FrameRef>> {
    const AT_ONCE: usize = 256;
    let (mut all, mut read) = (tops, 0);
    while read < all.len() {
        let loaded = frames.load_nodes(&all[read..all.len().min(read + AT_ONCE)], &[]).await?;
        read += loaded.len();
        for node in loaded {
            if let Node::Branch(children) = &*node {
                all.extend(children.iter().map(|child| child.node));
            }
        }
    }
    Ok(all)
}

impl Missing {
    fn nearby(&self, layers: &[Layer]) -> Vec<FrameRef> {
        match self.parent.as_deref() {
            Some(Node::Branch(children)) => {
                children.iter().map(|&Child { node, .. }| node).collect()
            }
            _ => layers.iter().map(|layer| layer.top).collect(),
        }
    }
}
