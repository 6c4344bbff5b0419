//! The object that makes a prefix a store, and what it takes to open one.

use std::time::Duration;

use mica_format::Id;
use mica_format::cipher::Secret;
use mica_format::envelope::{self, Features};
use mica_format::frame::Codec;
use mica_format::record::Marker;

use crate::keys::Master;
use crate::{Error, Result, Store};

const FOLDER: &str = "format/";
const ATTEMPTS: u32 = 8;

/// What the marker says.
pub struct Opened {
    pub id: Id,
    pub features: Features,
    pub codec: Codec,
    pub(crate) master: Option<Master>,
}

impl Store {
    /// Creates the store unless it exists, and says whether it did. It is encrypted if this handle
    /// has a key.
    pub async fn init(&self) -> Result<bool> {
        for attempt in 0..ATTEMPTS {
            match self.open().await {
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
        let host = self.host();
        let mut marker = Marker { store: host.new_id(), created_ms: host.wall_ms(), key_id: None };
        let mut written = vec![format!("{FOLDER}{}", marker.store)];
        if let Some(key) = self.key() {
            let secret = Secret(
                [host.new_id().0, host.new_id().0]
                    .concat()
                    .try_into()
                    .expect("two ids are 32 bytes"),
            );
            let master = Master { store: marker.store, id: host.random() as u32, secret };
            written.push(self.put_slot(&master, key).await?);
            marker.key_id = Some(master.id);
        }
        let features = Features {
            read: marker.key_id.map_or(0, |_| Features::ENCRYPTED),
            ..Features::default()
        };
        self.put(&written[0], envelope::seal_with(&marker, &written[0], features).into()).await?;
        let markers = self.marker_keys().await?;
        if markers == written[..1] {
            return Ok(true);
        }
        for key in &written {
            self.remove(key).await?;
        }
        if markers.contains(&written[0]) {
            Ok(false)
        } else {
            Err(Error::Inconsistent(self.url().into()))
        }
    }

    pub(crate) async fn read_marker(&self, expected: Option<Id>) -> Result<Opened> {
        let key = match &self.marker_keys().await?[..] {
            [] => return Err(Error::NoStore(self.url().into())),
            [key] => key.clone(),
            _ => return Err(Error::SeveralMarkers(self.url().into())),
        };
        let opened = envelope::open::<Marker>(&self.get(&key, None).await?, &key);
        let (marker, features) =
            opened.map_err(Error::format(&format!("the store {}", self.url())))?;
        if expected.is_some_and(|expected| expected != marker.store) {
            return Err(Error::OtherStore(self.url().into()));
        }
        let master = match (marker.key_id, self.key()) {
            (None, None) => None,
            (Some(id), Some(key)) => Some(self.unwrap_master(marker.store, id, key).await?),
            (Some(_), None) => return Err(Error::NoKey(self.url().into())),
            // Or else whoever runs the bucket could swap the marker, and be sent plain text.
            (None, Some(_)) => return Err(Error::NotEncrypted(self.url().into())),
        };
        let codec = master
            .as_ref()
            .map_or_else(Codec::default, |master| Codec::encrypting(master.id, &master.secret));
        Ok(Opened { id: marker.store, features, codec, master })
    }

    async fn marker_keys(&self) -> Result<Vec<String>> {
        let keys = self.list_objects(FOLDER).await?.into_iter().map(|object| object.key);
        Ok(keys.filter(|key| key.strip_prefix(FOLDER).and_then(Id::parse).is_some()).collect())
    }
}
