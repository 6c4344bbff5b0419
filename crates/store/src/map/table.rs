//! A root's table of the objects that it may use.

use std::collections::{BTreeMap, VecDeque};

use mica_format::ObjectId;
use mica_format::node::{Node, ObjectUse, Root};

use super::rewrite::{Changes, Rewrite, UsageDelta};
use super::{Frames, NodeSink, misplaced};
use crate::Result;

pub async fn rows(frames: &dyn Frames, root: &Root) -> Result<Vec<ObjectUse>> {
    let (mut rows, mut unread) = (Vec::new(), vec![Vec::from_iter(root.table)]);
    while let Some(batch) = unread.pop() {
        for (frame, node) in batch.iter().zip(frames.load_nodes(&batch, &[]).await?) {
            match &*node {
                Node::Branch(children) => {
                    unread.push(children.iter().map(|child| child.node).collect())
                }
                Node::Objects(uses) => rows.extend(uses),
                Node::Extents(_) => return Err(misplaced(frame)),
            }
        }
    }
    Ok(rows)
}

/// The table has no rows for its own nodes, since whoever reads it learns where they are.
pub async fn update(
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
    let mut delta = UsageDelta::default();
    let table =
        Rewrite { sink, delta: &mut delta }.tree(root.table, UseChanges(rows.into())).await?;
    Ok(Root {
        table,
        stored_bytes: root.stored_bytes.saturating_add_signed(delta.stored_bytes),
        ..root
    })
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
            // If a count were ever wrong, this would keep the object for ever rather than delete it
            // early.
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
