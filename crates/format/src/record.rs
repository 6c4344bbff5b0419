//! Records: who holds a name, and which root is current.

use std::collections::BTreeMap;
use std::fmt;

use minicbor::{Decode, Encode};

use crate::envelope::Enveloped;
use crate::node::Root;
use crate::{Id, WriterId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
#[cbor(index_only)]
pub enum RecordKind {
    #[n(0)]
    Claim,
    #[n(1)]
    Withdrawal,
    /// Keeps a root alive that is about to be committed.
    #[n(2)]
    Pending,
    /// A commit whose writer goes on holding the name.
    #[n(3)]
    Commit,
    /// A commit of the root that its writer took from an owner by force.
    #[n(4)]
    Takeover,
    /// A commit that releases the name.
    #[n(5)]
    Release,
    /// A commit that deletes the name.
    #[n(6)]
    Tombstone,
}

impl RecordKind {
    const SUFFIXES: [(Self, &str); 7] = [
        (Self::Claim, "claim"),
        (Self::Withdrawal, "withdrawal"),
        (Self::Pending, "pending"),
        (Self::Commit, "commit"),
        (Self::Takeover, "takeover"),
        (Self::Release, "release"),
        (Self::Tombstone, "tombstone"),
    ];

    /// Whether a record of this kind can be the state of its name.
    pub fn is_commit(self) -> bool {
        !matches!(self, Self::Claim | Self::Withdrawal | Self::Pending)
    }

    /// Whether its writer still holds the name after this commit.
    pub fn keeps_hold(self) -> bool {
        matches!(self, Self::Commit | Self::Takeover)
    }
}

/// The part of a record that its key carries, and that a listing therefore shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct RecordId {
    #[n(0)]
    pub epoch: u64,
    #[n(1)]
    pub sequence: u64,
    #[n(2)]
    pub writer: WriterId,
    #[n(3)]
    pub kind: RecordKind,
}

impl RecordId {
    /// The last component of the key. The numbers are inverted, so the newest sorts first.
    pub fn file_name(&self) -> String {
        let (_, suffix) = RecordKind::SUFFIXES[self.kind as usize];
        format!("{:016x}-{:016x}-{}.{suffix}", !self.epoch, !self.sequence, self.writer)
    }

    pub fn from_file_name(name: &str) -> Option<Self> {
        let (numbers, suffix) = name.split_once('.')?;
        let mut numbers = numbers.split('-').map(|hex| u64::from_str_radix(hex, 16).ok());
        let id = Self {
            epoch: !numbers.next()??,
            sequence: !numbers.next()??,
            writer: WriterId(numbers.next()??),
            kind: RecordKind::SUFFIXES.iter().find(|(_, known)| *known == suffix)?.0,
        };
        (id.file_name() == name && id.epoch < u64::MAX).then_some(id)
    }

    pub fn point(&self) -> Point {
        Point { epoch: self.epoch, sequence: self.sequence }
    }
}

/// Names a commit, since only one writer commits in an epoch. A later commit is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Point {
    pub epoch: u64,
    pub sequence: u64,
}

impl Point {
    pub fn parse(text: &str) -> Option<Self> {
        let (epoch, sequence) = text.split_once('-')?;
        Some(Self { epoch: epoch.parse().ok()?, sequence: sequence.parse().ok()? })
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.epoch, self.sequence)
    }
}

/// A node, as other nodes see it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Holder {
    #[n(0)]
    pub node: Id,
    #[n(1)]
    pub host: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Record {
    #[n(0)]
    pub holder: Holder,
    /// When the holder claimed the name, in milliseconds since 1970.
    #[n(1)]
    pub claimed_ms: u64,
    #[n(2)]
    pub time_ms: u64,
    /// The commit that this record builds on. For a claim, the newest that its writer had seen.
    /// A commit voids those between that one and itself.
    #[n(3)]
    pub follows: Option<RecordId>,
    /// Claims and tombstones have no contents.
    #[n(4)]
    pub contents: Option<Contents>,
    #[n(5)]
    pub coverage: Coverage,
    /// The oldest commit since which there has been only maintenance. `None` means this commit
    /// itself.
    #[n(6)]
    pub same_since: Option<RecordId>,
}

impl Enveloped for Record {
    const MAGIC: [u8; 4] = *b"miRE";
}

/// How much of its writer's work a commit accounts for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Coverage {
    /// The root holds the writer's log up to this entry.
    #[n(0)]
    pub log_sequence: u64,
    /// The writer's packs from this number on may be in flight.
    #[n(1)]
    pub next_pack: u64,
    /// Whether the guest would see no difference from the previous commit. On a claim, it means
    /// that the writer only compacts, and gives way to any other.
    #[n(2)]
    pub maintenance: bool,
}

/// A disk or a snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Contents {
    #[n(0)]
    pub uuid: Id,
    /// What it was forked from, as `snapshot:NAME` or `disk:NAME@POINT`.
    #[n(1)]
    pub parent: Option<String>,
    /// [`Root::image`] of the snapshot that it is or stems from. All zeros if there is none.
    #[n(2)]
    pub image: Id,
    #[n(3)]
    pub created_ms: u64,
    #[n(4)]
    pub settings: BTreeMap<String, String>,
    #[n(5)]
    pub labels: BTreeMap<String, String>,
    #[n(6)]
    pub root: Root,
}

impl Contents {
    #[doc(hidden)]
    pub fn is_protected(&self) -> bool {
        Self::protects(&self.settings)
    }

    /// Whether a disk or a snapshot with these settings is protected.
    pub fn protects(settings: &BTreeMap<String, String>) -> bool {
        matches!(settings.get("protect").map(String::as_str), Some("true" | "on" | "yes" | "1"))
    }
}
