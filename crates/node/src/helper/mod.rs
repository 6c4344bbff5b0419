//! Work on the node's own devices, done by a child process.
//!
//! A thread that waits for such a device cannot be killed. In the daemon, it would keep the dead
//! process and its lock on the root alive, and so keep out the one daemon that could answer.

mod devices;
mod mounting;
pub(crate) mod mountpoint;
mod nodes;

use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

pub(crate) use devices::clear_loop;
pub(crate) use mounting::Mounting;
use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::mount::table::Entry;
use crate::service::{OWN_PROGRAM, own_command};
use crate::{Error, ErrorKind, Result};

/// A filesystem is thawed after this long, whatever the daemon does.
const LONGEST_FREEZE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub(crate) enum Job {
    /// Puts a loop device on the file `label` of the FUSE mount that is its standard input, and
    /// returns the device's name.
    AddLoop {
        label: String,
        read_only: bool,
        sector_bytes: u32,
    },
    GrowLoop {
        path: PathBuf,
    },
    ClearLoop(String),
    FlushDevice(PathBuf),
    /// Flushes a device that is not in use and takes `path` away. A loop device is freed.
    Release {
        path: PathBuf,
        loop_name: Option<String>,
    },
    /// Removes the node's devices, but for those with these names.
    Sweep {
        node: String,
        spared: Vec<String>,
    },
    /// Returns the real path of a device node that is yet to be made.
    InspectNode(PathBuf),
    /// For the device with this number, as is the next.
    MakeNode(crate::mknod::Wanted, u64),
    RemoveNode(PathBuf, u64),
    /// Returns the folder that containers get of the filesystem which is mounted there. A new one has this owner.
    VolumeFolder(PathBuf, Option<(u32, u32)>),
    /// Returns the real path of a folder that may become a mount point.
    Inspect(mountpoint::Wanted),
    /// Returns whether the bare mount point refuses writes.
    Mount(Mounting),
    Unmount(Entry),
    /// Lets a bare mount point take writes again.
    Unguard(PathBuf),
    SetOwner(Entry, (u32, u32)),
    /// It takes the mounts of one filesystem, as does the next.
    Flush(Vec<Entry>),
    /// Answers once the filesystem is frozen, and thaws it when standard input ends.
    Freeze(Vec<Entry>),
}

impl Job {
    pub async fn run<T: DeserializeOwned>(self) -> Result<T> {
        self.run_with(Stdio::null()).await
    }

    pub async fn run_with<T: DeserializeOwned>(self, input: Stdio) -> Result<T> {
        let (answer, mut child) = self.start(input).await?;
        // It may have a device open until it is gone.
        let _ = child.wait().await;
        Ok(answer)
    }

    /// Returns with the answer, while the helper may still run.
    pub async fn start<T: DeserializeOwned>(self, input: Stdio) -> Result<(T, Child)> {
        let ask = async {
            let mut command = Command::from(own_command(OWN_PROGRAM.as_ref()));
            command.args([
                "helper",
                &std::process::id().to_string(),
                &serde_json::to_string(&self)?,
            ]);
            let mut child = command.process_group(0).stdin(input).stdout(Stdio::piped()).spawn()?;
            drop(command);
            let mut line = String::new();
            if let Some(output) = child.stdout.take() {
                BufReader::new(output).read_line(&mut line).await?;
            }
            Ok::<_, std::io::Error>((serde_json::from_str::<Result<T>>(&line)?, child))
        };
        let (answer, child) = ask.await.map_err(|cause| {
            ErrorKind::Failed.error(format!("the daemon's helper failed: {cause}. Try again."))
        })?;
        Ok((answer?, child))
    }

    fn work(self) -> Result<Value> {
        fn value<T: Serialize>(outcome: Result<T>) -> Result<Value> {
            outcome.map(|it| serde_json::to_value(it).unwrap_or_default())
        }
        match self {
            Self::AddLoop { label, read_only, sector_bytes } => {
                value(devices::add_loop(&label, read_only, sector_bytes))
            }
            Self::GrowLoop { path } => value(devices::grow_loop(&path)),
            Self::ClearLoop(name) => {
                value(clear_loop(&name).map_err(Error::file("free", name.as_ref())))
            }
            Self::FlushDevice(path) => value(devices::flush(&path)),
            Self::Release { path, loop_name } => {
                value(devices::release(&path, loop_name.as_deref()))
            }
            Self::Sweep { node, spared } => {
                crate::device::sweep(&node, &spared);
                Ok(Value::Null)
            }
            Self::InspectNode(path) => value(nodes::inspect(&path)),
            Self::MakeNode(wanted, number) => value(nodes::make(&wanted, number)),
            Self::RemoveNode(path, number) => value(nodes::remove(&path, number)),
            Self::VolumeFolder(top, owner) => {
                value(crate::volume::folder_in(&top, owner).map_err(Error::file("prepare", &top)))
            }
            Self::Inspect(wanted) => value(wanted.inspect()),
            Self::Mount(mounting) => value(mounting.mount()),
            Self::Unmount(entry) => value(mounting::unmount(&entry)),
            Self::Unguard(dir) => value(mountpoint::unguard(&dir)),
            Self::SetOwner(entry, owner) => value(mounting::set_owner(entry, owner)),
            Self::Flush(entries) => value(mounting::flush(&entries)),
            Self::Freeze(entries) => value(freeze(&entries)),
        }
    }
}

/// The helper's `main`, for the daemon `parent`.
pub fn run(parent: i32, job: &str) -> Result<()> {
    let job: Job = serde_json::from_str(job).map_err(|error| ErrorKind::Usage.error(error))?;
    // The next daemon takes stock of the devices, and nothing may change them behind its back.
    if !matches!(job, Job::Freeze(_)) {
        let _ = set_parent_process_death_signal(Some(Signal::KILL));
    }
    if getppid().is_some_and(|pid| pid.as_raw_nonzero().get() == parent) {
        answer(&job.work());
    }
    Ok(())
}

fn answer(outcome: &Result<Value>) {
    let _ = writeln!(std::io::stdout(), "{}", serde_json::to_string(outcome).unwrap_or_default());
}

fn freeze(entries: &[Entry]) -> Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    // Once these are handled, they no longer end the process.
    let _handled =
        [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(signal);
    let frozen = mounting::Frozen::new(entries).map_err(mounting::blame("freeze", entries))?;
    answer(&Ok(Value::Null));
    let (ended, end) = std::sync::mpsc::channel();
    std::thread::spawn(move || ended.send(std::io::stdin().read(&mut [0])));
    let _ = end.recv_timeout(LONGEST_FREEZE);
    drop(frozen);
    Ok(())
}

/// An ioctl without an argument.
fn control(file: &impl std::os::fd::AsRawFd, request: u32) -> std::io::Result<i32> {
    // SAFETY: the callers' requests take no argument, so the kernel touches no memory of ours.
    #[expect(unsafe_code)]
    let result = unsafe { libc::ioctl(file.as_raw_fd(), request as _, 0) };
    if result < 0 { Err(std::io::Error::last_os_error()) } else { Ok(result) }
}
