//! What goes to the store, and when.

use mica_engine::{Condition, Source};
use mica_testkit::sim::simulate;
use mica_testkit::{KIB, MIB, assert_same, noise};
use tokio::time::sleep;

use crate::*;

#[test]
fn write_is_in_the_store_one_interval_later_and_then_the_disk_is_silent() {
    simulate(1, async |world| {
        let node = world.node().await;
        let disk = node.create("d", GIB).await;
        write(&disk, 0, b"first").await;
        sleep(seconds(59)).await;
        assert_eq!(disk.status().unsaved_bytes, 5);
        sleep(seconds(2)).await;
        assert_eq!(read(&*committed(&world, "d").await, 0, 5).await, b"first");
        sleep(seconds(60)).await;
        node.bucket.take_requests();
        sleep(seconds(30 * 24 * 3600)).await;
        assert!(node.bucket.take_requests().is_empty());
        assert_eq!(node.ssd.used_bytes("/log."), 0);
    });
}

#[test]
fn commit_holds_no_write_that_came_after_its_freeze() {
    simulate(1, async |world| {
        let node = world.node().await;
        let disk = node.create("d", GIB).await;
        write(&disk, 0, &noise(1, 40 * MIB)).await;
        node.bucket.set_faults(held(Verb::Head, "chunks/"));
        let overwrite = async {
            node.bucket.until_one_is_held().await;
            write(&disk, 0, &noise(2, 40 * MIB)).await;
            node.bucket.set_faults(Faults::default());
        };
        tokio::join!(disk.sync(), overwrite).0.unwrap();
        assert_same(&read(&*committed(&world, "d").await, 0, 40 * MIB).await, &noise(1, 40 * MIB));
        assert_same(&read(&disk, 0, 40 * MIB).await, &noise(2, 40 * MIB));
    });
}

#[test]
fn checkpoint_keeps_sixteen_uploads_in_flight() {
    simulate(1, async |world| {
        let node = world.node().await;
        let disk = node.create("d", GIB).await;
        write(&disk, 0, &noise(1, 80 * MIB)).await;
        node.bucket.set_faults(Faults { bytes_per_second: 10_000_000, ..Default::default() });
        disk.sync().await.unwrap();
        // One more may be the announcement of the next chunks.
        assert!((16..=17).contains(&node.bucket.most_puts_in_flight()));
    });
}

#[test]
fn one_small_write_costs_four_requests() {
    simulate(1, async |world| {
        let node = world.node().await;
        let disk = node.create("d", GIB).await;
        write(&disk, 0, &noise(1, 8 * MIB)).await;
        disk.sync().await.unwrap();
        node.bucket.take_requests();
        write(&disk, 4096, &noise(2, 4096)).await;
        disk.sync().await.unwrap();
        let requests = node.bucket.take_requests();
        assert_eq!(
            requests.iter().map(|request| request.verb).collect::<Vec<_>>(),
            [Verb::Head, Verb::Put, Verb::Put, Verb::List]
        );
        assert!(requests[1].bytes < 16 * KIB);
    });
}

#[test]
fn zeros_forks_and_equal_chunks_upload_no_data() {
    simulate(1, async |world| {
        let data = noise(1, 8 * MIB);
        stored_disk(&world, "first", &data).await;
        let node = world.node().await;
        let disk = node.create("second", GIB).await;
        write(&disk, 0, &vec![0; 16 * MIB]).await;
        write(&disk, 64 * MIB, &data).await;
        node.engine().create_snapshot(&name("second"), &name("s"), false).await.unwrap();
        node.engine()
            .create_disk(&name("fork"), &Source::Snapshot(name("s")), &Default::default())
            .await
            .unwrap();
        assert!(node.bucket.take_uploaded_bytes() < 16 * KIB);
        write(&disk, 64 * MIB, b"later").await;
        disk.sync().await.unwrap();
        assert_same(&read(&*committed(&world, "fork").await, 64 * MIB, 8 * MIB).await, &data);
    });
}

#[test]
fn detach_with_the_store_down_fails_and_the_disk_goes_on() {
    for unsaved in [true, false] {
        simulate(1, async |world| {
            let node = world.node().await;
            let disk = node.create("d", GIB).await;
            if unsaved {
                write(&disk, 0, b"first").await;
            }
            node.bucket.set_faults(down());
            assert!(disk.detach(false).await.is_err());
            write(&disk, 0, b"later").await;
            sleep(seconds(121)).await;
            assert_eq!(disk.status().condition, Condition::Behind);
            node.bucket.set_faults(Faults::default());
            disk.detach(false).await.unwrap();
            assert_eq!(read(&*world.node().await.attach("d").await, 0, 5).await, b"later");
            assert_eq!(node.ssd.used_bytes("/disks/"), 0);
        });
    }
}

#[test]
fn committed_data_stays_local() {
    simulate(1, async |world| {
        let (node, data) = (world.node().await, noise(1, 6 * MIB));
        let disk = node.create("d", GIB).await;
        write(&disk, 3 * MIB, &data).await;
        disk.sync().await.unwrap();
        node.bucket.set_faults(down());
        assert_same(&read(&disk, 3 * MIB, 6 * MIB).await, &data);
    });
}

#[test]
fn settings_and_size_hold_through_an_outage_and_follow_the_disk() {
    simulate(1, async |world| {
        let mut node = world.node().await;
        let disk = node.create("d", GIB).await;
        node.bucket.set_faults(down());
        set(&disk, "checkpoint-interval", "5s").await;
        disk.edit(Edit::Resize(2 * GIB)).await.unwrap();
        node.cut_power();
        node.start().await;
        node.bucket.set_faults(Faults::default());
        node.disk("d").detach(false).await.unwrap();

        let other = world.node().await;
        let disk = other.attach("d").await;
        write(&disk, GIB as usize, b"x").await;
        sleep(seconds(6)).await;
        assert_eq!(disk.status().unsaved_bytes, 0);
    });
}

#[test]
fn commit_into_a_bucket_that_was_emptied_does_not_count() {
    simulate(1, async |world| {
        let node = world.node().await;
        let disk = node.create("d", GIB).await;
        write(&disk, 0, b"precious").await;
        let objects: Vec<_> =
            world.bucket.keys("").into_iter().map(|key| (world.bucket.object(&key), key)).collect();
        objects.iter().for_each(|(_, key)| world.bucket.tamper(key, None));
        assert!(disk.detach(false).await.is_err());
        sleep(seconds(300)).await;
        assert_eq!((disk.status().condition, disk.status().unsaved_bytes), (Condition::Behind, 8));
        objects.into_iter().for_each(|(bytes, key)| world.bucket.tamper(&key, bytes));
        disk.detach(false).await.unwrap();
    });
}
