//! A device that fails a flush, is written by someone else, or is told to discard.

use mica_engine::{Condition, Error, Survivor};
use mica_testkit::sim::{Hdd, simulate};
use mica_testkit::{MIB, assert_same, noise};
use tokio::time::sleep;

use crate::device::write_back;
use crate::*;

/// Writes 2 MiB from 12 MiB on, of which the second half bypasses the log.
async fn write_past_the_log(disk: &Disk) {
    set(disk, "seq-cutoff", "always").await;
    for step in 0..32 {
        write(disk, 12 * MIB + step * 65536, &[3; 65536]).await;
    }
}

#[test]
fn failed_flush_of_a_guest_makes_the_running_round_start_over() {
    simulate(1, async |world| {
        let node = world.node().await;
        let (disk, drive) = write_back(&node, 16, "nop").await;
        drive.lock().latency = Some(Duration::from_micros(20));
        let pages = (0..200).map(|page| MIB + page * 8192);
        for at in pages.clone() {
            write(&disk, at, &[2; 4096]).await;
        }
        flush(&disk).await.unwrap();
        for (key, value) in [("acp-lines", "1"), ("acp-wake", "1s"), ("cleaning", "acp")] {
            set(&disk, key, value).await;
        }
        sleep(seconds(5)).await;
        assert!((1..200).contains(&drive.take_traffic().writes.len()), "the round is under way");

        write_past_the_log(&disk).await;
        drive.lock().failing_flushes = 1;
        assert_eq!(flush(&disk).await, Err(IoError::Failed));
        sleep(seconds(120)).await;
        disk.detach(false).await.unwrap();
        assert!(pages.into_iter().all(|at| drive.lock().bytes[at..][..4096] == [2; 4096]));
    });
}

/// Leaves a flushed write in the log, and has a round's flush drop writes that bypassed it.
async fn lose_writes_in_a_round(node: &SimNode) -> (Arc<Disk>, Hdd) {
    let (disk, drive) = write_back(node, 16, "nop").await;
    write(&disk, MIB, b"flushed").await;
    flush(&disk).await.unwrap();
    write_past_the_log(&disk).await;
    drive.lock().failing_flushes = 1;
    assert!(matches!(disk.sync().await, Err(Error::Device { .. })));
    (disk, drive)
}

#[test]
fn failed_flush_of_a_round_fails_the_next_flush_of_the_guest_even_after_a_restart() {
    for restarts in [false, true] {
        simulate(1, async |world| {
            let mut node = world.node().await;
            lose_writes_in_a_round(&node).await;
            if restarts {
                node.start().await;
            }
            let disk = node.disk("d");
            let refusal = disk.sync().await.unwrap_err().to_string();
            assert!(refusal.contains("may have lost writes"), "{refusal}");
            assert!(disk.detach(false).await.is_err());
            assert!(!disk.try_flush());
            assert_eq!(flush(&disk).await, Err(IoError::Failed));
            flush(&disk).await.unwrap();
            assert_eq!((disk.reported_losses(), disk.status().condition), (1, Condition::Attached));
            disk.detach(false).await.unwrap();
        });
    }
}

#[test]
fn flush_error_that_may_not_have_reached_the_guest_is_repeated() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        let (disk, _) = lose_writes_in_a_round(&node).await;
        assert_eq!(flush(&disk).await, Err(IoError::Failed));
        disk.repeat_flush_error();
        assert_eq!(flush(&disk).await, Err(IoError::Failed));
        for expected in [Err(IoError::Failed), Ok(())] {
            sleep(seconds(1)).await;
            node.start().await;
            assert_eq!(flush(&node.disk("d")).await, expected);
            flush(&node.disk("d")).await.unwrap();
        }
    });
}

#[test]
fn detach_without_the_guest_reports_lost_writes_once_and_saves_all_else() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        let (disk, drive) = lose_writes_in_a_round(&node).await;
        // An attempt that the device fails does not count as the report.
        drive.lock().failing_flushes = 1;
        assert!(!disk.detach(false).await.unwrap_err().to_string().contains("may have lost"));
        assert!(disk.detach(false).await.unwrap_err().to_string().contains("may have lost"));
        assert_eq!(disk.status().condition, Condition::Behind);
        disk.detach(false).await.unwrap();
        node.cut_power();
        assert_eq!(&drive.lock().bytes[MIB..][..7], b"flushed");
    });
}

#[test]
fn failed_flush_as_a_daemon_starts_fails_the_next_flush_of_the_guest() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        let (disk, drive) = write_back(&node, 16, "nop").await;
        write_past_the_log(&disk).await;
        node.kill();
        drive.lock().failing_flushes = 1;
        node.start().await;
        node.engine().resume_device_disk(&name("d"), None).await.unwrap();
        assert_eq!(flush(&node.disk("d")).await, Err(IoError::Failed));
    });
}

#[test]
fn write_under_dirty_data_is_noticed_wherever_it_lies() {
    for is_killed in [false, true] {
        simulate(1, async |world| {
            let mut node = world.node().await;
            let (disk, drive) = write_back(&node, 16, "nop").await;
            write(&disk, 5 * MIB, &noise(1, MIB / 2)).await;
            match is_killed {
                true => sleep(seconds(2)).await,
                false => disk.shut_down().await.unwrap(),
            }
            node.start().await;
            assert_eq!(node.disk("d").status().condition, Condition::Attached);

            node.kill();
            drive.lock().bytes[5 * MIB + 100_000..][..65536].fill(9);
            node.start().await;
            let (engine, d) = (node.engine(), name("d"));
            let refusal = engine.resume_device_disk(&d, None).await;
            assert!(matches!(refusal, Err(Error::Diverged { unsaved_bytes: Some(_), .. })));
            engine.resume_device_disk(&d, Some(Survivor::Device)).await.unwrap();
            assert_eq!(read(&*node.attach("d").await, 5 * MIB + 100_000, 1).await, [9]);
        });
    }
}

#[test]
fn discard_reaches_a_device_that_has_it_and_is_zeros_on_another() {
    for (can_discard, mode) in [(true, "wb"), (true, "wt"), (false, "wb")] {
        simulate(1, async |world| {
            let mut node = world.node().await;
            let (disk, drive) = write_back(&node, 16, "nop").await;
            write(&disk, 3 * MIB, &[2; 8192]).await;
            drive.lock().can_discard = can_discard;
            node.start().await;
            let disk = node.disk("d");
            set(&disk, "mode", mode).await;
            read(&disk, 2 * MIB, 4096).await;
            apply(&disk, Change::discard(0, 8 * MIB as u64)).await.unwrap();
            let served = read(&disk, 0, 16 * MIB).await;
            flush(&disk).await.unwrap();
            node.cut_power();
            node.start().await;
            node.disk("d").detach(false).await.unwrap();

            assert_same(&drive.lock().bytes, &served);
            assert!(served[..8 * MIB].iter().all(|&byte| byte != 1 && byte != 2));
            assert_same(&served[8 * MIB..], &vec![1; 8 * MIB]);
            let discarded = drive.take_traffic().discarded_bytes;
            assert_eq!(discarded >= 8 * MIB - 20 * 1024, can_discard, "{discarded}");
            assert!(can_discard || mica_format::is_zero(&served[..8 * MIB]));
        });
    }
}
