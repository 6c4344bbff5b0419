//! A copy that is killed or held up at each of its requests, while the stores change around it.

use std::pin::pin;

use tokio::time::timeout;

use super::*;

const LEN: usize = 6 * MIB;

/// A source whose disk has changed since it was copied, and has a new snapshot.
struct Scene {
    copier: Copier,
    node: SimNode,
    guest: Guest,
    copied: Vec<u8>,
    snapshot: Vec<u8>,
}

impl Scene {
    async fn new(world: &World) -> Self {
        let (node, copier) = (world.node().await, Copier::new(world, KEY).await);
        let mut guest = Guest::new(&node, "d", LEN).await;
        guest.commit(0, 256 * KIB).await;
        copier.run().await;
        let copied = guest.bytes.clone();
        guest.write(64 * KIB, 64 * KIB).await;
        take_snapshot(&node, "d", "s").await;
        let snapshot = guest.bytes.clone();
        guest.zero(0, 32 * KIB).await;
        guest.commit(5 * MIB, 320 * KIB).await;
        Self { copier, node, guest, copied, snapshot }
    }

    /// Checks that each name is at its older state or its newer one.
    async fn check_whole(&self) {
        let to = &self.copier.destination;
        let found = read_name(to, &disk("d"), LEN).await;
        assert!(found == self.copied || found == self.guest.bytes);
        assert_eq!(to.store().summary(&disk("d")).await.unwrap().held, None);
        if exists(to, &snapshot("s")).await {
            check(to, &snapshot("s"), &self.snapshot).await;
        }
    }

    async fn check_up_to_date(&self) {
        let to = &self.copier.destination;
        collect_eagerly(to).await;
        check(to, &disk("d"), &self.guest.bytes).await;
        check(to, &snapshot("s"), &self.snapshot).await;
    }
}

/// Runs the copy until a request waits on `link`. It returns `None` if the copy ends before.
async fn until_held(link: &MemBucket, run: impl Future<Output = impl Sized>) -> Option<()> {
    tokio::select! {
        _ = run => None,
        () = link.until_one_is_held() => Some(()),
    }
}

/// Calls `trial` with each number of requests, until it says that the copy has made no more.
fn at_every_request(least: usize, trial: impl AsyncFn(Scene, usize) -> Option<()>) {
    let is_held = |count: &usize| {
        let scenario = async |world| trial(Box::pin(Scene::new(&world)).await, *count).await;
        simulate(*count as u64, scenario).is_some()
    };
    assert!((0..).take_while(is_held).count() >= least);
}

#[test]
fn copy_that_is_killed_at_any_request_leaves_whole_names_and_the_next_finishes() {
    at_every_request(30, async |scene, requests| {
        let Copier { up, destination, .. } = &scene.copier;
        up.hold_after(Some(requests));
        until_held(up, scene.copier.run()).await?;
        sleep(seconds(1)).await;
        up.hold_after(None);
        collect_eagerly(destination).await;
        scene.check_whole().await;
        scene.copier.run().await;
        scene.check_up_to_date().await;
        Some(())
    });
}

#[test]
fn copy_moves_on_when_the_source_collects_its_commit_at_any_request() {
    at_every_request(8, async |mut scene, requests| {
        let copier = Copier::between(&scene.copier.source, &scene.copier.destination);
        copier.down.hold_after(Some(requests));
        let mut run = pin!(copier.run());
        until_held(&copier.down, &mut run).await?;
        scene.guest.commit(5 * MIB, 320 * KIB).await;
        Box::pin(collect(&scene.node, EAGER)).await;
        copier.down.hold_after(None);
        run.await;
        scene.check_up_to_date().await;
        Some(())
    });
}

#[test]
fn destination_may_delete_the_base_and_collect_at_any_request() {
    at_every_request(30, async |scene, requests| {
        let Copier { up, destination, .. } = &scene.copier;
        up.hold_after(Some(requests));
        let mut run = pin!(scene.copier.run());
        until_held(up, &mut run).await?;
        let there = destination.node().await;
        let base =
            if exists(destination, &snapshot("s")).await { snapshot("s") } else { disk("d") };
        purge(destination, &base).await;
        Box::pin(collect(&there, EAGER)).await;
        up.hold_after(None);
        run.await;
        scene.copier.run().await;
        scene.check_up_to_date().await;
        Some(())
    });
}

#[test]
fn attach_in_the_destination_wins_at_any_request() {
    at_every_request(30, async |scene, requests| {
        let Copier { up, destination, .. } = &scene.copier;
        up.hold_after(Some(requests));
        let mut run = pin!(scene.copier.try_run());
        until_held(up, &mut run).await?;
        let there = destination.node().await;
        let attached = there.attach("d").await;
        let mut bytes = read(&attached, 0, LEN).await;
        assert!(bytes == scene.copied || bytes == scene.guest.bytes);
        up.hold_after(None);
        run.await.unwrap();
        Box::pin(collect(&there, EAGER)).await;
        write(&attached, 0, b"used").await;
        bytes[..4].copy_from_slice(b"used");
        attached.detach(false).await.unwrap();
        assert_eq!(scene.copier.refusal(&disk("d")).await, Refusal::Changed);
        check(destination, &disk("d"), &bytes).await;
        Some(())
    });
}

/// Starts the first copy of 24 MiB, and ends it once it has saved about half. With `fails` the
/// source stops answering, and otherwise the copy is killed.
async fn copy_half(world: &World, fails: bool) -> (Copier, SimNode, Guest) {
    let (node, copier) = (world.node().await, Copier::new(world, None).await);
    let mut guest = Guest::new(&node, "d", 96 * MIB).await;
    for at in (0..96 * MIB).step_by(4 * MIB) {
        guest.write(at, MIB).await;
    }
    guest.sync().await;
    copier.down.hold_after(Some(28));
    copier.up.set_faults(held(Verb::Put, "intents/"));
    let interrupt = async {
        sleep(seconds(31)).await;
        copier.up.set_faults(Faults::default());
        while fails || copier.destination.bucket.keys("copies/disks/").is_empty() {
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        outcome = copier.try_run() => assert!(fails && outcome.is_err()),
        () = interrupt => {}
    }
    sleep(seconds(1)).await;
    copier.down.hold_after(None);
    assert_eq!(copier.destination.bucket.keys("copies/disks/").len(), 1);
    assert!(!exists(&copier.destination, &disk("d")).await);
    copier.traffic();
    (copier, node, guest)
}

#[test]
fn long_copy_resumes_although_both_stores_have_collected_and_the_disk_has_changed() {
    for fails in [false, true] {
        simulate(7, async |world| {
            let (copier, node, mut guest) = Box::pin(copy_half(&world, fails)).await;
            for at in [0, 92 * MIB] {
                guest.zero(at + 64 * KIB, 8 * KIB).await;
                guest.commit(at, 4 * KIB).await;
            }
            Box::pin(collect(&node, EAGER)).await;
            collect_eagerly(&copier.destination).await;
            copier.run().await;
            let traffic = copier.traffic();
            assert!(traffic.received_bytes < 17 * MIB, "{traffic:?}");
            check(&copier.destination, &disk("d"), &guest.bytes).await;
        });
    }
}

#[test]
fn partial_copy_is_given_up_once_its_name_was_used_or_the_source_has_deleted_it() {
    for is_deleted in [false, true] {
        simulate(8, async |world| {
            let (mut copier, node, guest) = Box::pin(copy_half(&world, false)).await;
            let to = copier.destination.clone();
            if is_deleted {
                guest.disk.detach(false).await.unwrap();
                node.engine().delete(&disk("d")).await.unwrap();
                copier.options.delete = true;
                copier.run().await;
            } else {
                stored_disk(&to, "d", b"another disk").await;
                to.node().await.engine().delete(&disk("d")).await.unwrap();
            }
            collect_eagerly(&to).await;
            assert!(to.bucket.keys("packs/").is_empty() && to.bucket.keys("chunks/").is_empty());
            if is_deleted {
                return assert!(to.bucket.keys("copies/").is_empty());
            }
            timeout(seconds(600), copier.run()).await.unwrap();
            check(&to, &disk("d"), &guest.bytes).await;
        });
    }
}

#[test]
fn group_is_at_one_instant_wherever_its_copy_is_killed() {
    let trial = async |world: World, requests: usize| {
        let (node, mut copier) = (world.node().await, Copier::new(&world, KEY).await);
        let disks = [node.create("a", GIB).await, node.create("b", GIB).await];
        let (group, members, edit) = (name("g"), [name("a"), name("b")], Edit::default());
        node.engine().groups().change(&group, &[], &members, &edit).await.unwrap();
        copier.options.names = vec![Selector { space: None, name: name("b") }];
        for stamp in [1, 2] {
            for disk in &disks {
                write(disk, 0, &[stamp]).await;
            }
            disks[0].sync().await.unwrap();
            if stamp == 1 {
                assert_eq!(copier.run().await.len(), 2);
            }
        }
        copier.up.hold_after(Some(requests));
        let is_held = until_held(&copier.up, copier.run()).await.is_some();
        sleep(seconds(1)).await;
        copier.up.hold_after(None);
        let there = copier.destination.node().await;
        Box::pin(collect(&there, EAGER)).await;
        let (b, a) = (there.attach("b").await, there.attach("a").await);
        let stamps = [read(&a, 0, 1).await[0], read(&b, 0, 1).await[0]];
        assert!(stamps == [2, 2] || is_held && stamps == [1, 1], "{requests}: {stamps:?}");
        is_held
    };
    let is_held = |count: &usize| simulate(1, async |world| Box::pin(trial(world, *count)).await);
    assert!((0..).take_while(is_held).count() >= 30);
}
