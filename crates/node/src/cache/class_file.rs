//! The file that holds the node's IO classes. It is in the root, because the cache folder may be
//! emptied at any time.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use mica_api::{Error, ErrorKind, Result};
use mica_engine::Cache;
use mica_engine::policy::{Class, Classes};
use parking_lot::Mutex;

use crate::root::{Root, RootLock, write_private};

const FILE: &str = "io-classes.csv";
/// Release 1 kept the classes under this name in the cache folder.
const RELEASE_1_FILE: &str = "classes.csv";

pub struct ClassFile {
    /// Locked while the classes are replaced, so that the file and the cache end up with the same ones.
    path: Mutex<PathBuf>,
    cache: Arc<Cache>,
}

impl ClassFile {
    pub fn new(root: &Root, cache: Arc<Cache>) -> Self {
        Self { path: Mutex::new(root.path().join(FILE)), cache }
    }

    /// Gives the stored classes to the cache. A file that cannot be used is reported and kept,
    /// and the cache gets the default class, since guests may be waiting for their disks.
    pub fn restore(&self, _: &RootLock, cache_dir: &Path) {
        let path = self.path.lock();
        let text = match read(&path).transpose() {
            Some(text) => text,
            None => migrate(&cache_dir.join(RELEASE_1_FILE), &path),
        };
        let classes = text.and_then(|text| Classes::parse(&text).map_err(invalid));
        self.cache.set_classes(classes.unwrap_or_else(|error| {
            tracing::error!("going on without the IO classes in {}: {error}", path.display());
            Classes::default()
        }));
    }

    /// Replaces all classes, and waits for the SSD. An empty text leaves only the default class.
    pub fn replace(&self, text: &str) -> Result<()> {
        let classes = match text {
            "" => Classes::default(),
            _ => Classes::parse_nonempty(text).map_err(invalid)?,
        };
        let path = self.path.lock();
        write_private(&path, text.as_bytes()).map_err(Error::file("write", &path))?;
        classes.all().iter().flat_map(Class::warnings).for_each(|it| tracing::warn!("{it}"));
        self.cache.set_classes(classes);
        Ok(())
    }
}

fn invalid(cause: String) -> Error {
    ErrorKind::Usage.error(format!("the rules are not valid: {cause}"))
}

fn read(path: &Path) -> Result<Option<String>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => Ok(Some(String::from_utf8_lossy(&read.map_err(Error::file("read", path))?).into())),
    }
}

/// Copies release 1's file into the root, and returns its text. The old file stays, for a return
/// to release 1. If the copy fails, the next start tries again.
fn migrate(old: &Path, new: &Path) -> Result<String> {
    let text = read(old)?.unwrap_or_default();
    if !text.is_empty()
        && let Err(cause) = write_private(new, text.as_bytes())
    {
        tracing::error!("{}", Error::file("copy the IO classes to", new)(cause));
    }
    Ok(text)
}
