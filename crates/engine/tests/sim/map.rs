//! The map, as disks grow large and old.

use std::collections::BTreeMap;

use mica_testkit::sim::{Dice, simulate};
use mica_testkit::{KIB, MIB, noise};

use crate::*;

const TIB: u64 = 1 << 40;

#[test]
fn discarding_a_whole_16_tib_disk_costs_next_to_nothing() {
    simulate(1, async |world| {
        let node = world.node().await;
        let disk = node.create("d", 16 * TIB).await;
        write(&disk, 15 * TIB as usize, b"old").await;
        disk.sync().await.unwrap();
        for gib in 0..16 << 10 {
            apply(&disk, Change::zero(gib * GIB, GIB)).await.unwrap();
        }
        assert!(node.ssd.used_bytes("/log.") < 2 * MIB);
        assert!(disk.sync().await.unwrap().contents.root.layers.is_empty());
        assert!(node.bucket.take_uploaded_bytes() < 16 * KIB);
    });
}

/// Enough extents for trees of several levels, and enough checkpoints for every kind of merge.
#[test]
fn layers_read_like_the_writes_that_made_them() {
    simulate(7, async |world| {
        // Dice of its own, so that the writes do not depend on how many requests the engine makes.
        let (node, dice) = (world.node().await, Dice::new(1));
        let disk = node.create("d", 64 * TIB).await;
        let (mut model, mut most_layers) = (BTreeMap::new(), 0);
        let page_of = |slot: u64| slot * 2 + (slot / 50_000) * (1 << 32);
        for round in 0..60u64 {
            for _ in 0..if round == 0 { 40_000 } else { [30, 3000, 1, 300, 30][round as usize % 5] }
            {
                let page = page_of(dice.below(200_000));
                if dice.below(500) == 0 {
                    let pages = page..page + 1 + dice.below(600);
                    apply(
                        &disk,
                        Change::zero(pages.start * 4096, (pages.end - pages.start) * 4096),
                    )
                    .await
                    .unwrap();
                    model.extract_if(pages, |_, _| true).for_each(drop);
                } else {
                    let stamp = (round << 48 | page | 1 << 63).to_le_bytes();
                    write(&disk, page as usize * 4096, &stamp.repeat(512)).await;
                    model.insert(page, stamp);
                }
            }
            most_layers = most_layers.max(disk.sync().await.unwrap().contents.root.layers.len());
        }
        assert!((3..=8).contains(&most_layers), "{most_layers} layers");
        let saved = committed(&world, "d").await;
        for first in (0..200_000).step_by(1000).map(page_of) {
            for (page, found) in
                (first..).zip(read(&saved, first as usize * 4096, 2000 * 4096).await.chunks(4096))
            {
                assert_eq!(
                    found[4088..],
                    model.get(&page).copied().unwrap_or_default(),
                    "page {page}"
                );
            }
        }
    });
}

#[test]
fn scattered_writes_do_not_rewrite_the_map_of_an_aged_disk() {
    simulate(1, async |world| {
        let node = world.node().await;
        let disk = node.create("d", 100 * GIB).await;
        let scatter = async |count: u64, fill: &dyn Fn(u64) -> Vec<u8>| {
            for seed in 0..count {
                write(&disk, world.dice.below(100 * GIB / 4096) as usize * 4096, &fill(seed)).await;
            }
            disk.sync().await.unwrap();
        };
        scatter(50_000, &|seed| (seed + 1).to_le_bytes().repeat(512)).await;
        node.bucket.take_requests();
        scatter(200, &|seed| noise(seed, 4096)).await;
        assert!(node.bucket.take_uploaded_bytes() < 200 * 4096 * 11 / 10);
    });
}
