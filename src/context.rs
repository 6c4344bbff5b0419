//! What every command starts from: the root, the config, and the way to the daemon.

use std::ffi::OsString;
use std::path::PathBuf;

use mica_api::client::Client;
use mica_api::types::{Launch, PeerSettings, Status, StoreInfo, UseStore, WithPeers};
use mica_api::{Error, Result};
use mica_bucket::{Location, read_key_file};
use mica_node::config::Config;
use mica_node::root::Root;

use crate::args::{Flags, Global};
use crate::launch;
use crate::output::Output;

pub struct Context {
    pub root: Root,
    /// The config file, overridden by the flags and the environment.
    pub config: Config,
    /// What the config file says of peers.
    pub peers: PeerSettings,
    /// What the config file gives every ephemeral disk.
    pub ephemeral_quota: Option<u64>,
    /// The files that flags or the environment asked for.
    pub config_path: Option<PathBuf>,
    pub key_path: Option<PathBuf>,
    pub output: Output,
}

/// An empty variable counts as unset.
fn path(given: Option<OsString>) -> Option<PathBuf> {
    given.filter(|text| !text.is_empty()).map(PathBuf::from)
}

pub fn root(global: &Global) -> Result<Root> {
    Root::locate(path(global.root.clone()))
}

impl Context {
    pub fn new(global: Global) -> Result<Self> {
        let root = root(&global)?;
        let absolute =
            |path: PathBuf| std::path::absolute(&path).map_err(Error::file("find", &path));
        let config_path = path(global.config).map(absolute).transpose()?;
        let file = config_path.clone().or_else(|| root.default_config());
        let WithPeers { base: mut config, peers, ephemeral_quota } =
            file.map_or(Ok(WithPeers::default()), |file| Config::load_with_peers(&file))?;
        let store = global.store.filter(|url| !url.trim().is_empty()).or(config.store);
        config.store = store
            .map(|url| url.parse::<Location>().map(|location| location.to_string()))
            .transpose()?;
        let key_path = path(global.key_file).map(absolute).transpose()?;
        config.access = config.access.under_environment();
        config.access.key = key_path
            .as_ref()
            .or(config.key_file.as_ref())
            .map(|path| read_key_file(path))
            .transpose()?;
        Ok(Self {
            root,
            config,
            peers,
            ephemeral_quota,
            config_path,
            key_path,
            output: Output { json: global.json, yes: global.yes },
        })
    }

    pub fn launch(
        &self,
        Flags { base: limits, peers, ephemeral_quota }: Flags,
    ) -> WithPeers<Launch> {
        let base =
            Launch { config: self.config_path.clone(), key_file: self.key_path.clone(), limits };
        WithPeers { base, peers, ephemeral_quota }
    }

    /// Connects to the daemon, if one runs.
    pub async fn running(&self) -> Result<Option<(Client, Status)>> {
        launch::connect(&self.root).await
    }

    /// Connects to the daemon, which is started if none runs, and moved to the store that was asked for.
    pub async fn daemon(&self) -> Result<Client> {
        self.daemon_with(Flags::default()).await
    }

    pub async fn daemon_with(&self, flags: Flags) -> Result<Client> {
        let (client, status) = match self.running().await? {
            Some(running) => running,
            None => launch::start(&self.root, &self.config, &self.launch(flags)).await?,
        };
        let store = self.config.store.as_ref().unwrap_or(&status.store);
        if *store != status.store || self.config.access.key.is_some_and(|key| !status.has_key(key))
        {
            self.use_store(&client, store).await?;
        }
        Ok(client)
    }

    pub async fn use_store(&self, client: &Client, store: &str) -> Result<StoreInfo> {
        let (options, key_file) = (self.config.access.clone(), self.key_path.clone());
        client
            .put("store", &UseStore { store: store.into(), options, key_file, create: false })
            .await
    }
}
