//! Moves between live nodes, in scripted cases.

mod random;

use mica_engine::{Condition, Error, MoveError, MoveState, Refusal, TakeoverError, TakeoverMode};
use mica_testkit::sim::{Options, simulate};
use mica_testkit::{KIB, MIB, assert_same, noise};
use tokio::time::{Instant, sleep, timeout};

use crate::mirror::{assert_has, flushed, logs_on, mirrored, take, until, until_mirrored_on};
use crate::*;

const SIZE: usize = 16 * MIB;

async fn peers<const N: usize>(world: &World) -> [SimNode; N] {
    let mut nodes = Vec::new();
    for _ in 0..N {
        nodes.push(world.peer("a", Options::default()).await);
    }
    sleep(seconds(1)).await;
    nodes.try_into().ok().unwrap()
}

async fn incoming(node: &SimNode) -> Result<Arc<Disk>, MoveError> {
    node.engine().attach_incoming(&name("d"), AttachOptions::default()).await
}

async fn ephemeral(node: &SimNode, source: Source) -> Arc<Disk> {
    let (settings, options) = Default::default();
    node.engine().attach_ephemeral(&name("d"), &source, &settings, options).await.unwrap()
}

/// The first node owns the disk `d`, with one MiB flushed. It is moving to the second.
async fn moving<const N: usize>(
    world: &World,
    is_ephemeral: bool,
) -> ([SimNode; N], [Arc<Disk>; 2]) {
    let nodes = peers::<N>(world).await;
    let old = match is_ephemeral {
        true => ephemeral(&nodes[0], Source::Zeros { size_bytes: SIZE as u64 }).await,
        false => nodes[0].create("d", SIZE as u64).await,
    };
    flushed(&old, 0).await;
    let new = incoming(&nodes[1]).await.unwrap();
    (nodes, [old, new])
}

fn state_of(disk: &Disk) -> Option<MoveState> {
    disk.moves().unwrap().status().map(|it| it.state)
}

fn owns(node: &SimNode) -> bool {
    let disk = node.engine().disk(&name("d")).unwrap();
    disk.is_some_and(|it| !it.is_incoming() && it.check_running().is_ok())
}

#[test]
fn both_ends_see_one_disk_and_the_hand_over_waits_for_no_upload() {
    for has_links in [true, false] {
        simulate(4, async |world| {
            let [first, second] = peers(&world).await;
            for node in [&first, &second] {
                node.ssd.set_has_links(has_links);
                node.bucket.set_faults(Faults { latency_ms: 30, ..held(Verb::Put, "chunks/") });
            }
            let (old, mut data) = (first.create("d", SIZE as u64).await, noise(1, SIZE));
            write(&old, 0, &data[..SIZE / 2]).await;
            let saving = old.clone();
            let saving = tokio::spawn(async move { saving.sync().await });
            sleep(seconds(1)).await;
            let new = incoming(&second).await.unwrap();
            write(&new, SIZE / 2, &data[SIZE / 2..]).await;
            data[700..70_000].fill(0);
            apply(&old, Change::zero(700, 69_300)).await.unwrap();
            for disk in [&old, &new] {
                assert_same(&read(disk, 0, SIZE).await, &data);
            }
            set(&old, "label.team", "blue").await;

            let mut longest = Duration::ZERO;
            let guest = async {
                for _ in 0..1000 {
                    let began = Instant::now();
                    write(&new, MIB, &data[MIB..][..4 * KIB]).await;
                    flush(&new).await.unwrap();
                    longest = longest.max(began.elapsed());
                    sleep(Duration::from_millis(1)).await;
                }
            };
            tokio::join!(biased; guest, old.detach(false)).1.unwrap();
            assert!(longest < Duration::from_millis(100), "{longest:?}");
            assert!(matches!(saving.await.unwrap(), Err(Error::Leaving(_))));
            let handed = old.moves().unwrap().handed_over().unwrap();
            assert!(handed.is_confirmed && handed.to == second.holder && owns(&second));
            assert_same(&read(&new, 0, SIZE).await, &data);

            second.bucket.set_faults(Faults::default());
            until("no log is left", || logs_on(&first) + logs_on(&second) == 0).await;
            let saved = committed(&world, "d").await;
            assert_same(&read(&saved, 0, SIZE).await, &data);
            assert_eq!(saved.description().labels["team"], "blue");
        });
    }
}

#[test]
fn disk_moves_there_and_back_and_keeps_its_mirror() {
    simulate(1, async |world| {
        let (mut nodes, mut old) = mirrored::<3>(&world).await;
        nodes.iter().for_each(|node| node.bucket.set_faults(held(Verb::Put, "chunks/")));
        let mut from = 0;
        for (seed, to) in (0..).zip([2, 0, 1, 2]) {
            let new = incoming(&nodes[to]).await.unwrap();
            flushed(&new, seed).await;
            old.detach(false).await.unwrap();
            assert!(flushed(&new, seed + 4).await < Duration::from_millis(50));
            until_mirrored_on(&new, &nodes[from]).await;
            (old, from) = (new, to);
        }
        nodes[2].vanish();
        assert_has(&take(&nodes[0], TakeoverMode::Failover).await.unwrap(), 0..8).await;
    });
}

#[test]
fn crash_of_either_node_at_any_step_of_the_hand_over_leaves_one_owner() {
    for (is_ephemeral, victim) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        for changes in 0..if is_ephemeral { 20 } else { 40 } {
            simulate(changes, async |world| {
                let (mut nodes, [old, new]) = moving::<2>(&world, is_ephemeral).await;
                flushed(&new, 1).await;
                nodes[victim].ssd.crash_after(Some(changes));
                let detaching = tokio::spawn(async move { old.detach(false).await });
                sleep(seconds(1)).await;
                nodes[victim].ssd.crash_after(None);
                nodes[victim].cut_power();
                nodes[victim].start().await;
                sleep(seconds(30)).await;
                detaching.abort();
                if owns(&nodes[0]) {
                    assert!(!owns(&nodes[1]));
                    assert_has(&nodes[1].disk("d"), 0..2).await;
                    nodes[0].disk("d").detach(false).await.unwrap();
                }
                assert!(owns(&nodes[1]) && nodes[0].engine().disks().is_empty());
                assert_has(&nodes[1].disk("d"), 0..2).await;
                until("no log is left", || nodes.iter().map(logs_on).sum::<u64>() == 0).await;
            });
        }
    }
}

#[test]
fn loss_of_either_node_at_any_step_of_the_hand_over_loses_no_flushed_write() {
    for (victim, after_ms) in (0..2).flat_map(|victim| (0..30).map(move |it| (victim, it * 7))) {
        simulate(1, async |world| {
            let (mut nodes, [old, new]) = moving::<2>(&world, false).await;
            let faults = Faults { latency_ms: 30, ..held(Verb::Put, "chunks/") };
            nodes.iter().for_each(|node| node.bucket.set_faults(faults.clone()));
            write(&new, MIB, &noise(1, MIB)).await;
            let detaching = tokio::spawn(async move { old.detach(false).await });
            sleep(Duration::from_millis(after_ms)).await;
            nodes[victim].vanish();
            let survivor = &nodes[1 - victim];
            survivor.bucket.set_faults(Faults::default());
            sleep(seconds(30)).await;
            detaching.abort();
            let disk = match victim {
                0 => new.moves().unwrap().take_over(TakeoverMode::Failover).await.map(|()| new),
                _ => take(survivor, TakeoverMode::Failover).await,
            };
            assert_has(&disk.unwrap(), 0..2).await;
        });
    }
}

#[test]
fn guest_of_the_incoming_node_goes_on_after_a_failover() {
    for is_ephemeral in [false, true] {
        simulate(1, async |world| {
            let ([mut owner, mut node], [old, _]) = moving(&world, is_ephemeral).await;
            // The owner does not go on alone while the other node merely restarts.
            node.kill();
            write(&old, MIB, &noise(1, MIB)).await;
            assert!(timeout(seconds(3), flush(&old)).await.is_err());
            node.start().await;
            flush(&old).await.unwrap();
            owner.vanish();
            node.cut_power();
            node.start().await;

            let (new, data) = (node.disk("d"), noise(2, MIB));
            let mut writing = std::pin::pin!(write(&new, 2 * MIB, &data));
            assert!(timeout(seconds(60), &mut writing).await.is_err());
            let moves = new.moves().unwrap();
            match moves.take_over(TakeoverMode::Failover).await {
                Err(TakeoverError::Refused { cause: Refusal::Ephemeral, .. }) if is_ephemeral => {
                    moves.take_over(TakeoverMode::Force).await.unwrap()
                }
                taken => assert!(taken.is_ok() && !is_ephemeral, "{taken:?}"),
            }
            writing.await;
            assert_has(&new, 0..3).await;
            assert_eq!(new.is_ephemeral(), is_ephemeral);
        });
    }
}

#[test]
fn either_node_can_call_the_move_off() {
    for (is_ephemeral, caller) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        simulate(1, async |world| {
            let (nodes, disks) = moving::<2>(&world, is_ephemeral).await;
            let [old, new] = &disks;
            nodes[0].bucket.set_faults(held(Verb::Put, "chunks/"));
            flushed(new, 1).await;
            assert!(matches!(old.edit(Edit::Resize(GIB)).await, Err(Error::Invalid(_))));
            disks[caller].moves().unwrap().call_off(false).await.unwrap();
            assert!(flushed(old, 2).await < seconds(1));
            assert_eq!(old.moves().unwrap().is_abandoned(), is_ephemeral && caller == 1);
            assert_eq!(try_read(new, 0, KIB).await, Err(IoError::Failed));
            if caller == 0 {
                assert_eq!(new.status().condition, Condition::Fenced);
                new.detach(false).await.unwrap();
            }
            until("no log is left", || logs_on(&nodes[1]) == 0).await;
            assert_eq!((state_of(old), nodes[1].ssd.used_bytes("/disks/")), (None, 0));
            assert_has(old, 0..3).await;
            assert_has(&incoming(&nodes[1]).await.unwrap(), 0..3).await;
        });
    }
}

#[test]
fn owner_goes_on_without_an_incoming_node_that_is_lost() {
    for is_ephemeral in [false, true] {
        simulate(1, async |world| {
            let ([owner, mut lost, third], [old, _]) = moving(&world, is_ephemeral).await;
            owner.bucket.set_faults(held(Verb::Put, "chunks/"));
            lost.vanish();
            assert!(flushed(&old, 1).await < seconds(10));
            assert_eq!(state_of(&old), Some(MoveState::Waiting));
            assert!(matches!(incoming(&third).await, Err(MoveError::Owner { .. })));
            owner.bucket.set_faults(Faults::default());
            // A detach must not delete a disk that was meant to move.
            assert_eq!(old.detach(false).await.is_err(), is_ephemeral);
            assert!(old.moves().unwrap().handed_over().is_none());
            if is_ephemeral {
                old.moves().unwrap().call_off(false).await.unwrap();
            }
            assert_has(&incoming(&third).await.unwrap(), 0..2).await;
        });
    }
}

#[test]
fn owner_finds_out_that_the_incoming_node_has_given_up() {
    simulate(1, async |world| {
        let ([mut owner, node], [old, new]) = moving(&world, false).await;
        world.net.cut(&node.address(), &owner.address());
        new.detach(false).await.unwrap();
        owner.kill();
        world.net.heal();
        sleep(seconds(1)).await;
        drop(old);
        owner.start().await;
        assert!(state_of(&owner.disk("d")).is_some());
        until("the move is called off", || state_of(&owner.disk("d")).is_none()).await;
    });
}

#[test]
fn hand_over_to_a_node_that_has_just_given_up_leaves_the_log_on_both() {
    for taker in 0..2 {
        simulate(1, async |world| {
            let (mut nodes, [old, new]) = moving::<2>(&world, false).await;
            nodes[0].bucket.set_faults(held(Verb::Put, ".commit"));
            let detaching = tokio::spawn(async move { old.detach(false).await });
            sleep(seconds(1)).await;
            assert!(matches!(
                new.moves().unwrap().call_off(false).await,
                Err(MoveError::TooLate(_))
            ));
            new.detach(true).await.unwrap();
            nodes[0].bucket.set_faults(Faults::default());
            detaching.await.unwrap().unwrap();
            sleep(seconds(600)).await;
            nodes[1 - taker].vanish();
            assert_has(&take(&nodes[taker], TakeoverMode::Failover).await.unwrap(), 0..1).await;
        });
    }
}

#[test]
fn taker_never_uses_the_log_that_the_disk_has_arrived_with() {
    simulate(1, async |world| {
        let ([_old_owner, mut node], [old, new]) = moving(&world, false).await;
        node.bucket.set_faults(held(Verb::Put, "chunks/"));
        old.detach(false).await.unwrap();
        flushed(&new, 1).await;
        node.kill();
        // The files that the disk has arrived with stay whole.
        node.ssd.damage_unshared("/disks/d/log.", Vec::clear);
        node.start().await;
        node.disk("d").detach(true).await.unwrap();
        assert_has(&take(&node, TakeoverMode::Failover).await.unwrap(), 0..2).await;
    });
}

#[test]
fn move_is_refused_while_the_incoming_node_cannot_take_the_log() {
    simulate(1, async |world| {
        let [owner, full] = peers(&world).await;
        let old = owner.create("d", SIZE as u64).await;
        write(&old, 0, &noise(1, 8 * MIB)).await;
        full.ssd.set_capacity(full.ssd.used_bytes("") + MIB);
        let error = incoming(&full).await.map(drop).unwrap_err();
        assert!(error.to_string().contains("cannot write to its SSD"), "{error}");
        assert!(state_of(&old).is_none() && full.engine().disks().is_empty());
        let without_peers = world.node().await;
        assert!(matches!(incoming(&without_peers).await, Err(MoveError::Owner { .. })));
    });
}

#[test]
fn ephemeral_disk_keeps_a_source_that_was_deleted() {
    simulate(1, async |world| {
        let ([first, second], image) = (peers(&world).await, noise(9, SIZE));
        import(&first, "image", &image, None).await;
        let old = ephemeral(&first, Source::Snapshot(name("image"))).await;
        flushed(&old, 0).await;
        first.engine().delete(&Subject::snapshot(&name("image"))).await.unwrap();
        collect(&first, EAGER).await;
        let new = incoming(&second).await.unwrap();
        assert!(matches!(old.persist().await, Err(Error::Invalid(_))));
        old.detach(false).await.unwrap();
        for _ in 0..2 {
            collect(&first, EAGER).await;
        }
        assert!(new.is_ephemeral());
        new.persist().await.unwrap();
        new.sync().await.unwrap();
        let saved = committed(&world, "d").await;
        assert_has(&saved, 0..1).await;
        assert_same(&read(&saved, MIB, SIZE - MIB).await, &image[MIB..]);
    });
}

#[test]
fn ephemeral_disk_whose_offer_is_unanswered_goes_on_only_by_force() {
    simulate(1, async |world| {
        let ([mut owner, mut node], [old, _]) = moving(&world, true).await;
        old.moves().unwrap().begin_hand_over().await.unwrap();
        node.vanish();
        assert!(old.detach(false).await.is_err());
        owner.cut_power();
        owner.start().await;
        let disk = owner.disk("d");
        assert_eq!(try_read(&disk, 0, KIB).await, Err(IoError::Failed));
        let moves = disk.moves().unwrap();
        assert!(matches!(moves.call_off(false).await, Err(MoveError::Unconfirmed { .. })));
        moves.call_off(true).await.unwrap();
        flushed(&disk, 1).await;
        sleep(seconds(60)).await;
        assert_has(&disk, 0..2).await;
    });
}

#[test]
fn incoming_node_that_was_away_keeps_its_writes_while_the_owner_does_not_flush() {
    simulate(1, async |world| {
        let ([mut owner, mut node], [_, new]) = moving(&world, false).await;
        owner.bucket.set_faults(held(Verb::Put, "chunks/"));
        flushed(&new, 1).await;
        node.kill();
        sleep(seconds(20)).await;
        owner.vanish();
        node.start().await;
        sleep(seconds(60)).await;
        let new = node.disk("d");
        new.moves().unwrap().take_over(TakeoverMode::Failover).await.unwrap();
        assert_has(&new, 0..2).await;
    });
}

#[test]
fn call_off_keeps_what_may_be_the_last_copy_of_an_ephemeral_disk() {
    simulate(1, async |world| {
        let ([mut owner, _node], [_, new]) = moving(&world, true).await;
        flushed(&new, 1).await;
        owner.vanish();
        let moves = new.moves().unwrap();
        assert!(matches!(moves.call_off(false).await, Err(MoveError::LastCopy { .. })));
        moves.take_over(TakeoverMode::Force).await.unwrap();
        assert_has(&new, 0..2).await;
    });
}
