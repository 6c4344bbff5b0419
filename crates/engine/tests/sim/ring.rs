//! Reads that a front end's ring carries out, while the disk and the cache go on changing.

use mica_testkit::sim::{Options, simulate};
use mica_testkit::{KIB, MIB, assert_same, noise};

use crate::*;

async fn on_ring(disk: &Disk, offset: usize, len: usize) -> Option<Vec<u8>> {
    read_on_ring(disk, offset as u64, len, Duration::ZERO).await
}

/// Returns different pages that all have one CRC. Adding a multiple of its polynomial keeps a CRC.
fn pages_with_one_crc(numbers: std::ops::Range<usize>) -> Vec<u8> {
    let page = |number: usize| {
        let mut page = noise(1, 4 * KIB);
        for bit in (0..32).filter(|bit| number >> bit & 1 == 1) {
            let polynomial = [0xf1, 0x76, 0xec, 0x05, 0x01];
            page[8 * bit..].iter_mut().zip(polynomial).for_each(|(byte, term)| *byte ^= term);
        }
        assert_eq!(mica_format::crc32c(&page), mica_format::crc32c(&noise(1, 4 * KIB)));
        page
    };
    numbers.flat_map(page).collect()
}

#[test]
fn ring_reads_the_log_the_cache_and_zeros_at_any_alignment() {
    simulate(1, async |world| {
        let node = world.node().await;
        let (disk, mut data) = (node.create("d", MIB as u64).await, vec![0; MIB]);
        for (seed, at, len) in
            [(1, 8 * KIB, 400 * KIB), (2, 60 * KIB, 8 * KIB), (3, 600 * KIB, 4 * KIB)]
        {
            disk.sync().await.unwrap();
            data[at..at + len].copy_from_slice(&noise(seed, len));
            write(&disk, at, &data[at..at + len]).await;
        }
        apply(&disk, Change::zero(128 << 10, 8 << 10)).await.unwrap();
        data[128 * KIB..136 * KIB].fill(0);
        assert_same(&read(&disk, 0, MIB).await, &data);
        for (at, len) in [(0, MIB), (1, MIB - 2), (61 * KIB, 512), (600 * KIB + 7, 100 * KIB)] {
            assert_same(&on_ring(&disk, at, len).await.unwrap(), &data[at..at + len]);
        }

        // A page that is partly in the log has to be put together.
        write(&disk, 16 * KIB + 512, &[7; 512]).await;
        assert_eq!(on_ring(&disk, 16 * KIB, 4 * KIB).await, None);
        assert_eq!(on_ring(&disk, 16 * KIB + 512, 512).await, Some(vec![7; 512]));
    });
}

#[test]
fn ring_serves_no_corrupt_page() {
    simulate(1, async |world| {
        let (node, data) = (world.node().await, noise(1, 64 * KIB));
        let disk = node.create("d", MIB as u64).await;
        write(&disk, 0, &data).await;
        assert_eq!(on_ring(&disk, 0, data.len()).await, Some(data.clone()));
        node.ssd.damage("/log.", |bytes| bytes[40 * KIB] ^= 1);
        assert_eq!(on_ring(&disk, 0, data.len()).await, None);
    });
}

#[test]
fn ring_serves_nothing_from_a_line_that_another_disk_has_taken_meanwhile() {
    simulate(1, async |world| {
        let (own, other) = (pages_with_one_crc(0..16), pages_with_one_crc(16..2064));
        stored_disk(&world, "own", &own).await;
        stored_disk(&world, "other", &other).await;
        let node = world.node_with(Options { cache_bytes: 2 << 20, ..Default::default() }).await;
        let (disk, neighbour) = (node.attach("own").await, node.attach("other").await);
        set(&neighbour, "seq-cutoff", "never").await;
        read(&disk, 0, own.len()).await;
        assert_eq!(on_ring(&disk, 0, own.len()).await, Some(own.clone()));
        let evict = async {
            for at in (0..other.len()).step_by(64 * KIB) {
                read(&neighbour, at, 64 * KIB).await;
            }
        };
        let slow = read_on_ring(&*disk, 0, own.len(), seconds(600));
        assert_eq!(tokio::join!(biased; slow, evict).0, None);
    });
}

#[test]
fn segment_is_not_used_again_while_a_ring_reads_it() {
    simulate(1, async |world| {
        let node =
            world.node_with(Options { log_limit_bytes: 4 << 20, ..Default::default() }).await;
        let (disk, old) = (node.create("d", MIB as u64).await, pages_with_one_crc(0..16));
        write(&disk, 0, &old).await;
        let overwrite = async {
            for round in 1..200 {
                write(&disk, 0, &pages_with_one_crc(16 * round..16 * (round + 1))).await;
            }
        };
        let slow = read_on_ring(&*disk, 0, old.len(), seconds(30));
        assert_same(&tokio::join!(biased; slow, overwrite).0.unwrap(), &old);
    });
}
