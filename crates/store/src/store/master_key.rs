//! The master key of an encrypted store. The bucket has one slot for each key file, which holds the
//! master key encrypted under that file.

use mica_format::Id;
use mica_format::cipher::{Secret, Slot};
use mica_format::frame::Codec;

use crate::client::Client;
use crate::{Error, Result};

pub struct MasterKey {
    pub store: Id,
    pub id: u32,
    pub secret: Secret,
}

pub fn folder(master_id: u32) -> String {
    format!("keys/{master_id:08x}/")
}

impl MasterKey {
    pub async fn put_slot(&self, client: &Client, key: &Secret) -> Result<()> {
        let path = folder(self.id) + &key.slot_name(self.store);
        let sealed = Codec::encrypting(self.id, key).seal(&Slot { master: self.secret.0 }, &path);
        client.put(&path, sealed.into()).await
    }

    pub async fn from_slot(client: &Client, store: Id, id: u32, key: &Secret) -> Result<Self> {
        let path = folder(id) + &key.slot_name(store);
        let sealed = match client.get(&path, None).await {
            Err(Error::Missing(_)) => return Err(Error::WrongKey(client.url().into())),
            sealed => sealed?,
        };
        let (slot, _) = Codec::encrypting(id, key)
            .open::<Slot>(&sealed, &path)
            .map_err(Error::format(&format!("the key's slot {path}")))?;
        Ok(Self { store, id, secret: Secret(slot.master) })
    }
}
