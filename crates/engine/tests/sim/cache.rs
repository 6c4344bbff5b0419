//! The node's cache.

use mica_engine::Source;
use mica_testkit::sim::{Options, simulate};
use mica_testkit::{KIB, MIB, assert_same, noise};

use crate::*;

/// Since the last call.
fn chunk_requests(node: &SimNode) -> usize {
    node.bucket.take_requests().iter().filter(|request| request.key.starts_with("chunks/")).count()
}

#[test]
fn cache_keeps_its_size_and_evicts_what_was_used_longest_ago() {
    simulate(1, async |world| {
        stored_disk(&world, "d", &noise(1, 16 * MIB)).await;
        let node =
            world.node_with(Options { cache_bytes: 4 * MIB as u64, ..Default::default() }).await;
        let disk = node.attach("d").await;
        set(&disk, "seq-cutoff", "never").await;
        for mib in 1..16 {
            read(&disk, 0, 64 * KIB).await;
            read(&disk, mib * MIB, MIB).await;
        }
        assert!(node.ssd.used_bytes("/cache/") <= 4 * MIB);
        chunk_requests(&node);
        read(&disk, 0, 64 * KIB).await;
        assert_eq!(chunk_requests(&node), 0);
        read(&disk, MIB, 64 * KIB).await;
        assert_eq!(chunk_requests(&node), 1);
    });
}

#[test]
fn cache_survives_a_restart_and_serves_forks() {
    simulate(1, async |world| {
        let data = noise(1, 4 * MIB);
        stored_disk(&world, "d", &data).await;
        let mut node = world.node().await;
        read(&*node.attach("d").await, 0, 4 * MIB).await;
        node.start().await;
        node.engine()
            .create_disk(&name("fork"), &Source::Disk(name("d"), None), &Default::default())
            .await
            .unwrap();
        chunk_requests(&node);
        assert_same(&read(&*node.attach("fork").await, 0, 4 * MIB).await, &data);
        assert_eq!(chunk_requests(&node), 0);
    });
}

#[test]
fn damaged_cache_files_are_only_misses() {
    let damages: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes.clear(),
        |bytes| *bytes = bytes[..bytes.len() / 3].to_vec(),
        |bytes| bytes.iter_mut().step_by(1001).for_each(|byte| *byte ^= 4),
        |bytes| {
            let by = if bytes.len() > MIB { 64 * KIB } else { 128 };
            bytes.rotate_left(by)
        },
    ];
    for (damage, file, restart) in damages
        .into_iter()
        .flat_map(|it| [(it, ".data", false), (it, ".data", true), (it, ".index", true)])
    {
        simulate(1, async |world| {
            let data = noise(1, 2 * MIB);
            stored_disk(&world, "d", &data).await;
            let mut node = world.node().await;
            read(&*node.attach("d").await, 0, 2 * MIB).await;
            node.ssd.damage(file, damage);
            if restart {
                node.start().await;
            }
            assert_same(&read(&node.disk("d"), 0, 2 * MIB).await, &data);
        });
    }
}

#[test]
fn filling_the_cache_while_uploads_are_stuck_evicts_no_unsaved_data() {
    simulate(1, async |world| {
        stored_disk(&world, "clean", &noise(1, 8 * MIB)).await;
        let node = world.node_with(Options { cache_bytes: MIB as u64, ..Default::default() }).await;
        let (clean, dirty) = (node.attach("clean").await, node.create("dirty", GIB).await);
        node.bucket.set_faults(held(Verb::Put, ""));
        write(&dirty, 0, &noise(2, 8 * MIB)).await;
        tokio::time::sleep(seconds(300)).await;
        read(&clean, 0, 8 * MIB).await;
        assert_same(&read(&dirty, 0, 8 * MIB).await, &noise(2, 8 * MIB));
    });
}

#[test]
fn first_read_after_a_restart_loads_only_a_part_of_the_index() {
    simulate(1, async |world| {
        let options = Options { cache_bytes: 16 << 30, line_bytes: 4096, ..Default::default() };
        let (mut node, data) = (world.node_with(options).await, noise(1, 32 * MIB));
        stored_disk(&world, "d", &data).await;
        read(&*node.attach("d").await, 0, data.len()).await;
        node.kill();
        node.bucket.set_faults(down());
        node.ssd.take_read_bytes();
        node.start().await;
        assert_same(&read(&node.disk("d"), 20 * MIB, 4096).await, &data[20 * MIB..][..4096]);
        assert!(node.ssd.take_read_bytes() < node.ssd.used_bytes(".index") * 3 / 4);
        assert_same(&read(&node.disk("d"), 0, data.len()).await, &data);
    });
}

#[test]
fn cache_keeps_its_contents_when_its_size_gives_it_another_shape() {
    simulate(1, async |world| {
        let (mut node, data) = (world.node().await, noise(1, 12 * MIB));
        stored_disk(&world, "d", &data).await;
        node.attach("d").await;
        for (step, cache_bytes) in (1..).zip([256 << 20, 4 << 30, 2 << 40, 8 << 30]) {
            node.options.cache_bytes = cache_bytes;
            node.start().await;
            let known = ((step - 1) * 4 * MIB).min(data.len());
            node.bucket.set_faults(down());
            for at in (0..known).step_by(MIB) {
                assert_same(&read(&node.disk("d"), at, MIB).await, &data[at..][..MIB]);
            }
            node.bucket.set_faults(Faults::default());
            read(&node.disk("d"), 0, (step * 4 * MIB).min(data.len())).await;
        }
        assert!(node.cache().exact_usage().used_bytes < 13 << 20);
    });
}

#[test]
fn record_of_another_frame_with_the_same_first_bytes_is_a_miss() {
    simulate(1, async |world| {
        stored_disk(&world, "d", &noise(1, 64 * KIB)).await;
        let mut node = world.node().await;
        read(&*node.attach("d").await, 0, 64 * KIB).await;
        node.ssd.damage(".index", |index| {
            for record in index.chunks_exact_mut(128) {
                record[30] ^= 1;
                let crc = mica_format::crc32c(&record[..124]);
                record[124..].copy_from_slice(&crc.to_le_bytes());
            }
        });
        node.start().await;
        downloads(&node);
        assert_same(&read(&node.disk("d"), 0, 64 * KIB).await, &noise(1, 64 * KIB));
        assert!(downloads(&node).0 > 0);
    });
}
