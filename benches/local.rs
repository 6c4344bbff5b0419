//! I/O on data in the page cache, against servers of a plain file with the same bytes.
//!
//! `cargo bench --bench local [-- WORD...]` runs the rows that hold one of the WORDs. The rows of
//! block devices need root. With `BASELINE=PATH`, that other build of mica replaces the peers.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use mica_testkit::real::job::{Job, Kind, Target, Until};
use mica_testkit::real::measure::{compare, fill, interleave, is_wanted, titles};
use mica_testkit::real::peer::{Caching, Peer, fill_file};
use mica_testkit::real::{Node, StoreAccess, is_root_or_skip};
use mica_testkit::{KIB, MIB};

const DISK_MIB: usize = 512;

/// Reads come first, since they measure data that was written in order.
fn jobs() -> impl Iterator<Item = Job> {
    let shapes = [(MIB, 1), (MIB, 8), (4 * KIB, 1), (4 * KIB, 8)];
    let plain = [Kind::Read, Kind::Write]
        .into_iter()
        .flat_map(move |kind| shapes.map(|(bytes, depth)| Job { kind, bytes, depth }));
    plain.chain([Job { kind: Kind::WriteAndFlush, bytes: 4 * KIB, depth: 1 }])
}

/// Short writes get no warm-up, since long ones would slow a peer down for them.
fn needs_warm_up(job: Job) -> bool {
    job.kind == Kind::Read || !job.is_random()
}

/// Two untimed passes bring back what the kernel has dropped from its page cache.
fn warm_up_and_run(job: Job, target: &Target) -> f64 {
    for _ in (0..2).filter(|_| needs_warm_up(job)) {
        Job { bytes: MIB, depth: 8, ..job }.run(target, 0..DISK_MIB, Until::End);
    }
    job.run(target, 0..DISK_MIB, Until::Time)
}

/// A node with the disk `bench`, which is full and detached.
fn node(binary: &str) -> Node {
    let node = Node::new(binary, &StoreAccess::default());
    fill(&mut node.attach(&format!("bench --create --size {DISK_MIB}M")), 0, DISK_MIB);
    node.run("disk detach bench");
    node
}

/// So that nobody's uploads or dirty pages fall into another's time.
fn settle(node: &Node) {
    node.run("disk sync bench");
    node.sh("sync -f .");
}

fn against_peers(frontend: &str, jobs: Vec<Job>) {
    let baseline = std::env::var("BASELINE").ok();
    let nodes: Vec<_> =
        [env!("CARGO_BIN_EXE_mica")].into_iter().chain(baseline.as_deref()).map(node).collect();
    let files = ["first.raw", "second.raw"].map(|name| nodes[0].path(name));
    let fill_files = || files.iter().for_each(|file| fill_file(file, DISK_MIB));
    fill_files();
    let peers = match frontend {
        _ if baseline.is_some() => Vec::new(),
        "NBD" => vec![Peer::nbdkit(&files[0]), Peer::qemu_nbd(&files[1], Caching::Buffered)],
        _ => vec![Peer::qemu_storage_daemon(&files[0], Caching::Buffered)],
    };
    let of_mica = ["mica", "baseline"].into_iter().zip(&nodes);
    let of_mica = of_mica.map(|(name, node)| (name, node.serve("bench", frontend)));
    let (names, targets): (Vec<_>, Vec<_>) =
        of_mica.chain(peers.iter().map(|peer| (&*peer.name, peer.target.clone()))).unzip();
    titles(&[&["requests a second"], &names[..], &["mica / the best other"]].concat());
    for job in jobs {
        if !needs_warm_up(job) {
            fill_files();
        }
        let row = compare(&targets, targets.len(), |target| {
            nodes.iter().for_each(settle);
            warm_up_and_run(job, target)
        });
        println!("| {} | {row} |", job.name(frontend));
    }
}

fn depths(frontends: Vec<&str>) {
    let node = node(env!("CARGO_BIN_EXE_mica"));
    titles(&["4K random writes a second", "depth 1", "depth 8", "8 / 1"]);
    for frontend in frontends {
        let target = node.serve("bench", frontend);
        let [shallow, deep] = interleave([1, 8], |&depth| {
            settle(&node);
            warm_up_and_run(Job { kind: Kind::Write, bytes: 4 * KIB, depth }, &target)
        });
        println!("| {frontend} | {shallow} | {deep} | {:.2} |", deep.median / shallow.median);
        node.run("disk detach bench");
    }
}

fn main() {
    for frontend in ["NBD", "vhost-user"] {
        let jobs: Vec<_> = jobs().filter(|job| is_wanted(&job.name(frontend))).collect();
        if !jobs.is_empty() {
            against_peers(frontend, jobs);
        }
    }
    let mut frontends = vec!["loop", "file", "ublk"];
    frontends.retain(|it| {
        is_wanted(it) && (*it != "ublk" || std::fs::exists("/dev/ublk-control").unwrap())
    });
    if !frontends.is_empty() && is_root_or_skip("make block devices") {
        depths(frontends);
    }
}
