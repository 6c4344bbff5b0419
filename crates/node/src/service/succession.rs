//! Replacing a running daemon, so that a successor which fails leaves the old one serving.
//!
//! 1. The old daemon starts the new program, which checks all that it can beside it, and reports.
//! 2. The old one leaves its descriptors with the keeper, and executes itself as a stand-by. That
//!    ends its threads and frees the root, and keeps its process id.
//! 3. The successor takes the root, and reports again. If it serves, the stand-by exits. Otherwise
//!    the stand-by becomes the daemon once more.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;

use mica_api::types::FailedRestart;
use mica_api::{Error, ErrorKind, Result};
use mica_linux::programs::OWN_PROGRAM;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::invocation::Invocation;
use super::systemd;
use crate::root::Root;

const CHECK_PATIENCE: Duration = Duration::from_secs(60);
const START_PATIENCE: Duration = Duration::from_secs(180);

/// A new daemon that waits for the root.
pub(crate) struct Successor {
    child: Child,
    line: UnixStream,
}

/// Reads one byte at a time, because the next report is for another process and must stay unread.
fn read_report(mut line: &UnixStream, patience: Duration) -> io::Result<Result<()>> {
    line.set_read_timeout(Some(patience))?;
    let (mut bytes, mut byte) = (Vec::new(), [0]);
    while byte != *b"\n" {
        line.read_exact(&mut byte)?;
        bytes.push(byte[0]);
    }
    Ok(serde_json::from_slice(&bytes)?)
}

fn no_report(cause: io::Error) -> Error {
    ErrorKind::Failed.error(match cause.kind() {
        io::ErrorKind::WouldBlock => "it does not answer.",
        _ => "it ended at once. See `mica service logs`.",
    })
}

fn still_serving(error: Error) -> Error {
    error.kind.error(format!("the old daemon goes on, because the new one cannot start: {error}"))
}

impl Successor {
    /// Starts the new daemon, and waits for the outcome of its checks.
    pub fn start(root: &Root, program: &Path, invocation: &Invocation) -> Result<Self> {
        let spawn = || {
            let (line, theirs) = UnixStream::pair()?;
            let log = if systemd::is_parent() {
                Stdio::inherit()
            } else {
                root.open_daemon_log()?.into()
            };
            let mut command = invocation.command(program);
            let child =
                command.arg("--succeed").stdin(OwnedFd::from(theirs)).stderr(log).spawn()?;
            Ok(Self { child, line })
        };
        let mut successor = spawn().map_err(Error::file("run", program)).map_err(still_serving)?;
        match read_report(&successor.line, CHECK_PATIENCE)
            .unwrap_or_else(|cause| Err(no_report(cause)))
        {
            Ok(()) => Ok(successor),
            Err(error) => {
                let _ = (successor.child.kill(), successor.child.wait());
                Err(still_serving(error))
            }
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Frees the root. It returns only if this process cannot become the stand-by, and has to exit.
    pub fn hand_over(mut self, own: &Invocation) -> Error {
        let _ = self.line.write_all(b"\n");
        let mut command = own.command(OWN_PROGRAM.as_ref());
        command.arg(format!("--stand-by={}", self.pid())).stdin(OwnedFd::from(self.line));
        ErrorKind::Failed.error(format!("cannot stand by for the new daemon: {}.", command.exec()))
    }
}

/// The socket between an old daemon and its successor. Each inherits it as standard input.
pub struct Line(UnixStream);

impl Line {
    pub fn inherited() -> Result<Self> {
        let line = io::stdin().as_fd().try_clone_to_owned();
        line.map(|line| Self(line.into())).map_err(|cause| ErrorKind::Usage.error(cause))
    }

    pub fn report(&self, outcome: Result<(), &Error>) {
        let _ = writeln!(&self.0, "{}", serde_json::to_string(&outcome).unwrap_or_default());
    }

    /// Reports that the checks have passed, and waits until the old daemon hands over or dies.
    pub(crate) fn await_handover(&self) {
        self.report(Ok(()));
        let _ = (&self.0).read(&mut [0]);
    }

    /// Waits, in the stand-by, until the successor serves. If it fails instead, this kills it and
    /// returns why.
    pub fn await_successor(self, pid: u32) -> Option<FailedRestart> {
        let error = read_report(&self.0, START_PATIENCE)
            .unwrap_or_else(|cause| Err(no_report(cause)))
            .err()?;
        if let Some(child) = Pid::from_raw(pid as i32) {
            let _ = (kill_process(child, Signal::KILL), waitpid(Some(child), WaitOptions::empty()));
        }
        Some(FailedRestart { pid, error: still_serving(error) })
    }
}
