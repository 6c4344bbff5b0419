//! What can happen in one step.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use futures::FutureExt;
use mica_engine::{AttachOptions, Condition, Engine, GcOptions, Source};
use mica_store::{Subject, When};
use tokio::time::{sleep, timeout};

use super::*;

/// How long a guest waits for a request before it gives up, as a client that disconnects does.
const GUEST_PATIENCE: Duration = Duration::from_secs(5);

impl Run {
    fn say(&self, machine: usize, what: impl FnOnce() -> String) {
        if self.verbose {
            println!("{:>9} ms, node {machine}: {}", self.world.elapsed().as_millis(), what());
        }
    }

    pub async fn step(&mut self) {
        let dice = self.world.dice.clone();
        let with_guests: Vec<_> = (0..self.machines.len())
            .filter(|&index| !self.machines[index].guests.is_empty())
            .collect();
        let anyone = dice.below(self.machines.len() as u64) as usize;
        let index = if with_guests.is_empty() || dice.percent(20) {
            anyone
        } else {
            dice.pick(&with_guests)
        };
        match dice.below(100) {
            0..48 => self.guest_step(index).await,
            48..78 => self.operation(if dice.percent(50) { anyone } else { index }),
            78..84 => self.change_network(anyone),
            84..90 => self.hurt(index).await,
            _ => {
                let pause =
                    Duration::from_millis(dice.pick(&[1, 5, 30, 200, 1500, 12_000, 70_000]));
                self.say(index, || format!("{pause:?} pass"));
                sleep(pause).await;
            }
        }
    }

    fn pick_units(&self) -> Range<usize> {
        let (dice, units) = (&self.world.dice, self.shape.units as u64);
        let len = if dice.percent(if self.shape.unit_bytes > 512 { 40 } else { 6 }) {
            units
        } else {
            1 + dice.below(dice.pick(&[2, 9, 30]))
        };
        let first = dice.below(units - len + 1) as usize;
        first..first + len as usize
    }

    async fn guest_step(&mut self, index: usize) {
        let (dice, shape, machine) = (&self.world.dice, self.shape, &self.machines[index]);
        let Some((name, guest)) =
            machine.guests.iter().nth(dice.below(machine.guests.len().max(1) as u64) as usize)
        else {
            return;
        };
        let Some(disk) = machine.node.engine().disk(name).unwrap() else { return };
        let units = self.pick_units();
        // Whole disks are often written alike, so that writers revive chunks which GC wants.
        let version = match dice.below(8) {
            0 => 0,
            _ if units.len() == shape.units => 1 + dice.below(2) as u32,
            _ => 3 + dice.below(1 << 30) as u32,
        };
        let (offset, data) =
            ((units.start * shape.unit_bytes) as u64, shape.render(units.clone(), version));
        let kind = if disk.is_read_only() { 9 } else { dice.below(10) };
        self.say(index, || {
            format!(
                "{} {units:?} of {name}, version {version}",
                ["write", "flush", "read"][usize::from(kind > 5) + usize::from(kind > 7)]
            )
        });
        let outcome = match kind {
            0..6 => {
                guest.lock().submit(units.clone(), version);
                let change = if version == 0 && dice.percent(70) {
                    Change::zero(offset, data.len() as u64)
                } else {
                    Change::write(offset, &data)
                };
                let written = timeout(GUEST_PATIENCE, apply(&disk, change)).await;
                written.map(|written| {
                    written.map(|()| {
                        machine.node.is_alive().then(|| guest.lock().acknowledge(units, version))
                    })
                })
            }
            6..8 => {
                let began = guest.lock().now();
                let (racer, racing_guest, alive) =
                    (disk.clone(), guest.clone(), machine.node.alive());
                let mut race = Some(move || {
                    racing_guest.lock().submit(units.clone(), version);
                    if racer.try_write(&[Change::write(offset, &data)]) == 1 && alive.load(Relaxed)
                    {
                        racing_guest.lock().acknowledge(units, version);
                    }
                });
                machine.node.ssd.during_sync(dice.percent(40).then(|| {
                    Box::new(move || race.take().into_iter().for_each(|race| race())) as _
                }));
                let flushed = timeout(GUEST_PATIENCE, flush(&disk)).await;
                machine.node.ssd.during_sync(None);
                flushed.map(|flushed| {
                    flushed.map(|()| machine.node.is_alive().then(|| guest.lock().flushed(began)))
                })
            }
            _ => {
                let read =
                    timeout(GUEST_PATIENCE, try_read(&disk, offset as usize, data.len())).await;
                read.map(|read| {
                    read.map(|bytes| {
                        guest.lock().saw(units.start, &shape.parse(units.start, &bytes));
                        Some(())
                    })
                })
            }
        };
        let may_fail = || !machine.node.is_alive() || disk.check_running().is_err();
        if outcome == Ok(Err(IoError::Failed)) && !may_fail() {
            // A replaced owner's root is nobody's concern, even before it has found that out.
            let state =
                self.world.store().listing(&Subject::disk(name)).await.unwrap().state().unwrap();
            assert!(
                guest.lock().writer.is_some() && state.epoch > disk.head().id.epoch,
                "a request failed: {:?}",
                disk.status()
            );
        }
    }

    /// Starts an operation that runs beside the following steps, unless its names are busy there.
    fn operation(&mut self, index: usize) {
        let dice = self.world.dice.clone();
        let (disk, other, snapshot) = (name(dice.pick(&["a", "a", "b"])), name("b"), name("s"));
        let machine = &self.machines[index];
        let (engine, guest) = (machine.node.engine().clone(), machine.guests.get(&disk).cloned());
        let (promised, alive, since) = (
            self.oracle.promised.clone(),
            machine.node.alive(),
            guest.as_ref().map(|guest| guest.lock().now()),
        );
        let promise = move |head| {
            promised.lock().extend(
                guest
                    .zip(since)
                    .filter(|_| alive.load(Relaxed))
                    .map(|(guest, since)| (guest, head, since)),
            )
        };
        let attached = engine.disk(&disk).unwrap();
        let choice = dice.below(20);
        let names = match choice {
            0..12 | 18 => vec![disk.clone()],
            12 | 13 => vec![snapshot.clone()],
            14 => vec![other.clone(), disk.clone()],
            _ => Vec::new(),
        };
        if names.iter().any(|name| machine.busy.lock().contains(name)) {
            return;
        }
        self.say(index, || {
            format!(
                "operation {choice} on {disk}, which is {:?} here",
                attached.as_ref().map(|disk| disk.status().condition)
            )
        });
        let work = async move {
            match (choice, attached) {
                (0..10, None) => {
                    let options = AttachOptions {
                        force: dice.percent(45),
                        read_only: dice.percent(20),
                        prefetch: 2,
                        ..Default::default()
                    };
                    engine.attach(&disk, options).await.map(drop)
                }
                (0..6, Some(attached)) if attached.status().condition == Condition::Fenced => {
                    match dice.percent(50) {
                        true => attached.detach(true).await.map(drop),
                        false => engine
                            .rescue(&disk, &name(&format!("rescued-{}", dice.below(1 << 30))))
                            .await
                            .map(promise),
                    }
                }
                (0..3, Some(attached)) => {
                    attached.detach(false).await.map(|_| promise(attached.head()))
                }
                (3..12, Some(attached)) => attached.sync().await.map(promise),
                (10, None) => engine
                    .roll_back(&disk, &any_source(&engine, &disk, &dice).await)
                    .await
                    .map(drop),
                (11, None) if disk == other => engine.delete(&Subject::disk(&disk)).await,
                (18, None) => engine.undelete(&disk).await.map(drop),
                (12, attached) => {
                    let last_commit = attached.is_none_or(|disk| disk.is_read_only());
                    engine.create_snapshot(&disk, &snapshot, last_commit).await.map(|head| {
                        if !last_commit {
                            promise(head)
                        }
                    })
                }
                (13, _) => engine.delete(&Subject::snapshot(&snapshot)).await,
                (14, _) => engine
                    .create_disk(
                        &other,
                        &any_source(&engine, &name("a"), &dice).await,
                        &Default::default(),
                    )
                    .await
                    .map(drop),
                (15.., _) => {
                    let options = GcOptions {
                        grace: Duration::ZERO,
                        keep: Some(seconds(dice.pick(&[0, 0, 30]))),
                        dry_run: false,
                        force: dice.percent(30),
                    };
                    engine.collect(options).await.map(drop)
                }
                _ => Ok(()),
            }
        };
        let (busy, verbose) = (machine.busy.clone(), self.verbose);
        busy.lock().extend(names.clone());
        self.machines[index].operations.spawn(work.map(move |outcome| {
            busy.lock().retain(|name| !names.contains(name));
            if verbose {
                println!("    node {index}: operation {choice} ends with {outcome:?}");
            }
        }));
    }

    fn change_network(&self, index: usize) {
        let dice = &self.world.dice;
        let percent = || dice.pick(&[0, 0, 10, 30]);
        let faults = match dice.below(10) {
            0 => down(),
            1 => Faults { hung: true, ..Default::default() },
            2 | 3 => Faults::default(),
            _ => Faults {
                refused_percent: percent(),
                lost_reply_percent: percent(),
                late_percent: percent(),
                max_delay_ms: dice.pick(&[2, 20, 300, 3000]),
                page_keys: dice.pick(&[0, 1, 2]),
                ..Default::default()
            },
        };
        self.say(index, || format!("{faults:?}"));
        self.machines[index].node.bucket.set_faults(faults);
    }

    async fn hurt(&mut self, index: usize) {
        let (dice, kind) = (self.world.dice.clone(), self.world.dice.below(12));
        self.say(index, || format!("harm {kind}"));
        let machine = &mut self.machines[index];
        match kind {
            0..4 => machine.node.kill(),
            4..8 => machine.node.ssd.crash_after(Some(dice.below(12))),
            8 => machine.node.ssd.damage("/cache/", |bytes| {
                bytes.iter_mut().step_by(777).for_each(|byte| *byte ^= 1)
            }),
            9 => machine
                .node
                .ssd
                .set_capacity(machine.node.ssd.used_bytes("") + dice.below(40_000) as usize),
            10 if dice.percent(30) => {
                machine.node.ssd.set_failing_syncs(true);
                machine.is_suspect = true;
            }
            _ => machine.node.ssd.set_capacity(usize::MAX),
        }
    }

    async fn restart(&mut self, index: usize) {
        while !self.machines[index].node.is_alive() {
            let power_cut = self.world.dice.percent(50) || self.machines[index].is_suspect;
            self.say(index, || format!("restarts, power cut: {power_cut}"));
            let machine = &mut self.machines[index];
            machine.operations.abort_all();
            machine.busy = Arc::default();
            machine.is_suspect = false;
            machine.node.ssd.set_failing_syncs(false);
            machine.node.ssd.set_capacity(usize::MAX);
            machine
                .node
                .ssd
                .crash_after(self.world.dice.percent(15).then(|| self.world.dice.below(10)));
            if power_cut {
                machine.node.cut_power();
                machine.guests.values().for_each(|guest| guest.lock().lose_power());
            }
            machine.node.start().await;
        }
    }

    /// Brings the guests in line with what is attached, and has the oracle look at everything.
    pub async fn observe(&mut self) {
        for index in 0..self.machines.len() {
            self.restart(index).await;
        }
        let disks = self
            .machines
            .iter()
            .filter(|machine| machine.node.is_alive())
            .flat_map(|machine| machine.node.engine().disks());
        let readers = disks.filter(|disk| disk.is_read_only() && disk.check_running().is_ok());
        self.oracle.pinned = readers.map(|disk| disk.head().contents.root).collect();
        self.oracle.check().await;
        for machine in self.machines.iter_mut().filter(|machine| machine.node.is_alive()) {
            while let Some(ended) = machine.operations.try_join_next() {
                assert!(!ended.is_err_and(|error| error.is_panic()));
            }
            let statuses = machine.node.engine().statuses();
            let unopened = statuses.iter().find(|status| {
                status.condition == Condition::Failed
                    && !machine.is_suspect
                    && !machine.node.ssd.is_limited()
            });
            assert!(unopened.is_none(), "{unopened:?}");
            let disks = machine.node.engine().disks();
            machine.guests.retain(|name, guest| {
                disks.iter().any(|disk| {
                    disk.name() == name
                        && disk.writer() == guest.lock().writer
                        && !disk.is_read_only()
                })
            });
            for disk in disks {
                let head = disk.head();

                if Some(head.id.writer) == disk.writer() && head.id.kind.keeps_hold() {
                    self.oracle.count(disk.name(), head.id);
                }
                if !machine.guests.contains_key(disk.name())
                    && disk.check_running().is_ok()
                    && self.oracle.can_read(&head.contents.root)
                {
                    let guest = Arc::new(Mutex::new(Guest::new(
                        disk.writer(),
                        &self.oracle.versions(&head.contents.root),
                    )));
                    self.oracle.writers.extend(disk.writer().map(|writer| (writer, guest.clone())));
                    machine.guests.insert(disk.name().clone(), guest);
                }
            }
        }
    }

    /// With all faults lifted: promise 6 for each owner, and promise 9 for each one that was replaced.
    pub async fn settle(&mut self) {
        for round in 0..3 {
            for machine in &mut self.machines {
                machine.node.bucket.set_faults(Faults::default());
                machine.node.ssd.crash_after(None);
                machine.node.ssd.set_capacity(usize::MAX);
                if round == 0
                    && (machine.is_suspect
                        || machine
                            .node
                            .engine()
                            .statuses()
                            .iter()
                            .any(|it| it.condition == Condition::Failed))
                {
                    machine.node.kill();
                }
            }
            self.observe().await;
            self.machines.iter().for_each(|machine| machine.node.ssd.crash_after(None));
            sleep(seconds(200)).await;
        }
        self.observe().await;
        for machine in &self.machines {
            for (name, guest) in &machine.guests {
                let disk = machine.node.disk(name.as_str());
                let first_read = try_read(&disk, 0, self.shape.bytes()).await;
                sleep(seconds(60)).await;
                let state = self
                    .world
                    .store()
                    .listing(&Subject::disk(name))
                    .await
                    .unwrap()
                    .state()
                    .unwrap();
                let is_replaced = disk.writer().is_some_and(|writer| {
                    state.epoch > disk.head().id.epoch && state.writer != writer
                });
                if disk.status().condition == Condition::Fenced {
                    continue;
                }
                assert!(!is_replaced, "the replaced owner of {name} goes on");
                let found = self.shape.parse(0, &first_read.unwrap());
                guest.lock().saw(0, &found);
                assert_eq!(
                    (disk.status().unsaved_bytes, self.oracle.versions(&disk.head().contents.root)),
                    (0, found)
                );
            }
        }
        self.oracle.check_history().await;
        sleep(seconds(100)).await;
        self.machines.iter().for_each(|machine| drop(machine.node.bucket.take_requests()));
        sleep(seconds(600)).await;
        for machine in &self.machines {
            let requests = machine.node.bucket.take_requests();
            assert!(requests.is_empty(), "an idle node asks for {requests:?}");
        }
    }
}

/// The snapshot, the disk as it is, or one of its restore points.
async fn any_source(engine: &Engine, disk: &Name, dice: &mica_testkit::sim::Dice) -> Source {
    let history = engine.store().history(&Subject::disk(disk)).await.unwrap_or_default();
    match dice.below(3) {
        0 => Source::Snapshot(name("s")),
        1 if !history.is_empty() => Source::Disk(
            disk.clone(),
            Some(When::Point(history[dice.below(history.len() as u64) as usize].id.point())),
        ),
        _ => Source::Disk(disk.clone(), None),
    }
}
