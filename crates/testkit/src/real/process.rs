//! Finding, running and waiting for programs.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Where `scripts/test` puts what it installs or builds for the tests.
pub fn tools_dir() -> PathBuf {
    let default = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../target/tools");
    std::env::var_os("MICA_TOOLS").map_or_else(default, PathBuf::from)
}

/// A program from the tools folder or the `PATH`.
pub fn tool(name: &str) -> Command {
    let installed =
        ["s3/bin", "mc/bin", "python/bin"].map(|folder| tools_dir().join(folder).join(name));
    Command::new(installed.into_iter().find(|path| path.exists()).unwrap_or(name.into()))
}

/// Runs a shell script in `dir` that has to succeed, and returns what it printed.
#[track_caller]
pub fn script(dir: &Path, text: &str) -> String {
    run(Command::new("sh").args(["-ec", text]).current_dir(dir)).trim().into()
}

/// Runs a program that has to succeed, and returns what it printed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}. scripts/test installs it."));
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{command:?} ended with {}:\n{stdout}{stderr}", output.status);
    stdout.into()
}

/// A process that is killed when this is dropped.
pub struct Process(pub Child);

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self(
            command
                .spawn()
                .unwrap_or_else(|error| panic!("{command:?}: {error}. scripts/test installs it.")),
        )
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The limit is only there to end a test that would hang.
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !done() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Returns a port that stays free until a test uses it. It lies below those that the kernel picks for
/// connections and for port 0, and each process begins at another place among them.
pub fn free_port() -> u16 {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let next = || 20_000 + (std::process::id() % 50 * 240 + TRIED.fetch_add(1, Relaxed)) % 12_000;
    let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
    (0..12_000).map(|_| next() as u16).find(is_free).expect("no port is free")
}

/// Whether the test can go on. One that needs root says that it was skipped, which CI does not allow.
pub fn is_root_or_skip(need: &str) -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        assert!(
            std::env::var_os("CI").is_none(),
            "CI allows no skipped test, and only root can {need}"
        );
        // Past the test harness, which would hide it.
        let line = format!(
            "SKIPPED {}: only root can {need}\n",
            std::thread::current().name().unwrap_or_default()
        );
        std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
    }
    is_root
}
