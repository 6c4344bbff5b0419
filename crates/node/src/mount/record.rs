//! Where a disk is to be mounted, from `disk mount` until `disk unmount` has succeeded.

use std::fs;
use std::path::{Path, PathBuf};

use mica_engine::{Block, Disk};
use mica_format::Name;
use serde::{Deserialize, Serialize};

use crate::attachment::Attachment;
use crate::caller::Caller;
use crate::root::{Root, write_private};
use crate::{Error, Result};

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

fn folder(root: &Root) -> PathBuf {
    root.path().join("mounts")
}

impl Record {
    pub fn new(disk: &Disk, dir: &Path, persist: bool, caller: Caller) -> Self {
        let (read_only, attachment) = (disk.is_read_only(), Attachment::decode(&disk.attachment()));
        Self { dir: dir.into(), persist, caller, read_only, attachment }
    }

    pub fn load(root: &Root, name: &Name) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder(root).join(name.as_str())).ok()?).ok()
    }

    pub fn all(root: &Root) -> Vec<(Name, Self)> {
        let entries = fs::read_dir(folder(root)).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        names.filter_map(|name| Self::load(root, &name).map(|record| (name, record))).collect()
    }

    pub fn save(&self, root: &Root, name: &Name) -> Result<()> {
        let path = folder(root).join(name.as_str());
        let bytes = serde_json::to_vec(self).map_err(Into::into);
        bytes.and_then(|bytes| write_private(&path, &bytes)).map_err(Error::file("write", &path))
    }

    /// For good, or the disk could come back to this node after a power cut.
    pub fn remove(root: &Root, name: &Name) {
        if fs::remove_file(folder(root).join(name.as_str())).is_ok() {
            let _ = fs::File::open(folder(root)).and_then(|folder| folder.sync_all());
        }
    }
}
