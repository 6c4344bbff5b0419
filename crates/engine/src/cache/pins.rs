//! Sets of frames that the cache does not evict, each in a file under its name.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use mica_format::Id;
use mica_format::envelope::{self, Enveloped};
use mica_format::gc::Prefixes;
use minicbor::{Decode, Encode};

use super::{Cache, FRAME_BYTES};
use crate::files::Files;
use crate::units::format_size;
use crate::{Error, Result};

const FOLDER: &str = "pins";
const MAX_FILE_BYTES: u64 = 1 << 30;
/// The rest is for what guests read and write.
const MAX_PERCENT: u64 = 90;

pub type Pins = BTreeMap<String, Pinned>;

#[derive(Encode, Decode)]
pub struct Pinned {
    #[n(0)]
    pub frames: Prefixes,
    /// The image id of the root or the profile that they are from.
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
    /// The room that it takes once all of it is here.
    pub bytes: u64,
    pub cached_bytes: u64,
}

/// A pin that cannot be read is reported and left out, since the cache may be lost at any time.
pub fn load(files: &dyn Files, dir: &Path) -> Pins {
    let read = |name: &str| -> io::Result<Pinned> {
        let bytes = files.open(&dir.join(FOLDER).join(name))?.read_start(MAX_FILE_BYTES)?;
        Ok(envelope::open(&bytes, name).map_err(io::Error::other)?.0)
    };
    let load = |name: String| {
        let pinned = read(&name).inspect_err(|cause| {
            tracing::warn!("cannot read the pin of {name} ({cause}). Run `warm --pin` again.");
        });
        Some((name, pinned.ok()?))
    };
    files.list(&dir.join(FOLDER)).unwrap_or_default().into_iter().filter_map(load).collect()
}

fn union<'a>(sets: impl Iterator<Item = &'a Prefixes>) -> Prefixes {
    sets.flat_map(|set| set.as_slice()).copied().collect()
}

impl Cache {
    pub fn pins(&self) -> Vec<CachePin> {
        let describe =
            |(name, Pinned { frames, version, is_of_profile }): (&String, &Pinned)| CachePin {
                version: *version,
                is_of_profile: *is_of_profile,
                name: name.clone(),
                bytes: frames.as_slice().len() as u64 * FRAME_BYTES,
                cached_bytes: self.frames_among(frames) * FRAME_BYTES,
            };
        self.pins.lock().iter().map(describe).collect()
    }

    fn frames_among(&self, frames: &Prefixes) -> u64 {
        let count = |shard: &super::Shard| {
            // Searched outside the lock, which guests need.
            let here: Vec<_> = shard
                .lines()
                .iter()
                .filter(|(_, line)| line.ends_frame)
                .map(|((id, _), _)| id.prefix())
                .collect();
            here.into_iter().filter(|&prefix| frames.contains(prefix)).count() as u64
        };
        self.shards.iter().map(count).sum()
    }

    /// Fails unless `frames` could all be here, beside the pins of other names.
    pub(crate) fn check_room(&self, name: &str, frames: &Prefixes) -> Result<()> {
        self.check_room_among(&self.pins.lock(), name, frames)
    }

    fn check_room_among(&self, pins: &Pins, name: &str, frames: &Prefixes) -> Result<()> {
        let others = pins.iter().filter(|(other, _)| *other != name).map(|(_, pin)| &pin.frames);
        let lines = union(others.chain([frames])).as_slice().len() as u64;
        if lines * 100 <= self.lines() * MAX_PERCENT {
            return Ok(());
        }
        let [needed, limit] = [lines * FRAME_BYTES, self.limit_bytes].map(format_size);
        Err(Error::NoRoom { needed, limit })
    }

    /// Replaces the pin of that name. It waits for the SSD.
    pub(crate) fn pin(&self, files: &dyn Files, name: &str, pinned: Pinned) -> Result<()> {
        let (mut pins, folder) = (self.pins.lock(), self.dir.join(FOLDER));
        self.check_room_among(&pins, name, &pinned.frames)?;
        let write = || {
            files.create_dir(&folder)?;
            let file = files.open(&folder.join(name))?;
            file.write(&envelope::seal(&pinned, name), 0)?;
            file.sync().and(files.sync_dir(&folder)).and(files.sync_dir(&self.dir))
        };
        write().map_err(Error::file(&folder))?;
        pins.insert(name.into(), pinned);
        self.enforce(&pins);
        Ok(())
    }

    /// Says whether there was such a pin.
    pub(crate) fn unpin(&self, files: &dyn Files, name: &str) -> Result<bool> {
        let (mut pins, path) = (self.pins.lock(), self.dir.join(FOLDER).join(name));
        if pins.remove(name).is_none() {
            return Ok(false);
        }
        self.enforce(&pins);
        match files.remove(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Error::file(&path)(error)),
            _ => Ok(true),
        }
    }

    pub(super) fn enforce(&self, pins: &Pins) {
        let all = std::sync::Arc::new(union(pins.values().map(|pin| &pin.frames)));
        self.shards.iter().for_each(|shard| shard.lines().pinned = all.clone());
    }
}
