//! Attaching and mounting.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use mica_format::Name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CreateDisk, Frontend, Link};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Attach {
    pub frontend: Frontend,
    pub listen: Option<String>,
    pub read_only: bool,
    /// Takes the disk from its owner. Unless the disk is mirrored, the writes that the owner has not
    /// uploaded are lost from the disk.
    pub force: bool,
    /// Takes the disk from its owner only if no flushed write is lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub failover: bool,
    /// Lets `force` go ahead although the log of the disk's mirror cannot be had.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub accept_loss: bool,
    /// Moves the disk here from its owner, which keeps it until its own detach hands it over.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub incoming: bool,
    pub expect_point: Option<String>,
    /// How many downloads at once fetch the boot profile and the hot set. With 0, neither is fetched.
    pub prefetch: Option<u8>,
    /// Creates the disk unless it exists.
    pub create: Option<CreateDisk>,
    /// Makes it a conflict if the disk of `create` exists.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exclusive: bool,
    /// Makes the disk of `create` live on this node only. A detach deletes it. With `read_only`, it
    /// has to be the fork of a snapshot, as a file. All those of one snapshot share their pages.
    pub ephemeral: bool,
    /// Forks the version of the snapshot that this node has pinned, and asks the store nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pinned: bool,
    pub link: Option<Link>,
    /// Drops the log's writes if the disk's device and its log have diverged.
    pub keep_device: bool,
    /// Applies the log's writes to the device even if the two have diverged.
    pub keep_log: bool,
    /// Where to make another device node for the block device. A detach removes it.
    pub mknod: Option<PathBuf>,
    /// The owner of that device node, as `USER[:GROUP]`.
    pub owner: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Attached {
    pub name: String,
    pub frontend: Frontend,
    /// The device, file or socket. It is null for NBD over TCP.
    pub path: Option<PathBuf>,
    /// The URI for NBD clients.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uri: Option<String>,
    /// Why no better front end was chosen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The device node that `mknod` asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mknod: Option<PathBuf>,
    /// Set if the disk was forked, and its source's owner could not be asked for its newest writes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// The id of the node that still owns the disk, while that is moving here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moving_from: Option<String>,
    /// Whether this request has created the disk.
    #[serde(default)]
    pub created: bool,
    /// After a fork, these are the settings that its source has and it has not.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub not_inherited: BTreeMap<String, String>,
}

impl Attached {
    pub fn new(name: &Name, frontend: Frontend, path: Option<PathBuf>) -> Self {
        let (name, (uri, reason, mknod, note, moving_from, not_inherited)) =
            (name.to_string(), Default::default());
        Self {
            name,
            frontend,
            path,
            uri,
            reason,
            mknod,
            note,
            moving_from,
            created: false,
            not_inherited,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Filesystem {
    #[default]
    Ext4,
    Xfs,
    Btrfs,
}

impl Filesystem {
    pub const ALL: [Self; 3] = [Self::Ext4, Self::Xfs, Self::Btrfs];
}

impl std::fmt::Display for Filesystem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(["ext4", "xfs", "btrfs"][*self as usize])
    }
}

impl std::str::FromStr for Filesystem {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found =
            Self::ALL.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| "choose ext4, xfs or btrfs".into())
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub dir: PathBuf,
    pub fs: Option<Filesystem>,
    /// The owner of the filesystem's top folder, as `USER[:GROUP]`.
    pub owner: Option<String>,
    /// Mount options, such as `noatime` or `commit=30`. An entry may have several, with commas.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<String>,
    #[serde(default)]
    pub no_persist: bool,
    /// Takes the disk from its owner, as in an attach.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
    /// Takes the disk from its owner only if no flushed write is lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub failover: bool,
    /// Lets `force` go ahead although the log of the disk's mirror cannot be had.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub accept_loss: bool,
    /// Moves the disk here from its owner, and mounts it once that has handed it over.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub incoming: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Mounted {
    pub name: String,
    pub frontend: Frontend,
    /// The block device.
    pub path: PathBuf,
    pub dir: PathBuf,
    pub fs: String,
    /// The options that the mount was given.
    #[serde(default)]
    pub options: Vec<String>,
    /// Whether the filesystem was made just now.
    pub formatted: bool,
    /// Whether the mount returns after a reboot.
    pub persistent: bool,
    pub notes: Vec<String>,
    /// The id of the node that still owns the disk. If it is set, the mount follows the hand-over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moving_from: Option<String>,
}

impl Mounted {
    pub fn new(name: &Name, frontend: Frontend, device: &Path, dir: &Path, fs: &str) -> Self {
        Self {
            name: name.to_string(),
            frontend,
            path: device.into(),
            dir: dir.into(),
            fs: fs.into(),
            options: Vec::new(),
            formatted: false,
            persistent: false,
            notes: Vec::new(),
            moving_from: None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Unmount {
    /// The mount point, by a path without symbolic links.
    pub dir: PathBuf,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Unmounted {
    /// The disk, or null if nothing was mounted on the folder.
    pub name: Option<String>,
    pub dir: Option<PathBuf>,
    pub point: Option<String>,
    /// Whether the disk was ephemeral, and is gone.
    pub deleted: bool,
    /// Whether a device is its backing.
    pub on_device: bool,
    /// Whether the empty mount point stays immutable.
    pub locked: bool,
    pub warning: Option<String>,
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

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Detach {
    pub discard: bool,
}
