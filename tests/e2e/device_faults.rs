//! Real devices as the backing: one that fails a flush, one that was written while no daemon ran,
//! and one with 4 KiB sectors.

use std::fs;
use std::os::unix::fs::FileExt;

use mica_testkit::MIB;
use mica_testkit::real::{Nbd, Process, Virtio, wait_until};

use crate::kernel::share_kernel;
use crate::*;

const NBD_WRITE_WITH_FUA: u32 = 1 << 16 | 1;
const NBD_FLUSH: u32 = 3;
const NBD_TRIM: u32 = 4;
/// Without this flag, it syncs every filesystem of the machine. That would use up the failing flush of
/// a test that runs at the same time.
const SFDISK: &str = "sfdisk -q --no-tell-kernel";

/// A loop device on a file in the node's folder. It is freed when it is dropped.
struct Loop(String);

impl Loop {
    fn new(node: &Node, arguments: &str) -> Self {
        Self(node.sh(&format!("losetup --find --show {arguments}")))
    }

    fn discarded_bytes(&self) -> usize {
        let stat = fs::read_to_string(format!("/sys/block/{}/stat", &self.0["/dev/".len()..]));
        stat.unwrap().split_whitespace().nth(13).unwrap().parse::<usize>().unwrap() * 512
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        let _ = Command::new("umount").args(["-q", &self.0]).status();
        let _ = Command::new("losetup").args(["-d", &self.0]).status();
    }
}

/// A drive with a volatile write cache, which is the file `cached`. If the file `fail` exists, the
/// next flush that has something to lose fails, and takes the drive back to the file `durable`.
struct FailingDrive {
    mount: std::path::PathBuf,
    _server: Process,
}

impl FailingDrive {
    fn start(node: &Node) -> Self {
        node.sh("truncate -s 16M durable cached; mkdir drive");
        let dir = node.dir.path().display();
        let methods = [
            "get_size=echo 16M".into(),
            format!(
                "pread=dd if={dir}/cached skip=$4 count=$3 iflag=skip_bytes,count_bytes bs=1M status=none"
            ),
            format!(
                "pwrite=dd of={dir}/cached seek=$4 oflag=seek_bytes conv=notrunc bs=1M status=none"
            ),
            format!(
                "flush=cd {dir}; if ! cmp -s cached durable && rm fail; then cp durable cached; echo EIO >&2; exit 1; fi; cp cached durable"
            ),
        ];
        let mut nbdfuse = Command::new("nbdfuse");
        nbdfuse.arg(node.path("drive/nbd")).args([
            "--command",
            "nbdkit",
            "-s",
            "--exit-with-parent",
            "eval",
        ]);
        let server = Process::spawn(nbdfuse.args(methods).stderr(std::process::Stdio::null()));
        wait_until("the drive is there", || node.path("drive/nbd").exists());
        Self { mount: node.path("drive"), _server: server }
    }
}

impl Drop for FailingDrive {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.mount).status();
    }
}

#[test]
fn flush_that_a_device_fails_reaches_the_guest_and_loses_nothing_flushed() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    let _drive = FailingDrive::start(&node);
    let device = Loop::new(&node, "--direct-io=on drive/nbd");
    let mut client = node.attach(&format!("d --create --device {} --mode write-back", device.0));
    node.run("disk set d cleaning=nop seq-cutoff=always");
    client.write(MIB as u64, b"flushed");
    client.flush();
    node.sh("touch fail");
    for step in 0..16 {
        client.write(8 * MIB as u64 + step * (256 << 10), &[3; 256 << 10]);
    }
    assert_eq!(node.try_run("disk sync d").code, Some(1));
    node.run("service restart");
    node.fails("disk sync d", 1, "may have lost writes");
    node.fails("status --check", 1, "may have lost writes");
    // A write with FUA gets the error once, and leaves it for the flush.
    let with_fua = |client: &mut Nbd| client.request(NBD_WRITE_WITH_FUA, 2 * MIB as u64, 1, &[1]);
    assert!(with_fua(&mut client).is_err() && with_fua(&mut client).is_ok());
    assert!(client.request(NBD_FLUSH, 0, 0, &[]).is_err());
    client.flush();
    assert!(node.run("disk detach d")["warning"].as_str().unwrap().contains("failed a flush"));
    assert_eq!(&fs::read(node.path("durable")).unwrap()[MIB..][..7], b"flushed");
}

#[test]
fn unmount_and_drain_fail_if_the_device_loses_the_filesystems_last_writes() {
    let Some(_kernel) = share_kernel() else { return };
    for command in ["disk unmount d", "service unmount d", "node drain"] {
        let node = lone_node();
        let _drive = FailingDrive::start(&node);
        node.sh("mkfs.ext4 -qF -b 4096 -E lazy_itable_init=0 cached; cp cached durable");
        let device = Loop::new(&node, "--direct-io=on drive/nbd");
        node.run(&format!("disk create d --device {} --mode write-back", device.0));
        node.run("disk set d cleaning=nop seq-cutoff=always");
        node.run("disk mount d mnt");
        // A commit of the journal must not meet the failure before the command does.
        node.sh("mount -o remount,commit=600 mnt");
        // Only writes that arrive in order bypass the log, and the page cache may reorder them.
        node.sh("sync -f mnt; touch fail; mountpoint mnt");
        node.sh("dd if=/dev/urandom of=mnt/file bs=256k count=8 iflag=fullblock oflag=direct");
        let outcome = node.try_run(command);
        assert!(
            outcome.code == Some(1) && format!("{outcome:?}").contains("Check its filesystem"),
            "{outcome:?}"
        );
        assert!(node.run("status")["disks"].as_array().unwrap().is_empty());
    }
}

/// `format` lays out the file `hdd` so that a volume starts at `start`.
fn write_to_a_volume_is_noticed(node: &Node, format: &str, start: usize) {
    node.sh(&format!("rm -f hdd; truncate -s 64M hdd; {format}"));
    let mut client = node.attach("d --create --device hdd --mode write-back");
    client.write(60 * MIB as u64, b"dirty");
    node.kill();
    // This is where ext4 notes the time of a mount.
    let hdd = fs::File::options().write(true).open(node.path("hdd")).unwrap();
    hdd.write_all_at(b"time", start as u64 + 1068).unwrap();
    assert_eq!(node.status_of("d")["state"], "failed", "{format}");
    node.fails("disk attach d", 4, "someone else has written");
    for line in ["disk detach d --discard -y", "disk delete d -y"] {
        node.run(line);
    }
}

#[test]
fn write_to_a_partition_or_a_luks_payload_behind_the_log_stops_the_disk() {
    let node = lone_node();
    let luks =
        "echo secret | cryptsetup -q luksFormat --pbkdf pbkdf2 --pbkdf-force-iterations 1000";
    for (format, start) in [
        ("mke2fs -qt ext4 -E offset=1048576 hdd 32M", MIB),
        (&format!("printf 'label: gpt\n2MiB,3MiB\n7MiB,9MiB\n' | {SFDISK} hdd"), 7 * MIB),
        (
            &format!("printf '2MiB,3MiB\n6MiB,40MiB,E\n7MiB,2MiB\n11MiB,2MiB\n' | {SFDISK} hdd"),
            11 * MIB,
        ),
        (&format!("{luks} --type luks1 --offset 6144 hdd"), 3 * MIB),
        (&format!("{luks} --type luks2 hdd"), 16 * MIB),
    ] {
        write_to_a_volume_is_noticed(&node, format, start);
    }
}

#[test]
fn write_to_a_logical_volume_in_a_partition_behind_the_log_stops_the_disk() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    // LVM sees only this loop device, and activates nothing.
    let lvm = "pv=$(losetup --find --show --offset 4M hdd); trap 'losetup -d $pv' EXIT
        run() { LVM_SYSTEM_DIR=$PWD/lvm lvm \"$@\" --devices $pv --driverloaded n -qq; }
        run vgcreate mica-test $pv
        for name in first second; do run lvcreate -an -Zn -L 8M -n $name mica-test; done";
    let format = format!("echo 4MiB | {SFDISK} hdd; {lvm}");
    write_to_a_volume_is_noticed(&node, &format, (4 + 1 + 8) * MIB);
}

#[test]
fn disk_has_the_sector_size_of_its_device() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    node.sh("truncate -s 400M image; mkdir bare");
    let device = Loop::new(&node, "--sector-size 4096 image");
    node.sh(&format!("printf 'label: gpt\n2MiB,3MiB\n' | {SFDISK} {}", device.0));
    let uri = node.uri(&format!("d --create --device {}", device.0));
    assert!(node.sh(&format!("nbdinfo --no-content '{uri}'")).contains("block_size_minimum: 4096"));
    node.run("disk detach d");

    let cached = node.device("d");
    assert_eq!(node.sh(&format!("partx --noheadings --bytes -o size {cached}")), "3145728");
    node.sh(&format!("mkfs.xfs -qfK {cached}"));
    node.run("disk detach d");
    node.sh(&format!("mount {} bare", device.0));
}

#[test]
fn discard_reaches_the_device_as_a_discard() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    node.sh("truncate -s 16M image");
    let device = Loop::new(&node, "image");
    let before = device.discarded_bytes();
    let mut client = node.attach(&format!("d --create --device {} --mode write-back", device.0));
    client.request(NBD_TRIM, 4 * MIB as u64, 8 * MIB as u32, &[]).unwrap();
    node.run("disk detach d");
    assert_eq!(device.discarded_bytes() - before, 8 * MIB);

    let attached = node.run("disk attach d --frontend vhost-user");
    let mut vm = Virtio::connect(attached["path"].as_str().unwrap(), 1, false).unwrap();
    vm.queues[0].discard(4 * MIB as u64, 2 * MIB as u64);
    assert_eq!(device.discarded_bytes() - before, 10 * MIB);
}
