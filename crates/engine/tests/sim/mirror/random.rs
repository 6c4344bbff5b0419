//! Random histories of a mirrored disk on three nodes. Every node that has the disk attached runs a
//! guest, even one that has been replaced. Each history ends with the loss of a node.
//!
//! `SEED=n` replays one history, and prints its steps. `SEEDS=a..b` runs that range.

use std::sync::atomic::Ordering::Relaxed;

use mica_format::record::RecordId;
use mica_testkit::sim::{Dice, for_each_seed};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::oracle::{Oracle, SECTOR, SECTORS, Stamps};
use super::*;
use crate::faults::{Host, OPTIONS, change_the_network, check_tasks, crash, lose, pause};

const STEPS: usize = 14;
const BYTES: usize = SECTORS * SECTOR;

struct Machine {
    node: SimNode,
    /// The disk that the guest runs on.
    served: Option<Arc<Disk>>,
    /// The guest's acknowledged writes. It outlives a killed daemon, but not a power cut.
    written: Arc<Mutex<Stamps>>,
    guest: JoinSet<()>,
    /// At most one runs at a time.
    operation: JoinSet<()>,
}

struct Run {
    world: World,
    machines: Vec<Machine>,
    oracle: Arc<Mutex<Oracle>>,
    is_verbose: bool,
}

impl Host for Machine {
    fn node(&mut self) -> &mut SimNode {
        &mut self.node
    }

    fn kill(&mut self, cuts_power: bool) {
        let is_attached = self.served.as_ref().is_some_and(|disk| !disk.is_detached());
        self.stop_guest(cuts_power || !is_attached);
        check_tasks(&mut self.operation);
        self.operation = JoinSet::new();
        self.node.ssd.crash_after(None);
        if cuts_power { self.node.cut_power() } else { self.node.kill() }
    }
}

impl Machine {
    async fn new(world: &World) -> Self {
        let node = world.peer(world.dice.pick(&["a", "b"]), OPTIONS).await;
        let written = Arc::new(Mutex::new([Default::default(); SECTORS]));
        Self { node, served: None, written, guest: JoinSet::new(), operation: JoinSet::new() }
    }

    fn disk(&self) -> Option<Arc<Disk>> {
        self.node.is_alive().then(|| self.node.engine().disk(&name("d")).unwrap())?
    }

    fn stop_guest(&mut self, forgets_writes: bool) {
        check_tasks(&mut self.guest);
        (self.guest, self.served) = Default::default();
        if forgets_writes {
            self.written = Arc::new(Mutex::new([Default::default(); SECTORS]));
        }
    }

    /// Starts a guest if the node has a disk that has none.
    fn follow_disk(&mut self, dice: &Dice, oracle: &Arc<Mutex<Oracle>>) {
        [&mut self.guest, &mut self.operation].into_iter().for_each(check_tasks);
        if self.node.is_alive() && self.disk().is_none() {
            self.stop_guest(true);
        }
        let Some(disk) = self
            .disk()
            .filter(|it| self.served.as_ref().is_none_or(|served| !Arc::ptr_eq(it, served)))
        else {
            return;
        };
        self.stop_guest(self.served.is_some());
        let (epoch, alive) = (disk.head().id.epoch, self.node.alive());
        let guest = Guest {
            disk: disk.clone(),
            epoch,
            alive,
            written: self.written.clone(),
            oracle: oracle.clone(),
            dice: dice.clone(),
        };
        self.guest.spawn(async move {
            _ = tokio::join!(biased; guest.check(), guest.write(), guest.flush())
        });
        self.served = Some(disk);
    }
}

struct Guest {
    disk: Arc<Disk>,
    epoch: u64,
    alive: Arc<std::sync::atomic::AtomicBool>,
    written: Arc<Mutex<Stamps>>,
    oracle: Arc<Mutex<Oracle>>,
    dice: Dice,
}

impl Guest {
    async fn check(&self) {
        let floor = self.oracle.lock().floor(self.epoch);
        if let Some(data) = self.disk.read(0, BYTES).await.ok().filter(|_| self.alive.load(Relaxed))
        {
            self.oracle.lock().check_read(self.epoch, &floor, &data);
        }
    }

    async fn write(&self) {
        loop {
            pause(&self.dice, &[0, 20, 1000]).await;
            let (first, stamp) = (
                self.dice.below(SECTORS as u64) as usize,
                self.oracle.lock().next_stamp(self.epoch),
            );
            let sectors = first..SECTORS.min(first + 1 + self.dice.below(24) as usize);
            let data: Vec<_> = sectors.clone().map(|sector| stamp.contents(sector)).collect();
            if apply(&self.disk, Change::write((first * SECTOR) as u64, &data.concat()))
                .await
                .is_ok()
                && self.alive.load(Relaxed)
            {
                self.written.lock()[sectors].fill(stamp);
            }
        }
    }

    async fn flush(&self) {
        loop {
            pause(&self.dice, &[5, 200, 1000]).await;
            let written = *self.written.lock();
            if (self.disk.try_flush() || flush(&self.disk).await.is_ok())
                && self.alive.load(Relaxed)
            {
                self.oracle.lock().check_flush(self.epoch, &written);
            }
        }
    }
}

impl Run {
    fn follow_disks(&mut self) {
        self.machines.iter_mut().for_each(|it| it.follow_disk(&self.world.dice, &self.oracle));
    }

    fn say(&self, what: std::fmt::Arguments) {
        if self.is_verbose {
            for (index, disk) in self.machines.iter().map(Machine::disk).enumerate() {
                let Some(disk) = disk else { continue };
                let (point, status, mirror) =
                    (disk.head().id.point(), disk.status(), disk.mirror().map(|it| it.state));
                println!(
                    "  node {index}: at {point}, {:?}, mirror {mirror:?}, {:?}",
                    status.condition, status.last_error
                );
            }
            let newest = self
                .world
                .bucket
                .keys("disks/d/")
                .into_iter()
                .take(4)
                .map(|key| RecordId::from_file_name(&key[8..]).unwrap());
            println!(
                "  store: {:?}",
                newest.map(|it| format!("{} {:?}", it.point(), it.kind)).collect::<Vec<_>>()
            );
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
            0..=6 => {
                let nodes: Vec<_> = self.machines.iter().map(|it| &it.node).collect();
                change_the_network(&self.world, &nodes, index);
            }
            7 | 8 => crash(machine, &dice, Some(70)).await,
            9 => machine.node.ssd.crash_after(Some(dice.below(30))),
            _ if machine.operation.is_empty() => {
                let operation =
                    operate(machine.node.engine().clone(), machine.disk(), dice.below(10));
                machine.operation.spawn(operation);
            }
            _ => {}
        }
        for _ in 0..2 {
            pause(&dice, &[2, 50, 1200]).await;
            self.follow_disks();
        }
    }

    /// Takes one node away at this very moment, repairs all else, and checks the disk.
    async fn lose_a_node(&mut self) {
        let index = self.world.dice.below(3) as usize;
        self.say(format_args!("node {index} is lost"));
        let lost = lose(&self.world, &mut self.machines, index).await;
        self.follow_disks();
        sleep(seconds(2)).await;
        self.machines.iter_mut().for_each(|machine| machine.stop_guest(true));
        // By now every operation has ended, and every request that was delayed has landed.
        sleep(seconds(100)).await;

        self.say(format_args!("all is quiet"));
        let mut owner = None;
        for disk in self.machines.iter().filter_map(Machine::disk) {
            match disk.sync().await {
                Ok(_) => owner = Some(disk),
                Err(_) => _ = disk.detach(true).await.unwrap(),
            }
        }
        let disk = match owner {
            Some(disk) => disk,
            None => {
                match take(
                    &self.machines[self.world.dice.below(2) as usize].node,
                    TakeoverMode::Failover,
                )
                .await
                {
                    Ok(disk) => disk,
                    // An earlier takeover has put the owner out of use, so this is the second node to go.
                    Err(TakeoverError::Refused {
                        cause: Refusal::Mirror { session, .. }, ..
                    }) if session.node == lost.node.holder.node => return,
                    Err(error) => panic!("{error}"),
                }
            }
        };
        let floor = self.oracle.lock().floor(u64::MAX);
        let data = read(&disk, 0, BYTES).await;
        self.oracle.lock().check_read(u64::MAX, &floor, &data);
        disk.detach(false).await.unwrap();
        let options = AttachOptions { read_only: true, ..AttachOptions::default() };
        let saved = self.machines[0].node.engine().attach(&name("d"), options).await.unwrap();
        assert_same(&read(&saved, 0, BYTES).await, &data);
    }
}

async fn operate(engine: Arc<mica_engine::Engine>, disk: Option<Arc<Disk>>, kind: u64) {
    let mode = |mode: &str| Edit::Set(vec![("mode".into(), mode.into())]);
    match (disk, kind) {
        (Some(disk), _) if disk.check_running().is_err() => _ = disk.detach(true).await,
        (None, 0..8) => {
            let takeover = if kind == 0 { TakeoverMode::Force } else { TakeoverMode::Failover };
            let _ = engine.take_over(&name("d"), AttachOptions::default(), takeover).await;
        }
        (None, 8) => {
            engine.replicas().drain(seconds(1)).await;
            engine.replicas().resume();
        }
        (Some(disk), 0..3) => _ = disk.sync().await,
        (Some(disk), 3) => _ = disk.edit(mode("write-through")).await,
        (Some(disk), 4..7) => _ = disk.edit(mode("write-back")).await,
        (Some(disk), 7) => _ = disk.detach(false).await,
        (Some(_), 8) => _ = engine.compact(&name("d")).await,
        _ => _ = engine.collect(GcOptions { force: true, ..EAGER }).await,
    }
}

async fn history(world: World, is_verbose: bool) {
    let mut run =
        Run { world: world.clone(), machines: Vec::new(), oracle: Arc::default(), is_verbose };
    for _ in 0..3 {
        run.machines.push(Machine::new(&world).await);
    }
    let (engine, source) =
        (run.machines[0].node.engine(), Source::Zeros { size_bytes: BYTES as u64 });
    engine
        .create_disk(&name("d"), &source, &Edit::Set(vec![("mirror".into(), "true".into())]))
        .await
        .unwrap();
    run.machines[0].node.attach("d").await;
    run.follow_disks();
    sleep(Duration::from_millis(600)).await;
    for _ in 0..=world.dice.below(2 * STEPS as u64) {
        run.step().await;
    }
    run.lose_a_node().await;
    run.say(format_args!("{} flushes were acknowledged", run.oracle.lock().flushes));
}

#[test]
fn random_failures_lose_no_flushed_write() {
    for_each_seed(0..400, |seed, is_replay| {
        simulate(seed, async |world| history(world, is_replay).await)
    });
}
