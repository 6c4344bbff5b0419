//! The object that makes a prefix a store.

use std::time::Duration;

use mica_format::Id;
use mica_format::envelope::{self, Features};
use mica_format::record::Marker;

use crate::{Error, Result, Store};

const FOLDER: &str = "format/";
const ATTEMPTS: u32 = 8;

impl Store {
    /// Creates the store unless it exists, and says whether it did.
    pub async fn init(&self) -> Result<bool> {
        for attempt in 0..ATTEMPTS {
            match self.verify().await {
                Ok(_) => return Ok(false),
                Err(Error::NoStore(_)) if self.offer_marker().await? => return Ok(true),
                Err(Error::NoStore(_) | Error::SeveralMarkers(_) | Error::Missing(_)) => {}
                Err(error) => return Err(error),
            }
            tokio::time::sleep(self.host().jitter(Duration::from_millis(20 << attempt))).await;
        }
        Err(Error::SeveralMarkers(self.url().into()))
    }

    /// Writes first and looks second, so of two rivals at least one sees the other and withdraws.
    async fn offer_marker(&self) -> Result<bool> {
        let marker = Marker { store: self.host().new_id(), created_ms: self.host().wall_ms() };
        let key = format!("{FOLDER}{}", marker.store);
        self.put(&key, envelope::seal(&marker, &key).into()).await?;
        let markers = self.marker_keys().await?;
        if markers == [key.clone()] {
            return Ok(true);
        }
        self.remove(&key).await?;
        if markers.contains(&key) { Ok(false) } else { Err(Error::Inconsistent(self.url().into())) }
    }

    pub(crate) async fn read_marker(&self) -> Result<(Id, Features)> {
        match &self.marker_keys().await?[..] {
            [] => Err(Error::NoStore(self.url().into())),
            [key] => {
                let (marker, features) = envelope::open::<Marker>(&self.get(key, None).await?, key)
                    .map_err(Error::format(&format!("the store {}", self.url())))?;
                Ok((marker.store, features))
            }
            _ => Err(Error::SeveralMarkers(self.url().into())),
        }
    }

    async fn marker_keys(&self) -> Result<Vec<String>> {
        let keys = self.list_objects(FOLDER).await?.into_iter().map(|object| object.key);
        Ok(keys.filter(|key| key.strip_prefix(FOLDER).and_then(Id::parse).is_some()).collect())
    }
}
