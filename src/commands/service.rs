//! `service` and `daemon`.

use mica_node::access::{Options, read_key_file};
use mica_node::api::types::{Launch, Status, Stop, StoreInfo, UseStore};
use mica_node::config::Limits;
use mica_node::{ErrorKind, Result};
use serde::Serialize;

use crate::args::ServiceCommand;
use crate::client::Client;
use crate::context::Context;
use crate::launch;

#[derive(Serialize)]
struct Report {
    running: bool,
    pid: Option<u32>,
}

pub async fn daemon(context: Context, limits: Limits, background: bool) -> Result<()> {
    if background {
        // So that closing the terminal, or a Ctrl-C in it, does not reach the disks.
        let _ = rustix::process::setsid();
    }
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    // After a panic the state in memory is unknown, while the logs on the SSD can always be resumed.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let launch = context.launch(limits);
    mica_node::daemon::run(context.root, context.config, launch, background).await
}

pub async fn run(context: &Context, command: ServiceCommand) -> Result<()> {
    let running = context.running().await?;
    let pid = match (command, running) {
        (ServiceCommand::Start(limits), Some((client, status))) => {
            let now = client.get::<Launch>("service").await?.limits;
            if Limits::from(limits).or(now.clone()) != now {
                return Err(ErrorKind::Conflict.error(
                    "the daemon runs with other limits. Give these to `mica service restart`.",
                ));
            }
            context.daemon().await.map(|_| Some(status.pid))?
        }
        (ServiceCommand::Start(limits) | ServiceCommand::Restart(limits), None) => {
            Some(context.daemon_with(limits.into()).await?.get::<Status>("status").await?.pid)
        }
        (ServiceCommand::Restart(limits), Some((client, status))) => {
            Some(restart(context, &client, &status, limits.into()).await?)
        }
        (ServiceCommand::Stop { force }, Some((client, _))) => {
            stop(context, &client, force).await.map(|()| None)?
        }
        (ServiceCommand::Stop { .. }, None) => None,
        (ServiceCommand::Status, Some((_, status))) => Some(status.pid),
        (ServiceCommand::Status, None) => {
            if context.output.json {
                report(context, None)?;
            }
            let root = context.root.path().display();
            return Err(ErrorKind::NotFound.error(format!(
                "no daemon runs for the root {root}. Start one with `mica service start`."
            )));
        }
    };
    report(context, pid)
}

fn report(context: &Context, pid: Option<u32>) -> Result<()> {
    context.output.print(&Report { running: pid.is_some(), pid }, |_| match pid {
        Some(pid) => format!("The daemon is running (pid {pid})."),
        None => "The daemon is stopped.".into(),
    })
}

async fn stop(context: &Context, client: &Client, force: bool) -> Result<()> {
    let last: Status = client.post("service/stop", &Stop { force }).await?;
    launch::wait_for_exit(context, last.pid).await
}

/// The new daemon keeps the old one's flags and credentials, unless it is given others.
async fn restart(context: &Context, client: &Client, old: &Status, limits: Limits) -> Result<u32> {
    let before: Launch = client.get("service").await?;
    let launch = Launch {
        config: context.config_path.clone().or(before.config),
        key_file: context.key_path.clone().or(before.key_file),
        limits: limits.or(before.limits),
    };
    // What would keep the new daemon from starting is found while the old one still serves.
    launch.config.as_deref().map(mica_node::config::Config::load).transpose()?;
    if let Some(path) = launch.key_file.as_deref() {
        let options = Options::with_key(read_key_file(path)?);
        client.put::<StoreInfo>("store", &UseStore { store: old.store.clone(), options }).await?;
    }
    context.daemon().await?;
    let environment = launch::store_environment(old.pid);
    stop(context, client, true).await?;
    Ok(launch::start(context, &launch, environment).await?.1.pid)
}
