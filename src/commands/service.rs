//! `service`.

use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use mica_node::api::types::{Frontend, Mounted, Restart, Restarting, ServiceInfo, Status, Stop};
use mica_node::config::Limits;
use mica_node::service::systemd;
use mica_node::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::setup;
use crate::args::ServiceCommand;
use crate::client::Client;
use crate::context::Context;
use crate::launch;
use crate::output::note;

/// How long a mount's unit tries again after a failure, such as the daemon's restarting.
const MOUNT_PATIENCE: Duration = Duration::from_secs(90);
/// How long it waits at boot for the store. When it gives up, the units that are ordered after it
/// start without the mount, and those that require it fail. Logins wait too, so there is a limit.
const BOOT_PATIENCE: Duration = Duration::from_secs(10 * 60);

#[derive(Serialize)]
struct Report {
    running: bool,
    pid: Option<u32>,
}

pub async fn run(context: &Context, command: ServiceCommand) -> Result<()> {
    let pid = match command {
        ServiceCommand::Setup(limits) => return setup::setup(context, limits.into()).await,
        ServiceCommand::Uninstall => return setup::uninstall(context).await,
        ServiceCommand::Logs { follow, lines } => return Err(logs(context, follow, lines)),
        ServiceCommand::Mount { name } => {
            let mounted: Mounted =
                persevere(context, &format!("disks/{name}/mount/resume"), BOOT_PATIENCE).await?;
            mounted.notes.iter().for_each(|text| note(text));
            return Ok(());
        }
        ServiceCommand::Unmount { name } => {
            return persevere(context, &format!("disks/{name}/mount/suspend"), MOUNT_PATIENCE)
                .await;
        }
        ServiceCommand::Start(limits) => Some(start(context, limits.into()).await?),
        ServiceCommand::Restart(limits) => Some(restart(context, limits.into()).await?),
        ServiceCommand::Stop { force } => {
            if let Some((client, _)) = launch::running_or_revived(context).await? {
                stop(context, &client, Stop { force, pause: false }).await?;
            }
            None
        }
        ServiceCommand::Status => Some(status(context).await?),
    };
    report(context, pid)
}

fn report(context: &Context, pid: Option<u32>) -> Result<()> {
    context.output.print(&Report { running: pid.is_some(), pid }, |_| match pid {
        Some(pid) => format!("The daemon is running (pid {pid})."),
        None => "The daemon is stopped.".into(),
    })
}

async fn status(context: &Context) -> Result<u32> {
    if let Some((_, status)) = context.running().await? {
        return Ok(status.pid);
    }
    if context.output.json {
        report(context, None)?;
    }
    let root = context.root.path().display();
    Err(ErrorKind::NotFound
        .error(format!("no daemon runs for the root {root}. Start one with `mica service start`.")))
}

fn check_no_flags(context: &Context, limits: &Limits) -> Result<()> {
    if *limits != Limits::default() && systemd::serves(&context.root) {
        return Err(ErrorKind::Usage
            .error("the system service takes its limits from the config. Give these to `mica service setup`."));
    }
    Ok(())
}

async fn start(context: &Context, limits: Limits) -> Result<u32> {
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
    launch::wait_for_exit(context, last.pid).await?;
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
    launch::wait_for_successor(context, old.pid, pid).await
}

/// Returns only if it fails.
fn logs(context: &Context, follow: bool, lines: u32) -> Error {
    let (log, is_service) = (context.root.daemon_log(), systemd::serves(&context.root));
    let program = if is_service { "journalctl" } else { "tail" };
    let mut command = std::process::Command::new(program);
    command.arg(format!("-n{lines}")).args(follow.then_some("-f"));
    if is_service {
        command.args(["--no-pager", "--unit", systemd::SERVICE, "--unit", "mica-*"]);
    } else if let Err(cause) = std::fs::File::open(&log) {
        return Error::file("read", &log)(cause);
    } else {
        command.arg(log);
    }
    Error::file("run", program.as_ref())(command.exec())
}

/// Repeats a request that fails. While the store is unavailable, it does so for `store_patience`.
async fn persevere<T: DeserializeOwned>(
    context: &Context,
    path: &str,
    store_patience: Duration,
) -> Result<T> {
    let began = Instant::now();
    let may_retry = |error: &Error| match error.kind {
        ErrorKind::Unavailable => began.elapsed() < store_patience,
        kind => kind.exit_code() == 1 && began.elapsed() < MOUNT_PATIENCE,
    };
    loop {
        match async { context.daemon().await?.post(path, &()).await }.await {
            Err(error) if may_retry(&error) => {
                note(&error.message);
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
            outcome => return outcome,
        }
    }
}
