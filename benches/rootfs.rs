//! Three provisions of the Debian image with each backend, on each filesystem, beside `cp`. Needs root.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::process::Command;
use std::time::Instant;

use mica_testkit::real::{Node, StoreAccess, Volume, run, script, tools_dir};

const ROUNDS: usize = 3;
const DESTS: [&str; 3] = ["a", "b", "c"];

fn main() {
    println!(
        "| filesystem | backend | ms each | times faster than `copy` | MiB for three |\n|---|---|--:|--:|--:|"
    );
    for filesystem in ["xfs", "btrfs", "ext4"] {
        let volume = Volume::new(filesystem, "8G");
        let mut node = Node::new(env!("CARGO_BIN_EXE_mica"), &StoreAccess::default());
        node.root = volume.path.join("root");
        run(Command::new("cp").arg(tools_dir().join("debian.raw")).arg(volume.path.join("image")));
        run(node.command("snapshot import image debian").current_dir(&volume.path));
        let provision = |backend| {
            let source = if backend == "lazy" { "debian" } else { "image" };
            let mut cp = Command::new("cp");
            cp.args(["--reflink=never", source]);
            if backend == "cp" {
                cp
            } else {
                node.command(&format!("rootfs provision --backend {backend} {source}"))
            }
        };
        let backends = ["lazy", "reflink", "cp", "copy"].into_iter();
        let backends = backends.filter(|&it| (it, filesystem) != ("reflink", "ext4"));
        let mut rows: Vec<_> = backends.map(|backend| (backend, Vec::new(), Vec::new())).collect();
        for _ in 0..ROUNDS {
            for (backend, times, growths) in &mut rows {
                script(&volume.path, "sync -f .; sleep 1");
                let before = volume.used_bytes();
                for dest in DESTS {
                    // Whole processes are timed, and none pays for another's dirty pages.
                    let began = Instant::now();
                    run(provision(*backend).arg(dest).current_dir(&volume.path));
                    times.push(began.elapsed().as_secs_f64() * 1e3);
                    volume.used_bytes();
                }
                growths.push((volume.used_bytes() - before) as f64 / (1 << 20) as f64);
                for dest in DESTS.map(|dest| volume.path.join(dest)) {
                    match *backend {
                        "cp" => std::fs::remove_file(dest).unwrap(),
                        _ => drop(run(node.command("rootfs release").arg(dest))),
                    }
                }
            }
        }
        let rows: Vec<_> = rows
            .into_iter()
            .map(|(backend, times, growths)| (backend, median(times), median(growths)))
            .collect();
        for (backend, ms, mib) in &rows {
            println!(
                "| {filesystem} | {backend} | {ms:.1} | {:.1} | {mib:.1} |",
                rows[rows.len() - 1].1 / ms
            );
        }
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
