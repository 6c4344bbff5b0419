//! `service supervise`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;

use mica_api::types::{Launch, ServiceInfo, Stop, WithPeers};
use mica_api::{Error, ErrorKind, Result};
use mica_node::service::Invocation;
use mica_node::service::supervisor::Supervisor;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use super::control;
use crate::context::Context;
use crate::launch;
use crate::output::note;

const POLL: Duration = Duration::from_secs(1);

pub async fn run(context: &Context, init_store: bool, command: &[OsString]) -> Result<()> {
    let supervisor = Supervisor::enter(&context.root, global_variables(context))?;
    let mut log = LogFollower::at_end(context.root.daemon_log());
    let serve = async {
        // A node that has data must start even while the store is down.
        if init_store && supervisor.is_idle() {
            let config = &context.config;
            mica_node::init_store(&context.root, config.store.as_deref(), config.access.clone())
                .await?;
        }
        take_over(context, &supervisor).await?;
        tokio::select! {
            ended = run_command(context, command) => ended,
            error = keep_daemon_running(context, &supervisor) => Err(error),
        }
    };
    let outcome = tokio::select! {
        outcome = serve => outcome,
        never = log.follow() => match never {},
    };
    // So nothing is left on a host from which mica is removed. The daemon refuses if it has a disk by now.
    if matches!(outcome, Ok(None))
        && supervisor.is_idle()
        && let Ok(Some((client, status))) = context.running().await
        && supervisor.owns(status.pid)
        && let Err(error) =
            control::stop(context, &client, Stop { force: false, pause: false }).await
    {
        note(&format!("The daemon goes on: {error}"));
    }
    log.copy_new();
    match outcome? {
        Some(exit) => {
            std::process::exit(exit.code().or(exit.signal().map(|it| 128 + it)).unwrap_or(1))
        }
        None => Ok(()),
    }
}

/// The global flags as variables, for the daemon and the command.
fn global_variables(context: &Context) -> BTreeMap<String, String> {
    let text = |path: &Path| path.display().to_string();
    let variables = [
        ("MICA_ROOT", Some(text(context.root.path()))),
        ("MICA_STORE", context.config.store.clone()),
        ("MICA_CONFIG", context.config_path.as_deref().map(text)),
        ("MICA_KEY_FILE", context.key_path.as_deref().map(text)),
        (launch::AUTOSTART, Some("false".into())),
    ];
    variables.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
}

/// Returns once this container's daemon serves. If that cannot start, the previous one goes on.
async fn take_over(context: &Context, supervisor: &Supervisor) -> Result<()> {
    let root = &context.root;
    let (client, status) = match launch::running_or_revived(root).await? {
        Some(running) => running,
        None => {
            let invocation =
                Invocation::new(root, None, &Launch::default(), supervisor.variables());
            launch::start_in_background(root, &invocation).await?
        }
    };
    if supervisor.owns(status.pid) {
        return Ok(());
    }
    let foreign = || {
        ErrorKind::Conflict.error(format!(
            "the host runs a daemon of its own for the state directory {}. Stop that, or use another --root.",
            root.path().display()
        ))
    };
    if client.get::<ServiceInfo>("service").await?.supervised {
        return Err(foreign());
    }
    let request =
        WithPeers { base: supervisor.restart(), peers: Default::default(), ephemeral_quota: None };
    let pid = control::replace(context, client, status.pid, &request).await?;
    // A daemon of release 1 only restarts itself.
    if supervisor.owns(pid) { Ok(()) } else { Err(foreign()) }
}

/// A keeper starts a daemon only if it holds descriptors. This starts one in the other cases.
async fn keep_daemon_running(context: &Context, supervisor: &Supervisor) -> Error {
    loop {
        sleep(POLL).await;
        if tokio::net::UnixStream::connect(context.root.socket()).await.is_err()
            && !context.root.is_starting()
            && let Err(error) = take_over(context, supervisor).await
        {
            return error;
        }
    }
}

/// Returns how the command ended, or `None` if it ended because this process was told to stop.
async fn run_command(context: &Context, command: &[OsString]) -> Result<Option<ExitStatus>> {
    let (program, arguments) = command
        .split_first()
        .ok_or_else(|| ErrorKind::Usage.error("give a command after `--`."))?;
    let run = async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut command = Command::new(program);
        let mut child =
            command.args(arguments).envs(global_variables(context)).kill_on_drop(true).spawn()?;
        tokio::select! {
            exit = child.wait() => return exit.map(Some),
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            let _ = kill_process(pid, Signal::TERM);
        }
        child.wait().await.map(|_| None)
    };
    run.await.map_err(Error::file("run", program.as_ref()))
}

/// Copies the daemon's log to standard error, where the container's runtime collects it.
struct LogFollower {
    path: PathBuf,
    copied_bytes: u64,
}

impl LogFollower {
    fn at_end(path: PathBuf) -> Self {
        Self { copied_bytes: path.metadata().map_or(0, |log| log.len()), path }
    }

    async fn follow(&mut self) -> std::convert::Infallible {
        loop {
            sleep(POLL).await;
            self.copy_new();
        }
    }

    fn copy_new(&mut self) {
        let Ok(mut log) = File::open(&self.path) else { return };
        // A log that has shrunk is a new file.
        if log.metadata().is_ok_and(|log| log.len() < self.copied_bytes) {
            self.copied_bytes = 0;
        }
        if log.seek(SeekFrom::Start(self.copied_bytes)).is_ok() {
            self.copied_bytes += std::io::copy(&mut log, &mut std::io::stderr()).unwrap_or(0);
        }
    }
}
