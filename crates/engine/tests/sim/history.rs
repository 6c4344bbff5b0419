//! Finding restore points by their id and by their time.

use mica_store::When;
use mica_testkit::sim::simulate;
use mica_testkit::{MIB, noise};
use tokio::time::sleep;

use crate::*;

#[test]
fn finding_a_point_takes_as_few_gets_after_1000_commits_as_after_10() {
    let gets_after = |commits: usize| {
        simulate(1, async |world| {
            let (node, mut heads) = (world.node().await, Vec::new());
            let disk = node.create("d", MIB as u64).await;
            for number in 0..commits {
                write(&disk, 0, &number.to_le_bytes()).await;
                heads.push(disk.sync().await.unwrap());
                sleep(seconds(1)).await;
            }
            let (mut gets, subject) = (Vec::new(), Subject::disk(&name("d")));
            for head in [&heads[1], &heads[commits / 2], &heads[commits - 1]] {
                for when in [When::Point(head.id.point()), When::Time(head.time_ms + 500)] {
                    node.bucket.take_requests();
                    let found = node.engine().store().restore_point(&subject, when).await;
                    assert_eq!(&found.unwrap(), head);
                    let requests = node.bucket.take_requests();
                    gets.push(requests.iter().filter(|it| it.verb == Verb::Get).count());
                }
            }
            gets
        })
    };
    assert_eq!(gets_after(1000), gets_after(10));
}

#[test]
fn commit_has_the_time_of_its_cut_however_long_its_upload_takes() {
    simulate(1, async |world| {
        let node = world.node().await;
        let disk = node.create("d", 4 * MIB as u64).await;
        write(&disk, 0, &noise(1, 4 * MIB)).await;
        node.bucket.set_faults(link(100_000));
        let (store, began) = (world.store(), world.elapsed());
        let cut_ms = store.host().wall_ms();
        let head = disk.sync().await.unwrap();
        assert!(world.elapsed() - began > seconds(30));
        assert_eq!(head.time_ms, cut_ms);
        let found = store.restore_point(&Subject::disk(&name("d")), When::Time(cut_ms)).await;
        assert_eq!(found.unwrap(), head);
    });
}

#[test]
fn mark_of_a_damaged_chunk_is_collected_once_the_chunk_is_whole_or_gone() {
    for is_repaired in [false, true] {
        simulate(1, async |world| {
            let (node, bytes) = (world.node().await, noise(1, 4 * MIB));
            stored_disk(&world, "d", &bytes).await;
            flip_a_bit(&world, &world.bucket.keys("chunks/")[0], 1000);
            assert!(try_read(&*committed(&world, "d").await, 0, 4096).await.is_err());
            collect(&node, EAGER).await;
            assert_eq!(world.bucket.keys("gc/doomed/").len(), 1);

            if is_repaired {
                stored_disk(&world, "copy", &bytes).await;
            } else {
                node.engine().delete(&Subject::disk(&name("d"))).await.unwrap();
                world.bucket.keys("pins/").iter().for_each(|key| world.bucket.tamper(key, None));
            }
            collect(&node, EAGER).await;
            assert_eq!(world.bucket.keys("gc/doomed/"), [""; 0]);
        });
    }
}
