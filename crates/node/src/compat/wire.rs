//! The API's types as release 1 had them, where they have gained fields since. A program may build
//! or match them field by field. They read and write the same JSON, without the new fields.

use std::collections::BTreeMap;
use std::path::PathBuf;

use mica_api::types::{
    self, Filesystem, Frontend, Health, Latency, Link, StoreRequests, Undrained,
};
use mica_format::Name;
use mica_format::record::RecordId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Attach {
    pub frontend: Frontend,
    pub listen: Option<String>,
    pub read_only: bool,
    pub force: bool,
    pub expect_point: Option<String>,
    pub prefetch: Option<u8>,
    pub create: Option<CreateDisk>,
    pub ephemeral: bool,
    pub link: Option<Link>,
    pub keep_device: bool,
    pub keep_log: bool,
    pub mknod: Option<PathBuf>,
    pub owner: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CreateDisk {
    pub size: Option<u64>,
    pub from_snapshot: Option<String>,
    pub from_disk: Option<String>,
    pub device: Option<PathBuf>,
    pub mode: Option<String>,
    pub settings: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attached {
    pub name: String,
    pub frontend: Frontend,
    pub path: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uri: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mknod: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub dir: PathBuf,
    pub fs: Option<Filesystem>,
    pub owner: Option<String>,
    #[serde(default)]
    pub no_persist: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mounted {
    pub name: String,
    pub frontend: Frontend,
    pub path: PathBuf,
    pub dir: PathBuf,
    pub fs: String,
    pub formatted: bool,
    pub persistent: bool,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Unmounted {
    pub name: Option<String>,
    pub dir: Option<PathBuf>,
    pub point: Option<String>,
    pub deleted: bool,
    pub on_device: bool,
    pub locked: bool,
    pub warning: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Committed {
    pub name: String,
    pub point: String,
    pub warning: Option<String>,
    pub deleted: bool,
    pub on_device: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    pub to: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drained {
    pub ok: bool,
    pub detached: Vec<Committed>,
    pub left: Vec<Undrained>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub pid: u32,
    pub version: String,
    pub node: String,
    pub host: String,
    pub root: PathBuf,
    pub store: String,
    pub store_id: String,
    pub key_id: Option<String>,
    pub warning: Option<String>,
    pub log_bytes: u64,
    pub ephemeral_log_bytes: u64,
    pub log_limit: u64,
    pub disks: Vec<DiskStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskStatus {
    pub name: String,
    pub state: String,
    pub size: u64,
    pub unsaved_bytes: u64,
    pub unsaved_age_seconds: u64,
    pub unsaved_age_ms: u64,
    pub staged_bytes: u64,
    pub last_error: Option<String>,
    pub frontend: Option<Frontend>,
    pub path: Option<PathBuf>,
    pub uri: Option<String>,
    pub mountpoint: Option<String>,
    pub ephemeral: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<Link>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Info {
    pub name: String,
    pub size: u64,
    pub owner: Option<String>,
    pub owner_host: Option<String>,
    pub uuid: String,
    pub parent: Option<String>,
    pub created: String,
    pub point: String,
    pub time: String,
    pub used_bytes: u64,
    pub stored_bytes: u64,
    pub settings: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    pub attachment: Option<DiskStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Activity {
    pub uptime_ms: u64,
    pub log_bytes: u64,
    pub ephemeral_log_bytes: u64,
    pub log_limit: u64,
    pub cache_bytes: u64,
    pub cache_limit: u64,
    pub store: BTreeMap<String, StoreRequests>,
    pub latency_bounds_us: Vec<u64>,
    pub disks: Vec<DiskActivity>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskActivity {
    pub name: String,
    pub state: String,
    pub size: u64,
    pub unsaved_bytes: u64,
    pub unsaved_age_ms: u64,
    pub throttled: u64,
    pub counts: BTreeMap<String, u64>,
    pub latencies: BTreeMap<String, Latency>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    pub prefix: String,
    pub label: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateSnapshot {
    pub disk: String,
    #[serde(default)]
    pub last_commit: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ImportOptions {
    pub base: Option<String>,
    pub rearranged: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collected {
    pub dry_run: bool,
    pub freed_bytes: u64,
    pub deleted_objects: u64,
    pub deleted_records: u64,
    pub kept_bytes: u64,
    pub kept_objects: u64,
    pub compacted_disks: u64,
}

impl Committed {
    pub fn new(name: &Name, record: RecordId) -> Self {
        let types::Committed { name, point, warning, deleted, on_device, .. } =
            types::Committed::new(name, record);
        Self { name, point, warning, deleted, on_device }
    }
}

impl Status {
    fn current(&self) -> types::Status {
        let converted = serde_json::to_value(self).and_then(serde_json::from_value);
        converted.expect("each newer field has a default")
    }

    pub fn has_key(&self, key: [u8; 32]) -> bool {
        self.current().has_key(key)
    }

    pub fn health(&self, max_lag_ms: Option<u64>) -> Health {
        self.current().health(max_lag_ms)
    }
}

impl DiskActivity {
    pub fn count(&self, name: &str) -> u64 {
        self.counts.get(name).copied().unwrap_or(0)
    }
}
