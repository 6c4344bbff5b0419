//! The requests that concern the daemon's own process: stopping it, replacing it, and changing the
//! store that it is started with.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use mica_api::ErrorKind;
use mica_api::types::{
    FailedRestart, Launch, PeerSettings, Restart, Restarting, ServiceInfo, Status, Stop, StoreInfo,
    UseStore, WithPeers,
};
use mica_bucket::Options;
use mica_linux::accounts::Caller;
use mica_store::host::Work;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc};

use crate::drain::MIRROR_PATIENCE;
use crate::failure::{Audience, Failure, Result};
use crate::node::Node;
use crate::service::succession::Successor;
use crate::service::{Invocation, systemd};
use crate::storage::drained;

pub struct Control {
    pub started_with: Mutex<StartedWith>,
    /// Whether the keeper is to start a daemon if this one dies.
    pub revives: bool,
    pub failed_restart: Option<FailedRestart>,
    pub metrics_address: Option<SocketAddr>,
    /// Tells the daemon's main task to end. It has room for one message, so one request wins.
    pub end: mpsc::Sender<Ending>,
    /// Set when the daemon begins to end, so that streams and waits can stop.
    pub is_ending: SetOnce<()>,
}

/// What it takes to start another daemon like this one.
#[derive(Clone)]
pub struct StartedWith {
    pub launch: Launch,
    pub peers: PeerSettings,
    pub ephemeral_quota: Option<u64>,
    /// The store's variables.
    pub environment: BTreeMap<String, String>,
}

pub enum Ending {
    Stop,
    /// Another daemon is about to be started.
    Pause,
    /// The machine is shutting down.
    PowerOff,
    Succession(Successor),
}

impl StartedWith {
    /// Lets the flags and the variables of a restart override these.
    fn overridden_by(
        self,
        launch: Launch,
        peers: PeerSettings,
        variables: BTreeMap<String, String>,
    ) -> Self {
        let Self { launch: old, peers: old_peers, ephemeral_quota, mut environment } = self;
        // New credentials replace all of the old variables, since parts of two sets cannot work.
        if ["AWS_ACCESS_KEY_ID", "AWS_PROFILE"].iter().any(|name| variables.contains_key(*name)) {
            environment.clear();
        }
        environment.extend(variables);
        let launch = Launch {
            config: launch.config.or(old.config),
            key_file: launch.key_file.or(old.key_file),
            limits: launch.limits.or(old.limits),
        };
        Self { launch, peers: peers.or(old_peers), ephemeral_quota, environment }
    }
}

impl Control {
    pub async fn invocation(&self, node: &Node) -> Invocation {
        let store = node.storage.store().await;
        let StartedWith { launch, peers, ephemeral_quota, environment } =
            self.started_with.lock().clone();
        Invocation::new(&node.root, Some(store.url()), &launch, environment)
            .with_peers(&peers)
            .with_ephemeral_quota(ephemeral_quota)
    }

    /// Tells the keeper how to start a daemon if this one dies.
    pub async fn update_revival(&self, node: &Node) {
        let invocation = self.invocation(node).await;
        node.keeper.set_revival(self.revives.then_some(invocation));
    }

    pub fn describe(&self) -> WithPeers<ServiceInfo> {
        let StartedWith { launch, peers, ephemeral_quota, .. } = self.started_with.lock().clone();
        let base = ServiceInfo {
            launch,
            metrics: self.metrics_address,
            supervised: systemd::is_parent(),
            failed_restart: self.failed_restart.clone(),
        };
        WithPeers { base, peers, ephemeral_quota }
    }

    pub async fn stop(&self, node: &Node, request: Stop, to: Audience) -> Result<Status> {
        let status = node.reports.status(to).await;
        if !request.force && !status.disks.is_empty() {
            let names: Vec<_> = status.disks.iter().map(|disk| disk.name.as_str()).collect();
            return Err(Failure::worded(ErrorKind::Conflict, |to| {
                let (names, force) = (names.join(", "), to.switch("force"));
                format!(
                    "disks are attached: {names}. Detach them, or use {force} to stop anyway. Their unsaved writes then stay in this state directory, and are lost if it is."
                )
            }));
        }
        if !request.force {
            give_up_mirrors(node).await?;
        }
        if let Ok(end) = self.end.reserve().await {
            end.send(if request.pause { Ending::Pause } else { Ending::Stop });
        }
        Ok(status)
    }

    /// Starts a successor, and answers once that has passed its checks.
    pub async fn restart(
        &self,
        node: &Node,
        WithPeers { base: request, peers, ephemeral_quota }: WithPeers<Restart>,
    ) -> Result<Restarting> {
        let end = self.end.try_reserve().map_err(|_| {
            Failure::new(
                ErrorKind::Conflict,
                "the daemon is being restarted or stopped. Try again.",
            )
        })?;
        let old = self.started_with.lock().clone();
        let ephemeral_quota = ephemeral_quota.or(old.ephemeral_quota);
        let StartedWith { launch, peers, environment, .. } =
            old.overridden_by(request.launch, peers, request.environment);
        let root = node.root.clone();
        let invocation = Invocation::new(&root, request.store.as_deref(), &launch, environment)
            .with_peers(&peers)
            .with_ephemeral_quota(ephemeral_quota);
        let start = move || Successor::start(&root, &request.program, &invocation);
        let successor = node.host.run(Work::Blocking, start).await?;
        let pid = successor.pid();
        end.send(Ending::Succession(successor));
        Ok(Restarting { pid })
    }

    /// Anyone may show a key of the present store. Only an administrator may change the store.
    pub async fn use_store(
        &self,
        node: &Node,
        UseStore { store, options, key_file, create }: UseStore<Options>,
        caller: &Caller,
    ) -> Result<StoreInfo> {
        if let Some(info) = node.keys.accept(&store, &options).await? {
            return Ok(info);
        }
        caller.check_administrator("change the node's store")?;
        let environment = options.environment().clone();
        let info = node.storage.switch(&store, options, create).await?;
        {
            let mut started_with = self.started_with.lock();
            (started_with.launch.key_file, started_with.environment) = (key_file, environment);
        }
        self.update_revival(node).await;
        Ok(info)
    }
}

/// Has the owners choose other mirrors. It fails if this node still holds a log that is needed.
async fn give_up_mirrors(node: &Node) -> Result<()> {
    let engine = node.storage.engine().await;
    // Without the store no owner could name another mirror, and its flushes would hang.
    if engine.replicas().count() > 0 && engine.store().check_present().await.is_ok() {
        engine.replicas().drain(MIRROR_PATIENCE).await;
    }
    let names: Vec<_> = engine.replicas().disks().iter().map(ToString::to_string).collect();
    if names.is_empty() {
        return Ok(());
    }
    drained::apply(&node.root, &engine).await;
    Err(Failure::worded(ErrorKind::Conflict, |to| {
        let (names, force) = (names.join(", "), to.switch("force"));
        format!(
            "this node is the mirror of disks whose owners have not chosen another: {names}. Fail them over if their owners are gone, or use {force} to stop anyway. They cannot be failed over while this node is stopped."
        )
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restart_keeps_the_old_variables_unless_it_brings_credentials() {
        let variables =
            |names: &[&str]| names.iter().map(|it| (it.to_string(), "x".into())).collect();
        let after = |given| {
            let environment = variables(&["AWS_SESSION_TOKEN"]);
            let old = StartedWith {
                launch: Launch::default(),
                peers: PeerSettings::default(),
                ephemeral_quota: None,
                environment,
            };
            old.overridden_by(Launch::default(), PeerSettings::default(), variables(given))
                .environment
        };
        assert_eq!(after(&["AWS_REGION"]), variables(&["AWS_REGION", "AWS_SESSION_TOKEN"]));
        assert_eq!(after(&["AWS_PROFILE"]), variables(&["AWS_PROFILE"]));
    }
}
