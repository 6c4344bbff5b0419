//! A B-tree with offsets as its keys, whose clones share every node that neither has changed.

use std::sync::Arc;

/// A node that reaches this many entries is split. Nodes are never merged, but empty ones go.
const FULL: usize = 64;

#[derive(Clone)]
pub struct Tree<V> {
    root: Arc<Node<V>>,
    len: u64,
}

#[derive(Clone)]
enum Node<V> {
    Leaf(Vec<(u64, V)>),
    /// Each child comes with a lower bound of its keys.
    Branch(Vec<Child<V>>),
}

type Child<V> = (u64, Arc<Node<V>>);

impl<V> Default for Tree<V> {
    fn default() -> Self {
        Self { root: Arc::new(Node::Leaf(Vec::new())), len: 0 }
    }
}

impl<V: Clone> Tree<V> {
    /// The keys must ascend.
    pub fn of_sorted(entries: impl IntoIterator<Item = (u64, V)>) -> Self {
        let mut len = 0;
        let mut level = group(entries.into_iter().inspect(|_| len += 1), Node::Leaf);
        while level.len() > 1 {
            level = group(level, Node::Branch);
        }
        level.pop().map_or_else(Self::default, |(_, root)| Self { root, len })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// Returns the last entry whose key is less than `end`.
    pub fn before(&self, end: u64) -> Option<&(u64, V)> {
        self.root.before(end)
    }

    /// Returns the entries from the key `start` on, in order.
    pub fn from(&self, start: u64) -> impl Iterator<Item = &(u64, V)> {
        let mut leaf: &[(u64, V)] = &[];
        let mut next_key = Some(start);
        std::iter::from_fn(move || {
            if leaf.is_empty() {
                leaf = self.root.leaf_from(next_key?);
            }
            let entry = leaf.split_off_first()?;
            next_key = entry.0.checked_add(1);
            Some(entry)
        })
    }

    /// Returns the value that the key had.
    pub fn insert(&mut self, key: u64, value: V) -> Option<V> {
        let (replaced, sibling) = Arc::make_mut(&mut self.root).insert(key, value);
        if let Some(sibling) = sibling {
            self.root = Arc::new(Node::Branch(vec![(0, self.root.clone()), sibling]));
        }
        self.len += u64::from(replaced.is_none());
        replaced
    }

    pub fn remove(&mut self, key: u64) -> Option<V> {
        let removed = Arc::make_mut(&mut self.root).remove(key)?;
        self.len -= 1;
        if self.len == 0 {
            *self = Self::default();
        }
        Some(removed)
    }
}

/// Makes nodes that are three quarters full.
fn group<T, V>(
    items: impl IntoIterator<Item = (u64, T)>,
    node: fn(Vec<(u64, T)>) -> Node<V>,
) -> Vec<Child<V>> {
    const ITEMS: usize = FULL * 3 / 4;
    let mut items = items.into_iter();
    let next = || {
        let mut some = Vec::with_capacity(ITEMS);
        some.extend(items.by_ref().take(ITEMS));
        Some((some.first()?.0, Arc::new(node(some))))
    };
    std::iter::from_fn(next).collect()
}

fn split<T, V>(items: &mut Vec<(u64, T)>, node: fn(Vec<(u64, T)>) -> Node<V>) -> Option<Child<V>> {
    let upper = (items.len() >= FULL).then(|| items.split_off(FULL / 2))?;
    Some((upper[0].0, Arc::new(node(upper))))
}

fn child_for<V>(children: &[Child<V>], key: u64) -> usize {
    children.partition_point(|it| it.0 <= key).saturating_sub(1)
}

impl<V: Clone> Node<V> {
    fn before(&self, end: u64) -> Option<&(u64, V)> {
        match self {
            Self::Leaf(entries) => entries[..entries.partition_point(|it| it.0 < end)].last(),
            Self::Branch(children) => {
                children[..=child_for(children, end)].iter().rev().find_map(|it| it.1.before(end))
            }
        }
    }

    /// Returns the entries from `start` on in the first leaf that has any.
    fn leaf_from(&self, start: u64) -> &[(u64, V)] {
        match self {
            Self::Leaf(entries) => &entries[entries.partition_point(|it| it.0 < start)..],
            Self::Branch(children) => {
                let mut leaves =
                    children[child_for(children, start)..].iter().map(|it| it.1.leaf_from(start));
                leaves.find(|it| !it.is_empty()).unwrap_or_default()
            }
        }
    }

    /// Also returns the new sibling of a node that was split.
    fn insert(&mut self, key: u64, value: V) -> (Option<V>, Option<Child<V>>) {
        match self {
            Self::Leaf(entries) => match entries.binary_search_by_key(&key, |it| it.0) {
                Ok(at) => (Some(std::mem::replace(&mut entries[at].1, value)), None),
                Err(at) => {
                    entries.insert(at, (key, value));
                    (None, split(entries, Self::Leaf))
                }
            },
            Self::Branch(children) => {
                let at = child_for(children, key);
                let (bound, child) = &mut children[at];
                *bound = key.min(*bound);
                let (replaced, sibling) = Arc::make_mut(child).insert(key, value);
                sibling.into_iter().for_each(|sibling| children.insert(at + 1, sibling));
                (replaced, split(children, Self::Branch))
            }
        }
    }

    fn remove(&mut self, key: u64) -> Option<V> {
        match self {
            Self::Leaf(entries) => {
                Some(entries.remove(entries.binary_search_by_key(&key, |it| it.0).ok()?).1)
            }
            Self::Branch(children) => {
                let at = child_for(children, key);
                let child = Arc::make_mut(&mut children[at].1);
                let removed = child.remove(key);
                if matches!(child, Self::Leaf(it) if it.is_empty())
                    || matches!(child, Self::Branch(it) if it.is_empty())
                {
                    children.remove(at);
                }
                removed
            }
        }
    }
}

#[test]
fn tree_acts_as_a_map_and_its_clones_stay_as_they_were() {
    use std::collections::BTreeMap;
    let mut map: BTreeMap<u64, u64> = (0..5000).map(|it| (1000 + it * 3, it)).collect();
    let (mut tree, mut clones) = (Tree::of_sorted(map.clone()), Vec::new());
    for step in 0..120_000u64 {
        let key = step.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 50;
        // Phases that mostly add take turns with phases that empty whole leaves.
        match map.range(key..).next().map(|(key, _)| *key).filter(|_| step / 20_000 % 2 == 1) {
            Some(key) => assert_eq!(tree.remove(key), map.remove(&key)),
            None => assert_eq!(tree.insert(key, step), map.insert(key, step)),
        }
        let pair = |(key, value): (&u64, &u64)| (*key, *value);
        assert_eq!(tree.before(key).copied(), map.range(..key).next_back().map(pair));
        assert_eq!(tree.from(key).next().copied(), map.range(key..).next().map(pair));
        if step % 7000 == 0 {
            clones.push((tree.clone(), map.clone()));
        }
    }
    for (tree, map) in clones {
        assert!(tree.len() == map.len() as u64 && tree.from(0).copied().eq(map));
    }
}
