//! Many disks on a node, and what grows when something else is ten times as large.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::time::{Duration, Instant};

use mica_testkit::real::measure::{Spread, fill, interleave, is_wanted, scatter, setting, titles};
use mica_testkit::real::{Nbd, Node, S3Server, StoreAccess};
use mica_testkit::{KIB, MIB, noise};

const ALL_KINDS: [&str; 5] = ["put", "get", "head", "list", "delete"];

fn node(access: &StoreAccess) -> Node {
    let node = Node::new(env!("CARGO_BIN_EXE_mica"), access);
    node.run("store init");
    node.run("service start --checkpoint-interval 1h");
    node
}

fn idle_forks() {
    let node = node(&StoreAccess::default());
    fill(&mut node.attach("base --create --size 4G"), 0, 64);
    node.run("snapshot create base base");
    node.run("service restart");
    // Threads that wait for the SSD end after 10 s without work.
    let at_rest = || {
        std::thread::sleep(Duration::from_secs(12));
        (node.memory_bytes(), node.count_in_proc("task"), node.count_in_proc("fd"))
    };
    let ((empty_bytes, empty_threads, _), mut clients) = (at_rest(), Vec::new());
    titles(&["idle forks, each with a client", "KiB each", "threads", "descriptors"]);
    println!("| 0 | | {empty_threads} | |");
    for count in [300, 1000] {
        for number in clients.len()..count {
            let mut client = node.attach(&format!("f{number} --create --from-snapshot base"));
            client.read(0, 64 * KIB);
            client.write(0, &noise(number as u64, 4096));
            clients.push(client);
        }
        let (bytes, threads, descriptors) = at_rest();
        println!(
            "| {count} | {} | {threads} | {descriptors} |",
            bytes.saturating_sub(empty_bytes) as usize / count / KIB
        );
    }
}

/// The longest that a write takes, in ms, while the daemon is replaced.
fn pause_ms(node: &Node, client: &mut Nbd) -> f64 {
    longest_ms(node, || client.write(0, &[1; 4096]))
}

/// The longest that `request` takes, in ms, while the daemon is replaced.
fn longest_ms(node: &Node, mut request: impl FnMut()) -> f64 {
    std::thread::scope(|scope| {
        let (restart, mut longest) = (scope.spawn(|| node.run("service restart")), Duration::ZERO);
        while !restart.is_finished() {
            let began = Instant::now();
            request();
            longest = longest.max(began.elapsed());
            std::thread::sleep(Duration::from_millis(1));
        }
        longest.as_secs_f64() * 1e3
    })
}

fn restart() {
    titles(&["restart with 100 disks and 4 GiB unsaved", "pause in ms"]);
    for (name, is_scattered) in
        [("written 1 MiB at a time", false), ("written as a million scattered pages", true)]
    {
        let node = node(&StoreAccess::default());
        let write = |number| {
            let mut client = node.attach(&format!("d{number} --create --size 10G"));
            match is_scattered {
                true => scatter(&mut client, number, 41 * 256, 10 << 18, |it| noise(it, 4096)),
                false => fill(&mut client, number, 41),
            }
            client
        };
        let mut clients: Vec<_> = (0..100).map(write).collect();
        // So that every restart finds as much unsaved.
        node.sh("mv root/store away");
        let [pause] = interleave([()], |()| {
            std::thread::sleep(Duration::from_secs(1));
            pause_ms(&node, &mut clients[0])
        });
        println!("| {name} | {pause} |");
    }
}

/// The disk's size in GiB, the MiB in the cache, the disk's commits, and the disks in the store.
fn costs(name: &str, [size_gib, cached_mib, commits, disks]: [usize; 4]) {
    let server = S3Server::minio();
    let node = node(&server.access());
    (1..disks).for_each(|number| drop(node.run(&format!("disk create other{number} --size 1G"))));
    let mut client = node.attach(&format!("d --create --size {size_gib}G"));
    fill(&mut client, 0, cached_mib);
    let checkpoint = |client: &mut Nbd, number: usize| {
        client.write((number * 7919 % size_gib) as u64 * (1 << 30), &noise(number as u64, 4096));
        node.run("disk sync d");
    };
    (0..commits).for_each(|number| checkpoint(&mut client, number));
    node.sh("sync -f .");
    let mut requests = [0; 2];
    let [attach, checkpoint, pause] = interleave([0, 1, 2], |&step| {
        if step == 2 {
            return pause_ms(&node, &mut client);
        }
        if step == 0 {
            node.run("disk detach d");
        }
        let (before, began) = (node.store_total(&ALL_KINDS, "requests"), Instant::now());
        if step == 0 {
            client = node.attach("d")
        } else {
            checkpoint(&mut client, fastrand::usize(..1 << 30))
        }
        let took = began.elapsed();
        requests[step] = node.store_total(&ALL_KINDS, "requests") - before;
        took.as_secs_f64() * 1e3
    });
    let with_requests = |ms: Spread, step: usize| format!("{ms} ({})", requests[step]);
    println!(
        "| {name} | {} | {} | {pause} | {} |",
        with_requests(attach, 0),
        with_requests(checkpoint, 1),
        node.memory_bytes() as usize / MIB
    );
}

fn tenfold() {
    titles(&["ms (requests)", "attach", "checkpoint", "pause of a restart", "MiB of memory"]);
    costs("100 GiB, 400 MiB cached, 100 commits, 100 disks", [100, 400, 100, 100]);
    costs("ten times the size", [1000, 400, 100, 100]);
    costs("ten times the cache", [100, 4000, 100, 100]);
    costs("ten times the history", [100, 400, 1000, 100]);
    costs("ten times the disks", [100, 400, 100, 1000]);
}

/// Lines of 4K make a large index out of little data. `CACHED_MIB` sets the smaller cache.
fn cache_index() {
    titles(&["lines of 4K", "bytes of memory each", "pause of a restart for reads, in ms"]);
    let smaller_mib = setting("CACHED_MIB", 400) as usize;
    for mib in [smaller_mib, 10 * smaller_mib] {
        let node = Node::new(env!("CARGO_BIN_EXE_mica"), &StoreAccess::default());
        node.run("store init");
        node.run(&format!("service start --cache-line 4K --cache-size {}M", mib * 5 / 4));
        let mut client = node.attach("d --create --size 1T");
        let memory_after_restart = || {
            node.run("service restart");
            // This waits until the whole index is loaded.
            node.run("cache status");
            node.memory_bytes()
        };
        let empty_bytes = memory_after_restart();
        fill(&mut client, 0, mib);
        node.run("disk sync d");
        let (bytes, lines) = (memory_after_restart().saturating_sub(empty_bytes), mib * 256);
        let [pause] = interleave([()], |()| {
            longest_ms(&node, || drop(client.read(fastrand::u64(..lines as u64) * 4096, 4096)))
        });
        println!("| {lines} | {:.1} | {pause} |", bytes as f64 / lines as f64);
    }
}

fn main() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )
    .unwrap();
    let benchmarks = [
        ("forks", idle_forks as fn()),
        ("restart", restart),
        ("tenfold", tenfold),
        ("index", cache_index),
    ];
    for (name, run) in benchmarks {
        if is_wanted(name) {
            run();
        }
    }
}
