//! How long a move interrupts a guest. Both nodes are on this machine, and the bucket is 30 ms away.
//!
//! `cargo bench --bench moves [-- pause | postgres]`. PostgreSQL needs root.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

#[path = "shared/cluster.rs"]
mod cluster;

use std::process::Stdio;
use std::time::{Duration, Instant};

use cluster::Cluster;
use mica_testkit::real::measure::{Spread, fill, is_wanted, scatter, setting, titles};
use mica_testkit::real::{Node, Postgres, Process, is_root_or_skip, run};
use mica_testkit::{KIB, noise};

const LATENCY: Duration = Duration::from_millis(30);
const UPLINK: f64 = 5e6;

fn ms_of<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let (began, result) = (Instant::now(), work());
    (began.elapsed().as_secs_f64() * 1e3, result)
}

/// Prints a row with the spread of each figure that `round` returns.
fn row<const N: usize>(name: &str, mut round: impl FnMut() -> [f64; N]) {
    let rounds: Vec<_> = (0..setting("ROUNDS", 5)).map(|_| round()).collect();
    let spread =
        |index| Spread::of(rounds.iter().map(|it: &[f64; N]| it[index]).collect()).to_string();
    println!("| {name} | {} |", (0..N).map(spread).collect::<Vec<_>>().join(" | "));
}

/// Moves a disk with 1 GiB unsaved, in the middle of its upload, under a guest on the incoming node.
fn hand_over(is_scattered: bool, mirror: &str) -> [f64; 3] {
    let cluster = Cluster::<2>::new("--checkpoint-interval 1h --log-limit 4G");
    let [owner, next] = &cluster.nodes;
    cluster.create("d", mirror);
    cluster.proxy.slow_down(LATENCY, UPLINK);
    let mut client = owner.attach("d");
    if mirror == "mirror=true" {
        cluster.until_in_sync("d", "mirror");
    }
    match is_scattered {
        true => scatter(&mut client, 0, 1 << 18, 1 << 20, |seed| noise(seed, 4 * KIB)),
        false => fill(&mut client, 1, 1024),
    }
    client.flush();
    let _uploading = Process::spawn(owner.command("disk sync d").stderr(Stdio::null()));
    let (attach_ms, mut client) = ms_of(|| next.attach("d --incoming"));
    let mut longest_until = |is_over: &mut dyn FnMut() -> bool| {
        let mut longest = 0.0f64;
        while !is_over() {
            let (ms, ()) = ms_of(|| {
                client.write(0, &[1; 4 * KIB]);
                client.flush();
            });
            longest = longest.max(ms);
        }
        longest
    };
    let began = Instant::now();
    let forwarded = longest_until(&mut || began.elapsed() > Duration::from_secs(1));
    let (mut detach, mut ended) =
        (Process::spawn(owner.command("disk detach d").stdout(Stdio::null())), None);
    let pause = longest_until(&mut || {
        if let Some(status) = detach.0.try_wait().unwrap() {
            assert!(status.success());
            ended.get_or_insert_with(Instant::now);
        }
        ended.is_some_and(|at| at.elapsed() > Duration::from_secs(1))
    });
    assert!(next.status_of("d")["unsaved_bytes"].as_u64().unwrap() > 1 << 29);
    [attach_ms, forwarded, pause]
}

fn pauses() {
    titles(&[
        "ms, with 1 GiB unsaved",
        "`--incoming`",
        "longest write before",
        "longest write in the hand-over",
    ]);
    row("written in order", || hand_over(false, "mirror=false"));
    row("in scattered pages", || hand_over(true, "mirror=false"));
    row("in order, and mirrored", || hand_over(false, "mirror=true"));
}

/// Returns the transactions in each of the next five seconds.
fn five_seconds(postgres: &Postgres) -> Vec<f64> {
    let output = postgres.command("pgbench -n -c 8 -T 6 -P 1").output().unwrap();
    let progress = String::from_utf8(output.stderr).unwrap();
    let rates = progress
        .lines()
        .filter_map(|line| line.split(", ").nth(1)?.strip_suffix(" tps")?.parse().ok());
    rates.take(5).collect()
}

/// Stops PostgreSQL on `from`, runs `between`, and starts it on `to`.
fn restart(server: &mut Process, [from, to]: [&Node; 2], between: impl FnOnce()) -> Postgres {
    run(&mut Postgres::new(from.dir.path(), "mnt").command("pg_ctl stop -Ws -m fast"));
    server.0.wait().unwrap();
    between();
    let postgres = Postgres::new(to.dir.path(), "mnt");
    *server = postgres.start();
    postgres
}

fn postgres() {
    let cluster = Cluster::<2>::new("");
    let [mut owner, mut next] = cluster.nodes.each_ref();
    cluster.create("d", "mode=write-back");
    owner.run("disk mount d mnt --no-persist");
    let mut postgres = Postgres::new(owner.dir.path(), "mnt");
    run(&mut postgres.command("initdb --no-sync"));
    let mut server = postgres.start();
    run(&mut postgres.command("pgbench -qis 20 -I dtGvp"));
    owner.run("disk sync d");
    cluster.proxy.slow_down(LATENCY, UPLINK);
    titles(&[
        "PostgreSQL",
        "ms to stop and start",
        "ms with a move",
        "ms of the unmount",
        "% of throughput in second 5",
    ]);
    row("pgbench, 8 clients", || {
        five_seconds(&postgres);
        let (own_ms, restarted) = ms_of(|| restart(&mut server, [owner, owner], || ()));
        let before = five_seconds(&restarted).iter().sum::<f64>() / 5.0;
        next.run("disk mount d mnt --no-persist --incoming");
        let mut unmount_ms = 0.0;
        let unmount = || unmount_ms = ms_of(|| owner.run("disk unmount d")).0;
        let moved_ms;
        (moved_ms, postgres) = ms_of(|| restart(&mut server, [owner, next], unmount));
        (owner, next) = (next, owner);
        [own_ms, moved_ms, unmount_ms, 100.0 * five_seconds(&postgres)[4] / before]
    });
    drop(postgres.command("pg_ctl stop -Ws -m immediate").status());
    server.0.wait().unwrap();
}

fn main() {
    if is_wanted("pause") {
        pauses();
    }
    if is_wanted("postgres") && is_root_or_skip("mount disks") {
        postgres();
    }
}
