//! The marker that lets only one collector run at a time.

use std::time::Duration;

use mica_format::gc::RunMarker;
use mica_format::record::Holder;

use super::retention::has_passed;
use crate::bucket::Listed;
use crate::gc_lists::{WEEK, is_run_key};
use crate::{Error, Result, Store};

const FOLDER: &str = "gc/runs/";
const ATTEMPTS: u32 = 4;

pub struct Run {
    pub number: u64,
    /// When the run began, by the store's clock.
    pub began_ms: u64,
    key: String,
}

impl Run {
    /// A dead run is replaced if it is this node's, a week old, or if `force` says so. The node
    /// must not be running another.
    pub async fn begin(store: &Store, holder: &Holder, force: bool) -> Result<Self> {
        let mut attempt = 0;
        loop {
            let number = store.host().random();
            let mut run = Self { number, began_ms: 0, key: format!("{FOLDER}{number:016x}") };
            let Err(error) = run.announce(store, holder, force).await else { return Ok(run) };
            run.end(store).await;
            attempt += 1;
            // Two runs that began at once see each other, and both back off.
            if !matches!(error, Error::Collecting(_)) || attempt == ATTEMPTS {
                return Err(error);
            }
            tokio::time::sleep(store.host().jitter(Duration::from_millis(30 << attempt))).await;
        }
    }

    async fn announce(&mut self, store: &Store, holder: &Holder, force: bool) -> Result<()> {
        store.count_hold();
        store
            .client
            .put(
                &self.key,
                store.codec().seal(&RunMarker { holder: holder.clone() }, &self.key).into(),
            )
            .await?;
        let markers = list_markers(store).await?;
        let own = markers.iter().find(|marker| marker.key == self.key);
        self.began_ms = own.ok_or_else(|| Error::Inconsistent(store.url().into()))?.modified_ms;
        for other in markers.iter().filter(|marker| marker.key != self.key) {
            if !force && !has_passed(WEEK, other.modified_ms, self.began_ms) {
                match holder_of(store, &other.key).await? {
                    Some(other) if other.node != holder.node => {
                        return Err(Error::Collecting(other));
                    }
                    Some(_) => {}
                    None => continue,
                }
            }
            store.client.remove(&other.key).await?;
        }
        Ok(())
    }

    /// Checks that no other run has replaced this one, so that none deleted anything while this
    /// one was reading. It comes between the reading and the deleting.
    pub async fn check(&self, store: &Store) -> Result<()> {
        store.client.size_of(&self.key).await?.map(drop).ok_or(Error::CollectorReplaced)
    }

    /// A marker that stays is removed by [`Store::end_abandoned_collection`], or by this node's next run.
    pub async fn end(self, store: &Store) {
        match store.client.remove(&self.key).await {
            Ok(_) => store.count_release(),
            Err(error) => tracing::warn!("could not remove {}: {error}", self.key),
        }
    }
}

impl Store {
    /// Removes the markers of the holder's own runs, none of which may still be running.
    pub async fn end_abandoned_collection(&self, holder: &Holder) -> Result<()> {
        self.open().await?;
        for marker in list_markers(self).await? {
            if holder_of(self, &marker.key).await?.is_some_and(|it| it.node == holder.node) {
                self.client.remove(&marker.key).await?;
            }
        }
        Ok(())
    }
}

async fn list_markers(store: &Store) -> Result<Vec<Listed>> {
    let mut markers = store.client.list_objects(FOLDER).await?;
    markers.retain(|marker| is_run_key(FOLDER, &marker.key));
    Ok(markers)
}

/// Returns `None` if the marker is gone.
async fn holder_of(store: &Store, key: &str) -> Result<Option<Holder>> {
    let bytes = match store.get(key, None).await {
        Err(Error::Missing(_)) => return Ok(None),
        bytes => bytes?,
    };
    let (marker, _) = store.codec().open::<RunMarker>(&bytes, key).map_err(Error::format(key))?;
    Ok(Some(marker.holder))
}
