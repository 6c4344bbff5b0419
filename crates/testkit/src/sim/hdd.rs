//! A hard disk with one head, and a write cache that a power cut or a failed flush empties.

use std::io::{Error, Result};
use std::sync::Arc;
use std::time::Duration;

use mica_engine::files::Latency;
use parking_lot::{Mutex, MutexGuard};

use super::Dice;

const SECTOR: usize = 512;
const SEEK: Duration = Duration::from_millis(8);
const BYTES_PER_SECOND: f64 = 150e6;

#[derive(Clone, Default)]
pub struct Hdd(Arc<Mutex<Platters>>);

#[derive(Default)]
pub struct Platters {
    pub bytes: Vec<u8>,
    pub is_failing: bool,
    /// So many of the next flushes fail.
    pub failing_flushes: usize,
    pub can_discard: bool,
    /// A quicker drive than a hard disk says so.
    pub latency: Option<Duration>,
    /// What each write since the last sync has replaced.
    undo: Vec<(usize, Vec<u8>)>,
    head: usize,
    /// Counts the writes and the power cuts.
    changes: u64,
    traffic: Traffic,
}

#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub reads: usize,
    /// Their offsets.
    pub writes: Vec<usize>,
    pub discarded_bytes: usize,
    /// How long the head would have taken, in the order of the requests.
    pub busy: Duration,
}

impl Hdd {
    pub fn lock(&self) -> MutexGuard<'_, Platters> {
        self.0.lock()
    }

    /// Since the last call.
    pub fn take_traffic(&self) -> Traffic {
        std::mem::take(&mut self.lock().traffic)
    }
}

impl Platters {
    fn travel(&mut self, at: usize, len: usize) -> Result<()> {
        let seek = if at == self.head { Duration::ZERO } else { SEEK };
        self.traffic.busy += seek + Duration::from_secs_f64(len as f64 / BYTES_PER_SECOND);
        self.head = at + len;
        self.check()
    }

    fn check(&self) -> Result<()> {
        if self.is_failing { Err(Error::other("the drive is failing")) } else { Ok(()) }
    }

    pub(super) fn read(&mut self, buffer: &mut [u8], at: usize) -> Result<()> {
        self.traffic.reads += 1;
        self.travel(at, buffer.len())
            .map(|()| buffer.copy_from_slice(&self.bytes[at..][..buffer.len()]))
    }

    pub(super) fn write(&mut self, bytes: &[u8], at: usize) -> Result<()> {
        self.traffic.writes.push(at);
        self.travel(at, bytes.len()).map(|()| self.put(bytes, at))
    }

    fn put(&mut self, bytes: &[u8], at: usize) {
        self.changes += 1;
        let sectors = at / SECTOR * SECTOR..(at + bytes.len()).next_multiple_of(SECTOR);
        self.undo.push((sectors.start, self.bytes[sectors].to_vec()));
        self.bytes[at..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Discarded sectors read as garbage, as they may on a real drive.
    pub(super) fn discard(&mut self, at: usize, len: usize) -> Result<()> {
        self.traffic.discarded_bytes += len;
        self.check().map(|()| self.put(&vec![0xdd; len], at))
    }

    /// A flush that fails loses what a power cut would, and the next one knows nothing of that.
    pub(super) fn sync(&mut self, dice: &Dice) -> Result<()> {
        if self.failing_flushes == 0 && !self.is_failing {
            self.undo.clear();
            return Ok(());
        }
        self.failing_flushes = self.failing_flushes.saturating_sub(1);
        self.cut_power(dice);
        Err(Error::other("the drive failed a flush"))
    }

    /// A test may change the bytes directly, as another program would.
    pub(super) fn change_stamp(&self) -> String {
        format!("{} {}", self.changes, mica_format::crc32c(&self.bytes))
    }

    pub(super) fn latency(&self) -> Latency {
        let each = self.latency.unwrap_or(SEEK);
        Latency { read: each, write: each }
    }

    /// Each sector ends up as any of its versions since the last sync.
    pub(super) fn cut_power(&mut self, dice: &Dice) {
        self.changes += 1;
        let lost_percent = dice.pick(&[100, 50, 5]);
        for (at, old) in std::mem::take(&mut self.undo).into_iter().rev() {
            let sectors = self.bytes[at..].chunks_mut(SECTOR).zip(old.chunks(SECTOR));
            sectors
                .filter(|_| dice.percent(lost_percent))
                .for_each(|(now, old)| now.copy_from_slice(old));
        }
    }
}
