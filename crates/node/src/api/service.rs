//! The routes that concern the daemon itself, and what all routes share.

use std::collections::BTreeMap;

use mica_store::host::Work;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc};

use super::operations::Operations;
use super::table::Call;
use super::types::*;
use crate::node::Node;
use crate::service::succession::Successor;
use crate::service::{Invocation, systemd};
use crate::{ErrorKind, Result};

pub struct Service {
    pub node: Node,
    /// How to start a daemon like this one: its flags, and the store's variables.
    pub launch: Mutex<(Launch, BTreeMap<String, String>)>,
    /// Whether the keeper is to start a daemon if this one dies.
    pub revives: bool,
    pub failed_restart: Option<FailedRestart>,
    pub end: mpsc::Sender<Ending>,
    /// Set when the daemon begins to end, which no stream may hold up.
    pub ending: SetOnce<()>,
    pub operations: Operations,
    pub metrics: Option<std::net::SocketAddr>,
}

pub enum Ending {
    Stop,
    /// Another daemon is about to be started.
    Pause,
    /// Of the machine.
    Shutdown,
    Succession(Successor),
}

impl Service {
    pub async fn invocation(&self) -> Invocation {
        let store = self.node.engine().await.store().url().to_owned();
        let (launch, environment) = self.launch.lock().clone();
        Invocation::new(&self.node.root, Some(&store), &launch, environment)
    }

    pub async fn note_launch(&self) {
        let invocation = self.invocation().await;
        self.node.devices.keeper.set_revival(self.revives.then_some(invocation));
    }

    fn reserve_end(&self) -> Result<mpsc::Permit<'_, Ending>> {
        let busy = "the daemon is being restarted or stopped. Run the command again.";
        self.end.try_reserve().map_err(|_| ErrorKind::Conflict.error(busy))
    }
}

pub async fn describe(call: Call, (): ()) -> Result<ServiceInfo> {
    let (launch, failed_restart) =
        (call.service.launch.lock().0.clone(), call.service.failed_restart.clone());
    Ok(ServiceInfo {
        launch,
        metrics: call.service.metrics,
        supervised: systemd::is_parent(),
        failed_restart,
    })
}

pub async fn stop(call: Call, request: Stop) -> Result<Status> {
    call.caller.check_administrator("stop the daemon")?;
    let status = call.status().await;
    if !request.force && !status.disks.is_empty() {
        let names =
            status.disks.iter().map(|disk| disk.name.as_str()).collect::<Vec<_>>().join(", ");
        return Err(ErrorKind::Conflict.error(format!("disks are attached: {names}. Detach them, or use --force to stop anyway. Their unsaved writes then stay in this root, and are lost if it is.")));
    }
    if let Ok(end) = call.service.end.reserve().await {
        end.send(if request.pause { Ending::Pause } else { Ending::Stop });
    }
    Ok(status)
}

/// The successor keeps this daemon's flags and credentials, unless it is given others. Answers once
/// it has passed its checks.
pub async fn restart(
    call: Call,
    Restart { program, store, launch: new, environment: given }: Restart,
) -> Result<Restarting> {
    call.caller.check_administrator("restart the daemon")?;
    let end = call.service.reserve_end()?;
    let (old, mut environment) = call.service.launch.lock().clone();
    let launch = Launch {
        config: new.config.or(old.config),
        key_file: new.key_file.or(old.key_file),
        limits: new.limits.or(old.limits),
    };
    if ["AWS_ACCESS_KEY_ID", "AWS_PROFILE"].iter().any(|name| given.contains_key(*name)) {
        environment.clear();
    }
    environment.extend(given);
    let root = call.root.clone();
    let invocation = Invocation::new(&root, store.as_deref(), &launch, environment);
    let start = move || Successor::start(&root, &program, &invocation);
    let successor = call.devices.host.run(Work::Blocking, start).await?;
    let pid = successor.pid();
    end.send(Ending::Succession(successor));
    Ok(Restarting { pid })
}

pub async fn use_store(
    call: Call,
    UseStore { store, options, key_file, create }: UseStore,
) -> Result<StoreInfo> {
    if let Some(info) = call.accept_key(&store, &options).await? {
        return Ok(info);
    }
    call.caller.check_administrator("change the node's store")?;
    let environment = options.environment().clone();
    let info = call.use_store(&store, options, create).await?;
    {
        let mut launch = call.service.launch.lock();
        (launch.0.key_file, launch.1) = (key_file, environment);
    }
    call.service.note_launch().await;
    Ok(info)
}
