//! Quotas, and forks that are larger than their source or read-only.

use std::collections::BTreeSet;

use mica_engine::{Error, NewFork};
use mica_testkit::sim::{Options, simulate};
use mica_testkit::{KIB, MIB, assert_same, noise};
use tokio::time::{sleep, timeout};

use crate::*;

const PAGE: usize = 4 * KIB;
const NO_SPACE: Result<(), IoError> = Err(IoError::NO_SPACE);

fn quota(value: &str) -> Edit {
    Edit::Set(vec![("quota".into(), value.into())])
}

async fn try_fill(disk: &Disk, offset: usize, len: usize) -> Result<(), IoError> {
    apply(disk, Change::write(offset as u64, &noise(offset as u64 + 77, len))).await
}

async fn used(disk: &Disk) -> usize {
    for _ in 0..100 {
        if let Some(bytes) = disk.quota().unwrap().used_bytes {
            return bytes as usize;
        }
        sleep(seconds(1)).await;
    }
    panic!("the quota is never counted")
}

async fn ephemeral(node: &SimNode, disk: &str, settings: &Edit) -> Arc<Disk> {
    let (disk, source) = (name(disk), Source::Snapshot(name("s")));
    node.engine().attach_ephemeral(&disk, &source, settings, Default::default()).await.unwrap()
}

#[test]
fn quota_refuses_exactly_what_a_set_of_pages_would_whatever_happens_to_the_disk() {
    const PAGES: usize = 1024;
    const LIMIT: usize = 256;
    for seed in 0..6 {
        simulate(seed, async |world| {
            let (mut node, mut data) = (world.node().await, noise(1, PAGES * PAGE));
            import(&node, "s", &data, None).await;
            let mut disk = match seed % 2 {
                0 => fork(&node, "s", "d", 0).await,
                _ => ephemeral(&node, "d", &Edit::default()).await,
            };
            set(&disk, "quota", "1M").await;
            node.engine().delete(&Subject::snapshot(&name("s"))).await.unwrap();
            let (mut own, mut refusals) = (BTreeSet::new(), 0);
            let below = |bound: usize| world.dice.below(bound as u64) as usize;
            for step in 0..200 {
                let first = below(PAGES - 40);
                let pages = first..first + 1 + below(40);
                let bytes = pages.start * PAGE..pages.end * PAGE;
                match below(20) {
                    0 if !disk.is_ephemeral() => {
                        disk.sync().await.unwrap();
                        collect(&node, EAGER).await;
                    }
                    1 if step > 100 => disk.persist().await.unwrap(),
                    2 if !disk.is_ephemeral() => {
                        disk.detach(false).await.unwrap();
                        node = world.node().await;
                        disk = node.attach("d").await;
                    }
                    3 => {
                        flush(&disk).await.unwrap();
                        drop(disk);
                        node.cut_power();
                        node.start().await;
                        disk = node.disk("d");
                    }
                    4..9 => {
                        let discard = Change::discard(bytes.start as u64, bytes.len() as u64);
                        apply(&disk, discard).await.unwrap();
                        data[bytes].fill(0);
                        own.retain(|page| !pages.contains(page));
                    }
                    _ => {
                        // It begins and ends within a page, and counts as the whole of those.
                        let bytes = bytes.start + 512..bytes.end - 512;
                        let new = noise(step + 100, bytes.len());
                        let written = apply(&disk, Change::write(bytes.start as u64, &new)).await;
                        let after: BTreeSet<_> = own.iter().copied().chain(pages).collect();
                        if after.len() > LIMIT {
                            assert_eq!(written, NO_SPACE, "seed {seed}, step {step}");
                            refusals += 1;
                        } else {
                            assert_eq!(written, Ok(()), "seed {seed}, step {step}");
                            data[bytes].copy_from_slice(&new);
                            own = after;
                        }
                        assert_eq!(used(&disk).await, own.len() * PAGE, "seed {seed}, step {step}");
                    }
                }
            }
            assert!(refusals > 10, "{refusals}");
            assert_same(&read(&disk, 0, data.len()).await, &data);
        });
    }
}

#[test]
fn disk_past_a_lowered_quota_overwrites_and_discards_until_it_is_lifted() {
    simulate(1, async |world| {
        let node = world.node().await;
        let disk = node.create("d", 16 * MIB as u64).await;
        try_fill(&disk, 0, 3 * MIB).await.unwrap();
        disk.sync().await.unwrap();
        try_fill(&disk, 3 * MIB, MIB).await.unwrap();
        assert_eq!(disk.quota(), None);
        set(&disk, "quota", "2M").await;
        assert_eq!(used(&disk).await, 4 * MIB);
        assert_eq!(try_fill(&disk, 8 * MIB, 512).await, NO_SPACE);
        try_fill(&disk, MIB, 3 * MIB).await.unwrap();
        apply(&disk, Change::discard(0, 3 * MIB as u64)).await.unwrap();
        assert_eq!(try_fill(&disk, 8 * MIB, MIB + 1).await, NO_SPACE);
        try_fill(&disk, 8 * MIB, MIB).await.unwrap();
        set(&disk, "quota", "none").await;
        try_fill(&disk, 10 * MIB, MIB).await.unwrap();
        set(&disk, "quota", "3M").await;
        assert_eq!(try_fill(&disk, 0, 512).await, NO_SPACE);

        assert!(matches!(disk.edit(quota("lots")).await, Err(Error::Invalid(_))));
        let (on_device, _drive) = node.create_on_device("h", vec![0; MIB]).await;
        assert!(matches!(on_device.edit(quota("1M")).await, Err(Error::Invalid(_))));
    });
}

#[test]
fn source_stays_free_through_gc_and_compaction_and_goes_with_the_disk() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        import(&node, "s", &noise(1, 8 * MIB), None).await;
        let disk = fork(&node, "s", "d", 0).await;
        set(&disk, "quota", "1M").await;
        node.engine().delete(&Subject::snapshot(&name("s"))).await.unwrap();
        // This leaves the source's objects mostly dead, which invites compaction.
        for at in [0, 4 << 20] {
            apply(&disk, Change::zero(at, 3 << 20)).await.unwrap();
        }
        try_fill(&disk, 0, 64 * KIB).await.unwrap();
        disk.detach(false).await.unwrap();
        for _ in 0..2 {
            collect(&node, EAGER).await;
        }
        node.start().await;
        let disk = node.attach("d").await;
        assert_eq!(used(&disk).await, 64 * KIB);

        disk.detach(false).await.unwrap();
        node.engine().delete(&Subject::disk(&name("d"))).await.unwrap();
        collect(&node, EAGER).await;
        assert!(world.bucket.stored_bytes() < 64 * KIB);
    });
}

#[test]
fn without_the_store_the_log_still_counts_and_the_rest_follows() {
    for faults in [down(), hung()] {
        simulate(1, async |world| {
            let mut node = world.node().await;
            import(&node, "s", &noise(1, 8 * MIB), None).await;
            let disk = fork(&node, "s", "d", 0).await;
            set(&disk, "quota", "3M").await;
            try_fill(&disk, 0, 3 * MIB).await.unwrap();
            disk.sync().await.unwrap();
            drop(disk);
            node.bucket.set_faults(faults.clone());
            node.start().await;
            let disk = node.disk("d");
            timeout(seconds(6), try_fill(&disk, 4 * MIB, MIB)).await.unwrap().unwrap();
            assert_eq!(try_fill(&disk, 5 * MIB, 3 * MIB).await, NO_SPACE);
            apply(&disk, Change::discard(0, 2 * MIB as u64)).await.unwrap();
            assert_eq!(disk.quota().unwrap().used_bytes, None);
            node.bucket.set_faults(Faults::default());
            sleep(seconds(600)).await;
            assert_eq!(used(&disk).await, 2 * MIB);
        });
    }
}

#[test]
fn runaway_gets_no_space_and_its_neighbours_go_on() {
    simulate(1, async |world| {
        let options = Options { log_limit_bytes: 32 << 20, ..Options::default() };
        let node = world.node_with(options).await;
        import(&node, "s", &vec![0; 64 * MIB], None).await;
        let runaway = ephemeral(&node, "runaway", &Edit::default()).await;
        node.engine().set_ephemeral_quota(4 << 20);
        let neighbour = ephemeral(&node, "neighbour", &Edit::default()).await;
        let exempt = ephemeral(&node, "exempt", &quota("none")).await;
        let all = async {
            for mib in 0..64 {
                assert_eq!(try_fill(&runaway, mib * MIB, MIB).await.is_ok(), mib < 4);
            }
            // Overwrites take no more of the log either.
            for _ in 0..16 {
                try_fill(&runaway, 0, 4 * MIB).await.unwrap();
                flush(&runaway).await.unwrap();
            }
            try_fill(&neighbour, 0, 4 * MIB).await.unwrap();
            try_fill(&exempt, 0, 8 * MIB).await.unwrap();
        };
        timeout(seconds(20), all).await.unwrap();
        runaway.persist().await.unwrap();
        try_fill(&runaway, 8 * MIB, MIB).await.unwrap();
    });
}

#[test]
fn quota_holds_for_forwarded_writes_and_after_the_hand_over() {
    simulate(1, async |world| {
        let first = world.peer("a", Options::default()).await;
        let second = world.peer("a", Options::default()).await;
        sleep(seconds(1)).await;
        let old = first.create("d", 16 * MIB as u64).await;
        set(&old, "quota", "2M").await;
        try_fill(&old, 0, MIB).await.unwrap();
        let new = second.engine().attach_incoming(&name("d"), Default::default()).await.unwrap();
        try_fill(&new, MIB, MIB).await.unwrap();
        assert_eq!(try_fill(&new, 2 * MIB, PAGE).await, NO_SPACE);
        old.detach(false).await.unwrap();
        assert_eq!(try_fill(&new, 2 * MIB, PAGE).await, NO_SPACE);
        try_fill(&new, 0, 2 * MIB).await.unwrap();
    });
}

#[test]
fn fork_is_larger_than_its_source_but_never_smaller() {
    simulate(1, async |world| {
        let (mut node, mut data) = (world.node().await, noise(1, MIB + 512));
        import(&node, "s", &data, None).await;
        let (source, settings) = (Source::Snapshot(name("s")), Edit::default());
        for (size, is_valid) in [(MIB as u64, false), (4 * MIB as u64, true)] {
            let (engine, size, [a, b]) = (node.engine(), Some(size), ["a", "b"].map(name));
            let fork = |name| NewFork { size_bytes: size, ..NewFork::new(name, &settings) };
            let stored = engine.create_fork(&source, fork(&a), 0).await;
            let local = engine.attach_fork(&source, fork(&b), AttachOptions::default()).await;
            for error in [stored.err(), local.err()] {
                assert_eq!(matches!(error, Some(Error::Invalid(_))), !is_valid, "{error:?}");
            }
        }
        node.attach("a").await;
        node.start().await;
        data.resize(3 * MIB, 0);
        data.extend(noise(2, MIB));
        for disk in ["a", "b"] {
            write(&node.disk(disk), 3 * MIB, &data[3 * MIB..]).await;
            node.disk(disk).persist().await.unwrap();
            node.disk(disk).detach(false).await.unwrap();
            assert_same(&read(&*committed(&world, disk).await, 0, 4 * MIB).await, &data);
        }
    });
}

#[test]
fn read_only_fork_names_its_snapshot_and_never_changes() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        import(&node, "s", &noise(1, MIB), None).await;
        let (source, settings) = (Source::Snapshot(name("s")), Edit::default());
        let options = AttachOptions { read_only: true, ..Default::default() };
        node.engine().attach_ephemeral(&name("d"), &source, &settings, options).await.unwrap();
        node.start().await;
        let snapshot = world.store().summary(&Subject::snapshot(&name("s"))).await.unwrap();
        let disk = node.disk("d");
        assert_eq!(disk.snapshot_version(), Some(snapshot.head.contents.uuid));
        assert_eq!(try_fill(&disk, 0, PAGE).await, Err(IoError::ReadOnly));
        assert!(matches!(disk.edit(Edit::Resize(GIB)).await, Err(Error::ReadOnly(_))));
        assert!(matches!(disk.persist().await, Err(Error::ReadOnly(_))));
    });
}
