//! The parameters of volumes and snapshots, and the labels that the driver keeps them in.

use mica_api::types::{Filesystem, Info};
use tonic::Status;

use crate::Result;
use crate::spec::Map;

/// The labels that the driver gives to disks and snapshots.
pub mod label {
    pub const PREFIX: &str = "csi.";
    /// A digest of the request that made it, to tell a repeat from another use of the name.
    pub const REQUEST: &str = "csi.request";
    pub const FILESYSTEM: &str = "csi.fs";
    pub const FAILOVER: &str = "csi.failover";
    pub const OWNER: &str = "csi.owner";
    /// It is set if the volume may be on two nodes, for a live migration.
    pub const MIGRATES: &str = "csi.migrates";
    /// The volume of a snapshot.
    pub const VOLUME: &str = "csi.volume";
    /// The group snapshot that a snapshot is part of.
    pub const GROUP: &str = "csi.group";
    pub const GROUP_SIZE: &str = "csi.group-size";
    pub const GROUP_ATTEMPT: &str = "csi.group-attempt";
}

/// Kubernetes adds keys of its own to the parameters and to a volume's context.
const FOREIGN_PREFIXES: [&str; 2] = ["csi.storage.k8s.io/", "storage.kubernetes.io/"];

/// What a stage may lose when it takes a volume from a node that does not answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Failover {
    #[default]
    Lossless,
    LastCommit,
}

impl Failover {
    pub fn parse(text: &str) -> Result<Self> {
        match normalized(text).as_str() {
            "lossless" | "default" | "" => Ok(Self::Lossless),
            "last-commit" => Ok(Self::LastCommit),
            _ => Err(Status::invalid_argument(format!(
                "the parameter \"failover\" cannot be {text:?}. Choose lossless or last-commit."
            ))),
        }
    }

    /// Returns what the disk's label says, if it has one.
    pub fn of(disk: &Info) -> Result<Option<Self>> {
        disk.labels.get(label::FAILOVER).map(|it| Self::parse(it)).transpose()
    }

    fn name(self) -> &'static str {
        ["lossless", "last-commit"][self as usize]
    }
}

/// An empty text chooses no filesystem.
pub fn parse_filesystem(text: &str) -> Result<Option<Filesystem>> {
    let unknown =
        |hint| Status::invalid_argument(format!("mica has no filesystem {text:?}: {hint}."));
    (!text.trim().is_empty()).then(|| text.parse().map_err(unknown)).transpose()
}

/// Names are refused, since each node may resolve them differently. An empty text is no owner.
fn parse_owner(text: &str) -> Result<String> {
    let text = text.trim();
    if !text.is_empty() && !text.splitn(2, ':').all(|id| id.parse::<u32>().is_ok()) {
        return Err(Status::invalid_argument(format!(
            "the parameter \"owner\" cannot be {text:?}. Give numeric ids, like 999 or 999:999."
        )));
    }
    Ok(text.into())
}

/// Returns the filesystem that was chosen for a volume, if one was.
pub fn filesystem_of(disk: &Info) -> Option<Filesystem> {
    parse_filesystem(disk.labels.get(label::FILESYSTEM)?).ok()?
}

#[derive(Debug, Default, PartialEq)]
pub struct Parameters {
    pub filesystem: Option<Filesystem>,
    pub failover: Option<Failover>,
    /// Who gets the filesystem's top folder. Nomad has nothing like `fsGroup` to do that.
    pub owner: Option<String>,
    /// The keys of `disk set`. The daemon checks them, and names one that it does not know.
    settings: Map,
}

impl Parameters {
    /// Of two values for one key, the later one counts.
    pub fn parse<'a>(pairs: impl IntoIterator<Item = (&'a String, &'a String)>) -> Result<Self> {
        let mut parsed = Self::default();
        for (key, value) in pairs.into_iter().filter(|(key, _)| !is_foreign(key)) {
            match normalized(key).as_str() {
                "fs" => parsed.filesystem = parse_filesystem(value)?,
                "failover" => parsed.failover = Some(Failover::parse(value)?),
                "owner" => parsed.owner = Some(parse_owner(value)?),
                plain => {
                    let key = label_of(key)?.map_or(plain.into(), |it| format!("label.{it}"));
                    parsed.settings.insert(key, value.clone());
                }
            }
        }
        Ok(parsed)
    }

    /// Parses the context that a person has given to a volume which the driver has not made.
    pub fn of_context(context: &Map) -> Result<Self> {
        let parsed = Self::parse(context)?;
        let Some(key) = parsed.settings.keys().next() else { return Ok(parsed) };
        Err(Status::invalid_argument(format!(
            "a volume's context takes only fs, failover and owner, and not {key:?}. Use `mica disk set` for a setting."
        )))
    }

    /// Returns all parameters as the pairs of `disk set`.
    pub fn to_settings(&self) -> Map {
        let own = [
            (label::FILESYSTEM, self.filesystem.map(|it| it.to_string())),
            (label::OWNER, self.owner.clone()),
            (label::FAILOVER, self.failover.map(|it| it.name().into())),
        ];
        let own = own.into_iter().filter_map(|(key, value)| Some((format!("label.{key}"), value?)));
        self.settings.clone().into_iter().chain(own).collect()
    }
}

/// Returns the labels that a snapshot's parameters ask for. It has no other parameters.
pub fn snapshot_labels(parameters: &Map) -> Result<Map> {
    let label = |(key, value): (&String, &String)| match label_of(key)? {
        Some(label) => Ok((label.into(), value.clone())),
        None => Err(Status::invalid_argument(format!(
            "a snapshot has no parameter {key:?}. It takes only label.KEY."
        ))),
    };
    parameters.iter().filter(|(key, _)| !is_foreign(key)).map(label).collect()
}

fn label_of(key: &str) -> Result<Option<&str>> {
    let split = key.trim().split_once('.');
    match split.filter(|(first, _)| first.eq_ignore_ascii_case("label")) {
        Some((_, label)) if label.starts_with(label::PREFIX) => Err(Status::invalid_argument(
            format!("the parameter {key:?} is one of the driver's own labels. Choose another."),
        )),
        found => Ok(found.map(|(_, label)| label)),
    }
}

fn is_foreign(key: &str) -> bool {
    FOREIGN_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
}

fn normalized(text: &str) -> String {
    text.trim().to_ascii_lowercase().replace('_', "-")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map<const N: usize>(pairs: [(&str, &str); N]) -> Map {
        pairs.map(|(key, value)| (key.into(), value.into())).into()
    }

    #[test]
    fn spelling_does_not_matter_and_foreign_keys_are_skipped() {
        let given = map([
            (" FS", "XFS "),
            ("Failover", "Last_Commit"),
            ("Max_Unsaved", "1G"),
            ("Label.Team", "A"),
            ("csi.storage.k8s.io/pvc/name", "data"),
        ]);
        let expected = map([
            ("label.csi.fs", "xfs"),
            ("label.csi.failover", "last-commit"),
            ("max-unsaved", "1G"),
            ("label.Team", "A"),
        ]);
        assert_eq!(Parameters::parse(&given).unwrap().to_settings(), expected);
        assert!(Parameters::of_context(&given).unwrap_err().message().contains("label.Team"));
    }

    #[test]
    fn bad_values_and_the_drivers_own_labels_are_refused() {
        for pair in [("fs", "zfs"), ("failover", "always"), ("label.csi.failover", "last-commit")] {
            assert!(Parameters::parse(&map([pair])).is_err(), "{pair:?}");
        }
    }
}
