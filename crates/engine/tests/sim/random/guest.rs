//! What a guest knows of its disk, and so what it may insist on.

use std::ops::Range;

use mica_format::WriterId;

/// For each unit of a disk, the write that it holds. 0 is zeros.
pub type Versions = Vec<u32>;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub units: usize,
    pub unit_bytes: usize,
}

impl Shape {
    pub fn bytes(self) -> usize {
        self.units * self.unit_bytes
    }

    /// Each unit says where it belongs and which write it is from.
    pub fn render(self, units: Range<usize>, version: u32) -> Vec<u8> {
        let stamp =
            |unit: usize| if version == 0 { 0 } else { (unit as u64) << 32 | u64::from(version) };
        units
            .map(|unit| stamp(unit).to_le_bytes().repeat(self.unit_bytes / 8))
            .collect::<Vec<_>>()
            .concat()
    }

    /// Promise 8: bytes that no write made are never served.
    pub fn parse(self, first_unit: usize, bytes: &[u8]) -> Versions {
        let version = |(unit, bytes): (usize, &[u8])| {
            let version = u32::from_le_bytes(*bytes.first_chunk().unwrap());
            assert!(
                bytes == self.render(unit..unit + 1, version),
                "unit {unit} holds bytes that nobody wrote there"
            );
            version
        };
        (first_unit..).zip(bytes.chunks(self.unit_bytes)).map(version).collect()
    }
}

/// One attachment of a disk on one node.
pub struct Guest {
    /// `None` for a reader.
    pub writer: Option<WriterId>,
    /// What each unit may hold now. There are several after a write with no answer, or a power cut.
    possible: Vec<Vec<u32>>,
    /// What each unit may hold after a power cut.
    durable: Vec<Vec<u32>>,
    /// `possible`, as it was at each instant.
    instants: Vec<Vec<Vec<u32>>>,
}

impl Guest {
    pub fn new(writer: Option<WriterId>, start: &Versions) -> Self {
        let possible: Vec<_> = start.iter().map(|&version| vec![version]).collect();
        Self { writer, durable: possible.clone(), instants: vec![possible.clone()], possible }
    }

    pub fn now(&self) -> usize {
        self.instants.len() - 1
    }

    pub fn submit(&mut self, units: Range<usize>, version: u32) {
        for unit in units {
            self.possible[unit].push(version);
            self.durable[unit].push(version);
        }
        self.instants.push(self.possible.clone());
    }

    pub fn acknowledge(&mut self, units: Range<usize>, version: u32) {
        self.possible[units].fill(vec![version]);
        self.instants.push(self.possible.clone());
    }

    /// A flush that began at the instant `began` has returned.
    pub fn flushed(&mut self, began: usize) {
        for (unit, durable) in self.durable.iter_mut().enumerate() {
            durable.retain(|version| {
                self.instants[began..].iter().any(|instant| instant[unit].contains(version))
            });
        }
    }

    pub fn lose_power(&mut self) {
        self.possible.clone_from(&self.durable);
        self.instants.push(self.possible.clone());
    }

    /// Promises 4, 7 and 8. What was read once stays until it is overwritten or the power fails.
    pub fn saw(&mut self, first_unit: usize, found: &Versions) {
        for (unit, version) in (first_unit..).zip(found) {
            assert!(
                self.possible[unit].contains(version),
                "unit {unit} has version {version}, not one of {:?}",
                self.possible[unit]
            );
            self.possible[unit] = vec![*version];
        }
    }

    /// Promise 5: the disk was `versions` at one instant, no earlier than `since`.
    pub fn assert_was(&self, versions: &Versions, since: usize, what: &str) {
        let misfits = |instant: &Vec<Vec<u32>>| {
            let units = (0..).zip(instant.iter().zip(versions));
            units
                .filter(|(_, (possible, version))| !possible.contains(version))
                .map(|(unit, (_, version))| (unit, *version))
                .collect::<Vec<(u32, _)>>()
        };
        if !self.instants[since..].iter().rev().any(|instant| misfits(instant).is_empty()) {
            let nearest = self.instants[since..].iter().map(misfits).min_by_key(Vec::len);
            panic!(
                "{what} is not the disk at one instant; the nearest lacks these units and versions: {nearest:?}"
            );
        }
    }
}
