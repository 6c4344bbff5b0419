//! Mirrors and failovers, in scripted cases.

pub mod oracle;
mod random;

use mica_engine::{Condition, MirrorState, PeerError, Refusal, TakeoverError, TakeoverMode};
use mica_store::Recovery;
use mica_testkit::sim::{NetFaults, Options, simulate};
use mica_testkit::{KIB, MIB, assert_same, noise};
use tokio::time::{Instant, sleep, timeout};

use crate::*;

const SIZE: usize = 16 * MIB;

/// The first node owns the disk `d`, and the second is its mirror. Further ones are in its zone.
pub async fn mirrored<const N: usize>(world: &World) -> ([SimNode; N], Arc<Disk>) {
    let mut nodes = Vec::new();
    for index in 0..N {
        nodes.push(world.peer(if index == 1 { "b" } else { "a" }, Options::default()).await);
    }
    let disk = nodes[0].create("d", SIZE as u64).await;
    sleep(seconds(1)).await;
    set(&disk, "mirror", "true").await;
    until_mirrored_on(&disk, &nodes[1]).await;
    (nodes.try_into().ok().unwrap(), disk)
}

pub async fn until(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + seconds(30);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(Duration::from_millis(10)).await;
    }
}

pub async fn until_mirrored_on(disk: &Disk, node: &SimNode) {
    let is_in_sync = || {
        disk.mirror()
            .is_some_and(|it| (it.state, it.node) == (MirrorState::InSync, Some(node.holder.node)))
    };
    until("the mirror is in sync", is_in_sync).await;
}

pub async fn take(node: &SimNode, takeover: TakeoverMode) -> Result<Arc<Disk>, TakeoverError> {
    node.engine().take_over(&name("d"), AttachOptions::default(), takeover).await
}

async fn refusal(node: &SimNode, takeover: TakeoverMode) -> Refusal {
    match take(node, takeover).await.map(drop) {
        Err(TakeoverError::Refused { cause, .. }) => cause,
        other => panic!("{other:?}"),
    }
}

/// Writes and flushes a MiB, and returns how long the flush took.
pub async fn flushed(disk: &Disk, seed: u64) -> Duration {
    write(disk, seed as usize * MIB, &noise(seed, MIB)).await;
    let began = Instant::now();
    flush(disk).await.unwrap();
    began.elapsed()
}

pub async fn assert_has(disk: &Disk, seeds: std::ops::Range<u64>) {
    for seed in seeds {
        assert_same(&read(disk, seed as usize * MIB, MIB).await, &noise(seed, MIB));
    }
}

pub fn logs_on(node: &SimNode) -> u64 {
    node.engine().replicas().count()
}

#[test]
fn failover_keeps_writes_zeros_and_the_size_on_the_mirror_and_on_any_other_node() {
    for (taker, has_links) in [(1, true), (1, false), (2, true)] {
        simulate(taker as u64 + 3, async |world| {
            let (mut nodes, disk) = mirrored::<3>(&world).await;
            let mut data = noise(1, SIZE + MIB);
            write(&disk, 0, &data[..SIZE / 2]).await;
            disk.sync().await.unwrap();
            nodes[0].bucket.set_faults(down());
            disk.edit(Edit::Resize(data.len() as u64)).await.unwrap();
            write(&disk, SIZE / 2, &data[SIZE / 2..]).await;
            data[700..70_000].fill(0);
            apply(&disk, Change::zero(700, 69_300)).await.unwrap();
            flush(&disk).await.unwrap();
            nodes[0].vanish();

            nodes[taker].ssd.set_has_links(has_links);
            nodes[taker].ssd.take_written_bytes();
            nodes[taker].bucket.set_faults(held(Verb::Put, "chunks/"));
            let disk = take(&nodes[taker], TakeoverMode::Failover).await.unwrap();
            let has_copied = nodes[taker].ssd.take_written_bytes() > MIB;
            assert_eq!(has_copied, (taker, has_links) != (1, true));
            assert_same(&read(&disk, 0, data.len()).await, &data);
            nodes[taker].bucket.set_faults(Faults::default());
            disk.detach(false).await.unwrap();
            assert_same(&read(&*committed(&world, "d").await, 0, data.len()).await, &data);
            until("no log is left", || logs_on(&nodes[1]) + logs_on(&nodes[2]) == 0).await;
            assert_eq!(nodes[1].ssd.used_bytes("/mirrors/"), 0);
        });
    }
}

#[test]
fn flush_takes_one_round_trip_and_an_idle_cluster_asks_the_store_nothing() {
    simulate(1, async |world| {
        let (nodes, disk) = mirrored::<3>(&world).await;
        world.net.set_faults(NetFaults { latency_ms: 100, ..NetFaults::default() });
        nodes.iter().for_each(|node| drop(node.bucket.take_requests()));
        write(&disk, 0, &noise(1, 4 * KIB)).await;
        let began = Instant::now();
        flush(&disk).await.unwrap();
        assert!((200..220).contains(&began.elapsed().as_millis()), "{:?}", began.elapsed());
        assert!(nodes.iter().all(|node| node.bucket.take_requests().is_empty()));

        sleep(seconds(300)).await;
        nodes.iter().for_each(|node| drop(node.bucket.take_requests()));
        sleep(seconds(3600)).await;
        assert!(nodes.iter().all(|node| node.bucket.take_requests().is_empty()));
        assert_eq!(nodes[1].ssd.used_bytes("/log."), 0);
    });
}

#[test]
fn busy_mirror_answers_a_sync_that_comes_before_it_has_begun_to_read() {
    simulate(1, async |world| {
        let ([_owner, mirror], disk) = mirrored(&world).await;
        set(&disk, "mirror", "false").await;
        disk.sync().await.unwrap();
        until("the mirror is dropped", || logs_on(&mirror) == 0).await;
        world.net.set_faults(NetFaults { callee_lag_ms: 20, ..NetFaults::default() });
        let began = Instant::now();
        set(&disk, "mirror", "true").await;
        until_mirrored_on(&disk, &mirror).await;
        assert!(began.elapsed() < seconds(1), "{:?}", began.elapsed());
    });
}

#[test]
fn lost_mirror_is_replaced_within_two_seconds_even_during_a_long_upload() {
    simulate(1, async |world| {
        let ([mut owner, mut mirror, spare], disk) = mirrored(&world).await;
        owner.bucket.set_faults(held(Verb::Put, "packs/"));
        flushed(&disk, 0).await;
        let saving = disk.clone();
        assert!(
            timeout(seconds(1), tokio::spawn(async move { saving.sync().await })).await.is_err()
        );
        mirror.vanish();
        assert!(flushed(&disk, 1).await < seconds(2));
        until_mirrored_on(&disk, &spare).await;
        owner.vanish();
        assert_has(&take(&spare, TakeoverMode::Failover).await.unwrap(), 0..2).await;
    });
}

#[test]
fn without_a_mirror_flushes_wait_for_the_store_until_a_node_comes() {
    simulate(1, async |world| {
        let ([mut owner, mut mirror], disk) = mirrored(&world).await;
        flushed(&disk, 0).await;
        mirror.vanish();
        owner.bucket.set_faults(down());
        write(&disk, MIB, &noise(1, MIB)).await;
        assert!(timeout(seconds(60), flush(&disk)).await.is_err());
        assert_eq!(disk.mirror().unwrap().state, MirrorState::None);
        assert!(disk.status().last_error.unwrap().contains("flushes wait for the store"));
        owner.bucket.set_faults(Faults::default());
        flush(&disk).await.unwrap();
        assert_has(&*committed(&world, "d").await, 0..2).await;

        sleep(seconds(120)).await;
        owner.bucket.take_requests();
        sleep(seconds(600)).await;
        assert!(owner.bucket.take_requests().is_empty());
        let new = world.peer("b", Options::default()).await;
        until_mirrored_on(&disk, &new).await;
        flushed(&disk, 2).await;
        owner.vanish();
        assert_has(&take(&new, TakeoverMode::Failover).await.unwrap(), 0..3).await;
    });
}

#[test]
fn old_owner_acknowledges_nothing_after_a_failover_even_if_it_hears_of_none() {
    simulate(1, async |world| {
        let ([owner, _mirror, taker], disk) = mirrored(&world).await;
        flushed(&disk, 0).await;
        owner.bucket.set_faults(hung());
        world.net.cut(&taker.address(), &owner.address());
        assert_has(&take(&taker, TakeoverMode::Failover).await.unwrap(), 0..1).await;
        write(&disk, MIB, &noise(1, MIB)).await;
        let mut flushing = std::pin::pin!(flush(&disk));
        assert!(timeout(seconds(100), &mut flushing).await.is_err());
        owner.bucket.set_faults(Faults::default());
        assert_eq!(flushing.await, Err(IoError::Failed));
        assert_eq!(disk.status().condition, Condition::Fenced);
    });
}

#[test]
fn second_failover_and_a_crash_of_the_taker_lose_nothing() {
    for changes in (0..40).map(Some).chain([None]) {
        simulate(2, async |world| {
            let ([mut owner, mut mirror, mut first, second], disk) = mirrored(&world).await;
            flushed(&disk, 0).await;
            owner.vanish();
            mirror.cut_power();
            mirror.start().await;
            // The first taker gets no further commit through.
            first.bucket.set_faults(held(Verb::Put, ".commit"));
            first.ssd.crash_after(changes);
            let _ = timeout(seconds(5), take(&first, TakeoverMode::Failover)).await;
            first.ssd.crash_after(None);
            first.cut_power();
            first.start().await;
            sleep(seconds(30)).await;
            first.vanish();
            assert_has(&take(&second, TakeoverMode::Failover).await.unwrap(), 0..1).await;
        });
    }
}

#[test]
fn old_owner_counts_its_writes_as_recovered_only_once_they_outlive_the_taker() {
    for is_taker_lost in [false, true] {
        simulate(1, async |world| {
            let ([_owner, mirror, third], disk) = mirrored(&world).await;
            flushed(&disk, 0).await;
            mirror.bucket.set_faults(held(Verb::Put, ".commit"));
            take(&mirror, TakeoverMode::Failover).await.unwrap();
            until("the owner is fenced", || disk.status().condition == Condition::Fenced).await;
            assert_eq!(disk.recovery().await.unwrap(), Recovery::Unsaved);
            if is_taker_lost {
                world.net.cut(&third.address(), &mirror.address());
                take(&third, TakeoverMode::AcceptLoss).await.unwrap().detach(false).await.unwrap();
            }
            // After a second takeover, the commit that arrives now is void.
            mirror.bucket.set_faults(Faults::default());
            sleep(seconds(60)).await;
            let expected = if is_taker_lost { Recovery::None } else { Recovery::Complete };
            assert_eq!(disk.recovery().await.unwrap(), expected);
        });
    }
}

#[test]
fn failover_is_refused_and_the_owner_undisturbed_unless_nothing_is_lost() {
    simulate(1, async |world| {
        let ([owner, mirror, taker], disk) = mirrored(&world).await;
        flushed(&disk, 0).await;
        let records = world.bucket.keys("disks/");
        world.net.cut(&taker.address(), &mirror.address());
        for takeover in [TakeoverMode::Failover, TakeoverMode::Force] {
            assert!(matches!(
                refusal(&taker, takeover).await,
                Refusal::Mirror { error: PeerError::Silent, .. }
            ));
        }
        assert_eq!(world.bucket.keys("disks/"), records);
        let without_peers = world.node().await;
        assert!(matches!(
            refusal(&without_peers, TakeoverMode::Force).await,
            Refusal::Mirror { error: PeerError::NoPeers, .. }
        ));
        flushed(&disk, 1).await;

        set(&disk, "mirror", "false").await;
        disk.sync().await.unwrap();
        until("the mirror's log is gone", || logs_on(&mirror) == 0).await;
        assert!(matches!(refusal(&taker, TakeoverMode::Failover).await, Refusal::Unprotected));
        set(&disk, "mode", "write-through").await;
        flushed(&disk, 2).await;
        // Until the store knows of this, a taker would still believe that flushes wait for it.
        owner.bucket.set_faults(down());
        set(&disk, "mode", "write-back").await;
        write(&disk, 3 * MIB, &noise(3, MIB)).await;
        assert!(timeout(seconds(10), flush(&disk)).await.is_err());
        assert_has(&take(&without_peers, TakeoverMode::Failover).await.unwrap(), 0..3).await;
    });
}

#[test]
fn mirror_whose_log_is_damaged_or_gone_says_so() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [(&str, Damage); 3] =
        [("/log.", |file| file[100_000] ^= 1), ("/log.", Vec::clear), ("/mirrors/", Vec::clear)];
    for ((files, damage), taker) in damages.into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
        simulate(1, async |world| {
            let (mut nodes, disk) = mirrored::<3>(&world).await;
            flushed(&disk, 0).await;
            nodes[0].vanish();
            nodes[1].kill();
            nodes[1].ssd.damage(files, damage);
            nodes[1].start().await;
            let taker = &nodes[taker];
            let cause = refusal(taker, TakeoverMode::Force).await;
            assert!(
                matches!(cause, Refusal::Mirror { error: PeerError::Refused(_), .. }),
                "{cause}"
            );
            assert_eq!(taker.ssd.used_bytes("/disks/"), 0);
            let disk = take(taker, TakeoverMode::AcceptLoss).await.unwrap();
            assert_same(&read(&disk, 0, MIB).await, &[0; MIB]);
        });
    }
}

#[test]
fn owner_whose_log_is_damaged_leaves_the_mirrors_copy_for_a_failover() {
    let damages: [fn(&mut Vec<u8>); 2] = [|file| file[100_000] ^= 1, Vec::clear];
    for damage in damages {
        simulate(1, async |world| {
            let ([mut owner, mirror], disk) = mirrored(&world).await;
            flushed(&disk, 0).await;
            owner.kill();
            owner.ssd.damage("/log.", damage);
            owner.start().await;
            sleep(seconds(100)).await;
            assert!(owner.disk("d").status().last_error.unwrap().contains("try a failover"));
            owner.disk("d").detach(true).await.unwrap();
            sleep(seconds(100)).await;
            assert_has(&take(&mirror, TakeoverMode::Failover).await.unwrap(), 0..1).await;
        });
    }
}

#[test]
fn taker_that_dies_while_it_copies_the_log_withdraws_when_it_is_back() {
    simulate(1, async |world| {
        let ([_owner, _mirror, mut taker], disk) = mirrored(&world).await;
        flushed(&disk, 0).await;
        taker.ssd.crash_after(Some(16));
        let _ = timeout(seconds(1), take(&taker, TakeoverMode::Failover)).await;
        assert!(!taker.is_alive() && world.bucket.keys("disks/")[0].ends_with(".claim"));
        taker.start().await;
        flushed(&disk, 1).await;
        until("it has a mirror", || {
            disk.mirror().is_some_and(|it| it.state == MirrorState::InSync)
        })
        .await;
    });
}

#[test]
fn abandoned_claim_of_the_taker_does_not_hide_that_of_a_lost_node() {
    for taker in 0..2 {
        simulate(1, async |world| {
            let (nodes, disk) = mirrored::<2>(&world).await;
            flushed(&disk, 0).await;
            disk.detach(false).await.unwrap();
            let subject = mica_store::Subject::disk(&name("d"));
            for node in &nodes {
                let (store, purpose) = (node.engine().store(), mica_store::Purpose::Force);
                store.begin_claim(&subject, &node.holder, purpose, None).await.unwrap();
            }
            let disk = take(&nodes[taker], TakeoverMode::Failover).await.unwrap();
            assert_has(&disk, 0..1).await;
        });
    }
}

#[test]
fn disk_whose_persist_was_interrupted_is_not_failed_over() {
    simulate(1, async |world| {
        let (first, second) = (world.node().await, world.node().await);
        let (source, mode) = (
            Source::Zeros { size_bytes: GIB },
            Edit::Set(vec![("mode".into(), "write-through".into())]),
        );
        let disk = first
            .engine()
            .attach_ephemeral(&name("d"), &source, &mode, AttachOptions::default())
            .await
            .unwrap();
        flushed(&disk, 0).await;
        first.bucket.set_faults(held(Verb::Put, "chunks/"));
        disk.persist().await.unwrap();
        assert!(matches!(refusal(&second, TakeoverMode::Failover).await, Refusal::Unprotected));
    });
}

#[test]
fn forced_attach_stops_a_reachable_owner_at_once() {
    simulate(1, async |world| {
        let (owner, taker) =
            (world.peer("a", Options::default()).await, world.peer("a", Options::default()).await);
        let disk = owner.create("d", GIB).await;
        flushed(&disk, 0).await;
        take_over(&taker, "d").await;
        assert_eq!(flush(&disk).await, Err(IoError::Failed));
    });
}

#[test]
fn mirror_that_is_full_slow_or_drained_is_replaced() {
    for fault in ["full", "slow", "drained"] {
        simulate(1, async |world| {
            let ([owner, mirror, spare], disk) = mirrored(&world).await;
            match fault {
                "full" => mirror.ssd.set_capacity(mirror.ssd.used_bytes("") + MIB / 2),
                "slow" => world.net.cut(&mirror.address(), &owner.address()),
                _ => mirror.engine().replicas().drain(seconds(10)).await,
            }
            assert!(flushed(&disk, 0).await < seconds(2));
            until_mirrored_on(&disk, &spare).await;
            until("the old log is gone", || logs_on(&mirror) == 0).await;
        });
    }
}

#[test]
fn mirror_keeps_the_log_of_a_dead_owner_for_as_long_as_it_takes() {
    simulate(1, async |world| {
        let ([mut owner, mut mirror, taker], disk) = mirrored(&world).await;
        flushed(&disk, 0).await;
        owner.vanish();
        mirror.engine().replicas().drain(seconds(DAY)).await;
        mirror.start().await;
        collect(&taker, EAGER).await;
        sleep(seconds(DAY)).await;
        assert_has(&take(&taker, TakeoverMode::Failover).await.unwrap(), 0..1).await;
    });
}

#[test]
fn restart_of_either_node_is_a_pause() {
    simulate(1, async |world| {
        let ([mut owner, mut mirror], disk) = mirrored(&world).await;
        flushed(&disk, 0).await;
        mirror.start().await;
        assert!(flushed(&disk, 1).await < seconds(1));
        until_mirrored_on(&disk, &mirror).await;
        drop(disk);
        owner.start().await;
        assert!(flushed(&owner.disk("d"), 2).await < seconds(1));
        until_mirrored_on(&owner.disk("d"), &mirror).await;
        until("one log is left", || logs_on(&mirror) == 1).await;
        owner.vanish();
        assert_has(&take(&mirror, TakeoverMode::Failover).await.unwrap(), 0..3).await;
    });
}
