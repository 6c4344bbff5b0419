//! A node, driven through the `mica` command as a user would.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{Nbd, script, wait_until};

/// The environment that leads to a store.
#[derive(Clone, Debug, Default)]
pub struct StoreAccess(pub Vec<(String, String)>);

impl StoreAccess {
    pub fn folder(path: &Path) -> Self {
        Self::default().with("MICA_STORE", &format!("file://{}", path.display()))
    }

    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut access = self.without(name);
        access.0.push((name.into(), value.into()));
        access
    }

    pub fn without(&self, name: &str) -> Self {
        Self(self.0.iter().filter(|(other, _)| other != name).cloned().collect())
    }

    pub fn get(&self, name: &str) -> &str {
        &self.0.iter().find(|(other, _)| other == name).unwrap().1
    }
}

/// Its daemon is killed when it is dropped.
pub struct Node {
    /// The program that commands run. A test replaces it to upgrade the node.
    pub binary: PathBuf,
    pub root: PathBuf,
    pub access: StoreAccess,
    /// The node's home and working folder.
    pub dir: TempDir,
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Node {
    pub fn new(binary: &str, access: &StoreAccess) -> Self {
        let dir = TempDir::with_prefix("mica-").unwrap();
        Self { binary: binary.into(), root: dir.path().join("root"), access: access.clone(), dir }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// `line` is split at spaces. Nothing of the caller's environment gets through.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .env_clear()
            .env("HOME", self.dir.path())
            .env("MICA_ROOT", &self.root)
            .envs(self.access.0.clone());
        command.current_dir(self.dir.path()).args(line.split_whitespace()).stdin(Stdio::null());
        command
    }

    pub fn try_run(&self, line: &str) -> Outcome {
        let output = self.command(line).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into();
        Outcome {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Runs a command that has to succeed, and returns its JSON.
    #[track_caller]
    pub fn run(&self, line: &str) -> Value {
        let outcome = self.try_run(&format!("{line} --json"));
        assert_eq!(outcome.code, Some(0), "mica {line}: {}", outcome.stderr);
        serde_json::from_str(&outcome.stdout).unwrap()
    }

    /// Runs a command that has to exit with `code` and say `words`.
    #[track_caller]
    pub fn fails(&self, line: &str, code: i32, words: &str) -> String {
        let Outcome { code: found, stdout, stderr } = self.try_run(line);
        assert!(
            found == Some(code) && stderr.contains(words),
            "mica {line} exited with {found:?}: {stdout}{stderr}"
        );
        stderr
    }

    /// `disk attach` with these arguments, and a client on it.
    #[track_caller]
    pub fn attach(&self, arguments: &str) -> Nbd {
        Nbd::connect(self.attach_nbd(arguments)["path"].as_str().unwrap())
    }

    #[track_caller]
    pub fn uri(&self, arguments: &str) -> String {
        self.attach_nbd(arguments)["uri"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn attach_nbd(&self, arguments: &str) -> Value {
        self.run(&format!("disk attach {arguments} --frontend nbd"))
    }

    /// `disk attach` with these arguments, which has to give a block device.
    #[track_caller]
    pub fn device(&self, arguments: &str) -> String {
        let attached = self.run(&format!("disk attach {arguments}"));
        assert_ne!(attached["frontend"], "nbd", "{attached}");
        attached["path"].as_str().unwrap().into()
    }

    /// Runs a shell script in the node's folder that has to succeed.
    #[track_caller]
    pub fn sh(&self, text: &str) -> String {
        script(self.dir.path(), text)
    }

    /// The entry of the disk in `status`, or null.
    pub fn status_of(&self, disk: &str) -> Value {
        let status = self.run("status");
        status["disks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|entry| entry["name"] == disk)
            .cloned()
            .unwrap_or_default()
    }

    pub fn pid(&self) -> Option<i32> {
        let report: Value =
            serde_json::from_str(&self.try_run("service status --json").stdout).ok()?;
        report["pid"].as_i64().map(|pid| pid as i32)
    }

    /// `kill -9` of this root's daemon, if it runs. One that has devices is started again.
    pub fn kill(&self) {
        if let Some(pid) = self.pid() {
            let lock = std::fs::File::open(self.root.join("lock")).unwrap();
            kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
            wait_until("the daemon is gone", || {
                lock.try_lock().is_ok() || self.pid().is_some_and(|next| next != pid)
            });
        }
    }

    /// The machine is lost with its SSD. Its mounts get errors, and are then taken away.
    pub fn destroy(&self) {
        let (pid, lost) = (self.pid(), self.path("lost-root"));
        // A keeper that finds no root starts no daemon, and removes the devices that are not bound.
        self.unmount(|line| line.contains(" devtmpfs "));
        let _ = std::fs::rename(&self.root, &lost);
        if let Some(pid) = pid.and_then(Pid::from_raw) {
            let lock = [&lost, &self.root].map(|it| std::fs::File::open(it.join("lock")));
            let lock = lock.into_iter().flatten().next().unwrap();
            kill_process(pid, Signal::KILL).unwrap();
            wait_until("the daemon is gone", || lock.try_lock().is_ok());
        }
        if lost.join("mounts").exists() {
            self.unmount(|_| true);
            let unlock = "find . -maxdepth 3 -type d -empty -exec chattr -if {} + || true";
            self.sh(unlock);
        }
    }

    /// Unmounts the mounts in the node's folder whose line in the mount table is wanted.
    fn unmount(&self, is_wanted: fn(&&str) -> bool) {
        let mounts = std::fs::read_to_string("/proc/self/mounts").unwrap();
        let paths = mounts.lines().rev().filter(is_wanted).filter_map(|it| it.split(' ').nth(1));
        for path in paths.filter(|path| Path::new(path).starts_with(self.dir.path())) {
            let _ = Command::new("umount").args(["-lc", &path.replace("\\040", " ")]).status();
        }
    }

    /// The daemon's memory, without mapped files.
    pub fn memory_bytes(&self) -> u64 {
        self.process_bytes("RssAnon:")
    }

    pub fn peak_memory_bytes(&self) -> u64 {
        self.process_bytes("VmHWM:")
    }

    fn process_bytes(&self, field: &str) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.pid().unwrap())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.root.join("daemon.log"));
            eprintln!("daemon.log:\n{}", log.unwrap_or_default());
        }
        self.destroy();
    }
}
