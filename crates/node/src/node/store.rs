//! Giving a running node another store, or showing it another key.

use std::time::Duration;

use mica_format::cipher::Secret;

use super::Node;
use crate::Result;
use crate::access::Options;
use crate::api::types::StoreInfo;
use crate::stores::{Choice, still_in_use};

impl Node {
    /// `Some` if `url` is the node's store and the key in `options` opens it, so nothing need change.
    pub async fn accept_key(&self, url: &str, options: &Options) -> Result<Option<StoreInfo>> {
        let store = self.engine().await.store().clone();
        if let Some(key) = options.key.filter(|_| url == store.url() && store.key().is_some()) {
            let id = store.open().await?.id;
            if store.keys().await?.iter().any(|known| known.id == Secret(key).slot_name(id)) {
                self.note_key(Secret(key));
                return Ok(Some(StoreInfo {
                    store: url.into(),
                    id: id.to_string(),
                    created: false,
                }));
            }
            if self.root.has_disks() || options.variables.is_empty() {
                return Err(mica_store::Error::WrongKey(url.into()).into());
            }
        }
        Ok(None)
    }

    /// Moves to another store, which it may `create`, if nothing is attached or running.
    pub async fn use_store(&self, url: &str, options: Options, create: bool) -> Result<StoreInfo> {
        let in_use = async || still_in_use(&self.engine().await.store().url());
        let store = self.engine().await.store().clone();
        if self.root.has_disks() {
            let has_other_key = url == store.url() && options.key.is_some();
            return Err(if has_other_key {
                mica_store::Error::NotEncrypted(url.into()).into()
            } else {
                in_use().await
            });
        }
        let choice = Choice::new(&self.root, Some(url), options)?;
        let created = create && choice.init(&choice.store(&self.parts.host, None)?).await?;
        let (store, known) = choice.open(&self.parts.host, false).await?;
        let info = StoreInfo { store: store.url().into(), id: known.id.clone(), created };
        let engine = tokio::time::timeout(Duration::from_secs(2), self.engine.write()).await;
        let Some(mut engine) = engine.ok().filter(|_| !self.root.has_disks()) else {
            return Err(in_use().await);
        };
        // Before the file, which must never name another store than the engine uses.
        let opened = self.parts.engine(&self.root, store).await?;
        let mut file = self.file.lock().clone();
        file.store = Some(known);
        self.root.save(&self.lock, &file)?;
        *self.file.lock() = file;
        *engine = opened;
        Ok(info)
    }
}
