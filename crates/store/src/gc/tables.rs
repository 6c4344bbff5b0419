//! Reading the objects that a root needs from its table of uses.

use std::sync::Arc;

use futures::future::try_join_all;
use mica_format::ObjectId;
use mica_format::frame::FrameRef;
use mica_format::node::Node;

use crate::{Result, Store};

const NODES_IN_FLIGHT: usize = 32;

/// Visits the objects in the table, and those that hold it. It skips each subtree that is not new.
pub async fn visit_objects(
    store: &Store,
    table: FrameRef,
    mut is_new: impl FnMut(&FrameRef) -> bool,
    mut visit: impl FnMut(&ObjectId),
) -> Result<()> {
    let mut unread = vec![table];
    while !unread.is_empty() {
        let mut batch = unread.split_off(unread.len().saturating_sub(NODES_IN_FLIGHT));
        batch.retain(&mut is_new);
        let nodes = try_join_all(batch.iter().map(|frame| table_node(store, frame))).await?;
        for (frame, node) in batch.iter().zip(nodes) {
            visit(&frame.object);
            match &*node {
                Node::Branch(children) => unread.extend(children.iter().map(|child| child.node)),
                Node::Objects(uses) => uses.iter().for_each(|row| visit(&row.object)),
                Node::Extents(_) => return Err(crate::map::misplaced(frame)),
            }
        }
    }
    Ok(())
}

/// A frame is named by the hash of its bytes, so a remembered node lists the same objects.
async fn table_node(store: &Store, frame: &FrameRef) -> Result<Arc<Node>> {
    let tables = &store.memos().tables;
    if let Some(node) = tables.get(frame) {
        return Ok(node);
    }
    let node = store.node(frame).await?;
    tables.insert(*frame, node.clone(), 256 + node.memory_bytes());
    Ok(node)
}
