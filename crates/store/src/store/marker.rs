//! The object that makes a prefix a store, and what it takes to open one.

use mica_format::Id;
use mica_format::cipher::Secret;
use mica_format::envelope::{self, Features};
use mica_format::frame::Codec;
use mica_format::marker::Marker;

use super::master_key::MasterKey;
use crate::bucket::Listed;
use crate::client::Client;
use crate::{Error, Result};

const FOLDER: &str = "format/";
const PROPOSAL_SUFFIX: &str = ".offer";
/// An older proposal was left by an initialisation that died.
const PROPOSAL_LIFETIME_MS: u64 = 60_000;

/// What opening a store has learned from its marker.
pub struct Opened {
    pub id: Id,
    pub features: Features,
    pub codec: Codec,
    pub(crate) master: Option<MasterKey>,
}

/// Tries to create the marker, and returns whether it did. It writes a proposal first and lists
/// second, so of two rivals at least one sees the other and withdraws. The marker is written only
/// after that, so nobody ever opens a store that is later withdrawn.
pub async fn propose(client: &Client, secret: Option<&Secret>) -> Result<bool> {
    let store = client.host().new_id();
    let proposal = format!("{FOLDER}{store}{PROPOSAL_SUFFIX}");
    client.put(&proposal, Default::default()).await?;
    let created = async {
        let listed = client.list_objects(FOLDER).await?;
        let own = listed
            .iter()
            .find(|object| object.key == proposal)
            .ok_or_else(|| Error::Inconsistent(client.url().into()))?;
        let is_rival = |other: &Listed| match other.key.strip_suffix(PROPOSAL_SUFFIX) {
            Some(key) => {
                is_marker(key)
                    && other.key != proposal
                    && own.modified_ms.saturating_sub(other.modified_ms) < PROPOSAL_LIFETIME_MS
            }
            None => is_marker(&other.key),
        };
        // One listing may miss both a rival's marker and the proposal that it removed after that.
        if listed.iter().any(is_rival) || !marker_keys(client).await?.is_empty() {
            return Ok(false);
        }
        put_marker(client, secret, store).await.map(|()| true)
    };
    let created = created.await;
    client.remove(&proposal).await.and(created)
}

async fn put_marker(client: &Client, secret: Option<&Secret>, store: Id) -> Result<()> {
    let host = client.host();
    let mut marker = Marker { store, created_ms: host.wall_ms(), key_id: None };
    if let Some(key) = secret {
        let secret = Secret(
            [host.new_id().0, host.new_id().0].concat().try_into().expect("two ids are 32 bytes"),
        );
        let master = MasterKey { store, id: host.random() as u32, secret };
        master.put_slot(client, key).await?;
        marker.key_id = Some(master.id);
    }
    let features =
        Features { read: marker.key_id.map_or(0, |_| Features::ENCRYPTED), ..Features::default() };
    let key = key_of(store);
    client.put(&key, envelope::seal_with(&marker, &key, features).into()).await
}

pub async fn read(
    client: &Client,
    secret: Option<&Secret>,
    expected: Option<Id>,
) -> Result<Opened> {
    let key = match &marker_keys(client).await?[..] {
        [] => return Err(Error::NoStore(client.url().into())),
        [key] => key.clone(),
        _ => return Err(Error::SeveralMarkers(client.url().into())),
    };
    let opened = envelope::open::<Marker>(&client.get(&key, None).await?, &key);
    let (marker, features) =
        opened.map_err(Error::format(&format!("the store {}", client.url())))?;
    if expected.is_some_and(|expected| expected != marker.store) {
        return Err(Error::OtherStore(client.url().into()));
    }
    let master = match (marker.key_id, secret) {
        (None, None) => None,
        (Some(id), Some(key)) => Some(MasterKey::from_slot(client, marker.store, id, key).await?),
        (Some(_), None) => return Err(Error::NoKey(client.url().into())),
        // Otherwise whoever runs the bucket could swap the marker, and be sent plain text.
        (None, Some(_)) => return Err(Error::NotEncrypted(client.url().into())),
    };
    let codec = master
        .as_ref()
        .map_or_else(Codec::default, |master| Codec::encrypting(master.id, &master.secret));
    Ok(Opened { id: marker.store, features, codec, master })
}

async fn marker_keys(client: &Client) -> Result<Vec<String>> {
    let keys = client.list_objects(FOLDER).await?.into_iter().map(|object| object.key);
    Ok(keys.filter(|key| is_marker(key)).collect())
}

pub fn key_of(store: Id) -> String {
    format!("{FOLDER}{store}")
}

fn is_marker(key: &str) -> bool {
    key.strip_prefix(FOLDER).and_then(Id::parse).is_some()
}
