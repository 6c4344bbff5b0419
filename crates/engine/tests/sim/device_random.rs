//! Random histories of a disk on a device: guests that work at once, switches of every policy,
//! restarts, kills, power cuts, and in every third history flushes that fail. `SEED=n` replays one.

use std::cell::RefCell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use mica_testkit::sim::{Dice, Hdd, Options, simulate};
use tokio::time::sleep;

use crate::policy::MODES;
use crate::*;

const SECTOR: usize = 512;
const SECTORS: usize = 6001;
const GUESTS: usize = 3;
/// Guests take turns every so many sectors, so they share pages and lines, but no sector.
const STRIPE: usize = 301;

/// Each sector is filled with the number of the write that made it. Zeros are write 0.
struct Model {
    /// For each sector, what it may hold after a power cut, oldest first, with when that was acknowledged.
    versions: Vec<Vec<(u32, u32)>>,
    clock: u32,
    /// The device fails flushes, so a read may show any version that a power cut could leave.
    is_faulty: bool,
    /// Set the moment that a flush is answered with an error.
    has_failed_flush: Arc<AtomicBool>,
}

/// The time of a write that was never acknowledged, or that a failed flush has put in doubt.
const PENDING: u32 = u32::MAX;

fn filled(version: u32, sectors: usize) -> Vec<u8> {
    version.to_le_bytes().repeat(sectors * SECTOR / 4)
}

impl Model {
    /// Every step of a guest begins with it, so it first takes note of a flush that has failed.
    fn tick(&mut self) -> u32 {
        if self.has_failed_flush.swap(false, Relaxed) {
            let unflushed = self.versions.iter_mut().flat_map(|versions| &mut versions[1..]);
            unflushed.for_each(|(_, at)| *at = PENDING);
        }
        self.clock += 1;
        self.clock
    }

    /// Keeps of each sector the last version acknowledged before `time`, and all later ones.
    fn settle(&mut self, time: u32) {
        self.tick();
        for versions in &mut self.versions {
            versions.drain(..versions.iter().rposition(|&(_, at)| at < time).unwrap_or(0));
        }
    }

    /// After a restart, takes what the disk has for the newest version.
    fn adopt(&mut self, bytes: &[u8], was_cut: bool) {
        let now = self.tick();
        for (number, (versions, found)) in
            self.versions.iter_mut().zip(bytes.chunks(SECTOR)).enumerate()
        {
            let oldest = if was_cut || self.is_faulty {
                0
            } else {
                versions.iter().rposition(|&(_, at)| at != PENDING).unwrap()
            };
            let version =
                versions[oldest..].iter().find(|(version, _)| filled(*version, 1) == found);
            let (version, _) = *version.unwrap_or_else(|| {
                panic!("sector {number} has {:?}, not {versions:?}", &found[..4])
            });
            versions.push((version, now));
        }
    }
}

/// Returns whether the flush succeeded.
async fn flush_for(model: &RefCell<Model>, disk: &Disk) -> bool {
    let (has_failed, (done, outcome)) =
        (model.borrow().has_failed_flush.clone(), tokio::sync::oneshot::channel());
    disk.flush(Box::new(move |flushed| {
        has_failed.fetch_or(flushed.is_err(), Relaxed);
        let _ = done.send(flushed.is_ok());
    }));
    outcome.await.unwrap_or(false)
}

async fn guest(
    (disk, drive): (&Disk, &Hdd),
    model: &RefCell<Model>,
    dice: &Dice,
    own: usize,
) -> Result<(), IoError> {
    for _ in 0..dice.below(60) {
        let stripe =
            (dice.below((SECTORS / STRIPE / GUESTS + 1) as u64) as usize * GUESTS + own) * STRIPE;
        let start =
            (stripe + dice.pick(&[0, 1, 1]) * dice.below(STRIPE as u64) as usize).min(SECTORS);
        let sectors =
            start..(start + dice.pick(&[1, 8, 24, 300])).min(stripe + STRIPE).min(SECTORS);
        let (offset, len, now) =
            (start * SECTOR, sectors.len() * SECTOR, model.borrow_mut().tick());
        let is_faulty = model.borrow().is_faulty;
        if is_faulty && dice.percent(4) {
            drive.lock().failing_flushes = 1;
        }
        match dice.below(20) {
            0..9 => {
                let (version, data) = if dice.percent(15) {
                    (0, Vec::new())
                } else {
                    (now, filled(now, sectors.len()))
                };
                model.borrow_mut().versions[sectors.clone()]
                    .iter_mut()
                    .for_each(|it| it.push((version, PENDING)));
                let change = if version == 0 {
                    Change::zero(offset as u64, len as u64)
                } else {
                    Change::write(offset as u64, &data)
                };
                match apply(disk, change).await {
                    Err(_) if is_faulty => continue,
                    written => written?,
                }
                let done = model.borrow_mut().tick();
                model.borrow_mut().versions[sectors]
                    .iter_mut()
                    .for_each(|it| it.last_mut().unwrap().1 = done);
            }
            9..16 => {
                let found = try_read(disk, offset, len).await?;
                for (versions, found) in
                    model.borrow().versions[sectors].iter().zip(found.chunks(SECTOR))
                {
                    let allowed = &versions[if is_faulty { 0 } else { versions.len() - 1 }..];
                    let is_allowed =
                        allowed.iter().any(|(version, _)| filled(*version, 1) == found);
                    assert!(is_allowed, "a stale read at {offset}");
                }
            }
            16..18 => match disk.try_flush() || flush_for(model, disk).await {
                true => model.borrow_mut().settle(now),
                false if is_faulty => {}
                false => return Err(IoError::Failed),
            },
            18 => sleep(Duration::from_millis(dice.pick(&[1, 20, 200_000]))).await,
            _ => {
                let others = [
                    ("cleaning", "acp"),
                    ("cleaning", "alru"),
                    ("cleaning", "nop"),
                    ("acp-lines", "2"),
                    ("seq-cutoff", "always"),
                    ("seq-cutoff-threshold", "100K"),
                    ("promotion", "nhit"),
                    ("promotion", "always"),
                    ("mode", "write-back"),
                ];
                let (key, value) = if dice.percent(40) {
                    ("mode", dice.pick(&MODES).0)
                } else {
                    dice.pick(&others)
                };
                disk.edit(Edit::Set(vec![(key.into(), value.into())]))
                    .await
                    .map_err(|_| IoError::Failed)?;
            }
        }
    }
    Ok(())
}

async fn history(world: World) {
    let dice = &world.dice;
    let options = Options {
        cache_bytes: dice.pick(&[1 << 20, 8 << 20]),
        line_bytes: 4096 << dice.below(5),
        log_limit_bytes: dice.pick(&[1 << 20, 64 << 20]),
        ..Options::default()
    };
    let mut node = world.node_with(options).await;
    node.ssd.set_cold_percent(dice.pick(&[0, 50]));
    node.load_classes(dice.pick(&["", "1,request_size:gt:8K,1,0"]));
    let (disk, drive) = node.create_on_device("d", filled(1, SECTORS)).await;
    set(&disk, "mode", "write-back").await;
    let model = RefCell::new(Model {
        versions: vec![vec![(1, 0)]; SECTORS],
        clock: 1,
        is_faulty: dice.percent(33),
        has_failed_flush: Arc::default(),
    });
    for _ in 0..6 {
        let (disk, alive) = (node.disk("d"), node.alive());
        node.ssd.crash_after(dice.percent(75).then(|| dice.below(400)));
        let death = async {
            while alive.load(Relaxed) {
                sleep(seconds(1)).await;
            }
        };
        tokio::select! {
            biased;
            outcome = futures::future::try_join_all((0..GUESTS).map(|own| guest((&disk, &drive), &model, dice, own))) => assert!(outcome.is_ok() || !node.is_alive()),
            () = death => {}
        }
        node.ssd.crash_after(None);
        drive.lock().failing_flushes = 0;
        if node.is_alive() {
            node.hand_over().await;
        }
        let was_cut = dice.percent(50);
        if was_cut {
            node.cut_power();
        }
        node.start().await;
        let found = read(&node.disk("d"), 0, SECTORS * SECTOR).await;
        model.borrow_mut().adopt(&found, was_cut);
    }
    // It reports whatever was lost, which would otherwise stop the detach.
    flush_for(&model, &node.disk("d")).await;
    let last = read(&node.disk("d"), 0, SECTORS * SECTOR).await;
    node.disk("d").detach(false).await.unwrap();
    node.cut_power();
    assert!(drive.lock().bytes == last, "the device does not stand alone");
}

#[test]
fn device_histories_lose_no_flushed_write_and_serve_no_stale_read() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    for seed in
        number("SEED").map_or(0..number("DEVICE_SEEDS").unwrap_or(150), |seed| seed..seed + 1)
    {
        let outcome = std::panic::catch_unwind(|| simulate(seed, history));
        assert!(outcome.is_ok(), "SEED={seed}");
    }
}
