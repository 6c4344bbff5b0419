//! Writes that outrun the backing are slowed, and do not stop.

use std::cell::Cell;

use futures::future::join_all;
use mica_testkit::sim::{Options, simulate};
use mica_testkit::{KIB, MIB, noise};
use tokio::time::{Instant, sleep, timeout};

use crate::*;

const LOG_MIB: usize = 160;
/// At this rate, a checkpoint of half of the log takes 21 s.
const LINK: u64 = 4_000_000;

#[derive(Clone, Copy)]
struct Load {
    write_bytes: usize,
    depth: usize,
    /// The distance from the start of one write to that of the next.
    stride: usize,
    /// How much of each write is noise. The rest is one repeated byte.
    noise_percent: usize,
}

const LONG: Load = Load { write_bytes: 512 * KIB, depth: 1, stride: 512 * KIB, noise_percent: 100 };
const DEEP: Load = Load { write_bytes: 16 * KIB, depth: 32, stride: 16 * KIB, noise_percent: 100 };

async fn slow_node(world: &World) -> SimNode {
    let log_limit_bytes = (LOG_MIB * MIB) as u64;
    let options = Options { log_limit_bytes, cache_bytes: 16 << 20, ..Default::default() };
    let node = world.node_with(options).await;
    node.bucket.set_faults(link(LINK));
    node
}

/// Writes new data for `time`, as fast as a guest with a fast SSD. Returns the longest wait.
async fn flood(world: &World, disk: &Disk, load: Load, time: Duration) -> Duration {
    let (began, next, seed) = (Instant::now(), Cell::new(0), world.dice.below(1 << 30) << 32);
    let writer = async |_| {
        let mut longest = Duration::ZERO;
        while began.elapsed() < time {
            let number = next.replace(next.get() + 1);
            let mut data = noise(seed + number as u64, load.write_bytes * load.noise_percent / 100);
            data.resize(load.write_bytes, 1);
            let sent = Instant::now();
            write(disk, number * load.stride, &data).await;
            longest = longest.max(sent.elapsed());
            sleep(Duration::from_millis(1)).await;
        }
        longest
    };
    join_all((0..load.depth).map(writer)).await.into_iter().max().unwrap()
}

/// Floods so many disks for 100 s, and checks that no write waits a second and the link is busy.
/// Returns the longest wait.
fn assert_smooth(load: Load, disks: usize, max_unsaved: Option<&str>) -> Duration {
    simulate(1, async |world| {
        let node = slow_node(&world).await;
        let run = async |number| {
            let disk = node.create(&format!("d{number}"), 64 * GIB).await;
            if let Some(limit) = max_unsaved {
                set(&disk, "max-unsaved", limit).await;
            }
            sleep(seconds(7 * number as u64)).await;
            let longest = flood(&world, &disk, load, seconds(100)).await;
            assert!(disk.slowed_writes() > 0);
            longest
        };
        let longest = join_all((0..disks).map(run)).await.into_iter().max().unwrap();
        // Uploads count when they end, so those that are under way have to end too.
        for number in 0..disks {
            node.disk(&format!("d{number}")).sync().await.unwrap();
        }
        let carried = LINK as f64 * world.elapsed().as_secs_f64();
        let busy = node.bucket.take_uploaded_bytes() as f64 / carried;
        println!("the longest wait is {longest:?}, and the link is {busy:.2} busy");
        assert!(longest < seconds(1) && busy > 0.9);
        longest
    })
}

#[test]
fn long_writes_are_slowed_smoothly() {
    assert_smooth(LONG, 1, None);
}

#[test]
fn deep_queue_is_slowed_smoothly() {
    assert_smooth(DEEP, 1, None);
}

#[test]
fn short_scattered_writes_are_slowed_smoothly() {
    assert_smooth(Load { write_bytes: 4 * KIB, stride: 64 * KIB, ..DEEP }, 1, None);
}

#[test]
fn compressible_writes_are_slowed_smoothly() {
    assert_smooth(
        Load { write_bytes: 32 * KIB, stride: 32 * KIB, noise_percent: 40, ..DEEP },
        1,
        None,
    );
}

#[test]
fn several_disks_are_slowed_smoothly() {
    assert!(assert_smooth(Load { depth: 4, ..DEEP }, 3, None) < Duration::from_millis(500));
}

#[test]
fn writes_are_slowed_smoothly_before_max_unsaved() {
    assert_smooth(Load { depth: 16, ..DEEP }, 1, Some("48M"));
}

#[test]
fn slowdown_follows_a_link_that_changes_its_speed() {
    simulate(1, async |world| {
        let node = slow_node(&world).await;
        let disk = node.create("d", 64 * GIB).await;
        let change_speed = async {
            for rate in [LINK / 4, 2 * LINK, LINK / 2] {
                sleep(seconds(35)).await;
                node.bucket.set_faults(link(rate));
            }
        };
        let flooding = flood(&world, &disk, Load { depth: 4, ..DEEP }, seconds(150));
        let (longest, ()) = tokio::join!(biased; flooding, change_speed);
        let mib = node.bucket.take_uploaded_bytes() / MIB;
        println!("the longest wait is {longest:?}, and {mib} MiB were uploaded");
        assert!(longest < seconds(1) && mib > 420);
    });
}

#[test]
fn burst_that_fits_and_overwrites_are_not_slowed() {
    simulate(1, async |world| {
        let node = slow_node(&world).await;
        let disk = node.create("d", GIB).await;
        let overwrite = async |mib: usize| {
            for count in 0..200usize {
                write(&disk, count % mib * MIB, &noise(count as u64, MIB)).await;
                sleep(Duration::from_millis(5)).await;
            }
        };
        overwrite(20).await;
        disk.sync().await.unwrap();
        for at in 0..LOG_MIB / 2 + 1 {
            write(&disk, (100 + at) * MIB, &noise(1000 + at as u64, MIB)).await;
        }
        // Now a checkpoint runs, and half of the log is in use.
        sleep(seconds(1)).await;
        overwrite(2).await;
        assert_eq!(disk.slowed_writes(), 0);
    });
}

#[test]
fn quiet_disk_is_not_slowed_beside_a_flood() {
    simulate(1, async |world| {
        let node = slow_node(&world).await;
        let (busy, quiet) = (node.create("busy", 64 * GIB).await, node.create("quiet", GIB).await);
        let trickle = async {
            for count in 0..2000 {
                let data = noise(count, 8 * KIB);
                assert_eq!(quiet.try_write(&[Change::write(count << 16, &data)]), 1, "{count}");
                sleep(Duration::from_millis(40)).await;
            }
        };
        let (longest, ()) = tokio::join!(biased; flood(&world, &busy, LONG, seconds(80)), trickle);
        assert!(longest < seconds(1), "{longest:?}");
    });
}

#[test]
fn whole_log_is_usable_once_the_store_has_failed() {
    for faults in [down(), hung()] {
        simulate(1, async |world| {
            let node = slow_node(&world).await;
            let disk = node.create("d", GIB).await;
            node.bucket.set_faults(faults);
            let _ = timeout(seconds(60), flood(&world, &disk, LONG, seconds(60))).await;
            let mib = disk.status().unsaved_bytes as usize / MIB;
            assert!(mib >= LOG_MIB * 7 / 8 - 2, "{mib} MiB");
        });
    }
}

#[test]
fn silent_store_holds_no_write_up_for_long_while_the_log_has_room() {
    simulate(1, async |world| {
        let node =
            world.node_with(Options { log_limit_bytes: 32 << 20, ..Options::default() }).await;
        let disk = node.create("d", GIB).await;
        node.bucket.set_faults(hung());
        for mib in 0..24 {
            let began = tokio::time::Instant::now();
            write(&disk, mib * MIB, &noise(mib as u64, MIB)).await;
            assert!(began.elapsed() < seconds(6), "{:?} at {mib} MiB", began.elapsed());
        }
    });
}
