//! The file of IO classes in the cache's folder.

use std::path::Path;

use crate::files::Files;
use crate::policy::Classes;
use crate::{Error, Result};

const FILE: &str = "classes.csv";

pub fn load(files: &dyn Files, dir: &Path) -> Classes {
    let path = dir.join(FILE);
    let read = || {
        if !files.list(dir)?.iter().any(|name| name == FILE) {
            return Ok(Classes::default());
        }
        let bytes = files.open(&path)?.read_start(Classes::MAX_BYTES as u64)?;
        Classes::parse(&String::from_utf8_lossy(&bytes)).map_err(std::io::Error::other)
    };
    read()
        .inspect_err(|cause| {
            tracing::warn!("ignoring the IO classes in {}: {cause}", path.display())
        })
        .unwrap_or_default()
}

pub fn save(files: &dyn Files, dir: &Path, text: &str) -> Result<()> {
    let path = dir.join(FILE);
    let write = || {
        let file = files.open(&path)?;
        file.write(text.as_bytes(), 0)?;
        file.truncate(text.len() as u64)?;
        file.sync().and(files.sync_dir(dir))
    };
    write().map_err(Error::file(&path))
}
