//! How long an orchestrator waits for the CSI driver. The bucket is 30 ms away. It needs root.
//!
//! `cargo bench --bench csi [-- one | many | failover]`
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

#[allow(dead_code, reason = "other benchmarks use the rest")]
#[path = "shared/cluster.rs"]
mod cluster;
#[path = "../tests/e2e/csi/driver.rs"]
mod driver;

use std::time::Instant;

use cluster::Cluster;
use driver::{Claim, Driver, mebibytes};
use mica_csi::spec::CreateVolumeRequest;
use mica_testkit::real::is_root_or_skip;
use mica_testkit::real::measure::{Spread, is_wanted, setting, titles};

fn seconds_of(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

fn row(name: &str, target_seconds: u32, round: impl FnMut(u64) -> f64) {
    let spread = Spread::of((0..setting("ROUNDS", 5)).map(round).map(|it| it * 1e3).collect());
    println!("| {name} | {spread} | {} |", target_seconds * 1000);
}

fn provide(driver: &Driver, claim: &Claim, parameters: &str) {
    driver.ok(CreateVolumeRequest { capacity_range: mebibytes(1024), ..claim.create(parameters) });
    driver.bring_up(claim);
}

/// Creates, stages and publishes `count` volumes at once.
fn at_once(count: usize, parameters: &str) -> f64 {
    let cluster = Cluster::<2>::new("");
    let driver = Driver::start(&cluster.nodes[0]);
    let claims: Vec<_> = (0..count).map(|it| Claim::filesystem(&format!("v{it}"))).collect();
    seconds_of(|| {
        std::thread::scope(|scope| {
            for claim in &claims {
                scope.spawn(|| provide(&driver, claim, parameters));
            }
        })
    })
}

/// Stages a mirrored volume whose node is lost, on its mirror or on a third node.
/// A node that is frozen does not even refuse connections, like a machine without power.
fn failover(next: usize, is_frozen: bool) -> f64 {
    let cluster = Cluster::<3>::new("--checkpoint-interval 1h");
    let (lost, next) = (Driver::start(&cluster.nodes[0]), Driver::start(&cluster.nodes[next]));
    let claim = Claim::filesystem("d");
    provide(&lost, &claim, "mirror=true");
    cluster.until_in_sync("d", "mirror");
    let written =
        lost.node.sh("cd pods/d; head -c 100M /dev/urandom >file; sync file .; cksum file");
    let daemon = lost.node.pid().unwrap();
    match is_frozen {
        true => _ = next.node.sh(&format!("kill -STOP {daemon}")),
        false => lost.node.destroy(),
    }
    let stage = next.assign(&claim);
    let seconds = seconds_of(|| _ = next.ok(stage));
    next.ok(next.publish(&claim, "d"));
    assert_eq!(next.node.sh("cd pods/d; cksum file"), written);
    next.take_down(&claim);
    if is_frozen {
        next.node.sh(&format!("kill -CONT {daemon}"));
    }
    seconds
}

fn main() {
    if !is_root_or_skip("mount") {
        return;
    }
    titles(&["Volumes of 1 GiB with ext4", "ms", "Target"]);
    if is_wanted("one") {
        row("one is created, staged and published", 2, |_| at_once(1, ""));
        row("the same, mirrored", 2, |_| at_once(1, "mirror=true"));
    }
    if is_wanted("many") {
        row("100 at once", 20, |_| at_once(100, ""));
    }
    if is_wanted("failover") {
        row("a failover to the mirror, with 100 MiB unsaved", 5, |_| failover(1, false));
        row("the same, to a third node", 5, |_| failover(2, false));
        row("the same, from a node that is frozen", 5, |_| failover(2, true));
    }
}
