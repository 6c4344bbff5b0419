//! The cache: what is in it, warming it, and pins.

use std::path::PathBuf;
use std::time::Duration;

use axum::body::Body;
use mica_engine::{WarmOptions, Warmth};
use mica_format::Space;
use mica_store::Subject;
use mica_store::host::Work;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::table::Call;
use crate::node::Node;
use crate::{Error, ErrorKind, Result};

const STORE_PATIENCE: Duration = Duration::from_secs(2);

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
    /// Whether the disk or snapshot has changed since. `None` if the store does not say.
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

/// A line of the reply to a request to warm. The last is no `progress`.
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

/// It stops when the caller goes away.
pub(super) fn warm(subject: Subject, call: Call, Warm { profile, pin }: Warm) -> Body {
    let (sender, lines) = tokio::sync::mpsc::channel(16);
    tokio::spawn(async move {
        let describe = |Warmth { total_bytes, cached_bytes }| Warmed {
            name: subject.name.to_string(),
            total_bytes,
            cached_bytes,
            pinned: pin,
        };
        let report = |warmth| drop(sender.try_send(Warming::Progress(describe(warmth))));
        let engine = call.engine().await;
        tokio::select! {
            outcome = engine.warm(&subject, WarmOptions { profile, pin }, &report) => {
                let last = outcome.map_or_else(|error| Warming::Error(error.into()), |it| Warming::Done(describe(it)));
                let _ = sender.send(last).await;
            }
            () = sender.closed() => {}
        }
    });
    super::transfer::lines(lines)
}

impl Node {
    pub async fn cache_info(&self) -> CacheInfo {
        let cache = self.cache();
        let (usage, pins) =
            self.devices.host.run(Work::Blocking, move || (cache.usage(), cache.pins())).await;
        let engine = self.engine().await;
        let describe = async |pin: mica_engine::CachePin| {
            let (kind, name) = pin.name.split_once(':')?;
            let space = if kind == "disk" { Space::Disk } else { Space::Snapshot };
            let subject = Subject { space, name: name.parse().ok()? };
            let stale = tokio::time::timeout(STORE_PATIENCE, engine.is_stale(&subject, &pin))
                .await
                .ok()
                .flatten();
            Some(Pin {
                kind: kind.into(),
                name: name.into(),
                bytes: pin.bytes,
                cached_bytes: pin.cached_bytes,
                stale,
            })
        };
        let pins = futures::future::join_all(pins.into_iter().map(describe))
            .await
            .into_iter()
            .flatten()
            .collect();
        CacheInfo {
            path: self.cache_dir().into(),
            limit_bytes: usage.limit_bytes,
            used_bytes: usage.used_bytes,
            line_bytes: usage.line_bytes,
            pins,
            freed_bytes: None,
        }
    }

    pub async fn prune_cache(&self) -> CacheInfo {
        let cache = self.cache();
        let before = cache.usage().used_bytes;
        self.devices.host.run(Work::Blocking, move || cache.prune()).await;
        let after = self.cache_info().await;
        CacheInfo { freed_bytes: Some(before.saturating_sub(after.used_bytes)), ..after }
    }

    /// `target` is `disk:NAME`, `snapshot:NAME`, or a name that stands for both.
    pub async fn unpin(&self, target: &str) -> Result<CacheInfo> {
        let (kind, name) =
            target.split_once(':').map_or((None, target), |(kind, name)| (Some(kind), name));
        let mut found = false;
        for space in [Space::Disk, Space::Snapshot] {
            if kind.is_none_or(|kind| kind == space.to_string()) {
                found |= self.engine().await.unpin(&Subject { space, name: name.parse()? }).await?;
            }
        }
        match found {
            true => Ok(self.cache_info().await),
            false => Err(ErrorKind::NotFound
                .error(format!("{target:?} is not pinned on this node. See `mica cache status`."))),
        }
    }
}
