//! What a commit says about the flushed writes that its root lacks.

use minicbor::{Decode, Encode};

use crate::Id;
use crate::envelope::Enveloped;
use crate::record::Contents;

/// The setting that asks for a mirror.
pub const SETTING: &str = "mirror";

/// One copy of an owner's log on another node. It is written over one connection, and is never
/// continued once that has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Session {
    /// The node that holds the copy.
    #[n(0)]
    pub node: Id,
    #[n(1)]
    pub id: Id,
}

/// This follows a record that has [`Features::MIRRORED`](crate::envelope::Features::MIRRORED).
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Mirroring {
    /// Without one, a flush has waited for a commit.
    #[n(0)]
    pub session: Option<Session>,
    /// With this, the record's holder is the node that continues the writer's claim.
    #[n(1)]
    pub hand_over: Option<HandOver>,
}

/// What an incoming node needs to continue a disk, besides the last commit.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct HandOver {
    /// The id of the move.
    #[n(0)]
    pub id: Id,
    /// The session on the incoming node that has the whole log.
    #[n(1)]
    pub log: Id,
    /// The size, settings and labels that the next commit gets.
    #[n(2)]
    pub description: Contents,
    /// The old owner has taken its pack numbers from this run.
    #[n(3)]
    pub run: u64,
}

impl Enveloped for Mirroring {
    const MAGIC: [u8; 4] = *b"miMI";
}

impl Mirroring {
    /// Returns the name under which it is sealed, behind the record at `key`.
    pub fn name(key: &str) -> String {
        format!("{key}#mirror")
    }
}

/// Whether the disk's settings ask for a mirror. They are stored in lower case.
pub fn is_mirrored(contents: &Contents) -> bool {
    matches!(contents.settings.get(SETTING).map(String::as_str), Some("true" | "on" | "yes" | "1"))
}
