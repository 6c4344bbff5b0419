//! What the paths on the command line stand for.

use std::path::{Path, PathBuf};

use mica_api::{Error, ErrorKind, Name};

/// Returns the snapshot that `source` could name.
pub fn snapshot_name(source: &Path) -> Option<Name> {
    let text = source.to_str()?;
    text.strip_prefix("snapshot:").unwrap_or(text).parse().ok()
}

pub fn taken(dest: &Path) -> Error {
    ErrorKind::Conflict
        .error(format!("{} already exists. Release it, or choose another path.", dest.display()))
}

/// Resolves the links in the folder's path, as far as that exists, so that every spelling of one
/// destination gives the same path.
pub fn real_path(dest: &Path) -> std::io::Result<PathBuf> {
    let dest = std::path::absolute(dest)?;
    let (folder, name) =
        dest.parent().zip(dest.file_name()).ok_or(std::io::ErrorKind::InvalidInput)?;
    Ok(folder.canonicalize().or_else(|_| real_path(folder))?.join(name))
}
