//! Putting a checkpoint's changes into a root: which layers are merged, and the table that results.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use mica_format::frame::FrameRef;
use mica_format::node::{Extent, Layer, NODE_ENTRIES, Node, ObjectUse, Root};
use mica_format::{ObjectId, PAGE_BYTES};

use super::rewrite::{Changes, Rewrite};
use super::{Frames, NodeSink, Tally, extents};
use crate::Result;

/// How many extents of the layers that are merged away are in memory at once.
const MERGE_BATCH: usize = 1 << 17;

/// What the merge policy knows of a layer, or of changes.
#[derive(Clone, Copy, Debug, Default)]
struct Weight {
    extents: u64,
    data_pages: u64,
    zero_pages: u64,
}

impl Weight {
    const MAX_LAYERS: usize = 8;
    const BYTES_PER_EXTENT: u64 = 24;
    /// Less than this is not worth another step in every lookup.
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

    /// How many of the oldest `layers` stay as they are.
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

/// The root after `changes`, which are sorted and disjoint. `fold` merges every layer into one.
pub async fn apply(
    root: &Root,
    changes: Vec<Extent>,
    fold: bool,
    frames: &dyn Frames,
    sink: &mut dyn NodeSink,
) -> Result<Root> {
    let keep = if fold { 0 } else { Weight::of(&changes).layers_to_keep(&root.layers) };
    let (kept, merged) = root.layers.split_at(keep);
    let (target, uppers) =
        merged.split_first().map_or((None, merged), |(first, rest)| (Some(first), rest));

    let mut tally = Tally::default();
    let mut rewrite = Rewrite { sink, tally: &mut tally };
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
    let layer = top.map(|top| grown(target, top, rewrite.tally));
    for upper in uppers {
        rewrite.drop_tree(upper.top).await?;
    }

    let layers = kept.iter().copied().chain(layer).collect();
    update_table(Root { layers, ..root.clone() }, tally.used_pages, sink).await
}

fn grown(old: Option<&Layer>, top: FrameRef, tally: &Tally) -> Layer {
    let count =
        |field: fn(&Layer) -> u64, change| old.map_or(0, field).saturating_add_signed(change);
    Layer {
        top,
        extents: count(|layer| layer.extents, tally.extents),
        data_pages: count(|layer| layer.data_pages, tally.data_pages),
        zero_pages: count(|layer| layer.zero_pages, tally.zero_pages),
    }
}

/// The table does not count its own nodes. Whoever reads it has seen where they are.
async fn update_table(
    root: Root,
    used_pages: BTreeMap<ObjectId, i64>,
    sink: &mut dyn NodeSink,
) -> Result<Root> {
    let row = |(object, change)| {
        let (total_pages, total_bytes) = sink.size_of(&object);
        (ObjectUse { object, used_pages: 0, total_pages, total_bytes }, change)
    };
    let mut rows: Vec<_> =
        used_pages.into_iter().filter(|(_, change)| *change != 0).map(row).collect();
    rows.sort_by_key(|(row, _)| row.object.position());
    let mut tally = Tally::default();
    let table =
        Rewrite { sink, tally: &mut tally }.tree(root.table, UseChanges(rows.into())).await?;
    Ok(Root {
        table,
        stored_bytes: root.stored_bytes.saturating_add_signed(tally.stored_bytes),
        ..root
    })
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

/// For each object, the row that it gets if it has none, and the change to its used pages.
struct UseChanges(VecDeque<(ObjectUse, i64)>);

impl Changes for UseChanges {
    type Entry = ObjectUse;

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn split_off_below(&mut self, key: u64) -> Self {
        let count = self.0.partition_point(|(row, _)| key == u64::MAX || Self::key(row) < key);
        Self(self.0.drain(..count).collect())
    }

    fn apply_to(self, old: &[ObjectUse]) -> Vec<ObjectUse> {
        let mut rows: BTreeMap<_, _> =
            old.iter().map(|row| ((Self::key(row), row.object), *row)).collect();
        for (new, change) in self.0 {
            let row = rows.entry((Self::key(&new), new.object)).or_insert(new);
            debug_assert!(
                row.used_pages.checked_add_signed(change).is_some(),
                "a use was never counted"
            );
            // Were a count ever wrong, the object would stay for good rather than go too soon.
            row.used_pages = row.used_pages.checked_add_signed(change).unwrap_or(u64::MAX / 2);
        }
        rows.into_values().filter(|row| row.used_pages > 0).collect()
    }

    fn key(row: &ObjectUse) -> u64 {
        row.object.position()
    }

    fn entries(leaf: &Node) -> Option<&[ObjectUse]> {
        if let Node::Objects(uses) = leaf { Some(uses) } else { None }
    }

    fn leaf(uses: Vec<ObjectUse>) -> Node {
        Node::Objects(uses)
    }
}
