//! Sets of frames that the cache does not evict, each in a file under its name.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use mica_format::Id;
use mica_format::envelope::{self, Enveloped};
use mica_format::gc::Prefixes;
use minicbor::{Decode, Encode};

use super::record::FRAME_BYTES;
use super::shards::Shards;
use crate::files::Files;
use crate::{Error, Result};

const FOLDER: &str = "pins";
const MAX_FILE_BYTES: u64 = 1 << 30;

pub struct Pins {
    cache_dir: PathBuf,
    by_name: BTreeMap<String, Pinned>,
}

#[derive(Encode, Decode)]
pub struct Pinned {
    #[n(0)]
    pub frames: Prefixes,
    /// The image id of the root or the profile that the frames are from.
    #[n(1)]
    pub version: Id,
    #[n(2)]
    pub is_of_profile: bool,
}

impl Enveloped for Pinned {
    const MAGIC: [u8; 4] = *b"miCP";
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CachePin {
    pub name: String,
    pub(crate) version: Id,
    pub(crate) is_of_profile: bool,
    /// The room that the pin takes once all of it is cached.
    pub bytes: u64,
    pub cached_bytes: u64,
}

fn union<'a>(sets: impl Iterator<Item = &'a Prefixes>) -> Prefixes {
    sets.flat_map(|set| set.as_slice()).copied().collect()
}

fn count_cached(shards: &Shards, frames: &Prefixes) -> u64 {
    frames.as_slice().iter().filter(|&&prefix| shards.has_frame(prefix)).count() as u64
}

impl Pins {
    /// A pin that cannot be read is reported and left out, since the cache may be lost at any time.
    pub fn load(files: &dyn Files, cache_dir: &Path) -> Self {
        let folder = cache_dir.join(FOLDER);
        let read = |name: &str| -> io::Result<Pinned> {
            let bytes = files.open(&folder.join(name))?.read_start(MAX_FILE_BYTES)?;
            Ok(envelope::open(&bytes, name).map_err(io::Error::other)?.0)
        };
        let load = |name: String| {
            let pinned = read(&name).inspect_err(|cause| {
                tracing::warn!("cannot read the pin of {name} ({cause}). Pin it again.");
            });
            Some((name, pinned.ok()?))
        };
        let by_name =
            files.list(&folder).unwrap_or_default().into_iter().filter_map(load).collect();
        Self { cache_dir: cache_dir.into(), by_name }
    }

    pub fn describe(&self, shards: &Shards) -> Vec<CachePin> {
        let describe = |(name, pin): (&String, &Pinned)| CachePin {
            version: pin.version,
            is_of_profile: pin.is_of_profile,
            name: name.clone(),
            bytes: pin.frames.as_slice().len() as u64 * FRAME_BYTES,
            cached_bytes: count_cached(shards, &pin.frames) * FRAME_BYTES,
        };
        self.by_name.iter().map(describe).collect()
    }

    /// How many frames would be pinned if the pin of `name` had `frames`.
    pub fn count_with(&self, name: &str, frames: &Prefixes) -> u64 {
        let others = self.by_name.iter().filter(|(other, _)| *other != name);
        union(others.map(|(_, pin)| &pin.frames).chain([frames])).as_slice().len() as u64
    }

    pub fn insert(&mut self, files: &dyn Files, name: &str, pinned: Pinned) -> Result<()> {
        let folder = self.cache_dir.join(FOLDER);
        let write = || {
            files.create_dir(&folder)?;
            let file = files.open(&folder.join(name))?;
            file.write(&envelope::seal(&pinned, name), 0)?;
            file.sync().and(files.sync_dir(&folder)).and(files.sync_dir(&self.cache_dir))
        };
        write().map_err(Error::file(&folder))?;
        self.by_name.insert(name.into(), pinned);
        Ok(())
    }

    pub fn remove(&mut self, files: &dyn Files, name: &str) -> Result<bool> {
        let path = self.cache_dir.join(FOLDER).join(name);
        match self.by_name.remove(name).map(|_| files.remove(&path)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => {
                Err(Error::file(&path)(error))
            }
            removed => Ok(removed.is_some()),
        }
    }

    /// Tells the shards which frames they must not evict.
    pub fn enforce(&self, shards: &Shards) {
        let all = std::sync::Arc::new(union(self.by_name.values().map(|pin| &pin.frames)));
        shards.iter().for_each(|shard| shard.space().lines.pinned = all.clone());
    }
}
