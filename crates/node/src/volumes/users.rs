//! Who uses a volume on this node.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The file `volume-users/<name>`.
///
/// Docker and Podman give each container's mount an id. Docker mounts and unmounts under the same id again
/// for `docker cp`, so the mounts of each id are counted.
#[derive(Default, Serialize, Deserialize)]
pub struct Users {
    /// The boot in which they were counted. No container outlives it.
    boot: String,
    /// The ids whose last request was a mount. Release 1 keeps only these.
    ids: BTreeSet<String>,
    /// For each id, its mounts that are not in `ids` and have not been unmounted.
    #[serde(default)]
    outer_mounts: BTreeMap<String, u32>,
    folder: Option<PathBuf>,
    /// Set from before a mount attaches the disk until it has succeeded or been undone.
    #[serde(default)]
    pub is_attaching: bool,
}

impl Users {
    /// Forgets the users if they belong to another boot, or if the volume is not mounted any more.
    pub fn still_valid(self, boot: String, is_mounted: bool) -> Self {
        if self.boot == boot && is_mounted {
            return self;
        }
        Self { boot, is_attaching: self.is_attaching, ..Self::default() }
    }

    pub fn mount(&mut self, id: String, folder: PathBuf) {
        if !self.ids.insert(id.clone()) {
            let count = self.outer_mounts.entry(id).or_default();
            *count = count.saturating_add(1);
        }
        self.folder = Some(folder);
    }

    /// Returns whether the id had a mount.
    pub fn unmount(&mut self, id: &str) -> bool {
        if self.ids.remove(id) {
            return true;
        }
        let Some(count) = self.outer_mounts.remove(id) else { return false };
        self.outer_mounts.extend((count > 1).then(|| (id.into(), count - 1)));
        true
    }

    pub fn is_empty(&self) -> bool {
        self.ids.is_empty() && self.outer_mounts.is_empty()
    }

    /// Whether every user's last request was an unmount. That is right for a running container after
    /// `docker cp`. Without a container, Docker has crashed and lost count of its mounts.
    pub fn needs_container(&self) -> bool {
        self.ids.is_empty() && !self.outer_mounts.is_empty()
    }

    pub fn clear(&mut self) {
        self.ids.clear();
        self.outer_mounts.clear();
    }

    /// Returns the folder that the users have, if there are any.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref().filter(|_| !self.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mount_needs_its_own_unmount() {
        let mut users = Users::default();
        ["a", "a", "a", "b"].into_iter().for_each(|id| users.mount(id.into(), "/v".into()));
        assert!(!users.unmount("stranger") && users.unmount("a") && !users.needs_container());
        assert!(users.unmount("b") && !users.unmount("b") && users.needs_container());
        assert!(users.unmount("a") && users.folder().is_some());
        assert!(users.unmount("a") && users.is_empty() && users.folder().is_none());
    }

    #[test]
    fn file_of_release_1_counts_each_id_once() {
        let stored = r#"{"boot": "1", "ids": ["a"], "folder": "/v"}"#;
        let load = |boot: &str| {
            serde_json::from_str::<Users>(stored).unwrap().still_valid(boot.into(), true)
        };
        let mut users = load("1");
        assert!(!users.is_empty() && users.unmount("a") && users.is_empty());
        assert!(load("2").is_empty());
    }
}
