//! Changing a copy-on-write tree: only the nodes on the way to a change are written again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use mica_format::ObjectId;
use mica_format::frame::FrameRef;
use mica_format::node::{Child, NODE_ENTRIES, Node};

use super::frames::{MAX_DEPTH, misplaced};
use crate::Result;

/// Reads the nodes of an old tree, and takes those of the new one.
#[async_trait]
pub trait NodeSink: Send {
    async fn load(&mut self, frames: &[FrameRef]) -> Result<Vec<Arc<Node>>>;
    async fn store(&mut self, node: Node) -> Result<FrameRef>;
    fn note_replaced(&self, node: &FrameRef);
    /// Returns the pages and bytes of an object that was written along with the new nodes.
    fn size_of(&self, object: &ObjectId) -> (u32, u32);
}

/// How the references to objects changed. Every node that joins or leaves a layer is counted
/// whole, so the table is the sum over the root's nodes by construction.
#[derive(Default)]
pub struct UsageDelta {
    pub used_pages: BTreeMap<ObjectId, i64>,
    pub extents: i64,
    pub data_pages: i64,
    pub zero_pages: i64,
    pub stored_bytes: i64,
}

impl UsageDelta {
    /// `sign` is 1 for a node that joins, and -1 for one that leaves.
    pub fn count(&mut self, frame: &FrameRef, node: &Node, sign: i64) {
        self.add(frame.object, sign * i64::from(frame.pages));
        match node {
            Node::Branch(_) => {}
            Node::Objects(uses) => {
                self.stored_bytes +=
                    sign * uses.iter().map(|row| i64::from(row.total_bytes)).sum::<i64>();
            }
            Node::Extents(extents) => {
                self.extents += sign * extents.len() as i64;
                for extent in extents {
                    let pages = sign * extent.count as i64;
                    match extent.data {
                        Some(data) => {
                            self.data_pages += pages;
                            self.add(data.frame.object, pages);
                        }
                        None => self.zero_pages += pages,
                    }
                }
            }
        }
    }

    fn add(&mut self, object: ObjectId, pages: i64) {
        *self.used_pages.entry(object).or_default() += pages;
    }
}

/// A sorted set of changes to one kind of leaf.
pub trait Changes: Send + Sized {
    type Entry: Clone + Send + Sync;

    fn is_empty(&self) -> bool;
    /// Takes the changes below `key`.
    fn split_off_below(&mut self, key: u64) -> Self;
    /// Returns the entries of a leaf after these changes.
    fn apply_to(self, entries: &[Self::Entry]) -> Vec<Self::Entry>;
    fn key(entry: &Self::Entry) -> u64;
    fn entries(leaf: &Node) -> Option<&[Self::Entry]>;
    fn leaf(entries: Vec<Self::Entry>) -> Node;
}

pub struct Rewrite<'a> {
    pub sink: &'a mut dyn NodeSink,
    pub delta: &'a mut UsageDelta,
}

impl Rewrite<'_> {
    /// Returns the top of the tree after `changes`, or `None` if nothing is left of it.
    pub async fn tree<C: Changes>(
        &mut self,
        top: Option<FrameRef>,
        changes: C,
    ) -> Result<Option<FrameRef>> {
        if changes.is_empty() {
            return Ok(top);
        }
        let mut level = match top {
            Some(top) => {
                let node = self.sink.load(&[top]).await?.remove(0);
                self.subtree(top, node, changes, 0).await?
            }
            None => self.leaves::<C>(changes.apply_to(&[])).await?,
        };
        while level.len() > 1 {
            level = self.branches(level).await?;
        }
        Ok(level.pop().map(|child| child.node))
    }

    /// Returns the nodes that replace `node`.
    fn subtree<'s, C: Changes + 's>(
        &'s mut self,
        frame: FrameRef,
        node: Arc<Node>,
        changes: C,
        depth: usize,
    ) -> BoxFuture<'s, Result<Vec<Child>>> {
        let rewrite = async move {
            if let Node::Branch(children) = &*node
                && depth < MAX_DEPTH
            {
                let new = self.children(children, changes, depth).await?;
                if new == *children {
                    return Ok(vec![Child { start: new[0].start, node: frame }]);
                }
                self.remove(&frame, &node);
                return if new.len() > 1 { self.branches(new).await } else { Ok(new) };
            }
            let old = C::entries(&node).ok_or_else(|| misplaced(&frame))?;
            let new = changes.apply_to(old);
            if new.len() == old.len() && C::leaf(new.clone()) == *node {
                return Ok(vec![Child { start: C::key(&old[0]), node: frame }]);
            }
            self.remove(&frame, &node);
            self.leaves::<C>(new).await
        };
        rewrite.boxed()
    }

    async fn children<C: Changes>(
        &mut self,
        old: &[Child],
        mut changes: C,
        depth: usize,
    ) -> Result<Vec<Child>> {
        let ends = old.iter().skip(1).map(|next| next.start).chain([u64::MAX]);
        let shares: Vec<_> = old
            .iter()
            .zip(ends)
            .map(|(child, end)| (child, changes.split_off_below(end)))
            .collect();
        let touched =
            shares.iter().filter(|(_, share)| !share.is_empty()).map(|(child, _)| child.node);
        let mut loaded = self.sink.load(&touched.collect::<Vec<_>>()).await?.into_iter();
        let mut new = Vec::with_capacity(old.len());
        for (child, share) in shares {
            match (!share.is_empty()).then(|| loaded.next()).flatten() {
                Some(node) => new.extend(self.subtree(child.node, node, share, depth + 1).await?),
                None => new.push(*child),
            }
        }
        Ok(new)
    }

    async fn leaves<C: Changes>(&mut self, entries: Vec<C::Entry>) -> Result<Vec<Child>> {
        let mut leaves = Vec::new();
        for part in split_evenly(&entries, C::key) {
            leaves.push(self.store(C::key(&part[0]), C::leaf(part.to_vec())).await?);
        }
        Ok(leaves)
    }

    async fn branches(&mut self, children: Vec<Child>) -> Result<Vec<Child>> {
        let mut branches = Vec::new();
        for part in split_evenly(&children, |child| child.start) {
            branches.push(self.store(part[0].start, Node::Branch(part.to_vec())).await?);
        }
        Ok(branches)
    }

    async fn store(&mut self, start: u64, node: Node) -> Result<Child> {
        let frame = self.sink.store(node.clone()).await?;
        self.delta.count(&frame, &node, 1);
        Ok(Child { start, node: frame })
    }

    fn remove(&mut self, frame: &FrameRef, node: &Node) {
        self.delta.count(frame, node, -1);
        self.sink.note_replaced(frame);
    }

    /// Rewrites every node under `top` that lies in one of `objects`, and the ancestors of those.
    pub async fn evacuate(
        &mut self,
        top: FrameRef,
        objects: &BTreeSet<ObjectId>,
    ) -> Result<FrameRef> {
        let node = self.sink.load(&[top]).await?.remove(0);
        self.evacuate_node(top, node, objects, 0).await
    }

    fn evacuate_node<'s>(
        &'s mut self,
        frame: FrameRef,
        old: Arc<Node>,
        objects: &'s BTreeSet<ObjectId>,
        depth: usize,
    ) -> BoxFuture<'s, Result<FrameRef>> {
        let evacuate = async move {
            let mut new = Node::clone(&old);
            if let Node::Branch(children) = &mut new {
                let frames: Vec<_> = children.iter().map(|child| child.node).collect();
                let nodes = if depth < MAX_DEPTH {
                    self.sink.load(&frames).await?
                } else {
                    return Err(misplaced(&frame));
                };
                for (child, node) in children.iter_mut().zip(nodes) {
                    child.node = self.evacuate_node(child.node, node, objects, depth + 1).await?;
                }
            }
            if new == *old && !objects.contains(&frame.object) {
                return Ok(frame);
            }
            self.remove(&frame, &old);
            Ok(self.store(0, new).await?.node)
        };
        evacuate.boxed()
    }

    /// Counts a whole tree as gone.
    pub async fn drop_tree(&mut self, top: FrameRef) -> Result<()> {
        let mut stack = vec![vec![top]];
        while let Some(frames) = stack.pop() {
            for (frame, node) in frames.iter().zip(self.sink.load(&frames).await?) {
                self.remove(frame, &node);
                if let Node::Branch(children) = &*node {
                    stack.push(children.iter().map(|child| child.node).collect());
                }
            }
        }
        Ok(())
    }
}

/// Cuts `entries` into nodes of about equal size. Entries with one key stay together.
fn split_evenly<T>(mut entries: &[T], key: impl Fn(&T) -> u64) -> Vec<&[T]> {
    let mut parts = Vec::new();
    while !entries.is_empty() {
        let mut len = entries.len().div_ceil(entries.len().div_ceil(NODE_ENTRIES));
        while entries.get(len).is_some_and(|next| key(next) == key(&entries[len - 1])) {
            len += 1;
        }
        parts.extend(entries.split_off(..len));
    }
    parts
}
