//! What `/proc` says about a process.

use std::fs;

/// A field is `None` if the process is gone, or hidden from this one. The command line is left out,
/// since it may hold secrets.
#[derive(Debug, Default)]
pub struct Process {
    pub program: Option<String>,
    /// The short name of its parent, which for a script is the script's.
    pub parent: Option<String>,
    pub login_uid: Option<u32>,
}

impl Process {
    pub fn of(pid: u32) -> Self {
        let read = |pid: &str, file: &str| {
            let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
            Some(String::from_utf8_lossy(&bytes).trim_end().to_owned())
        };
        let pid = pid.to_string();
        let path = fs::read_link(format!("/proc/{pid}/exe")).ok();
        let parent = read(&pid, "status").and_then(|status| {
            read(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim(), "comm")
        });
        // The largest number stands for a process that no login has started.
        let login_uid = read(&pid, "loginuid").and_then(|it| it.parse().ok());
        Self {
            program: path.map(|path| path.display().to_string()).or_else(|| read(&pid, "comm")),
            parent,
            login_uid: login_uid.filter(|&uid| uid != u32::MAX),
        }
    }
}
