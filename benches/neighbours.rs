//! What a disk feels of other work on its node, and how well its limits hold. All over NBD.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::time::Duration;

use mica_testkit::real::measure::{Fio, fill, interleave, is_wanted, titles};
use mica_testkit::real::{Node, S3Server};

const QUIET: &str = "--rw=randread --bs=4k --size=256m";

fn beside_a_flood(node: &Node, quiet: &str) {
    fill(&mut node.attach("noisy --create --size 1G"), 1, 1024);
    let noisy = node.uri("noisy");
    titles(&["p99 of 4K reads in µs, beside", "alone", "beside it", "times"]);
    for (name, flood) in [
        (
            "4K random reads, 4 connections at depth 32",
            "--rw=randread --bs=4k --iodepth=32 --numjobs=4",
        ),
        ("1M reads at depth 8", "--rw=read --bs=1m --iodepth=8"),
        ("4K random writes at depth 32", "--rw=randwrite --bs=4k --iodepth=32"),
        ("1M writes at depth 8", "--rw=write --bs=1m --iodepth=8"),
    ] {
        let [alone, beside] = interleave([false, true], |&is_flooded| {
            let _flood =
                is_flooded.then(|| Fio::start(&noisy, &format!("{flood} --size=1g --nice=19")));
            std::thread::sleep(Duration::from_millis(500));
            Fio::run(quiet, QUIET).p99_us()
        });
        println!("| {name} | {alone} | {beside} | {:.1} |", beside.median / alone.median);
    }
    node.run("disk detach noisy --discard -y");
}

fn during_a_checkpoint(node: &Node) {
    let (mut client, mut seed) = (node.attach("saving --create --size 2G"), 1);
    let uri = node.uri("saving");
    titles(&["p99 of 4K writes in µs", "idle", "while a checkpoint uploads", "times"]);
    for depth in [1, 8] {
        let [idle, busy] = interleave([false, true], |&is_saving| {
            seed += 1;
            fill(&mut client, seed, if is_saving { 1024 } else { 0 });
            node.sh("sync -f .");
            let p99_us = std::thread::scope(|scope| {
                let checkpoint = is_saving.then(|| scope.spawn(|| node.run("disk sync saving")));
                let p99_us = Fio::run(
                    &uri,
                    &format!("--rw=randwrite --bs=4k --offset=1g --size=64m --iodepth={depth}"),
                )
                .p99_us();
                assert!(
                    checkpoint.is_none_or(|it| !it.is_finished()),
                    "the checkpoint was too short"
                );
                p99_us
            });
            node.run("disk sync saving");
            p99_us
        });
        println!("| depth {depth} | {idle} | {busy} | {:.1} |", busy.median / idle.median);
        node.run("gc --grace 0 --keep 0");
    }
}

fn under_limits(node: &Node, uri: &str) {
    titles(&["limit", "requests a second", "percent of it"]);
    for (limit, job, allowed) in [
        ("iops=500", "--rw=randread --bs=4k --iodepth=1", 500.0),
        ("iops=10000", "--rw=randwrite --bs=4k --iodepth=32", 10_000.0),
        ("bandwidth=100M", "--rw=read --bs=1m --iodepth=8", 100.0),
    ] {
        node.run(&format!("disk set quiet iops= bandwidth= {limit}"));
        let [rate] = interleave([job], |job| Fio::run(uri, &format!("{job} --size=256m")).iops());
        println!("| `{limit}`, `{job}` | {rate} | {:.0} |", 100.0 * rate.median / allowed);
    }
}

fn main() {
    let server = S3Server::minio();
    server.give_way();
    let node = Node::new(env!("CARGO_BIN_EXE_mica"), &server.access());
    node.run("store init");
    node.run("service start --checkpoint-interval 1h");
    fill(&mut node.attach("quiet --create --size 256M"), 0, 256);
    node.run("disk sync quiet");
    let quiet = node.uri("quiet");
    // Data enters the page cache when it is read a second time.
    (0..2).for_each(|_| drop(Fio::run(&quiet, "--rw=read --bs=1m --time_based=0")));
    if is_wanted("flood") {
        beside_a_flood(&node, &quiet);
    }
    if is_wanted("checkpoint") {
        during_a_checkpoint(&node);
    }
    if is_wanted("limits") {
        under_limits(&node, &quiet);
    }
}
