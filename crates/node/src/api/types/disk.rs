//! Disks and snapshots.

use std::collections::BTreeMap;
use std::path::PathBuf;

use mica_format::Name;
use mica_format::record::{Contents, RecordId};
use mica_store::{Head, Summary};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DiskStatus, time};

/// A disk or a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Info {
    pub name: String,
    pub size: u64,
    /// The id of the node that holds it.
    pub owner: Option<String>,
    pub owner_host: Option<String>,
    pub uuid: String,
    pub parent: Option<String>,
    pub created: String,
    /// The newest commit, and its time.
    pub point: String,
    pub time: String,
    /// At least as much as it has that is not zeros.
    pub used_bytes: u64,
    /// The size of the objects that it uses, which it may share with others.
    pub stored_bytes: u64,
    pub settings: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    /// Its backing, unless that is the store.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// Set if it is attached on this node.
    pub attachment: Option<DiskStatus>,
    /// After a resize: what is left to do before the guest has the room. After a rollback to a
    /// point or a time: which commit was taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

impl Info {
    pub(crate) fn new(
        summary: Summary,
        local: Option<Contents>,
        attachment: Option<DiskStatus>,
    ) -> Self {
        let Summary { subject, head, held } = summary;
        let (used_bytes, stored_bytes) =
            (head.contents.root.used_bytes(), head.contents.root.stored_bytes);
        let contents = local.unwrap_or(head.contents);
        Self {
            name: subject.name.to_string(),
            size: contents.root.size_bytes,
            owner: held.as_ref().map(|(holder, _)| holder.node.to_string()),
            owner_host: held.map(|(holder, _)| holder.host),
            uuid: contents.uuid.to_string(),
            parent: contents.parent,
            created: time(contents.created_ms),
            point: head.id.point().to_string(),
            time: time(head.time_ms),
            used_bytes,
            stored_bytes,
            settings: contents.settings,
            labels: contents.labels,
            device: None,
            attachment,
            note: None,
        }
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    /// Only names that start with this.
    pub prefix: String,
    /// Only those with this label: `KEY=VALUE`.
    pub label: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateDisk {
    pub size: Option<u64>,
    pub from_snapshot: Option<String>,
    pub from_disk: Option<String>,
    /// A block device or a file of this node, whose data stays in place.
    pub device: Option<PathBuf>,
    pub mode: Option<String>,
    /// As `disk set` takes them.
    pub settings: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateSnapshot {
    pub disk: String,
    #[serde(default)]
    pub last_commit: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ImportOptions {
    /// A snapshot whose data is not uploaded again.
    pub base: Option<String>,
    /// Whether to look for equal pages all over the base, and not only at the same offset.
    pub rearranged: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Committed {
    pub name: String,
    pub point: String,
    /// Set if some of the disk was found unreadable, or if a discard left it attached elsewhere.
    pub warning: Option<String>,
    /// Whether the disk was ephemeral, and is gone. Its point is then `0-0`.
    pub deleted: bool,
    /// Whether a device is its backing. Its point is then `0-0`.
    pub on_device: bool,
}

impl Committed {
    pub(crate) fn new(name: &Name, record: RecordId) -> Self {
        Self {
            name: name.to_string(),
            point: record.point().to_string(),
            warning: None,
            deleted: false,
            on_device: false,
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
    /// Also the points of deleted disks that had the name.
    pub all: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RestorePoint {
    pub point: String,
    pub time: String,
    pub size: u64,
    pub used_bytes: u64,
}

impl RestorePoint {
    pub(crate) fn new(Head { id, time_ms, contents, .. }: &Head) -> Self {
        Self {
            point: id.point().to_string(),
            time: time(*time_ms),
            size: contents.root.size_bytes,
            used_bytes: contents.root.used_bytes(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// A snapshot, a point or a time.
    pub to: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rescue {
    #[serde(rename = "as")]
    pub new_name: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Deleted {
    pub name: String,
    pub deleted: bool,
}
