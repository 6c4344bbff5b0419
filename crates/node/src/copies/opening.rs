//! Opening or creating the destination of a copy.

use std::sync::Arc;

use mica_api::ErrorKind;
use mica_api::types::CopyStore;
use mica_bucket::Options;
use mica_format::cipher::Secret;
use mica_store::Error as StoreError;
use mica_store::copy::Destination;
use mica_store::host::Host;
use parking_lot::Mutex;

use crate::failure::{Audience, Failure, Result};
use crate::storage::{StoreChoice, system_host};

pub struct Opener {
    host: Arc<dyn Host>,
    /// The last destination, with a hash of its URL, options and key. It remembers the records that
    /// it has read, so the next copy to it pays no request for a name that has not changed.
    last: Mutex<Option<(blake3::Hash, Arc<Destination>)>>,
}

impl Opener {
    pub fn new(host: Arc<dyn Host>) -> Self {
        Self { host, last: Mutex::default() }
    }

    /// Returns the destination, and whether it had to be created.
    pub async fn open(
        &self,
        CopyStore { to, mut options, to_plain, .. }: CopyStore<Options>,
        source_key: Option<Secret>,
    ) -> Result<(Arc<Destination>, bool)> {
        if to_plain && options.key.is_some() {
            return Err(Failure::worded(ErrorKind::Usage, |to| {
                format!(
                    "the destination has a key, and {} says that it has none. Leave one out.",
                    to.switch("to-plain")
                )
            }));
        }
        // Encrypted data is never written in the clear unless the caller says so.
        options.key = options.key.or(source_key.filter(|_| !to_plain).map(|key| key.0));
        let identity = blake3::hash(&serde_json::to_vec(&(&to, &options)).unwrap_or_default());
        let last = self.last.lock().clone().filter(|(known, _)| *known == identity);
        if let Some((_, destination)) = last
            && destination.store().check_present().await.is_ok()
        {
            return Ok((destination, false));
        }
        let choice = StoreChoice::other(&to, options)?;
        let store = choice.store(&self.host, None)?;
        let created = match store.open().await {
            Err(StoreError::NoStore(_)) => choice.init(&store).await?,
            opened => opened.map(|_| false).map_err(explain_key)?,
        };
        let destination = Arc::new(Destination::new(&store));
        *self.last.lock() = Some((identity, destination.clone()));
        Ok((destination, created))
    }
}

/// The usual remedies would name the options for the node's own store.
fn explain_key(error: StoreError) -> Failure {
    let key = |to: Audience| to.pick("--to-key-file", "`\"options\".\"key\"`");
    match &error {
        StoreError::NoKey(_) | StoreError::WrongKey(_) => {
            Failure::worded(ErrorKind::Refused, |to| format!("{error} Use {}.", key(to)))
        }
        StoreError::NotEncrypted(url) => Failure::worded(ErrorKind::Refused, |to| {
            format!(
                "the store {url} is not encrypted. To copy to it in the clear, use {} and no {}.",
                to.switch("to-plain"),
                key(to)
            )
        }),
        _ => error.into(),
    }
}

/// Opens the destination as a copy would, and creates it unless it exists.
#[doc(hidden)]
pub async fn check_destination(
    request: CopyStore<Options>,
    source_key: Option<[u8; 32]>,
) -> mica_api::Result<()> {
    let open = async { Opener::new(system_host()?).open(request, source_key.map(Secret)).await };
    open.await.map(drop).map_err(|failure: Failure| failure.to_error(Audience::CommandLine))
}
