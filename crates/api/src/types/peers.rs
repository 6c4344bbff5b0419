//! The nodes of a store, and the mirrors that they keep for each other.

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How other nodes reach this one. A setting that is null comes from the config, or is off.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PeerSettings {
    /// Where the node accepts connections from other nodes. Without it, the node has no peers.
    pub listen: Option<SocketAddr>,
    /// The `HOST:PORT` that other nodes connect to, if that differs from `listen`.
    pub address: Option<String>,
    /// Nodes that may be lost together have the same zone.
    pub zone: Option<String>,
}

impl PeerSettings {
    pub fn or(self, other: Self) -> Self {
        Self {
            listen: self.listen.or(other.listen),
            address: self.address.or(other.address),
            zone: self.zone.or(other.zone),
        }
    }
}

// Programs build release 1's settings field by field, so new ones have to go beside them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{T}WithPeers")]
pub struct WithPeers<T> {
    #[serde(flatten)]
    pub base: T,
    #[serde(default)]
    pub peers: PeerSettings,
    /// The quota of each ephemeral disk that has none of its own. With 0, there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ephemeral_quota: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Up,
    Down,
    /// It has no peer address, or the node that was asked has none.
    Unknown,
}

impl NodeState {
    pub fn name(self) -> &'static str {
        ["up", "down", "unknown"][self as usize]
    }
}

/// A node that is registered as a peer, or that holds a disk.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NodeInfo {
    pub node: String,
    pub host: String,
    pub zone: Option<String>,
    pub address: Option<String>,
    pub version: Option<String>,
    pub state: NodeState,
    /// The names of the disks that it holds.
    pub disks: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Forgotten {
    pub node: String,
    pub host: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum MirrorState {
    /// A flush waits for the mirror, and not for the store.
    InSync,
    /// A mirror is being chosen, or is receiving the log.
    CatchingUp,
    /// No mirror is to be had, so a flush waits for the store.
    None,
}

impl MirrorState {
    pub const ALL: [Self; 3] = [Self::InSync, Self::CatchingUp, Self::None];

    pub fn name(self) -> &'static str {
        ["in-sync", "catching-up", "none"][self as usize]
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MirrorStatus {
    /// The id of the node that has the copy of the log.
    pub node: Option<String>,
    pub state: MirrorState,
}
