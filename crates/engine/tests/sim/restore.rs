//! An older copy of the bucket is put back under a running node.

use mica_engine::{Condition, Error};
use mica_store::When;
use mica_testkit::sim::{Dice, simulate};
use mica_testkit::{MIB, assert_same, noise};
use tokio::time::sleep;

use crate::*;

type Backup = Vec<(String, Vec<u8>)>;

fn back_up(world: &World) -> Backup {
    let copy = |key: String| (key.clone(), world.bucket.object(&key).unwrap());
    world.bucket.keys("").into_iter().map(copy).collect()
}

fn put_back(world: &World, backup: &Backup) {
    world.bucket.keys("").iter().for_each(|key| world.bucket.tamper(key, None));
    backup.iter().for_each(|(key, bytes)| world.bucket.tamper(key, Some(bytes.clone())));
}

/// A disk with two commits, its bytes, and copies of the bucket from before it was attached and
/// from between the commits.
async fn disk_with_backups(world: &World, node: &SimNode) -> (Arc<Disk>, Vec<u8>, [Backup; 2]) {
    let mut bytes = noise(1, 8 * MIB);
    stored_disk(world, "d", &bytes).await;
    let (unclaimed, disk) = (back_up(world), node.attach("d").await);
    write(&disk, 0, &bytes[..4096]).await;
    disk.sync().await.unwrap();
    let between = back_up(world);
    bytes[3 * MIB..].copy_from_slice(&noise(2, 5 * MIB));
    write(&disk, 3 * MIB, &bytes[3 * MIB..]).await;
    disk.sync().await.unwrap();
    (disk, bytes, [unclaimed, between])
}

#[track_caller]
fn assert_stopped(disk: &Disk) {
    let status = disk.status();
    assert_eq!(status.condition, Condition::Failed);
    assert!(status.last_error.unwrap().contains("has lost its last commit"));
}

#[test]
fn node_whose_last_commit_is_gone_stops_commits_nothing_and_can_be_rescued() {
    for (backup, is_dirty, detaches) in (0..8).map(|bits| (bits & 1, bits & 2 > 0, bits & 4 > 0)) {
        simulate(1, async |world| {
            let node = world.node().await;
            let (disk, mut bytes, backups) = disk_with_backups(&world, &node).await;
            put_back(&world, &backups[backup]);
            let records = world.bucket.keys("disks/");
            if is_dirty {
                write(&disk, 100, b"unsaved").await;
                bytes[100..][..7].copy_from_slice(b"unsaved");
            }
            match detaches {
                true => assert!(matches!(disk.detach(false).await, Err(Error::Failed { .. }))),
                false => assert!(matches!(disk.sync().await, Err(Error::Failed { .. }))),
            }
            assert_stopped(&disk);
            assert!(disk.detach(false).await.is_err());
            assert_eq!(world.bucket.keys("disks/"), records);

            node.engine().rescue(&name("d"), &name("saved")).await.unwrap();
            disk.detach(true).await.unwrap();
            collect(&node, EAGER).await;
            assert_same(&read(&*committed(&world, "saved").await, 0, 8 * MIB).await, &bytes);
            assert!(problems(&world, "saved").await.is_empty());
        });
    }
}

#[test]
fn rescue_saves_the_log_and_marks_as_lost_what_the_cache_lacks() {
    simulate(1, async |world| {
        let node = world.node().await;
        let (disk, bytes, [_, older]) = disk_with_backups(&world, &node).await;
        // In this mode the cache keeps a commit's map, but not its data.
        set(&disk, "mode", "write-invalidate").await;
        write(&disk, 3 * MIB, &noise(3, 5 * MIB)).await;
        disk.sync().await.unwrap();
        write(&disk, 4 * MIB, &[7; 4096]).await;
        put_back(&world, &older);
        assert!(disk.sync().await.is_err());
        node.engine().rescue(&name("d"), &name("saved")).await.unwrap();
        assert!(disk.damage().unwrap().contains("found 5 MiB neither"), "{:?}", disk.damage());

        let saved = committed(&world, "saved").await;
        assert_same(&read(&saved, 0, 3 * MIB).await, &bytes[..3 * MIB]);
        assert_eq!(read(&saved, 4 * MIB, 4096).await, [7; 4096]);
        assert_eq!(try_read(&saved, 5 * MIB, 512).await, Err(IoError::Failed));
    });
}

#[test]
fn rescue_of_a_commit_that_is_nowhere_saves_the_log_on_the_restored_one_and_says_so() {
    simulate(1, async |world| {
        let node = world.node().await;
        let (disk, _, [_, older]) = disk_with_backups(&world, &node).await;
        node.cache().prune();
        write(&disk, 4 * MIB, &[7; 4096]).await;
        put_back(&world, &older);
        assert!(disk.sync().await.is_err());
        node.engine().rescue(&name("d"), &name("saved")).await.unwrap();
        assert!(disk.damage().unwrap().contains("lacks those in between"));

        let mut expected = noise(1, 8 * MIB);
        expected[4 * MIB..][..4096].fill(7);
        assert_same(&read(&*committed(&world, "saved").await, 0, 8 * MIB).await, &expected);
    });
}

#[test]
fn rescue_never_lays_the_log_on_another_disk_of_the_same_name() {
    for had_namesake in [false, true] {
        simulate(1, async |world| {
            let node = world.node().await;
            let mut older = back_up(&world);
            if had_namesake {
                stored_disk(&world, "d", &noise(9, 8 * MIB)).await;
                older = back_up(&world);
                node.engine().delete(&Subject::disk(&name("d"))).await.unwrap();
            }
            let (disk, ..) = disk_with_backups(&world, &node).await;
            node.cache().prune();
            write(&disk, 4096, &[7; 4096]).await;
            put_back(&world, &older);
            assert!(disk.sync().await.is_err());
            node.engine().rescue(&name("d"), &name("saved")).await.unwrap();
            assert!(disk.damage().unwrap().contains("on top of zeros"));
            let saved = read(&*committed(&world, "saved").await, 0, 8192).await;
            assert_same(&saved, &[[0; 4096], [7; 4096]].concat());
        });
    }
}

/// Whatever else happens around a restore, a detach that succeeds has left the disk in the store,
/// and after one that fails, a rescue brings all of it back.
#[test]
fn random_histories_with_a_restore_lose_nothing_without_a_word() {
    for seed in 0..200 {
        simulate(seed, async |world| {
            let dice = Dice::new(seed);
            let below = |bound: usize| dice.below(bound as u64) as usize;
            let (mut node, other) = (world.node().await, world.node().await);
            let mut bytes = noise(seed, MIB);
            stored_disk(&world, "d", &bytes).await;
            let mut backups = vec![back_up(&world)];
            node.attach("d").await;
            for step in 0..1 + dice.below(7) {
                let (at, data) = (below(MIB / 2), noise(step, 1 + below(MIB / 2)));
                write(&node.disk("d"), at, &data).await;
                bytes[at..][..data.len()].copy_from_slice(&data);
                if dice.percent(50) {
                    node.disk("d").sync().await.unwrap();
                    backups.push(back_up(&world));
                }
            }
            put_back(&world, &backups[below(backups.len())]);
            let mut is_taken = false;
            for _ in 0..below(5) {
                match below(3) {
                    0 if !is_taken => {
                        let taken = take_over(&other, "d").await;
                        for _ in 0..below(4) {
                            write(&taken, 0, b"other").await;
                            taken.sync().await.unwrap();
                        }
                        is_taken = true;
                    }
                    1 => node.start().await,
                    _ if node.disk("d").sync().await.is_err() => {
                        let is_failed = node.disk("d").status().condition == Condition::Failed;
                        is_failed.then(|| node.cache().prune());
                    }
                    _ => {}
                }
            }
            let (engine, saved) = (node.engine(), name("saved"));
            match node.disk("d").detach(false).await {
                Ok(last) => {
                    let source = Source::Disk(name("d"), Some(When::Point(last.point())));
                    engine.create_disk(&saved, &source, &Edit::default()).await.unwrap()
                }
                Err(_) => engine.rescue(&name("d"), &saved).await.unwrap(),
            };
            assert_same(&read(&*committed(&world, "saved").await, 0, MIB).await, &bytes);
        });
    }
}

#[test]
fn node_goes_on_once_the_store_has_its_commit_again() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        let (disk, bytes, [_, older]) = disk_with_backups(&world, &node).await;
        let newer = back_up(&world);
        put_back(&world, &older);
        // A guest that only reads is stopped too.
        read(&disk, 0, 512).await;
        sleep(seconds(60)).await;
        assert_stopped(&disk);
        node.start().await;
        sleep(seconds(1)).await;
        assert_stopped(&node.disk("d"));

        put_back(&world, &newer);
        node.start().await;
        node.disk("d").detach(false).await.unwrap();
        assert_same(&read(&*committed(&world, "d").await, 0, 8 * MIB).await, &bytes);
    });
}

#[test]
fn commit_that_lands_right_after_the_restore_does_not_count() {
    simulate(1, async |world| {
        let node = world.node().await;
        let (disk, _, [_, older]) = disk_with_backups(&world, &node).await;
        write(&disk, 100, b"unsaved").await;
        node.bucket.set_faults(held(Verb::Put, ".commit"));
        let restore = async {
            node.bucket.until_one_is_held().await;
            put_back(&world, &older);
            node.bucket.set_faults(Faults::default());
        };
        assert!(tokio::join!(disk.sync(), restore).0.is_err());
        assert_stopped(&disk);
        assert_eq!(disk.status().unsaved_bytes, 7);
    });
}

#[test]
fn ephemeral_disk_whose_source_is_gone_is_not_persisted() {
    simulate(1, async |world| {
        let (node, older) = (world.node().await, back_up(&world));
        import(&node, "s", &noise(1, MIB), None).await;
        let (source, options) = (Source::Snapshot(name("s")), AttachOptions::default());
        let (e, traits) = (name("e"), Edit::default());
        let disk = node.engine().attach_ephemeral(&e, &source, &traits, options).await.unwrap();
        put_back(&world, &older);
        assert!(disk.persist().await.is_err() && disk.is_ephemeral());
    });
}
