//! A cold scan of a disk when it is new, and after many checkpoints have overwritten it at random.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::time::{Duration, Instant};

use mica_testkit::real::measure::{Spread, fill, setting, titles};
use mica_testkit::real::{Node, Proxy, S3Server};
use mica_testkit::{MIB, noise};

const MICA: &str = env!("CARGO_BIN_EXE_mica");

/// Reads the whole disk on new nodes, and prints a row.
fn scan(proxy: &Proxy, title: &str) {
    let (mut seconds, mut gets, mut mib) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..setting("ROUNDS", 3) {
        let node = Node::new(MICA, &proxy.access);
        let mut client = node.attach("d --read-only");
        proxy.take();
        let began = Instant::now();
        (0..client.size).step_by(MIB).for_each(|at| drop(client.read(at, MIB)));
        seconds.push(began.elapsed().as_secs_f64());
        let seen = proxy.take();
        gets.push(seen.iter().filter(|it| it.line.starts_with("GET")).count() as f64);
        mib.push(seen.iter().map(|it| it.received_bytes as f64).sum::<f64>() / MIB as f64);
    }
    let [seconds, gets, mib] = [seconds, gets, mib].map(Spread::of);
    println!("| {title} | {seconds} | {gets} | {mib} |");
}

fn main() {
    let (disk_mib, checkpoints) = (setting("DISK_MIB", 1024), setting("CHECKPOINTS", 50));
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    proxy.slow_down(Duration::from_millis(30), setting("LINK_MB", 100) as f64 * 1e6);
    let writer = Node::new(MICA, &server.access());
    writer.run("store init");
    let mut client = writer.attach(&format!("d --create --size {disk_mib}M"));
    fill(&mut client, 1, disk_mib as usize);
    writer.run("disk sync d");
    titles(&[&format!("a cold scan of {disk_mib} MiB"), "seconds", "GETs", "MiB"]);
    scan(&proxy, "new");

    let (pages, mut random) = (disk_mib * 256, fastrand::Rng::with_seed(1));
    let before = writer.store_total(&["put"], "bytes");
    for _ in 0..checkpoints {
        for _ in 0..pages / 100 {
            client.write(random.u64(..pages) * 4096, &noise(random.u64(..), 4096));
        }
        writer.run("disk sync d");
    }
    let uploaded = writer.store_total(&["put"], "bytes") - before;
    writer.run("disk detach d");
    scan(&proxy, &format!("after {checkpoints} checkpoints that each overwrote 1%"));
    let written = checkpoints * (pages / 100) * 4096;
    println!(
        "\nThose checkpoints uploaded {:.2} times what was written.",
        uploaded as f64 / written as f64
    );
}
