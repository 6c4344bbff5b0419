//! An SSD that keeps only what was synced, and any part of the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Error, ErrorKind, IoSlice, Result};
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use mica_engine::files::{Drive, File, Files, Latency, ReadTarget, Wait};
use parking_lot::{Mutex, MutexGuard};

use super::ring::new_descriptor;
use super::{Dice, Hdd};

const BLOCK: usize = 4096;
const SECTOR: usize = 512;

#[derive(Clone)]
pub struct Ssd(Arc<Mutex<State>>);

type Hook = Box<dyn FnMut() + Send>;

struct State {
    dice: Dice,
    /// `None` is a folder.
    names: Names,
    synced_names: Names,
    /// The process that has the files open.
    alive: Arc<AtomicBool>,
    changes_until_crash: Option<u64>,
    capacity_bytes: usize,
    failing_syncs: bool,
    failing_writes: bool,
    cold_percent: u64,
    during_sync: Option<Hook>,
    has_links: bool,
    written_bytes: usize,
    read_bytes: usize,
    /// They are in the same machine.
    drives: BTreeMap<PathBuf, Hdd>,
}

type Names = BTreeMap<PathBuf, Option<Arc<Mutex<Inode>>>>;

#[derive(Default)]
struct Inode {
    bytes: Vec<u8>,
    synced_len: usize,
    /// These blocks were punched, and take no space.
    holes: BTreeSet<usize>,
    /// For each block that changed since the last sync, what it held before each change.
    versions: BTreeMap<usize, Vec<Vec<u8>>>,
}

impl Inode {
    fn block(&self, number: usize) -> Vec<u8> {
        let rest = self.bytes.get(number * BLOCK..).unwrap_or_default();
        let mut block = rest[..rest.len().min(BLOCK)].to_vec();
        block.resize(BLOCK, 0);
        block
    }

    fn write(&mut self, bytes: &[u8], at: usize) {
        for number in at / BLOCK..(at + bytes.len()).div_ceil(BLOCK) {
            let before = self.block(number);
            self.versions.entry(number).or_default().push(before);
            self.holes.remove(&number);
        }
        self.bytes.resize(self.bytes.len().max(at + bytes.len()), 0);
        self.bytes[at..at + bytes.len()].copy_from_slice(bytes);
    }

    fn used_bytes(&self) -> usize {
        self.bytes.len() - self.holes.range(..self.bytes.len() / BLOCK).count() * BLOCK
    }

    /// Each unsynced block ends up as any of its versions, a mix of two by sector, or garbage.
    fn cut_power(&mut self, dice: &Dice, keep_percent: u64) {
        for (number, versions) in std::mem::take(&mut self.versions) {
            if dice.percent(keep_percent) {
                continue;
            }
            let older = &versions
                [if dice.percent(60) { 0 } else { dice.below(versions.len() as u64) as usize }];
            let (garbage, torn) = (dice.percent(10), dice.percent(30));
            let end = self.bytes.len().min((number + 1) * BLOCK);
            let block = self.bytes.get_mut(number * BLOCK..end).unwrap_or_default();
            for (sector, old) in block.chunks_mut(SECTOR).zip(older.chunks(SECTOR)) {
                if garbage {
                    sector.fill(dice.below(256) as u8);
                } else if !torn || dice.percent(50) {
                    sector.copy_from_slice(&old[..sector.len()]);
                }
            }
        }
        if self.bytes.len() > self.synced_len && !dice.percent(keep_percent.max(50)) {
            self.bytes.truncate(
                self.synced_len + dice.below((self.bytes.len() - self.synced_len) as u64) as usize,
            );
        }
        self.synced_len = self.bytes.len();
        self.holes.split_off(&(self.bytes.len() / BLOCK));
    }
}

impl Ssd {
    pub fn new(dice: &Dice) -> Self {
        let names: Names = ["/disks", "/cache"].map(|dir| (dir.into(), None)).into();
        Self(Arc::new(Mutex::new(State {
            dice: dice.clone(),
            synced_names: names.clone(),
            names,
            alive: Arc::default(),
            changes_until_crash: None,
            capacity_bytes: usize::MAX,
            failing_syncs: false,
            failing_writes: false,
            cold_percent: 0,
            during_sync: None,
            has_links: true,
            written_bytes: 0,
            read_bytes: 0,
            drives: BTreeMap::new(),
        })))
    }

    /// The files as the process `alive` sees them. Once that is false, it can do nothing to them.
    pub fn mount(&self, alive: &Arc<AtomicBool>) -> Arc<dyn Files> {
        self.0.lock().alive = alive.clone();
        Arc::new(Mount { ssd: self.clone(), alive: alive.clone() })
    }

    /// Kills the process at its change to the files after `changes` more. A write is then cut short.
    pub fn crash_after(&self, changes: Option<u64>) {
        self.0.lock().changes_until_crash = changes;
    }

    /// With `None`, the path leads nowhere.
    pub fn connect(&self, path: &str, drive: Option<&Hdd>) {
        let drives = &mut self.0.lock().drives;
        drives.remove(Path::new(path));
        drives.extend(drive.map(|drive| (path.into(), drive.clone())));
    }

    pub fn set_capacity(&self, bytes: usize) {
        self.0.lock().capacity_bytes = bytes;
    }

    pub fn is_limited(&self) -> bool {
        self.0.lock().capacity_bytes < usize::MAX
    }

    pub fn set_failing_writes(&self, failing: bool) {
        self.0.lock().failing_writes = failing;
    }

    pub fn set_failing_syncs(&self, failing: bool) {
        self.0.lock().failing_syncs = failing;
    }

    /// Without links, the cache is as on another filesystem than the logs.
    pub fn set_has_links(&self, has_links: bool) {
        self.0.lock().has_links = has_links;
    }

    /// Returns the bytes that were written to files since the last call.
    pub fn take_written_bytes(&self) -> usize {
        std::mem::take(&mut self.0.lock().written_bytes)
    }

    /// Returns the bytes that were read from files since the last call.
    pub fn take_read_bytes(&self) -> usize {
        std::mem::take(&mut self.0.lock().read_bytes)
    }

    /// How many reads find their bytes not in memory.
    pub fn set_cold_percent(&self, percent: u64) {
        self.0.lock().cold_percent = percent;
    }

    /// Runs `hook` in the middle of every sync of a log segment, as another thread could.
    pub fn during_sync(&self, hook: Option<Hook>) {
        self.0.lock().during_sync = hook;
    }

    pub fn cut_power(&self) {
        let state = &mut *self.0.lock();
        state.alive.store(false, Relaxed);
        state.drives.values().for_each(|drive| drive.lock().cut_power(&state.dice));
        let keep_percent = state.dice.pick(&[0, 0, 50, 90, 99]);
        let paths: BTreeSet<_> =
            state.names.keys().chain(state.synced_names.keys()).cloned().collect();
        let mut names = Names::new();
        for path in paths {
            let side =
                if state.dice.percent(keep_percent) { &state.names } else { &state.synced_names };
            let has_parent = path
                .parent()
                .is_some_and(|parent| parent == Path::new("/") || names.contains_key(parent));
            if let Some(entry) = side.get(&path).filter(|_| has_parent) {
                entry.iter().for_each(|inode| inode.lock().cut_power(&state.dice, keep_percent));
                names.insert(path, entry.clone());
            }
        }
        (state.synced_names, state.names) = (names.clone(), names);
    }

    /// The bytes in the files whose path holds `text`.
    pub fn used_bytes(&self, text: &str) -> usize {
        self.0.lock().used_bytes(text)
    }

    /// As [`Self::damage`], but it spares the files that also have a name without `text`.
    pub fn damage_unshared(&self, text: &str, change: impl Fn(&mut Vec<u8>)) {
        let state = self.0.lock();
        let names = || state.names.iter().chain(&state.synced_names);
        let others = names().filter(|(path, _)| !path.to_string_lossy().contains(text));
        let shared: Vec<_> =
            others.filter_map(|(_, inode)| inode.as_ref().map(Arc::as_ptr)).collect();
        for inode in state.files(text).filter(|inode| !shared.contains(&Arc::as_ptr(inode))) {
            change(&mut inode.lock().bytes);
        }
    }

    /// Changes the files whose path holds `text`, as corruption would.
    pub fn damage(&self, text: &str, mut change: impl FnMut(&mut Vec<u8>)) {
        let state = self.0.lock();
        for inode in state.files(text) {
            let mut inode = inode.lock();
            change(&mut inode.bytes);
            inode.synced_len = inode.synced_len.min(inode.bytes.len());
        }
    }
}

impl State {
    fn files(&self, text: &str) -> impl Iterator<Item = &Arc<Mutex<Inode>>> {
        let mut seen = BTreeSet::new();
        self.names
            .iter()
            .filter(move |(path, _)| path.to_string_lossy().contains(text))
            .filter_map(|(_, inode)| inode.as_ref())
            .filter(move |inode| seen.insert(Arc::as_ptr(inode)))
    }

    fn used_bytes(&self, text: &str) -> usize {
        self.files(text).map(|inode| inode.lock().used_bytes()).sum()
    }

    fn crashes_now(&mut self) -> bool {
        let crashes = self.changes_until_crash == Some(0);
        self.changes_until_crash =
            self.changes_until_crash.and_then(|changes| changes.checked_sub(1));
        if crashes {
            self.alive.store(false, Relaxed);
        }
        crashes
    }
}

#[derive(Clone)]
struct Mount {
    ssd: Ssd,
    alive: Arc<AtomicBool>,
}

fn killed() -> Error {
    Error::other("the process was killed")
}

impl Mount {
    fn look(&self) -> Result<MutexGuard<'_, State>> {
        if self.alive.load(Relaxed) { Ok(self.ssd.0.lock()) } else { Err(killed()) }
    }

    fn change(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = self.look()?;
        if state.crashes_now() { Err(killed()) } else { Ok(state) }
    }
}

struct OpenDrive(Mount, Hdd);

impl Drive for OpenDrive {
    fn size_bytes(&self) -> u64 {
        self.1.lock().bytes.len() as u64
    }

    fn read(&self, buffer: &mut [u8], at: u64) -> Result<()> {
        self.0.look().and_then(|_| self.1.lock().read(buffer, at as usize))
    }

    fn write(&self, bytes: &[u8], at: u64) -> Result<()> {
        self.0.change().and_then(|_| self.1.lock().write(bytes, at as usize))
    }

    fn zero(&self, bytes: std::ops::Range<u64>) -> Result<()> {
        self.write(&vec![0; (bytes.end - bytes.start) as usize], bytes.start)
    }

    fn can_discard(&self) -> bool {
        self.1.lock().can_discard
    }

    fn discard(&self, bytes: std::ops::Range<u64>) -> Result<()> {
        let (at, len) = (bytes.start as usize, (bytes.end - bytes.start) as usize);
        self.0.change().and_then(|_| self.1.lock().discard(at, len))
    }

    fn sync(&self) -> Result<()> {
        self.0.change().and_then(|state| self.1.lock().sync(&state.dice))
    }

    fn latency(&self) -> Latency {
        self.1.lock().latency()
    }

    fn change_stamp(&self) -> Option<String> {
        Some(self.1.lock().change_stamp())
    }
}

impl Files for Mount {
    fn open_drive(&self, path: &Path) -> Result<Arc<dyn Drive>> {
        let drive = self.look()?.drives.get(path).cloned().ok_or(ErrorKind::NotFound)?;
        Ok(Arc::new(OpenDrive(self.clone(), drive)))
    }

    fn is_same_drive(&self, one: &Path, other: &Path) -> bool {
        one == other
    }

    fn lasting_path(&self, path: &Path) -> Result<PathBuf> {
        Ok(path.into())
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn File>> {
        let mut state = self.change()?;
        state.names.get(path.parent().unwrap()).ok_or(ErrorKind::NotFound)?;
        let inode =
            state.names.entry(path.into()).or_insert_with(|| Some(Arc::default())).clone().unwrap();
        Ok(Arc::new_cyclic(|this: &Weak<Open>| Open {
            descriptor: new_descriptor(this.clone()),
            mount: self.clone(),
            inode,
            is_segment: path.to_string_lossy().contains("/log."),
        }))
    }

    fn remove(&self, path: &Path) -> Result<()> {
        self.change()?.names.remove(path).map(drop).ok_or(ErrorKind::NotFound.into())
    }

    fn link(&self, from: &Path, to: &Path) -> Result<()> {
        let mut state = self.change()?;
        state.has_links.then_some(()).ok_or(ErrorKind::CrossesDevices)?;
        state.names.get(to.parent().unwrap()).ok_or(ErrorKind::NotFound)?;
        state.names.get(to).map_or(Ok(()), |_| Err(ErrorKind::AlreadyExists))?;
        let inode = state.names.get(from).cloned().ok_or(ErrorKind::NotFound)?;
        state.names.insert(to.into(), inode);
        Ok(())
    }

    /// A power cut may leave the file with either name, with both, or with none.
    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.link(from, to)?;
        self.ssd.0.lock().names.remove(from);
        Ok(())
    }

    fn create_dir(&self, path: &Path) -> Result<()> {
        let folders = path.ancestors().filter(|folder| folder.parent().is_some());
        self.change()?.names.extend(folders.map(|folder| (folder.into(), None)));
        Ok(())
    }

    fn list(&self, path: &Path) -> Result<Vec<String>> {
        let state = self.look()?;
        let children = state.names.keys().filter(|child| child.parent() == Some(path));
        Ok(children.map(|child| child.file_name().unwrap().to_string_lossy().into()).collect())
    }

    fn remove_dir(&self, path: &Path) -> Result<()> {
        if self.list(path)?.is_empty() {
            self.remove(path)
        } else {
            Err(ErrorKind::DirectoryNotEmpty.into())
        }
    }

    fn sync_dir(&self, path: &Path) -> Result<()> {
        let state = &mut *self.change()?;
        let is_child = |child: &PathBuf| child.parent() == Some(path);
        state.synced_names.retain(|child, _| !is_child(child));
        state.synced_names.extend(
            state
                .names
                .iter()
                .filter(|(child, _)| is_child(child))
                .map(|(child, inode)| (child.clone(), inode.clone())),
        );
        Ok(())
    }
}

struct Open {
    descriptor: RawFd,
    mount: Mount,
    inode: Arc<Mutex<Inode>>,
    is_segment: bool,
}

impl File for Open {
    fn read_at(&self, buffer: &mut [u8], at: u64, wait: Wait) -> Result<()> {
        let mut state = self.mount.look()?;
        if wait == Wait::Later {
            return Ok(());
        }
        if wait == Wait::No && state.dice.percent(state.cold_percent) {
            return Err(ErrorKind::WouldBlock.into());
        }
        state.read_bytes += buffer.len();
        let inode = self.inode.lock();
        let bytes = inode.bytes.get(at as usize..at as usize + buffer.len());
        buffer.copy_from_slice(
            bytes.or(buffer.is_empty().then_some(&[])).ok_or(ErrorKind::UnexpectedEof)?,
        );
        Ok(())
    }

    fn read_target(&self, _: std::ops::Range<u64>) -> Option<ReadTarget> {
        Some(ReadTarget { descriptor: self.descriptor, is_cold: true })
    }

    fn write_at(&self, parts: &mut [IoSlice], at: u64) -> Result<()> {
        let (bytes, at) =
            (parts.iter().map(|part| &**part).collect::<Vec<_>>().concat(), at as usize);
        let mut state = self.mount.look()?;
        if state.failing_writes {
            return Err(Error::other("the SSD is failing"));
        }
        let free = if state.capacity_bytes == usize::MAX {
            usize::MAX / 2
        } else {
            state.capacity_bytes.saturating_sub(state.used_bytes(""))
        };
        let mut inode = self.inode.lock();
        let (end, outcome) = if state.crashes_now() {
            (
                (at + state.dice.below(bytes.len() as u64 + 1) as usize) / BLOCK * BLOCK,
                Err(killed()),
            )
        } else if inode.holes.range(at / BLOCK..(at + bytes.len()) / BLOCK).count() * BLOCK > free {
            (at, Err(ErrorKind::StorageFull.into()))
        } else if at + bytes.len() > (inode.bytes.len() + free).next_multiple_of(BLOCK) {
            ((inode.bytes.len() + free).next_multiple_of(BLOCK), Err(ErrorKind::StorageFull.into()))
        } else {
            (at + bytes.len(), Ok(()))
        };
        if end > at {
            inode.write(&bytes[..end - at], at);
            state.written_bytes += end - at;
        }
        outcome
    }

    /// What is written while it runs is not synced by it.
    fn sync(&self) -> Result<()> {
        if self.mount.change()?.failing_syncs {
            return Err(Error::other("the SSD is failing"));
        }
        let (len, covered): (_, Vec<_>) = {
            let inode = self.inode.lock();
            (
                inode.bytes.len(),
                inode.versions.iter().map(|(&number, versions)| (number, versions.len())).collect(),
            )
        };
        let hook = self.mount.look()?.during_sync.take_if(|_| self.is_segment);
        if let Some(mut hook) = hook {
            hook();
            self.mount.look()?.during_sync = Some(hook);
        }
        let mut inode = self.inode.lock();
        for (number, count) in covered {
            inode.versions.entry(number).and_modify(|versions| drop(versions.drain(..count)));
        }
        inode.versions.retain(|_, versions| !versions.is_empty());
        inode.synced_len = len;
        Ok(())
    }

    fn size(&self) -> Result<u64> {
        self.mount.look().map(|_| self.inode.lock().bytes.len() as u64)
    }

    fn truncate(&self, size: u64) -> Result<()> {
        let _state = self.mount.change()?;
        let mut inode = self.inode.lock();
        inode.bytes.resize(size as usize, 0);
        inode.synced_len = inode.synced_len.min(size as usize);
        inode.holes.split_off(&(size as usize / BLOCK));
        Ok(())
    }

    fn punch(&self, bytes: std::ops::Range<u64>) {
        let Ok(_state) = self.mount.change() else { return };
        let mut inode = self.inode.lock();
        let (start, end) = (bytes.start as usize, inode.bytes.len().min(bytes.end as usize));
        if start < end {
            inode.write(&vec![0; end - start], start);
            inode.holes.extend(start.div_ceil(BLOCK)..end / BLOCK);
        }
    }

    fn links(&self) -> Result<u64> {
        let state = self.mount.look()?;
        Ok(state.names.values().flatten().filter(|it| Arc::ptr_eq(it, &self.inode)).count() as u64)
    }
}
