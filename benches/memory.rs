//! Ten restores of one memory snapshot, from a plain file and from forks. Needs root.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::fs;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::time::Instant;

use memmap2::MmapMut;
use mica_testkit::real::measure::{Spread, setting, titles};
use mica_testkit::real::{Node, StoreAccess};
use mica_testkit::{MIB, noise};

const RESTORES: usize = 10;
const PAGE: usize = 4096;

/// What one round has measured.
type Figures = [f64; 4];

fn main() {
    let bytes = setting("MEMORY_MIB", 128) as usize * MIB;
    let node = Node::new(env!("CARGO_BIN_EXE_mica"), &StoreAccess::default());
    fs::write(node.path("image"), noise(1, bytes)).unwrap();
    node.run("snapshot import image mem");
    node.run("snapshot warm mem");
    let mut order: Vec<_> = (0..bytes).step_by(PAGE).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);

    let sources =
        [("a plain file", None), ("forks", Some("")), ("`--read-only`", Some("--read-only"))];
    let mut rounds = sources.map(|_| Vec::new());
    for _ in 0..setting("ROUNDS", 5) {
        for ((_, flags), rounds) in sources.iter().zip(&mut rounds) {
            rounds.push(round(&node, *flags, &order));
        }
    }
    titles(&[
        "Restored from",
        "Mapped and in the daemon, % of the snapshot",
        "Growth of the page cache, %",
        "First restore, ns a page",
        "Later restores, ns a page",
    ]);
    for ((source, _), rounds) in sources.iter().zip(rounds) {
        let cell = |at| Spread::of(rounds.iter().map(|it: &Figures| it[at]).collect()).to_string();
        println!("| {source} | {} |", [0, 1, 2, 3].map(cell).join(" | "));
    }
}

/// Without `flags`, every restore maps the image itself.
fn round(node: &Node, flags: Option<&str>, order: &[usize]) -> Figures {
    // A new daemon has no memory left over from the last round.
    node.run("service restart");
    node.drop_from_memory();
    let (daemon_before, cached_before) =
        (node.memory_bytes(), bytes_in("/proc/meminfo", "Cached:"));
    let mapped_before = bytes_in("/proc/self/smaps_rollup", "Pss_File:");
    let provision = |number: usize| match flags {
        Some(flags) => {
            node.run(&format!("rootfs provision mem {number} {flags}"));
            node.path(&number.to_string())
        }
        None => node.path("image"),
    };
    let paths: Vec<PathBuf> = (0..RESTORES).map(provision).collect();
    let (maps, mut times): (Vec<_>, Vec<_>) = paths.iter().map(|it| restore(it, order)).unzip();

    let mapped = bytes_in("/proc/self/smaps_rollup", "Pss_File:") - mapped_before;
    let daemon = node.memory_bytes().saturating_sub(daemon_before) as f64;
    let cached = bytes_in("/proc/meminfo", "Cached:") - cached_before;
    drop(maps);
    for number in (0..RESTORES).filter(|_| flags.is_some()) {
        node.run(&format!("rootfs release {number}"));
    }
    let percent = |bytes: f64| bytes * 100.0 / (order.len() * PAGE) as f64;
    let first = times.remove(0);
    [percent(mapped + daemon), percent(cached), first, Spread::of(times).median]
}

/// Maps the file privately, as a VMM does, and reads a byte at each of the offsets in `order`. It
/// also returns the nanoseconds that each took.
fn restore(path: &Path, order: &[usize]) -> (MmapMut, f64) {
    let file = fs::File::open(path).unwrap();
    // SAFETY: nobody changes the file while it is mapped.
    #[expect(unsafe_code)]
    let map = unsafe { memmap2::MmapOptions::new().map_copy(&file) }.unwrap();
    let began = Instant::now();
    order.iter().for_each(|&at| _ = black_box(map[at]));
    (map, began.elapsed().as_secs_f64() * 1e9 / order.len() as f64)
}

/// Reads a field that the kernel gives in KiB.
fn bytes_in(path: &str, field: &str) -> f64 {
    let text = fs::read_to_string(path).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0
}
