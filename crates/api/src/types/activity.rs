//! The running totals of a node, from which `mica top` and Prometheus work out rates.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CopyActivity, MirrorState, MoveState};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Activity {
    pub uptime_ms: u64,
    pub log_bytes: u64,
    pub ephemeral_log_bytes: u64,
    pub log_limit: u64,
    /// What the logs take that this node holds as a mirror, and how many they are.
    #[serde(default)]
    pub mirrored_log_bytes: u64,
    #[serde(default)]
    pub mirrored_logs: u64,
    #[serde(default)]
    pub peers: PeerTraffic,
    #[serde(default)]
    pub copies: CopyActivity,
    pub cache_bytes: u64,
    pub cache_limit: u64,
    /// The keys are `put`, `get`, `head`, `list` and `delete`.
    pub store: BTreeMap<String, StoreRequests>,
    /// The upper bounds of a latency's buckets. One more bucket has none.
    pub latency_bounds_us: Vec<u64>,
    pub disks: Vec<DiskActivity>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StoreRequests {
    pub requests: u64,
    /// The requests that failed, or were abandoned.
    pub errors: u64,
    pub bytes: u64,
}

/// The data that has come from the caches of other nodes, and gone to them, without compression.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PeerTraffic {
    pub received_bytes: u64,
    pub sent_bytes: u64,
    /// How often a peer was found dead, slow or wrong, and was then left alone for a while.
    pub failures: u64,
}

/// A disk's totals since it was attached or the daemon started, whichever was later.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DiskActivity {
    pub name: String,
    pub state: String,
    pub size: u64,
    pub unsaved_bytes: u64,
    pub unsaved_age_ms: u64,
    /// The requests that waited for its `iops` or `bandwidth`.
    pub throttled: u64,
    /// The counters have the same names as in the disk's statistics. One more, `slowed_writes`,
    /// counts the writes that were slowed because they outran the backing.
    pub counts: BTreeMap<String, u64>,
    /// The keys are `read`, `write`, `discard` and `flush`.
    pub latencies: BTreeMap<String, Latency>,
    /// The most that the disk may hold beyond its source. It is null if there is no such limit.
    pub quota: Option<u64>,
    /// What counts against the quota. It is null without one, and until it has been counted.
    pub quota_used_bytes: Option<u64>,
    /// It is null for a disk that needs no mirror.
    pub mirror: Option<MirrorState>,
    /// It is null unless the disk is moving to or from this node.
    #[serde(rename = "move")]
    pub moving: Option<MoveState>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Latency {
    pub buckets: Vec<u64>,
    pub total_ns: u64,
}

impl DiskActivity {
    pub fn count(&self, name: &str) -> u64 {
        self.counts.get(name).copied().unwrap_or(0)
    }
}
