//! fio over NBD against mica, `nbdkit file` and `qemu-nbd`, interleaved in one run.
//!
//! `cargo bench --bench nbd [-- NAME...]` runs the jobs whose name holds one of the NAMEs.
//! `ROUNDS` and `RUNTIME` set how often and for how many seconds each job runs.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::io::Write;
use std::path::Path;
use std::process::Command;

use mica_testkit::real::{Node, Process, StoreAccess, run, wait_until};
use mica_testkit::{MIB, noise};

const DISK_MIB: usize = 1024;

/// A name and fio's options. Reads come first, since they measure data that has been saved.
const JOBS: [(&str, &str); 9] = [
    ("1M seq read, depth 1", "--rw=read --bs=1m --iodepth=1"),
    ("1M seq read, depth 8", "--rw=read --bs=1m --iodepth=8"),
    ("4K rand read, depth 1", "--rw=randread --bs=4k --iodepth=1"),
    ("4K rand read, depth 8", "--rw=randread --bs=4k --iodepth=8"),
    ("1M seq write, depth 1", "--rw=write --bs=1m --iodepth=1"),
    ("1M seq write, depth 8", "--rw=write --bs=1m --iodepth=8"),
    ("4K rand write, depth 1", "--rw=randwrite --bs=4k --iodepth=1"),
    ("4K rand write, depth 8", "--rw=randwrite --bs=4k --iodepth=8"),
    ("4K write plus flush", "--rw=randwrite --bs=4k --iodepth=1 --fsync=1"),
];

fn main() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (rounds, seconds) = (setting("ROUNDS", 3), setting("RUNTIME", 3));
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();

    let node = Node::new(env!("CARGO_BIN_EXE_mica"), &StoreAccess::default());
    let (_nbdkit, nbdkit_uri) = peer(&node, "nbdkit", |command, socket, file| {
        command.arg("-f").arg("-U").arg(socket).arg("file").arg(file)
    });
    let (_qemu, qemu_uri) = peer(&node, "qemu-nbd", |command, socket, file| {
        command.args(["-t", "-f", "raw", "-k"]).arg(socket).arg(file)
    });
    let mut client = node.attach(&format!("bench --create --size {DISK_MIB}M"));
    (0..DISK_MIB).for_each(|mib| client.write((mib * MIB) as u64, &noise(mib as u64, MIB)));
    let uris = [node.uri("bench"), nbdkit_uri, qemu_uri];

    println!(
        "| requests a second | mica | nbdkit | qemu-nbd | mica / the better |\n|---|--:|--:|--:|--:|"
    );
    for (name, options) in JOBS
        .iter()
        .filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|word| name.contains(word)))
    {
        let mut rates = [const { Vec::new() }; 3];
        for _ in 0..rounds {
            for (uri, rates) in uris.iter().zip(&mut rates) {
                // Nobody's uploads or dirty pages fall into another's time.
                node.run("disk sync bench");
                run(Command::new("sync").arg("-f").arg(node.dir.path()));
                rates.push(fio(uri, options, seconds));
            }
        }
        let [mica, nbdkit, qemu] = rates.map(Spread::of);
        println!(
            "| {name} | {mica} | {nbdkit} | {qemu} | {:.2} |",
            mica.median / nbdkit.median.max(qemu.median)
        );
    }
}

/// Starts a peer on a plain file with the same bytes, and returns its URI.
fn peer(
    node: &Node,
    program: &str,
    arguments: impl for<'a> Fn(&'a mut Command, &Path, &Path) -> &'a mut Command,
) -> (Process, String) {
    let (socket, path) =
        (node.path(&format!("{program}.sock")), node.path(&format!("{program}.raw")));
    let mut file = std::fs::File::create(&path).unwrap();
    // Longer writes would leave large folios in the page cache, which slow a peer's small writes.
    for mib in 0..DISK_MIB {
        noise(mib as u64, MIB).chunks(4096).for_each(|page| file.write_all(page).unwrap());
    }
    let process = Process::spawn(arguments(&mut Command::new(program), &socket, &path));
    wait_until("the peer listens", || socket.exists());
    (process, format!("nbd+unix:///?socket={}", socket.display()))
}

fn fio(uri: &str, options: &str, seconds: u32) -> f64 {
    let mut fio = Command::new("fio");
    fio.args([
        "--name=job",
        "--ioengine=nbd",
        "--time_based",
        "--output-format=json",
        "--randrepeat=0",
    ]);
    fio.args([
        format!("--uri={uri}"),
        format!("--size={DISK_MIB}m"),
        format!("--runtime={seconds}"),
    ]);
    let report = run(fio.args(options.split(' ')));
    let report: serde_json::Value =
        serde_json::from_str(&report[report.find('{').unwrap()..]).unwrap();
    ["read", "write"].iter().map(|side| report["jobs"][0][side]["iops"].as_f64().unwrap()).sum()
}

struct Spread {
    median: f64,
    /// Half the distance from the least to the greatest, in percent of the median.
    percent: f64,
}

impl Spread {
    fn of(mut rates: Vec<f64>) -> Self {
        rates.sort_by(f64::total_cmp);
        let median = rates[rates.len() / 2];
        Self { median, percent: (rates[rates.len() - 1] - rates[0]) / median * 50.0 }
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.0} ±{:.0}%", self.median, self.percent)
    }
}
