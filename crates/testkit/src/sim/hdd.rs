//! A hard disk with one head, and a write cache that a power cut empties.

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
    /// A quicker drive than a hard disk says so.
    pub latency: Option<Duration>,
    /// What each write since the last sync has replaced.
    undo: Vec<(usize, Vec<u8>)>,
    head: usize,
    traffic: Traffic,
}

#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub reads: usize,
    /// Their offsets.
    pub writes: Vec<usize>,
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
        self.travel(at, bytes.len())?;
        let sectors = at / SECTOR * SECTOR..(at + bytes.len()).next_multiple_of(SECTOR);
        self.undo.push((sectors.start, self.bytes[sectors].to_vec()));
        self.bytes[at..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    pub(super) fn sync(&mut self) -> Result<()> {
        self.check().map(|()| self.undo.clear())
    }

    pub(super) fn latency(&self) -> Latency {
        let each = self.latency.unwrap_or(SEEK);
        Latency { read: each, write: each }
    }

    /// Each sector ends up as any of its versions since the last sync.
    pub(super) fn cut_power(&mut self, dice: &Dice) {
        let lost_percent = dice.pick(&[100, 50, 5]);
        for (at, old) in std::mem::take(&mut self.undo).into_iter().rev() {
            let sectors = self.bytes[at..].chunks_mut(SECTOR).zip(old.chunks(SECTOR));
            sectors
                .filter(|_| dice.percent(lost_percent))
                .for_each(|(now, old)| now.copy_from_slice(old));
        }
    }
}
