//! The cache's IO classes, and what each holds.

use std::path::Path;

use super::{Cache, TRANSIT};
use crate::files::Files;
use crate::policy::{Classes, MAX_CLASSES};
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

impl Cache {
    pub fn classes(&self) -> Classes {
        self.classes.read().clone()
    }

    /// Replaces them all, for a caller that stores them itself.
    pub fn set_classes(&self, classes: Classes) {
        let mut current = self.classes.write();
        self.shards.iter().for_each(|shard| shard.set_classes(&classes));
        *current = classes;
    }

    /// Replaces them all, and stores them in the cache's folder. It waits for the SSD.
    pub fn load_classes(&self, files: &dyn Files, text: &str) -> Result<()> {
        let classes = Classes::parse(text)
            .map_err(|cause| Error::Invalid(format!("the rules are not valid: {cause}")))?;
        let (_one_at_a_time, path) = (self.pins.lock(), self.dir.join(FILE));
        let write = || {
            let file = files.open(&path)?;
            file.write(text.as_bytes(), 0)?;
            file.truncate(text.len() as u64)?;
            file.sync().and(files.sync_dir(&self.dir))
        };
        write().map_err(Error::file(&path))?;
        self.set_classes(classes);
        Ok(())
    }

    /// The bytes of each class, of one owner or of all. It looks at every line.
    pub fn bytes_by_class(&self, owner: Option<u64>) -> [u64; MAX_CLASSES] {
        let mut bytes = [0; MAX_CLASSES];
        for shard in &self.shards {
            for (_, line) in
                shard.lines().iter().filter(|(_, line)| owner.is_none_or(|it| it == line.owner))
            {
                bytes[usize::from(line.class % TRANSIT)] += self.line_bytes;
            }
        }
        bytes
    }
}
