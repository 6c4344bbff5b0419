//! Reads of data that is not on the node: the fetch window, read-ahead and hedging.

use futures::future::join_all;
use mica_testkit::sim::simulate;
use mica_testkit::{KIB, MIB, assert_same, noise};
use tokio::time::{Instant, sleep};

use crate::*;

/// A node on such a link, with the snapshot `s` of so many MiB in its store.
async fn cold_node(world: &World, mib: usize, bytes_per_second: u64) -> (SimNode, Vec<u8>) {
    let (node, data) = (world.node().await, noise(1, mib * MIB));
    import(&world.node().await, "s", &data, None).await;
    node.bucket.set_faults(link(bytes_per_second));
    (node, data)
}

/// Three reads near one another, at the start of each chunk.
async fn clustered_reads(disk: &Disk, chunks: usize) {
    for at in (0..chunks).flat_map(|chunk| [0, 600 * KIB, 300 * KIB].map(|it| chunk * 4 * MIB + it))
    {
        read(disk, at, 4 * KIB).await;
    }
}

#[test]
fn window_follows_the_link() {
    let on = |bytes_per_second| {
        simulate(1, async |world| {
            let (node, _) = cold_node(&world, 80, bytes_per_second).await;
            clustered_reads(&*fork(&node, "s", "d", 0).await, 20).await;
            downloads(&node)
        })
    };
    let ((fast_gets, _), (_, slow_bytes)) = (on(50_000_000), on(1_000_000));
    assert!(fast_gets < 32, "{fast_gets} GETs for 60 reads");
    assert!(slow_bytes < 60 * 100 * KIB, "{slow_bytes} bytes for 60 reads");
}

#[test]
fn window_shrinks_under_random_reads_and_grows_again() {
    simulate(1, async |world| {
        let (node, _) = cold_node(&world, 240, 50_000_000).await;
        let disk = fork(&node, "s", "d", 0).await;
        let mut bytes = 0;
        // Only the last round counts.
        for _ in 0..3 {
            for _ in 0..60 {
                read(&disk, 80 * MIB + world.dice.below(160 << 8) as usize * 4 * KIB, 4 * KIB)
                    .await;
            }
            bytes = downloads(&node).1;
        }
        assert!(bytes < 60 * 500 * KIB, "{bytes} bytes for 60 reads");
        clustered_reads(&disk, 20).await;
        assert!(downloads(&node).0 < 40);
    });
}

#[test]
fn interleaved_scans_fill_the_link_and_stop_soon_after_the_guest() {
    simulate(1, async |world| {
        let (node, data) = cold_node(&world, 240, 20_000_000).await;
        let (disk, began) = (fork(&node, "s", "d", 0).await, Instant::now());
        for step in 0..400 {
            for at in [0, 80 * MIB, 160 * MIB].map(|start| start + step * 128 * KIB) {
                assert_same(&read(&disk, at, 128 * KIB).await, &data[at..][..128 * KIB]);
            }
        }
        let share = (150 * MIB) as f64 / began.elapsed().as_secs_f64() / 20e6;
        sleep(seconds(30)).await;
        let (gets, bytes) = downloads(&node);
        assert!(
            share > 0.85 && gets < 150 && bytes < 175 * MIB,
            "{share} of the link, {gets} GETs, {bytes} bytes"
        );
    });
}

#[test]
fn miss_does_not_wait_for_the_prefetch_that_is_queued() {
    simulate(1, async |world| {
        let (node, _) = cold_node(&world, 64, 2_000_000).await;
        let (disk, subject) =
            (fork(&node, "s", "d", 0).await, mica_store::Subject::snapshot(&name("s")));
        let misses = async {
            for chunk in 8..16 {
                sleep(seconds(1)).await;
                let began = Instant::now();
                read(&disk, chunk * 4 * MIB, 4 * KIB).await;
                assert!(began.elapsed().as_millis() < 400, "{:?}", began.elapsed());
            }
        };
        let (warmed, ()) =
            tokio::join!(biased; node.engine().warm(&subject, Default::default(), &|_| ()), misses);
        warmed.unwrap();
        assert!(downloads(&node).1 < 65 * MIB);
    });
}

#[test]
fn get_that_hangs_is_overtaken_by_a_second() {
    simulate(1, async |world| {
        let (node, data) = cold_node(&world, 16, 50_000_000).await;
        let disk = fork(&node, "s", "d", 0).await;
        read(&disk, 0, 4 * KIB).await;
        node.bucket.set_faults(Faults { hung: true, ..link(50_000_000) });
        let began = Instant::now();
        let mend = async {
            sleep(Duration::from_millis(50)).await;
            node.bucket.set_faults(link(50_000_000));
        };
        let (found, ()) = tokio::join!(biased; read(&disk, 9 * MIB, 4 * KIB), mend);
        assert_same(&found, &data[9 * MIB..][..4 * KIB]);
        assert!(began.elapsed() < seconds(1), "{:?}", began.elapsed());
    });
}

#[test]
fn fifty_forks_download_each_frame_once() {
    simulate(1, async |world| {
        let (node, data) = cold_node(&world, 16, 50_000_000).await;
        let boot = async |number: usize| {
            let disk = fork(&node, "s", &format!("vm-{number}"), 4).await;
            for at in (0..64).map(|step| (step * 37 + number % 5 * 13) % 64 * 256 * KIB) {
                assert_same(&read(&disk, at, 256 * KIB).await, &data[at..][..256 * KIB]);
            }
        };
        join_all((0..50).map(boot)).await;
        // Less than one frame more than the data, for their headers and the map.
        let (_, bytes) = downloads(&node);
        assert!(bytes < data.len() + 64 * KIB, "{bytes}");
    });
}
