//! Snapshots, forks and rollbacks of a running sandbox, through the API, with MinIO 30 ms away.
//!
//! `cargo bench --bench snapshots [-- times | chain]`.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use mica_api::client::Client;
use mica_testkit::real::measure::{
    Fio, Spread, compare, fill, is_wanted, scatter, setting, titles,
};
use mica_testkit::real::{Node, Proxy, S3Server};
use mica_testkit::{KIB, MIB, noise};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

const FORKS: u64 = 100;

struct Rig {
    client: Client,
    runtime: Runtime,
    node: Node,
    proxy: Proxy,
    _server: S3Server,
}

impl Rig {
    fn new() -> Self {
        let server = S3Server::minio();
        let proxy = Proxy::new(&server);
        let node = Node::new(env!("CARGO_BIN_EXE_mica"), &proxy.access);
        node.run("store init");
        node.run("service start --checkpoint-interval 1h --log-limit 8G");
        std::fs::write(node.path("image"), noise(1, 16 * MIB)).unwrap();
        node.run("snapshot import image base");
        node.run("snapshot warm base --pin");
        proxy.slow_down(Duration::from_millis(30), 100e6);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let connected = runtime.block_on(Client::connect(node.root.join("mica.sock"), "bench"));
        Self { client: connected.unwrap().unwrap().0, runtime, node, proxy, _server: server }
    }

    async fn post(&self, path: &str, body: Value) {
        self.client.post::<Value>(path, &body).await.unwrap();
    }

    async fn snapshot(&self, disk: &str, name: &str) {
        let body = json!({"disk": disk, "ephemeral": true});
        self.client.put::<Value>(&format!("snapshots/{name}"), &body).await.unwrap();
    }

    async fn fork(&self, name: &str, create: Value, pinned: bool) {
        let body =
            json!({"frontend": "nbd", "create": create, "ephemeral": true, "pinned": pinned});
        self.post(&format!("disks/{name}/attach"), body).await;
    }

    /// Returns the milliseconds that `work` takes, and the requests that it makes to the store.
    fn measure(&self, work: impl Future<Output = ()>) -> (f64, usize) {
        self.proxy.take();
        let began = Instant::now();
        self.runtime.block_on(work);
        (began.elapsed().as_secs_f64() * 1e3, self.proxy.take().len())
    }

    fn detach(&self, name: &str) {
        self.runtime.block_on(self.post(&format!("disks/{name}/detach"), json!({})));
    }
}

fn row(title: &str, mut round: impl FnMut(u64) -> (f64, usize)) {
    let (ms, requests): (_, Vec<_>) = (0..setting("ROUNDS", 5)).map(&mut round).unzip();
    println!("| {title} | {} | {} |", Spread::of(ms), requests.iter().sum::<usize>());
}

fn times(is_scattered: bool) {
    let rig = Rig::new();
    let mut guest = rig.node.attach("d --create --from-snapshot base --size 4G");
    match is_scattered {
        true => scatter(&mut guest, 0, 1 << 18, 1 << 20, |seed| noise(seed, 4 * KIB)),
        false => fill(&mut guest, 1, 1024),
    }
    let mut step = |seed| {
        guest.write(0, &noise(seed, 64 * KIB));
        guest.flush();
    };
    let how = if is_scattered { "in scattered pages" } else { "in order" };
    titles(&[&format!("With 1 GiB unsaved, written {how}"), "ms", "requests"]);
    step(0);
    let (ms, requests) = rig.measure(rig.snapshot("d", "first"));
    println!("| the first snapshot | {ms:.1} | {requests} |");
    row("a later snapshot", |round| {
        step(round);
        rig.measure(rig.snapshot("d", &format!("s{round}")))
    });
    let fork = |create: Value, pinned| {
        let figures = rig.measure(rig.fork("f", create, pinned));
        rig.detach("f");
        figures
    };
    row("a fork of a snapshot", |round| fork(json!({"from_snapshot": format!("s{round}")}), false));
    row("a fork of the running disk", |round| {
        step(round);
        fork(json!({"from_disk": "d"}), false)
    });
    row("a rollback", |round| {
        step(round);
        rig.measure(rig.post("disks/d/rollback", json!({"to": format!("s{round}"), "live": true})))
    });
    row("a start from a pinned template", |_| fork(json!({"from_snapshot": "base"}), true));
    let (before, mut most) = (rig.node.memory_bytes(), 0);
    row(&format!("{FORKS} forks of the running disk, 8 at a time"), |round| {
        step(round);
        let fork = async |it| rig.fork(&format!("f{it}"), json!({"from_disk": "d"}), false).await;
        let figures = rig.measure(stream::iter(0..FORKS).for_each_concurrent(8, fork));
        most = rig.node.memory_bytes().max(most);
        (0..FORKS).for_each(|it| rig.detach(&format!("f{it}")));
        figures
    });
    println!(
        "\nEach of those forks took {} KiB of memory.",
        most.saturating_sub(before) / FORKS / 1024
    );
}

/// Each step writes 64 scattered pages. The plain disk gets the same writes, and no snapshots.
fn chain() {
    let (rig, steps, pages) = (Rig::new(), setting("STEPS", 1000), 1 << 16);
    let create = |disk: &str| rig.node.attach(&format!("{disk} --create --size 256M --ephemeral"));
    let mut guests = ["chain", "plain"].map(create);
    for step in 0..steps {
        for guest in &mut guests {
            scatter(guest, step, 64, pages, |seed| noise(seed, 4 * KIB));
            guest.flush();
        }
        rig.runtime.block_on(rig.snapshot("chain", &format!("s{step}")));
    }
    let last = json!({"from_snapshot": format!("s{}", steps - 1)});
    rig.runtime.block_on(rig.fork("end", last, false));
    titles(&[
        "4K random reads, IOPS",
        &format!("after {steps} snapshots"),
        "a plain disk",
        "ratio",
    ]);
    let targets = ["end", "plain"].map(|disk| rig.node.uri(disk));
    for depth in [1, 32] {
        let options = format!("--rw=randread --bs=4k --iodepth={depth}");
        println!(
            "| depth {depth} | {} |",
            compare(&targets, 2, |it| Fio::run(it, &options).iops())
        );
    }
}

fn main() {
    if is_wanted("times") {
        [false, true].into_iter().for_each(times);
    }
    if is_wanted("chain") {
        chain();
    }
}
