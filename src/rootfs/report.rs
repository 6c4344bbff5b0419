//! How an image is provisioned, and what is reported about that.

use std::path::Path;
use std::time::Instant;

use clap::ValueEnum;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    #[value(alias = "current")]
    Auto,
    Copy,
    Reflink,
    Lazy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    Reflink,
    Copy,
    PlainCopy,
    Lazy,
}

/// How an image was provisioned.
pub struct Provisioned {
    pub method: Method,
    /// Why no cheaper method was used.
    pub fallback_reason: Option<String>,
    pub size_bytes: u64,
}

/// What `--json` prints, and most of an event.
#[derive(Serialize)]
pub struct Report {
    pub source: Option<String>,
    pub dest: String,
    pub rootfs_backend: Option<Backend>,
    pub rootfs_method: Option<Method>,
    pub duration_ms: f64,
    pub fallback_reason: Option<String>,
}

impl Report {
    pub fn new(dest: &Path, began: Instant) -> Self {
        let (dest, duration_ms) =
            (dest.to_string_lossy().into(), began.elapsed().as_micros() as f64 / 1e3);
        Self {
            source: None,
            dest,
            rootfs_backend: None,
            rootfs_method: None,
            duration_ms,
            fallback_reason: None,
        }
    }
}

/// Returns an enum's value as it is written in JSON.
pub fn word(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|it| it.as_str().map(Into::into)).unwrap_or_default()
}
