//! Putting a checkpoint's changes into a root: which layers are merged, and how.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use mica_format::frame::FrameRef;
use mica_format::node::{Extent, Layer, NODE_ENTRIES, Node, Root};
use mica_format::{ObjectId, PAGE_BYTES};

use super::rewrite::{Changes, Rewrite, UsageDelta};
use super::{Frames, NodeSink, extents, table};
use crate::Result;

/// How many extents of the layers that are merged away are in memory at once.
const MERGE_BATCH: usize = 1 << 17;

/// What the merge policy knows of a layer, or of changes.
#[derive(Clone, Copy, Debug, Default)]
struct LayerSize {
    extents: u64,
    data_pages: u64,
    zero_pages: u64,
}

impl LayerSize {
    const MAX_LAYERS: usize = 8;
    const BYTES_PER_EXTENT: u64 = 24;
    /// A merge that rewrites less than this is always cheaper than another layer in every lookup.
    const TRIVIAL_BYTES: u64 = 64 << 10;

    fn add(&mut self, other: Self) {
        self.extents += other.extents;
        self.data_pages += other.data_pages;
        self.zero_pages += other.zero_pages;
    }

    /// Merging rewrites up to one leaf of `lower` for each extent here. That pays if it is little
    /// beside the data that these extents bring or free, or if the two are of like size anyway.
    fn pays_to_merge_into(self, lower: Self) -> bool {
        let cost_bytes =
            lower.extents.min(self.extents * NODE_ENTRIES as u64) * Self::BYTES_PER_EXTENT;
        let moved_bytes = (self.data_pages + self.zero_pages.min(lower.data_pages)) * PAGE_BYTES;
        cost_bytes <= Self::TRIVIAL_BYTES.max(moved_bytes / 16) || self.extents * 4 >= lower.extents
    }

    /// Returns how many of the oldest `layers` stay as they are.
    fn layers_to_keep(mut self, layers: &[Layer]) -> usize {
        for (index, layer) in layers.iter().enumerate().rev() {
            let lower = Self {
                extents: layer.extents,
                data_pages: layer.data_pages,
                zero_pages: layer.zero_pages,
            };
            if index + 1 < Self::MAX_LAYERS && !self.pays_to_merge_into(lower) {
                return index + 1;
            }
            self.add(lower);
        }
        0
    }

    fn of(changes: &[Extent]) -> Self {
        let pages = |data| {
            changes
                .iter()
                .filter(|extent| extent.data.is_some() == data)
                .map(|extent| extent.count)
                .sum()
        };
        Self { extents: changes.len() as u64, data_pages: pages(true), zero_pages: pages(false) }
    }
}

/// Returns the root after `changes`, which are sorted and disjoint. `fold` merges every layer into
/// one.
pub async fn apply(
    root: &Root,
    changes: Vec<Extent>,
    fold: bool,
    frames: &dyn Frames,
    sink: &mut dyn NodeSink,
) -> Result<Root> {
    let keep = if fold { 0 } else { LayerSize::of(&changes).layers_to_keep(&root.layers) };
    let (kept, merged) = root.layers.split_at(keep);
    let (target, uppers) =
        merged.split_first().map_or((None, merged), |(first, rest)| (Some(first), rest));

    let mut delta = UsageDelta::default();
    let mut rewrite = Rewrite { sink, delta: &mut delta };
    let mut top = target.map(|layer| layer.top);
    // Nothing lies below the oldest layer, so there zeros need no extent.
    let mut changes = Overlay { extents: changes.into(), keep_zeros: keep > 0 };
    let mut from = 0;
    while from < u64::MAX {
        let older = extents(frames, uppers, from..u64::MAX, MERGE_BATCH).await?;
        from = if older.len() < MERGE_BATCH { u64::MAX } else { older[older.len() - 1].end() };
        let newer = Overlay { keep_zeros: true, ..changes.split_off_below(from) };
        let batch =
            Overlay { extents: newer.apply_to(&older).into(), keep_zeros: changes.keep_zeros };
        top = rewrite.tree(top, batch).await?;
    }
    let layer = top.map(|top| grown(target, top, rewrite.delta));
    for upper in uppers {
        rewrite.drop_tree(upper.top).await?;
    }

    let layers = kept.iter().copied().chain(layer).collect();
    table::update(Root { layers, ..root.clone() }, delta.used_pages, sink).await
}

fn grown(old: Option<&Layer>, top: FrameRef, delta: &UsageDelta) -> Layer {
    let count =
        |field: fn(&Layer) -> u64, change| old.map_or(0, field).saturating_add_signed(change);
    Layer {
        top,
        extents: count(|layer| layer.extents, delta.extents),
        data_pages: count(|layer| layer.data_pages, delta.data_pages),
        zero_pages: count(|layer| layer.zero_pages, delta.zero_pages),
    }
}

/// Returns a root with the same contents, but with none of its nodes in `objects`.
pub async fn evacuate(
    root: &Root,
    objects: &BTreeSet<ObjectId>,
    sink: &mut dyn NodeSink,
) -> Result<Root> {
    let (mut root, mut delta) = (root.clone(), UsageDelta::default());
    for layer in &mut root.layers {
        layer.top = Rewrite { sink, delta: &mut delta }.evacuate(layer.top, objects).await?;
    }
    root = table::update(root, delta.used_pages, sink).await?;
    if let Some(table) = root.table {
        root.table = Some(
            Rewrite { sink, delta: &mut UsageDelta::default() }.evacuate(table, objects).await?,
        );
    }
    Ok(root)
}

/// Extents that replace whatever they overlap.
struct Overlay {
    extents: VecDeque<Extent>,
    keep_zeros: bool,
}

impl Changes for Overlay {
    type Entry = Extent;

    fn is_empty(&self) -> bool {
        self.extents.is_empty()
    }

    fn split_off_below(&mut self, key: u64) -> Self {
        let count = self.extents.partition_point(|extent| extent.start < key);
        let mut below: VecDeque<_> = self.extents.drain(..count).collect();
        if let Some(last) = below.back_mut()
            && let Some(rest) = last.clip(key..u64::MAX)
        {
            last.count -= rest.count;
            self.extents.push_front(rest);
        }
        Self { extents: below, keep_zeros: self.keep_zeros }
    }

    fn apply_to(self, mut old: &[Extent]) -> Vec<Extent> {
        let mut merged: Vec<Extent> = Vec::with_capacity(old.len() + self.extents.len());
        let mut push = |extent: Extent| {
            let wanted = extent.data.is_some() || self.keep_zeros;
            if wanted && !merged.last_mut().is_some_and(|last| last.absorb(&extent)) {
                merged.push(extent);
            }
        };
        let mut old_within = |gap: Range<u64>| {
            old = &old[old.partition_point(|extent| extent.end() <= gap.start)..];
            old.iter().map_while(move |extent| extent.clip(gap.clone()))
        };
        let mut next = 0;
        for extent in &self.extents {
            old_within(next..extent.start).chain([*extent]).for_each(&mut push);
            next = extent.end();
        }
        old_within(next..u64::MAX).for_each(&mut push);
        merged
    }

    fn key(extent: &Extent) -> u64 {
        extent.start
    }

    fn entries(leaf: &Node) -> Option<&[Extent]> {
        if let Node::Extents(extents) = leaf { Some(extents) } else { None }
    }

    fn leaf(extents: Vec<Extent>) -> Node {
        Node::Extents(extents)
    }
}

#[cfg(test)]
mod tests {
    use super::LayerSize;

    #[test]
    fn few_scattered_writes_are_not_merged_into_a_large_layer() {
        let size = |extents, data_pages| LayerSize { extents, data_pages, zero_pages: 0 };
        let large = size(1 << 20, 1 << 24);
        assert!(!size(1000, 1000).pays_to_merge_into(large));
        for changes in [size(1, 1), size(1000, 1 << 16), size(1 << 18, 1)] {
            assert!(changes.pays_to_merge_into(large), "{changes:?}");
        }
    }
}
