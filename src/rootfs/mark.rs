//! How `release` knows a file that `provision` made.
//!
//! The mark is an extended attribute. It names the file's inode, so a copy of the file with its
//! attributes is not marked. Where there are no such attributes, the mark is a file in the root.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use mica_api::{Error, Result};
use rustix::fs::{XattrFlags, fsetxattr, lgetxattr};

use super::report::{Method, word};
use crate::args::Global;
use crate::context;

const ATTRIBUTE: &str = "user.mica.rootfs";

fn identity(found: &fs::Metadata) -> String {
    let born = found.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    format!("{}-{}", found.ino(), born.unwrap_or_default().as_nanos())
}

fn mark(found: &fs::Metadata, method: Method) -> String {
    format!("{} {}", identity(found), word(method))
}

fn path_in_root(global: &Global, found: &fs::Metadata) -> Result<PathBuf> {
    Ok(context::root(global)?.path().join("rootfs").join(format!(
        "{}-{}",
        found.dev(),
        identity(found)
    )))
}

pub fn put(global: &Global, file: &File, method: Method) -> Result<()> {
    let found = file.metadata().map_err(Error::file("examine", "the new file".as_ref()))?;
    if fsetxattr(file, ATTRIBUTE, mark(&found, method).as_bytes(), XattrFlags::empty()).is_ok() {
        return Ok(());
    }
    context::root(global)?.prepare()?;
    let path = path_in_root(global, &found)?;
    let written = path
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(&path, mark(&found, method)));
    written.map_err(Error::file("write", &path))
}

/// Returns how the file was made. A file without the mark is left alone, and gives `None`.
pub fn remove_if_marked(global: &Global, dest: &Path) -> Result<Option<Method>> {
    let found = dest.symlink_metadata().map_err(Error::file("release", dest))?;
    let (in_root, mut value) = (path_in_root(global, &found).unwrap_or_default(), [0; 128]);
    let stored = match lgetxattr(dest, ATTRIBUTE, &mut value) {
        Ok(len) => value[..len].into(),
        Err(_) => fs::read(&in_root).unwrap_or_default(),
    };
    let methods = [Method::Reflink, Method::Copy, Method::PlainCopy];
    let Some(method) = methods.into_iter().find(|&it| mark(&found, it).as_bytes() == stored) else {
        return Ok(None);
    };
    fs::remove_file(dest).map_err(Error::file("remove", dest))?;
    let _ = fs::remove_file(in_root);
    Ok(Some(method))
}
