//! What listing many disks costs, and an idle GC of them, with MinIO 30 ms away.
//!
//! `cargo bench --bench names`. `DISKS` sets their number.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use mica_api::client::Client;
use mica_api::types::{CreateDisk, Info};
use mica_testkit::real::measure::{Spread, setting, titles};
use mica_testkit::real::{Node, Proxy, S3Server};

const TENANTS: u64 = 100;

fn create_disks(node: &Node, disks: u64) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let connected = Client::connect(node.root.join("mica.sock"), "bench").await;
        let (client, _) = connected.unwrap().unwrap();
        let create = async |number: u64| {
            let labels = [("tenant".into(), (number % TENANTS).to_string())].into();
            let request = CreateDisk { size: Some(1 << 30), labels, ..CreateDisk::default() };
            client.put::<Info>(&format!("disks/box-{number:05}"), &request).await.unwrap();
        };
        stream::iter(0..disks).for_each_concurrent(32, create).await;
    });
}

/// Returns the CPU time of the daemon `pid`, and of the commands that have ended, together.
fn cpu_seconds(pid: i32) -> f64 {
    // In `stat`, the process's own ticks and then its children's start at the 14th field.
    let ticks = |process: &str, skip: usize| -> f64 {
        let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        fields.skip(skip).take(2).map(|it| it.parse::<f64>().unwrap()).sum()
    };
    (ticks(&pid.to_string(), 11) + ticks("self", 13)) / 100.0
}

fn measure(title: &str, node: &Node, proxy: &Proxy, line: &str, rounds: u64, lines: u64) {
    let (pid, mut requests) = (node.pid().unwrap(), 0);
    let (mut cpu_ms, mut seconds) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        proxy.take();
        let (cpu_before, began) = (cpu_seconds(pid), Instant::now());
        let outcome = node.try_run(line);
        seconds.push(began.elapsed().as_secs_f64());
        cpu_ms.push((cpu_seconds(pid) - cpu_before) * 1e3);
        requests = proxy.take().len().max(requests);
        assert_eq!(outcome.stdout.lines().count() as u64, lines, "{}", outcome.stderr);
    }
    println!("| {title} | {requests} | {} | {} |", Spread::of(cpu_ms), Spread::of(seconds));
}

fn main() {
    let (disks, rounds) = (setting("DISKS", 10_000), setting("ROUNDS", 5));
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let [node, newcomer] = [(); 2].map(|()| Node::new(env!("CARGO_BIN_EXE_mica"), &proxy.access));
    node.run("store init");
    node.run("service start");
    newcomer.run("service start");
    let began = Instant::now();
    create_disks(&node, disks);
    eprintln!("Created {disks} disks in {} s.", began.elapsed().as_secs());
    proxy.slow_down(Duration::from_millis(30), 1e9);

    titles(&[&format!("{disks} disks"), "requests", "ms of CPU", "seconds"]);
    measure("`disk ls`", &node, &proxy, "disk ls", rounds, disks + 1);
    let labelled = disks.div_ceil(TENANTS) + 1;
    measure("`disk ls --label`", &node, &proxy, "disk ls --label tenant=0", rounds, labelled);
    measure("an idle `gc`", &node, &proxy, "gc", 1, 1);
    measure("the first `disk ls` of another node", &newcomer, &proxy, "disk ls", 1, disks + 1);
}
