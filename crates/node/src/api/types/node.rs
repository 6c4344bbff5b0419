//! The node and its daemon.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Committed;
use crate::access::Options;
use crate::config::Limits;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UseStore {
    pub store: String,
    #[serde(default)]
    pub options: Options,
    /// Where the key in `options` is from, for the daemon that comes after a crash.
    pub key_file: Option<PathBuf>,
    /// Creates the store unless it exists.
    #[serde(default)]
    pub create: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StoreInfo {
    pub store: String,
    pub id: String,
    pub created: bool,
}

/// How the daemon was started, so that a restart can do the same.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Launch {
    pub config: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub limits: Limits,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Stop {
    pub force: bool,
    /// Another daemon will follow, so that NBD clients need only pause.
    pub pause: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ServiceInfo {
    #[serde(flatten)]
    pub launch: Launch,
    /// Whether a service manager runs the daemon.
    pub supervised: bool,
    /// Where `/metrics` is served.
    pub metrics: Option<std::net::SocketAddr>,
    /// Set if the daemon serves again because its successor failed.
    pub failed_restart: Option<FailedRestart>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FailedRestart {
    pub pid: u32,
    pub error: crate::Error,
}

/// It may come from a later release, so unknown fields are no error.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Restart {
    pub program: PathBuf,
    pub store: Option<String>,
    #[serde(default)]
    pub launch: Launch,
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Restarting {
    /// The successor's.
    pub pid: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Drain {
    /// How long to keep trying. Without it, each disk is tried once, for as long as that takes.
    pub deadline_ms: Option<u64>,
    /// Without it, ephemeral disks are left.
    pub delete_ephemeral: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Drained {
    /// Whether no disk is left.
    pub ok: bool,
    pub detached: Vec<Committed>,
    pub left: Vec<Undrained>,
}

/// A disk that is still attached, or a name that an interrupted operation still holds.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Undrained {
    pub name: String,
    pub unsaved_bytes: u64,
    pub error: String,
}
