//! Running a daemon from a container, so that the daemon outlives it.
//!
//! The container's first process, the supervisor, moves into a copy of the image. It leaves a file
//! there that says how to start a daemon. A process that is started as a daemon with [`VARIABLE`]
//! set then joins the supervisor's mounts and a cgroup of the host, and executes what the file says.
//!
//! In an upgrade the old daemon starts that process from its own program, because the new one may
//! not run with the old image's libraries. So the variable and the file must stay compatible.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use mica_api::types::{Launch, Restart};
use mica_api::{Error, ErrorKind, Result};
use mica_linux::container::{self, RootCopy, host_path};
use mica_linux::programs::{OWN_PROGRAM, own_command};
use serde::{Deserialize, Serialize};

use super::systemd::UDEV_RULES;
use crate::root::Root;

/// It holds the supervisor's process id.
const VARIABLE: &str = "MICA_SUPERVISOR";
const DAEMON_FILE: &str = "/.mica-daemon.json";
const CGROUP: &str = "mica";
const MACHINE_ID: &str = "/etc/machine-id";

/// How to start the daemon. Nothing is inherited from the previous one, so a setting or a
/// credential that was taken from the container is gone from the daemon too.
#[derive(Serialize, Deserialize)]
struct Daemon {
    program: PathBuf,
    arguments: Vec<String>,
    environment: BTreeMap<String, String>,
}

/// This process, once it has moved into a copy of its container's image.
pub struct Supervisor {
    root: Root,
}

impl Supervisor {
    /// The daemon gets this process's environment, and `variables`. The caller must have only one thread.
    pub fn enter(root: &Root, variables: BTreeMap<String, String>) -> Result<Self> {
        container::check()?;
        let program = std::env::current_exe().map_err(Error::file("find", "mica".as_ref()))?;
        let inherited = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        // A scheduler sets a variable to nothing where it has no value, as for a node without a zone.
        let environment = inherited.chain(variables).filter(|(_, it)| !it.is_empty()).collect();
        let arguments = ["daemon", "--background"].map(String::from).into();
        let daemon =
            serde_json::to_vec(&Daemon { program, arguments, environment }).map_err(|cause| {
                ErrorKind::Failed.error(format!("cannot record the settings: {cause}."))
            })?;

        let copy = RootCopy::new()?;
        let existing = root.path().ancestors().find_map(|path| path.canonicalize().ok());
        if !existing.is_some_and(|path| copy.is_on_mount(&path)) {
            return Err(ErrorKind::Usage.error(format!(
                "the state directory {} would be lost with the container. Mount a directory of the host there.",
                root.path().display()
            )));
        }
        copy.add(DAEMON_FILE.as_ref(), &daemon)?;
        // With the image's id, a state directory that was cloned to another host would pass for the original.
        copy.add(MACHINE_ID.as_ref(), &std::fs::read(host_path(MACHINE_ID)).unwrap_or_default())?;
        copy.enter()?;
        install_udev_rules()?;
        root.prepare()?;
        // A daemon would take the limits in this file over from its predecessor.
        let _ = std::fs::remove_file(root.limits_file());
        Ok(Self { root: root.clone() })
    }

    /// The variable that turns a daemon which is about to start into this supervisor's.
    pub fn variables(&self) -> BTreeMap<String, String> {
        [(VARIABLE.into(), std::process::id().to_string())].into()
    }

    /// The request that has a running daemon hand over to this supervisor's.
    pub fn restart(&self) -> Restart {
        let (program, environment) = (OWN_PROGRAM.into(), self.variables());
        Restart { program, store: None, launch: Launch::default(), environment }
    }

    /// Whether the daemon with this process id runs from this container's image.
    pub fn owns(&self, pid: u32) -> bool {
        container::shares_mounts_with(pid).unwrap_or(false)
    }

    /// Whether the node has no disk, no mirrored log and no unsaved snapshot.
    pub fn is_idle(&self) -> bool {
        !self.root.is_bound_to_store()
    }
}

/// Keeps the host's udev, if it has one, from probing disks and assembling their LVM volumes.
fn install_udev_rules() -> Result<()> {
    let udev = host_path("/run/udev");
    if !udev.is_dir() {
        return Ok(());
    }
    let path = udev.join("rules.d/55-mica.rules");
    std::fs::create_dir_all(udev.join("rules.d"))
        .and_then(|()| std::fs::write(&path, UDEV_RULES))
        .map_err(Error::file("write", &path))
}

/// Becomes a supervisor's daemon, if this process was started for that. It returns only if it was
/// not, or on a failure. The caller must have only one thread.
pub fn become_daemon() -> Result<()> {
    match std::env::var(VARIABLE).ok().and_then(|pid| pid.parse().ok()) {
        Some(supervisor) => execute(supervisor).map(drop),
        None => Ok(()),
    }
}

fn execute(supervisor: u32) -> Result<Infallible> {
    container::enter_mounts_of(supervisor)?;
    container::join_host_cgroup(CGROUP)?;
    // Lowering the score needs a capability that some hosts withhold.
    let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
    let path = Path::new(DAEMON_FILE);
    let read = || Ok(serde_json::from_slice(&std::fs::read(path)?)?);
    let Daemon { program, arguments, environment } = read().map_err(Error::file("read", path))?;
    let succeed = std::env::args_os().find(|argument| argument == "--succeed");
    let mut command = own_command(&program);
    command.args(arguments).args(succeed).env_clear().envs(environment);
    Err(Error::file("run", &program)(command.exec()))
}
