//! What the API takes and returns. `--json` prints the same values.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use mica_engine::Condition;
use mica_format::cipher::Secret;
use mica_format::record::{Contents, RecordId};
use mica_format::{Id, Name};
use mica_store::{Head, Summary};
use serde::{Deserialize, Serialize};

use crate::Filesystem;
use crate::access::Options;
use crate::config::Limits;
use crate::device::Place;

/// Milliseconds since 1970 as RFC 3339.
pub fn time(ms: u64) -> String {
    let time = jiff::Timestamp::from_millisecond(ms.try_into().unwrap_or(i64::MAX))
        .unwrap_or(jiff::Timestamp::MAX);
    format!("{time:.3}")
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub pid: u32,
    pub version: String,
    pub node: String,
    pub host: String,
    pub root: PathBuf,
    pub store: String,
    pub store_id: String,
    /// The key that the daemon was started with.
    pub key_id: Option<String>,
    pub warning: Option<String>,
    pub log_bytes: u64,
    /// The logs of ephemeral disks have the same limit once more.
    pub ephemeral_log_bytes: u64,
    pub log_limit: u64,
    pub disks: Vec<DiskStatus>,
}

impl Status {
    /// Whether the daemon was started with this key.
    pub fn has_key(&self, key: [u8; 32]) -> bool {
        Id::parse(&self.store_id).map(|store| Secret(key).slot_name(store)) == self.key_id
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskStatus {
    pub name: String,
    /// `attached`, `behind`, `fenced` or `failed`.
    pub state: String,
    pub size: u64,
    pub unsaved_bytes: u64,
    pub unsaved_age_seconds: u64,
    /// How many of the unsaved bytes the running checkpoint has dealt with.
    pub staged_bytes: u64,
    pub last_error: Option<String>,
    pub frontend: Option<Frontend>,
    pub path: Option<PathBuf>,
    pub uri: Option<String>,
    pub mountpoint: Option<String>,
    pub ephemeral: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<Link>,
}

impl DiskStatus {
    pub(crate) fn new(
        status: mica_engine::DiskStatus,
        attached: Option<Attached>,
        unoffered: Option<String>,
    ) -> Self {
        let state = match status.condition {
            Condition::Attached => "attached",
            Condition::Behind => "behind",
            Condition::Fenced => "fenced",
            Condition::Failed => "failed",
        };
        Self {
            name: status.name.to_string(),
            state: state.into(),
            size: status.size_bytes,
            unsaved_bytes: status.unsaved_bytes,
            unsaved_age_seconds: status.unsaved_age.as_secs(),
            staged_bytes: status.staged_bytes,
            last_error: status.last_error.or(unoffered),
            frontend: attached.as_ref().map(|attached| attached.frontend),
            path: attached.as_ref().and_then(|attached| attached.path.clone()),
            uri: attached.and_then(|attached| attached.uri),
            mountpoint: None,
            ephemeral: false,
            link: None,
        }
    }
}

/// A disk or a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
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
    /// After a resize: what is left to do before the guest has the room.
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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CreateDisk {
    pub size: Option<u64>,
    pub from_snapshot: Option<String>,
    pub from_disk: Option<String>,
    /// A block device or a file of this node, whose data stays in place.
    pub device: Option<PathBuf>,
    pub mode: Option<String>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateSnapshot {
    pub disk: String,
    #[serde(default)]
    pub last_commit: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ImportOptions {
    /// A snapshot whose data is not uploaded again.
    pub base: Option<String>,
    /// Whether to look for equal pages all over the base, and not only at the same offset.
    pub rearranged: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Frontend {
    /// Only in a request: ublk, else loop, else NBD.
    #[default]
    Auto,
    Ublk,
    Loop,
    Nbd,
    /// A regular file, through FUSE.
    File,
}

/// A symbolic link that a caller is about to make to a disk's file. The daemon only remembers it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    pub path: PathBuf,
    /// Of the process that makes it.
    pub pid: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Attach {
    pub frontend: Frontend,
    pub listen: Option<String>,
    pub read_only: bool,
    pub force: bool,
    pub expect_point: Option<String>,
    /// How many downloads at once bring the boot profile. 0 turns that off.
    pub prefetch: Option<u8>,
    /// Creates the disk unless it exists.
    pub create: Option<CreateDisk>,
    /// With `create`: it lives on this node only, and a detach deletes it.
    pub ephemeral: bool,
    pub link: Option<Link>,
    /// For a device that someone else wrote to while the log had writes for it: drops those.
    pub keep_device: bool,
    /// For such a device: writes them all the same.
    pub keep_log: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attached {
    pub name: String,
    pub frontend: Frontend,
    /// `None` over TCP.
    pub path: Option<PathBuf>,
    /// For NBD.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uri: Option<String>,
    /// Why no better front end was chosen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub dir: PathBuf,
    pub fs: Option<Filesystem>,
    /// `USER[:GROUP]`.
    pub owner: Option<String>,
    #[serde(default)]
    pub no_persist: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mounted {
    pub name: String,
    pub frontend: Frontend,
    /// The device.
    pub path: PathBuf,
    pub dir: PathBuf,
    pub fs: String,
    /// Whether the filesystem was made just now.
    pub formatted: bool,
    /// Whether the mount returns after a reboot.
    pub persistent: bool,
    pub notes: Vec<String>,
}

impl Mounted {
    pub(crate) fn new(name: &Name, place: &Place, dir: &Path, fs: &str) -> Self {
        Self {
            name: name.to_string(),
            frontend: place.frontend,
            path: place.path.clone(),
            dir: dir.into(),
            fs: fs.into(),
            formatted: false,
            persistent: false,
            notes: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Unmount {
    /// Without symbolic links.
    pub dir: PathBuf,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Unmounted {
    /// `None` if nothing was mounted on the folder.
    pub name: Option<String>,
    pub dir: Option<PathBuf>,
    pub point: Option<String>,
    /// Whether the bare folder goes on refusing writes.
    pub locked: bool,
    pub warning: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Detach {
    pub discard: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Committed {
    pub name: String,
    pub point: String,
    /// Set if some of the disk was found unreadable.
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

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resize {
    pub size: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// A snapshot, a point or a time.
    pub to: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rescue {
    #[serde(rename = "as")]
    pub new_name: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Deleted {
    pub name: String,
    pub deleted: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UseStore {
    pub store: String,
    #[serde(default)]
    pub options: Options,
    /// Where the key in `options` is from, for the daemon that comes after a crash.
    pub key_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoreInfo {
    pub store: String,
    pub id: String,
    pub created: bool,
}

/// How the daemon was started, so that a restart can do the same.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Launch {
    pub config: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub limits: Limits,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Stop {
    pub force: bool,
    /// Another daemon will follow, so that NBD clients need only pause.
    pub pause: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceInfo {
    #[serde(flatten)]
    pub launch: Launch,
    /// Whether a service manager runs the daemon.
    pub supervised: bool,
    /// Set if the daemon serves again because its successor failed.
    pub failed_restart: Option<FailedRestart>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FailedRestart {
    pub pid: u32,
    pub error: crate::Error,
}

/// It may come from a later release, so unknown fields are no error.
#[derive(Clone, Serialize, Deserialize)]
pub struct Restart {
    pub program: PathBuf,
    pub store: Option<String>,
    #[serde(default)]
    pub launch: Launch,
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restarting {
    /// The successor's.
    pub pid: u32,
}
