//! I/O on data that is on the SSD and not in memory, against servers of a plain file.
//!
//! `cargo bench --bench ssd [-- WORD...]` runs the rows that hold one of the WORDs, on a disk of `GIB`
//! GiB (default 4). The rows of block devices need root. The store is a folder in memory, so that
//! the SSD has only the node's own traffic.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use mica_testkit::real::job::{Job, Kind, Target, Until};
use mica_testkit::real::measure::{Fio, compare, fill, is_wanted, setting, titles};
use mica_testkit::real::peer::{Caching, Peer, fill_file};
use mica_testkit::real::{Node, StoreAccess, is_root_or_skip};
use mica_testkit::{KIB, MIB};
use tempfile::TempDir;

const FLUSHED: Job = Job { kind: Kind::WriteAndFlush, bytes: 4 * KIB, depth: 1 };
const LONG_WRITES: Job = Job { kind: Kind::Write, bytes: MIB, depth: 8 };

fn jobs() -> impl Iterator<Item = Job> {
    let shapes = [(4 * KIB, 1), (4 * KIB, 32), (16 * KIB, 8), (128 * KIB, 1), (MIB, 8)];
    let reads = shapes.map(|(bytes, depth)| Job { kind: Kind::Read, bytes, depth });
    reads.into_iter().chain([LONG_WRITES, FLUSHED])
}

fn disk_mib() -> usize {
    setting("GIB", 4) as usize * 1024
}

/// A node with a store of its own, that saves only when it is told to.
fn node(cache_mib: usize) -> (Node, TempDir) {
    let store = TempDir::with_prefix_in("mica-", "/dev/shm").unwrap();
    let node = Node::new(env!("CARGO_BIN_EXE_mica"), &StoreAccess::folder(store.path()));
    node.run("store init");
    node.run(&format!(
        "service start --checkpoint-interval 1h --cache-size {cache_mib}M --log-limit {}M",
        4 * disk_mib()
    ));
    (node, store)
}

/// The disk `full` has the same amount of data as the file.
struct Bench {
    node: Node,
    file: PathBuf,
    _store: TempDir,
}

enum Subject<'a> {
    Mica {
        frontend: &'a str,
    },
    Peer(&'a Target),
    /// io_uring on the peers' file, with direct I/O.
    Raw,
}

impl Bench {
    fn new() -> Self {
        let (node, store) = node(4 * disk_mib());
        fill(&mut node.attach(&format!("full --create --size {}M", disk_mib())), 0, disk_mib());
        node.run("disk detach full");
        let file = node.path("peers.raw");
        fill_file(&file, disk_mib());
        Self { node, file, _store: store }
    }

    /// In each of its rounds, a stream reads another quarter of the disk.
    fn run(&self, job: Job, subject: &Subject, round: usize) -> f64 {
        let (node, quarter) = (&self.node, disk_mib() / 4);
        let (mib, until) = match job.kind {
            Kind::Write => (0..disk_mib(), Until::Flushed),
            _ if job.is_random() => (0..disk_mib(), Until::TimeOrEnd),
            _ => (round % 4 * quarter..(round % 4 + 1) * quarter, Until::TimeOrEnd),
        };
        let run = |target: &Target| {
            node.drop_from_memory();
            job.run(target, mib.clone(), until)
        };
        match subject {
            Subject::Mica { frontend } => {
                let rate = run(&node.serve("full", frontend));
                node.run("disk detach full --discard -y");
                rate
            }
            Subject::Peer(target) => run(target),
            Subject::Raw => {
                node.drop_from_memory();
                let batches =
                    format!("--iodepth_batch={0} --iodepth_batch_complete_max={0}", job.depth);
                let options = job.fio_options(mib, until) + " --ioengine=io_uring " + &batches;
                Fio::run(self.file.to_str().unwrap(), &options).iops()
            }
        }
    }

    fn table(&self, frontend: &str, jobs: &[Job], peers: &[(&str, &Target)]) {
        let names: Vec<_> = peers.iter().map(|(name, _)| *name).collect();
        let last = ["io_uring on the file", "mica / io_uring", "mica / the best peer"];
        titles(&[&["requests a second", "mica"], &names[..], &last].concat());
        let mut subjects = vec![Subject::Mica { frontend }];
        subjects.extend(peers.iter().map(|(_, target)| Subject::Peer(target)));
        subjects.push(Subject::Raw);
        for &job in jobs {
            let mut runs = 0..;
            let row = compare(&subjects, subjects.len() - 1, |subject| {
                self.run(job, subject, runs.next().unwrap() / subjects.len())
            });
            println!("| {} | {row} |", job.name(frontend));
        }
    }

    fn against_peers(&self, frontend: &str, jobs: &[Job]) {
        let both = [Caching::Buffered, Caching::Direct].into_iter();
        let peers: Vec<_> = match frontend {
            "NBD" => {
                let qemu = both.map(|caching| Peer::qemu_nbd(&self.file, caching));
                [Peer::nbdkit(&self.file)].into_iter().chain(qemu).collect()
            }
            "vhost-user" => both.map(|it| Peer::qemu_storage_daemon(&self.file, it)).collect(),
            _ => return self.against_a_loop_device(frontend, jobs),
        };
        let peers: Vec<_> = peers.iter().map(|peer| (&*peer.name, &peer.target)).collect();
        self.table(frontend, jobs, &peers);
    }

    fn against_a_loop_device(&self, frontend: &str, jobs: &[Job]) {
        let device = self.node.sh("losetup --find --show --direct-io=on peers.raw");
        // The device is removed once this is closed.
        let _open = std::fs::File::open(&device).unwrap();
        self.node.sh(&format!("losetup -d {device}"));
        self.table(frontend, jobs, &[("a plain loop device", &Target::Fio(device))]);
    }
}

/// Returns what the device under the node has been given to write, by any process.
fn written_bytes(node: &Node) -> u64 {
    node.sh("sync -f .");
    let device = node.dir.path().metadata().unwrap().dev();
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    let counts = std::fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/stat")).unwrap();
    counts.split_whitespace().nth(6).unwrap().parse::<u64>().unwrap() * 512
}

/// Each pass writes new data to a new part of the disk, and commits it. The cache is full from the
/// fourth on.
fn write_amplification() {
    titles(&["bytes written to the SSD for each byte of", "an empty cache", "a full cache"]);
    for (name, job, mib) in
        [("long writes", LONG_WRITES, disk_mib() / 8), ("flushed 4K writes", FLUSHED, 96)]
    {
        let (node, _store) = node(3 * mib);
        let uri = node.uri(&format!("d --create --size {}M", 8 * mib));
        let pass = |pass: usize| {
            let before = written_bytes(&node);
            let options = job.fio_options(pass * mib..(pass + 1) * mib, Until::Flushed);
            Fio::run(&uri, &format!("{options} --refill_buffers"));
            node.run("disk sync d");
            (written_bytes(&node) - before) as f64 / (mib * MIB) as f64
        };
        let factors: Vec<_> = (0..8).map(pass).collect();
        let mean = |factors: &[f64]| factors.iter().sum::<f64>() / factors.len() as f64;
        println!("| {name} | {:.2} | {:.2} |", mean(&factors[..2]), mean(&factors[5..]));
    }
}

fn main() {
    let bench = std::cell::LazyCell::new(Bench::new);
    for frontend in ["NBD", "vhost-user", "loop", "file", "ublk"] {
        let jobs: Vec<_> = jobs().filter(|job| is_wanted(&job.name(frontend))).collect();
        let can_run = || match frontend {
            "NBD" | "vhost-user" => true,
            "ublk" if !std::fs::exists("/dev/ublk-control").unwrap() => false,
            _ => is_root_or_skip("make block devices"),
        };
        if !jobs.is_empty() && can_run() {
            bench.against_peers(frontend, &jobs);
        }
    }
    drop(bench);
    if is_wanted("amplification") {
        write_amplification();
    }
}
