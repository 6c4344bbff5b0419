//! Which store a root uses.

use std::sync::Arc;
use std::time::Duration;

use mica_api::ErrorKind;
use mica_api::types::StoreInfo;
use mica_bucket::{Location, Options};
use mica_format::Id;
use mica_format::cipher::Secret;
use mica_store::Store;
use mica_store::bucket::BucketError;
use mica_store::host::{Host, SystemHost};

use crate::audit::{Act, Audit, callers};
use crate::config::Config;
use crate::failure::{Audience, Failure, Result};
use crate::root::{KnownStore, Root};

pub fn system_host() -> Result<Arc<dyn Host>> {
    let host = SystemHost::new(tokio::runtime::Handle::current());
    Ok(Arc::new(
        host.map_err(|error| ErrorKind::Failed.error(format!("cannot start a thread: {error}.")))?,
    ))
}

/// The store that was asked for, else the root's last one, else the folder inside the root.
pub struct StoreChoice {
    location: Location,
    options: Options,
    embedded: bool,
    known: Option<LastStore>,
    was_encrypted: bool,
}

/// The store that the root last used.
struct LastStore {
    location: Location,
    id: Option<Id>,
}

impl StoreChoice {
    pub fn new(root: &Root, url: Option<&str>, mut options: Options) -> Result<Self> {
        let embedded = Location::Folder(root.embedded_store());
        let last = root.node_file()?.and_then(|file| file.store);
        let was_encrypted = last.as_ref().is_some_and(|last| last.encrypted);
        let locate = |url: Option<&str>| url.map_or(Ok(embedded.clone()), str::parse);
        let known = last
            .as_ref()
            .map(|last| {
                let location = locate(last.url.as_deref())?;
                Ok::<_, Failure>(LastStore { location, id: Id::parse(&last.id) })
            })
            .transpose()?;
        let location = locate(url.or(last.as_ref().and_then(|last| last.url.as_deref())))?;
        if let Some(last) =
            last.filter(|_| known.as_ref().is_some_and(|known| known.location == location))
        {
            options.set_default("AWS_ENDPOINT_URL", last.endpoint.as_deref());
            options.set_default("AWS_REGION", last.region.as_deref());
        }
        Ok(Self { embedded: location == embedded, location, options, known, was_encrypted })
    }

    /// Chooses a store that is not the root's, and so takes nothing from what the root remembers.
    pub fn other(url: &str, options: Options) -> Result<Self> {
        Ok(Self {
            location: url.parse()?,
            options,
            embedded: false,
            known: None,
            was_encrypted: false,
        })
    }

    pub fn store(&self, host: &Arc<dyn Host>, expected: Option<Id>) -> Result<Store> {
        Ok(Store::new(
            &self.location.to_string(),
            self.location
                .bucket(&self.options, host, |path| Some(Config::load(path).ok()?.access))?,
            host.clone(),
            expected,
            self.options.key.map(Secret),
        ))
    }

    /// Creates the store unless it exists, and says whether it did. It refuses a bucket whose
    /// listings mica cannot rely on.
    pub async fn init(&self, store: &Store) -> Result<bool> {
        if matches!(self.location, Location::Cloud { .. }) {
            match store.probe_listing().await {
                // Credentials that may only read can still join a store that exists.
                Ok(()) | Err(mica_store::Error::Bucket { cause: BucketError::Denied(_), .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(store.init().await?)
    }

    fn remembered(&self, id: Id) -> KnownStore {
        let setting = |name| {
            self.options
                .get(name)
                .filter(|_| matches!(self.location, Location::Cloud { .. }))
                .map(String::from)
        };
        KnownStore {
            url: (!self.embedded).then(|| self.location.to_string()),
            id: id.to_string(),
            encrypted: self.options.key.is_some(),
            endpoint: setting("AWS_ENDPOINT_URL"),
            region: setting("AWS_REGION"),
        }
    }

    /// Opens the store. A root that `has_disks` must keep its store, and serves them even if that
    /// does not answer.
    pub async fn open(&self, host: &Arc<dyn Host>, has_disks: bool) -> Result<(Store, KnownStore)> {
        let bound = self.known.as_ref().filter(|_| has_disks);
        if let Some(LastStore { location, id: Some(id) }) = bound
            && *location == self.location
        {
            let store = self.store(host, Some(*id))?;
            self.check_key(&store).await?;
            return Ok((store, self.remembered(*id)));
        }
        let store = self.store(host, None)?;
        if self.embedded && bound.is_none() {
            store.init().await?;
        }
        let verified = store.open().await.map(|opened| opened.id);
        match bound {
            Some(LastStore { location, id }) if verified.as_ref().ok() != id.as_ref() => {
                Err(still_in_use(location))
            }
            _ => Ok((store, self.remembered(verified?))),
        }
    }

    /// Whether this is the store that the root last used.
    pub fn is_last_store(&self) -> bool {
        self.known.as_ref().is_some_and(|known| known.location == self.location)
    }

    /// A key that is wrong is refused now if the store answers soon, and shows in `status` otherwise.
    async fn check_key(&self, store: &Store) -> Result<()> {
        use mica_store::Error::{NoKey, NotEncrypted, WrongKey};
        match (self.was_encrypted, store.key()) {
            (false, None) => Ok(()),
            (true, None) => Err(NoKey(store.url().into()).into()),
            (false, Some(_)) => Err(NotEncrypted(store.url().into()).into()),
            (true, Some(_)) => {
                match tokio::time::timeout(Duration::from_secs(2), store.open()).await {
                    Ok(Err(error @ WrongKey(_))) => Err(error.into()),
                    _ => Ok(()),
                }
            }
        }
    }
}

pub fn still_in_use(store: &dyn std::fmt::Display) -> Failure {
    Failure::worded(ErrorKind::Conflict, |to| {
        let root = to.pick("--root", "state directory");
        format!(
            "this state directory has disks attached from {store}, or snapshots that are not saved there. Detach the disks, and persist or delete the snapshots, before changing the store, or use another {root}."
        )
    })
}

/// Creates the store unless it exists. If no daemon runs and no disk is attached, it becomes the
/// root's store.
pub async fn init_store(
    root: &Root,
    url: Option<&str>,
    options: Options,
) -> mica_api::Result<StoreInfo> {
    init(root, url, options).await.map_err(|failure| failure.to_error(Audience::CommandLine))
}

async fn init(root: &Root, url: Option<&str>, options: Options) -> Result<StoreInfo> {
    let (choice, host) = (StoreChoice::new(root, url, options)?, system_host()?);
    root.prepare()?;
    let store = choice.store(&host, None)?;
    let act = Act::new(callers::command(), "initStore", store.url());
    let created = Audit::new(root, host.clone()).record(act, choice.init(&store)).await?;
    let id = store.open().await?.id;
    if let Some(lock) = root.try_lock()?.filter(|_| !root.is_bound_to_store()) {
        let mut file = root.identify(&lock, host.new_id().to_string())?;
        file.store = Some(choice.remembered(id));
        root.save(&lock, &file)?;
    }
    Ok(StoreInfo { store: store.url().into(), id: id.to_string(), created })
}

/// Puts the `work` of a command that needs no daemon into the root's audit log.
pub async fn audit_command<T>(
    root: &Root,
    action: &str,
    work: impl Future<Output = mica_api::Result<T>>,
) -> mica_api::Result<T> {
    root.prepare()?;
    let host = system_host().map_err(|failure| failure.to_error(Audience::CommandLine))?;
    Audit::new(root, host).record(Act::new(callers::command(), action, ""), work).await
}
