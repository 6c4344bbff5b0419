//! Copying disks and snapshots to another store.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "CopyStore", bound = "Options: Default + JsonSchema + Serialize")]
pub struct CopyStore<Options> {
    /// The URL of the destination. A store is created there if there is none.
    pub to: String,
    /// The destination's settings, credentials and key. Without a key, it gets that of the node.
    #[serde(default)]
    pub options: Options,
    /// The destination is not encrypted, even if the source is.
    #[serde(default)]
    pub to_plain: bool,
    /// Each is a name, `disk:NAME` or `snapshot:NAME`. Without any, everything is copied.
    #[serde(default)]
    pub names: Vec<String>,
    /// Copies the disks' restore points too, from the last one that was copied on.
    #[serde(default)]
    pub history: bool,
    /// Deletes the copies of what the source has deleted.
    #[serde(default)]
    pub delete: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CopyReport {
    /// It is false if a name was refused or has failed.
    pub ok: bool,
    /// The destination.
    pub store: String,
    /// Whether this run has created that store.
    pub created: bool,
    /// The data that was copied, before compression and deduplication.
    pub bytes: u64,
    /// How many names were up to date already.
    pub unchanged: u64,
    /// All other names.
    pub names: Vec<CopiedName>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CopiedName {
    /// `disk` or `snapshot`.
    pub kind: String,
    pub name: String,
    pub state: CopyState,
    /// The source's restore point that the copy now equals.
    pub point: Option<String>,
    pub bytes: u64,
    /// Why it was refused or has failed, and what to do.
    pub cause: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CopyState {
    Copied,
    Deleted,
    /// The destination has something under that name which a copy must not overwrite.
    Refused,
    Failed,
}

/// What the node has copied to other stores since its daemon started.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CopyActivity {
    pub running: u64,
    /// The runs that brought every name up to date, and those that did not.
    pub succeeded: u64,
    pub failed: u64,
    pub bytes: u64,
}
