//! Random histories on several nodes, with an oracle after every step.
//!
//! `SEED=n` replays one history, and prints its steps. `SEEDS=a..b` runs that range.

mod guest;
mod observe;
mod operations;
mod oracle;
mod steps;

use std::collections::BTreeMap;
use std::sync::Arc;

use guest::{Guest, Shape};
use mica_format::Name;
use mica_testkit::sim::{Options, for_each_seed, simulate};
use oracle::Oracle;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::*;

const STEPS: usize = 90;

struct Machine {
    node: SimNode,
    guests: BTreeMap<Name, Arc<Mutex<Guest>>>,
    operations: JoinSet<()>,
    /// The names that running operations keep others from.
    busy: Arc<Mutex<Vec<Name>>>,
    /// The SSD has failed since the last power cut, so what is on it is unknown.
    is_suspect: bool,
}

struct Run {
    world: World,
    shape: Shape,
    machines: Vec<Machine>,
    oracle: Oracle,
    verbose: bool,
}

impl Run {
    fn say(&self, machine: usize, what: impl FnOnce() -> String) {
        if self.verbose {
            println!("{:>9} ms, node {machine}: {}", self.world.elapsed().as_millis(), what());
        }
    }
}

async fn history(world: World, verbose: bool) {
    let dice = &world.dice;
    // Only a disk of 1 MiB has chunk objects, and only small units make partly written pages.
    let shape = if dice.percent(4) {
        Shape { units: 260, unit_bytes: 4096 }
    } else {
        Shape { units: dice.pick(&[41, 160]), unit_bytes: 512 }
    };
    let mut machines = Vec::new();
    for _ in 0..2 + dice.below(2) {
        let options = Options {
            line_bytes: 4096 << dice.below(5),
            cache_bytes: dice.pick(&[0, 300 << 10, 300 << 10, 8 << 20]),
            log_limit_bytes: dice.pick(&[200 << 10, 1 << 20, 8 << 20]),
            checkpoint_interval: seconds(dice.pick(&[1, 10, 60])),
        };
        let node = world.node_with(options).await;
        node.ssd.set_has_links(dice.percent(90));
        node.ssd.set_cold_percent(dice.pick(&[0, 30]));
        machines.push(Machine {
            node,
            guests: BTreeMap::new(),
            operations: JoinSet::new(),
            busy: Arc::default(),
            is_suspect: false,
        });
    }
    machines[0].node.create("a", shape.bytes() as u64).await;
    let mut run = Run { oracle: Oracle::new(&world, shape), world, shape, machines, verbose };
    run.observe().await;
    for _ in 0..STEPS {
        run.step().await;
        run.observe().await;
    }
    run.settle().await;
}

#[test]
fn random_histories_keep_every_promise() {
    for_each_seed(0..250, |seed, is_replay| {
        simulate(seed, async |world| history(world, is_replay).await)
    });
}

#[test]
fn seed_replays_the_same_history() {
    let outcome = || {
        simulate(11, async |world| {
            history(world.clone(), false).await;
            (world.bucket.keys(""), world.dice.below(u64::MAX))
        })
    };
    assert_eq!(outcome(), outcome());
}
