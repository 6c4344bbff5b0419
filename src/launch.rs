//! Starting the daemon in the background, and waiting for it to end.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use mica_node::access::VARIABLE_PREFIXES;
use mica_node::api::types::{Launch, Status};
use mica_node::root::Root;
use mica_node::units::format_time;
use mica_node::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep};

use crate::ERROR_PREFIX;
use crate::client::Client;
use crate::context::Context;

const POLL: Duration = Duration::from_millis(3);
/// After a power cut, a daemon checks what is unsynced in its logs before it answers.
const PATIENCE: Duration = Duration::from_secs(300);
const MAX_LOG_BYTES: u64 = 16 << 20;

/// `environment` fills in for variables that this process lacks.
pub async fn start(
    context: &Context,
    launch: &Launch,
    environment: Vec<(OsString, OsString)>,
) -> Result<(Client, Status)> {
    let deadline = Instant::now() + PATIENCE;
    let (mut child, mut log_start) = spawn(context, launch, &environment)?;
    while Instant::now() < deadline {
        if let Some((client, status)) = context.running().await? {
            if status.pid != child.id() {
                // Another command was quicker. Left alone, ours would take over if that one stopped soon.
                let _ = child.kill();
            }
            return Ok((client, status));
        }
        if let Ok(Some(exit)) = child.try_wait() {
            let error = last_words(&context.root, log_start, exit);
            if error.kind != ErrorKind::Conflict
                || !error.message.starts_with("a daemon already runs")
            {
                return Err(error);
            }
            // That one is still starting, or still stopping.
            (child, log_start) = spawn(context, launch, &environment)?;
        }
        sleep(POLL).await;
    }
    Err(ErrorKind::Failed
        .error(format!("the daemon does not answer. See {}.", context.root.daemon_log().display())))
}

/// The child, and where its words begin in the log. Secrets travel in the environment only.
fn spawn(
    context: &Context,
    launch: &Launch,
    environment: &[(OsString, OsString)],
) -> Result<(Child, u64)> {
    let root = &context.root;
    root.prepare()?;
    let path = root.daemon_log();
    if fs::metadata(&path).is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
        let _ = fs::rename(&path, path.with_extension("log.1"));
    }
    let spawn = || {
        let log = File::options().create(true).append(true).mode(0o600).open(&path)?;
        let log_start = log.metadata()?.len();
        let limits = &launch.limits;
        let flags: [(&str, Option<OsString>); 8] = [
            ("--root", Some(root.path().into())),
            ("--store", context.config.store.clone().map(Into::into)),
            ("--config", launch.config.clone().map(Into::into)),
            ("--key-file", launch.key_file.clone().map(Into::into)),
            ("--cache-size", limits.cache_size.map(|bytes| bytes.to_string().into())),
            ("--cache-dir", limits.cache_dir.clone().map(Into::into)),
            ("--log-limit", limits.log_limit.map(|bytes| bytes.to_string().into())),
            (
                "--checkpoint-interval",
                limits.checkpoint_interval.map(|time| format_time(time).into()),
            ),
        ];
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["daemon", "--background"]);
        command.args(
            flags.into_iter().filter_map(|(flag, value)| Some([flag.into(), value?])).flatten(),
        );
        command
            .envs(environment.iter().filter(|(name, _)| std::env::var_os(name).is_none()).cloned());
        Ok((command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn()?, log_start))
    };
    spawn().map_err(Error::file("start the daemon in", root.path()))
}

/// The error with which a daemon exited.
fn last_words(root: &Root, log_start: u64, exit: ExitStatus) -> Error {
    let log = fs::read(root.daemon_log()).unwrap_or_default();
    let words = String::from_utf8_lossy(log.get(log_start as usize..).unwrap_or_default());
    let kinds = [ErrorKind::Usage, ErrorKind::NotFound, ErrorKind::Conflict];
    let kind = kinds
        .into_iter()
        .find(|kind| exit.code() == Some(kind.exit_code().into()))
        .unwrap_or(ErrorKind::Failed);
    match words.lines().rev().find_map(|line| line.strip_prefix(ERROR_PREFIX)) {
        Some(message) => kind.error(message),
        None => kind
            .error(format!("the daemon ended with {exit}. See {}.", root.daemon_log().display())),
    }
}

/// The store's credentials and settings that the daemon `pid` has in its environment, unless this
/// process brings credentials of its own.
pub fn store_environment(pid: u32) -> Vec<(OsString, OsString)> {
    let brings_own =
        ["AWS_ACCESS_KEY_ID", "AWS_PROFILE"].iter().any(|name| std::env::var_os(name).is_some());
    let bytes = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let pairs = bytes
        .split(|&byte| byte == 0)
        .filter_map(|pair| Some(pair.split_at(pair.iter().position(|&byte| byte == b'=')?)));
    let ours = pairs.filter(|(name, _)| {
        !brings_own && VARIABLE_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
    });
    ours.map(|(name, value)| {
        (OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into())
    })
    .collect()
}

/// Returns once the daemon `pid` has let go of the root.
pub async fn wait_for_exit(context: &Context, pid: u32) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while context.root.try_lock()?.is_none()
        && context.running().await?.is_none_or(|(_, status)| status.pid == pid)
    {
        if Instant::now() > deadline {
            return Err(ErrorKind::Failed.error(format!(
                "the daemon (pid {pid}) does not stop. See {}.",
                context.root.daemon_log().display()
            )));
        }
        sleep(POLL).await;
    }
    Ok(())
}
