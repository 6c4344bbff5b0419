//! A small guest that checks its disk all the time, and QEMUs that pass it to each other.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::guest::pack_initrd;
use super::{Process, script, tools_dir, wait_until};

const MEMORY: &str = "160M";

/// The files that the guest boots from. `verify.c` says what it does.
pub struct VerifyingGuest(TempDir);

pub struct Qemu {
    process: Process,
    monitor: BufReader<UnixStream>,
    dir: TempDir,
}

impl VerifyingGuest {
    pub fn build() -> Self {
        let dir = TempDir::with_prefix("mica-guest-").unwrap();
        fs::write(dir.path().join("verify.c"), include_str!("verify.c")).unwrap();
        script(dir.path(), "mkdir initramfs; cc -O2 -static -pthread -o initramfs/verify verify.c");
        let (kernel, init) = (tools_dir().join("kernel"), include_str!("guest/init-verify"));
        pack_initrd(dir.path(), &kernel, init, "virtio_pci virtio_blk");
        Self(dir)
    }

    /// `attached` is what `disk attach` has printed, for vhost-user or NBD.
    pub fn boot(&self, attached: &Value) -> Qemu {
        self.start(attached, &[])
    }

    /// Starts a QEMU that waits for the guest to arrive.
    pub fn expect(&self, attached: &Value) -> Qemu {
        self.start(attached, &["-incoming", "unix:migration.sock"])
    }

    fn start(&self, attached: &Value, more: &[&str]) -> Qemu {
        let field = |name| attached[name].as_str().unwrap();
        let disk = match field("frontend") {
            "nbd" => format!("-drive file={},format=raw,if=virtio,cache=none", field("uri")),
            _ => format!(
                "-chardev socket,id=disk,path={} -device vhost-user-blk-pci,chardev=disk",
                field("path")
            ),
        };
        let dir = TempDir::with_prefix("mica-qemu-").unwrap();
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args("-nodefaults -display none -no-reboot -serial file:console".split(' '))
            .args(["-qmp", "unix:monitor.sock,server=on,wait=off", "-m", MEMORY])
            .args(["-object", &format!("memory-backend-memfd,id=ram,size={MEMORY}")])
            .args(["-machine", "memory-backend=ram"])
            .args(disk.split(' '))
            .args([
                "-append",
                "console=ttyS0 panic=-1 mitigations=off quiet no_timer_check cryptomgr.notests",
            ])
            .arg("-kernel")
            .arg(tools_dir().join("kernel/vmlinuz"))
            .arg("-initrd")
            .arg(self.0.path().join("initrd"))
            .args(more);
        // The target of a cancelled migration complains, so its words are shown only on a failure.
        qemu.stdin(Stdio::null()).stderr(fs::File::create(dir.path().join("errors")).unwrap());
        let process = Process::spawn(qemu.current_dir(dir.path()));
        let mut monitor = None;
        wait_until("QEMU has started", || {
            monitor = UnixStream::connect(dir.path().join("monitor.sock")).ok();
            monitor.is_some()
        });
        let monitor = monitor.unwrap();
        monitor.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let mut qemu = Qemu { process, monitor: BufReader::new(monitor), dir };
        qemu.ask("qmp_capabilities", json!({}));
        qemu
    }
}

impl Qemu {
    #[track_caller]
    fn ask(&mut self, command: &str, arguments: Value) -> Value {
        let line = format!("{}\n", json!({"execute": command, "arguments": arguments}));
        self.monitor.get_mut().write_all(line.as_bytes()).unwrap();
        for line in (&mut self.monitor).lines() {
            let mut message: Value = serde_json::from_str(&line.unwrap()).unwrap();
            assert!(message["error"].is_null(), "{command}: {message}");
            if let Some(answer) = message.get_mut("return") {
                return answer.take();
            }
        }
        panic!("QEMU has ended before it answered {command}");
    }

    fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.path().join("console")).unwrap()).into()
    }

    /// Waits until the guest has checked all of its blocks and buffers, from now on and in this QEMU.
    #[track_caller]
    pub fn verify(&self) {
        let rounds = || {
            let console = self.console();
            assert!(!console.contains("FAILED"), "the guest has found an error");
            console.matches("round ").count()
        };
        let goal = rounds() + 3;
        wait_until("the guest has made its rounds", || rounds() >= goal);
    }

    /// Begins to copy the guest's memory, too slowly to finish.
    pub fn begin_migration(&mut self, target: &Self) {
        let pause = json!({"capability": "pause-before-switchover", "state": true});
        self.ask("migrate-set-capabilities", json!({"capabilities": [pause]}));
        self.ask("migrate-set-parameters", json!({"max-bandwidth": 1 << 16, "downtime-limit": 1}));
        let uri = format!("unix:{}", target.dir.path().join("migration.sock").display());
        self.ask("migrate", json!({"uri": uri}));
        self.until_migration("is active", |it| it["status"] == "active");
    }

    /// Copies all memory while the guest runs, and then stops the guest and its disk's queues.
    pub fn reach_switchover(&mut self) {
        let is_stopped = |it: &Value| it["status"] == "pre-switchover";
        self.ask("migrate-set-parameters", json!({"max-bandwidth": 1 << 30}));
        self.until_migration("has copied every page", |it| {
            is_stopped(it) || it["ram"]["dirty-sync-count"].as_u64() > Some(2)
        });
        self.ask("migrate-set-parameters", json!({"downtime-limit": 30_000}));
        self.until_migration("is ready to switch", is_stopped);
    }

    pub fn switch_over(&mut self) {
        self.ask("migrate-continue", json!({"state": "pre-switchover"}));
        self.until_migration("is complete", |it| it["status"] == "completed");
    }

    pub fn cancel_migration(&mut self) {
        self.ask("migrate_cancel", json!({}));
        self.until_migration("is cancelled", |it| it["status"] == "cancelled");
    }

    #[track_caller]
    fn until_migration(&mut self, what: &str, holds: impl Fn(&Value) -> bool) {
        wait_until(&format!("the migration {what}"), || {
            let migration = self.ask("query-migrate", json!({}));
            assert_ne!(migration["status"], "failed", "{migration}");
            holds(&migration)
        });
    }

    pub fn quit(mut self) {
        // QEMU may exit without an answer.
        writeln!(self.monitor.get_mut(), "{}", json!({"execute": "quit"})).ok();
        wait_until("QEMU has exited", || self.process.0.try_wait().unwrap().is_some());
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", script(self.dir.path(), "tail -n 15 errors console || true"));
        }
    }
}
