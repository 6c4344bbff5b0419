//! Docker Engine in namespaces of its own, with one node as its volume plugin.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::{Node, Process, run, script, tools_dir, wait_until};

/// It has the image `shell`, which holds only `/busybox`. It ends when it is dropped.
pub struct Docker {
    /// Killing it ends its PID namespace, and so every container.
    engine: Option<Process>,
    /// The node's folder of volumes, made a shared mount so that new mounts reach the engine.
    volumes: PathBuf,
    dir: TempDir,
}

impl Docker {
    pub fn start(node: &Node) -> Self {
        let dir = TempDir::with_prefix("mica-docker-").unwrap();
        node.sh("mkdir -p root/volumes; mount --bind --make-shared root/volumes root/volumes");
        let mut docker = Self { engine: None, volumes: node.root.join("volumes"), dir };
        let log = File::create(docker.dir.path().join("log")).unwrap();
        let mut engine = Command::new("unshare");
        engine
            .args("--net --mount --cgroup --pid --mount-proc --propagation slave".split(' '))
            .args(["--kill-child", "sh", "-c", include_str!("docker/start"), "start"])
            .args([&tools_dir().join("docker"), &node.root, &std::env::temp_dir()])
            .current_dir(docker.dir.path())
            .stdin(Stdio::null())
            .stderr(log);
        let mut engine = Process::spawn(&mut engine);
        wait_until("Docker answers", || {
            assert!(engine.0.try_wait().unwrap().is_none(), "scripts/test installs Docker");
            docker.shell("docker version").output().unwrap().status.success()
        });
        docker.engine = Some(engine);
        docker.sh(r#"cp "$(command -v busybox)" .; tar -c busybox | docker import - shell"#);
        docker
    }

    /// A shell in which `docker` reaches this engine and no other.
    fn shell(&self, text: &str) -> Command {
        let (mut shell, dir) = (Command::new("sh"), self.dir.path());
        let programs = tools_dir().join("docker/usr/bin");
        shell
            .env_clear()
            .env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()))
            .env("HOME", dir)
            .env("DOCKER_HOST", format!("unix://{}/docker.sock", dir.display()))
            .args(["-ec", text])
            .current_dir(dir);
        shell
    }

    /// Runs a shell script that has to succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, text: &str) -> String {
        run(&mut self.shell(text)).trim().into()
    }

    /// Runs a shell script that has to fail, and returns its errors.
    #[track_caller]
    pub fn fails(&self, text: &str) -> String {
        let output = self.shell(text).output().unwrap();
        assert!(!output.status.success(), "{text} succeeded");
        String::from_utf8_lossy(&output.stderr).into()
    }
}

impl Drop for Docker {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", script(self.dir.path(), "grep -v level=info log || true"));
        }
        self.engine = None;
        let _ = Command::new("umount").arg("--lazy").arg(&self.volumes).status();
    }
}
