//! Real filesystems under load.

use mica_testkit::MIB;
use mica_testkit::real::wait_until;

use super::*;

/// How much of the disk `d` holds data in its newest commit.
fn data_bytes(node: &Node) -> usize {
    let map = node.sh(&format!("nbdinfo --map --totals '{}'", node.uri("d --read-only")));
    node.run("disk detach d");
    let data = map.lines().find(|line| line.ends_with("data")).unwrap();
    data.split_whitespace().next().unwrap().parse().unwrap()
}

fn survives_fio_and_a_trim_and_a_move(filesystem: &str, fsck: &str) {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = folder_pair();
    mount_new(&first, filesystem);
    let fio = "fio --directory=mnt --rw=randwrite --verify=crc32c --verify_fatal=1 --bsrange=4k-128k --size=8m \
        --name=buffered --fsync=32 --name=direct --direct=1 --ioengine=libaio --iodepth=16";
    first.sh(&format!("{fio}; yes | head -c 32M >mnt/doomed"));
    let sums = first.sh("md5sum mnt/buffered* mnt/direct*");
    first.run("disk sync d");
    let before = data_bytes(&second);
    // Freed blocks can be trimmed only once the filesystem has committed that.
    first.sh("rm mnt/doomed");
    wait_until("the trimmed space is gone", || {
        first.sh("mountpoint mnt; sync -f mnt; fstrim mnt");
        first.run("disk sync d");
        data_bytes(&second) < before - 28 * MIB
    });
    first.run("disk unmount mnt");

    second.sh(&format!("{fsck} {}", second.device("d")));
    let mounted = second.run("disk mount d mnt");
    assert!(mounted["formatted"] == false && mounted["fs"] == filesystem);
    assert_eq!(second.sh("md5sum mnt/buffered* mnt/direct*"), sums);
    second.run("disk unmount d");
}

#[test]
fn ext4_survives_fio_and_a_trim_and_a_move() {
    survives_fio_and_a_trim_and_a_move("ext4", "e2fsck -fn");
}

#[test]
fn xfs_survives_fio_and_a_trim_and_a_move() {
    survives_fio_and_a_trim_and_a_move("xfs", "xfs_repair -n");
}

#[test]
fn btrfs_survives_fio_and_a_trim_and_a_move() {
    survives_fio_and_a_trim_and_a_move("btrfs", "btrfs check --check-data-csum");
}

fn two_forks_mount_side_by_side(filesystem: &str) {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    mount_new(&node, filesystem);
    node.sh("echo shared >mnt/file");
    for fork in ["a", "b"] {
        node.run(&format!("disk create {fork} --from-disk d"));
        node.run(&format!("disk mount {fork} {fork}"));
        node.sh(&format!("echo {fork} >>{fork}/file"));
    }
    node.run("disk create new --size 512M");
    node.run(&format!("disk mount new new --fs {filesystem}"));
    assert_eq!(node.sh("cat mnt/file a/file b/file"), "shared\nshared\na\nshared\nb");
}

#[test]
fn two_forks_of_xfs_mount_side_by_side() {
    two_forks_mount_side_by_side("xfs");
}

#[test]
fn two_forks_of_btrfs_mount_side_by_side() {
    two_forks_mount_side_by_side("btrfs");
}

/// A memory cgroup of either version.
struct Cgroup(String);

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[test]
fn buffered_writes_under_a_tight_memory_limit_do_not_deadlock() {
    let Some(_kernel) = share_kernel() else { return };
    let (parent, limit) = match fs::exists("/sys/fs/cgroup/memory/tasks").unwrap() {
        true => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
        false => ("/sys/fs/cgroup", "memory.max"),
    };
    let cgroup = Cgroup(format!("{parent}/mica-test-{}", std::process::id()));
    let _ = fs::write(format!("{parent}/cgroup.subtree_control"), "+memory");
    let (node, path) = (lone_node(), &cgroup.0);
    mount_new(&node, "ext4");
    let pid = node.pid().unwrap();
    node.sh(&format!("mkdir {path}; echo 96M >{path}/{limit}"));
    // Without this right mica only makes a deadlock unlikely, and one could not even be killed.
    if node.try_run("doctor").stdout.contains("CAP_SYS_RESOURCE") {
        let device = node.status_of("d")["path"].as_str().unwrap().to_owned();
        let limit = format!("cat /sys/class/bdi/$(stat -c %Hr:%Lr {device})/strict_limit");
        assert_eq!(node.sh(&limit), "1");
    } else {
        node.sh(&format!("echo {pid} >{path}/cgroup.procs"));
    }
    node.sh(&format!(
        "echo $$ >{path}/cgroup.procs
        mountpoint mnt; yes | head -c 200M >mnt/file; sync mnt/file"
    ));
    node.run("disk unmount d");
    assert_eq!(node.pid(), Some(pid));
    node.run("service stop");
}

#[test]
fn imported_ext4_grows_into_its_reserved_blocks() {
    let Some(_kernel) = share_kernel() else { return };
    let mut node = lone_node();
    // The guest's /tmp is read-only.
    node.access = node.access.with("TMPDIR", node.dir.path().to_str().unwrap());
    node.sh("mkdir tree; seq 9999 >tree/file");
    node.run("snapshot import tree s --size 600M");
    node.run("snapshot export s image");
    // A container may lack the capability to grow a mounted filesystem. The guest has it.
    let grow = match has_ublk() {
        true => "mount $device mnt; resize2fs $device; umount mnt",
        false => "resize2fs $device",
    };
    node.sh(&format!(
        "mkdir mnt; truncate -s 20G image; device=$(losetup -f --show image)
        trap 'umount -q mnt || true; losetup -d $device' EXIT; {grow}"
    ));
    node.sh("e2fsck -fn image; debugfs -R 'cat file' image | cmp - tree/file");
    let facts = node.sh("dumpe2fs -h image | tr -s ' '");
    assert!(facts.contains("resize_inode") && facts.contains("Block count: 5242880"), "{facts}");
}
