//! What finding and exporting changed blocks costs as the disk grows, and as the change does.
//!
//! `cargo bench --bench diff`. `DISK_MIB` sets the size of the smaller disk.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::process::Stdio;
use std::time::{Duration, Instant};

use mica_testkit::real::measure::{Spread, setting, titles};
use mica_testkit::real::{Node, Proxy, S3Server};
use mica_testkit::{KIB, MIB, noise};

const MICA: &str = env!("CARGO_BIN_EXE_mica");
/// A change is made of writes of this size, spread evenly over the disk.
const WRITE_BYTES: usize = 256 * KIB;

/// Makes a snapshot of a full disk. Its data compresses, but no two of its frames are equal.
fn full_snapshot(node: &Node, mib: u64) -> String {
    let name = format!("full-{mib}");
    let mut client = node.attach(&format!("{name} --create --size {mib}M"));
    for at in 0..mib {
        let samples = noise(mib << 32 | at, 16 * KIB);
        let frames: Vec<_> = samples.chunks(KIB).map(|sample| sample.repeat(64)).collect();
        client.write(at * MIB as u64, &frames.concat());
    }
    node.run(&format!("snapshot create {name} {name}"));
    name
}

fn changed_snapshot(node: &Node, base: &str, writes: u64) -> String {
    let name = format!("{base}-changed-{writes}");
    let mut client = node.attach(&format!("{name} --create --from-snapshot {base}"));
    let stride = client.size / writes / WRITE_BYTES as u64 * WRITE_BYTES as u64;
    (0..writes).for_each(|number| client.write(number * stride, &noise(number, WRITE_BYTES)));
    node.run(&format!("snapshot create {name} {name}"));
    let ranges = node.run(&format!("snapshot diff {base} {name}"));
    assert_eq!(ranges.as_array().unwrap().len() as u64, writes);
    name
}

/// Runs the command on a node with an empty cache. It returns the milliseconds, and the most
/// requests and downloaded KiB of any round.
fn measure_cold(proxy: &Proxy, line: &str) -> (Spread, usize, usize) {
    let (mut times, mut requests, mut bytes) = (Vec::new(), 0, 0);
    for _ in 0..setting("ROUNDS", 5) {
        let node = Node::new(MICA, &proxy.access);
        node.run("service start");
        proxy.take();
        let began = Instant::now();
        assert!(node.command(line).stdout(Stdio::null()).status().unwrap().success());
        times.push(began.elapsed().as_secs_f64() * 1e3);
        let seen = proxy.take();
        requests = requests.max(seen.len());
        bytes = bytes.max(seen.iter().map(|it| it.received_bytes).sum());
    }
    (Spread::of(times), requests, bytes / KIB)
}

fn main() {
    let (server, small_mib) = (S3Server::minio(), setting("DISK_MIB", 256));
    let (proxy, writer) = (Proxy::new(&server), Node::new(MICA, &server.access()));
    writer.run("store init");
    let [small, large] = [small_mib, 10 * small_mib].map(|mib| (mib, full_snapshot(&writer, mib)));
    let cases = [(&small, 4), (&large, 4), (&large, 40)]
        .map(|((mib, base), writes)| (mib, base, writes, changed_snapshot(&writer, base, writes)));
    drop(writer);
    proxy.slow_down(Duration::from_millis(30), 1e9);

    titles(&["Disk, change", "diff, ms", "requests", "KiB read", "overlay, ms", "full export, ms"]);
    for (mib, base, writes, changed) in cases {
        let (diff, requests, kib) =
            measure_cold(&proxy, &format!("snapshot diff {base} {changed}"));
        let [overlay, full] = [format!("--base {base}"), "--format qcow2".into()]
            .map(|option| measure_cold(&proxy, &format!("snapshot export {changed} - {option}")).0);
        let change_mib = writes as usize * WRITE_BYTES / MIB;
        println!(
            "| {mib} MiB, {change_mib} MiB | {diff} | {requests} | {kib} | {overlay} | {full} |"
        );
    }
}
