//! Sets of frames that the cache does not evict, each in a file under its name.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use mica_format::envelope;
use mica_format::gc::Prefixes;

use super::{Cache, shard};
use crate::files::Files;
use crate::units::format_size;
use crate::{Error, Result};

const FOLDER: &str = "pins";
const MAX_FILE_BYTES: u64 = 1 << 30;
/// The rest is for what guests read and write.
const MAX_PERCENT: u64 = 90;

pub type Pins = BTreeMap<String, Prefixes>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CachePin {
    pub name: String,
    /// The room that it takes once all of it is here.
    pub bytes: u64,
    pub cached_bytes: u64,
}

/// One that is damaged is passed over.
pub fn load(files: &dyn Files, dir: &Path) -> Pins {
    let read = |name: String| {
        let bytes =
            files.open(&dir.join(FOLDER).join(&name)).ok()?.read_start(MAX_FILE_BYTES).ok()?;
        let (frames, _) = envelope::open(&bytes, &name).ok()?;
        Some((name, frames))
    };
    files.list(&dir.join(FOLDER)).unwrap_or_default().into_iter().filter_map(read).collect()
}

fn union<'a>(sets: impl Iterator<Item = &'a Prefixes>) -> Prefixes {
    sets.flat_map(|set| set.as_slice()).copied().collect()
}

impl Cache {
    pub fn pins(&self) -> Vec<CachePin> {
        let describe = |(name, frames): (&String, &Prefixes)| CachePin {
            name: name.clone(),
            bytes: frames.as_slice().len() as u64 * shard::LINE_BYTES,
            cached_bytes: self.shards.iter().map(|shard| shard.lines_among(frames)).sum::<u64>()
                * shard::LINE_BYTES,
        };
        self.pins.lock().iter().map(describe).collect()
    }

    /// Fails unless `frames` could all be here, beside the pins of other names.
    pub(crate) fn check_room(&self, name: &str, frames: &Prefixes) -> Result<()> {
        self.check_room_among(&self.pins.lock(), name, frames)
    }

    fn check_room_among(&self, pins: &Pins, name: &str, frames: &Prefixes) -> Result<()> {
        let others = pins.iter().filter(|(other, _)| *other != name).map(|(_, frames)| frames);
        let lines = union(others.chain([frames])).as_slice().len() as u64;
        if lines * 100 <= self.lines() * MAX_PERCENT {
            return Ok(());
        }
        let [needed, limit] = [lines * shard::LINE_BYTES, self.limit_bytes].map(format_size);
        Err(Error::NoRoom { needed, limit })
    }

    /// Replaces the pin of that name. It waits for the SSD.
    pub(crate) fn pin(&self, files: &dyn Files, name: &str, frames: Prefixes) -> Result<()> {
        let (mut pins, folder) = (self.pins.lock(), self.dir.join(FOLDER));
        self.check_room_among(&pins, name, &frames)?;
        let write = || {
            files.create_dir(&folder)?;
            let file = files.open(&folder.join(name))?;
            file.write(&envelope::seal(&frames, name), 0)?;
            file.sync().and(files.sync_dir(&folder)).and(files.sync_dir(&self.dir))
        };
        write().map_err(Error::file(&folder))?;
        pins.insert(name.into(), frames);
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
        let all = std::sync::Arc::new(union(pins.values()));
        self.shards.iter().for_each(|shard| shard.set_pinned(all.clone()));
    }
}
