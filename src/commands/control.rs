//! Starting, stopping and restarting the daemon.

use mica_api::client::Client;
use mica_api::types::{Frontend, Restart, Restarting, ServiceInfo, Status, Stop, WithPeers};
use mica_api::{Error, ErrorKind, Result};
use mica_node::service::systemd;

use crate::args::Flags;
use crate::context::Context;
use crate::launch;
use crate::output::note;

fn check_no_flags(context: &Context, flags: &Flags) -> Result<()> {
    if *flags != Flags::default() && systemd::serves(&context.root) {
        return Err(ErrorKind::Usage
            .error("the system service takes its limits from the config. Give these to `mica service setup`."));
    }
    Ok(())
}

pub async fn start(context: &Context, flags: Flags) -> Result<u32> {
    check_no_flags(context, &flags)?;
    let client = context.daemon_with(flags.clone()).await?;
    if !runs_with(&client, &flags).await? {
        return Err(ErrorKind::Conflict
            .error("the daemon runs with other limits. Give these to `mica service restart`."));
    }
    Ok(client.get::<Status>("status").await?.pid)
}

async fn runs_with(client: &Client, flags: &Flags) -> Result<bool> {
    let WithPeers { base, peers, ephemeral_quota } =
        client.get::<WithPeers<ServiceInfo>>("service").await?;
    let limits = base.launch.limits;
    Ok(flags.base.clone().or(limits.clone()) == limits
        && flags.peers.clone().or(peers.clone()) == peers
        && flags.ephemeral_quota.or(ephemeral_quota) == ephemeral_quota)
}

pub async fn stop(context: &Context, client: &Client, request: Stop) -> Result<()> {
    let last: Status = client.post("service/stop", &request).await?;
    launch::wait_for_exit(&context.root, last.pid).await?;
    let devices = last.disks.iter().filter(|disk| disk.frontend != Some(Frontend::Nbd));
    for path in
        devices.filter_map(|disk| disk.path.as_ref()).filter(|it| it.exists() && !request.pause)
    {
        note(&format!("{} is in use, and pauses until `mica service start`.", path.display()));
    }
    Ok(())
}

pub async fn restart(context: &Context, flags: Flags) -> Result<u32> {
    check_no_flags(context, &flags)?;
    let (client, old) = match context.running().await? {
        Some(running) => running,
        None => {
            let client = context.daemon_with(flags.clone()).await?;
            let status: Status = client.get("status").await?;
            if runs_with(&client, &flags).await? {
                return Ok(status.pid);
            }
            // Another daemon was already on its way up.
            (client, status)
        }
    };
    let WithPeers { base: launch, peers, ephemeral_quota } = context.launch(flags.clone());
    let base = match systemd::installed_program().filter(|_| systemd::serves(&context.root)) {
        // The service is what its unit and its config say, whoever restarts it.
        Some(program) => Restart {
            program,
            store: None,
            launch: Default::default(),
            environment: Default::default(),
        },
        None => Restart {
            program: std::env::current_exe().map_err(Error::file("find", "mica".as_ref()))?,
            store: context.config.store.clone(),
            launch,
            environment: context.config.access.environment().clone(),
        },
    };
    let request = WithPeers { base, peers, ephemeral_quota };
    let pid = replace(context, client, old.pid, &request).await?;
    if request.peers == Default::default() && ephemeral_quota.is_none() {
        return Ok(pid);
    }
    match context.running().await? {
        // A daemon of release 1 passes none of the newer settings on to its successor.
        Some((client, _)) if !runs_with(&client, &flags).await? => {
            replace(context, client, pid, &request).await
        }
        _ => Ok(pid),
    }
}

/// Returns the process of the daemon that replaces the one with the process id `old`.
pub async fn replace(
    context: &Context,
    client: Client,
    old: u32,
    request: &WithPeers<Restart>,
) -> Result<u32> {
    let Restarting { pid } = client.post("service/restart", request).await?;
    drop(client);
    launch::wait_for_successor(&context.root, old, pid).await
}
