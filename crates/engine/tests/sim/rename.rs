//! Renaming a disk with its history, through crashes and beside GC.

use mica_engine::{Error, Result};
use mica_format::envelope::Features;
use mica_format::record::{Point, Record};
use mica_store::{Error as StoreError, Renamed, When};
use mica_testkit::sim::{for_each_seed, simulate};
use mica_testkit::{assert_same, noise};
use tokio::time::{sleep, timeout};

use crate::*;

const BYTES: usize = 8192;
const USUAL: GcOptions = GcOptions { keep: None, ..EAGER };

/// A restore point, whose bytes are the noise of `seed`.
struct Version {
    point: Point,
    time_ms: u64,
    seed: u64,
}

/// Makes a detached disk that was attached twice. The versions are from old to new.
async fn disk_with_history(node: &SimNode, text: &str, first_seed: u64) -> Vec<Version> {
    node.create(text, BYTES as u64).await.detach(false).await.unwrap();
    let mut versions = Vec::new();
    for seeds in [first_seed..first_seed + 2, first_seed + 2..first_seed + 4] {
        let disk = node.attach(text).await;
        for seed in seeds {
            write(&disk, 0, &noise(seed, BYTES)).await;
            let head = disk.sync().await.unwrap();
            versions.push(Version { point: head.id.point(), time_ms: head.time_ms, seed });
            sleep(seconds(5)).await;
        }
        disk.detach(false).await.unwrap();
    }
    versions
}

async fn rename(node: &SimNode, old: &str, new: &str) -> Result<Renamed> {
    Box::pin(node.engine().rename(&name(old), &name(new))).await
}

async fn bytes_at(node: &SimNode, text: &str, when: When) -> Vec<u8> {
    let (source, settings) = (Source::Disk(name(text), Some(when)), Edit::default());
    let name = name("reader");
    let attach = node.engine().attach_ephemeral(&name, &source, &settings, Default::default());
    let fork = Box::pin(attach).await.unwrap();
    let bytes = read(&fork, 0, BYTES).await;
    fork.detach(false).await.unwrap();
    bytes
}

async fn check_history(world: &World, text: &str, versions: &[Version], epoch_shift: u64) {
    let reader = world.node().await;
    for &Version { point, time_ms, seed } in versions {
        let point = Point { epoch: point.epoch + epoch_shift, ..point };
        for when in [When::Point(point), When::Time(time_ms + 1000)] {
            assert_same(&bytes_at(&reader, text, when).await, &noise(seed, BYTES));
        }
    }
    assert!(problems(world, text).await.is_empty());
}

/// Returns those of the names that can be attached for writing, even by force, and leaves them attached.
async fn writers(node: &SimNode, names: &[&str]) -> Vec<Arc<Disk>> {
    let mut disks = Vec::new();
    for text in names {
        let options = AttachOptions { force: true, ..Default::default() };
        match Box::pin(node.engine().attach(&name(text), options)).await {
            Err(Error::Store(StoreError::NotFound(_))) => {}
            disk => disks.push(disk.unwrap()),
        }
    }
    disks
}

#[test]
fn history_moves_with_the_disk_and_earlier_disks_of_both_names_stay() {
    simulate(4, async |world| {
        let (node, store) = (world.node().await, world.store());
        let engine = node.engine();
        let earlier = disk_with_history(&node, "a", 10).await;
        engine.delete(&Subject::disk(&name("a"))).await.unwrap();
        let versions = disk_with_history(&node, "a", 20).await;
        let before = store.summary(&Subject::disk(&name("a"))).await.unwrap().head;
        let renamed = rename(&node, "a", "b").await.unwrap();
        assert_eq!((renamed.epoch_shift, &renamed.head.contents), (0, &before.contents));
        assert_eq!(rename(&node, "a", "b").await.unwrap().head.id, renamed.head.id);
        let expect = When::Point(before.id.point());
        store.unchanged_since(&Subject::disk(&name("b")), expect).await.unwrap();
        collect(&node, USUAL).await;
        check_history(&world, "b", &versions, 0).await;

        assert_ne!(engine.undelete(&name("a")).await.unwrap().contents.uuid, before.contents.uuid);
        check_history(&world, "a", &earlier, 0).await;
        let taken = rename(&node, "b", "a").await;
        assert!(matches!(taken, Err(Error::Store(StoreError::Exists(_)))));
        engine.delete(&Subject::disk(&name("a"))).await.unwrap();
        let shift = rename(&node, "b", "a").await.unwrap().epoch_shift;
        assert!(shift > 0 && engine.undelete(&name("b")).await.is_err());
        engine.delete(&Subject::disk(&name("a"))).await.unwrap();
        collect(&node, USUAL).await;
        engine.undelete(&name("a")).await.unwrap();
        check_history(&world, "a", &versions, shift).await;
        let oldest = bytes_at(&node, "a", When::Point(earlier[0].point)).await;
        assert_same(&oldest, &noise(10, BYTES));

        // The readers' pins are released in the background.
        sleep(seconds(60)).await;
        engine.purge(&Subject::disk(&name("a"))).await.unwrap();
        collect(&node, USUAL).await;
        assert_eq!(world.bucket.keys("packs/"), [""; 0]);
    });
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sequel {
    Repeat,
    /// The node is lost. Another forces both names, and writes to the one that has the disk.
    WriteElsewhere,
    /// The disk gets a third name instead, if the old one still has it.
    RenameToThird,
}

/// Kills the node after `millis`, and returns whether the rename had ended by then.
async fn interrupt(world: World, millis: u64, sequel: Sequel) -> bool {
    let (mut node, other) = (world.node().await, world.node().await);
    let versions = disk_with_history(&node, "old", 1).await;
    // The delays differ, so that the requests of one batch are cut apart too.
    node.bucket.set_faults(Faults { latency_ms: 20, max_delay_ms: 5, ..Faults::default() });
    let has_ended =
        timeout(Duration::from_millis(millis), rename(&node, "old", "new")).await.is_ok();
    node.kill();
    node.bucket.set_faults(Faults::default());
    collect(&other, USUAL).await;
    let (context, mut last) = (format!("{sequel:?} after {millis} ms"), noise(4, BYTES));
    let mut finally = "new";
    if sequel == Sequel::WriteElsewhere {
        let found = writers(&other, &["new", "old"]).await;
        assert_eq!(found.len(), 1, "{context}");
        assert_same(&read(&found[0], 0, BYTES).await, &last);
        last = noise(99, BYTES);
        write(&found[0], 0, &last).await;
        found[0].detach(false).await.unwrap();
    }
    node.start().await;
    node.engine().await_interrupted_operations(seconds(60)).await;
    if sequel == Sequel::RenameToThird && rename(&other, "old", "third").await.is_ok() {
        finally = "third";
    }
    let has_old = world.store().summary(&Subject::disk(&name("old"))).await.is_ok();
    let repeated = rename(&other, "old", "new").await;
    // Once GC has deleted the old name's commits, nothing shows that it was this disk.
    assert!(repeated.is_ok() || !has_old, "{context}: {repeated:?}");
    let shift = repeated.map_or(0, |it| it.epoch_shift);
    assert!(shift == 0 || sequel == Sequel::WriteElsewhere, "{context}");

    let found = writers(&other, &["old", "new", "third"]).await;
    assert!(found.iter().map(|it| it.name().as_str()).eq([finally]), "{context}");
    assert_same(&read(&found[0], 0, BYTES).await, &last);
    collect(&other, USUAL).await;
    check_history(&world, finally, &versions, shift).await;
    assert_eq!(world.bucket.rewritten_key(), None, "{context}");
    has_ended
}

#[test]
fn crash_at_any_request_leaves_the_disk_under_exactly_one_name() {
    for sequel in [Sequel::Repeat, Sequel::WriteElsewhere, Sequel::RenameToThird] {
        // A request takes at least 20 ms, so no step skips one.
        let mut instants = (0..).step_by(19);
        instants
            .find(|&ms| simulate(1, async |world| Box::pin(interrupt(world, ms, sequel)).await));
    }
}

#[test]
fn points_that_gc_drops_meanwhile_are_not_copied() {
    simulate(1, async |world| {
        let (node, collector) = (world.node().await, world.node().await);
        disk_with_history(&node, "old", 1).await;
        // The rename has read the history by the time it first writes to the new name.
        node.bucket.set_faults(held(Verb::Put, "disks/new/"));
        let collect_meanwhile = async {
            node.bucket.until_one_is_held().await;
            assert!(collect(&collector, EAGER).await.objects > 0);
            node.bucket.set_faults(Faults::default());
        };
        tokio::join!(rename(&node, "old", "new"), collect_meanwhile).0.unwrap();
        assert!(problems(&world, "new").await.is_empty());
        collect(&collector, USUAL).await;
        assert_same(&read(&*committed(&world, "new").await, 0, BYTES).await, &noise(4, BYTES));
    });
}

#[test]
fn takeover_that_has_not_seen_the_tombstone_keeps_the_disk() {
    simulate(1, async |world| {
        let (node, taker, third) = (world.node().await, world.node().await, world.node().await);
        disk_with_history(&node, "old", 1).await;
        node.bucket.set_faults(held(Verb::Put, ".tombstone"));
        taker.bucket.set_faults(held(Verb::Put, ".takeover"));
        let renaming = async {
            assert!(rename(&node, "old", "new").await.is_err());
            assert!(third.engine().attach(&name("new"), Default::default()).await.is_err());
            taker.bucket.set_faults(Faults::default());
        };
        let taking = async {
            node.bucket.until_one_is_held().await;
            let release = async {
                taker.bucket.until_one_is_held().await;
                node.bucket.set_faults(Faults::default());
            };
            tokio::join!(Box::pin(take_over(&taker, "old")), release).0
        };
        let ((), disk) = tokio::join!(Box::pin(renaming), Box::pin(taking));
        assert_same(&read(&disk, 0, BYTES).await, &noise(4, BYTES));
        assert!(writers(&third, &["new"]).await.is_empty());

        // Release 1 knows nothing of the mark, and stops at the feature bit instead.
        let (store, new) = (world.store(), Subject::disk(&name("new")));
        let key = new.key(&store.summary(&new).await.unwrap().head.id);
        let opened = store.codec().open::<Record>(&world.bucket.object(&key).unwrap(), &key);
        assert_eq!(opened.unwrap().1.write, Features::RENAMING);
    });
}

#[test]
fn fenced_owner_can_still_be_rescued_after_a_rename() {
    simulate(1, async |world| {
        let (owner, taker) = (world.node().await, world.node().await);
        disk_with_history(&owner, "old", 1).await;
        let fenced = owner.attach("old").await;
        write(&fenced, 0, &noise(7, 4096)).await;
        let disk = take_over(&taker, "old").await;
        write(&disk, 0, &noise(8, BYTES)).await;
        disk.detach(false).await.unwrap();
        assert!(rename(&taker, "old", "new").await.unwrap().has_left_history);
        collect(&taker, EAGER).await;
        assert!(fenced.sync().await.is_err());
        owner.engine().rescue(&name("old"), &name("rescued")).await.unwrap();
        let expected = [&noise(7, 4096)[..], &noise(4, BYTES)[4096..]].concat();
        assert_same(&read(&*committed(&world, "rescued").await, 0, BYTES).await, &expected);
    });
}

/// Requests fail, lose their replies and land late, while another node collects all that it may.
#[test]
fn random_renames_beside_gc_lose_nothing() {
    for_each_seed(0..30, |seed, _| {
        simulate(seed, async |world| {
            let (node, collector) = (world.node().await, world.node().await);
            disk_with_history(&node, "old", 1).await;
            let slow = Faults { max_delay_ms: 300, ..Faults::default() };
            collector.bucket.set_faults(Faults { max_delay_ms: 60, ..slow });
            let faults =
                Faults { refused_percent: 10, lost_reply_percent: 10, late_percent: 10, ..slow };
            node.bucket.set_faults(faults);
            let renaming = async {
                for _ in 0..3 {
                    let limit = Duration::from_millis(world.dice.below(25_000));
                    let _ = timeout(limit, rename(&node, "old", "new")).await;
                }
            };
            let collecting = async {
                for _ in 0..4 {
                    sleep(Duration::from_millis(world.dice.below(8000))).await;
                    let options = world.dice.pick(&[EAGER, USUAL]);
                    collector.engine().collect(options).await.unwrap();
                }
            };
            tokio::join!(Box::pin(renaming), Box::pin(collecting));
            node.bucket.set_faults(Faults::default());
            node.engine().await_interrupted_operations(seconds(600)).await;
            let repeated = rename(&node, "old", "new").await;
            assert!(
                matches!(repeated, Ok(_) | Err(Error::Store(StoreError::NotFound(_)))),
                "{repeated:?}"
            );
            // By then every late request has landed.
            sleep(seconds(120)).await;
            collect(&collector, USUAL).await;
            let found = writers(&world.node().await, &["old", "new"]).await;
            assert!(found.iter().map(|it| it.name().as_str()).eq(["new"]));
            assert_same(&read(&found[0], 0, BYTES).await, &noise(4, BYTES));
            assert!(problems(&world, "new").await.is_empty());
            assert_eq!(world.bucket.rewritten_key(), None);
        });
    });
}
