//! Where a disk is to be mounted, from `disk mount` until `disk unmount` has succeeded.

use std::path::{Path, PathBuf};

use mica_engine::{Block, Disk};
use mica_format::Name;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::attachment::Attachment;
use crate::caller::Caller;
use crate::root::Root;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// It has no symbolic link.
    pub dir: PathBuf,
    pub persist: bool,
    /// Whose rights apply when it is mounted again.
    pub caller: Caller,
    pub read_only: bool,
    pub attachment: Attachment,
}

impl Record {
    pub fn new(disk: &Disk, dir: &Path, persist: bool, caller: Caller) -> Result<Self> {
        let (read_only, attachment) = (disk.is_read_only(), Attachment::of(disk)?);
        Ok(Self { dir: dir.into(), persist, caller, read_only, attachment })
    }

    pub fn read(root: &Root, name: &Name) -> Result<Option<Self>> {
        root.mounts().read(name)
    }

    pub fn load(root: &Root, name: &Name) -> Option<Self> {
        root.mounts().load(name)
    }

    pub fn all(root: &Root) -> Vec<(Name, Self)> {
        root.mounts().all()
    }

    pub fn save(&self, root: &Root, name: &Name) -> Result<()> {
        root.mounts().save(name, self)
    }

    pub fn remove(root: &Root, name: &Name) {
        root.mounts().remove(name);
    }
}
