//! Small files that are replaced atomically and durably.

use std::fs::{self, File};
use std::io::{ErrorKind as IoKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use mica_api::{Error, ErrorKind, Result};
use mica_format::Name;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A folder of the root with one JSON file for each disk that it concerns.
pub(crate) struct RecordFolder(pub(super) PathBuf);

impl RecordFolder {
    fn path_of(&self, name: &Name) -> PathBuf {
        self.0.join(name.as_str())
    }

    /// Whether the disk has a file here, even a damaged one.
    pub fn has(&self, name: &Name) -> bool {
        self.path_of(name).exists()
    }

    /// Returns `None` if the disk has no file here.
    pub fn read<T: DeserializeOwned>(&self, name: &Name) -> Result<Option<T>> {
        read_json(&self.path_of(name))
    }

    /// Reads a file for a caller that must go on. One that cannot be read is reported in
    /// the daemon's log, and counts as missing.
    pub fn load<T: DeserializeOwned>(&self, name: &Name) -> Option<T> {
        self.read(name).inspect_err(|error| tracing::error!("{error}")).ok()?
    }

    pub fn all<T: DeserializeOwned>(&self) -> Vec<(Name, T)> {
        let entries = fs::read_dir(&self.0).and_then(Iterator::collect).unwrap_or_else(|error| {
            if error.kind() != IoKind::NotFound {
                tracing::error!("{}", Error::file("list", &self.0)(error));
            }
            Vec::new()
        });
        let names =
            entries.into_iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        names.filter_map(|name| self.load(&name).map(|record| (name, record))).collect()
    }

    pub fn save(&self, name: &Name, record: &impl Serialize) -> Result<()> {
        let (path, bytes) = (self.path_of(name), serde_json::to_vec(record).map_err(Into::into));
        bytes.and_then(|bytes| write_private(&path, &bytes)).map_err(Error::file("write", &path))
    }

    pub fn clear(&self) -> Result<()> {
        match fs::remove_dir_all(&self.0) {
            Err(error) if error.kind() == IoKind::NotFound => Ok(()),
            removed => removed.map_err(Error::file("remove", &self.0)),
        }
    }

    /// Deletes the disk's file durably.
    pub fn remove(&self, name: &Name) {
        if fs::remove_file(self.path_of(name)).is_ok() {
            let _ = File::open(&self.0).and_then(|folder| folder.sync_all());
        }
    }
}

/// Returns `None` if the file is missing.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == IoKind::NotFound => return Ok(None),
        read => read.map_err(Error::file("read", path))?,
    };
    serde_json::from_slice(&bytes).map(Some).map_err(|cause| {
        ErrorKind::Failed.error(format!(
            "{} is damaged, or was written by a newer mica: {cause}. Restore it, or delete it.",
            path.display()
        ))
    })
}

/// Replaces a file in one step that a power cut does not undo. Only its owner can read it.
pub(crate) fn write_private(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(IoKind::InvalidInput)?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let new = folder.join(format!(".{}.new", name.display()));
    let _ = fs::remove_file(&new);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&new)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(&new, path)?;
    File::open(folder)?.sync_all()
}

/// Returns 16 hex digits that stand for `bytes` in a file or its name.
pub(crate) fn short_hash(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..16].to_owned()
}
