//! Cold scans of disks that many checkpoints have scattered over the store.

use mica_engine::Source;
use mica_testkit::sim::{Options, simulate};
use mica_testkit::{KIB, MIB, assert_same, noise};
use tokio::time::{Instant, sleep};

use crate::*;

#[derive(Debug)]
struct Scan {
    seconds: f64,
    gets: usize,
    bytes: usize,
}

/// Reads the start of the disk `d` on a new node, which should find `data` there.
async fn cold_scan(world: &World, data: &[u8]) -> Scan {
    let node = world.node_with(Options { cache_bytes: 4 * GIB, ..Default::default() }).await;
    node.bucket.set_faults(link(50_000_000));
    let options = AttachOptions { read_only: true, ..Default::default() };
    let disk = node.engine().attach(&name("d"), options).await.unwrap();
    let began = Instant::now();
    for (index, expected) in data.chunks(MIB).enumerate() {
        assert_same(&read(&disk, index * MIB, MIB).await, expected);
    }
    let elapsed = began.elapsed();
    sleep(seconds(10)).await;
    let (gets, bytes) = downloads(&node);
    Scan { seconds: elapsed.as_secs_f64(), gets, bytes }
}

/// Makes `checkpoints`, which each overwrite so many `pages` at random.
async fn age(world: &World, disk: &Disk, data: &mut [u8], checkpoints: usize, pages: usize) {
    for _ in 0..checkpoints {
        for _ in 0..pages {
            let at = world.dice.below(data.len() as u64 / 4096) as usize * 4096;
            data[at..at + 4096].copy_from_slice(&noise(world.dice.below(u64::MAX), 4096));
            write(disk, at, &data[at..at + 4096]).await;
        }
        disk.sync().await.unwrap();
        sleep(seconds(60)).await;
    }
}

#[test]
fn scan_of_an_aged_disk_takes_few_more_gets_and_little_longer() {
    simulate(1, async |world| {
        // `cargo bench --bench aged` has four times the size, and twice the checkpoints.
        let (node, mut data) = (world.node().await, noise(1, 256 * MIB));
        // The snapshot keeps compaction from rewriting the chunks.
        import(&node, "s", &data, None).await;
        let source = Source::Snapshot(name("s"));
        node.engine().create_disk(&name("d"), &source, &Default::default()).await.unwrap();
        let new = cold_scan(&world, &data).await;
        age(&world, &*node.attach("d").await, &mut data, 25, 1300).await;
        let (aged, short) =
            (cold_scan(&world, &data).await, cold_scan(&world, &data[..4 * MIB]).await);
        println!("new: {new:?}, aged: {aged:?}, its start: {short:?}");
        assert!(aged.gets <= 4 * new.gets && aged.seconds <= 2.0 * new.seconds);
        assert!(short.bytes < 48 * MIB);
    });
}

#[test]
fn many_small_checkpoints_are_merged_into_few_packs() {
    simulate(1, async |world| {
        let (node, mut data) = (world.node().await, vec![0; 64 * MIB]);
        let disk = node.create("d", data.len() as u64).await;
        age(&world, &disk, &mut data, 270, 8).await;
        let (uploaded, scan) = (node.bucket.take_uploaded_bytes(), cold_scan(&world, &data).await);
        println!("{uploaded} bytes were uploaded for {scan:?}");
        assert!(scan.gets < 150 && uploaded < 3 * 270 * 32 * KIB);
    });
}
