//! A QEMU guest whose kernel has ublk, driven through a shell on its second serial port.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use super::{Process, is_root_or_skip, script, tools_dir, wait_until};

const MODULES: &str = "virtio_pci virtio_blk virtio_net 9pnet_virtio 9p crc32c_generic ext4 xfs btrfs loop fuse \
 dm-delay dm-cache dm-cache-smq dm-writecache bcache";
const DONE: &str = "guest-agent-done ";
const PATIENCE: Duration = Duration::from_secs(900);

pub struct Guest {
    dir: TempDir,
    /// The folder with the kernel and its modules.
    kernel: PathBuf,
    shared: PathBuf,
    network: Option<String>,
    /// QEMU's arguments for it.
    disk: String,
    running: Option<(Process, BufReader<UnixStream>)>,
}

impl Guest {
    /// Where a guest reaches the port that [`Self::debian`] was given.
    pub const FORWARDED: &str = "10.0.2.100:9000";

    pub fn is_available_or_skip() -> bool {
        ["kernel", "recent-kernel", "debian.raw"].iter().all(|it| tools_dir().join(it).exists())
            || is_root_or_skip("build the guests")
    }

    /// It sees this machine's files, read-only, and has a disk of its own as `$TMPDIR`.
    pub fn on_host_files() -> Self {
        Self::on_host_files_with("kernel")
    }

    /// As [`Self::on_host_files`], with Linux 6.16 or later instead of 6.12.
    pub fn on_host_files_with_recent_kernel() -> Self {
        Self::on_host_files_with("recent-kernel")
    }

    fn on_host_files_with(kernel: &str) -> Self {
        let guest =
            Self::new(kernel, include_str!("guest/init-host-files"), Some("/".into()), None);
        script(guest.dir.path(), "truncate -s 8G raw; mke2fs -qt ext4 -E lazy_journal_init raw");
        guest.with_disk("raw".as_ref())
    }

    /// The Debian image with systemd. It has [`Self::shared`] as `/mnt/host`.
    pub fn debian(forwarded_port: u16) -> Self {
        let network = format!(
            "user,model=virtio-net-pci,restrict=on,guestfwd=tcp:{}-cmd:busybox nc 127.0.0.1 {forwarded_port}",
            Self::FORWARDED
        );
        Self::new("kernel", include_str!("guest/init-debian"), None, Some(network))
            .with_disk(&tools_dir().join("debian.raw"))
    }

    /// Its root is the Debian image on this socket, without systemd. It has this machine's files as `/mnt/host`.
    pub fn on_vhost_user(socket: &str) -> Self {
        let mut guest =
            Self::new("kernel", include_str!("guest/init-on-disk"), Some("/".into()), None);
        let version = script(
            guest.dir.path(),
            "qemu-system-x86_64 --version | grep -om1 '[0-9][0-9]*' | head -n1",
        );
        let reconnect =
            if version.parse::<u32>().unwrap() < 10 { "reconnect=1" } else { "reconnect-ms=100" };
        guest.disk = format!(
            "-object memory-backend-memfd,id=ram,size=1536M -machine memory-backend=ram \
             -chardev socket,id=disk,path={socket},{reconnect} -device vhost-user-blk-pci,chardev=disk"
        );
        guest
    }

    fn new(kernel: &str, init: &str, shared: Option<PathBuf>, network: Option<String>) -> Self {
        let dir = TempDir::with_prefix("mica-guest-").unwrap();
        let kernel = tools_dir().join(kernel);
        script(dir.path(), "mkdir shared initramfs");
        fs::write(dir.path().join("initramfs/agent"), include_str!("guest/agent")).unwrap();
        script(dir.path(), "chmod +x initramfs/agent");
        pack_initrd(dir.path(), &kernel, init, &format!("{MODULES} ublk_drv"));
        Self {
            shared: shared.unwrap_or(dir.path().join("shared")),
            dir,
            kernel,
            network,
            disk: "-drive file=disk,if=virtio,cache=unsafe".into(),
            running: None,
        }
    }

    fn with_disk(self, raw: &Path) -> Self {
        let overlay = format!("qemu-img create -qf qcow2 -F raw -b '{}' disk", raw.display());
        script(self.dir.path(), &overlay);
        self
    }

    pub fn shared(&self) -> &Path {
        &self.shared
    }

    pub fn boot(&mut self) {
        let socket = self.dir.path().join("agent.sock");
        let _ = fs::remove_file(&socket);
        let listener = UnixListener::bind(socket).unwrap();
        let share = format!(
            "local,path={},mount_tag=host,security_model=none,readonly=on,multidevs=remap",
            self.shared.display()
        );
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args("-m 1536 -smp 2 -cpu max -display none -no-reboot -initrd initrd".split(' '))
            .args("-serial file:console -serial unix:agent.sock".split(' '))
            .args(self.disk.split(' '))
            .args(["-virtfs", &share])
            .args(["-nic", self.network.as_deref().unwrap_or("none")])
            .args(["-append", "console=ttyS0 panic=-1 mitigations=off net.ifnames=0 loglevel=5"])
            .arg("-kernel")
            .arg(self.kernel.join("vmlinuz"));
        let qemu = Process::spawn(qemu.current_dir(self.dir.path()).stdin(Stdio::null()));
        listener.set_nonblocking(true).unwrap();
        let mut agent = None;
        wait_until("QEMU has started", || {
            agent = listener.accept().ok();
            agent.is_some()
        });
        let (agent, _) = agent.unwrap();
        agent.set_read_timeout(Some(PATIENCE)).unwrap();
        self.running = Some((qemu, BufReader::new(agent)));
        self.answer();
    }

    /// Runs one line of shell, and returns its exit code and what it printed.
    pub fn try_sh(&mut self, line: &str) -> (i32, String) {
        self.send(line);
        self.answer()
    }

    /// As [`Self::try_sh`], for a line that has to succeed.
    #[track_caller]
    pub fn sh(&mut self, line: &str) -> String {
        let (code, output) = self.try_sh(line);
        assert_eq!(code, 0, "in the guest: {line}\n{output}");
        output
    }

    /// Returns when `line` has made the guest end.
    pub fn end_with(&mut self, line: &str) {
        self.send(line);
        let (mut qemu, mut agent) = self.running.take().unwrap();
        std::io::copy(&mut agent, &mut std::io::sink()).expect("the guest does not end");
        qemu.0.wait().unwrap();
    }

    /// What the guest's kernel has not written out is lost.
    pub fn cut_power(&mut self) {
        self.end_with("echo b >/proc/sysrq-trigger");
    }

    fn send(&mut self, line: &str) {
        writeln!(self.running.as_mut().unwrap().1.get_mut(), "{}", line.replace('\n', " "))
            .unwrap();
    }

    fn answer(&mut self) -> (i32, String) {
        let mut output = String::new();
        for line in (&mut self.running.as_mut().unwrap().1).split(b'\n') {
            let Ok(line) = line else { break };
            let line = String::from_utf8_lossy(&line);
            if let Some((last, code)) = line.split_once(DONE) {
                return (code.trim().parse().unwrap(), (output + last).trim().into());
            }
            output = output + &line + "\n";
        }
        panic!("the guest has ended or hangs, after printing:\n{output}");
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", script(self.dir.path(), "tail -n 30 console || true"));
        }
    }
}

/// Adds busybox, `init` and these modules of `kernel` to `dir/initramfs`, and packs that as `dir/initrd`.
pub(super) fn pack_initrd(dir: &Path, kernel: &Path, init: &str, modules: &str) {
    let (initramfs, kernel) = (dir.join("initramfs"), kernel.display());
    fs::write(initramfs.join("init"), init).unwrap();
    fs::write(initramfs.join("start"), include_str!("guest/start")).unwrap();
    let pack = format!(
        r#"mkdir bin modules; chmod +x init; cp "$(command -v busybox)" bin/; ln -s busybox bin/sh
        modprobe -d '{kernel}' -S "$(ls '{kernel}/lib/modules')" -a --show-depends {modules} |
            awk '$1 == "insmod" && !seen[$2]++ {{ print $2 }}' | while read -r module; do
                xz -dcf "$module" >"modules/$((100 + $(ls modules | wc -l))).ko"
            done
        find . | cpio --quiet -o -H newc >../initrd"#
    );
    script(&initramfs, &pack);
}

/// Boots the disk at the NBD address or path `uri`, whose kernel comes from outside, until it powers off.
/// Returns what it printed.
pub fn boot(uri: &str) -> String {
    // A getty would hang up on whoever has the console open when it starts.
    let arguments =
        "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet panic=-1 systemd.getty_auto=no";
    let mut qemu = Command::new("timeout");
    qemu.args("600 qemu-system-x86_64 -m 512 -nographic -no-reboot -nic none -kernel".split(' '));
    qemu.arg(tools_dir().join("vmlinuz")).args(["-append", arguments]);
    qemu.args(["-drive", &format!("file={uri},format=raw,if=none,id=root,discard=unmap")]);
    let console =
        super::run(qemu.args(["-device", "nvme,drive=root,serial=mica"]).stdin(Stdio::null()));
    eprintln!("{console}");
    console
}
