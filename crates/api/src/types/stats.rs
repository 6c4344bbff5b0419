//! IO classes, and what the cache has done for each.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The longest file of IO classes that the daemon accepts.
pub const MAX_RULES_BYTES: usize = 64 << 10;
/// The keys of [`Figures::counts`], in the order in which they are shown.
pub const COUNTERS: [&str; 16] = [
    "read_hits",
    "read_partial_misses",
    "read_full_misses",
    "read_pass_through",
    "write_hits",
    "write_partial_misses",
    "write_full_misses",
    "write_pass_through",
    "client_read_bytes",
    "client_written_bytes",
    "cache_read_bytes",
    "cache_written_bytes",
    "backing_read_bytes",
    "backing_written_bytes",
    "read_errors",
    "write_errors",
];

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Class {
    pub id: u8,
    pub rule: String,
    /// The highest number is evicted first. A class without a priority is pinned.
    pub priority: Option<u8>,
    pub max_share_percent: u8,
}

/// An IO class, with any warnings about it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Class")]
pub struct ListedClass {
    #[serde(flatten)]
    pub class: Class,
    /// The ways in which mica treats the class differently from Open CAS.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    /// A CSV file of up to 64 KiB. An empty text removes all classes but class 0.
    pub text: String,
}

/// The statistics of one attached disk, or of all together.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Stats {
    /// The name and the mode are null in the statistics of the whole node.
    pub name: Option<String>,
    pub mode: Option<String>,
    /// The room that is left in the whole cache.
    pub free_bytes: u64,
    #[serde(flatten)]
    pub total: Figures,
    pub classes: Vec<ClassFigures>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ClassFigures {
    pub id: u8,
    pub rule: String,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Figures {
    pub occupancy_bytes: u64,
    pub clean_bytes: u64,
    pub dirty_bytes: u64,
    /// The counters of requests and bytes, by name.
    #[serde(flatten)]
    pub counts: BTreeMap<String, u64>,
}
