//! What the caches of peers and a saved hot set spare the bucket. All nodes are on this machine, and
//! each has a link of its own to a bucket that is 30 ms away.
//!
//! `cargo bench --bench peers [-- follow | five | beside | resume]`. `TRACE` is as for `cold`.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

#[allow(dead_code, reason = "only `cold` has a baseline")]
#[path = "cold/trace.rs"]
mod trace;

use std::time::{Duration, Instant};

use mica_testkit::real::measure::{Spread, fill, interleave, is_wanted, setting, titles};
use mica_testkit::real::{Node, Proxy, S3Server};
use mica_testkit::{KIB, MIB};
use trace::Workload;

const LATENCY: Duration = Duration::from_millis(30);
const FAST: f64 = 50e6;
const MEDIUM: f64 = 10e6;
const DISK_MIB: usize = 1024;

type Reads = [(u64, usize)];

struct Bench {
    server: S3Server,
    /// A node with a direct line, and no peer address.
    near: Node,
}

/// A running node, and its link to the bucket.
struct Remote {
    node: Node,
    proxy: Proxy,
}

/// A listing counts as a GET.
#[derive(Clone, Copy)]
struct Cost {
    seconds: f64,
    gets: usize,
    /// These are the GETs of chunks, packs, profiles and hot sets.
    data_gets: usize,
    mib: f64,
}

impl Remote {
    fn replay(&self, disk: &str, reads: &Reads) {
        let mut client = self.node.attach(disk);
        reads.iter().for_each(|&(offset, len)| drop(client.read(offset, len)));
    }
}

impl Cost {
    fn of(remotes: &[Remote], work: impl FnOnce()) -> Self {
        remotes.iter().for_each(|remote| drop(remote.proxy.take()));
        let began = Instant::now();
        work();
        let seconds = began.elapsed().as_secs_f64();
        let seen = remotes.iter().flat_map(|remote| remote.proxy.take());
        let gets: Vec<_> = seen.filter(|seen| seen.line.starts_with("GET")).collect();
        let has_data = |line: &str| {
            let path = line.split('?').next().unwrap();
            ["/chunks/", "/packs/", "/profiles/"].iter().any(|folder| path.contains(folder))
        };
        let data_gets = gets.iter().filter(|seen| has_data(&seen.line)).count();
        let mib = gets.iter().map(|seen| seen.received_bytes).sum::<usize>() as f64 / MIB as f64;
        Self { seconds, gets: gets.len(), data_gets, mib }
    }

    /// Returns the round whose time is the median.
    fn median(mut run: impl FnMut() -> Self) -> Self {
        let mut costs: Vec<_> = (0..setting("ROUNDS", 5)).map(|_| run()).collect();
        costs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        costs[costs.len() / 2]
    }

    fn print(self, name: &str) {
        let Self { seconds, gets, data_gets, mib } = self;
        println!("| {name} | {seconds:.2} | {gets} | {data_gets} | {mib:.1} |");
    }
}

impl Bench {
    fn start(&self, rate: f64, flags: &str) -> Remote {
        let proxy = Proxy::new(&self.server);
        let node = Node::new(env!("CARGO_BIN_EXE_mica"), &proxy.access);
        proxy.slow_down(LATENCY, rate);
        node.run(&format!("service start {flags}"));
        node.run("node ls");
        Remote { node, proxy }
    }

    fn peer(&self, rate: f64) -> Remote {
        self.start(rate, "--peer-listen 127.0.0.1:0")
    }

    /// A dead node that stayed registered would be asked in the next round.
    fn retire(&self, peers: impl IntoIterator<Item = Remote>) {
        for Remote { node, .. } in peers {
            let id = node.run("status")["node"].as_str().unwrap().to_owned();
            node.destroy();
            self.near.run(&format!("node forget {id}"));
        }
    }

    fn fork(&self, snapshot: &str) -> String {
        let name = format!("fork-{}", fastrand::u32(..));
        self.near.run(&format!("disk create {name} --from-snapshot {snapshot}"));
        name
    }

    /// The old owner has written one half of what it has cached, and read the other.
    fn follow(&self) {
        titles(&[
            "reading the 128 MiB that the last owner had",
            "seconds",
            "GETs",
            "of data",
            "MiB",
        ]);
        let reads: Vec<_> =
            (0..1024).map(|step| (step * 389 % 1024 * 128 * 1024, 128 * KIB)).collect();
        for (name, flags) in [("without peers", ""), ("as its peer", "--peer-listen 127.0.0.1:0")] {
            let cost = Cost::median(|| {
                let (old, disk) = (self.peer(1e9), self.fork("large"));
                let mut client = old.node.attach(&format!("{disk} --prefetch 0"));
                fill(&mut client, fastrand::u64(2..1 << 30), 64);
                (64..128).for_each(|mib| drop(client.read(mib << 20, MIB)));
                old.node.run(&format!("disk detach {disk}"));
                let new = [self.start(FAST, flags)];
                let cost = Cost::of(&new, || new[0].replay(&disk, &reads));
                self.retire(new.into_iter().filter(|_| !flags.is_empty()).chain([old]));
                cost
            });
            cost.print(name);
        }
    }

    fn resume(&self) {
        titles(&[
            "a resume that reads the last run's 200 pages",
            "seconds",
            "GETs",
            "of data",
            "MiB",
        ]);
        let mut dice = fastrand::Rng::with_seed(1);
        let mut reads: Vec<_> =
            (0..200).map(|_| (dice.u64(..DISK_MIB as u64 * 256) << 12, 4 * KIB)).collect();
        let first = self.start(FAST, "");
        first.replay("plain", &reads);
        first.proxy.take();
        first.node.run("disk detach plain");
        let uploaded = first.proxy.take_uploaded_bytes() as f64 / MIB as f64;
        for (name, flags) in [
            ("with `--prefetch 0`", "--prefetch 0"),
            ("in the same order", ""),
            ("in another order", ""),
        ] {
            if name.contains("another") {
                dice.shuffle(&mut reads);
            }
            let cost = Cost::median(|| {
                let cold = [self.start(FAST, "")];
                let cost = Cost::of(&cold, || cold[0].replay(&format!("plain {flags}"), &reads));
                cold[0].node.run("disk detach plain");
                cost
            });
            cost.print(name);
        }
        println!("\nThe detach of the first run uploaded {uploaded:.1} MiB.");
    }

    fn boot_at_once(&self, count: usize, reads: &Reads) -> Cost {
        let peers: Vec<_> = (0..count).map(|_| self.peer(FAST)).collect();
        let forks: Vec<_> = (0..count).map(|_| self.fork("image")).collect();
        let cost = Cost::of(&peers, || {
            std::thread::scope(|scope| {
                for (peer, fork) in peers.iter().zip(&forks) {
                    scope.spawn(|| peer.replay(fork, reads));
                }
            })
        });
        self.retire(peers);
        cost
    }

    fn five(&self, name: &str, reads: &Reads) {
        let [one, five] = [1, 5].map(|count| Cost::median(|| self.boot_at_once(count, reads)));
        let ratio = five.mib / one.mib;
        let [one, five] = [one, five].map(|it| format!("{:.1} | {:.2}", it.mib, it.seconds));
        println!("| {name} | {one} | {five} | {ratio:.2} |");
    }

    /// Boots a fork on `node`, which leaves a profile in the store if there was none.
    fn warm_up(&self, node: &Node, reads: &Reads) {
        let fork = self.fork("image");
        let mut client = node.attach(&fork);
        reads.iter().for_each(|&(offset, len)| drop(client.read(offset, len)));
        node.run(&format!("disk detach {fork}"));
    }

    fn beside(&self, workload: &Workload) {
        titles(&[
            "ms of a boot on a cold node",
            "from the bucket",
            "beside a warm peer",
            "times faster",
        ]);
        let ([first, later], warm) = (&workload.boots, self.peer(1e9));
        self.warm_up(&warm.node, first);
        self.warm_up(&warm.node, later);
        for rate in [FAST, MEDIUM] {
            let [alone, beside]: [Spread; 2] = interleave([false, true], |&is_peer| {
                let cold = [if is_peer { self.peer(rate) } else { self.start(rate, "") }];
                let fork = self.fork("image");
                let cost = Cost::of(&cold, || cold[0].replay(&fork, later));
                self.retire(cold.into_iter().filter(|_| is_peer));
                cost.seconds * 1e3
            });
            println!(
                "| {} MB/s | {alone} | {beside} | {:.1} |",
                rate / 1e6,
                alone.median / beside.median
            );
        }
        self.retire([warm]);
    }
}

fn main() {
    let server = S3Server::minio();
    server.give_way();
    let bench = Bench { near: Node::new(env!("CARGO_BIN_EXE_mica"), &server.access()), server };
    let near = &bench.near;
    near.run("store init");
    if is_wanted("five") || is_wanted("beside") {
        let workload = Workload::prepare(near);
        let [first, later] = &workload.boots;
        near.run(&format!("snapshot import {} image", workload.image.display()));
        if is_wanted("five") {
            titles(&[
                "cold nodes boot at once",
                "one: MiB",
                "seconds",
                "five: MiB",
                "seconds",
                "MiB, five / one",
            ]);
            bench.five("without a profile", first);
        }
        bench.warm_up(near, first);
        if is_wanted("five") {
            bench.five("with a profile", later);
        }
        if is_wanted("beside") {
            bench.beside(&workload);
        }
    }
    if is_wanted("follow") || is_wanted("resume") {
        fill(&mut near.attach(&format!("plain --create --size {DISK_MIB}M")), 1, DISK_MIB);
        near.run("disk detach plain");
        near.run("snapshot create plain large");
    }
    if is_wanted("follow") {
        bench.follow();
    }
    if is_wanted("resume") {
        bench.resume();
    }
}
