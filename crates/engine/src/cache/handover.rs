//! What a daemon leaves for the next one, so that a device's lines outlast an orderly restart.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use mica_format::envelope::{self, Enveloped};
use minicbor::{Decode, Encode};

use crate::files::Files;

const FOLDER: &str = "devices";
const MAX_FILE_BYTES: u64 = 64 << 10;

/// The state of a device at the moment when the cache agreed with it.
#[derive(Clone, Debug, Encode, Decode)]
pub struct DeviceVersion {
    /// See [`Drive::change_stamp`](crate::files::Drive::change_stamp).
    #[n(0)]
    pub stamp: String,
    #[n(1)]
    pub time_ms: u64,
}

#[derive(Encode, Decode)]
pub struct Handover {
    #[n(0)]
    pub version: DeviceVersion,
    /// The digest of the device's lines in each shard. Records are never synced, so only this
    /// shows that none of those on the SSD is out of date.
    #[n(1)]
    pub digests: Vec<u64>,
}

impl Enveloped for Handover {
    const MAGIC: [u8; 4] = *b"miCH";
}

impl Handover {
    /// It is not synced, because it counts for nothing after a power cut.
    pub fn save(&self, files: &dyn Files, cache_dir: &Path, owner: u64) -> io::Result<()> {
        let (folder, name) = (cache_dir.join(FOLDER), format!("{owner:016x}"));
        files.create_dir(&folder)?;
        files.open(&folder.join(&name))?.write(&envelope::seal(self, &name), 0)
    }

    /// Returns them by owner, and deletes them, so that none is used after a later crash.
    pub fn take_all(files: &dyn Files, cache_dir: &Path) -> BTreeMap<u64, Self> {
        let folder = cache_dir.join(FOLDER);
        let take = |name: String| {
            let path = folder.join(&name);
            let bytes = files.open(&path).and_then(|file| file.read_start(MAX_FILE_BYTES));
            files.remove(&path).ok()?;
            Some((
                u64::from_str_radix(&name, 16).ok()?,
                envelope::open(&bytes.ok()?, &name).ok()?.0,
            ))
        };
        files.list(&folder).unwrap_or_default().into_iter().filter_map(take).collect()
    }
}
