//! IO classes, and what the cache has done for each.

use std::collections::BTreeMap;

pub use mica_engine::stats::COUNTERS;
use mica_engine::stats::ClassStats;
use mica_format::Name;
use mica_store::host::Work;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::node::Node;
use crate::{ErrorKind, Result};

pub const MAX_RULES_BYTES: usize = mica_engine::policy::Classes::MAX_BYTES;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Class {
    pub id: u8,
    pub rule: String,
    /// The highest number is evicted first. `None` is pinned.
    pub priority: Option<u8>,
    pub max_share_percent: u8,
}

/// An IO class, with what to mind about it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Class")]
pub struct ListedClass {
    #[serde(flatten)]
    pub class: Class,
    /// Where mica treats the class's file otherwise than Open CAS would.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    /// A CSV file of up to 64 KiB. An empty text removes all classes but class 0.
    pub text: String,
}

/// Of one attached disk, or of them all.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Stats {
    /// Both are `None` for the node.
    pub name: Option<String>,
    pub mode: Option<String>,
    /// Of the whole cache.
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
    /// By the names in [`COUNTERS`].
    #[serde(flatten)]
    pub counts: BTreeMap<String, u64>,
}

impl Figures {
    fn sum<'a>(
        parts: impl Iterator<Item = &'a ClassStats> + Clone,
        clean_bytes: Option<u64>,
    ) -> Self {
        let sum = |field: &dyn Fn(&ClassStats) -> u64| parts.clone().map(field).sum::<u64>();
        let (clean_bytes, dirty_bytes) =
            (clean_bytes.unwrap_or_else(|| sum(&|it| it.clean_bytes)), sum(&|it| it.dirty_bytes));
        let counts = COUNTERS
            .iter()
            .enumerate()
            .map(|(index, name)| (name.to_string(), sum(&|it| it.counts[index])));
        Self {
            occupancy_bytes: clean_bytes + dirty_bytes,
            clean_bytes,
            dirty_bytes,
            counts: counts.collect(),
        }
    }
}

impl Node {
    pub(super) async fn load_classes(&self, text: String) -> Result<Vec<ListedClass>> {
        let file = self.class_file();
        self.devices.host.run(Work::Blocking, move || file.replace(&text)).await?;
        Ok(self.classes())
    }

    pub(super) fn classes(&self) -> Vec<ListedClass> {
        let describe = |it: &mica_engine::policy::Class| ListedClass {
            class: Class {
                id: it.id,
                rule: it.rule.clone(),
                priority: it.priority,
                max_share_percent: it.share_percent,
            },
            warnings: it.warnings().into(),
        };
        self.cache().classes().all().iter().map(describe).collect()
    }

    pub(super) async fn stats(&self, name: Option<&Name>, reset: bool) -> Result<Stats> {
        let (engine, cache) = (self.engine().await, self.cache());
        let disks = match name {
            None => engine.disks(),
            Some(name) => vec![engine.disk(name)?.ok_or_else(|| {
                ErrorKind::NotFound.error(format!("disk \"{name}\" is not attached on this node, so it has no statistics. See `mica status`."))
            })?],
        };
        let parts = futures::future::join_all(disks.iter().map(|disk| disk.stats(reset))).await;
        let (usage, is_of_node) = (cache.usage(), name.is_none());
        // The cache also has what disks have left behind.
        let clean = self
            .devices
            .host
            .run(Work::Blocking, move || is_of_node.then(|| cache.bytes_by_class(None)))
            .await;
        let describe = |ListedClass { class: Class { id, rule, .. }, .. }| {
            let index = usize::from(id);
            ClassFigures {
                id,
                rule,
                figures: Figures::sum(
                    parts.iter().map(|disk| &disk[index]),
                    clean.map(|it| it[index]),
                ),
            }
        };
        Ok(Stats {
            name: name.map(Name::to_string),
            mode: name.map(|_| disks[0].mode().name().into()),
            free_bytes: usage.limit_bytes.saturating_sub(usage.used_bytes),
            total: Figures::sum(parts.iter().flatten(), clean.map(|it| it.iter().sum())),
            classes: self.classes().into_iter().map(describe).collect(),
        })
    }
}
