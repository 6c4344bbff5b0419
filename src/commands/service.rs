//! `service`.

use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use mica_api::types::{Mounted, Status, Stop};
use mica_api::{Error, ErrorKind, Name, Result};
use mica_node::service::systemd;
use serde::Serialize;

use super::control::{restart, start, stop};
use super::{setup, supervise};
use crate::args::ServiceCommand;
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
        ServiceCommand::Setup { limits, copy } => {
            return setup::setup(context, limits.into(), copy).await;
        }
        ServiceCommand::Uninstall => return setup::uninstall(context).await,
        ServiceCommand::Supervise { init_store, command } => {
            return supervise::run(context, init_store, &command).await;
        }
        ServiceCommand::Logs { follow, lines } => return Err(logs(context, follow, lines)),
        ServiceCommand::Mount { name } => {
            let path = format!("disks/{name}/mount/resume");
            let resume = async || context.daemon().await?.post(&path, &()).await;
            let mounted: Mounted = with_retries(BOOT_PATIENCE, resume).await?;
            mounted.notes.iter().for_each(|text| note(text));
            return Ok(());
        }
        ServiceCommand::Unmount { name } => return unmount(context, &name).await,
        ServiceCommand::Start(limits) => Some(start(context, limits.into()).await?),
        ServiceCommand::Restart(limits) => Some(restart(context, limits.into()).await?),
        ServiceCommand::Stop { force } => {
            if let Some((client, _)) = launch::running_or_revived(&context.root).await? {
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
    Err(ErrorKind::NotFound.error(format!(
        "no daemon runs for the state directory {root}. Start one with `mica service start`."
    )))
}

/// Replaces this process with `journalctl` or `tail`, and so returns only if that fails.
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

/// A failure that leaves the disk detached, such as a loss of writes, is final. Another attempt
/// would find nothing to do, and so hide it.
async fn unmount(context: &Context, name: &Name) -> Result<()> {
    let is_detached = |status: Status| status.disks.iter().all(|disk| disk.name != name.as_str());
    let suspend = async || {
        let client = context.daemon().await?;
        match client.post(&format!("disks/{name}/mount/suspend"), &()).await {
            Err(error)
                if error.kind == ErrorKind::Failed
                    && client.get("status").await.is_ok_and(is_detached) =>
            {
                Ok(Err(error))
            }
            outcome => outcome.map(Ok),
        }
    };
    with_retries(MOUNT_PATIENCE, suspend).await?
}

/// Repeats a request that fails. While the store is unavailable, it does so for `store_patience`.
async fn with_retries<T>(
    store_patience: Duration,
    request: impl AsyncFn() -> Result<T>,
) -> Result<T> {
    let began = Instant::now();
    let may_retry = |error: &Error| match error.kind {
        ErrorKind::Unavailable => began.elapsed() < store_patience,
        kind => kind.exit_code() == 1 && began.elapsed() < MOUNT_PATIENCE,
    };
    loop {
        match request().await {
            Err(error) if may_retry(&error) => {
                note(&error.message);
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
            outcome => return outcome,
        }
    }
}
