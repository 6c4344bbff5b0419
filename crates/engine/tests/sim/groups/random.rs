//! Random histories of a group of three disks on three nodes, with and without mirrors.
//!
//! A guest copies a counter from the first disk to the others in turn, and flushes each. So at any
//! instant the counters descend from disk to disk, and the last is at most one behind the first.
//!
//! `SEED=n` replays one history, and prints its steps. `SEEDS=a..b` runs that range.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use mica_engine::Engine;
use mica_testkit::sim::{Dice, for_each_seed};
use tokio::task::JoinSet;

use super::*;
use crate::faults::{Host, OPTIONS, change_the_network, check_tasks, crash, lose, pause};

const DISKS: [&str; 3] = ["a", "b", "c"];

struct Machine {
    node: SimNode,
    /// The disks that the guest runs on.
    served: Vec<Arc<Disk>>,
    guest: JoinSet<()>,
    operation: JoinSet<()>,
}

struct Run {
    world: World,
    machines: Vec<Machine>,
    /// The highest counter that was flushed to all disks. It stays 0 unless the group is mirrored.
    flushed: Arc<AtomicU64>,
    is_mirrored: bool,
    is_verbose: bool,
}

async fn counters(disks: &[Arc<Disk>]) -> Option<Vec<u64>> {
    let mut found = Vec::new();
    for disk in disks {
        found.push(u64::from_le_bytes(disk.read(0, 8).await.ok()?.try_into().unwrap()));
    }
    Some(found)
}

#[track_caller]
fn assert_one_instant(counters: &[u64], at_least: u64) {
    let is_possible = counters.is_sorted_by(|a, b| a >= b) && counters[0] <= counters[2] + 1;
    assert!(is_possible, "the disks were never at {counters:?}");
    assert!(counters[2] >= at_least, "the disks are at {counters:?}, but {at_least} was flushed");
}

async fn guest(
    disks: Vec<Arc<Disk>>,
    flushed: Option<Arc<AtomicU64>>,
    alive: Arc<AtomicBool>,
    dice: Dice,
) {
    let floor = flushed.as_ref().map_or(0, |it| it.load(Relaxed));
    let Some(found) = counters(&disks).await.filter(|_| alive.load(Relaxed)) else { return };
    // A node that has been replaced, and does not know it yet, may be behind what was flushed since.
    let is_owner = disks[0].check_ownership().await.is_ok() && disks[0].check_running().is_ok();
    assert_one_instant(&found, if is_owner && alive.load(Relaxed) { floor } else { 0 });
    // It first finishes the round that the last guest was in.
    for counter in found[0].. {
        for disk in &disks {
            pause(&dice, &[0, 0, 30, 900]).await;
            let data = counter.to_le_bytes().repeat(512);
            if apply(disk, Change::write(0, &data)).await.is_err() || flush(disk).await.is_err() {
                return;
            }
        }
        if let Some(flushed) = flushed.as_ref().filter(|_| alive.load(Relaxed)) {
            flushed.fetch_max(counter, Relaxed);
        }
    }
}

impl Host for Machine {
    fn node(&mut self) -> &mut SimNode {
        &mut self.node
    }

    fn kill(&mut self, cuts_power: bool) {
        self.stop();
        if cuts_power { self.node.cut_power() } else { self.node.kill() }
    }
}

impl Machine {
    fn disks(&self) -> Vec<Arc<Disk>> {
        let disk = |disk: &str| self.node.engine().disk(&name(disk)).unwrap();
        DISKS.into_iter().filter(|_| self.node.is_alive()).filter_map(disk).collect()
    }

    fn stop(&mut self) {
        [&mut self.guest, &mut self.operation].into_iter().for_each(check_tasks);
        (self.guest, self.operation, self.served) = Default::default();
        self.node.ssd.crash_after(None);
    }
}

impl Run {
    /// Starts a guest on each node that has all the disks, and has none on them.
    fn follow_disks(&mut self) {
        for machine in &mut self.machines {
            [&mut machine.guest, &mut machine.operation].into_iter().for_each(check_tasks);
            let disks = machine.disks();
            let is_served = |disk| machine.served.iter().any(|it| Arc::ptr_eq(it, disk));
            if disks.len() == DISKS.len() && !disks.iter().all(is_served) {
                let flushed = self.is_mirrored.then(|| self.flushed.clone());
                (machine.guest, machine.served) = (JoinSet::new(), disks.clone());
                machine.guest.spawn(guest(
                    disks,
                    flushed,
                    machine.node.alive(),
                    self.world.dice.clone(),
                ));
            }
        }
    }

    fn say(&self, what: std::fmt::Arguments) {
        if self.is_verbose {
            for (index, machine) in self.machines.iter().enumerate() {
                for disk in machine.disks() {
                    let (point, status) = (disk.head().id.point(), disk.status());
                    println!(
                        "  node {index}: {} at {point}, {:?}, {:?}",
                        disk.name(),
                        status.condition,
                        status.last_error
                    );
                }
            }
            println!("{:?}: {what}", self.world.elapsed());
        }
    }

    async fn step(&mut self) {
        let dice = self.world.dice.clone();
        let (index, kind) = (dice.below(3) as usize, dice.below(20));
        self.say(format_args!("step {kind} on node {index}"));
        let machine = &mut self.machines[index];
        match kind {
            _ if !machine.node.is_alive() => crash(machine, &dice, None).await,
            0..=3 => {
                let nodes: Vec<_> = self.machines.iter().map(|it| &it.node).collect();
                change_the_network(&self.world, &nodes, index);
            }
            4..=6 => machine.node.bucket.set_faults(held(
                Verb::Put,
                dice.pick(&["disks/a/", ".commit", ".takeover", "disks/c/"]),
            )),
            7 | 8 => crash(machine, &dice, Some(70)).await,
            9 => machine.node.ssd.crash_after(Some(dice.below(60))),
            _ if machine.operation.is_empty() => {
                let (engine, disks) = (machine.node.engine().clone(), machine.disks());
                machine.operation.spawn(operate(engine, disks, dice.pick(&DISKS), dice.below(10)));
            }
            _ => {}
        }
        for _ in 0..2 {
            pause(&dice, &[2, 50, 1500]).await;
            self.follow_disks();
        }
    }

    /// Takes one node away at this very moment, repairs all else, and checks the group on a new node.
    async fn lose_a_node(&mut self) {
        let index = self.world.dice.below(3) as usize;
        self.say(format_args!("node {index} is lost"));
        let lost = lose(&self.world, &mut self.machines, index).await;
        pause(&self.world.dice, &[0, 3000]).await;
        self.machines.iter_mut().for_each(Machine::stop);
        // Every request that was delayed has landed by then.
        sleep(seconds(100)).await;
        self.say(format_args!("all is quiet"));

        let last = self.world.peer("c", OPTIONS).await;
        let floor = match take(&last, self.world.dice.pick(&DISKS), TakeoverMode::Force).await {
            Ok(_) => self.flushed.load(Relaxed),
            // An earlier takeover has put the owner out of use, so this is the second node to go.
            Err(TakeoverError::Refused { cause: Refusal::Mirror { session, .. }, .. })
                if session.node == lost.node.holder.node =>
            {
                take(&last, "a", TakeoverMode::AcceptLoss).await.map(|_| 0).unwrap()
            }
            Err(error) => panic!("{error}"),
        };
        let mut disks = Vec::new();
        for disk in DISKS {
            let attached = last.engine().disk(&name(disk)).unwrap();
            disks.push(if let Some(disk) = attached { disk } else { last.attach(disk).await });
        }
        assert_one_instant(&counters(&disks).await.unwrap(), floor);
        self.check_restore_points(&last).await;
        assert_eq!(self.world.bucket.rewritten_key(), None);
    }

    async fn check_restore_points(&self, node: &SimNode) {
        let history = self.world.store().history(&Subject::disk(&name("b"))).await.unwrap();
        let ms = history[self.world.dice.below(history.len() as u64) as usize].time_ms
            + self.world.dice.below(2);
        let mut forks = Vec::new();
        for disk in DISKS {
            let (fork, source) =
                (name(&format!("fork-{disk}")), Source::Disk(name(disk), Some(When::Time(ms))));
            match node
                .engine()
                .attach_ephemeral(&fork, &source, &Edit::default(), Default::default())
                .await
            {
                Ok(fork) => forks.push(fork),
                Err(mica_engine::Error::Store(mica_store::Error::NoPoint(_))) => return,
                Err(error) => panic!("{error}"),
            }
        }
        assert_one_instant(&counters(&forks).await.unwrap(), 0);
    }
}

async fn operate(engine: Arc<Engine>, disks: Vec<Arc<Disk>>, asked: &str, kind: u64) {
    let is_stopped = |disk: &Arc<Disk>| matches!(disk.status().condition, Condition::Fenced);
    if disks.iter().any(is_stopped) {
        // A member that has not noticed yet is left alone, since discarding it would lose writes.
        for disk in &disks {
            let _ = disk.check_ownership().await;
        }
        if disks.iter().all(is_stopped) {
            for disk in &disks {
                let _ = disk.detach(true).await;
            }
        }
        return;
    }
    let mode = |mode: &str| Edit::Set(vec![("mode".into(), mode.into())]);
    match (disks.iter().find(|it| it.name().as_str() == asked), kind) {
        (None, 0..9) => {
            for disk in [asked].into_iter().chain(DISKS).map(name) {
                let _ =
                    engine.take_over(&disk, AttachOptions::default(), TakeoverMode::Force).await;
            }
        }
        (Some(disk), 0..3) => _ = disk.sync().await,
        (Some(disk), 3) => _ = disk.edit(mode("write-through")).await,
        (Some(disk), 4 | 5) => _ = disk.edit(mode("write-back")).await,
        (Some(disk), 6) => _ = disk.detach(false).await,
        (Some(disk), 7) => _ = engine.compact(disk.name()).await,
        _ => _ = engine.collect(GcOptions { force: true, ..EAGER }).await,
    }
}

async fn history(world: World, is_mirrored: bool, is_verbose: bool) {
    let (machines, flushed) = Default::default();
    let mut run = Run { world: world.clone(), machines, flushed, is_mirrored, is_verbose };
    for _ in 0..3 {
        let node = world.peer(world.dice.pick(&["a", "b"]), OPTIONS).await;
        let (served, guest, operation) = Default::default();
        run.machines.push(Machine { node, served, guest, operation });
    }
    let first = &run.machines[0].node;
    for disk in DISKS {
        first.create(disk, 64 << 10).await;
    }
    regroup(first, &[], &DISKS, &[("mirror", &is_mirrored.to_string())]).await.unwrap();
    run.follow_disks();
    sleep(Duration::from_millis(600)).await;
    for _ in 0..=world.dice.below(28) {
        run.step().await;
    }
    run.lose_a_node().await;
}

#[test]
fn random_failures_leave_the_members_at_one_instant() {
    for_each_seed(0..100, |seed, is_replay| {
        simulate(seed, async |world| Box::pin(history(world, seed % 2 == 0, is_replay)).await)
    });
}
