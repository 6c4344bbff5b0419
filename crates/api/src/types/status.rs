//! How a node and its disks are doing.

use std::path::PathBuf;

use mica_format::Id;
use mica_format::cipher::Secret;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Frontend, Link, MirrorState, MirrorStatus, MoveStatus};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub pid: u32,
    pub version: String,
    pub node: String,
    pub host: String,
    pub root: PathBuf,
    pub store: String,
    pub store_id: String,
    /// The key that the daemon was started with.
    pub key_id: Option<String>,
    pub warning: Option<String>,
    pub log_bytes: u64,
    /// The logs of ephemeral disks are counted apart, against a limit of the same size.
    pub ephemeral_log_bytes: u64,
    pub log_limit: u64,
    pub disks: Vec<DiskStatus>,
    /// The disks of other nodes whose logs this node holds as their mirror.
    #[serde(default)]
    pub mirroring: Vec<String>,
    /// The snapshots that only this node has.
    #[serde(default)]
    pub unsaved_snapshots: Vec<String>,
    /// Whether the node is a peer that was drained, and so is no disk's mirror.
    #[serde(default)]
    pub drained: bool,
}

impl Status {
    /// Whether the daemon was started with this key.
    pub fn has_key(&self, key: [u8; 32]) -> bool {
        Id::parse(&self.store_id).map(|store| Secret(key).slot_name(store)) == self.key_id
    }

    /// With `max_lag_ms`, a disk is also a problem once it has an unsaved write that is older.
    pub fn health(&self, max_lag_ms: Option<u64>) -> Health {
        let problem = |disk: &DiskStatus| {
            let lags = !disk.ephemeral && max_lag_ms.is_some_and(|ms| disk.unsaved_age_ms > ms);
            let what = match &*disk.state {
                "attached" if lags => {
                    format!("has had unsaved writes for {}s", disk.unsaved_age_seconds)
                }
                "attached"
                    if disk.mirror.as_ref().is_some_and(|it| it.state == MirrorState::None) =>
                {
                    "has no mirror".into()
                }
                "attached" => return None,
                state => format!("is {state}"),
            };
            let why = disk.last_error.as_ref().map_or(".".into(), |error| format!(": {error}"));
            Some(format!("disk \"{}\" {what}{why}", disk.name))
        };
        let problems: Vec<_> = self.disks.iter().filter_map(problem).collect();
        Health { ok: problems.is_empty(), problems }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DiskStatus {
    pub name: String,
    /// `attached`, `behind`, `fenced` or `failed`.
    pub state: String,
    pub size: u64,
    pub unsaved_bytes: u64,
    pub unsaved_age_seconds: u64,
    pub unsaved_age_ms: u64,
    /// How many of the unsaved bytes the running checkpoint has dealt with.
    pub staged_bytes: u64,
    pub last_error: Option<String>,
    pub frontend: Option<Frontend>,
    pub path: Option<PathBuf>,
    pub uri: Option<String>,
    pub mountpoint: Option<String>,
    pub ephemeral: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<Link>,
    /// The most that the disk may hold beyond its source. It is null if there is no such limit.
    pub quota: Option<u64>,
    /// What counts against the quota. It is null without one, and until it has been counted.
    pub quota_used_bytes: Option<u64>,
    /// It is null for a disk that needs no mirror.
    pub mirror: Option<MirrorStatus>,
    /// It is null unless the disk is moving to or from this node.
    #[serde(rename = "move")]
    pub moving: Option<MoveStatus>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Lag {
    /// An unsaved write that is older than this counts as a problem.
    pub max_lag_ms: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    pub ok: bool,
    /// One line for each disk that needs attention.
    pub problems: Vec<String>,
}
