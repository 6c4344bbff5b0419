//! Finding the daemon, starting it in the background, and waiting for it to end.

use std::process::{Child, ExitStatus, Stdio};
use std::time::Duration;

use mica_api::client::{CLI_USER_AGENT, Client};
use mica_api::types::{Launch, ServiceInfo, Status, WithPeers};
use mica_api::{Error, ErrorKind, Result};
use mica_node::config::Config;
use mica_node::keeper;
use mica_node::root::Root;
use mica_node::service::{Invocation, systemd};
use tokio::time::{Instant, sleep};

use crate::output::ERROR_PREFIX;

/// A background daemon exits with this code if another process holds its root. It is `EX_TEMPFAIL`.
pub const EXIT_ROOT_IS_HELD: i32 = 75;
/// If this variable is `false`, a command starts no daemon. In a container, one would die with it.
pub const AUTOSTART: &str = "MICA_AUTOSTART";
const POLL: Duration = Duration::from_millis(3);
/// After a power cut, a daemon checks what is unsynced in its logs before it answers.
const PATIENCE: Duration = Duration::from_secs(300);
/// How long to wait for a daemon that only someone else can start, in case it is restarting.
const FOREIGN_PATIENCE: Duration = Duration::from_secs(7);

/// Returns `None` if no daemon listens.
pub async fn connect(root: &Root) -> Result<Option<(Client, Status)>> {
    let socket = root.socket();
    match tokio::net::UnixStream::connect(&socket).await.map(drop) {
        Ok(()) => Client::connect(socket, CLI_USER_AGENT).await,
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => Err(root.forbidden()),
        Err(_) => Ok(None),
    }
}

pub async fn start(
    root: &Root,
    config: &Config,
    launch: &WithPeers<Launch>,
) -> Result<(Client, Status)> {
    if root.is_foreign() {
        return wait_for_daemon(root, FOREIGN_PATIENCE).await.map_err(|_| {
            let root = root.path().display();
            ErrorKind::Failed.error(format!(
                "no daemon runs for the state directory {root}. Have its owner run `mica service start`."
            ))
        });
    }
    if std::env::var(AUTOSTART).is_ok_and(|value| value.trim().eq_ignore_ascii_case("false")) {
        return wait_for_daemon(root, FOREIGN_PATIENCE).await.map_err(|_| {
            let root = root.path().display();
            ErrorKind::Failed.error(format!(
                "no daemon runs for the state directory {root}, and {AUTOSTART} forbids starting one. Check the container or the service that runs it."
            ))
        });
    }
    // During a shutdown systemd starts nothing, and a paused mount still needs a daemon.
    if systemd::serves(root) && !systemd::is_shutting_down().await {
        systemd::systemctl(&["start", systemd::SERVICE]).await?;
        return wait_for_daemon(root, PATIENCE).await;
    }
    let environment = config.access.environment().clone();
    let invocation = Invocation::new(root, config.store.as_deref(), &launch.base, environment)
        .with_peers(&launch.peers)
        .with_ephemeral_quota(launch.ephemeral_quota);
    start_in_background(root, &invocation).await
}

/// Starts a daemon, and connects to it, or to another that was faster.
pub async fn start_in_background(root: &Root, invocation: &Invocation) -> Result<(Client, Status)> {
    let deadline = Instant::now() + PATIENCE;
    let (mut child, mut log_start) = spawn(root, invocation)?;
    while Instant::now() < deadline {
        if let Some((client, status)) = connect(root).await? {
            if status.pid != child.id() {
                // Another command started a daemon first. Ours is waiting for the root, and would
                // take over if that one stopped soon.
                let _ = child.kill();
            }
            return Ok((client, status));
        }
        if let Ok(Some(exit)) = child.try_wait() {
            if exit.code() != Some(EXIT_ROOT_IS_HELD) {
                return Err(exit_error(root, log_start, exit));
            }
            // Another daemon is still starting, or still stopping.
            (child, log_start) = spawn(root, invocation)?;
        }
        sleep(POLL).await;
    }
    Err(no_answer())
}

/// Connects to the daemon that runs, or to the one that is about to replace one that died.
pub async fn running_or_revived(root: &Root) -> Result<Option<(Client, Status)>> {
    let running = connect(root).await?;
    if running.is_some() || !keeper::may_revive(root) {
        return Ok(running);
    }
    match wait_for_daemon(root, FOREIGN_PATIENCE).await {
        Err(_) if root.is_starting() => wait_for_daemon(root, PATIENCE).await.map(Some),
        Err(_) => connect(root).await,
        Ok(revived) => Ok(Some(revived)),
    }
}

fn no_answer() -> Error {
    ErrorKind::Failed.error("the daemon does not answer. See `mica service logs`.")
}

async fn wait_for_daemon(root: &Root, patience: Duration) -> Result<(Client, Status)> {
    let deadline = Instant::now() + patience;
    while Instant::now() < deadline {
        if let Some(running) = connect(root).await? {
            return Ok(running);
        }
        sleep(POLL).await;
    }
    Err(no_answer())
}

/// Returns the daemon that serves after `old` has handed over to the process `successor`.
pub async fn wait_for_successor(root: &Root, old: u32, successor: u32) -> Result<u32> {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        let (client, status) = wait_for_daemon(root, PATIENCE).await?;
        if status.pid != old {
            return Ok(status.pid);
        }
        let info = client.get::<ServiceInfo>("service").await.ok();
        if let Some(failed) = info.and_then(|it| it.failed_restart).filter(|it| it.pid == successor)
        {
            return Err(failed.error);
        }
        sleep(POLL).await;
    }
    Err(no_answer())
}

/// Returns the daemon, and the offset in the log at which its output begins.
fn spawn(root: &Root, invocation: &Invocation) -> Result<(Child, u64)> {
    root.prepare()?;
    let spawn = || {
        let log = root.open_daemon_log()?;
        let log_start = log.metadata()?.len();
        let mut command = invocation.command(&std::env::current_exe()?);
        // If this command runs within some systemd service, the daemon is not part of that.
        command.env_remove("NOTIFY_SOCKET");
        Ok((command.stdin(Stdio::null()).stderr(log).spawn()?, log_start))
    };
    spawn().map_err(Error::file("start the daemon in", root.path()))
}

/// Recovers the error with which a daemon exited, from its exit code and its log.
fn exit_error(root: &Root, log_start: u64, exit: ExitStatus) -> Error {
    let log = std::fs::read(root.daemon_log()).unwrap_or_default();
    let output = String::from_utf8_lossy(log.get(log_start as usize..).unwrap_or_default());
    let kinds = [ErrorKind::Usage, ErrorKind::NotFound, ErrorKind::Conflict];
    let kind = kinds
        .into_iter()
        .find(|kind| exit.code() == Some(kind.exit_code().into()))
        .unwrap_or(ErrorKind::Failed);
    match output.lines().rev().find_map(|line| line.strip_prefix(ERROR_PREFIX)) {
        Some(message) => kind.error(message),
        None => kind.error(format!("the daemon ended with {exit}. See `mica service logs`.")),
    }
}

/// Returns once the daemon `pid` has released the root.
pub async fn wait_for_exit(root: &Root, pid: u32) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while root.try_lock()?.is_none()
        && connect(root).await?.is_none_or(|(_, status)| status.pid == pid)
    {
        if Instant::now() > deadline {
            return Err(ErrorKind::Failed
                .error(format!("the daemon (pid {pid}) does not stop. See `mica service logs`.")));
        }
        sleep(POLL).await;
    }
    Ok(())
}
