//! The three files of a shard: its lines' pages, their records, and the records of adopted lines.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::record::{ADOPTED_RECORD_BYTES, RECORD_BYTES, Record};
use super::shape::MAX_SHARDS;
use super::slots::runs;
use super::table::{ADOPTED, MAX_SLOTS, Slot};
use crate::files::{File, Files, Wait};
use crate::pages::ReadFault;

const SUFFIXES: [&str; 3] = ["data", "index", "adopted"];
/// Records are read and cleared in pieces of this size. A miss on one reads all of its piece,
/// which takes an SSD little longer, and spares the next thousand misses their wait.
const PIECE_BYTES: u64 = 256 << 10;

pub struct ShardFiles {
    pub data: Arc<dyn File>,
    index: Arc<dyn File>,
    adopted: Arc<dyn File>,
    line_bytes: u64,
}

fn name(number: u64, suffix: &str) -> String {
    format!("frames-{number}.{suffix}")
}

fn paths(dir: &Path, number: u64) -> [PathBuf; 3] {
    SUFFIXES.map(|suffix| dir.join(name(number, suffix)))
}

/// Returns the size of each shard's data file, up to the last shard that exists. A shard that has
/// only adopted lines counts as one byte.
pub fn stored_bytes(files: &dyn Files, dir: &Path) -> io::Result<Vec<u64>> {
    let names = files.list(dir)?;
    let exists = |number, suffix| names.binary_search(&name(number, suffix)).is_ok();
    let size = |number, suffix| match exists(number, suffix) {
        true => files.open(&dir.join(name(number, suffix)))?.size(),
        false => Ok(0),
    };
    let [data, _, adopted] = SUFFIXES;
    let count = (0..MAX_SHARDS).rfind(|&number| exists(number, data)).map_or(0, |last| last + 1);
    (0..count).map(|number| Ok(size(number, data)?.max(size(number, adopted)?.min(1)))).collect()
}

impl ShardFiles {
    pub fn open(files: &dyn Files, dir: &Path, number: u64, line_bytes: u64) -> io::Result<Self> {
        let [data, index, adopted] = paths(dir, number).map(|path| files.open(&path));
        Ok(Self { data: data?, index: index?, adopted: adopted?, line_bytes })
    }

    pub fn remove(files: &dyn Files, dir: &Path, number: u64) {
        paths(dir, number).iter().for_each(|path| _ = files.remove(path));
    }

    pub fn data_slots(&self) -> u32 {
        self.data.size().unwrap_or(0).div_ceil(self.line_bytes).min(MAX_SLOTS.into()) as u32
    }

    pub fn adopted_slots(&self) -> u32 {
        (self.adopted.size().unwrap_or(0) / ADOPTED_RECORD_BYTES as u64).min(MAX_SLOTS.into())
            as u32
    }

    /// Returns the file with the slot's record, and the bytes of that record.
    fn record_of(&self, slot: Slot) -> (&dyn File, Range<u64>) {
        let (file, len) = match slot < ADOPTED {
            true => (&*self.index, RECORD_BYTES as u64),
            false => (&*self.adopted, ADOPTED_RECORD_BYTES as u64),
        };
        let at = u64::from(slot % ADOPTED) * len;
        (file, at..at + len)
    }

    /// Gives `found` each intact record in `slots`.
    pub fn scan(&self, slots: Range<Slot>, mut found: impl FnMut(Slot, Record)) {
        let (file, first) = self.record_of(slots.start);
        let len = first.end - first.start;
        let end = file.size().unwrap_or(0).min(first.start + slots.len() as u64 * len);
        let mut piece = Vec::new();
        for at in (first.start..end).step_by(PIECE_BYTES as usize) {
            piece.resize((end - at).min(PIECE_BYTES) as usize, 0);
            let _ = file.read_at(&mut piece, at + PIECE_BYTES, Wait::Later);
            if file.read_at(&mut piece, at, Wait::Yes).is_err() {
                continue;
            }
            let slots = slots.start + ((at - first.start) / len) as u32..;
            for (slot, bytes) in slots.zip(piece.chunks_exact(len as usize)) {
                Record::decode(bytes, self.line_bytes).into_iter().for_each(|it| found(slot, it));
            }
        }
    }

    pub fn read_record(&self, slot: Slot, wait: Wait) -> Result<Record, ReadFault> {
        let (file, bytes) = self.record_of(slot);
        let record = &mut [0; ADOPTED_RECORD_BYTES][..(bytes.end - bytes.start) as usize];
        if file.read_at(record, bytes.start, Wait::No).is_err() {
            if wait != Wait::No {
                let piece_at = bytes.start - bytes.start % PIECE_BYTES;
                let _ = file.read_at(&mut vec![0; PIECE_BYTES as usize], piece_at, Wait::Later);
            }
            if wait != Wait::Yes {
                return Err(ReadFault::WouldBlock);
            }
            file.read_at(record, bytes.start, wait).map_err(ReadFault::Io)?;
        }
        Record::decode(record, self.line_bytes).ok_or(ReadFault::Damaged)
    }

    /// Writes `pages` from byte `at` of the slot on, and then the slot's record.
    pub fn write(&self, slot: Slot, record: &Record, at: u64, pages: &[u8]) -> io::Result<()> {
        if !pages.is_empty() {
            self.data.write(pages, u64::from(slot) * self.line_bytes + at)?;
        }
        let (file, bytes) = self.record_of(slot);
        file.write(&record.encode(self.line_bytes), bytes.start)
    }

    /// Keeps a restart from finding the lines that were in the ordinary ones of these slots.
    /// Nothing but the hit rate depends on it.
    pub fn clear_records(&self, slots: &mut [Slot]) {
        slots.sort_unstable();
        let ordinary = &slots[..slots.partition_point(|&slot| slot < ADOPTED)];
        for run in ordinary.chunks(PIECE_BYTES as usize / RECORD_BYTES).flat_map(runs) {
            let zeros = vec![0; (run.end - run.start) as usize * RECORD_BYTES];
            let _ = self.index.write(&zeros, run.start * RECORD_BYTES as u64);
        }
    }

    /// Gives the space of these sorted, ordinary slots back to the filesystem.
    pub fn punch(&self, slots: &[Slot]) {
        for run in runs(slots) {
            self.index.punch(run.start * RECORD_BYTES as u64..run.end * RECORD_BYTES as u64);
            self.data.punch(run.start * self.line_bytes..run.end * self.line_bytes);
        }
    }

    pub fn truncate(&self, slots: u32) {
        shorten(&*self.index, u64::from(slots) * RECORD_BYTES as u64);
        shorten(&*self.data, u64::from(slots) * self.line_bytes);
    }

    pub fn clear_adopted(&self) {
        shorten(&*self.adopted, 0);
    }
}

/// If this fails, the space stays in use, and the lines in it are still checked.
fn shorten(file: &dyn File, bytes: u64) {
    if file.size().is_ok_and(|size| size > bytes) {
        let _ = file.truncate(bytes);
    }
}
