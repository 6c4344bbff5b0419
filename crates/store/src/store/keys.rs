//! The key files that open an encrypted store. Each wraps the one master key, so adding or
//! removing one rewrites no data.

use mica_format::cipher::Secret;

use super::master_key::{MasterKey, folder};
use crate::{Error, Result, Store};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyInfo {
    pub id: String,
    pub added_ms: u64,
    /// Whether this handle opened the store with this key.
    pub in_use: bool,
}

impl Store {
    async fn master(&self) -> Result<&MasterKey> {
        self.open().await?.master.as_ref().ok_or_else(|| Error::NotEncrypted(self.url().into()))
    }

    pub async fn keys(&self) -> Result<Vec<KeyInfo>> {
        let master = self.master().await?;
        let (folder, own) = (folder(master.id), self.key().map(|key| key.slot_name(master.store)));
        let slots = self.client.list_objects(&folder).await?.into_iter().filter_map(|slot| {
            let id = slot
                .key
                .strip_prefix(&folder)
                .filter(|id| id.len() == 16 && u64::from_str_radix(id, 16).is_ok())?;
            Some(KeyInfo {
                id: id.into(),
                added_ms: slot.modified_ms,
                in_use: own.as_deref() == Some(id),
            })
        });
        Ok(slots.collect())
    }

    /// Returns the key's id.
    pub async fn add_key(&self, key: &Secret) -> Result<String> {
        let master = self.master().await?;
        master.put_slot(&self.client, key).await?;
        Ok(key.slot_name(master.store))
    }

    /// Removes a key, provided that another of the `known` keys still opens the store.
    pub async fn remove_key(&self, id: &str, known: &[Secret]) -> Result<()> {
        let (master, keys) = (self.master().await?, self.keys().await?);
        if !keys.iter().any(|key| key.id == id) {
            return Err(Error::NoSuchKey(id.chars().take(64).collect()));
        }
        if keys.len() == 1 {
            return Err(Error::LastKey(id.into()));
        }
        for other in known.iter().filter(|key| key.slot_name(master.store) != id) {
            if MasterKey::from_slot(&self.client, master.store, master.id, other).await.is_ok() {
                self.client.remove(&(folder(master.id) + id)).await?;
                // Someone may have removed the other key at the same time.
                let none_is_left = self.patient().keys().await?.is_empty();
                return if none_is_left {
                    master.put_slot(&self.client.patient(), other).await
                } else {
                    Ok(())
                };
            }
        }
        Err(Error::UnprovenKeys(id.into()))
    }
}
