//! The cache: what is in it, warming it, and pins.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CacheInfo {
    pub path: PathBuf,
    pub limit_bytes: u64,
    pub used_bytes: u64,
    pub line_bytes: u64,
    pub pins: Vec<Pin>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub freed_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Pin {
    /// `disk` or `snapshot`.
    pub kind: String,
    pub name: String,
    /// The room that it takes once all of it is here.
    pub bytes: u64,
    pub cached_bytes: u64,
    /// Whether the disk or snapshot has changed since. It is null if the store does not answer.
    pub stale: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Warm {
    pub profile: bool,
    pub pin: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Warmed {
    pub name: String,
    pub total_bytes: u64,
    pub cached_bytes: u64,
    pub pinned: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Unpin {
    pub name: String,
}

/// A line of the reply to a request to warm. The last line is `done` or `error`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Warming {
    #[schemars(title = "WarmingProgress")]
    Progress(Warmed),
    #[schemars(title = "WarmingDone")]
    Done(Warmed),
    #[schemars(title = "WarmingError")]
    Error(Error),
}
