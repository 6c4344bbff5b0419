//! Which node a root is, and which store it last used.

use std::fs::{self, File};
use std::io::ErrorKind as IoKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use mica_api::{Error, ErrorKind, Result};
use mica_format::Id;
use serde::{Deserialize, Serialize};

use super::records::{short_hash, write_private};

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
    /// A damaged id is an error. If two nodes fell back on one default id, each would take the
    /// other's claims for its own.
    pub(crate) fn id(&self) -> Result<Id> {
        Id::parse(&self.node).ok_or_else(|| {
            ErrorKind::Failed.error(
                "the file `node` in the state directory is damaged: its node id is not 32 hex digits. Restore it, or delete it to make this state directory a new node, which keeps the old one's logs.",
            )
        })
    }

    pub(super) fn read(root: &Path) -> Result<Option<Self>> {
        let path = root.join("node");
        let bytes = match fs::read(&path) {
            Err(error) if matches!(error.kind(), IoKind::NotFound | IoKind::NotADirectory) => {
                return Ok(None);
            }
            read => read.map_err(Error::file("read", &path))?,
        };
        let damaged = |_| {
            ErrorKind::Failed.error(format!(
                "{} is damaged. Restore it, or delete it to make this state directory a new node, which keeps the old one's logs.",
                path.display()
            ))
        };
        let value: serde_json::Value = serde_json::from_slice(&bytes).map_err(damaged)?;
        if let Some(format) = value["format"].as_u64().filter(|&format| format > FORMAT.into()) {
            let root = root.display();
            return Err(ErrorKind::Failed.error(format!("the state directory {root} was written by a newer mica (format {format}). Upgrade mica on this node.")));
        }
        serde_json::from_value(value).map(Some).map_err(damaged)
    }

    /// Returns the node file, with a new id if the root is new or a copy. A root stays the same node
    /// on its machine when it is renamed, or put back where it was. `on_copy` runs if the original
    /// is still on this machine.
    pub(super) fn identify(
        root: &Path,
        new_id: String,
        on_copy: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let machine_id = fs::read_to_string("/etc/machine-id").unwrap_or_default();
        let real = fs::canonicalize(root).and_then(|path| Ok((fs::metadata(&path)?, path)));
        let (metadata, path) = real.map_err(Error::file("read", root))?;
        let home = Home {
            machine: short_hash(machine_id.trim().as_bytes()),
            path: path.to_string_lossy().into(),
            inode: metadata.ino(),
        };
        let Some(old) = Self::read(root)? else {
            return Ok(Self { format: FORMAT, node: new_id, home, store: None });
        };
        let (same_machine, is_vacated) =
            (old.home.machine == home.machine, !Path::new(&old.home.path).join("node").exists());
        let renamed = old.home.inode == home.inode && is_vacated;
        let same = same_machine && (old.home.path == home.path || renamed);
        if same_machine && !same && !is_vacated {
            on_copy()?;
        }
        Ok(Self { node: if same { old.node } else { new_id }, home, ..old })
    }

    /// Replaces the node file in one step, unless it is unchanged.
    pub(super) fn save(&self, root: &Path) -> Result<()> {
        if Self::read(root)?.as_ref() == Some(self) {
            return Ok(());
        }
        let path = root.join("node");
        let write = || {
            fs::create_dir_all(root.join("disks"))?;
            write_private(&path, format!("{}\n", serde_json::to_string_pretty(self)?).as_bytes())?;
            // The root itself may be new. Its parent may be one that cannot be read.
            root.parent()
                .and_then(|parent| File::open(parent).ok())
                .map_or(Ok(()), |parent| parent.sync_all())
        };
        write().map_err(Error::file("write", &path))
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
    /// It is `None` for the store inside the root.
    pub url: Option<String>,
    pub id: String,
    pub encrypted: bool,
    pub endpoint: Option<String>,
    pub region: Option<String>,
}
