//! Choosing the copy that a new one starts from, so that what is shared in the source is shared in
//! the destination. A poor choice costs only time and space.

use std::collections::{BTreeMap, HashMap};

use mica_format::node::Root;
use mica_format::record::Contents;
use mica_format::{Hash, Id, Space};

use super::destination::Copied;
use crate::{Head, Subject};

/// Names can be reused, so the chain of parents may be a cycle.
const MAX_ANCESTORS: usize = 16;

/// Copies by the time of their data.
type Timeline = BTreeMap<(u64, Subject), Copied>;

#[derive(Default)]
pub struct Bases {
    by_name: HashMap<Subject, Copied>,
    by_root: HashMap<Vec<Hash>, Subject>,
    /// A disk keeps its UUID when it is renamed.
    by_uuid: HashMap<Id, Subject>,
    /// Each disk's copy, along with those of its snapshots.
    families: HashMap<Subject, Timeline>,
    /// For each name, one that descends from it. That helps if the name itself is not copied.
    descendants: HashMap<Subject, Subject>,
    parents: HashMap<Subject, Subject>,
}

fn parent_of(contents: &Contents) -> Option<Subject> {
    let (space, name) = contents.parent.as_ref()?.split_once(':')?;
    let name = name.split('@').next()?.parse().ok()?;
    Some(if space == "disk" { Subject::disk(&name) } else { Subject::snapshot(&name) })
}

/// Returns the disk that a snapshot was taken of, or else the name itself.
pub fn family_of(subject: &Subject, contents: &Contents) -> Subject {
    let parent = parent_of(contents).filter(|_| subject.space == Space::Snapshot);
    parent.filter(|parent| parent.space == Space::Disk).unwrap_or_else(|| subject.clone())
}

fn tops(root: &Root) -> Vec<Hash> {
    root.layers.iter().map(|layer| layer.top.id).collect()
}

impl Bases {
    pub fn learn_parent(&mut self, subject: &Subject, contents: &Contents) {
        self.parents.extend(parent_of(contents).map(|parent| (subject.clone(), parent)));
    }

    /// Adds a copy, in place of any earlier one of its name.
    pub fn insert(&mut self, copy: Copied) {
        let (subject, contents) = (&copy.subject, &copy.head.contents);
        self.learn_parent(subject, contents);
        if let Some(old) = self.by_name.insert(subject.clone(), copy.clone())
            && let Some(family) = self.families.get_mut(&family_of(subject, &old.head.contents))
        {
            family.remove(&(old.provenance.time_ms, old.subject));
        }
        for ancestor in self.ancestors(subject) {
            self.descendants.insert(ancestor, subject.clone());
        }
        self.by_root.insert(tops(&copy.provenance.root), subject.clone());
        self.by_uuid.insert(contents.uuid, subject.clone());
        let family = self.families.entry(family_of(subject, contents)).or_default();
        family.insert((copy.provenance.time_ms, subject.clone()), copy);
    }

    pub fn get(&self, subject: &Subject) -> Option<&Copied> {
        self.by_name.get(subject)
    }

    fn ancestors(&self, subject: &Subject) -> Vec<Subject> {
        let chain = std::iter::successors(self.parents.get(subject), |it| self.parents.get(it));
        chain.take(MAX_ANCESTORS).cloned().collect()
    }

    /// Returns the family's last copy up to that time, or else its first.
    fn nearest(&self, family: &Subject, time_ms: u64) -> Option<&Copied> {
        let mut copies = self.families.get(family)?.values();
        let first = copies.clone().next();
        copies.rfind(|copy| copy.provenance.time_ms <= time_ms).or(first)
    }

    /// Returns the copy that is likely to differ least from `head`.
    pub fn best_for(&self, subject: &Subject, head: &Head) -> Option<&Copied> {
        let (contents, own) = (&head.contents, self.get(subject));
        let wanted = tops(&contents.root);
        let twin = self.by_root.get(&wanted).and_then(|twin| self.get(twin));
        let relative = |ancestor: &Subject| {
            let snapshot = self.get(ancestor).filter(|_| ancestor.space == Space::Snapshot);
            let descendant = || self.get(self.descendants.get(ancestor)?);
            snapshot.or_else(|| self.nearest(ancestor, contents.created_ms)).or_else(descendant)
        };
        let best = (own.into_iter().chain(twin))
            .find(|copy| tops(&copy.provenance.root) == wanted)
            .or_else(|| self.nearest(&family_of(subject, contents), head.time_ms))
            .or_else(|| self.get(self.by_uuid.get(&contents.uuid)?))
            .or_else(|| self.ancestors(subject).iter().find_map(relative))
            .or_else(|| self.get(self.descendants.get(subject)?))?;
        // Building on the name's own copy saves the requests that protect another's.
        let is_as_good = |own: &&Copied| own.provenance.root.layers == best.provenance.root.layers;
        Some(own.filter(is_as_good).unwrap_or(best))
    }
}
