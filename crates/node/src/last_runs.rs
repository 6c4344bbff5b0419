//! When this node last finished the work that looks after its store.

use std::collections::BTreeMap;
use std::sync::Arc;

use mica_format::Name;
use mica_store::Store;
use mica_store::host::Work;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::root::Root;

/// Each destination is a series in the metrics, so only the newest are kept.
const MAX_DESTINATIONS: usize = 16;

pub enum Run {
    Gc,
    /// A verification of the whole store.
    Verify {
        problems: u64,
    },
    /// A copy to the store with this URL.
    Copy(String),
}

/// The file `last-runs/<store id>`. Times are in milliseconds since 1970.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Finished {
    pub gc_ms: Option<u64>,
    pub verify_ms: Option<u64>,
    pub verify_problems: Option<u64>,
    pub copies_ms: BTreeMap<String, u64>,
}

#[derive(Clone)]
pub struct LastRuns {
    root: Root,
    writing: Arc<Mutex<()>>,
}

impl LastRuns {
    pub fn new(root: Root) -> Self {
        Self { root, writing: Arc::default() }
    }

    pub fn of(&self, store_id: &str) -> Finished {
        let name = store_id.parse::<Name>().ok();
        name.and_then(|name| self.root.last_runs().load(&name)).unwrap_or_default()
    }

    /// Records that `run` has just finished. A failure to do so is only logged.
    pub async fn record(&self, store: &Store, run: Run) {
        let Ok(id) = store.open().await.map(|opened| opened.id.to_string()) else { return };
        let (this, now_ms) = (self.clone(), store.host().wall_ms());
        let write = move || {
            let _writing = this.writing.lock();
            let mut finished = this.of(&id);
            finished.add(run, now_ms);
            this.root.last_runs().save(&id.parse()?, &finished)
        };
        if let Err(error) = store.host().run(Work::Blocking, write).await {
            tracing::error!("{error}");
        }
    }
}

impl Finished {
    fn add(&mut self, run: Run, now_ms: u64) {
        match run {
            Run::Gc => self.gc_ms = Some(now_ms),
            Run::Verify { problems } => {
                (self.verify_ms, self.verify_problems) = (Some(now_ms), Some(problems))
            }
            Run::Copy(url) => {
                self.copies_ms.insert(url, now_ms);
                let oldest =
                    self.copies_ms.iter().min_by_key(|(_, ms)| **ms).map(|(url, _)| url.clone());
                if let Some(oldest) = oldest.filter(|_| self.copies_ms.len() > MAX_DESTINATIONS) {
                    self.copies_ms.remove(&oldest);
                }
            }
        }
    }
}
