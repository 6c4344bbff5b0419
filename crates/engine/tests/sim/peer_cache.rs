//! Frames from the caches of peers, also from dead, slow and wrong ones.

use futures::future::join_all;
use mica_engine::{Connection, Network};
use mica_format::frame::{Codec, FrameRef};
use mica_format::peer::{self, Opening, Reply};
use mica_format::supply::{Fill, PlainFrame, Query};
use mica_format::{Hash, ObjectId};
use mica_testkit::sim::{NetFaults, Options, simulate};
use mica_testkit::{KIB, MIB, assert_same, noise};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep};

use crate::*;

const SIZE: usize = 16 * MIB;

async fn peer(world: &World, options: Options) -> SimNode {
    let mut node = world.peer("a", options).await;
    // The new process has measured no latency but this one.
    node.bucket.set_faults(link(50_000_000));
    node.start().await;
    sleep(seconds(1)).await;
    node
}

/// Returns a node that has written the disk `d` and detached it, and the disk's bytes.
async fn last_owner(world: &World, options: Options) -> (SimNode, Vec<u8>) {
    let (node, mut data) = (peer(world, options).await, noise(1, SIZE));
    let disk = node.create("d", SIZE as u64).await;
    write(&disk, 0, &data).await;
    disk.sync().await.unwrap();
    for at in (0..50).map(|step| step * 300 * KIB) {
        data[at..][..512].fill(7);
        write(&disk, at, &data[at..][..512]).await;
    }
    disk.detach(false).await.unwrap();
    (node, data)
}

fn scattered(count: usize) -> impl Iterator<Item = usize> {
    (0..count).map(|step| step * 37 % 256 * 64 * KIB + 4 * KIB)
}

async fn send(connection: &mut dyn Connection, message: &impl minicbor::Encode<()>) {
    let mut bytes = Vec::new();
    peer::encode(message, &mut bytes);
    let _ = connection.write_all(&bytes).await;
}

async fn receive<T: for<'a> minicbor::Decode<'a, ()>>(from: &mut dyn Connection) -> Option<T> {
    let mut bytes = vec![0; from.read_u32_le().await.ok()? as usize];
    from.read_exact(&mut bytes).await.ok()?;
    peer::decode(&bytes).ok()
}

/// Answers each query for frames with `lie` about the first, for as long as the caller listens.
async fn keep_lying(network: Arc<dyn Network>, lie: fn(FrameRef) -> Reply) {
    loop {
        let (_, mut connection) = network.accept().await;
        tokio::spawn(async move {
            receive::<Opening>(&mut *connection).await?;
            let Query::Frames { frames, .. } = receive(&mut *connection).await? else {
                return None;
            };
            for _ in 0..1000 {
                send(&mut *connection, &lie(frames[0])).await;
                sleep(Duration::from_millis(1)).await;
            }
            Some(())
        });
    }
}

fn one_frame(id: Hash, pages: Vec<u8>) -> Reply {
    Reply::Frames(vec![PlainFrame { id, pages: pages.into() }])
}

#[test]
fn last_owner_supplies_all_that_it_wrote_whatever_the_size_of_its_lines() {
    // The second store is encrypted.
    for (seed, line_bytes) in [(1, 64 << 10), (4, 4 << 10)] {
        simulate(seed, async |world| {
            let (old, data) =
                last_owner(&world, Options { line_bytes, ..Options::default() }).await;
            let new = peer(&world, Options::default()).await;
            let disk = new.attach("d").await;
            read_pages(&disk, &data, scattered(40)).await;
            assert_same(&read(&disk, 0, SIZE).await, &data);
            assert_eq!(downloads(&new), (0, 0));
            let [sent, received] = [&old, &new].map(|node| node.engine().peer_traffic());
            assert!(received.received_bytes >= SIZE as u64 && received.failures == 0);
            assert_eq!(sent.sent_bytes, received.received_bytes);
        });
    }
}

#[test]
fn cache_follows_an_attach_a_takeover_and_a_move_in_the_background() {
    simulate(1, async |world| {
        let (mut first, mut data) = last_owner(&world, Options::default()).await;
        let mut second = peer(&world, Options::default()).await;
        let disk = resume(&second, "d", false).await;
        sleep(seconds(5)).await;
        first.vanish();
        assert_same(&read(&disk, 0, SIZE).await, &data);
        assert_eq!(downloads(&second), (0, 0));

        // A move copies once while the owner runs, and what is new after the hand-over.
        let mut third = peer(&world, Options::default()).await;
        let moved = third.engine().attach_incoming(&name("d"), Default::default()).await.unwrap();
        sleep(seconds(5)).await;
        let received = || third.engine().peer_traffic().received_bytes as usize;
        assert!(received() >= SIZE);
        data[..MIB].copy_from_slice(&noise(2, MIB));
        write(&moved, 0, &data[..MIB]).await;
        disk.sync().await.unwrap();
        disk.detach(false).await.unwrap();
        sleep(seconds(5)).await;
        second.vanish();
        assert_same(&read(&moved, 0, SIZE).await, &data);
        assert!(downloads(&third) == (0, 0) && received() < SIZE + 2 * MIB);

        let fourth = peer(&world, Options::default()).await;
        let disk = resume(&fourth, "d", true).await;
        sleep(seconds(5)).await;
        third.vanish();
        assert_same(&read(&disk, 0, SIZE).await, &data);
        assert_eq!(downloads(&fourth), (0, 0));
    });
}

#[test]
fn small_cache_inherits_the_recent_reads_and_the_store_has_what_the_peer_lacks() {
    simulate(1, async |world| {
        let (mut old, data) = last_owner(&world, Options::default()).await;
        let disk = old.attach("d").await;
        read_pages(&disk, &data, scattered(40)).await;
        disk.detach(false).await.unwrap();
        let small = peer(&world, Options { cache_bytes: 4 << 20, ..Options::default() }).await;
        let disk = resume(&small, "d", false).await;
        sleep(seconds(5)).await;
        old.kill();
        read_pages(&disk, &data, scattered(40)).await;
        assert_eq!(downloads(&small), (0, 0));
        disk.detach(false).await.unwrap();

        let new = peer(&world, Options::default()).await;
        let disk = resume(&new, "d", false).await;
        sleep(seconds(5)).await;
        assert_eq!(downloads(&new), (0, 0));
        assert_same(&read(&disk, 0, SIZE).await, &data);
        assert!((12 * MIB..15 * MIB).contains(&downloads(&new).1));
    });
}

#[test]
fn dead_slow_or_wrong_peer_costs_little_time_and_no_data() {
    // Returns how long the reads took together, and the longest.
    let time_with = |fault: &str| {
        simulate(1, async |world| {
            let (mut old, data) = last_owner(&world, Options::default()).await;
            let new = match fault {
                "no peers" => world.node().await,
                _ => peer(&world, Options::default()).await,
            };
            new.bucket.set_faults(link(1_000_000));
            let delay =
                |latency_ms| world.net.set_faults(NetFaults { latency_ms, ..Default::default() });
            let mut lie = |lie| drop(tokio::spawn(keep_lying(old.replace_process(), lie)));
            match fault {
                "other bytes" => lie(|it| one_frame(it.id, vec![1; usize::from(it.pages) * 4096])),
                "no bytes" => lie(|it| one_frame(it.id, Vec::new())),
                "another frame" => {
                    lie(|_| one_frame(Codec::default().hash(&[1; 4096]), vec![1; 4096]))
                }
                "no frames" => lie(|_| Reply::Frames(Vec::new())),
                "stalls" => lie(|_| Reply::Working),
                "killed" => old.kill(),
                "silent" => old.vanish(),
                "very slow" => delay(500),
                "slow" => delay(45),
                "cold and slow" => {
                    old.cache().prune();
                    delay(22);
                }
                "resets" => {
                    world.net.set_faults(NetFaults { reset_percent: 30, ..Default::default() })
                }
                _ => {}
            }
            let (disk, began, mut longest) =
                (new.attach("d").await, Instant::now(), Duration::ZERO);
            for at in scattered(100) {
                let began = Instant::now();
                read_pages(&disk, &data, [at]).await;
                longest = longest.max(began.elapsed());
            }
            (began.elapsed(), longest, new.engine().peer_traffic().failures)
        })
    };
    let (alone, longest_alone, _) = time_with("no peers");
    for fault in ["other bytes", "no bytes", "another frame", "no frames", "stalls"] {
        let (took, _, failures) = time_with(fault);
        assert!(took < alone.mul_f64(1.05) && failures == 1, "{fault}: {took:?} for {alone:?}");
    }
    for fault in ["killed", "silent", "very slow", "slow", "cold and slow", "resets"] {
        let (took, longest, _) = time_with(fault);
        assert!(took < alone.mul_f64(1.5), "{fault}: {took:?} for {alone:?}");
        assert!(longest < 2 * longest_alone, "{fault}: {longest:?} for {longest_alone:?}");
    }
}

#[test]
fn peer_serves_reads_while_the_store_is_down_and_verify_still_finds_damage() {
    simulate(1, async |world| {
        let (_old, data) = last_owner(&world, Options::default()).await;
        let new = peer(&world, Options::default()).await;
        let disk = new.attach("d").await;
        flip_a_bit(&world, &world.bucket.keys("chunks/")[0], 100);
        new.bucket.set_faults(hung());
        world.net.set_faults(NetFaults { latency_ms: 1, ..Default::default() });
        assert_same(&read(&disk, 0, SIZE).await, &data);
        new.bucket.set_faults(Faults::default());
        let mut verifier = Verifier::new(new.engine().store(), true);
        assert!(!verifier.check(&Subject::disk(&name("d"))).await.unwrap().is_empty());
    });
}

/// Boots a fork of `s` on each node at once, and returns the bytes downloaded and the time.
async fn boot(world: &World, nodes: &[SimNode], data: &[u8]) -> (usize, Duration) {
    let mut disks = Vec::new();
    for node in nodes {
        let (disk, source) =
            (format!("vm-{}", world.dice.below(1 << 60)), Source::Snapshot(name("s")));
        node.engine().create_disk(&name(&disk), &source, &Default::default()).await.unwrap();
        disks.push(disk);
        downloads(node);
    }
    let began = Instant::now();
    let boots = nodes.iter().zip(&disks).map(async |(node, disk)| {
        let disk = resume(node, disk, false).await;
        read_pages(&disk, data, scattered(120)).await;
        disk
    });
    let (disks, took) = (join_all(boots).await, began.elapsed());
    sleep(seconds(3)).await;
    let bytes = nodes.iter().map(|node| downloads(node).1).sum();
    for disk in disks {
        disk.detach(false).await.unwrap();
    }
    (bytes, took)
}

async fn forget(world: &World, nodes: Vec<SimNode>) {
    for mut node in nodes {
        node.kill();
        world.store().forget_node(node.holder.node).await.unwrap();
    }
}

#[test]
fn five_cold_nodes_download_an_image_about_once() {
    for (rate, has_profile) in
        [(50_000_000, false), (50_000_000, true), (2_000_000, false), (2_000_000, true)]
    {
        simulate(1, async |world| {
            let data = noise(1, SIZE);
            import(&world.node().await, "s", &data, None).await;
            if has_profile {
                boot(&world, &[world.node().await], &data).await;
            }
            let mut costs = Vec::new();
            for count in [1, 5] {
                let mut nodes = Vec::new();
                for _ in 0..count {
                    nodes.push(peer(&world, Options::default()).await);
                }
                nodes.iter().for_each(|node| {
                    node.bucket.set_faults(Faults { streams: true, ..link(rate) })
                });
                costs.push(boot(&world, &nodes, &data).await);
                forget(&world, nodes).await;
                for key in world.bucket.keys("profiles/").iter().filter(|_| !has_profile) {
                    world.bucket.tamper(key, None);
                }
            }
            let (one, five) = (costs[0], costs[1]);
            assert!(
                five.0 < one.0 * 3 / 2 && five.1 < one.1 * 3 / 2,
                "{rate}, {has_profile}: {costs:?}"
            );
        });
    }
}

#[test]
fn boot_beside_a_warm_peer_downloads_nothing_and_beside_a_lost_one_takes_little_longer() {
    // The seeds make either node the image's home.
    for seed in 1..=4 {
        simulate(seed, async |world| {
            let data = noise(1, SIZE);
            import(&world.node().await, "s", &data, None).await;
            let mut warm = [peer(&world, Options::default()).await];
            boot(&world, &warm, &data).await;
            let lone = [world.node().await];
            lone[0].bucket.set_faults(link(50_000_000));
            let (_, alone) = boot(&world, &lone, &data).await;

            let cold = vec![peer(&world, Options::default()).await];
            let (bytes, took) = boot(&world, &cold, &data).await;
            // It still reads the profile's index.
            assert!(bytes < 16 * KIB && took < alone, "{bytes} bytes in {took:?}, for {alone:?}");
            forget(&world, cold).await;

            warm[0].vanish();
            let (_, took) = boot(&world, &[peer(&world, Options::default()).await], &data).await;
            assert!(took < alone + Duration::from_millis(300), "{took:?} for {alone:?}");
        });
    }
}

#[test]
fn wrong_caller_neither_fails_a_read_nor_marks_a_chunk_as_damaged() {
    simulate(1, async |world| {
        let data = noise(1, SIZE);
        stored_disk(&world, "d", &data).await;
        let (node, mut caller) =
            (peer(&world, Options::default()).await, peer(&world, Options::default()).await);
        let (network, store) = (caller.replace_process(), world.store().open().await.unwrap().id);
        let ask = async |frames| {
            let mut connection = network.connect(&node.address(), &[]).await.unwrap();
            send(&mut *connection, &Opening { store, request: peer::Request::Supply }).await;
            send(&mut *connection, &Query::Frames { frames, fill: Some(Fill::Objects) }).await;
            receive::<Reply>(&mut *connection).await
        };
        let disk = node.attach("d").await;
        read_pages(&disk, &data, [SIZE - 4096]).await;
        let object = ObjectId::from_key(&world.bucket.keys("chunks/")[0]).unwrap();
        let id = Codec::default().hash(&data[..64 * KIB]);
        let misplaced = FrameRef { id, pages: 16, object, offset: 5, len: 1000 };
        let reading = async {
            sleep(Duration::from_millis(10)).await;
            read_pages(&disk, &data, [0]).await;
        };
        let (reply, ()) = tokio::join!(biased; ask(vec![misplaced]), reading);
        assert!(matches!(reply, Some(Reply::Supplied { .. })), "{reply:?}");
        assert_eq!(world.bucket.keys("gc/"), [""; 0]);
        for frames in [vec![misplaced; 257], vec![FrameRef { pages: 200, ..misplaced }]] {
            assert!(matches!(ask(frames).await, Some(Reply::Refused(_))));
        }
    });
}
