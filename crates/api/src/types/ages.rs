//! How long ago the work that protects the data was last done.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Ages {
    pub store_id: String,
    /// Since this node last finished a run of GC. It is null if it never has.
    pub gc_age_ms: Option<u64>,
    /// Since this node last verified the whole store, and how many problems that has found.
    pub verify_age_ms: Option<u64>,
    pub verify_problems: Option<u64>,
    /// Since this node last finished a copy of the store, by the destination's URL.
    pub copy_ages_ms: BTreeMap<String, u64>,
    /// The disks that this node owns, and that have a snapshot or a schedule.
    pub snapshots: Vec<SnapshotAge>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotAge {
    pub disk: String,
    /// The age of its newest snapshot in the store. Without one, it is the disk's own age.
    pub age_ms: u64,
    /// Its setting `snapshot-every`.
    pub interval_ms: Option<u64>,
}
