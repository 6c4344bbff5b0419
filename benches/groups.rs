//! How long a group snapshot holds up the writers on two mounted disks that have 1 GiB unsaved, with
//! MinIO 30 ms away. The peer is `fsfreeze` of both filesystems, followed at once by their thaw.
//!
//! `cargo bench --bench groups`, as root.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mica_testkit::real::measure::{Spread, setting, titles};
use mica_testkit::real::{Node, Proxy, S3Server, wait_until};
use mica_testkit::{MIB, noise};

const DISKS: [&str; 2] = ["data", "wal"];

/// Returns the milliseconds of the slowest write to either filesystem while `work` runs. The writes are
/// not flushed, so only a freeze holds them up.
fn longest_pause(node: &Node, work: impl FnOnce()) -> f64 {
    let is_over = AtomicBool::new(false);
    let write = |disk: &str| {
        let (file, mut longest) =
            (File::create(node.path(&format!("{disk}/probe"))).unwrap(), Duration::ZERO);
        while !is_over.load(Relaxed) {
            let began = Instant::now();
            file.write_all_at(&[1; 4096], 0).unwrap();
            longest = longest.max(began.elapsed());
            std::thread::sleep(Duration::from_millis(1));
        }
        longest
    };
    std::thread::scope(|scope| {
        let writers = DISKS.map(|disk| scope.spawn(move || write(disk)));
        std::thread::sleep(Duration::from_millis(100));
        work();
        is_over.store(true, Relaxed);
        writers.map(|it| it.join().unwrap()).into_iter().max().unwrap().as_secs_f64() * 1e3
    })
}

fn fill(node: &Node, seed: u64) {
    for disk in DISKS {
        node.sh(&format!("mountpoint {disk}"));
        let (file, mut data) =
            (File::create(node.path(&format!("{disk}/file"))).unwrap(), noise(seed, MIB));
        for mib in 0..512u64 {
            // No two chunks are equal, so all of them are uploaded.
            data[..8].copy_from_slice(&(mib << 8 | disk.len() as u64).to_le_bytes());
            file.write_all_at(&data, mib << 20).unwrap();
        }
        file.sync_all().unwrap();
    }
}

fn main() {
    let server = S3Server::minio();
    server.give_way();
    let proxy = Proxy::new(&server);
    let node = Node::new(env!("CARGO_BIN_EXE_mica"), &proxy.access);
    node.run("store init");
    node.run("service start --checkpoint-interval 1h --log-limit 8G");
    for disk in DISKS {
        node.run(&format!("disk create {disk} --size 4G"));
        node.run(&format!("disk mount {disk} {disk}"));
    }
    node.run("group create g data wal");
    proxy.slow_down(Duration::from_millis(30), 200e6);

    let mut pauses: [Vec<f64>; 3] = Default::default();
    for round in 0..setting("ROUNDS", 3) {
        fill(&node, round);
        let by_hand =
            "fsfreeze -f data & fsfreeze -f wal; wait; fsfreeze -u data & fsfreeze -u wal; wait";
        pauses[0].push(longest_pause(&node, || drop(node.sh(by_hand))));
        pauses[1].push(longest_pause(&node, || drop(node.run("group snapshot g quick --no-wait"))));
        for disk in DISKS {
            node.try_run(&format!("snapshot delete quick.{disk} -y"));
        }
        wait_until("their uploads have ended", || {
            node.run("status")["unsaved_snapshots"] == serde_json::json!([])
        });
        pauses[2]
            .push(longest_pause(&node, || drop(node.run(&format!("group snapshot g s{round}")))));
    }
    titles(&["With 1 GiB unsaved", "Longest pause, ms", "Beyond the freeze, ms"]);
    let spreads = pauses.map(Spread::of);
    let rows = ["`fsfreeze` and thaw", "`group snapshot --no-wait`", "`group snapshot`"];
    for (row, spread) in rows.iter().zip(spreads) {
        println!("| {row} | {spread} | {:.0} |", spread.median - spreads[0].median);
    }
}
