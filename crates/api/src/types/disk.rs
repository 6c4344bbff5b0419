//! Disks and snapshots.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;

use mica_format::Name;
use mica_format::record::{Contents, RecordId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DiskStatus, NodeState};

/// A disk or a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Info {
    pub name: String,
    pub size: u64,
    /// The id of the node that holds it.
    pub owner: Option<String>,
    pub owner_host: Option<String>,
    /// When that node claimed it, by its own clock.
    pub owner_since: Option<String>,
    /// Whether the node that holds the disk answers. It is null if no node does, and for a snapshot.
    pub owner_state: Option<NodeState>,
    /// What the owner has not saved to the backing yet. It is null unless the owner has said.
    pub unsaved_bytes: Option<u64>,
    pub uuid: String,
    pub parent: Option<String>,
    pub created: String,
    /// The newest commit, and its time.
    pub point: String,
    pub time: String,
    /// An upper bound on the bytes that are not zero.
    pub used_bytes: u64,
    /// The size of the objects that it uses, which it may share with others.
    pub stored_bytes: u64,
    /// Whether it stays on this node until it is persisted.
    #[serde(default)]
    pub ephemeral: bool,
    /// Whether the store has it. For a disk, that says nothing about its latest writes.
    #[serde(default)]
    pub saved: bool,
    pub settings: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    /// The local device that backs the disk, if the store does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// Set if it is attached on this node.
    pub attachment: Option<DiskStatus>,
    /// After a resize, it says what is left to do before the guest has the room. After a rollback
    /// to a point or a time, it says which commit was taken. After a rescue, it says what data was
    /// found damaged or missing. After a fork, it says if the source's owner could not be asked
    /// for its newest writes. For a snapshot that is not saved, it says why its upload has failed.
    /// After a rename, it says if the restore points have other numbers, or are under both names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// After a fork, these are the settings that its source has and it has not.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub not_inherited: BTreeMap<String, String>,
}

impl Info {
    pub fn is_protected(&self) -> bool {
        Contents::protects(&self.settings)
    }

    /// The consistency group that the disk is a member of.
    pub fn group(&self) -> Option<&str> {
        self.settings.get(mica_format::group::NAME).map(String::as_str)
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Show {
    /// Does not ask the peer that holds the disk, which takes 2 s if that is lost.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skip_owner: bool,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    /// Lists only the names that start with this.
    pub prefix: String,
    /// Lists only those with this label, given as `KEY=VALUE`.
    pub label: Option<String>,
    /// Lists only the names that sort after this one, which is the last of the previous page.
    pub after: Option<String>,
    /// Lists at most this many. A page with fewer is the last.
    #[schemars(range(min = 1, max = 4_294_967_295u32))]
    pub limit: Option<NonZeroU32>,
    /// Lists only those that the store does not know, and makes no request to it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub local: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PersistSnapshot {
    /// If the store has the name, it moves to this snapshot in one step.
    pub replace: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateDisk {
    /// For a fork, it is at least the size of the source, which is the default.
    pub size: Option<u64>,
    pub from_snapshot: Option<String>,
    pub from_disk: Option<String>,
    /// A block device or a file of this node, whose data stays in place.
    pub device: Option<PathBuf>,
    pub mode: Option<String>,
    /// The same keys and values that the disk's `settings` route takes.
    pub settings: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    /// Starts a fork with its source's settings and labels, which those given here override.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub inherit: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateSnapshot {
    pub disk: String,
    #[serde(default)]
    pub last_commit: bool,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// If the name exists, it moves to the new snapshot in one step.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replace: bool,
    /// Keeps the snapshot on this node only, and makes no request to the store.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ephemeral: bool,
    /// Returns as soon as this node can use the snapshot, and uploads it in the background.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_wait: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ImportOptions {
    /// A snapshot whose data is not uploaded again.
    pub base: Option<String>,
    /// Whether to look for equal pages all over the base, and not only at the same offset.
    pub rearranged: bool,
    /// The snapshot's labels, as a JSON object.
    pub labels: Option<String>,
    /// If the name exists, it moves to the new snapshot in one step.
    pub replace: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Committed {
    pub name: String,
    pub point: String,
    /// Set if some of the disk was found unreadable, if a discard left it attached elsewhere, or if
    /// a move has not ended as planned.
    pub warning: Option<String>,
    /// Whether the disk was ephemeral, and is gone. Its point is then `0-0`.
    pub deleted: bool,
    /// Whether a device is its backing. Its point is then `0-0`.
    pub on_device: bool,
    /// The id of the node that the disk was handed over to.
    pub handed_to: Option<String>,
    /// The id of the node that keeps the disk, if its move to this one was called off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stays_on: Option<String>,
    /// A group is handed over as a whole. These members are still in use, so the disk stays on this
    /// node until the last of them is detached.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waits_for: Vec<String>,
}

impl Committed {
    pub fn new(name: &Name, record: RecordId) -> Self {
        Self {
            name: name.to_string(),
            point: record.point().to_string(),
            warning: None,
            deleted: false,
            on_device: false,
            handed_to: None,
            stays_on: None,
            waits_for: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Resize {
    pub size: u64,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct History {
    /// Also lists the points of deleted disks that had the name.
    pub all: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RestorePoint {
    pub point: String,
    pub time: String,
    pub size: u64,
    pub used_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// A snapshot, a point or a time.
    pub to: String,
    /// Rolls the disk back while it is attached here. Its guest must be paused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub live: bool,
    /// With `live`, it takes the version of the snapshot that is pinned on this node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pinned: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rescue {
    #[serde(rename = "as")]
    pub new_name: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RenameDisk {
    /// The new name.
    pub to: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Deleted {
    pub name: String,
    pub deleted: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeleteByLabel {
    /// Deletes those that have all of these labels. There must be at least one.
    pub labels: BTreeMap<String, String>,
    /// Leaves all other names alone, such as those that have appeared since a dry run.
    pub names: Option<Vec<String>>,
    /// Gives up their histories too, so that the next GC frees the data.
    #[serde(default)]
    pub purge: bool,
    #[serde(default)]
    pub dry_run: bool,
}

/// The names that were deleted, or in a dry run would be, and those that were left.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Deletions {
    pub deleted: Vec<String>,
    pub skipped: Vec<Skipped>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Skipped {
    pub name: String,
    pub reason: String,
}
