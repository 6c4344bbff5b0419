//! The volumes that this node has seen, so that it can answer for them while the store is down.
//!
//! Docker takes every error from `Get` to mean that the volume is gone. It then forgets which
//! containers refer to it, and makes an empty local volume of that name for the next container.

use mica_api::types::Info;
use mica_format::Name;
use serde::{Deserialize, Serialize};

use crate::root::Root;

pub struct KnownVolumes(pub Root);

/// The file `known-volumes/<name>`.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct KnownVolume {
    pub created: String,
}

impl KnownVolumes {
    /// A failure is only logged, since an error would make Docker forget the volume at once.
    pub fn remember(&self, name: &Name, disk: &Info) {
        let (folder, volume) =
            (self.0.known_volumes(), KnownVolume { created: disk.created.clone() });
        if folder.load::<KnownVolume>(name).as_ref() != Some(&volume)
            && let Err(error) = folder.save(name, &volume)
        {
            tracing::error!("volume \"{name}\" will be unknown while the store is down: {error}");
        }
    }

    pub fn forget(&self, name: &Name) {
        self.0.known_volumes().remove(name);
    }

    /// A file counts even if it is damaged. Release 1 wrote files only in `volume-users`.
    pub fn get(&self, name: &Name) -> Option<KnownVolume> {
        let folders = [self.0.known_volumes(), self.0.volume_users()];
        let is_known = folders.iter().any(|folder| folder.has(name));
        is_known.then(|| self.0.known_volumes().load(name).unwrap_or_default())
    }
}
