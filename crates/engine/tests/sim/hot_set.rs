//! The hot set that a disk saves in the store.

use mica_testkit::sim::simulate;
use mica_testkit::{KIB, MIB, noise};
use tokio::time::sleep;

use crate::*;

const SIZE: usize = 64 * MIB;

/// Returns 200 offsets in different frames. Each `run` has others, and each `step` another order.
fn scattered(run: usize, step: usize) -> impl Iterator<Item = usize> {
    (0..200).map(move |index| (index * step % 200 * 5 + run) * 64 * KIB)
}

async fn scene(world: &World) -> Vec<u8> {
    let data = noise(1, SIZE);
    stored_disk(world, "d", &data).await;
    data
}

async fn start(world: &World, force: bool) -> (SimNode, Arc<Disk>) {
    let node = world.node().await;
    node.bucket.set_faults(link(50_000_000));
    let disk = resume(&node, "d", force).await;
    (node, disk)
}

fn saved(world: &World) -> Vec<String> {
    world.bucket.keys("profiles/")
}

#[test]
fn resume_on_a_cold_node_takes_few_gets_in_any_order_and_uploads_nothing_new() {
    // The store is encrypted.
    simulate(4, async |world| {
        let data = scene(&world).await;
        let (node, disk) = start(&world, false).await;
        read_pages(&disk, &data, scattered(0, 37)).await;
        assert!(downloads(&node).0 > 30);
        disk.detach(false).await.unwrap();
        let first = saved(&world);
        assert_eq!(first.len(), 1);

        for step in [37, 91] {
            let (node, disk) = start(&world, false).await;
            read_pages(&disk, &data, scattered(0, step)).await;
            let (gets, bytes) = downloads(&node);
            assert!(gets <= 5 && bytes < 210 * 64 * KIB, "{gets} GETs, {bytes} bytes");
            disk.detach(false).await.unwrap();
            assert_eq!(saved(&world), first);
        }
    });
}

#[test]
fn hot_set_is_saved_while_the_disk_runs_but_never_while_it_is_idle() {
    simulate(1, async |world| {
        let mut data = scene(&world).await;
        let (mut node, disk) = start(&world, false).await;
        read_pages(&disk, &data, scattered(0, 37)).await;
        sleep(seconds(15)).await;
        let first = saved(&world);
        // These come too soon after the upload, and no timer makes up for that.
        read_pages(&disk, &data, scattered(1, 37)).await;
        sleep(seconds(60)).await;
        node.bucket.take_requests();
        sleep(seconds(3600)).await;
        assert!(node.bucket.take_requests().is_empty());

        read_pages(&disk, &data, [0]).await;
        sleep(seconds(15)).await;
        assert!(first.len() == 1 && saved(&world).len() == 1 && saved(&world) != first);
        // The saved copy of this frame is out of date from now on.
        data[..4 * KIB].fill(7);
        write(&disk, 0, &data[..4 * KIB]).await;
        disk.sync().await.unwrap();
        node.kill();

        let (node, disk) = start(&world, true).await;
        read_pages(&disk, &data, scattered(0, 91).chain(scattered(1, 91))).await;
        let (gets, _) = downloads(&node);
        assert!(gets <= 10, "{gets} GETs");
    });
}

#[test]
fn damaged_hot_set_is_replaced_and_gc_keeps_one_for_as_long_as_the_disk() {
    simulate(1, async |world| {
        let data = scene(&world).await;
        let run = async || {
            let (node, disk) = start(&world, false).await;
            read_pages(&disk, &data, scattered(0, 37).take(40)).await;
            disk.detach(false).await.unwrap();
            node
        };
        run().await;
        let damaged = saved(&world).remove(0);
        flip_a_bit(&world, &damaged, MIB);
        let bytes = world.bucket.object(&damaged);
        let node = run().await;
        let [newest] = &saved(&world)[..] else { panic!("{:?}", saved(&world)) };
        assert_ne!(*newest, damaged);

        // This is what a node leaves that may not delete.
        world.bucket.tamper(&damaged, bytes);
        collect(&node, EAGER).await;
        assert_eq!(saved(&world), std::slice::from_ref(newest));
        node.engine().delete(&Subject::disk(&name("d"))).await.unwrap();
        collect(&node, EAGER).await;
        assert_eq!(saved(&world), [""; 0]);
    });
}

#[test]
fn scan_few_reads_a_discard_or_no_prefetch_cost_no_request() {
    simulate(1, async |world| {
        let data = scene(&world).await;
        let (node, disk) = start(&world, false).await;
        let is_untouched =
            || node.bucket.take_requests().iter().all(|it| !it.key.starts_with("profiles/"));
        sleep(seconds(1)).await;
        assert!(!is_untouched(), "a cold attach looks for a hot set");
        read_pages(&disk, &data, scattered(0, 37).take(10)).await;
        for mib in 0..SIZE / MIB {
            read(&disk, mib * MIB, MIB).await;
        }
        disk.detach(false).await.unwrap();
        for (prefetch, discard) in [(0, false), (4, true)] {
            let options = AttachOptions { prefetch, ..Default::default() };
            let disk = node.engine().attach(&name("d"), options).await.unwrap();
            read_pages(&disk, &data, scattered(0, 37)).await;
            disk.detach(discard).await.unwrap();
        }
        assert!(is_untouched());
    });
}
