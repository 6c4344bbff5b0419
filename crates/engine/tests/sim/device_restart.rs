//! A device's cached data after a restart.

use mica_testkit::sim::{Hdd, Options, simulate};
use mica_testkit::{MIB, assert_same, noise};
use tokio::time::{sleep, timeout};

use crate::*;

const SIZE: usize = 8 * MIB;
/// The fingerprint does not cover this.
const MIDDLE: usize = 5 * MIB + 8192;

/// The whole device is cached.
async fn warm_device(world: &World) -> (SimNode, Hdd) {
    let node = world.node_with(Options { line_bytes: 16384, ..Options::default() }).await;
    let (disk, drive) = node.create_on_device("d", noise(1, SIZE)).await;
    read(&disk, 0, SIZE).await;
    (node, drive)
}

/// Checks that the disk reads as its device, and returns whether that needed no read of it.
async fn is_cached(node: &SimNode, drive: &Hdd) -> bool {
    drive.take_traffic();
    let found = read(&node.disk("d"), 0, SIZE).await;
    assert_same(&found, &drive.lock().bytes);
    drive.take_traffic().reads == 0
}

#[test]
fn clean_data_survives_orderly_restarts_with_writes_up_to_the_end() {
    simulate(1, async |world| {
        let (mut node, drive) = warm_device(&world).await;
        for round in 0..3 {
            let disk = node.disk("d");
            disk.prepare_for_restart().await;
            write(&disk, MIDDLE, &noise(round, 8192)).await;
            disk.hand_over().await;
            assert!(timeout(seconds(1), write(&disk, MIDDLE, &[7; 4096])).await.is_err());
            node.start().await;
            assert!(is_cached(&node, &drive).await);
        }
    });
}

#[test]
fn clean_data_is_dropped_unless_the_restart_was_orderly_and_undisturbed() {
    for case in 0..7 {
        simulate(1, async |world| {
            let (mut node, drive) = warm_device(&world).await;
            if case > 0 {
                drive.lock().failing_flushes = usize::from(case == 1);
                node.hand_over().await;
                node.kill();
            }
            match case {
                0 | 1 => {}
                2 => node.cut_power(),
                3 => drive.lock().bytes[MIDDLE] ^= 1,
                4 => sleep(seconds(61)).await,
                // A successor starts, and dies.
                5 => node.start().await,
                _ => {
                    node.start().await;
                    node.disk("d").detach(false).await.unwrap();
                    node.attach("d").await;
                }
            }
            node.start().await;
            assert!(!is_cached(&node, &drive).await, "case {case}");
            node.hand_over().await;
            node.start().await;
            assert!(is_cached(&node, &drive).await, "case {case}");
        });
    }
}

#[test]
fn writes_that_the_ssd_has_lost_bring_no_old_data_back() {
    for restarts in [false, true] {
        simulate(1, async |world| {
            let (mut node, drive) = warm_device(&world).await;
            let mut old = Vec::new();
            node.ssd.damage("/cache/frames", |file| old.push(file.clone()));
            write(&node.disk("d"), MIDDLE, &[7; 4096]).await;
            if restarts {
                node.hand_over().await;
            }
            node.ssd.damage("/cache/frames", |file| *file = old.remove(0));
            if restarts {
                node.start().await;
            }
            assert!(!is_cached(&node, &drive).await);
        });
    }
}
