//! What a mirror costs, and how long its failures take. All nodes are on this machine, and the
//! bucket is 30 ms away.
//!
//! `cargo bench --bench mirror [-- flush | pgbench | failover | loss | idle]`. pgbench needs root.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

#[path = "shared/cluster.rs"]
mod cluster;

use std::time::{Duration, Instant};

use cluster::Cluster;
use mica_testkit::real::job::{Job, Kind, Until};
use mica_testkit::real::measure::{fill, interleave, is_wanted, scatter, setting, titles};
use mica_testkit::real::{Postgres, is_root_or_skip, run};
use mica_testkit::{KIB, noise};

fn flushes() {
    let cluster = Cluster::<2>::new("");
    let targets =
        [("mirrored", "mirror=true"), ("plain", "mirror=false")].map(|(disk, setting)| {
            cluster.create(disk, setting);
            cluster.nodes[0].serve(disk, "nbd")
        });
    cluster.until_in_sync("mirrored", "mirror");
    let job = Job { kind: Kind::WriteAndFlush, bytes: 4 * KIB, depth: 1 };
    let [mirrored, plain] = interleave(targets, |target| job.run(target, 0..1024, Until::Time));
    titles(&["requests a second", "mirrored", "not mirrored", "mirrored / that"]);
    println!(
        "| 4K write plus flush | {mirrored} | {plain} | {:.2} |",
        mirrored.median / plain.median
    );
}

fn pgbench() {
    let cluster = Cluster::<2>::new("");
    let owner = &cluster.nodes[0];
    let cases = [
        ("mirrored", "mirror=true"),
        ("back", "mode=write-back"),
        ("through", "mode=write-through"),
    ];
    let databases = cases.map(|(disk, setting)| {
        cluster.create(disk, "mode=write-back");
        owner.run(&format!("disk mount {disk} {disk} --no-persist"));
        let postgres = Postgres::new(owner.dir.path(), disk);
        run(&mut postgres.command("initdb --no-sync"));
        let server = postgres.start();
        run(&mut postgres.command("pgbench -qis 20 -I dtGvp"));
        postgres.number("checkpoint");
        owner.run(&format!("disk set {disk} {setting}"));
        (postgres, server)
    });
    cluster.until_in_sync("mirrored", "mirror");
    let [mirrored, back, through] = interleave(databases.each_ref(), |(postgres, _)| {
        owner.sh("sync -f .");
        let report = run(
            &mut postgres.command(&format!("pgbench -n -c 8 -T {}", setting("RUNTIME", 2) * 2))
        );
        report.split("tps = ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
    });
    titles(&[
        "transactions a second",
        "mirrored",
        "write-back",
        "write-through",
        "/ write-back",
        "/ write-through",
    ]);
    let ratios = [back, through].map(|other| mirrored.median / other.median);
    println!(
        "| pgbench, 8 clients | {mirrored} | {back} | {through} | {:.2} | {:.1} |",
        ratios[0], ratios[1]
    );
    for (postgres, mut server) in databases {
        drop(postgres.command("pg_ctl stop -Ws -m immediate").status());
        server.0.wait().unwrap();
    }
}

/// Returns three nodes, and a client of a mirrored disk with so many MiB that are flushed and unsaved.
fn with_unsaved(mib: usize, is_scattered: bool) -> (Cluster<3>, mica_testkit::real::Nbd) {
    let cluster = Cluster::new("--checkpoint-interval 1h");
    cluster.create("d", "mirror=true");
    let mut client = cluster.nodes[0].attach("d");
    cluster.until_in_sync("d", "mirror");
    match is_scattered {
        true => scatter(&mut client, 0, mib as u64 * 256, 1 << 20, |seed| noise(seed, 4 * KIB)),
        false => fill(&mut client, 1, mib),
    }
    client.flush();
    (cluster, client)
}

fn failovers() {
    titles(&[
        "ms from a failover to the first read, with unsaved",
        "on the mirror",
        "on a third node",
    ]);
    for (name, mib, is_scattered) in
        [("64 MiB", 64, false), ("64 MiB in scattered pages", 64, true), ("640 MiB", 640, false)]
    {
        let [mirror, third] = interleave([1, 2], |&taker| {
            let (cluster, _client) = with_unsaved(mib, is_scattered);
            cluster.nodes[0].destroy();
            let began = Instant::now();
            cluster.nodes[taker].attach("d --failover").read(0, 4 * KIB);
            began.elapsed().as_secs_f64() * 1e3
        });
        println!("| {name} | {mirror} | {third} |");
    }
}

fn loss_of_the_mirror() {
    titles(&[
        "ms of the longest flush, with 64 MiB unsaved",
        "the mirror is killed",
        "it falls silent",
    ]);
    let [killed, silent] = interleave(["KILL", "STOP"], |signal| {
        let (cluster, mut client) = with_unsaved(64, false);
        let pid = cluster.nodes[1].pid().unwrap();
        cluster.nodes[1].sh(&format!("kill -{signal} {pid}"));
        let flush = |_| {
            client.write(0, &[1; 4 * KIB]);
            let began = Instant::now();
            client.flush();
            began.elapsed().as_secs_f64() * 1e3
        };
        let longest = (0..200).map(flush).fold(0.0, f64::max);
        if *signal == "STOP" {
            cluster.nodes[1].sh(&format!("kill -CONT {pid}"));
        }
        longest
    });
    println!("| with a third node to replace it | {killed} | {silent} |");
}

fn idle() {
    let (cluster, _client) = with_unsaved(1, false);
    cluster.nodes[0].run("disk sync d");
    // An ownership check follows the last I/O.
    std::thread::sleep(Duration::from_secs(45));
    cluster.proxy.take();
    std::thread::sleep(Duration::from_secs(60));
    println!(
        "\nThree idle nodes with a mirrored disk made {} requests in a minute.",
        cluster.proxy.take().len()
    );
}

fn main() {
    let all: [(&str, fn()); 5] = [
        ("flush", flushes),
        ("pgbench", pgbench),
        ("failover", failovers),
        ("loss", loss_of_the_mirror),
        ("idle", idle),
    ];
    for (name, run) in all {
        if is_wanted(name) && (name != "pgbench" || is_root_or_skip("mount disks")) {
            run();
        }
    }
}
