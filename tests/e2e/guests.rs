//! What needs a kernel with ublk, or systemd.

use mica_testkit::real::{Guest, S3Server, run, script};

use crate::kernel::share_kernel;
use crate::*;

/// Two emulated machines at once take longer than one after the other.
fn turn() -> impl Sized {
    static EMULATOR: std::sync::Mutex<()> = std::sync::Mutex::new(());
    EMULATOR.lock()
}

#[test]
fn device_and_mount_tests_pass_on_ublk() {
    if !Guest::is_available_or_skip() {
        return;
    }
    let _turn = turn();
    let mut guest = Guest::on_host_files();
    guest.boot();
    run_tests(&mut guest, "kernel:: device_faults::disk_has ssd::block_device");
}

#[test]
fn ublk_devices_grow_in_use_on_a_recent_kernel() {
    if !Guest::is_available_or_skip() {
        return;
    }
    let _turn = turn();
    let mut guest = Guest::on_host_files_with_recent_kernel();
    guest.boot();
    guest.sh("(echo 6.16; uname -r) | sort --check --version-sort");
    run_tests(&mut guest, "resize_grows");
}

/// Runs the tests of this program that match `filter`, or `GUEST_TESTS` if that is set.
fn run_tests(guest: &mut Guest, filter: &str) {
    let tests = std::env::current_exe().unwrap();
    let filter = std::env::var("GUEST_TESTS").unwrap_or(filter.into());
    let report = guest.sh(&format!(
        "test -e /dev/ublk-control; CI=1 '{}' --color=never {filter}",
        tests.display()
    ));
    assert!(report.contains("test result: ok.") && !report.contains(" 0 passed"), "{report}");
}

/// Appends numbers to a file, and notes in `/run/synced` how far it has synced them.
const WRITER: &str = "import itertools, os
log = open('/srv/data/numbers', 'w')
for number in itertools.count(1):
    print(number, file=log, flush=True)
    os.fsync(log.fileno())
    os.symlink(str(number), '/run/next')
    os.rename('/run/next', '/run/synced')
";
const START_WRITER: &str = "systemd-run -q -u writer python3 /mnt/host/writer.py; until [ -L /run/synced ]; do sleep 0.2; done";
/// Prints how far the writer is, once it has moved on.
const PROGRESS: &str =
    "was=$(readlink /run/synced); while [ $(readlink /run/synced) -lt $((was + 5)) ]; do
    systemctl -q is-active writer; done; readlink /run/synced";

fn package(guest: &Guest, release: &str) {
    let mut package = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/package"));
    run(package.arg(guest.shared()).env("BINARY", MICA).env("RELEASE", release));
}

fn boot_with_mount(guest: &mut Guest) {
    guest.boot();
    guest.sh("systemctl is-system-running --wait || true; mountpoint /srv/data || { mica service logs; false; }");
}

fn install_and_mount(guest: &mut Guest, server: &S3Server) {
    guest.sh("systemctl is-system-running --wait || true; dpkg -i /mnt/host/mica_*-1_*.deb");
    guest.sh(
        "ls /usr/share/man/man1/mica-disk-mount.1.gz /usr/share/bash-completion/completions/mica",
    );
    let access = server.access().with("AWS_ENDPOINT_URL", &format!("http://{}", Guest::FORWARDED));
    let setup = |access: &StoreAccess| {
        let variables = access.0.iter().map(|(name, value)| format!("{name}={value} "));
        variables.collect::<String>() + "mica service setup --checkpoint-interval 1h"
    };
    assert_eq!(guest.try_sh(&setup(&access.with("AWS_SECRET_ACCESS_KEY", "wrong"))).0, 1);
    guest.sh("test ! -e /etc/systemd/system/mica.service");
    guest.sh(&setup(&access));
    assert_eq!(guest.sh("stat -c '%U %a' /etc/mica/config.toml"), "root 600");
    guest.sh("systemctl is-enabled mica mica-gc.timer mica-verify.timer; systemctl start mica-gc mica-verify");
    guest.sh("useradd -G mica app; su app -c 'mica disk create data --size 1G &&
        mica disk mount data /srv/data --owner www-data'");
    assert_eq!(guest.sh("stat -c %U /srv/data"), "www-data");
    guest.sh("! systemctl is-enabled mica-copy.timer &&
        mica service setup --copy-to 'file:///var/second copy' --copy-every 1d --copy-history &&
        systemctl is-active mica-copy.timer && systemctl start mica-copy &&
        ls '/var/second copy/disks/data/'*.release &&
        mica service setup --copy-to none && ! systemctl is-enabled mica-copy.timer");
    assert!(guest.sh("mica status --json").contains("ublk"));
    assert!(guest.sh("systemctl show -p Before mica-mount@data").contains("docker.service"));
    assert!(guest.sh("systemctl show -p Before mica").contains("podman-restart.service"));
}

fn udev_leaves_disks_alone(guest: &mut Guest) {
    for frontend in ["ublk", "loop"] {
        guest.sh(&format!(
            "mica disk attach vm --create --size 64M --frontend {frontend};
            mke2fs -qF -L guests /dev/mica/vm; mica disk detach vm; mica disk attach vm --frontend {frontend};
            udevadm trigger -s block; udevadm settle; test ! -e /dev/disk/by-label/guests;
            udevadm info /dev/mica/vm | grep MICA_DISK=1; mica disk detach vm"
        ));
    }
}

/// Some kernels apply the limit to root too. The daemon then has to raise it.
fn limit_on_ublk_devices_is_no_obstacle(guest: &mut Guest) {
    guest.sh("echo 1 >/sys/module/ublk_drv/parameters/ublks_max");
    guest.sh("mica disk attach extra --create --size 1M --frontend ublk; mica disk detach extra");
}

fn upgrade_under_load(guest: &mut Guest) {
    let pid = |guest: &mut Guest| guest.sh("systemctl show -p MainPID --value mica");
    for step in [
        "dpkg -i /mnt/host/mica_*-2_*.deb",
        "systemctl restart mica",
        "systemctl kill --kill-who=main -s KILL mica",
    ] {
        let before = pid(guest);
        guest.sh(step);
        guest.sh(PROGRESS);
        assert_ne!(pid(guest), before, "{step}");
    }
    let before = pid(guest);
    guest.sh("mv /usr/bin/mica /usr/bin/mica.good; cp /bin/false /usr/bin/mica");
    let (code, words) = guest.try_sh("mica.good service restart");
    assert!(code == 1 && words.contains("the old daemon goes on"), "{words}");
    guest.sh("mv /usr/bin/mica.good /usr/bin/mica");
    guest.sh(PROGRESS);
    assert_eq!(pid(guest), before);
    assert_ne!(guest.try_sh("dpkg -r mica").0, 0);
}

#[test]
fn packaged_service_keeps_a_mount_through_reboot_power_cut_upgrade_and_shutdown() {
    if !Guest::is_available_or_skip() {
        return;
    }
    let _turn = turn();
    let server = S3Server::minio();
    let mut guest = Guest::debian(server.port);
    package(&guest, "1");
    package(&guest, "2");
    assert!(
        script(guest.shared(), "rpm -qlp mica-*-1.*.rpm").contains("/usr/share/man/man1/mica.1.gz")
    );
    std::fs::write(guest.shared().join("writer.py"), WRITER).unwrap();
    guest.boot();
    install_and_mount(&mut guest, &server);
    udev_leaves_disks_alone(&mut guest);
    limit_on_ublk_devices_is_no_obstacle(&mut guest);
    guest.sh("echo one >/srv/data/before-reboot");
    // The mount pauses, and still has to be saved.
    guest.end_with("systemctl stop mica; systemctl reboot");

    boot_with_mount(&mut guest);
    assert_eq!(guest.sh("cat /srv/data/before-reboot"), "one");
    guest.sh(START_WRITER);
    upgrade_under_load(&mut guest);
    let synced = guest.sh(PROGRESS);
    guest.cut_power();

    boot_with_mount(&mut guest);
    guest.sh(&format!(
        "seq {synced} >/run/wanted; head -n {synced} /srv/data/numbers | cmp - /run/wanted"
    ));
    guest.sh("echo two >/srv/data/before-shutdown; mica disk attach bare --create --size 1M; echo three >/dev/mica/bare");
    // This runs between the stops of the mount's unit and of the daemon's. Its answer is in the store.
    guest.sh("systemd-run -q -r -p After=mica.service -p Before=mica-mount@data.service
        -p \"ExecStop=sh -c 'mica status | grep -qw data && ! mountpoint /srv/data && mica disk create upload-was-left-to-the-daemon --size 1M'\" true");
    guest.end_with("systemctl poweroff");

    // No force is needed, since the guest let go of the mounted disk while it had a network.
    let Some(_kernel) = share_kernel() else { return };
    let other = node(&server.access());
    other.run("disk show upload-was-left-to-the-daemon");
    other.sh(&format!("e2fsck -fn {}", other.device("data")));
    other.run("disk mount data mnt");
    assert_eq!(other.sh("cat mnt/before-*"), "one\ntwo");
    assert_eq!(other.attach("bare --read-only").read(0, 5), b"three");
}
