//! Watches the bucket from outside, and checks every commit in it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use mica_format::frame::FrameRef;
use mica_format::node::{Node, Root};
use mica_format::record::{Point, Record, RecordId};
use mica_format::{Name, ObjectId, Space, WriterId};
use mica_store::{Head, Store, Subject};

use super::*;
use crate::random::guest::Versions;

pub struct Oracle {
    world: World,
    store: Store,
    shape: Shape,
    pub writers: HashMap<WriterId, Arc<Mutex<Guest>>>,
    /// Every commit that was ever seen, by its key.
    commits: BTreeMap<String, Seen>,
    /// The commits that their writers were told count.
    counted: BTreeSet<(Name, Point)>,
    /// The roots that readers rely on now.
    pub pinned: Vec<Root>,
    read: HashMap<Vec<FrameRef>, (Versions, BTreeSet<ObjectId>)>,
    /// Checks that operations have left for the oracle.
    pub promised: Arc<Mutex<Vec<Promise>>>,
    checked_changes: u64,
}

/// A commit, and the instant of its guest that it must cover.
type Promise = (Arc<Mutex<Guest>>, Head, usize);

struct Seen {
    subject: Subject,
    id: RecordId,
    record: Record,
    /// `None` if its objects were gone when it was first seen, as a void commit's may be.
    versions: Option<Versions>,
}

impl Oracle {
    pub fn new(world: &World, shape: Shape) -> Self {
        let (writers, commits, counted, pinned, read, promised) = Default::default();
        Self {
            world: world.clone(),
            store: world.store(),
            shape,
            writers,
            commits,
            counted,
            pinned,
            read,
            promised,
            checked_changes: 0,
        }
    }

    /// The disk that `root` describes, and the objects that it takes to read it and to mark it.
    /// It follows the format on its own, with none of the engine's code for maps.
    fn read_root(&mut self, root: &Root) -> Option<&(Versions, BTreeSet<ObjectId>)> {
        let tops: Vec<_> = root.layers.iter().map(|layer| layer.top).chain(root.table).collect();
        if !self.read.contains_key(&tops) {
            let (mut bytes, mut objects) =
                (vec![0; self.shape.bytes().next_multiple_of(4096)], BTreeSet::new());
            let mut frames: HashMap<FrameRef, Vec<u8>> = HashMap::new();
            let mut load = |frame: &FrameRef| {
                if objects.insert(frame.object) || !frames.contains_key(frame) {
                    let object = self.world.bucket.object(&frame.object.key())?;
                    frames.insert(
                        *frame,
                        self.store.codec().decode(frame, &object[frame.offset as usize..]).unwrap(),
                    );
                }
                frames.get(frame).cloned()
            };
            let mut unread: Vec<_> = tops.iter().rev().copied().collect();
            while let Some(frame) = unread.pop() {
                match Node::decode(&load(&frame)?).unwrap() {
                    Node::Branch(children) => {
                        unread.extend(children.iter().map(|child| child.node))
                    }
                    Node::Objects(_) => {}
                    Node::Extents(extents) => {
                        for extent in extents {
                            let into = &mut bytes
                                [extent.start as usize * 4096..extent.end() as usize * 4096];
                            match extent.data {
                                Some(data) => into.copy_from_slice(
                                    &load(&data.frame)?[usize::from(data.slot) * 4096..]
                                        [..into.len()],
                                ),
                                None => into.fill(0),
                            }
                        }
                    }
                }
            }
            self.read
                .insert(tops.clone(), (self.shape.parse(0, &bytes[..self.shape.bytes()]), objects));
        }
        self.read.get(&tops)
    }

    pub fn can_read(&mut self, root: &Root) -> bool {
        self.read_root(root).is_some()
    }

    pub fn versions(&mut self, root: &Root) -> Versions {
        self.read_root(root).expect("a root that is in use has lost an object").0.clone()
    }

    fn is_whole(&mut self, root: &Root) -> bool {
        let bucket = self.world.bucket.clone();
        self.read_root(root)
            .is_some_and(|(_, objects)| objects.iter().all(|object| bucket.has(&object.key())))
    }

    pub fn count(&mut self, disk: &Name, commit: RecordId) {
        self.counted.insert((disk.clone(), commit.point()));
    }

    pub async fn check(&mut self) {
        self.store.open().await.unwrap();
        assert_eq!(self.world.bucket.rewritten_key(), None);
        let promised = std::mem::take(&mut *self.promised.lock());
        for (guest, head, since) in promised {
            // It may be superseded and collected by now.
            if let Some((versions, _)) = self.read_root(&head.contents.root) {
                guest.lock().assert_was(versions, since, "the commit that an operation returned");
            }
        }
        if std::mem::replace(&mut self.checked_changes, self.world.bucket.changes())
            != self.checked_changes
        {
            self.check_new_commits();
            self.check_nothing_needed_is_gone();
        }
        self.check_counted_commits_are_never_passed_over();
    }

    fn check_new_commits(&mut self) {
        // Oldest first, so that a commit finds the one that it follows.
        for key in ["snapshots/", "disks/"]
            .iter()
            .flat_map(|folder| self.world.bucket.keys(folder))
            .rev()
            .collect::<Vec<_>>()
        {
            let [folder, name, file] = key.split('/').collect::<Vec<_>>()[..] else {
                unreachable!()
            };
            let id = RecordId::from_file_name(file).unwrap();
            if !id.kind.is_commit() || self.commits.contains_key(&key) {
                continue;
            }
            let subject = Subject {
                space: if folder == "disks" { Space::Disk } else { Space::Snapshot },
                name: name.parse().unwrap(),
            };
            let (record, _) = self
                .store
                .codec()
                .open::<Record>(&self.world.bucket.object(&key).unwrap(), &key)
                .unwrap();
            let versions = record
                .contents
                .as_ref()
                .and_then(|contents| Some(self.read_root(&contents.root)?.0.clone()));
            let before = record
                .follows
                .and_then(|follows| self.commits.get(&subject.key(&follows))?.versions.as_ref());
            match (&versions, before, self.writers.get(&id.writer)) {
                (Some(versions), Some(before), _) if record.coverage.maintenance => {
                    assert_eq!(versions, before, "{key} is no mere maintenance")
                }
                (Some(versions), _, Some(guest)) => guest.lock().assert_was(versions, 0, &key),
                _ => {}
            }
            self.commits.insert(key, Seen { subject, id, record, versions });
        }
    }

    /// Promise 11.
    fn check_nothing_needed_is_gone(&mut self) {
        let present = self.commits.iter().filter(|(key, _)| self.world.bucket.has(key));
        let mut states: BTreeMap<&Subject, &Seen> = BTreeMap::new();
        present.for_each(|(_, seen)| _ = states.entry(&seen.subject).or_insert(seen));
        let mut newest: BTreeMap<&Subject, &Seen> = BTreeMap::new();
        self.commits.values().for_each(|seen| _ = newest.entry(&seen.subject).or_insert(seen));
        for (subject, seen) in newest.iter().filter(|(_, seen)| seen.record.contents.is_some()) {
            assert!(
                states.get(subject).is_some_and(|state| state.id.point() >= seen.id.point()),
                "the state of {subject} is gone"
            );
        }
        let roots = states.values().filter_map(|seen| {
            Some((seen.subject.to_string(), seen.record.contents.as_ref()?.root.clone()))
        });
        for (owner, root) in roots
            .chain(self.pinned.iter().map(|root| ("a reader".into(), root.clone())))
            .collect::<Vec<_>>()
        {
            assert!(self.is_whole(&root), "{owner} has lost an object");
        }
    }

    /// Promise 9, and 6: once a writer is told that a commit counts, every later owner builds on it.
    fn check_counted_commits_are_never_passed_over(&self) {
        for Seen { subject, id, record, .. } in
            self.commits.values().filter(|seen| seen.subject.space == Space::Disk)
        {
            let after =
                record.follows.map_or(Point { epoch: 0, sequence: 0 }, |follows| follows.point());
            let between = self
                .counted
                .range((subject.name.clone(), after)..(subject.name.clone(), id.point()));
            let passed: Vec<_> = between.filter(|(_, point)| *point != after).collect();
            assert!(passed.is_empty(), "{} of {subject} passes over {passed:?}", id.point());
        }
    }

    /// Promise 11, for history: every restore point that is offered can be read.
    pub async fn check_history(&mut self) {
        for subject in self.store.all_subjects().await.unwrap() {
            for head in self.store.history(&subject).await.unwrap_or_default() {
                assert!(
                    self.is_whole(&head.contents.root),
                    "{subject} offers {}, which has lost an object",
                    head.id.point()
                );
            }
        }
    }
}
