//! Copying a store to another: what is copied, what it costs, and what is left alone.

mod interrupted;
mod random;

use std::collections::BTreeMap;

use mica_format::cipher::Secret;
use mica_format::record::Holder;
use mica_store::When;
use mica_store::copy::{CopyError, Destination, Options, Outcome, Refusal, Run, Selector};
use mica_testkit::sim::{MemBucket, simulate};
use mica_testkit::{KIB, MIB, assert_same, noise};
use tokio::time::sleep;

use crate::*;

const KEY: Option<Secret> = Some(Secret([9; 32]));

type Outcomes = BTreeMap<Subject, Outcome>;

/// A process that copies from one world's store to another's, over links of its own.
struct Copier {
    source: World,
    destination: World,
    down: MemBucket,
    up: MemBucket,
    options: Options,
}

/// What a copier has asked of both stores.
#[derive(Debug)]
struct Traffic {
    requests: usize,
    received_bytes: usize,
    sent_bytes: usize,
}

impl Copier {
    /// The destination is a new store.
    async fn new(source: &World, key: Option<Secret>) -> Self {
        Self::between(source, &source.with_another_store(key).await)
    }

    fn between(source: &World, destination: &World) -> Self {
        let (down, up) = (source.bucket.another_link(), destination.bucket.another_link());
        let (source, destination) = (source.clone(), destination.clone());
        Self { source, destination, down, up, options: Options::default() }
    }

    /// It remembers nothing from an earlier run.
    async fn try_run(&self) -> Result<Outcomes, CopyError> {
        let run = Run {
            source: &self.source.store_on(&self.down),
            destination: &Destination::new(&self.destination.store_on(&self.up)),
            holder: &Holder::default(),
            options: &self.options,
            progress: Arc::default(),
            on_copied: &|_, _| {},
        };
        Box::pin(run.copy()).await
    }

    /// Makes a run that has to bring every name up to date.
    async fn run(&self) -> Outcomes {
        let outcomes = self.try_run().await.unwrap();
        let is_bad = |it: &Outcome| matches!(it, Outcome::Refused(_) | Outcome::Failed(_));
        assert!(!outcomes.values().any(is_bad), "{outcomes:?}");
        outcomes
    }

    async fn refusal(&self, subject: &Subject) -> Refusal {
        match self.try_run().await.unwrap().remove(subject) {
            Some(Outcome::Refused(refusal)) => refusal,
            outcome => panic!("{subject} was not refused: {outcome:?}"),
        }
    }

    /// Returns the traffic since the last call, and checks that the source was only read.
    fn traffic(&self) -> Traffic {
        let mut requests = self.down.take_requests();
        assert!(requests.iter().all(|it| !matches!(it.verb, Verb::Put | Verb::Delete)));
        requests.extend(self.up.take_requests());
        let bytes = |is_put| {
            requests.iter().filter(|it| (it.verb == Verb::Put) == is_put).map(|it| it.bytes).sum()
        };
        Traffic { requests: requests.len(), received_bytes: bytes(false), sent_bytes: bytes(true) }
    }
}

fn disk(text: &str) -> Subject {
    Subject::disk(&name(text))
}

fn snapshot(text: &str) -> Subject {
    Subject::snapshot(&name(text))
}

/// Reads the start of a source's bytes on a new node. It leaves no pin that would hold GC back.
async fn read_source(world: &World, source: Source, len: usize) -> Vec<u8> {
    let (node, reader, settings) = (world.node().await, name("reader"), Edit::default());
    let fork = node.engine().attach_ephemeral(&reader, &source, &settings, Default::default());
    let fork = Box::pin(fork).await.unwrap();
    let mut bytes = Vec::new();
    for at in (0..len).step_by(4 * MIB) {
        bytes.extend(read(&fork, at, (len - at).min(4 * MIB)).await);
    }
    Box::pin(fork.detach(true)).await.unwrap();
    bytes
}

async fn read_name(world: &World, subject: &Subject, len: usize) -> Vec<u8> {
    let source = match subject.space {
        mica_format::Space::Disk => Source::LastCommit(subject.name.clone()),
        mica_format::Space::Snapshot => Source::Snapshot(subject.name.clone()),
    };
    read_source(world, source, len).await
}

/// Checks the name's bytes, that every restore point is intact, and that nobody holds it.
async fn check(world: &World, subject: &Subject, expected: &[u8]) {
    assert_same(&read_name(world, subject, expected.len()).await, expected);
    assert_eq!(Verifier::new(&world.store(), true).check(subject).await.unwrap(), []);
    assert_eq!(world.store().summary(subject).await.unwrap().held, None);
    assert_eq!(world.bucket.rewritten_key(), None);
}

async fn exists(world: &World, subject: &Subject) -> bool {
    world.store().listing(subject).await.unwrap().live_state().is_some()
}

async fn purge(world: &World, subject: &Subject) {
    let (store, holder) = (world.store(), Holder::default());
    Box::pin(store.remove(subject, &holder, true, |_| Ok::<_, mica_store::Error>(())))
        .await
        .unwrap();
}

async fn collect_eagerly(world: &World) {
    Box::pin(collect(&world.node().await, EAGER)).await;
}

/// An attached disk, and the bytes that it has.
struct Guest {
    disk: Arc<Disk>,
    bytes: Vec<u8>,
    writes: u64,
}

impl Guest {
    async fn new(node: &SimNode, disk: &str, len: usize) -> Self {
        Self { disk: node.create(disk, 100 * GIB).await, bytes: vec![0; len], writes: 0 }
    }

    async fn write(&mut self, at: usize, len: usize) {
        self.writes += 1;
        self.bytes[at..][..len].copy_from_slice(&noise(self.writes, len));
        write(&self.disk, at, &self.bytes[at..][..len]).await;
    }

    async fn zero(&mut self, at: usize, len: usize) {
        self.bytes[at..][..len].fill(0);
        write(&self.disk, at, &self.bytes[at..][..len]).await;
    }

    async fn commit(&mut self, at: usize, len: usize) {
        self.write(at, len).await;
        self.sync().await;
    }

    async fn sync(&self) {
        Box::pin(self.disk.sync()).await.unwrap();
    }
}

async fn take_snapshot(node: &SimNode, disk: &str, snapshot: &str) {
    sleep(seconds(1)).await;
    Box::pin(node.engine().create_snapshot(&name(disk), &name(snapshot), false)).await.unwrap();
    sleep(seconds(1)).await;
}

#[test]
fn change_of_a_mebibyte_costs_little_from_plain_to_encrypted_and_back() {
    for (seed, key, is_scattered) in [(0, KEY, false), (4, None, true)] {
        simulate(seed, async |world| {
            let (node, copier) = (world.node().await, Copier::new(&world, key).await);
            let mut guest = Guest::new(&node, "d", 32 * MIB).await;
            for at in (0..32 * MIB).step_by(8 * KIB) {
                guest.write(at, 4 * KIB).await;
            }
            guest.sync().await;
            copier.run().await;
            let first = copier.traffic();
            assert!(first.received_bytes < 17 * MIB && first.sent_bytes < 17 * MIB, "{first:?}");

            for round in 0..3 {
                if is_scattered {
                    for page in 0..256 {
                        guest.write(page * 128 * KIB + round * 4 * KIB, 4 * KIB).await;
                    }
                } else {
                    guest.write((3 + 8 * round) * MIB + 12 * KIB, MIB).await;
                }
                guest.sync().await;
                copier.run().await;
                let traffic = copier.traffic();
                let bytes = traffic.received_bytes.max(traffic.sent_bytes);
                // The second checkpoint merges the layers. Scattered pages then touch all 20 nodes
                // of the map, each of which is saved anew and deleted.
                let requests = if is_scattered && round == 1 { 50 + 2 * 20 } else { 50 };
                assert!(traffic.requests < requests && bytes < 2 * MIB, "{round}: {traffic:?}");
            }
            assert!(guest.disk.head().contents.root.layers.len() > 1);
            assert!(matches!(copier.run().await[&disk("d")], Outcome::Unchanged));
            assert!(matches!(copier.traffic(), Traffic { requests: ..=14, sent_bytes: 0, .. }));

            guest.zero(MIB, 2 * MIB + 4 * KIB).await;
            guest.sync().await;
            collect_eagerly(&copier.destination).await;
            copier.run().await;
            check(&copier.destination, &disk("d"), &guest.bytes).await;
        });
    }
}

#[test]
fn saved_map_keeps_a_copy_incremental_and_its_loss_costs_only_time() {
    simulate(1, async |world| {
        let (node, copier) = (world.node().await, Copier::new(&world, KEY).await);
        let mut guest = Guest::new(&node, "d", 8 * MIB).await;
        guest.commit(0, 8 * MIB).await;
        copier.run().await;
        let saved = || copier.destination.bucket.keys("copies/");
        let count = saved().len();
        for is_lost in [false, true] {
            guest.zero(MIB, 64 * KIB).await;
            guest.commit(5 * MIB, 64 * KIB).await;
            let old = world.store().history(&disk("d")).await.unwrap().remove(1).contents.root;
            Box::pin(collect(&node, EAGER)).await;
            assert!(is_lost || !world.bucket.has(&old.layers[0].top.object.key()));
            for key in saved().iter().filter(|key| is_lost && key.contains("/maps/")) {
                copier.destination.bucket.tamper(key, Some(b"damaged".into()));
            }
            copier.traffic();
            copier.run().await;
            assert!(is_lost || copier.traffic().received_bytes < 256 * KIB);
            check(&copier.destination, &disk("d"), &guest.bytes).await;
            assert_eq!(saved().len(), count);
        }
    });
}

#[test]
fn snapshots_and_forks_share_in_the_copy_what_they_share_in_the_source() {
    simulate(4, async |world| {
        let (node, mut copier) = (world.node().await, Copier::new(&world, KEY).await);
        let (mut guest, mut versions) = (Guest::new(&node, "d", 4 * MIB).await, Vec::new());
        guest.write(0, 4 * MIB).await;
        for round in 0..6 {
            guest.write(round * 300 * KIB, 64 * KIB).await;
            take_snapshot(&node, "d", &format!("s{round}")).await;
            versions.push(guest.bytes.clone());
            if round == 2 {
                copier.run().await;
            }
        }
        guest.commit(0, 4 * KIB).await;
        let forked = fork(&node, "s1", "f", 0).await;
        write(&forked, 3 * MIB, b"forked").await;
        forked.sync().await.unwrap();
        copier.options.names = vec![Selector { space: None, name: name("f") }];
        assert_eq!(copier.run().await.len(), 1);
        copier.options.names.clear();
        copier.run().await;

        let traffic = copier.traffic();
        assert!(traffic.received_bytes < 5 * MIB && traffic.sent_bytes < 5 * MIB, "{traffic:?}");
        collect_eagerly(&copier.destination).await;
        for (round, bytes) in versions.iter().enumerate() {
            check(&copier.destination, &snapshot(&format!("s{round}")), bytes).await;
        }
        check(&copier.destination, &disk("d"), &guest.bytes).await;
        versions[1][3 * MIB..][..6].copy_from_slice(b"forked");
        check(&copier.destination, &disk("f"), &versions[1]).await;
    });
}

#[test]
fn history_keeps_each_restore_point_with_its_time() {
    simulate(2, async |world| {
        let (node, mut copier) = (world.node().await, Copier::new(&world, KEY).await);
        copier.options.history = true;
        let (mut guest, mut versions) = (Guest::new(&node, "d", MIB).await, Vec::new());
        for round in 0..6 {
            guest.commit(round * 100 * KIB, 128 * KIB).await;
            versions.push((guest.disk.head().time_ms, guest.bytes.clone()));
            sleep(seconds(600)).await;
            if round % 3 == 2 {
                copier.run().await;
            }
        }
        assert_eq!(copier.destination.store().history(&disk("d")).await.unwrap().len(), 7);
        for (time_ms, bytes) in versions {
            let then = Source::Disk(name("d"), Some(When::Time(time_ms + 1000)));
            assert_same(&read_source(&copier.destination, then, MIB).await, &bytes);
        }
    });
}

#[test]
fn disk_that_was_used_in_the_destination_or_is_unrelated_is_never_overwritten() {
    simulate(3, async |world| {
        let (node, mut copier) = (world.node().await, Copier::new(&world, None).await);
        copier.options.delete = true;
        let (there, mut guest) =
            (copier.destination.node().await, Guest::new(&node, "d", MIB).await);
        guest.commit(0, MIB).await;
        copier.run().await;
        let mut kept = guest.bytes.clone();
        guest.commit(0, 4 * KIB).await;

        let attached = there.attach("d").await;
        assert_eq!(copier.refusal(&disk("d")).await, Refusal::Held);
        attached.detach(false).await.unwrap();
        assert_eq!(copier.refusal(&disk("d")).await, Refusal::Changed);
        let attached = there.attach("d").await;
        write(&attached, 0, b"newer").await;
        kept[..5].copy_from_slice(b"newer");
        attached.detach(false).await.unwrap();
        assert_eq!(copier.refusal(&disk("d")).await, Refusal::Changed);

        stored_disk(&copier.destination, "own", &noise(1, MIB)).await;
        stored_disk(&world, "own", &noise(2, MIB)).await;
        stored_disk(&world, "new", &noise(3, MIB)).await;
        assert_eq!(copier.refusal(&disk("own")).await, Refusal::Unrelated);

        // A third store has none of these names but one, and that from another disk.
        let mut other = Copier::between(&world.with_another_store(None).await, &copier.destination);
        other.options.delete = true;
        other.run().await;
        stored_disk(&other.source, "new", &noise(4, MIB)).await;
        assert_eq!(other.refusal(&disk("new")).await, Refusal::Unrelated);
        for (name, bytes) in [("d", kept), ("own", noise(1, MIB)), ("new", noise(3, MIB))] {
            check(&copier.destination, &disk(name), &bytes).await;
        }

        there.engine().delete(&disk("d")).await.unwrap();
        copier.try_run().await.unwrap();
        check(&copier.destination, &disk("d"), &guest.bytes).await;
        let onto_itself = Copier::between(&world, &world).try_run().await;
        assert!(matches!(onto_itself, Err(CopyError::SameStore(_))));
    });
}

#[test]
fn deletion_is_passed_on_only_when_asked() {
    simulate(5, async |world| {
        let (node, mut copier) = (world.node().await, Copier::new(&world, None).await);
        let (engine, to) = (node.engine(), copier.destination.clone());
        let edit = async |disk: &str, key: &str, value: &str| {
            engine
                .edit_disk(&name(disk), Edit::Set(vec![(key.into(), value.into())]))
                .await
                .unwrap()
        };
        for (seed, name) in (0..).zip(["gone", "anew", "protected", "expiring"]) {
            stored_disk(&world, name, &noise(seed, 64 * KIB)).await;
        }
        edit("protected", "protect", "true").await;
        edit("expiring", "expires", "2040-01-01T00:00:00Z").await;
        copier.run().await;
        let expires = async || {
            let head = to.store().summary(&disk("expiring")).await.unwrap().head;
            head.contents.settings.contains_key("expires")
        };
        assert!(!expires().await);

        edit("protected", "protect", "false").await;
        for name in ["gone", "anew", "protected"] {
            purge(&world, &disk(name)).await;
        }
        stored_disk(&world, "anew", &noise(9, 64 * KIB)).await;
        assert_eq!(copier.refusal(&disk("anew")).await, Refusal::Recreated);
        collect_eagerly(&to).await;
        check(&to, &disk("gone"), &noise(0, 64 * KIB)).await;
        check(&to, &disk("anew"), &noise(1, 64 * KIB)).await;

        copier.options.delete = true;
        assert_eq!(copier.refusal(&disk("protected")).await, Refusal::Protected);
        assert!(!exists(&to, &disk("gone")).await && expires().await);
        assert!(to.bucket.keys("copies/disks/gone/").is_empty());
        check(&to, &disk("anew"), &noise(9, 64 * KIB)).await;
        to.node().await.engine().undelete(&name("gone")).await.unwrap();
        check(&to, &disk("gone"), &noise(0, 64 * KIB)).await;
    });
}

#[test]
fn damage_in_the_source_fails_its_name_and_no_other() {
    simulate(6, async |world| {
        let copier = Copier::new(&world, None).await;
        stored_disk(&world, "damaged", &noise(1, 4 * MIB)).await;
        let chunk = world.bucket.keys("chunks/").remove(0);
        stored_disk(&world, "intact", &noise(2, MIB)).await;
        flip_a_bit(&world, &chunk, MIB);
        let outcomes = copier.try_run().await.unwrap();
        assert!(matches!(outcomes[&disk("damaged")], Outcome::Failed(_)), "{outcomes:?}");
        assert!(!exists(&copier.destination, &disk("damaged")).await);
        check(&copier.destination, &disk("intact"), &noise(2, MIB)).await;
    });
}

#[test]
fn damaged_name_fails_and_its_copy_is_not_deleted() {
    simulate(1, async |world| {
        let mut copier = Copier::new(&world, None).await;
        for name in ["a", "b"] {
            stored_disk(&world, name, &noise(1, 4 * KIB)).await;
        }
        copier.run().await;
        flip_a_bit(&world, &world.bucket.keys("disks/a/")[0], 40);
        copier.options.delete = true;
        let outcomes = copier.try_run().await.unwrap();
        assert!(matches!(outcomes[&disk("a")], Outcome::Failed(_)), "{outcomes:?}");
        assert!(matches!(outcomes[&disk("b")], Outcome::Unchanged));
        copier.destination.store().summary(&disk("a")).await.unwrap();
    });
}

#[test]
fn mistakes_in_the_source_do_not_destroy_what_the_copy_has() {
    simulate(1, async |world| {
        let (mut copier, node) = (Copier::new(&world, None).await, world.node().await);
        copier.options.retention_of =
            Some(|it| mica_engine::settings::Settings::of(&it.settings).retain);
        let (engine, d, s) = (node.engine(), name("d"), name("s"));
        let edit = |key: &str, value: &str| Edit::Set(vec![(key.into(), value.into())]);
        stored_disk(&world, "d", &noise(1, 4 * KIB)).await;
        engine.create_snapshot(&d, &s, false).await.unwrap();
        let protect = async |value: &str| {
            let change = |it: &mut mica_format::record::Contents| {
                it.settings.insert("protect".into(), value.into());
                Ok::<_, mica_store::Error>(())
            };
            world.store().amend(&snapshot("s"), &node.holder, None, change).await.unwrap();
        };
        protect("true").await;
        for (retain, expected) in
            [("all:30d", "all:30d"), ("all:1s", "all:30d"), ("all:60d", "all:60d")]
        {
            engine.edit_disk(&d, edit("retain", retain)).await.unwrap();
            engine.edit_disk(&d, edit("snapshot-every", "1h")).await.unwrap();
            copier.run().await;
            let settings = copier
                .destination
                .store()
                .summary(&disk("d"))
                .await
                .unwrap()
                .head
                .contents
                .settings;
            assert_eq!([&settings["retain"], &settings["snapshot-keep"]], [expected, "all"]);
        }
        protect("false").await;
        let replacing = mica_engine::SnapshotOptions { replace: true, ..Default::default() };
        engine.publish_snapshot(&s, &Source::LastCommit(d), &replacing).await.unwrap();
        assert_eq!(copier.refusal(&snapshot("s")).await, Refusal::Protected);
    });
}
