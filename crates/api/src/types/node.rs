//! The node and its daemon.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Committed;

// The options are `mica_bucket::Options`. They are a parameter, so that a client which never
// changes the store need not link the cloud libraries.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "UseStore", bound = "Options: Default + JsonSchema + Serialize")]
pub struct UseStore<Options> {
    pub store: String,
    #[serde(default)]
    pub options: Options,
    /// The file that the key in `options` came from. A daemon that restarts after a crash reads it.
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

/// The daemon's node-wide settings. One that is null comes from the config, or has its default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Limits {
    pub cache_size: Option<u64>,
    pub cache_dir: Option<PathBuf>,
    pub cache_line: Option<u64>,
    pub log_limit: Option<u64>,
    pub checkpoint_interval: Option<Duration>,
    /// Where Prometheus finds `/metrics`.
    pub metrics: Option<SocketAddr>,
}

impl Limits {
    pub fn or(self, other: Self) -> Self {
        Self {
            cache_size: self.cache_size.or(other.cache_size),
            cache_dir: self.cache_dir.or(other.cache_dir),
            cache_line: self.cache_line.or(other.cache_line),
            log_limit: self.log_limit.or(other.log_limit),
            checkpoint_interval: self.checkpoint_interval.or(other.checkpoint_interval),
            metrics: self.metrics.or(other.metrics),
        }
    }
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
    /// Says that another daemon will follow, so that NBD clients are paused and not disconnected.
    pub pause: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ServiceInfo {
    #[serde(flatten)]
    pub launch: Launch,
    /// Whether a service manager runs the daemon.
    pub supervised: bool,
    /// Where `/metrics` is served.
    pub metrics: Option<SocketAddr>,
    /// Set if the daemon serves again because its successor failed.
    pub failed_restart: Option<FailedRestart>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FailedRestart {
    pub pid: u32,
    pub error: crate::Error,
}

/// The request may come from a later release, so unknown fields are ignored.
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
    /// The process of the new daemon.
    pub pid: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Drain {
    /// How long to keep trying. Without it, each disk is tried once, for as long as that takes.
    pub deadline_ms: Option<u64>,
    /// Whether ephemeral disks are deleted. Otherwise they stay attached.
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
