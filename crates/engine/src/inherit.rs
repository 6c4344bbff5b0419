//! What a fork takes from its source besides the bytes: nothing, unless it is asked to inherit.

use std::collections::BTreeMap;

use mica_format::record::Contents;
use mica_format::{Name, Space, group, mirror};

use crate::settings::{Edit, keys};
use crate::{Result, expiry};

/// A snapshot keeps its disk's settings under this prefix, so that they have no effect on itself.
const OF_DISK: &str = "disk.";
/// These need a disk that the store has.
const NOT_FOR_EPHEMERAL: [&str; 4] =
    [mirror::SETTING, "protect", group::SNAPSHOT_EVERY, group::SNAPSHOT_KEEP];

#[derive(Clone, Copy)]
pub struct NewFork<'a> {
    pub name: &'a Name,
    pub settings: &'a Edit,
    /// With this, the fork is larger than its source.
    pub size_bytes: Option<u64>,
    /// Starts from the source's settings and labels, which `settings` then overrides.
    pub inherit: bool,
}

pub struct Forked<T> {
    pub fork: T,
    /// The settings that the source has, and the fork has not.
    pub not_inherited: BTreeMap<String, String>,
}

/// The settings and labels that a disk or a snapshot can pass on.
pub(crate) struct Heritage {
    settings: BTreeMap<String, String>,
    labels: BTreeMap<String, String>,
}

impl<'a> NewFork<'a> {
    pub fn new(name: &'a Name, settings: &'a Edit) -> Self {
        Self { name, settings, size_bytes: None, inherit: false }
    }
}

impl Heritage {
    pub fn of(space: Space, source: &Contents) -> Self {
        let prefix = if space == Space::Snapshot { OF_DISK } else { "" };
        let settings = source.settings.iter().filter(|(key, _)| !group::is_membership(key));
        let settings = settings
            .filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.into(), value.clone())));
        Self { settings: settings.collect(), labels: source.labels.clone() }
    }

    fn inheritable(&self) -> impl Iterator<Item = (String, String)> {
        // A fork must not be deleted at another disk's time.
        let is_inheritable = |key: &str| key != expiry::SETTING && keys().any(|it| it == key);
        self.settings.clone().into_iter().filter(move |(key, _)| is_inheritable(key))
    }

    /// Returns the settings of a snapshot of the source.
    pub fn for_snapshot(&self) -> BTreeMap<String, String> {
        self.inheritable().map(|(key, value)| (format!("{OF_DISK}{key}"), value)).collect()
    }

    /// Gives the `new` contents of a disk their settings and labels.
    pub fn pass_on(
        self,
        mut new: Contents,
        fork: NewFork<'_>,
        is_ephemeral: bool,
    ) -> Result<Forked<Contents>> {
        if fork.inherit {
            let fits = |key: &str| !is_ephemeral || !NOT_FOR_EPHEMERAL.contains(&key);
            new.settings = self.inheritable().filter(|(key, _)| fits(key)).collect();
            new.labels = self.labels;
        }
        fork.settings.apply(&mut new)?;
        let mut not_inherited = self.settings;
        not_inherited.retain(|key, _| !new.settings.contains_key(key));
        Ok(Forked { fork: new, not_inherited })
    }
}
