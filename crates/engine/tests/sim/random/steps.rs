//! What can happen in one step.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use mica_store::Subject;
use mica_testkit::sim::{LastToken, Order};
use tokio::time::{sleep, timeout};

use super::*;

/// How long a guest waits for a request before it gives up, as a client that disconnects does.
const GUEST_PATIENCE: Duration = Duration::from_secs(5);

impl Run {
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

    fn change_network(&self, index: usize) {
        let dice = &self.world.dice;
        let percent = || dice.pick(&[0, 0, 10, 30]);
        let faults = match dice.below(10) {
            0 => down(),
            1 => hung(),
            2 | 3 => Faults::default(),
            _ => Faults {
                refused_percent: percent(),
                lost_reply_percent: percent(),
                late_percent: percent(),
                max_delay_ms: dice.pick(&[2, 20, 300, 3000]),
                page_keys: dice.pick(&[0, 1, 2]),
                order: if dice.percent(15) { Order::Hashed } else { Order::Ascending },
                last_token: dice.pick(&[LastToken::None, LastToken::Empty]),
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
            0..3 => machine.node.kill(),
            3 => {
                machine.node.options.cache_bytes = dice.pick(&[300 << 10, 8 << 20, 1 << 30]);
                machine.node.kill();
            }
            4..8 => machine.node.ssd.crash_after(Some(dice.below(12))),
            8 => machine.node.ssd.damage_unshared("/cache/", |bytes| {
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
}
