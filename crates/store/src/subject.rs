//! The name under which a disk or a snapshot keeps its records.

use std::fmt;

use mica_format::record::RecordId;
use mica_format::{Name, Space};
use minicbor::{Decode, Encode};

/// A disk or a snapshot, by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub struct Subject {
    #[n(0)]
    pub space: Space,
    #[n(1)]
    pub name: Name,
}

impl Subject {
    pub fn disk(name: &Name) -> Self {
        Self { space: Space::Disk, name: name.clone() }
    }

    pub fn snapshot(name: &Name) -> Self {
        Self { space: Space::Snapshot, name: name.clone() }
    }

    pub(crate) fn folder(&self) -> String {
        format!("{}{}/", self.space.folder(), self.name)
    }

    pub fn key(&self, record: &RecordId) -> String {
        self.folder() + &record.file_name()
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} \"{}\"", self.space, self.name)
    }
}
