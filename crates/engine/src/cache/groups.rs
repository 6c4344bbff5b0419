//! The owners and classes of a shard's lines. Each line has a small number that stands for both.

use std::collections::BTreeMap;

use super::record::Record;
use super::table::Line;

/// Beyond this many groups, frames count for no owner, so that numbers are left for devices.
const MAX_GROUPS_OF_FRAMES: usize = 60_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    pub owner: u64,
    pub class: u8,
    pub is_of_device: bool,
}

pub struct Group {
    pub origin: Origin,
    pub lines: u32,
    /// The sum of its lines' digests.
    pub digest: u64,
}

#[derive(Default)]
pub struct Groups {
    groups: Vec<Group>,
    numbers: BTreeMap<Origin, u16>,
    unused: Vec<u16>,
}

impl Origin {
    pub fn of(record: &Record) -> Self {
        Self { owner: record.owner, class: record.class, is_of_device: record.is_of_device }
    }
}

impl Groups {
    pub fn origin(&self, line: Line) -> Origin {
        self.groups[usize::from(line.group)].origin
    }

    /// Counts the line, and returns the number of its group, unless all numbers are taken.
    pub fn add(&mut self, mut origin: Origin, line: Line) -> Option<u16> {
        if !origin.is_of_device && self.numbers.len() >= MAX_GROUPS_OF_FRAMES {
            origin.owner = if self.numbers.contains_key(&origin) { origin.owner } else { 0 };
        }
        let number = self.numbers.get(&origin).copied().or_else(|| self.create(origin))?;
        let group = &mut self.groups[usize::from(number)];
        group.lines += 1;
        group.digest = group.digest.wrapping_add(line.digest());
        Some(number)
    }

    fn create(&mut self, origin: Origin) -> Option<u16> {
        let number = self.unused.pop().or_else(|| self.groups.len().try_into().ok())?;
        let group = Group { origin, lines: 0, digest: 0 };
        match self.groups.get_mut(usize::from(number)) {
            Some(unused) => *unused = group,
            None => self.groups.push(group),
        }
        self.numbers.insert(origin, number);
        Some(number)
    }

    pub fn remove(&mut self, line: Line) {
        let group = &mut self.groups[usize::from(line.group)];
        group.lines -= 1;
        group.digest = group.digest.wrapping_sub(line.digest());
        if group.lines == 0 {
            self.numbers.remove(&group.origin);
            self.unused.push(line.group);
        }
    }

    /// Returns the groups of one owner, or of all.
    pub fn of(&self, owner: Option<u64>) -> impl Iterator<Item = &Group> {
        let first = Origin { owner: owner.unwrap_or(0), class: 0, is_of_device: false };
        let groups = self.numbers.range(first..).map(|(_, &it)| &self.groups[usize::from(it)]);
        groups.take_while(move |group| owner.is_none_or(|owner| owner == group.origin.owner))
    }
}
