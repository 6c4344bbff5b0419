//! Cold reads through a proxy that adds 30 ms to each request and caps the bandwidth, before MinIO.
//!
//! `cargo bench --bench cold [-- boot|scan|random|forks...]`. `CHART` names an SVG file to draw the
//! boots in, `TRACE` a file of reads to replay instead of Debian's, and `ROUNDS` how often each runs.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

mod chart;
mod trace;

use std::time::{Duration, Instant};

use mica_testkit::real::{Node, Proxy, S3Server, StoreAccess};
use mica_testkit::{KIB, MIB, noise};
use trace::{CHUNK_BYTES, Workload};

const LATENCY: Duration = Duration::from_millis(30);
const FAST: f64 = 50e6;
const SLOW: f64 = 2.2e6;

/// One run.
#[derive(Clone, Copy)]
struct Cost {
    seconds: f64,
    gets: usize,
    mib: f64,
}

struct Bench {
    server: S3Server,
    /// A node with a direct line.
    near: Node,
}

fn node(access: &StoreAccess) -> Node {
    Node::new(env!("CARGO_BIN_EXE_mica"), access)
}

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    let is_wanted = |name: &str| wanted.is_empty() || wanted.iter().any(|word| word == name);
    let server = S3Server::minio();
    let bench = Bench { near: node(&server.access()), server };
    bench.near.run("store init");
    if ["boot", "fast", "slow", "forks"].into_iter().any(is_wanted) {
        let workload = Workload::prepare(&bench.near);
        let rates = [("fast", FAST), ("slow", SLOW)]
            .into_iter()
            .filter(|(name, _)| is_wanted("boot") || is_wanted(name));
        let groups: Vec<_> = rates.map(|(_, rate)| bench.boots(&workload, rate)).collect();
        if let Ok(path) = std::env::var("CHART") {
            std::fs::write(path, chart::draw(&groups)).unwrap();
        }
        if is_wanted("forks") {
            bench.forks(&workload);
        }
    }
    if is_wanted("scan") || is_wanted("random") {
        let mut client = bench.near.attach("large --create --size 1G");
        (0..1024).for_each(|mib| client.write(mib << 20, &noise(mib, MIB)));
        bench.near.run("disk detach large");
    }
    if is_wanted("scan") {
        for (rate, mib) in [(FAST, 256), (SLOW, 16)] {
            let reads: Vec<_> =
                (0..mib * 8).map(|step| ((step * 128 * KIB) as u64, 128 * KIB)).collect();
            let cost = median(|| bench.replay(rate, &["large --read-only".into()], &reads));
            let percent = (mib * MIB) as f64 / cost.seconds / rate * 100.0;
            println!("scan of {mib} MiB at {} MB/s: {percent:.0}% of the link, {cost}", rate / 1e6);
        }
    }
    if is_wanted("random") {
        let mut dice = fastrand::Rng::with_seed(1);
        let reads: Vec<_> = (0..300).map(|_| (dice.u64(..1 << 18) << 12, 4 * KIB)).collect();
        let cost = median(|| bench.replay(FAST, &["large --read-only".into()], &reads));
        println!("300 random reads of 4 KiB: {:.0} KiB each, {cost}", cost.mib * 1024.0 / 300.0);
    }
}

fn median(mut run: impl FnMut() -> Cost) -> Cost {
    let rounds = std::env::var("ROUNDS").map_or(3, |text| text.parse().unwrap());
    let mut costs: Vec<_> = (0..rounds).map(|_| run()).collect();
    costs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    costs[rounds / 2]
}

impl Bench {
    fn proxy(&self, rate: f64) -> Proxy {
        let proxy = Proxy::new(&self.server);
        proxy.slow_down(LATENCY, rate);
        proxy
    }

    /// On a new node, attaches with each of these arguments at once, and has each make the reads.
    fn replay(&self, rate: f64, attaches: &[String], reads: &[(u64, usize)]) -> Cost {
        let proxy = self.proxy(rate);
        let node = node(&proxy.access);
        node.run("service start");
        proxy.take();
        Cost::of(&proxy, || {
            std::thread::scope(|scope| {
                for arguments in attaches {
                    scope.spawn(|| {
                        let mut client = node.attach(arguments);
                        reads.iter().for_each(|&(offset, len)| drop(client.read(offset, len)));
                    });
                }
            })
        })
    }

    /// A fork that is not attached.
    fn fork(&self, snapshot: &str) -> String {
        let name = format!("vm-{}", fastrand::u32(..));
        self.near.run(&format!("disk create {name} --from-snapshot {snapshot}"));
        name
    }

    /// Each import is an image of its own, which has no profile.
    fn new_image(&self, workload: &Workload) -> String {
        let name = format!("image-{}", fastrand::u32(..));
        self.near.run(&format!("snapshot import {} {name}", workload.image.display()));
        name
    }

    fn boots(&self, workload: &Workload, rate: f64) -> chart::Group {
        let [first, later] = &workload.boots;
        let (proxy, chunks) = (self.proxy(rate), workload.chunks_touched());
        let (baseline, rows) = std::thread::scope(|scope| {
            // It only waits, on a link of its own.
            let baseline =
                scope.spawn(|| Cost::of(&proxy, || proxy.get_blanks(chunks, CHUNK_BYTES)));
            let cold = median(|| self.replay(rate, &[self.fork(&self.new_image(workload))], first));
            let image = self.new_image(workload);
            let teacher = self.fork(&image);
            let mut client = self.near.attach(&teacher);
            first.iter().for_each(|&(offset, len)| drop(client.read(offset, len)));
            self.near.run(&format!("disk detach {teacher}"));
            let warm = median(|| self.replay(rate, &[self.fork(&image)], later));
            let create = || format!("new-{} --create --from-snapshot {image}", fastrand::u32(..));
            let created = median(|| self.replay(rate, &[create()], later));
            (
                baseline.join().unwrap(),
                [
                    ("first boot ever", cold),
                    ("later boot", warm),
                    ("later boot, fork included", created),
                ],
            )
        });
        let title = format!("{} MB/s", rate / 1e6);
        println!("| {title} | seconds | times faster | GETs | MiB |\n|---|--:|--:|--:|--:|");
        let rows: Vec<_> =
            [("whole chunks (baseline)", baseline)].into_iter().chain(rows).collect();
        for (name, Cost { seconds, gets, mib }) in &rows {
            println!(
                "| {name} | {seconds:.2} | {:.1} | {gets} | {mib:.1} |",
                baseline.seconds / seconds
            );
        }
        chart::Group {
            title,
            bars: rows.into_iter().map(|(name, cost)| (name, cost.seconds)).collect(),
        }
    }

    fn forks(&self, workload: &Workload) {
        for count in [1, 50] {
            let image = self.new_image(workload);
            let forks: Vec<_> = (0..count).map(|_| self.fork(&image)).collect();
            println!(
                "{count} at once, with no profile: {}",
                self.replay(FAST, &forks, &workload.boots[0])
            );
        }
    }
}

impl Cost {
    /// A listing counts as a GET.
    fn of(proxy: &Proxy, work: impl FnOnce()) -> Self {
        let began = Instant::now();
        work();
        let (seconds, mut gets) = (began.elapsed().as_secs_f64(), proxy.take());
        gets.retain(|seen| seen.line.starts_with("GET"));
        let bytes: usize = gets.iter().map(|seen| seen.received_bytes).sum();
        Self { seconds, gets: gets.len(), mib: bytes as f64 / MIB as f64 }
    }
}

impl std::fmt::Display for Cost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.2} s, {} GETs, {:.1} MiB", self.seconds, self.gets, self.mib)
    }
}
