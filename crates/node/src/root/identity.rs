//! Which node a root is, and which store it last used.

use std::fs::{self, File};
use std::io::ErrorKind as IoKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use mica_format::Id;
use serde::{Deserialize, Serialize};

use super::{Folder, Root, RootLock, short_hash, write_private};
use crate::{Error, ErrorKind, Result};

const FORMAT: u32 = 1;

/// The file `node`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeFile {
    format: u32,
    pub node: String,
    home: Home,
    pub store: Option<KnownStore>,
}

impl NodeFile {
    /// Two nodes that fell back on the same default id would each take the other's claims for their own.
    pub(crate) fn id(&self) -> Result<Id> {
        Id::parse(&self.node).ok_or_else(|| {
            ErrorKind::Failed.error(
                "the file `node` in the root is damaged: its node id is not 32 hex digits. Restore it, or delete it to make this root a new node, which keeps the old one's logs.",
            )
        })
    }
}

/// Where a root was when it got its node id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Home {
    machine: String,
    path: String,
    inode: u64,
}

/// The store that the root last used. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownStore {
    /// `None` for the folder inside the root.
    pub url: Option<String>,
    pub id: String,
    pub encrypted: bool,
    pub endpoint: Option<String>,
    pub region: Option<String>,
}

impl Root {
    pub fn node_file(&self) -> Result<Option<NodeFile>> {
        let path = self.0.join("node");
        let bytes = match fs::read(&path) {
            Err(error) if matches!(error.kind(), IoKind::NotFound | IoKind::NotADirectory) => {
                return Ok(None);
            }
            read => read.map_err(Error::file("read", &path))?,
        };
        let damaged = |_| {
            ErrorKind::Failed.error(format!(
                "{} is damaged. Restore it, or delete it to make this root a new node, which keeps the old one's logs.",
                path.display()
            ))
        };
        let value: serde_json::Value = serde_json::from_slice(&bytes).map_err(damaged)?;
        if let Some(format) = value["format"].as_u64().filter(|&format| format > FORMAT.into()) {
            let root = self.0.display();
            return Err(ErrorKind::Failed.error(format!("the root {root} was written by a newer mica (format {format}). Upgrade mica on this node.")));
        }
        serde_json::from_value(value).map(Some).map_err(damaged)
    }

    /// The node file, with a new id if the root is new or a copy. A root stays the same node on its
    /// machine when it is renamed, or put back where it was.
    pub(crate) fn identify(&self, _: &RootLock, new_id: String) -> Result<NodeFile> {
        let machine_id = fs::read_to_string("/etc/machine-id").unwrap_or_default();
        let real = fs::canonicalize(&self.0).and_then(|path| Ok((fs::metadata(&path)?, path)));
        let (metadata, path) = real.map_err(Error::file("read", &self.0))?;
        let home = Home {
            machine: short_hash(machine_id.trim().as_bytes()),
            path: path.to_string_lossy().into(),
            inode: metadata.ino(),
        };
        let Some(old) = self.node_file()? else {
            return Ok(NodeFile { format: FORMAT, node: new_id, home, store: None });
        };
        let (same_machine, is_left) =
            (old.home.machine == home.machine, !Path::new(&old.home.path).join("node").exists());
        let renamed = old.home.inode == home.inode && is_left;
        let same = same_machine && (old.home.path == home.path || renamed);
        if same_machine && !same && !is_left {
            // They name mounts and device nodes of the original, which may be in use.
            [self.mounts(), self.device_nodes(), self.volume_users()]
                .iter()
                .try_for_each(Folder::clear)?;
        }
        Ok(NodeFile { node: if same { old.node } else { new_id }, home, ..old })
    }

    /// Replaces the node file in one step, unless it is as it should be.
    pub(crate) fn save(&self, _: &RootLock, file: &NodeFile) -> Result<()> {
        if self.node_file()?.as_ref() == Some(file) {
            return Ok(());
        }
        let path = self.0.join("node");
        let write = || {
            fs::create_dir_all(self.disks())?;
            write_private(&path, format!("{}\n", serde_json::to_string_pretty(file)?).as_bytes())?;
            // The root itself may be new. Its parent may be one that cannot be read.
            self.0
                .parent()
                .and_then(|parent| File::open(parent).ok())
                .map_or(Ok(()), |parent| parent.sync_all())
        };
        write().map_err(Error::file("write", &path))
    }
}
