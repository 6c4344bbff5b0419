//! What this node knows of the registered nodes. It asks the store only when someone needs that.

use std::sync::Arc;
use std::time::Duration;

use mica_format::peer::Registration;
use mica_store::{Registrations, Store};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// However many strangers call, the store is asked no more often than this.
const MIN_INTERVAL: Duration = Duration::from_millis(200);

pub struct Directory {
    store: Store,
    /// This is held while the store is asked, and says when that was last tried.
    asked_at: tokio::sync::Mutex<Option<Instant>>,
    known: Mutex<Known>,
}

#[derive(Clone, Default)]
struct Known {
    nodes: Arc<Registrations>,
    /// When the listing began that showed these.
    as_of: Option<Instant>,
}

impl Directory {
    pub fn new(store: Store) -> Self {
        Self { store, asked_at: Default::default(), known: Mutex::default() }
    }

    /// Makes no request.
    pub fn known(&self) -> Vec<Registration> {
        self.known.lock().nodes.values().cloned().collect()
    }

    /// As [`Self::known`], without a copy.
    pub fn shared(&self) -> Arc<Registrations> {
        self.known.lock().nodes.clone()
    }

    /// Asks the store, unless what is known was listed at most `max_age` before this call.
    pub async fn refresh(&self, max_age: Duration) -> mica_store::Result<()> {
        let called_at = Instant::now();
        let is_fresh = |known: &Known| {
            known.as_of.is_some_and(|at| at > called_at || called_at - at < max_age)
        };
        if is_fresh(&self.known.lock()) {
            return Ok(());
        }
        let mut asked_at = self.asked_at.lock().await;
        let known = self.known.lock().clone();
        if is_fresh(&known) {
            return Ok(());
        }
        if let Some(at) = *asked_at {
            sleep_until(at + MIN_INTERVAL).await;
        }
        let as_of = Some(*asked_at.insert(Instant::now()));
        let nodes = Arc::new(self.store.registrations(&known.nodes).await?);
        *self.known.lock() = Known { nodes, as_of };
        Ok(())
    }
}
