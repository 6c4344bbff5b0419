//! Consistency groups, in scripted cases.

mod random;

use mica_engine::{Condition, GroupError, Refusal, TakeoverError, TakeoverMode};
use mica_format::Name;
use mica_format::group::Membership;
use mica_store::When;
use mica_testkit::MIB;
use mica_testkit::sim::{Options, simulate};
use tokio::time::{sleep, timeout};

use crate::mirror::{until, until_mirrored_on};
use crate::*;

fn names(disks: &[&str]) -> Vec<Name> {
    disks.iter().map(|it| name(it)).collect()
}

async fn regroup(
    node: &SimNode,
    old: &[&str],
    new: &[&str],
    setting: &[(&str, &str)],
) -> Result<(), GroupError> {
    let edit = Edit::Set(setting.iter().map(|&(key, value)| (key.into(), value.into())).collect());
    node.engine().groups().change(&name("g"), &names(old), &names(new), &edit).await
}

/// Creates the group `g` of the attached disks `a` and `b`.
async fn pair(node: &SimNode) -> [Arc<Disk>; 2] {
    let disks = [node.create("a", MIB as u64).await, node.create("b", MIB as u64).await];
    regroup(node, &[], &["a", "b"], &[]).await.unwrap();
    disks
}

async fn stamp(disks: &[Arc<Disk>], value: u8) {
    for disk in disks {
        write(disk, 0, &[value; 4096]).await;
        flush(disk).await.unwrap();
    }
}

async fn stamps(node: &SimNode, disks: [&str; 2]) -> [u8; 2] {
    [read(&node.disk(disks[0]), 0, 1).await[0], read(&node.disk(disks[1]), 0, 1).await[0]]
}

async fn take(node: &SimNode, disk: &str, mode: TakeoverMode) -> Result<Arc<Disk>, TakeoverError> {
    node.engine().take_over(&name(disk), AttachOptions::default(), mode).await
}

/// Leaves the store with the record of `a` for stamp 2, and holds up that of `b`.
async fn half_a_cut(node: &SimNode, disks: &[Arc<Disk>; 2]) {
    stamp(disks, 1).await;
    disks[0].sync().await.unwrap();
    stamp(disks, 2).await;
    node.bucket.set_faults(held(Verb::Put, "disks/b/"));
    assert!(timeout(seconds(2), disks[0].sync()).await.is_err());
}

async fn forks_at(node: &SimNode, ms: u64) -> [u8; 2] {
    let forks = ["a", "b"].map(|disk| format!("{disk}-{ms}"));
    for (disk, fork) in ["a", "b"].into_iter().zip(&forks) {
        let source = Source::Disk(name(disk), Some(When::Time(ms)));
        node.engine().create_disk(&name(fork), &source, &Default::default()).await.unwrap();
        assert!(node.attach(fork).await.membership().is_none());
    }
    stamps(node, [&forks[0], &forks[1]]).await
}

#[test]
fn members_commit_together_and_one_without_changes_makes_no_request() {
    simulate(4, async |world| {
        let node = world.node().await;
        let disks = pair(&node).await;
        stamp(&disks, 1).await;
        disks[1].sync().await.unwrap();
        assert!(
            !disks[0].has_unsaved_writes() && disks[0].head().time_ms == disks[1].head().time_ms
        );
        sleep(seconds(100)).await;
        node.bucket.take_requests();
        stamp(&disks[..1], 2).await;
        sleep(seconds(100)).await;
        assert!(!disks[0].has_unsaved_writes());
        assert!(node.bucket.take_requests().iter().all(|it| !it.key.contains("disks/b/")));
    });
}

#[test]
fn takeover_finishes_half_a_cut_even_after_gc() {
    for asked in ["a", "b"] {
        simulate(4, async |world| {
            let (mut old, new) = (world.node().await, world.node().await);
            let disks = pair(&old).await;
            half_a_cut(&old, &disks).await;
            old.vanish();
            collect(&new, EAGER).await;
            let newest = world.store().newest_instant(&name(asked)).await.unwrap();
            assert_eq!(newest[0].1.time_ms, newest[1].1.time_ms);
            let refusal = take(&new, asked, TakeoverMode::Failover).await.map(drop);
            assert!(matches!(
                refusal,
                Err(TakeoverError::Refused { cause: Refusal::Unprotected, .. })
            ));
            take_over(&new, asked).await;
            assert_eq!(stamps(&new, ["a", "b"]).await, [2, 2]);
            assert!(world.bucket.rewritten_key().is_none());
        });
    }
}

#[test]
fn restart_finishes_the_cut_before_any_member_makes_another_record() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        let disks = pair(&node).await;
        half_a_cut(&node, &disks).await;
        node.start().await;
        // A release would hide the record that leads to the other one.
        assert!(timeout(seconds(5), node.disk("a").detach(true)).await.is_err());
        node.vanish();
        let new = world.node().await;
        take_over(&new, "b").await;
        assert_eq!(stamps(&new, ["a", "b"]).await, [2, 2]);
    });
}

#[test]
fn crash_at_any_step_of_a_cut_is_only_a_pause() {
    for step in 0..24 {
        simulate(step, async |world| {
            let mut node = world.node().await;
            let disks = pair(&node).await;
            stamp(&disks, 1).await;
            node.ssd.crash_after(Some(step));
            let _ = timeout(seconds(5), disks[0].sync()).await;
            node.ssd.crash_after(None);
            node.cut_power();
            node.start().await;
            stamp(&[node.disk("a"), node.disk("b")], 2).await;
            node.disk("a").sync().await.unwrap();
            let new = world.node().await;
            take_over(&new, "a").await;
            assert_eq!(stamps(&new, ["a", "b"]).await, [2, 2]);
            assert!(world.bucket.rewritten_key().is_none());
        });
    }
}

#[test]
fn members_are_attached_on_one_node() {
    simulate(1, async |world| {
        let (first, second) = (world.node().await, world.node().await);
        let [a, b] = pair(&first).await;
        b.detach(false).await.unwrap();
        let refusal = second.engine().attach(&name("b"), Default::default()).await.map(drop);
        assert!(refusal.unwrap_err().to_string().contains("disk \"a\" is held"));
        stamp(std::slice::from_ref(&a), 1).await;
        a.sync().await.unwrap();
        take_over(&second, "b").await;
        assert_eq!(stamps(&second, ["a", "b"]).await, [1, 0]);
        assert!(a.sync().await.is_err());
    });
}

#[test]
fn detached_disks_join_and_leave_and_share_some_settings() {
    simulate(1, async |world| {
        let node = world.node().await;
        for disk in ["a", "b", "c"] {
            stored_disk(&world, disk, &[1; 4096]).await;
        }
        let stored =
            async |disk: &str| node.engine().newest_commit(&name(disk)).await.unwrap().contents;
        let keep = |value: &str| Edit::Set(vec![("snapshot-keep".into(), value.into())]);
        regroup(&node, &[], &["a", "b"], &[("snapshot-keep", "3")]).await.unwrap();
        assert!(node.engine().edit_disk(&name("a"), keep("4")).await.is_err());
        assert!(node.engine().delete(&Subject::disk(&name("a"))).await.is_err());
        node.engine().edit_disk(&name("c"), keep("4")).await.unwrap();
        let refusal = regroup(&node, &["a", "b"], &["a", "b", "c"], &[]).await;
        assert!(matches!(refusal, Err(GroupError::Differs { .. })));
        node.engine().edit_disk(&name("c"), keep("")).await.unwrap();
        let every = |value: &str| Edit::Set(vec![("snapshot-every".into(), value.into())]);
        node.engine().edit_disk(&name("c"), every("1h")).await.unwrap();
        let refusal = regroup(&node, &["a", "b"], &["a", "b", "c"], &[]).await;
        assert!(matches!(refusal, Err(GroupError::Differs { .. })));
        node.engine().edit_disk(&name("c"), every("")).await.unwrap();
        regroup(&node, &["a", "b"], &["b", "c"], &[]).await.unwrap();
        assert_eq!(stored("c").await.settings["snapshot-keep"], "3");
        assert_eq!(Membership::of(&stored("b").await).unwrap().members, names(&["b", "c"]));
        node.engine().delete(&Subject::disk(&name("a"))).await.unwrap();
        assert!(node.engine().disks().is_empty());
    });
}

#[test]
fn discarding_the_writes_of_one_member_stops_the_others() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        let disks = pair(&node).await;
        // What depends on that write may still be in the memory of the guest of `b`.
        stamp(&disks[..1], 1).await;
        disks[0].detach(true).await.unwrap();
        node.start().await;
        sleep(seconds(100)).await;
        assert_eq!(node.disk("b").status().condition, Condition::Failed);
        node.disk("b").detach(true).await.unwrap();
        for disk in ["a", "b"] {
            node.attach(disk).await;
        }
        assert_eq!(stamps(&node, ["a", "b"]).await, [0, 0]);
    });
}

#[test]
fn forks_at_one_time_are_at_one_instant() {
    simulate(1, async |world| {
        let (mut node, other) = (world.node().await, world.node().await);
        let disks = pair(&node).await;
        let (host, day_ms) = (world.store().host().clone(), DAY * 1000);
        sleep(Duration::from_millis(day_ms - host.wall_ms() % day_ms)).await;
        let midnight = host.wall_ms();
        // GC keeps each disk's last commit of a day. Stamp 4 of `b` is one, but not its companion.
        for (hour, members, value) in
            [(1, 0..2, 1), (2, 0..1, 2), (25, 0..2, 3), (26, 0..2, 4), (28, 0..1, 5), (49, 0..2, 6)]
        {
            sleep(Duration::from_millis(midnight + hour * 3_600_000 - host.wall_ms())).await;
            stamp(&disks[members], value).await;
            disks[0].sync().await.unwrap();
        }
        let at_hour = |hour: u64| midnight + hour * 3_600_000;
        assert_eq!(forks_at(&other, at_hour(27) + 1).await, [4, 4]);
        sleep(seconds(2 * DAY)).await;
        collect(&other, GcOptions { keep: None, ..EAGER }).await;
        assert_eq!(forks_at(&other, at_hour(27)).await, [2, 1]);
        assert_eq!(forks_at(&other, at_hour(48)).await, [5, 4]);

        half_a_cut(&node, &disks).await;
        node.vanish();
        assert_eq!(forks_at(&other, host.wall_ms()).await, [2, 2]);
    });
}

#[test]
fn days_that_end_in_releases_keep_their_instants_even_after_the_group_is_deleted() {
    simulate(1, async |world| {
        let node = world.node().await;
        let (mut disks, host) = (pair(&node).await, world.store().host().clone());
        let mut noons = Vec::new();
        for day in 1..=3 {
            sleep(Duration::from_millis(DAY * 1000 - host.wall_ms() % (DAY * 1000))).await;
            noons.push(host.wall_ms() + DAY * 500);
            for (disk, hours) in [(&disks[0], 1), (&disks[1], 15)] {
                sleep(seconds(hours * 3600)).await;
                stamp(std::slice::from_ref(disk), day).await;
                disk.detach(false).await.unwrap();
            }
            sleep(seconds(9 * 3600)).await;
            disks = [node.attach("a").await, node.attach("b").await];
            stamp(&disks, 10 * day).await;
        }
        regroup(&node, &["a", "b"], &[], &[]).await.unwrap();
        sleep(seconds(DAY)).await;
        collect(&node, GcOptions { keep: None, ..EAGER }).await;
        assert_eq!(forks_at(&node, noons[1] + DAY * 400).await, [2, 2]);
    });
}

#[test]
fn discard_leaves_no_mirrored_log_for_a_failover() {
    simulate(1, async |world| {
        let (nodes, disks) = mirrored(&world).await;
        stamp(&disks, 1).await;
        disks[0].detach(true).await.unwrap();
        take(&nodes[1], "a", TakeoverMode::Failover).await.unwrap();
        assert_eq!(stamps(&nodes[1], ["a", "b"]).await, [0, 0]);
    });
}

/// The first node has the group, and the second mirrors it.
async fn mirrored(world: &World) -> ([SimNode; 3], [Arc<Disk>; 2]) {
    let peer = |zone| world.peer(zone, Options::default());
    let nodes = [peer("a").await, peer("b").await, peer("a").await];
    let disks = pair(&nodes[0]).await;
    sleep(seconds(1)).await;
    regroup(&nodes[0], &["a", "b"], &["a", "b"], &[("mirror", "true")]).await.unwrap();
    for disk in &disks {
        until_mirrored_on(disk, &nodes[1]).await;
    }
    (nodes, disks)
}

#[test]
fn failover_recovers_the_logs_of_all_members_for_two_callers_at_once() {
    for taker in [1, 2] {
        simulate(1, async |world| {
            let (mut nodes, disks) = mirrored(&world).await;
            stamp(&disks, 1).await;
            nodes[0].vanish();
            let fail_over = |disk| take(&nodes[taker], disk, TakeoverMode::Failover);
            let (a, b) = tokio::join!(fail_over("a"), fail_over("b"));
            assert_eq!(stamps(&nodes[taker], ["a", "b"]).await, [1, 1]);
            stamp(&[a.unwrap(), b.unwrap()], 2).await;
        });
    }
}

#[test]
fn loss_of_one_mirrored_log_takes_all_members_back() {
    simulate(1, async |world| {
        let (mut nodes, disks) = mirrored(&world).await;
        // Only the move puts the log of `b` on the third node.
        nodes[2].engine().attach_incoming(&name("b"), Default::default()).await.unwrap();
        stamp(&disks, 1).await;
        nodes[0].vanish();
        nodes[2].vanish();
        for mode in [TakeoverMode::Failover, TakeoverMode::Force] {
            let refusal = take(&nodes[1], "a", mode).await.map(drop);
            assert!(matches!(
                refusal,
                Err(TakeoverError::Refused { cause: Refusal::Mirror { .. }, .. })
            ));
        }
        take(&nodes[1], "a", TakeoverMode::AcceptLoss).await.unwrap();
        assert_eq!(stamps(&nodes[1], ["a", "b"]).await, [0, 0]);
    });
}

#[test]
fn group_that_is_half_moved_is_not_saved_and_fails_over_under_its_guest() {
    for handed_over in 0..=2 {
        simulate(1, async |world| {
            let peer = |zone| world.peer(zone, Options::default());
            let (mut old, new) = (peer("a").await, peer("b").await);
            let disks = pair(&old).await;
            sleep(seconds(1)).await;
            let incoming = async |disk| {
                new.engine().attach_incoming(&name(disk), Default::default()).await.unwrap()
            };
            let moved = [incoming("a").await, incoming("b").await];
            stamp(&moved, 1).await;
            let before = disks[0].head().contents.root;
            for disk in &disks[..handed_over] {
                disk.detach(false).await.unwrap();
            }
            if handed_over == 1 {
                for disk in [&moved[0], &disks[1]] {
                    assert!(disk.sync().await.unwrap_err().to_string().contains("onto one node"));
                }
                assert_eq!(moved[0].head().contents.root, before);
            }
            old.vanish();
            if handed_over < 2 {
                let (groups, group, b) = (new.engine().groups(), name("g"), name("b"));
                groups
                    .take_over(&group, &b, Default::default(), TakeoverMode::Failover)
                    .await
                    .unwrap();
            }
            until("both have arrived", || moved.iter().all(|it| !it.is_incoming())).await;
            assert_eq!(stamps(&new, ["a", "b"]).await, [1, 1]);
            stamp(&moved, 2).await;
            moved[0].sync().await.unwrap();
            assert!(!moved[1].has_unsaved_writes());
        });
    }
}
