//! Running a job in a child process, and getting its answer.
//!
//! A thread that waits for a block device cannot be killed. If the daemon waited for one of its own
//! devices and then died, that thread would keep its lock on the root, and so keep out the next
//! daemon, which is the only one that could answer the device.

use std::io::{self, Read, Write};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::programs::{OWN_PROGRAM, own_command};
use crate::{ErrorKind, Result};

/// Starts `mica helper` with the job, and returns its answer. The helper may still be running.
pub async fn start<T: DeserializeOwned>(job: &impl Serialize, input: Stdio) -> Result<(T, Child)> {
    let ask = async {
        let mut command = Command::from(own_command(OWN_PROGRAM.as_ref()));
        command.args(["helper", &std::process::id().to_string(), &serde_json::to_string(job)?]);
        let mut child = command.process_group(0).stdin(input).stdout(Stdio::piped()).spawn()?;
        // This closes the daemon's copy of `input`.
        drop(command);
        let mut line = String::new();
        if let Some(output) = child.stdout.take() {
            BufReader::new(output).read_line(&mut line).await?;
        }
        Ok::<_, io::Error>((serde_json::from_str::<Result<T>>(&line)?, child))
    };
    let (answer, child) = ask.await.map_err(|cause| {
        ErrorKind::Failed.error(format!("the daemon's helper failed: {cause}. Try again."))
    })?;
    Ok((answer?, child))
}

/// Has the kernel kill this helper when the daemon dies.
pub fn die_with_parent() {
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
}

pub fn is_child_of(parent: i32) -> bool {
    getppid().is_some_and(|pid| pid.as_raw_nonzero().get() == parent)
}

/// Sends the daemon the answer that [`start`] waits for.
pub fn answer<T: Serialize>(outcome: Result<T>) {
    let _ = writeln!(io::stdout(), "{}", serde_json::to_string(&outcome).unwrap_or_default());
}

/// Acquires something, answers, and holds it until standard input ends or `longest` has passed.
/// The usual signals are ignored meanwhile, so that its destructor always runs.
pub fn hold<T>(longest: Duration, acquire: impl FnOnce() -> Result<T>) {
    use tokio::signal::unix::{SignalKind, signal};
    let _ignored =
        [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(signal);
    let _held = match acquire() {
        Ok(held) => held,
        Err(error) => return answer::<()>(Err(error)),
    };
    answer(Ok(()));
    let (ended, end) = std::sync::mpsc::channel();
    std::thread::spawn(move || ended.send(io::stdin().read(&mut [0])));
    let _ = end.recv_timeout(longest);
}
