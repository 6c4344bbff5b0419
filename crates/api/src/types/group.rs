//! Consistency groups, and snapshots of several disks at one instant.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Disks that are saved, and taken over, at one instant.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GroupInfo {
    pub name: String,
    pub disks: Vec<String>,
    /// The id of the node that holds any of them.
    pub owner: Option<String>,
    pub owner_host: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateGroup {
    /// There are 1 to 16. Those that are attached must be on one node.
    pub disks: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GroupMember {
    pub disk: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotGroup {
    /// The snapshot of each member has this name, a dot, and the member's name.
    pub name: String,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// Returns as soon as the disks' node can use the snapshots, and uploads them in the background.
    #[serde(default)]
    pub no_wait: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotDisks {
    /// The name of each disk's snapshot, by the disk's name. There are 1 to 16 disks, which need not be
    /// a group. Those that are attached must be on one node.
    pub snapshots: BTreeMap<String, String>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// Returns as soon as the disks' node can use the snapshots, and uploads them in the background.
    #[serde(default)]
    pub no_wait: bool,
}
