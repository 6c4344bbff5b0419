//! A hard disk as the backing: cleaning, and what can happen to the device.

use mica_engine::stats::Count;
use mica_engine::{Condition, Error, Survivor};
use mica_testkit::sim::{Hdd, Options, simulate};
use mica_testkit::{MIB, assert_same, noise};
use tokio::time::{sleep, timeout};

use crate::*;

pub async fn write_back(node: &SimNode, mib: usize, cleaning: &str) -> (Arc<Disk>, Hdd) {
    let (disk, drive) = node.create_on_device("d", vec![1; mib * MIB]).await;
    set(&disk, "mode", "write-back").await;
    set(&disk, "cleaning", cleaning).await;
    drive.take_traffic();
    (disk, drive)
}

#[test]
fn random_writes_reach_a_hard_disk_in_few_strokes() {
    for (mib, percent, max_writes) in [(32, 100, 16), (256, 25, 128)] {
        simulate(1, async |world| {
            let node = world.node().await;
            let (disk, drive) = write_back(&node, mib, "nop").await;
            let mut pages: Vec<_> =
                (0..mib * 256).filter(|_| world.dice.percent(percent)).collect();
            pages.sort_by_cached_key(|_| world.dice.below(u64::MAX));
            let mut expected = vec![1; mib * MIB];
            for &page in &pages {
                expected[page * 4096..][..4096].fill(page as u8);
                write(&disk, page * 4096, &[page as u8; 4096]).await;
            }
            disk.detach(false).await.unwrap();
            let traffic = drive.take_traffic();
            println!(
                "{mib} MiB, {} pages: {} writes, {} reads, {:?}",
                pages.len(),
                traffic.writes.len(),
                traffic.reads,
                traffic.busy
            );
            assert!(traffic.writes.len() <= max_writes);
            assert_same(&drive.lock().bytes, &expected);
        });
    }
}

#[test]
fn gaps_are_read_only_where_that_beats_more_writes() {
    for (latency_us, stride, count, expected) in [
        (8000, 8192, 20, (1, 1)),
        (8000, 8192, 2, (0, 2)),
        (8000, MIB, 4, (0, 4)),
        (20, 8192, 20, (0, 20)),
    ] {
        simulate(1, async |world| {
            let node = world.node().await;
            let (disk, drive) = write_back(&node, 8, "nop").await;
            drive.lock().latency = Some(Duration::from_micros(latency_us));
            for step in 0..count {
                write(&disk, MIB + step * stride, &[2; 4096]).await;
            }
            disk.sync().await.unwrap();
            let traffic = drive.take_traffic();
            assert_eq!((traffic.reads, traffic.writes.len()), expected);
        });
    }
}

#[test]
fn alru_cleans_the_oldest_first_once_stale_and_idle_or_too_old() {
    simulate(1, async |world| {
        let node = world.node().await;
        let (disk, drive) = write_back(&node, 16, "alru").await;
        set(&disk, "alru-lines", "1").await;
        let order = [9 * MIB, 3 * MIB, 6 * MIB];
        for at in order {
            write(&disk, at, &[2; 65536]).await;
        }
        let busy_for = async |count| {
            for _ in 0..count {
                read(&disk, order[0], 512).await;
                sleep(seconds(1)).await;
            }
            drive.take_traffic().writes
        };
        sleep(seconds(110)).await;
        assert_eq!(busy_for(600).await, [0; 0]);
        sleep(seconds(45)).await;
        assert_eq!(drive.take_traffic().writes, order);

        set(&disk, "alru-max-age", "5m").await;
        write(&disk, order[0], &[3; 512]).await;
        assert_eq!([busy_for(290).await.len(), busy_for(20).await.len()], [0, 1]);
        set(&disk, "alru-dirty-ratio", "1%").await;
        write(&disk, MIB, &noise(1, 3 * MIB)).await;
        assert!(!busy_for(25).await.is_empty() && disk.status().unsaved_bytes == 0);
    });
}

#[test]
fn acp_cleans_the_dirtiest_region_first_and_nop_only_under_pressure() {
    simulate(1, async |world| {
        let node =
            world.node_with(Options { log_limit_bytes: 8 << 20, ..Options::default() }).await;
        let (disk, drive) = write_back(&node, 128, "nop").await;
        write(&disk, MIB, &[2; 65536]).await;
        write(&disk, 110 * MIB, &[2; 2 * 65536]).await;
        sleep(seconds(86_400)).await;
        assert_eq!(drive.take_traffic().writes, [0; 0]);
        set(&disk, "acp-lines", "1").await;
        set(&disk, "cleaning", "acp").await;
        sleep(seconds(1)).await;
        assert_eq!(drive.take_traffic().writes, [110 * MIB, MIB]);

        set(&disk, "cleaning", "nop").await;
        set(&disk, "seq-cutoff", "never").await;
        timeout(seconds(10), write(&disk, 0, &noise(1, 40 * MIB))).await.unwrap();
    });
}

#[test]
fn cut_off_stream_goes_past_the_log() {
    simulate(1, async |world| {
        let node = world.node().await;
        let (disk, _) = write_back(&node, 16, "nop").await;
        set(&disk, "seq-cutoff", "always").await;
        for step in 0..128 {
            write(&disk, MIB + step % 2 * 8 * MIB + step / 2 * 65536, &[2; 65536]).await;
        }
        assert_eq!(disk.status().unsaved_bytes, 2 * 15 * 65536);
    });
}

#[test]
fn log_waits_for_a_device_that_fails_or_is_missing() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        let (disk, drive) = write_back(&node, 4, "acp").await;
        drive.lock().is_failing = true;
        write(&disk, MIB, b"kept").await;
        flush(&disk).await.unwrap();
        assert!(disk.detach(false).await.is_err());
        assert_eq!(disk.status().condition, Condition::Behind);
        assert_eq!(try_read(&disk, 0, 1).await, Err(IoError::Failed));

        node.ssd.connect("/dev/d", None);
        node.cut_power();
        node.start().await;
        assert!(node.engine().statuses()[0].last_error.as_ref().unwrap().contains("it is missing"));
        drive.lock().is_failing = false;
        node.ssd.connect("/dev/d", Some(&drive));
        node.engine().resume_device_disk(&name("d"), None).await.unwrap();
        node.disk("d").detach(false).await.unwrap();
        assert_eq!(&drive.lock().bytes[MIB..][..4], b"kept");
    });
}

/// `estrange` runs while no daemon does, on a log with three flushed writes.
fn needs_a_choice(cause: &str, estrange: fn(&mut SimNode, &Hdd)) {
    for (survivor, expected) in [(Survivor::Device, 1), (Survivor::Log, 2)] {
        simulate(1, async |world| {
            let mut node = world.node().await;
            let (disk, drive) = write_back(&node, 4, "nop").await;
            for at in [0, MIB, 2 * MIB] {
                write(&disk, at, &[2; 4096]).await;
                flush(&disk).await.unwrap();
            }
            node.kill();
            estrange(&mut node, &drive);
            node.start().await;
            sleep(seconds(7200)).await;
            let (engine, d) = (node.engine(), name("d"));
            let refusal = engine.resume_device_disk(&d, None).await.unwrap_err();
            assert!(matches!(refusal, Error::Diverged { unsaved_bytes: Some(_), .. }));
            assert!(refusal.to_string().contains(cause), "{refusal}");
            assert_eq!(drive.take_traffic().writes, [0; 0]);

            engine.resume_device_disk(&d, Some(survivor)).await.unwrap();
            if survivor == Survivor::Device {
                node.attach("d").await;
            }
            assert_eq!(read(&node.disk("d"), 0, 1).await, [expected]);
            // The choice lasts.
            node.cut_power();
            node.start().await;
            node.disk("d").detach(false).await.unwrap();
            assert_eq!(drive.lock().bytes[MIB], expected);
        });
    }
}

#[test]
fn device_that_was_written_behind_the_log_needs_a_choice() {
    needs_a_choice("someone else has written", |_, drive| drive.lock().bytes[1024] = 9);
}

#[test]
fn log_in_a_copy_of_the_root_needs_a_choice() {
    needs_a_choice("this root is a copy", |node, _| node.holder.node.0[0] ^= 1);
}

#[test]
fn log_that_lacks_flushed_writes_needs_a_choice() {
    needs_a_choice("flushed writes are missing", |node, _| {
        node.ssd.damage("/log.", |bytes| bytes.truncate(6 * 4096));
    });
}

/// Flips a bit of the page in the log that starts with `data`.
fn rot(node: &SimNode, data: &[u8]) {
    node.ssd.damage("/log.", |bytes| {
        let at = bytes.windows(16).position(|it| it == &data[..16]).unwrap();
        bytes[at] ^= 1;
    });
}

#[test]
fn what_is_kept_of_a_damaged_log_still_counts_as_flushed() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        let (disk, _) = write_back(&node, 4, "nop").await;
        let data = noise(1, 4096);
        for at in [MIB, 2 * MIB] {
            write(&disk, at, &data).await;
            flush(&disk).await.unwrap();
        }
        node.kill();
        node.ssd.damage("/log.", |bytes| bytes.truncate(4 * 4096));
        rot(&node, &data);
        node.start().await;
        node.engine().resume_device_disk(&name("d"), Some(Survivor::Log)).await.unwrap();
        node.start().await;
        assert_eq!(try_read(&node.disk("d"), MIB, 512).await, Err(IoError::Failed));
    });
}

/// With a rotten page at 1 MiB, of which a sync has told.
async fn with_rot(node: &SimNode) -> (Arc<Disk>, Hdd) {
    let (disk, drive) = write_back(node, 16, "nop").await;
    set(&disk, "seq-cutoff", "never").await;
    let data = noise(1, 4096);
    write(&disk, MIB, &data).await;
    flush(&disk).await.unwrap();
    rot(node, &data);
    assert!(matches!(disk.sync().await, Err(Error::Unreadable { .. })));
    assert_eq!(disk.stats(false).await[0].counts[Count::WriteErrors as usize], 1);
    (disk, drive)
}

#[test]
fn discard_after_rot_gives_up_only_the_rot() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        let (disk, drive) = with_rot(&node).await;
        write(&disk, 2 * MIB, &[2; 512]).await;
        node.start().await;
        node.disk("d").detach(true).await.unwrap();
        node.cut_power();
        assert_eq!([MIB, 2 * MIB].map(|at| drive.lock().bytes[at]), [1, 2]);
    });
}

#[test]
fn discard_after_rot_asks_again_if_the_device_fails() {
    simulate(1, async |world| {
        let node = world.node().await;
        let (disk, drive) = with_rot(&node).await;
        drive.lock().is_failing = true;
        assert!(matches!(disk.detach(true).await, Err(Error::Device { .. })));
        disk.detach(true).await.unwrap();
    });
}

#[test]
fn long_write_that_ends_on_rot_waits_for_no_room() {
    simulate(1, async |world| {
        let node =
            world.node_with(Options { log_limit_bytes: 4 << 20, ..Options::default() }).await;
        let (disk, _) = with_rot(&node).await;
        assert!(timeout(seconds(60), write(&disk, 2 * MIB, &noise(2, 8 * MIB))).await.is_err());
        timeout(seconds(1), write(&disk, 0, &noise(3, MIB + 4096))).await.unwrap();
        disk.sync().await.unwrap();
    });
}

#[test]
fn rot_in_the_log_keeps_only_its_page_from_the_device_until_that_is_written_again() {
    // The first page is one of those that the fingerprint is taken of.
    for rotten in [0, 5 * 4096] {
        simulate(1, async |world| {
            let options = Options { log_limit_bytes: 4 << 20, ..Options::default() };
            let mut node = world.node_with(options).await;
            let (disk, drive) = write_back(&node, 16, "nop").await;
            set(&disk, "seq-cutoff", "never").await;
            let mut expected = noise(1, 65536);
            write(&disk, 0, &expected).await;
            flush(&disk).await.unwrap();
            rot(&node, &expected[rotten..]);
            node.start().await;
            let disk = node.disk("d");
            let refusal = disk.detach(false).await.unwrap_err().to_string();
            assert!(refusal.contains(&format!("4096 bytes at offset {rotten}.")), "{refusal}");
            node.cut_power();
            expected[rotten..][..4096].fill(1);
            assert_same(&drive.lock().bytes[..65536], &expected);

            node.start().await;
            let disk = node.disk("d");
            assert_eq!(try_read(&disk, rotten, 512).await, Err(IoError::Failed));
            assert!(timeout(seconds(60), write(&disk, MIB, &noise(2, 8 * MIB))).await.is_err());
            for at in [rotten, rotten + 2048] {
                timeout(seconds(1), write(&disk, at, &[7; 2048])).await.unwrap();
            }
            disk.detach(false).await.unwrap();
            expected[rotten..][..4096].fill(7);
            assert_same(&drive.lock().bytes[..65536], &expected);
        });
    }
}

#[test]
fn disk_goes_on_in_pass_through_if_the_ssd_fails_while_nothing_is_dirty() {
    for is_dirty in [false, true] {
        simulate(1, async |world| {
            let mut node = world.node().await;
            let (disk, drive) = write_back(&node, 4, "nop").await;
            write(&disk, 0, b"old").await;
            if !is_dirty {
                disk.sync().await.unwrap();
            }
            node.ssd.set_failing_writes(true);
            if is_dirty {
                assert_eq!(apply(&disk, Change::write(0, b"new")).await, Err(IoError::Failed));
                return assert_eq!(disk.status().condition, Condition::Failed);
            }
            write(&disk, 0, b"new").await;
            flush(&disk).await.unwrap();
            assert!(disk.status().last_error.unwrap().contains("pass-through"));
            assert_eq!([&read(&disk, 0, 3).await[..], &drive.lock().bytes[..3]], [b"new"; 2]);
            node.ssd.set_failing_writes(false);
            disk.prepare_for_restart().await;
            node.start().await;
            assert_eq!(read(&node.disk("d"), 0, 3).await, b"new");
        });
    }
}
