//! The faults that the random histories of several nodes have in common.

use mica_testkit::sim::{Dice, NetFaults, Options};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::*;

pub const OPTIONS: Options = Options {
    cache_bytes: 1 << 20,
    line_bytes: 64 << 10,
    log_limit_bytes: 1 << 20,
    checkpoint_interval: Duration::from_secs(3),
};

/// A node, with the guest and the operations that end when it is killed.
pub trait Host {
    fn node(&mut self) -> &mut SimNode;
    fn kill(&mut self, cuts_power: bool);
}

/// Kills the node or cuts its power. It starts again at once, or else with the given chance.
pub async fn crash(machine: &mut impl Host, dice: &Dice, restart_percent: Option<u64>) {
    machine.kill(dice.percent(50));
    if restart_percent.is_none_or(|it| dice.percent(it)) {
        machine.node().start().await;
    }
}

/// Takes one node away for good, and repairs all else. It returns the lost one.
pub async fn lose<M: Host>(world: &World, machines: &mut Vec<M>, index: usize) -> M {
    let mut lost = machines.remove(index);
    lost.kill(true);
    lost.node().vanish();
    world.net.heal();
    for machine in machines {
        machine.node().bucket.set_faults(Faults::default());
        machine.node().ssd.crash_after(None);
        if !machine.node().is_alive() {
            machine.kill(true);
            machine.node().start().await;
        }
    }
    lost
}

pub fn pause(dice: &Dice, choices_ms: &[u64]) -> tokio::time::Sleep {
    sleep(Duration::from_millis(dice.below(dice.pick(choices_ms) + 1)))
}

pub fn check_tasks(tasks: &mut JoinSet<()>) {
    while let Some(ended) = tasks.try_join_next() {
        ended.unwrap_or_else(|error| assert!(error.is_cancelled(), "{error}"));
    }
}

/// Damages the links of one of three nodes, or repairs those of all.
pub fn change_the_network(World { dice, net, .. }: &World, nodes: &[&SimNode], index: usize) {
    match dice.below(7) {
        0 | 1 => {
            let other = nodes[(index + 1 + dice.below(2) as usize) % 3];
            net.cut(&nodes[index].address(), &other.address());
        }
        2 => net.set_faults(NetFaults {
            max_delay_ms: dice.pick(&[5, 100, 900]),
            reset_percent: dice.pick(&[0, 3]),
            ..NetFaults::default()
        }),
        3 | 4 => {
            net.heal();
            nodes.iter().for_each(|node| node.bucket.set_faults(Faults::default()));
        }
        _ => {
            let flaky = Faults {
                refused_percent: 10,
                lost_reply_percent: 15,
                late_percent: 10,
                max_delay_ms: 300,
                ..Faults::default()
            };
            let slow = Faults { max_delay_ms: 800, ..Faults::default() };
            let faults =
                [flaky.clone(), flaky, slow.clone(), slow, down(), held(Verb::Put, "packs/")];
            nodes[index].bucket.set_faults(faults[dice.below(6) as usize].clone());
        }
    }
}
