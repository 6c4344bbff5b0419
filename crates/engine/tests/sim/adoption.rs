//! Committed data that stays in the log's files, which the cache adopts.

use mica_engine::WarmOptions;
use mica_testkit::sim::{Options, simulate};
use mica_testkit::{KIB, MIB, assert_same, noise};
use tokio::time::{sleep, timeout};

use crate::*;

const CACHE: usize = 16 * MIB;
const PAGE: usize = 4096;

/// Its segments have 1 MiB.
async fn small_node(world: &World, line_bytes: u64) -> SimNode {
    let (cache_bytes, log_limit_bytes) = (CACHE as u64, 16 << 20);
    world
        .node_with(Options { cache_bytes, log_limit_bytes, line_bytes, ..Options::default() })
        .await
}

/// Commits after every 4 MiB. Each offset gets its own data.
async fn fill(disk: &Disk, mibs: std::ops::Range<usize>) {
    for mib in mibs.clone() {
        write(disk, mib * MIB, &noise(mib as u64, MIB)).await;
        if mib % 4 == 3 || mib + 1 == mibs.end {
            disk.sync().await.unwrap();
        }
    }
}

/// Checks what `fill` wrote, and returns whether that needed no download.
async fn is_local(node: &SimNode, disk: &Disk, mibs: std::ops::Range<usize>) -> bool {
    downloads(node);
    for mib in mibs {
        assert_same(&read(disk, mib * MIB, MIB).await, &noise(mib as u64, MIB));
    }
    downloads(node).0 == 0
}

fn adopted_bytes(node: &SimNode) -> usize {
    node.ssd.used_bytes("/cache/segments/")
}

#[test]
fn long_writes_reach_the_ssd_once_while_the_cache_grows_and_when_it_is_full() {
    // Each line has a record, which counts for more beside a small one.
    for (line_bytes, most) in [(65536, 1.15), (4096, 1.25)] {
        simulate(1, async |world| {
            let node = small_node(&world, line_bytes).await;
            let disk = node.create("d", GIB).await;
            for mibs in [0..12, 12..48] {
                node.ssd.take_written_bytes();
                fill(&disk, mibs.clone()).await;
                let ratio = node.ssd.take_written_bytes() as f64 / (mibs.len() * MIB) as f64;
                println!("long writes, lines of {line_bytes}: {ratio:.3}");
                assert!(ratio <= most, "{ratio}");
                assert!(node.ssd.used_bytes("/cache/") <= CACHE);
            }
            assert!(is_local(&node, &disk, 38..48).await);
        });
    }
}

#[test]
fn flushed_pages_cost_their_entries_and_little_more_in_a_full_cache() {
    const PER_COMMIT: usize = 3300;
    simulate(1, async |world| {
        let options =
            Options { cache_bytes: 64 << 20, log_limit_bytes: 64 << 20, ..Options::default() };
        let node = world.node_with(options).await;
        let disk = node.create("d", GIB).await;
        let offset = |count: usize| count * 7919 % (1 << 18) * PAGE;
        let commits = async |commits: std::ops::Range<usize>| {
            for commit in commits {
                for count in commit * PER_COMMIT..(commit + 1) * PER_COMMIT {
                    write(&disk, offset(count), &noise(count as u64, PAGE)).await;
                    flush(&disk).await.unwrap();
                }
                disk.sync().await.unwrap();
                println!("commit {commit}: {} bytes adopted", adopted_bytes(&node));
            }
        };
        commits(0..10).await;
        node.ssd.take_written_bytes();
        commits(10..14).await;
        let ratio = node.ssd.take_written_bytes() as f64 / (4 * PER_COMMIT * PAGE) as f64;
        println!("flushed pages: {ratio:.3}");
        assert!(ratio <= 2.2, "{ratio}");
        downloads(&node);
        for count in 13 * PER_COMMIT..14 * PER_COMMIT {
            assert_same(&read(&disk, offset(count), PAGE).await, &noise(count as u64, PAGE));
        }
        assert_eq!(downloads(&node).0, 0);
    });
}

#[test]
fn frames_with_pages_in_sparse_segments_and_partly_written_pages_are_cached_too() {
    simulate(1, async |world| {
        let (mut node, mut data) = (small_node(&world, 16384).await, vec![0; 4 * MIB]);
        let disk = node.create("d", GIB).await;
        // The last writes replace most of the first segment, and each frame has pages in all.
        for count in 0..1224 {
            let at = count as usize * 389 % 1024 * PAGE;
            let new = match count {
                700 => vec![0; PAGE],
                800 => noise(count, 512),
                _ => noise(count, PAGE),
            };
            data[at..][..new.len()].copy_from_slice(&new);
            write(&disk, at, &new).await;
        }
        disk.sync().await.unwrap();
        assert!(adopted_bytes(&node) > 3 * MIB);
        node.start().await;
        node.bucket.set_faults(down());
        assert_same(&read(&node.disk("d"), 0, data.len()).await, &data);
    });
}

#[test]
fn adopted_data_outlasts_a_detach_and_a_restart_and_serves_forks() {
    simulate(1, async |world| {
        let mut node = small_node(&world, 65536).await;
        let disk = node.create("d", GIB).await;
        fill(&disk, 0..8).await;
        assert!(adopted_bytes(&node) >= 7 * MIB && node.cache().usage().used_bytes >= 8 << 20);
        node.engine().create_snapshot(&name("d"), &name("s"), false).await.unwrap();
        disk.detach(false).await.unwrap();
        node.start().await;
        assert!(is_local(&node, &*fork(&node, "s", "f", 0).await, 0..8).await);
        node.cache().prune();
        assert_eq!(node.ssd.used_bytes("/cache/"), 0);
    });
}

#[test]
fn cache_on_another_filesystem_and_other_classes_get_copies() {
    for (has_links, classes) in [(false, ""), (true, "1,io_direction:write,1,1")] {
        simulate(1, async |world| {
            let node = small_node(&world, 65536).await;
            node.ssd.set_has_links(has_links);
            node.load_classes(classes);
            let disk = node.create("d", GIB).await;
            fill(&disk, 0..8).await;
            assert!(adopted_bytes(&node) == 0 && is_local(&node, &disk, 0..8).await);
        });
    }
}

#[test]
fn segments_keep_to_the_share_of_their_class_and_out_of_a_cache_that_wants_no_writes() {
    for (classes, mode, most) in [("0,unclassified,1,0.25", "wb", CACHE / 4), ("", "wi", 0)] {
        simulate(1, async |world| {
            let node = small_node(&world, 65536).await;
            node.load_classes(classes);
            let disk = node.create("d", GIB).await;
            set(&disk, "mode", mode).await;
            fill(&disk, 0..12).await;
            assert!((most / 2..=most).contains(&adopted_bytes(&node)));
        });
    }
}

#[test]
fn lines_that_are_pinned_or_were_read_outlast_their_segment() {
    simulate(1, async |world| {
        let mut node = small_node(&world, 65536).await;
        let (pinned, disk) = (node.create("p", GIB).await, node.create("d", GIB).await);
        fill(&pinned, 100..104).await;
        let options = WarmOptions { pin: true, profile: false };
        node.engine().warm(&Subject::disk(&name("p")), options, &|_| ()).await.unwrap();
        drop((pinned, disk));
        // The restart forgets which lines were read.
        node.start().await;
        let (pinned, disk) = (node.disk("p"), node.disk("d"));
        fill(&disk, 0..4).await;
        read(&disk, MIB + 256 * KIB, 256 * KIB).await;
        fill(&disk, 4..16).await;
        // This brings the new commit's map into memory.
        read(&disk, 15 * MIB, PAGE).await;
        let is_cached = |at: usize| disk.try_read(at as u64, &mut [0; 256 * KIB]);
        assert!(is_cached(MIB + 256 * KIB));
        assert!(!is_cached(MIB + 512 * KIB));
        fill(&disk, 16..60).await;
        assert!(is_local(&node, &pinned, 100..104).await);
    });
}

#[test]
fn segments_and_ordinary_lines_evict_each_other_by_age() {
    simulate(1, async |world| {
        let writer = world.node().await;
        let stored = writer.create("stored", GIB).await;
        fill(&stored, 100..124).await;
        stored.detach(false).await.unwrap();
        let node = small_node(&world, 65536).await;
        let (stored, disk) = (node.attach("stored").await, node.create("d", GIB).await);
        set(&stored, "seq-cutoff", "never").await;
        fill(&disk, 0..12).await;
        is_local(&node, &stored, 100..124).await;
        assert!(adopted_bytes(&node) == 0 && node.ssd.used_bytes("/cache/") <= CACHE);
        sleep(seconds(1)).await;
        is_local(&node, &stored, 123..124).await;
        for mib in (12..36).step_by(4) {
            fill(&disk, mib..mib + 4).await;
            assert!(is_local(&node, &stored, 123..124).await);
        }
        assert!(adopted_bytes(&node) > 12 * MIB && node.ssd.used_bytes("/cache/") <= CACHE);
    });
}

#[test]
fn one_commit_does_not_copy_a_whole_cache_that_was_read() {
    simulate(1, async |world| {
        let node = small_node(&world, 65536).await;
        let disk = node.create("d", GIB).await;
        fill(&disk, 0..15).await;
        is_local(&node, &disk, 0..15).await;
        node.ssd.take_written_bytes();
        fill(&disk, 16..18).await;
        assert!(node.ssd.take_written_bytes() < 12 * MIB);
    });
}

#[test]
fn segments_give_way_to_unsaved_writes_on_a_full_filesystem() {
    simulate(1, async |world| {
        let node = small_node(&world, 65536).await;
        let disk = node.create("d", GIB).await;
        fill(&disk, 0..12).await;
        node.ssd.set_capacity(node.ssd.used_bytes(""));
        node.bucket.set_faults(down());
        let data = noise(99, 10 * MIB);
        timeout(seconds(60), write(&disk, 100 * MIB, &data)).await.unwrap();
    });
}

/// Few random histories write enough for files to go round between the logs and the cache.
#[test]
fn crash_at_any_step_of_adopting_and_recycling_loses_no_flushed_write() {
    const PIECE: usize = 40 * KIB;
    let options =
        Options { cache_bytes: 600 << 10, log_limit_bytes: 1 << 20, ..Options::default() };
    for seed in 0..150 {
        simulate(seed, async |world| {
            let (mut node, dice) = (world.node_with(options).await, &world.dice);
            node.create("a", GIB).await;
            node.create("b", GIB).await;
            // Each piece is written once, so it has either its data or zeros.
            let (mut flushed, mut pieces) = (Vec::new(), 0..);
            for _ in 0..4 {
                node.ssd.crash_after(Some(dice.below(700)));
                let work = async {
                    for piece in pieces.by_ref() {
                        let name = dice.pick(&["a", "b"]);
                        let (disk, data) = (node.disk(name), noise(piece as u64, PIECE));
                        let written =
                            apply(&disk, Change::write((piece * PIECE) as u64, &data)).await;
                        if written.is_ok() && flush(&disk).await.is_ok() && node.is_alive() {
                            flushed.push((name, piece));
                        }
                        if !node.is_alive() || (dice.percent(25) && disk.sync().await.is_err()) {
                            return;
                        }
                    }
                };
                let _ = timeout(seconds(5), work).await;
                node.ssd.crash_after(None);
                if dice.percent(70) {
                    node.cut_power();
                }
                node.start().await;
                for &(name, piece) in flushed.iter().rev().take(30) {
                    let found = read(&node.disk(name), piece * PIECE, PIECE).await;
                    assert!(found == noise(piece as u64, PIECE), "seed {seed}, piece {piece}");
                }
            }
        });
    }
}

#[test]
fn file_that_has_another_name_is_never_written_again() {
    simulate(1, async |world| {
        let node = small_node(&world, 65536).await;
        let (disk, files) = (node.create("d", GIB).await, node.ssd.mount(&node.alive()));
        fill(&disk, 0..4).await;
        let folder = std::path::Path::new("/cache/segments");
        files.link(&folder.join(&files.list(folder).unwrap()[0]), "/cache/kept".as_ref()).unwrap();
        let contents = || files.open("/cache/kept".as_ref()).unwrap().read_start(u64::MAX).unwrap();
        let before = contents();
        fill(&disk, 4..32).await;
        assert!(contents() == before);
    });
}

#[test]
fn recycled_file_has_no_header() {
    simulate(1, async |world| {
        let node = small_node(&world, 65536).await;
        let disk = node.create("d", GIB).await;
        fill(&disk, 0..24).await;
        let mut without_header = 0;
        node.ssd.damage("/log.", |file| without_header += usize::from(file[..PAGE] == [0; PAGE]));
        assert!(without_header >= 3);
    });
}
