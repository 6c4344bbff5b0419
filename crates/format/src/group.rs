//! Consistency groups: which disks belong together, and the records that they commit as one.

use minicbor::{Decode, Encode};

use crate::envelope::Enveloped;
use crate::record::{Contents, RecordId};
use crate::{Name, mirror};

/// Each record of a cut holds the records of all other members, so a group stays small.
pub const MAX_MEMBERS: usize = 16;

/// The setting in which a member names its group.
pub const NAME: &str = "group";
const MEMBERS: &str = "group-members";
pub const SNAPSHOT_EVERY: &str = "snapshot-every";
pub const SNAPSHOT_KEEP: &str = "snapshot-keep";
/// The settings that all members of a group have alike.
pub const SHARED_SETTINGS: [&str; 3] = [mirror::SETTING, SNAPSHOT_EVERY, SNAPSHOT_KEEP];

/// A group has no object of its own. Each member has this among its settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    pub group: Name,
    /// They are in the order of their names.
    pub members: Vec<Name>,
}

impl Membership {
    pub fn of(contents: &Contents) -> Option<Self> {
        let group = contents.settings.get(NAME)?.parse().ok()?;
        let members = contents.settings.get(MEMBERS)?.split(',').take(MAX_MEMBERS);
        Some(Self { group, members: members.filter_map(|name| name.parse().ok()).collect() })
    }

    pub fn apply(&self, contents: &mut Contents) {
        let members: Vec<_> = self.members.iter().map(Name::as_str).collect();
        contents.settings.insert(NAME.into(), self.group.to_string());
        contents.settings.insert(MEMBERS.into(), members.join(","));
    }

    /// Whether a disk with these contents agrees that it shares this group with `disk`. A change of
    /// the group that was cut short, or a copy of some of its members, may leave one that does not.
    pub fn is_confirmed_by(&self, other: &Contents, disk: &Name) -> bool {
        Self::of(other).is_some_and(|it| it.group == self.group && it.members.contains(disk))
    }
}

pub fn is_member(contents: &Contents) -> bool {
    contents.settings.contains_key(NAME)
}

/// Whether the setting says which group a disk is in. A user cannot set those.
pub fn is_membership(setting: &str) -> bool {
    [NAME, MEMBERS].contains(&setting)
}

pub fn leave(contents: &mut Contents) {
    contents.settings.retain(|key, _| !is_membership(key));
}

/// Copies the membership and the shared settings.
pub fn copy_settings(from: &Contents, to: &mut Contents) {
    for key in [NAME, MEMBERS].into_iter().chain(SHARED_SETTINGS) {
        match from.settings.get(key) {
            Some(value) => to.settings.insert(key.into(), value.clone()),
            None => to.settings.remove(key),
        };
    }
}

/// All members of a group at one instant. It follows each record that has
/// [`Features::CUT`](crate::envelope::Features::CUT), so that any of them leads to the others.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Cut {
    #[n(0)]
    pub members: Vec<CutMember>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct CutMember {
    #[n(0)]
    pub disk: Name,
    /// The commit that has the disk as it was at that instant.
    #[n(1)]
    pub commit: RecordId,
    /// The oldest commit with the same data.
    #[n(2)]
    pub same_since: RecordId,
    /// If the commit is new, these are the envelopes that come before the cut in its object.
    #[cbor(n(3), with = "minicbor::bytes")]
    pub record: Option<Vec<u8>>,
}

impl Enveloped for Cut {
    const MAGIC: [u8; 4] = *b"miCT";
}

impl Cut {
    /// Returns the name under which it is sealed, behind the record at `key`.
    pub fn name(key: &str) -> String {
        format!("{key}#cut")
    }

    pub fn member(&self, disk: &Name) -> Option<&CutMember> {
        self.members.iter().find(|member| member.disk == *disk)
    }
}
