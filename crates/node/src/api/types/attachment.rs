//! Attaching and mounting.

use std::path::{Path, PathBuf};

use mica_format::Name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::CreateDisk;
use crate::Filesystem;
use crate::device::Place;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Frontend {
    /// Only in a request: ublk, else loop, else NBD.
    #[default]
    Auto,
    Ublk,
    Loop,
    Nbd,
    VhostUser,
    /// A regular file, through FUSE.
    File,
}

/// A symbolic link that a caller is about to make to a disk's file. The daemon only remembers it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Link {
    pub path: PathBuf,
    /// Of the process that makes it.
    pub pid: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Attach {
    pub frontend: Frontend,
    pub listen: Option<String>,
    pub read_only: bool,
    /// Takes the disk from its owner. The writes that the owner has not uploaded are lost from the disk.
    pub force: bool,
    pub expect_point: Option<String>,
    /// How many downloads at once bring the boot profile. 0 turns that off.
    pub prefetch: Option<u8>,
    /// Creates the disk unless it exists.
    pub create: Option<CreateDisk>,
    /// With `create`: it lives on this node only, and a detach deletes it.
    pub ephemeral: bool,
    pub link: Option<Link>,
    /// For a device that no longer fits together with its log: drops the log's writes.
    pub keep_device: bool,
    /// For such a device: writes them all the same.
    pub keep_log: bool,
    /// Where to make another node for the block device. A detach removes it.
    pub mknod: Option<PathBuf>,
    /// Of that node: `USER[:GROUP]`.
    pub owner: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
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
    /// The node that was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mknod: Option<PathBuf>,
}

impl Attached {
    pub(crate) fn new(name: &Name, frontend: Frontend, path: Option<PathBuf>) -> Self {
        Self { name: name.to_string(), frontend, path, uri: None, reason: None, mknod: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub dir: PathBuf,
    pub fs: Option<Filesystem>,
    /// `USER[:GROUP]`.
    pub owner: Option<String>,
    #[serde(default)]
    pub no_persist: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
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

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Unmount {
    /// Without symbolic links.
    pub dir: PathBuf,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Unmounted {
    /// `None` if nothing was mounted on the folder.
    pub name: Option<String>,
    pub dir: Option<PathBuf>,
    pub point: Option<String>,
    /// Whether the disk was ephemeral, and is gone.
    pub deleted: bool,
    /// Whether a device is its backing.
    pub on_device: bool,
    /// Whether the bare folder goes on refusing writes.
    pub locked: bool,
    pub warning: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Detach {
    pub discard: bool,
}
