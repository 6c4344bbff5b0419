//! The keys that open an encrypted store.

use std::sync::Arc;

use mica_api::ErrorKind;
use mica_api::types::{Key, StoreInfo};
use mica_bucket::Options;
use mica_format::cipher::Secret;
use parking_lot::Mutex;

use crate::failure::{Failure, Result};
use crate::root::Root;
use crate::storage::Storage;

pub struct Keys {
    root: Root,
    storage: Arc<Storage>,
    /// The keys that callers have shown, besides the daemon's own. A key may be removed only while
    /// another is known to exist outside the store.
    proven: Mutex<Vec<Secret>>,
}

impl Keys {
    pub fn new(root: Root, storage: Arc<Storage>) -> Self {
        Self { root, storage, proven: Mutex::default() }
    }

    pub async fn list(&self) -> Result<Vec<Key>> {
        Ok(self.storage.engine().await.store().keys().await?.into_iter().map(Key::from).collect())
    }

    pub async fn add(&self, key: Secret) -> Result<Key> {
        let id = self.storage.engine().await.store().add_key(&key).await?;
        self.remember(key);
        let added = self.list().await?.into_iter().find(|key| key.id == id);
        added.ok_or_else(|| {
            Failure::new(ErrorKind::Failed, "the key was removed again at once. Add it once more.")
        })
    }

    pub async fn remove(&self, id: &str) -> Result<Vec<Key>> {
        let store = self.storage.store().await;
        let proven: Vec<_> = self.proven.lock().iter().chain(store.key()).copied().collect();
        store.remove_key(&id.trim().to_ascii_lowercase(), &proven).await?;
        self.list().await
    }

    /// Returns `Some` if `url` is the node's own store and the key in `options` opens it. The
    /// request to use that store is then met without any change.
    pub async fn accept(&self, url: &str, options: &Options) -> Result<Option<StoreInfo>> {
        let store = self.storage.store().await;
        let key = options.key.filter(|_| url == store.url() && store.key().is_some());
        let Some(key) = key.map(Secret) else { return Ok(None) };
        let id = store.open().await?.id;
        if store.keys().await?.iter().any(|known| known.id == key.slot_name(id)) {
            self.remember(key);
            return Ok(Some(StoreInfo { store: url.into(), id: id.to_string(), created: false }));
        }
        // With other variables, the same URL may lead to another store, which the key does open.
        if self.root.is_bound_to_store() || options.variables.is_empty() {
            return Err(mica_store::Error::WrongKey(url.into()).into());
        }
        Ok(None)
    }

    fn remember(&self, key: Secret) {
        let mut proven = self.proven.lock();
        if !proven.contains(&key) {
            proven.push(key);
        }
    }
}
