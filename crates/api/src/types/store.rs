//! The store as a whole, and the checks of `doctor`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Deletions;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Collect {
    pub grace_ms: Option<u64>,
    pub keep_ms: Option<u64>,
    pub dry_run: bool,
    pub force: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Collected {
    pub dry_run: bool,
    pub freed_bytes: u64,
    pub deleted_objects: u64,
    pub deleted_records: u64,
    pub kept_bytes: u64,
    pub kept_objects: u64,
    pub compacted_disks: u64,
    /// The disks whose `expires` has passed.
    #[serde(default)]
    pub expired: Deletions,
    /// The same for snapshots.
    #[serde(default)]
    pub expired_snapshots: Deletions,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Verify {
    pub name: Option<String>,
    pub data: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Verified {
    pub ok: bool,
    /// How many disks and snapshots were checked, and their objects.
    pub names: u64,
    pub objects: u64,
    pub bytes: u64,
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    /// `disk` or `snapshot`.
    pub kind: String,
    pub name: String,
    pub point: Option<String>,
    /// The range that cannot be read, if there is one and it is known.
    pub offset: Option<u64>,
    pub length: Option<u64>,
    pub cause: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StoreUsage {
    pub store: String,
    pub objects: u64,
    pub bytes: u64,
    pub folders: BTreeMap<String, Amount>,
    pub monthly_bill: Bill,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UsageBy {
    /// `disk` for each disk and snapshot, or `label:KEY` for each value of that label.
    pub by: String,
}

/// The store's chunks and packs, by who needs them.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct UsageShares {
    /// Those with the most exclusive bytes come first.
    pub shares: Vec<UsageShare>,
    /// The bytes that any restore point needs. A shared object counts once here.
    pub used_bytes: u64,
    /// The bytes that none needs: garbage, uploads in progress, and what only a pin keeps.
    pub other_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct UsageShare {
    /// `disk`, `snapshot` or `label`.
    pub kind: String,
    /// The name, or the label's value. It is null for all that lack the label.
    pub name: Option<String>,
    /// Whether this is the history of a disk or a snapshot that was deleted or replaced.
    pub deleted: bool,
    /// The bytes that only it needs, with all its restore points.
    pub exclusive_bytes: u64,
    /// The bytes that it needs, and another share too.
    pub shared_bytes: u64,
}

/// Prices in any one currency. One that is left out comes from the config, or else is that of S3
/// Standard in US dollars.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Prices {
    #[schemars(range(min = 0, max = 1e9))]
    pub storage_per_gb_month: Option<f64>,
    /// A LIST costs as much.
    #[schemars(range(min = 0, max = 1e9))]
    pub per_1000_puts: Option<f64>,
    /// A HEAD costs as much.
    #[schemars(range(min = 0, max = 1e9))]
    pub per_1000_gets: Option<f64>,
    #[schemars(range(min = 0, max = 1e9))]
    pub download_per_gb: Option<f64>,
}

/// An estimate for one month.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Bill {
    pub total: f64,
    /// The cost of keeping the whole store at its present size.
    pub storage: f64,
    /// The requests and the downloads are those of this node alone, projected from the last
    /// `sample_seconds`.
    pub requests: f64,
    pub downloads: f64,
    pub sample_seconds: u64,
    pub prices: Prices,
}

impl Prices {
    /// Returns each price with its key in the config.
    pub fn by_key(&mut self) -> [(&'static str, &mut Option<f64>); 4] {
        [
            ("prices.storage-per-gb-month", &mut self.storage_per_gb_month),
            ("prices.per-1000-puts", &mut self.per_1000_puts),
            ("prices.per-1000-gets", &mut self.per_1000_gets),
            ("prices.download-per-gb", &mut self.download_per_gb),
        ]
    }

    pub fn or(mut self, mut other: Self) -> Self {
        for ((_, own), (_, other)) in self.by_key().into_iter().zip(other.by_key()) {
            *own = own.or(*other);
        }
        self
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Amount {
    pub objects: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Key {
    pub id: String,
    pub added: String,
    /// Whether the daemon was started with this key.
    pub in_use: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AddKey {
    /// The key that the caller has derived from a key file.
    pub key: [u8; 32],
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    pub check: String,
    pub ok: bool,
    /// Whether mica works, but not as well as it could.
    pub warning: bool,
    /// What was found, with the remedy if something is wrong.
    pub detail: String,
}

impl Check {
    pub fn new(check: &str, outcome: Result<String, String>) -> Self {
        Self {
            check: check.into(),
            ok: outcome.is_ok(),
            warning: false,
            detail: outcome.unwrap_or_else(|remedy| remedy),
        }
    }

    /// Makes a check whose failure is only a warning.
    pub fn advice(check: &str, outcome: Result<String, String>) -> Self {
        Self { ok: true, warning: outcome.is_err(), ..Self::new(check, outcome) }
    }
}
