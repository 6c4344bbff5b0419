//! Stores that list keys out of order, end their listings oddly, or archive objects.

use mica_engine::Condition;
use mica_testkit::sim::{LastToken, Order, simulate};
use mica_testkit::{MIB, assert_same, noise};
use tokio::time::sleep;

use crate::*;

const DISORDERS: [Order; 3] = [Order::Hashed, Order::HashedPages, Order::Descending];

#[test]
fn store_that_lists_out_of_order_never_gives_a_stale_read() {
    for seed in 0..6 {
        simulate(seed, async |world| {
            let disk = world.node().await.create("d", GIB).await;
            let (reader, mut refusals) = (world.node().await, 0);
            let subject = Subject::disk(&name("d"));
            for round in 0..40 {
                write(&disk, 0, &[round]).await;
                disk.sync().await.unwrap();
                for (order, page_keys) in DISORDERS.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
                    reader.bucket.set_faults(Faults { order, page_keys, ..Faults::default() });
                    match reader.engine().store().listing(&subject).await {
                        Ok(listing) => assert_eq!(listing.state(), Some(disk.head().id)),
                        Err(error) => {
                            assert!(error.to_string().contains("out of order"), "{error}");
                            refusals += 1;
                        }
                    }
                }
            }
            assert!(refusals > 100);
        });
    }
}

#[test]
fn owner_keeps_its_writes_while_the_store_lists_out_of_order() {
    for order in DISORDERS {
        simulate(1, async |world| {
            let node = world.node().await;
            let disk = node.create("d", GIB).await;
            for round in 0..40 {
                write(&disk, 0, &[round]).await;
                disk.sync().await.unwrap();
            }
            node.bucket.set_faults(Faults { order, ..Faults::default() });
            write(&disk, 0, b"newest").await;
            assert!(disk.sync().await.unwrap_err().to_string().contains("out of order"));
            sleep(seconds(300)).await;
            assert_ne!(disk.status().condition, Condition::Fenced);

            node.bucket.set_faults(Faults::default());
            disk.detach(false).await.unwrap();
            assert_eq!(read(&*committed(&world, "d").await, 0, 6).await, b"newest");
        });
    }
}

#[test]
fn probe_refuses_every_disorder_and_leaves_nothing() {
    simulate(1, async |world| {
        world.store().probe().await.unwrap();
        for order in DISORDERS {
            world.bucket.set_faults(Faults { order, ..Faults::default() });
            assert!(world.store().probe().await.unwrap_err().to_string().contains("out of order"));
            assert_eq!(world.bucket.keys("probes/"), [""; 0]);
        }
    });
}

#[test]
fn empty_token_ends_a_listing_and_one_that_repeats_is_an_error() {
    simulate(1, async |world| {
        stored_disk(&world, "d", &noise(1, 8 * MIB)).await;
        let node = world.node().await;
        let faults = |last_token| Faults { last_token, page_keys: 1, ..Faults::default() };
        node.bucket.set_faults(faults(LastToken::Empty));
        assert_eq!(node.engine().store().usage().await.unwrap()["chunks"].objects, 2);
        collect(&node, EAGER).await;

        node.bucket.set_faults(faults(LastToken::Repeated));
        let error = node.engine().collect(EAGER).await.map(drop).unwrap_err();
        assert!(error.to_string().contains("never ends"), "{error}");
        assert!(problems(&world, "d").await.is_empty());
    });
}

#[test]
fn commit_does_not_rely_on_an_archived_chunk_that_a_write_equals() {
    simulate(1, async |world| {
        let data = noise(1, 12 * MIB);
        stored_disk(&world, "old", &data).await;
        world.bucket.archive(&world.bucket.keys("chunks/")[1]);
        let node = world.node().await;
        let disk = node.create("new", GIB).await;
        write(&disk, 0, &data).await;
        disk.detach(false).await.unwrap();
        assert!((4 * MIB..5 * MIB).contains(&node.bucket.take_uploaded_bytes()));
        assert_same(&read(&*committed(&world, "new").await, 0, data.len()).await, &data);
    });
}

#[test]
fn import_does_not_rely_on_archived_chunks_of_its_base() {
    for is_rearranged in [false, true] {
        simulate(1, async |world| {
            let (node, data) = (world.node().await, noise(1, 8 * MIB));
            import(&node, "old", &data, None).await;
            world.bucket.keys("chunks/").iter().for_each(|key| world.bucket.archive(key));
            let base = ImportBase { snapshot: name("old"), is_rearranged };
            import(&node, "new", &data, Some(base)).await;
            let disk = fork(&world.node().await, "new", "d", 0).await;
            assert_same(&read(&disk, 0, data.len()).await, &data);
        });
    }
}

#[test]
fn verify_reports_an_archived_chunk_without_reading_data() {
    simulate(1, async |world| {
        stored_disk(&world, "d", &noise(1, 8 * MIB)).await;
        world.bucket.archive(&world.bucket.keys("chunks/")[0]);
        let found = Verifier::new(&world.store(), false).check(&Subject::disk(&name("d"))).await;
        assert!(format!("{:?}", found.unwrap()).contains("archive storage class"));
    });
}
