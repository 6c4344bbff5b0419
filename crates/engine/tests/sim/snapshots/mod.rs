//! Ephemeral snapshots, their forks and live rollbacks, in scripted cases.

mod random;

use mica_engine::{Error, NewFork, SnapshotOptions, TakeoverMode, WarmOptions};
use mica_testkit::sim::{Options, simulate};
use mica_testkit::{KIB, MIB, assert_same, noise};
use tokio::time::{sleep, timeout};

use crate::mirror::{mirrored, take, until};
use crate::*;

const SIZE: usize = 4 * MIB;

fn of(snapshot: &str) -> Source {
    Source::Snapshot(name(snapshot))
}

async fn try_snapshot(node: &SimNode, disk: &str, new: &str, upload: bool) -> Result<(), Error> {
    let options = SnapshotOptions::default();
    node.engine().sandboxes().snapshot(&name(disk), &name(new), &options, upload).await.map(drop)
}

async fn snapshot(node: &SimNode, disk: &str, new: &str) {
    try_snapshot(node, disk, new, false).await.unwrap();
}

async fn try_fork(node: &SimNode, source: &Source, new: &str) -> Result<Arc<Disk>, Error> {
    let (settings, options) = Default::default();
    node.engine().attach_ephemeral(&name(new), source, &settings, options).await
}

async fn roll_back(node: &SimNode, disk: &str, to: &str) -> Result<(), Error> {
    node.engine().sandboxes().roll_back(&name(disk), &of(to)).await
}

async fn delete(node: &SimNode, snapshot: &str) -> Result<(), Error> {
    node.engine().delete(&Subject::snapshot(&name(snapshot))).await
}

fn pooled_bytes(node: &SimNode) -> usize {
    node.ssd.used_bytes("/segments/") - node.ssd.used_bytes("/cache/segments/")
}

async fn assert_snapshot_has(node: &SimNode, snapshot: &str, expected: &[u8]) {
    let fork = try_fork(node, &of(snapshot), "check").await.unwrap();
    assert_same(&read(&fork, 0, expected.len()).await, expected);
    fork.detach(false).await.unwrap();
}

/// Returns the disk `d` and its bytes. Half of them are committed, and half are not even flushed.
async fn half_saved(node: &SimNode) -> (Arc<Disk>, Vec<u8>) {
    let (disk, data) = (node.create("d", SIZE as u64).await, noise(1, SIZE));
    write(&disk, 0, &data[..SIZE / 2]).await;
    disk.sync().await.unwrap();
    write(&disk, SIZE / 2, &data[SIZE / 2..]).await;
    (disk, data)
}

async fn overwrite(disk: &Disk, seed: u64) -> Vec<u8> {
    let data = noise(seed, SIZE);
    write(disk, 0, &data).await;
    flush(disk).await.unwrap();
    data
}

#[test]
fn snapshot_fork_and_rollback_make_no_request_and_copy_no_data() {
    simulate(1, async |world| {
        let node = world.node().await;
        let (disk, data) = half_saved(&node).await;
        flush(&disk).await.unwrap();
        node.bucket.set_faults(hung());
        let _ = (node.bucket.take_requests(), node.ssd.take_written_bytes());

        snapshot(&node, "d", "s").await;
        let forks = [
            try_fork(&node, &of("s"), "a").await.unwrap(),
            try_fork(&node, &Source::Disk(name("d"), None), "b").await.unwrap(),
        ];
        assert!(node.ssd.take_written_bytes() < 256 * KIB);
        overwrite(&disk, 2).await;
        let own = overwrite(&forks[0], 3).await;
        roll_back(&node, "d", "s").await.unwrap();
        assert!(node.bucket.take_requests().is_empty());

        node.bucket.set_faults(Faults::default());
        for (disk, expected) in [(&disk, &data), (&forks[0], &own), (&forks[1], &data)] {
            assert_same(&read(disk, 0, SIZE).await, expected);
        }
        disk.sync().await.unwrap();
        assert_same(&read(&*committed(&world, "d").await, 0, SIZE).await, &data);
    });
}

#[test]
fn snapshot_outlasts_a_power_cut_its_disk_and_gc() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        let (_, data) = half_saved(&node).await;
        snapshot(&node, "d", "s").await;
        node.cut_power();
        node.start().await;
        overwrite(&node.disk("d"), 2).await;
        node.disk("d").detach(false).await.unwrap();
        node.engine().delete(&Subject::disk(&name("d"))).await.unwrap();
        for _ in 0..3 {
            collect(&world.node().await, EAGER).await;
            sleep(seconds(4 * DAY)).await;
            node.cut_power();
            node.start().await;
        }
        node.engine().snapshots().persist(&name("s"), false).await.unwrap();
        collect(&node, EAGER).await;
        assert_snapshot_has(&world.node().await, "s", &data).await;
        until("no segment is left", || pooled_bytes(&node) == 0).await;
    });
}

#[test]
fn snapshot_that_is_not_waited_for_is_saved_after_an_outage_and_a_restart() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        let (disk, data) = half_saved(&node).await;
        node.bucket.set_faults(down());
        try_snapshot(&node, "d", "s", true).await.unwrap();
        overwrite(&disk, 2).await;
        node.cut_power();
        node.start().await;
        let mut events = node.engine().snapshots().listen();
        until("the upload has failed", || node.engine().snapshots().list()[0].error.is_some())
            .await;
        node.bucket.set_faults(Faults::default());
        while events.recv().await.unwrap().error.is_some() {}
        assert!(node.engine().snapshots().list().is_empty());
        assert_snapshot_has(&world.node().await, "s", &data).await;
    });
}

#[test]
fn upload_leaves_a_stored_snapshot_of_that_name_alone() {
    simulate(1, async |world| {
        let node = world.node().await;
        let (_, data) = half_saved(&node).await;
        snapshot(&node, "d", "s").await;
        assert!(try_snapshot(&node, "d", "s", false).await.is_err());
        import(&world.node().await, "s", &[7; 512], None).await;
        let persisted = node.engine().snapshots().persist(&name("s"), false).await;
        assert!(matches!(persisted, Err(Error::Store(mica_store::Error::Exists(_)))));
        assert_snapshot_has(&node, "s", &data).await;
        delete(&node, "s").await.unwrap();
        assert_snapshot_has(&node, "s", &[7; 512]).await;
        snapshot(&node, "d", "s").await;
        assert!(node.engine().snapshots().persist(&name("s"), true).await.unwrap());
        assert_snapshot_has(&world.node().await, "s", &data).await;
    });
}

#[test]
fn rollback_gives_up_a_running_upload_and_survives_a_crash_at_any_step() {
    for changes in 0..12 {
        simulate(changes, async |world| {
            let mut node = world.node().await;
            let (disk, old) = half_saved(&node).await;
            snapshot(&node, "d", "s").await;
            let new = overwrite(&disk, 2).await;
            node.bucket.set_faults(held(Verb::Put, "chunks/"));
            tokio::spawn(async move { disk.sync().await });
            node.bucket.until_one_is_held().await;
            node.ssd.crash_after(Some(changes));
            let outcome = timeout(seconds(1), roll_back(&node, "d", "s")).await;
            assert!(outcome.is_ok() || !node.is_alive());
            node.ssd.crash_after(None);
            node.cut_power();
            node.bucket.set_faults(Faults::default());
            node.start().await;

            let found = read(&node.disk("d"), 0, SIZE).await;
            assert!(found == old || (found == new && !matches!(outcome, Ok(Ok(())))));
            delete(&node, "s").await.unwrap();
            node.disk("d").detach(false).await.unwrap();
            collect(&node, EAGER).await;
            assert_same(&read(&*committed(&world, "d").await, 0, SIZE).await, &found);
        });
    }
}

#[test]
fn flush_after_the_rollback_of_a_mirrored_disk_survives_the_loss_of_its_node() {
    simulate(1, async |world| {
        let ([mut owner, mirror], disk) = mirrored::<2>(&world).await;
        let mut data = overwrite(&disk, 1).await;
        snapshot(&owner, "d", "s").await;
        overwrite(&disk, 2).await;
        disk.sync().await.unwrap();
        overwrite(&disk, 3).await;
        roll_back(&owner, "d", "s").await.unwrap();
        data[..KIB].fill(9);
        write(&disk, 0, &data[..KIB]).await;
        flush(&disk).await.unwrap();
        owner.vanish();
        let taken = take(&mirror, TakeoverMode::Failover).await.unwrap();
        assert_same(&read(&taken, 0, SIZE).await, &data);
    });
}

#[test]
fn fork_of_a_snapshot_moves_to_another_node() {
    simulate(1, async |world| {
        let first = world.peer("a", Options::default()).await;
        let second = world.peer("a", Options::default()).await;
        let (disk, data) = half_saved(&first).await;
        let old = try_fork(&first, &Source::Disk(name("d"), None), "f").await.unwrap();
        sleep(seconds(1)).await;
        let new = second.engine().attach_incoming(&name("f"), Default::default()).await.unwrap();
        old.detach(false).await.unwrap();
        overwrite(&disk, 2).await;
        disk.detach(false).await.unwrap();
        sleep(seconds(60)).await;
        collect(&first, EAGER).await;
        assert_same(&read(&new, 0, SIZE).await, &data);
    });
}

#[test]
fn chain_of_snapshots_keeps_only_the_segments_that_are_used() {
    simulate(1, async |world| {
        let node = world.node().await;
        let disk = try_fork(&node, &Source::Zeros { size_bytes: SIZE as u64 }, "d").await.unwrap();
        let mut data = Vec::new();
        for step in 0..20 {
            data = overwrite(&disk, step).await;
            snapshot(&node, "d", &format!("s{step}")).await;
        }
        for step in 0..19 {
            delete(&node, &format!("s{step}")).await.unwrap();
        }
        sleep(seconds(120)).await;
        assert!(pooled_bytes(&node) < 2 * SIZE);
        disk.detach(false).await.unwrap();
        assert_snapshot_has(&node, "s19", &data).await;
    });
}

#[test]
fn pinned_template_starts_without_the_store_after_its_snapshot_is_gone() {
    simulate(1, async |world| {
        let (mut node, data) = (world.node().await, noise(1, SIZE));
        let (other, template) = (world.node().await, Subject::snapshot(&name("t")));
        import(&other, "t", &data, None).await;
        let start = async |node: &SimNode| {
            let (sandboxes, (settings, options)) = (node.engine().sandboxes(), Default::default());
            let (new, template) = (name("d"), name("t"));
            let attach = sandboxes.attach_pinned(&template, NewFork::new(&new, &settings), options);
            attach.await.unwrap().map(|it| it.fork)
        };
        assert!(start(&node).await.is_none());
        let options = WarmOptions { pin: true, ..WarmOptions::default() };
        node.engine().warm(&template, options, &|_| ()).await.unwrap();
        delete(&other, "t").await.unwrap();
        collect(&other, EAGER).await;

        node.bucket.set_faults(hung());
        node.hand_over().await;
        node.start().await;
        node.bucket.take_requests();
        let disk = start(&node).await.unwrap();
        assert_same(&read(&disk, 0, SIZE).await, &data);
        assert!(node.bucket.take_requests().is_empty());
        node.bucket.set_faults(Faults::default());
        disk.persist().await.unwrap();
        assert_same(&read(&*committed(&world, "d").await, 0, SIZE).await, &data);
    });
}

#[test]
fn quota_of_a_larger_fork_counts_only_what_it_holds_beyond_its_source() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        let (_, data) = half_saved(&node).await;
        snapshot(&node, "d", "s").await;
        let (quota, size) = (Edit::Set(vec![("quota".into(), "1M".into())]), Some(2 * SIZE as u64));
        let (engine, new, source) = (node.engine().clone(), name("f"), of("s"));
        let fork = NewFork { size_bytes: size, ..NewFork::new(&new, &quota) };
        let fork = engine.attach_fork(&source, fork, Default::default());
        let (fork, page) = (fork.await.unwrap().fork, [1; 4 * KIB]);
        write(&fork, SIZE, &noise(2, MIB)).await;
        flush(&fork).await.unwrap();
        node.cut_power();
        node.start().await;
        let fork = node.disk("f");
        assert_eq!(apply(&fork, Change::write(0, &page)).await, Err(IoError::NO_SPACE));
        roll_back(&node, "f", "s").await.unwrap();
        assert_same(&read(&fork, 0, 2 * SIZE).await, &[data, vec![0; SIZE]].concat());
        write(&fork, 0, &noise(3, MIB)).await;
        snapshot(&node, "f", "full").await;
        roll_back(&node, "f", "full").await.unwrap();
        assert_eq!(apply(&fork, Change::write(SIZE as u64, &page)).await, Err(IoError::NO_SPACE));
    });
}

#[test]
fn snapshot_and_rescue_after_a_rollback_to_an_empty_root_have_none_of_the_later_writes() {
    for is_committed in [false, true] {
        simulate(1, async |world| {
            let (node, mut data) = (world.node().await, vec![0; SIZE]);
            let disk = node.create("d", SIZE as u64).await;
            data[..KIB].fill(1);
            write(&disk, 0, &data[..KIB]).await;
            snapshot(&node, "d", "s").await;
            write(&disk, MIB, &[2; KIB]).await;
            if !is_committed {
                node.bucket.set_faults(held(Verb::Put, "disks/"));
            }
            assert_eq!(timeout(seconds(1), disk.sync()).await.is_ok(), is_committed);
            node.bucket.set_faults(down());
            roll_back(&node, "d", "s").await.unwrap();
            snapshot(&node, "d", "after").await;
            take_over(&world.node().await, "d").await;
            node.bucket.set_faults(Faults::default());
            assert_snapshot_has(&node, "after", &data).await;
            assert!(matches!(disk.sync().await, Err(Error::Fenced { .. })));
            node.engine().rescue(&name("d"), &name("r")).await.unwrap();
            assert_same(&read(&*committed(&world, "r").await, 0, SIZE).await, &data);
        });
    }
}

#[test]
fn snapshot_whose_pin_comes_after_a_takeover_is_saved_only_if_it_is_whole() {
    for is_overwritten in [false, true] {
        simulate(1, async |world| {
            let (mut node, other) = (world.node().await, world.node().await);
            let (disk, data) = half_saved(&node).await;
            // This commit's map is in an object that a later commit goes on using.
            write(&disk, SIZE - KIB, &data[SIZE - KIB..]).await;
            disk.sync().await.unwrap();
            write(&disk, SIZE - KIB, &data[SIZE - KIB..]).await;
            snapshot(&node, "d", "s").await;
            node.kill();
            let taken = take_over(&other, "d").await;
            if is_overwritten {
                write(&taken, 0, &noise(2, SIZE / 2)).await;
            }
            taken.detach(false).await.unwrap();
            for _ in 0..2 {
                sleep(seconds(8 * DAY)).await;
                collect(&other, EAGER).await;
            }
            node.start().await;
            let persisted = node.engine().snapshots().persist(&name("s"), false).await;
            assert_eq!(persisted.is_err(), is_overwritten, "{persisted:?}");
            if !is_overwritten {
                assert_snapshot_has(&world.node().await, "s", &data).await;
            }
        });
    }
}

#[test]
fn persist_does_not_report_a_snapshot_that_was_deleted_meanwhile_as_saved() {
    simulate(1, async |world| {
        let (node, name) = (world.node().await, name("s"));
        half_saved(&node).await;
        snapshot(&node, "d", "s").await;
        node.bucket.set_faults(hung());
        let persist = node.engine().snapshots().persist(&name, false);
        let (persisted, deleted) = tokio::join!(biased; persist, delete(&node, "s"));
        assert!(!persisted.unwrap() && deleted.is_ok());
    });
}

#[test]
fn snapshots_of_a_disk_within_its_quota_leave_room_for_its_neighbours() {
    simulate(1, async |world| {
        let options = Options { log_limit_bytes: 8 * SIZE as u64, ..Options::default() };
        let (node, zeros) =
            (world.node_with(options).await, Source::Zeros { size_bytes: SIZE as u64 });
        let agent = try_fork(&node, &zeros, "agent").await.unwrap();
        let neighbour = try_fork(&node, &zeros, "neighbour").await.unwrap();
        let mut taken = 0;
        for step in 0..20 {
            timeout(seconds(10), write(&agent, 0, &noise(step, MIB * 3 / 2))).await.unwrap();
            taken +=
                u64::from(try_snapshot(&node, "agent", &format!("s{step}"), false).await.is_ok());
        }
        assert!((10..20).contains(&taken), "{taken}");
        timeout(seconds(10), write(&neighbour, 0, &noise(1, 2 * MIB))).await.unwrap();
    });
}
