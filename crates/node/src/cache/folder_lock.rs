//! Keeps a cache folder to one root. Two daemons would overwrite each other's cache lines.
//!
//! The file `owner` in the folder names the root, and holds the folder for it while its daemon is
//! down. A running daemon also has a shared lock on that file. The lock is shared because a
//! restart runs two daemons of one root for a moment.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use mica_api::{ErrorKind, Result};
use mica_engine::files::{Files, SystemFiles};
use serde::{Deserialize, Serialize};

use crate::root::Root;

const FILE: &str = "owner";
const MAX_FILE_BYTES: u64 = 64 << 10;

/// No other root can take the cache folder while this exists.
pub struct FolderLock {
    _file: File,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Owner {
    root: PathBuf,
    /// The device and inode of the root. Daemons in two containers may see different roots at one path.
    root_inode: (u64, u64),
    /// Where the cache folder was. A copy of it belongs to nobody.
    cache: PathBuf,
}

impl Owner {
    fn new(root: &Root, cache: &Path) -> io::Result<Self> {
        let found = fs::metadata(root.path())?;
        let [root, cache] = [root.path(), cache].map(fs::canonicalize);
        // JSON has no way to hold a path that is not Unicode.
        let [root, cache] = [root?, cache?].map(|path| path.to_string_lossy().as_ref().into());
        Ok(Self { root, root_inode: (found.dev(), found.ino()), cache })
    }

    /// Returns `None` if the file is new or damaged. Like the rest of the cache, it is never synced.
    fn read(file: &File) -> io::Result<Option<Self>> {
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        Ok(serde_json::from_slice(&bytes).ok())
    }

    fn write(&self, file: &File) -> io::Result<()> {
        file.set_len(0)?;
        file.write_all_at(&serde_json::to_vec(self)?, 0)
    }

    /// Whether this owner keeps `newcomer` out. A root that was deleted or renamed does not.
    fn excludes(&self, newcomer: &Self, has_daemon: bool) -> bool {
        let may_return = self.cache == newcomer.cache
            && self.root != newcomer.root
            && self.root.join("lock").exists();
        self.root_inode != newcomer.root_inode && (has_daemon || may_return)
    }
}

impl FolderLock {
    /// Creates the folder if it is missing, and fails if it is another root's.
    pub fn take(root: &Root, dir: &Path) -> Result<Self> {
        let cannot = |cause| {
            let dir = dir.display();
            ErrorKind::Failed.error(format!("cannot use the cache directory {dir}: {cause}."))
        };
        Self::try_take(root, dir).map_err(cannot)?.map_err(|owner| {
            ErrorKind::Conflict.error(format!(
                "the cache directory {} belongs to the state directory {}. Give each state directory its own cache-dir. If that state directory no longer uses the directory, delete {}.",
                dir.display(),
                owner.root.display(),
                dir.join(FILE).display()
            ))
        })
    }

    fn try_take(root: &Root, dir: &Path) -> io::Result<Result<Self, Owner>> {
        SystemFiles.create_dir(dir)?;
        let own = Owner::new(root, dir)?;
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false).mode(0o600);
        let file = options.open(dir.join(FILE))?;
        let has_daemon = match file.try_lock() {
            Ok(()) => false,
            // This waits for a daemon that is writing the file at this moment.
            Err(TryLockError::WouldBlock) => file.lock_shared().map(|()| true)?,
            Err(TryLockError::Error(error)) => return Err(error),
        };
        match Owner::read(&file)? {
            Some(owner) if owner.excludes(&own, has_daemon) => return Ok(Err(owner)),
            Some(owner) if owner == own => {}
            // A full filesystem must not keep the daemon from serving its disks.
            _ => own.write(&file).unwrap_or_else(|cause| {
                tracing::error!("cannot write {}: {cause}", dir.join(FILE).display());
            }),
        }
        file.lock_shared().map(|()| Ok(Self { _file: file }))
    }
}
