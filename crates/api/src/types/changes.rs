//! The changed blocks between two versions of a disk, and exports.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiffQuery {
    /// A snapshot, `DISK@POINT` or `DISK@TIME`.
    pub target: String,
    /// What the target is compared with. Without it, the ranges are those where the target has data.
    pub base: Option<String>,
    /// Leaves out what lies before this byte.
    #[serde(default)]
    pub offset: u64,
    /// Lists at most this many ranges. The default is 10,000.
    #[schemars(range(min = 1, max = 100_000))]
    pub limit: Option<NonZeroU32>,
    /// The `version` of the previous page. The request fails if a name has other contents by now.
    pub version: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DiffPage {
    /// The target's size. The base counts as zeros past its own end.
    pub size: u64,
    /// They are in order, and do not overlap.
    pub ranges: Vec<DiffRange>,
    /// The `offset` of the next page. It is null on the last.
    pub next_offset: Option<u64>,
    pub version: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct DiffRange {
    pub offset: u64,
    pub length: u64,
    /// Whether the target has only zeros there.
    pub zero: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ImageFormat {
    Raw,
    Qcow2,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ExportOptions {
    /// The format of the file whose pieces are sent. It is `qcow2` with a base, and otherwise `raw`.
    pub format: Option<ImageFormat>,
    /// Makes an overlay, which has only what differs from this snapshot.
    pub base: Option<String>,
    /// The file that the overlay names for the base. It is raw unless it ends in `.qcow2`. The
    /// default is the base's name with that ending.
    pub backing_file: Option<String>,
}

impl ExportOptions {
    /// Returns the name of an overlay's backing file.
    pub fn backing_name(&self) -> Option<String> {
        let base = self.base.as_ref()?;
        Some(self.backing_file.clone().unwrap_or_else(|| format!("{base}.qcow2")))
    }
}

/// Whether a file of this name is taken to be in the qcow2 format.
pub fn has_qcow2_name(file: &str) -> bool {
    file.to_ascii_lowercase().ends_with(".qcow2")
}
