//! The files that the cache has adopted from logs, numbered in the order of their adoption.
//!
//! A log may still have its own name for such a file. So the cache only ever reads them.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once, OnceLock};

use parking_lot::RwLock;
use rustix::process::{Resource, getrlimit};

use super::counters::Totals;
use super::lines::AdoptedShare;
use super::record::{ADOPTED_RECORD_BYTES, RECORD_BYTES};
use super::shape::Shape;
use crate::files::{File, Files, Wait};
use crate::pages::ReadFault;

const FOLDER: &str = "segments";
/// Open segments may take one in this many of the process's descriptors.
const DESCRIPTOR_DIVISOR: u64 = 8;

pub struct Segments {
    dir: PathBuf,
    shape: Shape,
    /// There are no segments until an engine has set this.
    pub files: OnceLock<Arc<dyn Files>>,
    listed: Once,
    state: RwLock<State>,
    /// The size of the segments, but for one that is being evicted.
    bytes: AtomicU64,
    max_open: usize,
}

#[derive(Default)]
struct State {
    by_number: BTreeMap<u32, Segment>,
    /// The segments whose files are open, in the order in which they are closed.
    open: VecDeque<u32>,
    next_number: u32,
}

struct Segment {
    name: SegmentName,
    adopted_at: u16,
    file: Option<Arc<dyn File>>,
}

/// The name of a segment's file says all that a restart needs, so that it opens none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentName {
    pub number: u32,
    /// Tells the segment from an earlier one with its number, to which records may still point.
    pub nonce: u64,
    pub bytes: u64,
}

impl SegmentName {
    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split('-');
        let number = fields.next()?.parse().ok().filter(|&number| number < u32::MAX)?;
        let nonce = u64::from_str_radix(fields.next()?, 16).ok()?;
        let name = Self { number, nonce, bytes: fields.next()?.parse::<u32>().ok()?.into() };
        (name.text() == text).then_some(name)
    }

    fn text(self) -> String {
        format!("{}-{:016x}-{}", self.number, self.nonce, self.bytes)
    }
}

impl Segments {
    pub fn new(cache_dir: &Path, shape: Shape) -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            dir: cache_dir.join(FOLDER),
            shape,
            files: OnceLock::new(),
            listed: Once::new(),
            state: RwLock::default(),
            bytes: 0.into(),
            max_open: (descriptors / DESCRIPTOR_DIVISOR).max(1) as usize,
        }
    }

    /// Finds the segments on the SSD, if it has not done so yet.
    pub fn load(&self) {
        let Some(files) = self.files.get() else { return };
        self.listed.call_once(|| {
            let names = files.list(&self.dir).unwrap_or_default();
            let mut names: Vec<_> = names.iter().filter_map(|it| SegmentName::parse(it)).collect();
            names.sort_by_key(|name| name.number);
            // A power cut can bring back a deleted file whose number was used again.
            names.dedup_by(|one, other| {
                (one.number == other.number).then(|| self.delete(*one)).is_some()
            });
            for (index, &name) in names.iter().enumerate() {
                self.add(name, Totals::time_before_start(index, names.len()), None);
            }
        });
    }

    pub fn path(&self, name: SegmentName) -> PathBuf {
        self.dir.join(name.text())
    }

    pub fn create_folder(&self) -> io::Result<&dyn Files> {
        let files = self.files.get().ok_or(io::ErrorKind::Unsupported)?;
        files.create_dir(&self.dir).map(|()| &**files)
    }

    pub fn next_number(&self) -> u32 {
        self.load();
        self.state.read().next_number
    }

    pub fn add(&self, name: SegmentName, adopted_at: u16, file: Option<Arc<dyn File>>) {
        let mut state = self.state.write();
        state.by_number.insert(name.number, Segment { name, adopted_at, file: None });
        state.next_number = name.number.saturating_add(1);
        self.bytes.fetch_add(name.bytes, Relaxed);
        file.into_iter().for_each(|file| self.keep_open(&mut state, name.number, file));
    }

    fn keep_open(&self, state: &mut State, number: u32, file: Arc<dyn File>) {
        if state.by_number.get_mut(&number).is_some_and(|it| it.file.replace(file).is_none()) {
            state.open.push_back(number);
        }
        if state.open.len() > self.max_open
            && let Some(closed) = state.open.pop_front().and_then(|it| state.by_number.get_mut(&it))
        {
            closed.file = None;
        }
    }

    pub fn contains(&self, number: u32, nonce: u64) -> bool {
        self.state.read().by_number.get(&number).is_some_and(|it| it.name.nonce == nonce)
    }

    /// It opens the file only with [`Wait::Yes`].
    pub fn file(&self, number: u32, nonce: u64, wait: Wait) -> Result<Arc<dyn File>, ReadFault> {
        let name =
            match self.state.read().by_number.get(&number).filter(|it| it.name.nonce == nonce) {
                Some(Segment { file: Some(file), .. }) => return Ok(file.clone()),
                Some(closed) => closed.name,
                None => return Err(ReadFault::Damaged),
            };
        let files = self.files.get().filter(|_| wait == Wait::Yes).ok_or(ReadFault::WouldBlock)?;
        // A lack of descriptors says nothing about the data, so it is not reported as damage.
        let file = files.open(&self.path(name)).map_err(|_| ReadFault::WouldBlock)?;
        self.keep_open(&mut self.state.write(), number, file.clone());
        if !self.contains(number, nonce) {
            // It was evicted meanwhile, and opening it may have created an empty file.
            self.delete(name);
        }
        Ok(file)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn share(&self) -> AdoptedShare {
        let (bytes, line_bytes) = (self.bytes(), self.shape.line_bytes);
        if bytes == 0 {
            return AdoptedShare::default();
        }
        let with_records = bytes + bytes / line_bytes * ADOPTED_RECORD_BYTES as u64;
        let slots = with_records.div_ceil(self.shape.shards * (line_bytes + RECORD_BYTES as u64));
        let oldest = self.state.read().by_number.values().next().map(|it| it.adopted_at);
        AdoptedShare { slots: slots.min(u64::from(u32::MAX / 2)) as u32, oldest }
    }

    pub fn oldest(&self) -> Option<SegmentName> {
        self.state.read().by_number.values().next().map(|it| it.name)
    }

    /// Removes the segment, but not its file. While `empty` runs, it can still be read, and its
    /// room is already free for the lines that are copied out of it.
    pub fn remove(&self, name: SegmentName, empty: impl FnOnce()) {
        self.bytes.fetch_sub(name.bytes, Relaxed);
        empty();
        let mut state = self.state.write();
        let removed = state.by_number.remove(&name.number);
        state.open.retain(|&number| number != name.number);
        drop(state);
        drop(removed);
    }

    /// A file that cannot be deleted is found again at the next start.
    pub fn delete(&self, name: SegmentName) {
        self.files.get().inspect(|files| _ = files.remove(&self.path(name)));
    }
}
