//! The abstract store. A root is the set of objects that it needs, one bit for each.

use std::collections::{BTreeMap, BTreeSet};

pub type Objects = u16;

pub const CHUNK: Objects = 1;

pub const fn pack(writer: u8, number: u8) -> Objects {
    2 << (writer * 3 + number)
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Disk,
    Fork,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Claim,
    Withdrawal,
    Pending,
    Commit,
    Takeover,
    Release,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    pub name: Name,
    pub epoch: u8,
    pub sequence: u8,
    pub writer: u8,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Record(Record),
    Object(Objects),
    /// A writer and a pack number: that checkpoint will use the chunk.
    Intent(u8, u8),
    /// These three have the number of a run.
    Run(u8),
    Doomed(u8),
    Dropped(Record),
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
pub struct Value {
    pub root: Objects,
    pub next_pack: u8,
    pub follows: Option<Record>,
}

pub enum Request {
    Put(Key, Value),
    Delete(Key),
    List(fn(&Key) -> bool),
    /// A GET or a HEAD.
    Look,
}

pub fn records(key: &Key) -> bool {
    matches!(key, Key::Record(_))
}

pub fn disk_records(key: &Key) -> bool {
    matches!(key, Key::Record(Record { name: Name::Disk, .. }))
}

/// A deleted record keeps its value, since a listing may still show it and its reader may know it.
#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct Bucket(BTreeMap<Key, (Value, bool)>);

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct Listing(pub BTreeMap<Key, Value>);

impl Bucket {
    /// Whether that changed anything.
    pub fn write(&mut self, key: Key, value: Option<Value>) -> bool {
        let entry = self.0.entry(key).or_default();
        let was_present = entry.1;
        *entry = (value.unwrap_or(entry.0), value.is_some());
        was_present != entry.1
    }

    pub fn list(&self, wanted: fn(&Key) -> bool, changed: &BTreeSet<Key>, shown: u32) -> Listing {
        let shows = |key: &Key, present: bool| {
            changed
                .iter()
                .position(|other| other == key)
                .map_or(present, |bit| shown >> bit & 1 == 1)
        };
        Listing(
            self.0
                .iter()
                .filter(|(key, (_, present))| wanted(key) && shows(key, *present))
                .map(|(key, (value, _))| (*key, *value))
                .collect(),
        )
    }

    pub fn all(&self) -> Listing {
        self.list(|_| true, &BTreeSet::new(), 0)
    }
}

impl Listing {
    pub fn has(&self, key: Key) -> bool {
        self.0.contains_key(&key)
    }

    /// Newest first.
    pub fn records(&self, name: Name) -> impl Iterator<Item = (Record, Value)> {
        self.0.iter().rev().filter_map(move |(key, value)| match key {
            Key::Record(record) if record.name == name => Some((*record, *value)),
            _ => None,
        })
    }

    pub fn commits(&self, name: Name) -> impl Iterator<Item = (Record, Value)> {
        self.records(name).filter(|(record, _)| record.kind >= Kind::Commit)
    }

    pub fn state(&self, name: Name) -> Option<(Record, Value)> {
        self.commits(name).next()
    }

    pub fn is_withdrawn(&self, writer: u8) -> bool {
        self.records(Name::Disk)
            .any(|(record, _)| record.kind == Kind::Withdrawal && record.writer == writer)
    }

    /// The state if it keeps the hold, and the open claims.
    pub fn holds(&self) -> impl Iterator<Item = (Record, Value)> {
        let state = self.state(Name::Disk);
        let is_open = move |(claim, _): &(Record, Value)| {
            claim.kind == Kind::Claim
                && state.is_none_or(|(state, _)| claim.epoch > state.epoch)
                && !self.is_withdrawn(claim.writer)
        };
        state
            .filter(|(state, _)| state.kind != Kind::Release)
            .into_iter()
            .chain(self.records(Name::Disk).filter(is_open))
    }

    pub fn objects(&self) -> Objects {
        self.0.keys().map(|key| if let Key::Object(object) = key { *object } else { 0 }).sum()
    }
}
