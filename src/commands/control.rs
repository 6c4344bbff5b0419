//! Starting, stopping and restarting the daemon.

use mica_api::client::Client;
use mica_api::types::{Frontend, Limits, Restart, Restarting, ServiceInfo, Status, Stop};
use mica_api::{Error, ErrorKind, Result};
use mica_node::service::systemd;

use crate::context::Context;
use crate::launch;
use crate::output::note;

fn check_no_flags(context: &Context, limits: &Limits) -> Result<()> {
    if *limits != Limits::default() && systemd::serves(&context.root) {
        return Err(ErrorKind::Usage
            .error("the system service takes its limits from the config. Give these to `mica service setup`."));
    }
    Ok(())
}

pub async fn start(context: &Context, limits: Limits) -> Result<u32> {
    check_no_flags(context, &limits)?;
    let client = context.daemon_with(limits.clone()).await?;
    if !runs_with(&client, &limits).await? {
        return Err(ErrorKind::Conflict
            .error("the daemon runs with other limits. Give these to `mica service restart`."));
    }
    Ok(client.get::<Status>("status").await?.pid)
}

async fn runs_with(client: &Client, limits: &Limits) -> Result<bool> {
    let now = client.get::<ServiceInfo>("service").await?.launch.limits;
    Ok(limits.clone().or(now.clone()) == now)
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

pub async fn restart(context: &Context, limits: Limits) -> Result<u32> {
    check_no_flags(context, &limits)?;
    let (client, old) = match context.running().await? {
        Some(running) => running,
        None => {
            let client = context.daemon_with(limits.clone()).await?;
            let status: Status = client.get("status").await?;
            if runs_with(&client, &limits).await? {
                return Ok(status.pid);
            }
            // Another daemon was already on its way up.
            (client, status)
        }
    };
    let request = match systemd::installed_program().filter(|_| systemd::serves(&context.root)) {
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
            launch: context.launch(limits),
            environment: context.config.access.environment().clone(),
        },
    };
    let Restarting { pid } = client.post("service/restart", &request).await?;
    drop(client);
    launch::wait_for_successor(&context.root, old.pid, pid).await
}
