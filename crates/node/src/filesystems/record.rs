//! The files that say where a disk is mounted, or is going to be.

use std::path::{Path, PathBuf};

use mica_api::types::Mount;
use mica_engine::{Block, Disk};
use mica_linux::accounts::Caller;
use mica_linux::mount_options::MountOptions;
use serde::{Deserialize, Serialize};

use crate::endpoints::Attachment;
use crate::failure::{Failure, Result};

/// The file `pending-mounts/<name>` holds the mount of an incoming disk until the hand-over.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PendingMount {
    pub request: Mount,
    pub caller: Caller,
    /// Why the disk has arrived, and is not mounted.
    pub failure: Option<Failure>,
}

/// The file `mounts/<name>` says where a disk belongs until it is unmounted on purpose.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountRecord {
    /// The path has no symbolic link.
    pub dir: PathBuf,
    pub persist: bool,
    /// This caller's rights apply when the disk is mounted again.
    pub caller: Caller,
    pub read_only: bool,
    pub attachment: Attachment,
    #[serde(default, skip_serializing_if = "MountOptions::is_empty")]
    pub options: MountOptions,
}

impl MountRecord {
    pub fn new(
        disk: &Disk,
        dir: &Path,
        persist: bool,
        caller: Caller,
        options: MountOptions,
    ) -> Result<Self> {
        let (read_only, attachment) = (disk.is_read_only(), Attachment::of(disk)?);
        Ok(Self { dir: dir.into(), persist, caller, read_only, attachment, options })
    }
}
