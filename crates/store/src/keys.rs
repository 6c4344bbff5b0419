//! The key files that open an encrypted store. Each wraps the one master key, so adding or
//! removing one rewrites no data.

use mica_format::Id;
use mica_format::cipher::{Secret, Slot};
use mica_format::frame::Codec;

use crate::{Error, Result, Store};

pub(crate) struct Master {
    pub store: Id,
    pub id: u32,
    pub secret: Secret,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyInfo {
    pub id: String,
    pub added_ms: u64,
    /// This handle opened the store with it.
    pub in_use: bool,
}

fn folder(master_id: u32) -> String {
    format!("keys/{master_id:08x}/")
}

impl Store {
    pub(crate) async fn put_slot(&self, master: &Master, key: &Secret) -> Result<()> {
        let place = folder(master.id) + &key.slot_name(master.store);
        let sealed =
            Codec::encrypting(master.id, key).seal(&Slot { master: master.secret.0 }, &place);
        self.put(&place, sealed.into()).await
    }

    pub(crate) async fn unwrap_master(&self, store: Id, id: u32, key: &Secret) -> Result<Master> {
        let place = folder(id) + &key.slot_name(store);
        let sealed = match self.get(&place, None).await {
            Err(Error::Missing(_)) => return Err(Error::WrongKey(self.url().into())),
            sealed => sealed?,
        };
        let (slot, _) = Codec::encrypting(id, key)
            .open::<Slot>(&sealed, &place)
            .map_err(Error::format(&format!("the key's slot {place}")))?;
        Ok(Master { store, id, secret: Secret(slot.master) })
    }

    async fn master(&self) -> Result<&Master> {
        self.open().await?.master.as_ref().ok_or_else(|| Error::NotEncrypted(self.url().into()))
    }

    pub async fn keys(&self) -> Result<Vec<KeyInfo>> {
        let master = self.master().await?;
        let (folder, own) = (folder(master.id), self.key().map(|key| key.slot_name(master.store)));
        let slots = self.list_objects(&folder).await?.into_iter().filter_map(|slot| {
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
        self.put_slot(master, key).await?;
        Ok(key.slot_name(master.store))
    }

    /// One of the `known` keys must go on opening the store.
    pub async fn remove_key(&self, id: &str, known: &[Secret]) -> Result<()> {
        let (master, keys) = (self.master().await?, self.keys().await?);
        if !keys.iter().any(|key| key.id == id) {
            return Err(Error::NoSuchKey(id.chars().take(64).collect()));
        }
        if keys.len() == 1 {
            return Err(Error::LastKey(id.into()));
        }
        for other in known.iter().filter(|key| key.slot_name(master.store) != id) {
            if self.unwrap_master(master.store, master.id, other).await.is_ok() {
                self.remove(&(folder(master.id) + id)).await?;
                // Someone may have removed the other key at the same time.
                let none_is_left = self.patient().keys().await?.is_empty();
                return if none_is_left {
                    self.patient().put_slot(master, other).await
                } else {
                    Ok(())
                };
            }
        }
        Err(Error::UnprovenKeys(id.into()))
    }
}
