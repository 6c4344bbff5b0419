//! Running the system's programs, and mica itself.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::{ErrorKind, Result};

const SYSTEM_PATH: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

/// Leads to the running release, even after an upgrade has replaced its file.
pub const OWN_PROGRAM: &str = "/proc/self/exe";

/// Returns a command that runs `program` under the name `mica`.
pub fn own_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.arg0("mica").stdout(Stdio::null());
    command
}

/// Searches `PATH` and then the system's folders, since a user's `PATH` often lacks `/sbin`.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).filter(|folder| folder.is_absolute());
    folders.chain(SYSTEM_PATH.map(PathBuf::from)).map(|it| it.join(program)).find(|it| it.is_file())
}

/// Returns the program's output. If it fails, the error quotes the first lines of its complaint.
pub async fn run(
    program: &str,
    arguments: impl IntoIterator<Item: AsRef<OsStr>>,
) -> Result<String> {
    let path = find(program).ok_or_else(|| {
        ErrorKind::Failed
            .error(format!("{program} is not installed. Install the package that has it."))
    })?;
    let mut command = tokio::process::Command::new(path);
    command.args(arguments).env_remove("NOTIFY_SOCKET").process_group(0).stdin(Stdio::null());
    let output = (command.output().await)
        .map_err(|cause| ErrorKind::Failed.error(format!("cannot run {program}: {cause}.")))?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    if output.status.success() {
        return Ok(stdout.trim().into());
    }
    let words = if stderr.trim().is_empty() { stdout } else { stderr };
    let words: Vec<_> = words.lines().map(str::trim).filter(|it| !it.is_empty()).take(3).collect();
    Err(ErrorKind::Failed
        .error(format!("{program} failed: {}.", words.join(" ").trim_end_matches('.'))))
}
