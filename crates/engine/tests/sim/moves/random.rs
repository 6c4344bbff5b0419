//! Random histories of a disk that moves between three nodes. Every node that has it attached runs a
//! guest, which writes sectors of its own and reads those of all.
//!
//! `SEED=n` replays one history, and prints its steps. `SEEDS=a..b` runs that range.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use mica_engine::Engine;
use mica_testkit::sim::{Dice, for_each_seed};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::*;
use crate::faults::{OPTIONS, change_the_network, check_tasks, pause};
use crate::mirror::oracle::{Oracle, SECTOR, Stamp};

const SECTORS_EACH: usize = 32;
const SECTORS: usize = 3 * SECTORS_EACH;
const STEPS: u64 = 40;

type Stamps = [Stamp; SECTORS];

/// No read may find an older write than these.
struct Floors {
    stamps: Oracle,
    acknowledged: Stamps,
    flushed: Stamps,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    WriteBack,
    Mirrored,
    WriteThrough,
    Ephemeral,
}

struct Guest {
    disk: Arc<Disk>,
    index: usize,
    alive: Arc<AtomicBool>,
    floors: Arc<Mutex<Floors>>,
    dice: Dice,
}

fn assert_no_older(data: &[u8], floor: &Stamps) {
    for (sector, (data, floor)) in data.chunks(SECTOR).zip(floor).enumerate() {
        let found = Stamp::of(sector, data);
        assert!(found >= *floor, "sector {sector} has {found:?} instead of {floor:?}");
    }
}

impl Guest {
    async fn write(&self) {
        loop {
            pause(&self.dice, &[0, 20, 1000]).await;
            let first =
                self.index * SECTORS_EACH + self.dice.below(SECTORS_EACH as u64 - 8) as usize;
            let (sectors, stamp) = (
                first..=first + self.dice.below(8) as usize,
                self.floors.lock().stamps.next_stamp(1),
            );
            let data = sectors.clone().flat_map(|it| stamp.contents(it)).collect::<Vec<_>>();
            let patience = Duration::from_millis(self.dice.pick(&[1, 60_000, 60_000, 60_000]));
            let writing = apply(&self.disk, Change::write((first * SECTOR) as u64, &data));
            if timeout(patience, writing).await == Ok(Ok(())) && self.alive.load(Relaxed) {
                let floors = &mut *self.floors.lock();
                floors.acknowledged[sectors.clone()].fill(stamp);
                // The guest of an incoming node is promised more, since it outlives the owner.
                if self.disk.is_incoming() {
                    floors.flushed[sectors].fill(stamp);
                }
            }
        }
    }

    async fn flush(&self) {
        loop {
            pause(&self.dice, &[5, 200, 1000]).await;
            let (own, before) = (self.index * SECTORS_EACH.., self.floors.lock().acknowledged);
            if (self.disk.try_flush() || flush(&self.disk).await.is_ok())
                && self.alive.load(Relaxed)
            {
                let flushed = &mut self.floors.lock().flushed;
                own.take(SECTORS_EACH).for_each(|it| flushed[it] = flushed[it].max(before[it]));
            }
        }
    }

    async fn read(&self) {
        loop {
            let before = self.floors.lock().acknowledged;
            if let Some(data) = try_read(&self.disk, 0, SECTORS * SECTOR)
                .await
                .ok()
                .filter(|_| self.alive.load(Relaxed))
            {
                // A power cut during the read may have lowered the floor.
                let now = self.floors.lock().acknowledged;
                assert_no_older(&data, &std::array::from_fn(|it| before[it].min(now[it])));
            }
            pause(&self.dice, &[20, 1000]).await;
        }
    }
}

struct Machine {
    node: SimNode,
    served: Option<Arc<Disk>>,
    guest: JoinSet<()>,
    /// At most one runs at a time.
    operation: JoinSet<()>,
}

impl Machine {
    fn disk(&self) -> Option<Arc<Disk>> {
        self.node.is_alive().then(|| self.node.engine().disk(&name("d")).unwrap())?
    }

    fn is_owner(&self) -> bool {
        self.node.is_alive() && owns(&self.node)
    }
}

struct Run {
    world: World,
    kind: Kind,
    machines: Vec<Machine>,
    floors: Arc<Mutex<Floors>>,
    is_verbose: bool,
}

impl Run {
    fn say(&self, what: std::fmt::Arguments) {
        if self.is_verbose {
            for (index, disk) in self.machines.iter().map(Machine::disk).enumerate() {
                let Some(disk) = disk else { continue };
                let moving = disk.moves().unwrap().status().map(|it| (it.direction, it.state));
                println!(
                    "  node {index}: at {}, {moving:?}, {:?}",
                    disk.head().id.point(),
                    disk.status().last_error
                );
            }
            println!("{:?}: {what}", self.world.elapsed());
        }
    }

    /// Starts a guest on each node whose disk has none.
    fn follow_disks(&mut self) {
        assert!(
            self.machines.iter().filter(|it| it.is_owner()).count() <= 1,
            "there are two owners"
        );
        for (index, machine) in self.machines.iter_mut().enumerate() {
            [&mut machine.guest, &mut machine.operation].into_iter().for_each(check_tasks);
            let is_new =
                |it: &Arc<Disk>| machine.served.as_ref().is_none_or(|old| !Arc::ptr_eq(it, old));
            let Some(disk) = machine.disk().filter(is_new) else { continue };
            let (alive, floors, dice) =
                (machine.node.alive(), self.floors.clone(), self.world.dice.clone());
            (machine.served, machine.guest) = (Some(disk.clone()), JoinSet::new());
            let guest = Guest { disk, index, alive, floors, dice };
            machine.guest.spawn(async move {
                _ = tokio::join!(biased; guest.read(), guest.write(), guest.flush())
            });
        }
    }

    fn kill(&mut self, index: usize, cuts_power: bool) {
        let machine = &mut self.machines[index];
        [&mut machine.guest, &mut machine.operation].into_iter().for_each(check_tasks);
        (machine.guest, machine.operation, machine.served) = Default::default();
        machine.node.ssd.crash_after(None);
        if !cuts_power {
            return machine.node.kill();
        }
        machine.node.cut_power();
        let (Floors { acknowledged, flushed, .. }, own) =
            (&mut *self.floors.lock(), index * SECTORS_EACH);
        acknowledged[own..][..SECTORS_EACH].copy_from_slice(&flushed[own..][..SECTORS_EACH]);
    }

    async fn step(&mut self, is_rough: bool) {
        let dice = self.world.dice.clone();
        let (index, kind) = (dice.below(3) as usize, dice.below(if is_rough { 20 } else { 60 }));
        let choice = dice.below(10);
        self.say(format_args!("step {kind} with {choice} on node {index}"));
        let machine = &mut self.machines[index];
        match kind {
            _ if !machine.node.is_alive() => {
                self.kill(index, dice.percent(50));
                self.machines[index].node.start().await;
            }
            0..=4 => {
                let nodes: Vec<_> = self.machines.iter().map(|it| &it.node).collect();
                change_the_network(&self.world, &nodes, index);
            }
            5 => self.kill(index, dice.percent(50)),
            6 | 7 => machine.node.ssd.crash_after(Some(dice.below(40))),
            _ if machine.operation.is_empty() => {
                machine.operation.spawn(operate(
                    machine.node.engine().clone(),
                    machine.disk(),
                    choice,
                ));
            }
            _ => {}
        }
        for _ in 0..2 {
            pause(&dice, &[2, 50, 50, 1200, 1200, 8000]).await;
            self.follow_disks();
        }
    }

    /// May take one node away at this very moment. It then repairs all else, and checks the disk.
    async fn finish(&mut self) {
        let lost = self.world.dice.below(4) as usize;
        let is_in_sync = |it: &Machine| {
            it.is_owner() && it.disk().is_some_and(|it| state_of(&it) == Some(MoveState::InSync))
        };
        let is_protected = match self.kind {
            Kind::Mirrored | Kind::WriteThrough => true,
            Kind::WriteBack => self.machines.iter().any(is_in_sync),
            Kind::Ephemeral => false,
        };
        let lost = Some(lost).filter(|&it| it < 3 && self.kind != Kind::Ephemeral);
        self.say(format_args!("node {lost:?} is lost"));
        if let Some(index) = lost {
            self.kill(index, true);
            self.machines[index].node.vanish();
        }
        self.world.net.heal();
        for index in (0..3).filter(|&it| Some(it) != lost) {
            self.machines[index].node.bucket.set_faults(Faults::default());
            self.machines[index].node.ssd.crash_after(None);
            if !self.machines[index].node.is_alive() {
                self.kill(index, true);
                self.machines[index].node.start().await;
            }
        }
        self.follow_disks();
        sleep(seconds(2)).await;
        self.follow_disks();
        self.machines.iter_mut().for_each(|it| it.guest.abort_all());
        // By now every operation has ended, and every request that was delayed has landed.
        sleep(seconds(100)).await;

        self.say(format_args!("all is quiet"));
        let disk = match self.find_owner().await {
            Err(TakeoverError::Refused { cause: Refusal::Unprotected, .. })
                if lost.is_some() && !is_protected =>
            {
                return;
            }
            found => found.unwrap(),
        };
        let data = read(&disk, 0, SECTORS * SECTOR).await;
        assert_no_older(&data, &self.floors.lock().acknowledged);
        if disk.moves().unwrap().is_outgoing() {
            disk.moves().unwrap().call_off(false).await.unwrap();
        }
        disk.persist().await.unwrap();
        disk.detach(false).await.unwrap();
        assert_same(&read(&*committed(&self.world, "d").await, 0, data.len()).await, &data);
    }

    /// Does what an operator would, if no node serves the disk.
    async fn find_owner(&self) -> Result<Arc<Disk>, TakeoverError> {
        let alive: Vec<_> = self.machines.iter().filter(|it| it.node.is_alive()).collect();
        if let Some(owner) = alive.iter().find(|it| it.is_owner()) {
            return Ok(owner.node.disk("d"));
        }
        for disk in alive.iter().filter_map(|it| it.disk()) {
            let moves = disk.moves().unwrap();
            match state_of(&disk) {
                Some(MoveState::HandingOver) => {
                    return Ok(moves.call_off(true).await.map(|()| disk.clone()).unwrap());
                }
                Some(_) if moves.take_over(TakeoverMode::Failover).await.is_ok() => {
                    return Ok(disk);
                }
                _ => _ = disk.detach(false).await.unwrap(),
            }
        }
        match take(&alive[0].node, TakeoverMode::Failover).await {
            Err(_) => take(&alive[1].node, TakeoverMode::Failover).await,
            taken => taken,
        }
    }
}

async fn operate(engine: Arc<Engine>, disk: Option<Arc<Disk>>, choice: u64) {
    let Some(disk) = disk else {
        match choice {
            0 => _ = engine.collect(GcOptions { force: true, ..EAGER }).await,
            _ => _ = engine.attach_incoming(&name("d"), AttachOptions::default()).await,
        }
        return;
    };
    let moves = disk.moves().unwrap();
    match choice {
        _ if disk.is_incoming() && disk.check_running().is_err() => _ = disk.detach(false).await,
        0 => _ = moves.call_off(false).await,
        _ if disk.is_incoming() => {}
        1 => _ = disk.sync().await,
        // Any other detach would delete an ephemeral disk.
        _ if moves.is_outgoing() => {
            let Ok(()) = moves.begin_hand_over().await else { return };
            let _ = disk.detach(false).await;
        }
        2 if !disk.is_ephemeral() => _ = disk.detach(false).await,
        3 => _ = engine.compact(&name("d")).await,
        _ => {}
    }
}

async fn history(world: World, is_verbose: bool) {
    let kind = world.dice.pick(&[
        Kind::WriteBack,
        Kind::WriteBack,
        Kind::Mirrored,
        Kind::Mirrored,
        Kind::WriteThrough,
        Kind::Ephemeral,
    ]);
    let none = [Stamp::default(); SECTORS];
    let floors = Arc::new(Mutex::new(Floors {
        stamps: Oracle::default(),
        acknowledged: none,
        flushed: none,
    }));
    let mut run = Run { world: world.clone(), kind, machines: Vec::new(), floors, is_verbose };
    for _ in 0..3 {
        let (node, (served, guest, operation)) =
            (world.peer("a", OPTIONS).await, Default::default());
        run.machines.push(Machine { node, served, guest, operation });
    }
    let (node, source) =
        (&run.machines[0].node, Source::Zeros { size_bytes: (SECTORS * SECTOR) as u64 });
    let setting = match kind {
        Kind::Mirrored => ("mirror", "true"),
        Kind::WriteThrough => ("mode", "write-through"),
        Kind::WriteBack | Kind::Ephemeral => ("mode", "write-back"),
    };
    if kind == Kind::Ephemeral {
        ephemeral(node, source).await.sync_log().await.unwrap();
        sleep(seconds(2)).await;
    } else {
        let settings = Edit::Set(vec![(setting.0.into(), setting.1.into())]);
        node.engine().create_disk(&name("d"), &source, &settings).await.unwrap();
        node.attach("d").await;
    }
    run.say(format_args!("the disk is {kind:?}"));
    run.follow_disks();
    let is_rough = world.dice.percent(50);
    for _ in 0..=world.dice.below(STEPS) {
        run.step(is_rough).await;
    }
    run.finish().await;
}

#[test]
fn random_moves_show_one_disk_and_lose_no_flushed_write() {
    for_each_seed(0..80, |seed, is_replay| {
        simulate(seed, async |world| history(world, is_replay).await)
    });
}
