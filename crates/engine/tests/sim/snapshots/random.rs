//! Random trees of snapshots, forks, rollbacks, persists and deletions, through crashes and GC.

use std::collections::BTreeMap;

use mica_format::Space;
use mica_testkit::sim::{Dice, for_each_seed};

use super::*;

const SIZE: usize = 512 * KIB;
const STEPS: usize = 60;
const MOST_OF_A_KIND: usize = 6;

/// What a name may hold after a power cut. `None` stands for no such name. The last is what it holds now.
type Versions = Vec<Option<Arc<[u8]>>>;

struct History {
    world: World,
    dice: Dice,
    node: SimNode,
    disks: BTreeMap<String, Versions>,
    snapshots: BTreeMap<String, Versions>,
    is_store_down: bool,
    is_verbose: bool,
}

fn now(versions: &Versions) -> Arc<[u8]> {
    versions.last().cloned().flatten().unwrap()
}

/// Notes a change, which is certain only once `work` has succeeded.
async fn change(
    versions: &mut Versions,
    to: Option<Arc<[u8]>>,
    work: impl Future<Output = Result<(), Error>>,
) -> Result<(), Error> {
    versions.push(to.clone());
    work.await.map(|()| *versions = vec![to])
}

impl History {
    fn pick(&self, names: &BTreeMap<String, Versions>) -> Option<String> {
        names.keys().nth(self.dice.below(names.len().max(1) as u64) as usize).cloned()
    }

    async fn write(&mut self, disk: &str, step: usize) -> Result<(), Error> {
        let (versions, disk) = (self.disks.get_mut(disk).unwrap(), self.node.disk(disk));
        // Only a write of one sector is certain not to be torn.
        let is_flushed = self.dice.percent(70);
        let len = if is_flushed { self.dice.pick(&[512, 4 * KIB, 70 * KIB, SIZE]) } else { 512 };
        let offset = self.dice.below(((SIZE - len) / 512 + 1) as u64) as usize * 512;
        let (mut data, is_zero) = (now(versions).to_vec(), self.dice.percent(20));
        let new = if is_zero { vec![0; len] } else { noise(step as u64, len) };
        data[offset..][..len].copy_from_slice(&new);
        match is_zero {
            true => apply(&disk, Change::zero(offset as u64, len as u64)).await.unwrap(),
            false => write(&disk, offset, &new).await,
        }
        if is_flushed {
            flush(&disk).await.unwrap();
            versions.clear();
        }
        // A power cut may keep this write, and lose earlier ones that were not flushed either.
        let earlier: Vec<_> = versions.iter().flatten().map(|it| it.to_vec()).collect();
        for mut other in earlier {
            other[offset..][..len].copy_from_slice(&new);
            versions.push(Some(other.into()));
        }
        if is_flushed {
            versions.push(Some(data.into()));
        }
        Ok(())
    }

    /// These are the steps that a crash may interrupt.
    async fn change_the_tree(&mut self, disk: String, step: usize) -> Result<(), Error> {
        let (picked, new) = (self.pick(&self.snapshots), format!("n{step}"));
        let Self { node, dice, disks, snapshots, is_store_down, .. } = self;
        let is_local = |it: &String| node.engine().snapshots().get(&name(it)).is_some();
        let (source, choice) =
            (picked.filter(|it| !*is_store_down || is_local(it)), dice.below(12));
        if self.is_verbose {
            println!("{step}: choice {choice} with disk {disk} and snapshot {source:?}");
        }
        let data = now(&disks[&disk]);
        match (choice, source) {
            (0..4, _) if snapshots.len() < MOST_OF_A_KIND => {
                let versions = snapshots.entry(new.clone()).or_insert(vec![None]);
                change(versions, Some(data), try_snapshot(node, &disk, &new, choice == 0)).await
            }
            (4 | 5, source) if disks.len() < MOST_OF_A_KIND => {
                let (source, data) = match source.filter(|_| choice == 4) {
                    Some(source) => (of(&source), now(&snapshots[&source])),
                    None => (Source::Disk(name(&disk), None), data),
                };
                // An ephemeral disk need not survive a power cut until it is flushed.
                disks.insert(new.clone(), vec![None, Some(data)]);
                try_fork(node, &source, &new).await.map(drop)
            }
            (6 | 7, Some(to)) => {
                let (versions, data) = (disks.get_mut(&disk).unwrap(), now(&snapshots[&to]));
                change(versions, Some(data), roll_back(node, &disk, &to)).await
            }
            (8, Some(snapshot)) if !*is_store_down => {
                node.engine().snapshots().persist(&name(&snapshot), false).await.map(drop)
            }
            (9, _) if !*is_store_down => node.disk(&disk).persist().await.map(drop),
            (10, _) if disks.len() > 1 && !*is_store_down => {
                let attached = node.disk(&disk);
                let is_stored = !attached.is_ephemeral();
                let detach = async { attached.detach(false).await.map(drop) };
                change(disks.get_mut(&disk).unwrap(), None, detach).await?;
                if is_stored {
                    let saved = committed(&self.world, &disk).await;
                    assert_same(&read(&saved, 0, SIZE).await, &data);
                    saved.detach(false).await.unwrap();
                    node.engine().delete(&Subject::disk(&name(&disk))).await?;
                }
                Ok(())
            }
            (_, Some(snapshot)) => {
                change(snapshots.get_mut(&snapshot).unwrap(), None, delete(node, &snapshot)).await
            }
            (_, None) => Ok(()),
        }
    }

    fn set_store_down(&mut self, is_down: bool) {
        self.is_store_down = is_down;
        self.node.bucket.set_faults(Faults {
            down: is_down,
            max_delay_ms: 40,
            ..Faults::default()
        });
    }

    /// Reads every name, and notes which of its versions it has.
    async fn check(&mut self, has_restarted: bool) {
        self.set_store_down(false);
        let settle = |name: &str, versions: &mut Versions, found: Option<Vec<u8>>| {
            let found = found.map(Arc::from);
            let allowed =
                if has_restarted { &versions[..] } else { &versions[versions.len() - 1..] };
            assert!(allowed.contains(&found), "{name} is wrong, or missing: {}", found.is_none());
            if has_restarted {
                *versions = vec![found];
            }
        };
        for (disk, versions) in &mut self.disks {
            let found = match self.node.engine().disk(&name(disk)).unwrap() {
                Some(disk) if disk.check_running().is_ok() => Some(read(&disk, 0, SIZE).await),
                Some(leaving) => leaving.detach(false).await.map(|_| None).unwrap(),
                None => None,
            };
            settle(disk, versions, found);
        }
        for (snapshot, versions) in &mut self.snapshots {
            let found = match try_fork(&self.node, &of(snapshot), "check").await {
                Ok(fork) => Some((read(&fork, 0, SIZE).await, fork.detach(false).await.unwrap()).0),
                Err(Error::Store(mica_store::Error::NotFound(_))) => None,
                Err(error) => panic!("{snapshot}: {error}"),
            };
            settle(snapshot, versions, found);
        }
    }

    async fn restart(&mut self) {
        self.node.ssd.crash_after(None);
        self.node.cut_power();
        if self.dice.percent(30) {
            self.collect().await;
        }
        self.node.start().await;
        self.set_store_down(false);
        // The node releases the names of interrupted operations meanwhile.
        sleep(seconds(5)).await;
        self.check(true).await;
    }

    async fn collect(&self) {
        let _ = self.world.node().await.engine().collect(EAGER).await;
    }

    async fn step(&mut self, step: usize) {
        for names in [&mut self.disks, &mut self.snapshots] {
            names.retain(|_, versions| versions.last().unwrap().is_some());
        }
        let Some(disk) = self.pick(&self.disks) else {
            self.set_store_down(false);
            self.node.create(&format!("n{step}"), SIZE as u64).await;
            self.disks.insert(format!("n{step}"), vec![Some(vec![0; SIZE].into())]);
            return;
        };
        let choice = self.dice.below(100);
        if self.is_verbose {
            println!("{step}: {choice} with disk {disk}");
        }
        match choice {
            0..32 => self.write(&disk, step).await.unwrap(),
            32..72 => self.change_the_tree(disk, step).await.unwrap(),
            72..78 => {
                self.node.ssd.crash_after(Some(self.dice.below(12)));
                let _ = timeout(seconds(5), self.change_the_tree(disk, step)).await;
                self.restart().await;
            }
            78..81 => self.restart().await,
            81..86 => {
                let disk = self.node.disk(&disk);
                tokio::spawn(async move { disk.sync().await });
                sleep(Duration::from_millis(self.dice.below(150))).await;
            }
            86..90 => self.collect().await,
            90..94 => self.set_store_down(!self.is_store_down),
            94..97 => sleep(seconds(self.dice.pick(&[1, 40, 100]))).await,
            _ => self.check(false).await,
        }
    }

    /// Deletes everything, and finds nothing left.
    async fn clean_up(&mut self) {
        // A deleted snapshot may remain in the store, if its upload had just ended.
        self.snapshots.retain(|_, versions| versions.last().unwrap().is_some());
        self.check(false).await;
        let (node, engine) = (&self.node, self.node.engine());
        for disk in engine.disks() {
            disk.detach(false).await.unwrap();
        }
        for snapshot in engine.snapshots().list() {
            delete(node, snapshot.name.as_str()).await.unwrap();
        }
        sleep(seconds(120)).await;
        let left = [
            pooled_bytes(node),
            node.ssd.used_bytes("/snapshots/"),
            node.ssd.used_bytes("/disks/"),
        ];
        assert_eq!((left, engine.log_usage().0), ([0; 3], [0; 2]));
        for space in [Space::Disk, Space::Snapshot] {
            for summary in engine.store().summaries(space, "").await.unwrap() {
                engine.delete(&summary.subject).await.unwrap();
            }
        }
        // A crash may have left a pin, which lapses.
        sleep(seconds(9 * DAY)).await;
        for _ in 0..2 {
            collect(node, EAGER).await;
        }
        assert_eq!(self.world.bucket.keys("chunks/"), [""; 0]);
    }
}

#[test]
fn random_trees_have_no_wrong_byte_and_leak_no_segment() {
    for_each_seed(0..80, |seed, is_verbose| {
        simulate(seed, async |world| {
            let checkpoint_interval = seconds(world.dice.pick(&[1, 60]));
            let cache_bytes = world.dice.pick(&[1 << 20, 64 << 20]);
            let options = Options { checkpoint_interval, cache_bytes, ..Options::default() };
            let (node, dice) = (world.node_with(options).await, world.dice.clone());
            let (disks, snapshots, is_store_down) = Default::default();
            let mut history =
                History { world, dice, node, disks, snapshots, is_store_down, is_verbose };
            for step in 0..STEPS {
                history.step(step).await;
            }
            history.clean_up().await;
        });
    });
}
