//! `disk mount` and `disk unmount`.

use mica_testkit::real::{Process, Writer};
use mica_testkit::{MIB, noise};

use super::*;

#[test]
fn mount_has_its_owner_and_its_bare_folder_refuses_writes() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    node.run("disk create d --size 64M");
    let dir = node.path("my data/d");
    for _repeat in 0..2 {
        mica_testkit::real::run(node.command("disk mount d --owner 123:456").arg(&dir));
    }
    assert_eq!(node.sh("stat -c %u:%g 'my data/d'"), "123:456");
    assert!(node.sh("findmnt -no OPTIONS 'my data/d'").contains("nosuid,nodev"));
    assert_eq!(node.status_of("d")["mountpoint"], dir.to_str().unwrap());
    node.fails("disk mount d other", 4, "Unmount it first");
    node.fails("disk detach d", 4, "disk unmount");

    std::os::unix::fs::symlink(&dir, node.path("twin")).unwrap();
    node.run("disk create twin --size 1M");
    node.fails("disk unmount twin", 2, "Write ./twin");

    let user = Process::spawn(Command::new("sleep").arg("600").current_dir(&dir));
    node.fails("disk unmount d", 4, &format!("sleep (pid {})", user.0.id()));
    drop(user);
    assert_eq!(node.run("disk unmount d")["point"], node.run("disk unmount d")["point"]);
    assert!(node.run("disk ls")[0]["owner"].is_null());
    assert!(fs::write(dir.join("stray"), "").is_err());
}

#[test]
fn only_a_disk_that_was_never_written_is_formatted() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    node.attach("raw --create --size 64M").write(63 * MIB as u64, b"precious");
    node.run("disk detach raw");
    node.fails("disk mount raw mnt", 1, "formats only a new disk");
    assert!(node.status_of("raw").is_null());
    assert_eq!(node.attach("raw").read(0, MIB), vec![0; MIB]);

    node.run("disk create d --size 64M");
    node.fails("disk mount d root", 4, "is not empty");
    node.fails("disk mount d mnt --owner nobody-at-all", 2, "no user");
    // XFS needs more room, and what it leaves must not count as data.
    node.fails("disk mount d mnt --fs xfs", 1, "mkfs.xfs failed");
    node.run("disk mount d mnt --no-persist");
    node.run("disk unmount d");
    node.fails("disk mount d mnt --fs btrfs", 4, "which is ext4");
    node.sh("touch mnt/unlocked");
}

#[test]
fn unreadable_disk_is_not_taken_for_blank() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = folder_pair();
    first.attach("d --create --size 64M").write(0, &noise(1, 4 * MIB));
    first.run("disk detach d");
    first.sh("cp -a store sound");
    scramble_chunks(&first);
    second.fails("disk mount d mnt", 1, "cannot be read");
    first.sh("cp -a sound/chunks store/; for pack in store/packs/*/*; do echo >$pack; done");
    node(&first.access).fails("disk mount d mnt", 1, "damaged");
    first.sh("cp -a sound/packs store/");
    assert_eq!(second.attach("d --force").read(0, 4 * MIB), noise(1, 4 * MIB));
}

#[test]
fn snapshot_of_a_mounted_disk_is_clean_and_the_writer_goes_on() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    mount_new(&node, "ext4");
    let writer = Writer::start(&node.path("mnt/busy"));
    node.sh("echo unsynced >mnt/file");
    node.run("snapshot create d s");
    writer.wait_for_progress();
    node.fails("snapshot create d s", 4, "already exists");
    writer.wait_for_progress();
    writer.finish();
    node.run("snapshot export s s.raw");
    assert!(!node.sh("e2fsck -fn s.raw; dumpe2fs -h s.raw").contains("needs_recovery"));
    assert_eq!(node.sh("debugfs -R 'cat file' s.raw"), "unsynced");
}

#[test]
fn new_end_of_a_loop_device_is_readable_when_it_grows_during_writes() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    let device = node.device("d --create --size 16M --frontend loop");
    let writer = Writer::start(device.as_ref());
    for mib in 17..80 {
        writer.wait_for_progress();
        node.run(&format!("disk resize d --size {mib}M"));
        let last = format!("dd if={device} bs=1M skip={} iflag=direct | wc -c", mib - 1);
        assert_eq!(node.sh(&last), MIB.to_string());
    }
    writer.finish();
}

#[test]
fn resize_grows_the_filesystem_or_says_how() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    mount_new(&node, "xfs");
    let mib = || node.sh("df -BM --output=size mnt | tr -dc 0-9").parse::<u64>().unwrap();
    let resized = node.run("disk resize d --size 2G");
    if !devices_grow_in_use() {
        let note = resized["note"].as_str().unwrap();
        assert!(note.contains("Linux 6.16") && note.contains("Unmount and mount"), "{note}");
        node.run("disk unmount d");
        node.run("disk mount d mnt");
    }
    assert!(mib() > 1900, "{resized}");

    node.device("idle --create --size 1M");
    node.run("disk resize idle --size 3M");
    assert_eq!(node.sh(&format!("blockdev --getsize64 {}", node.device("idle"))), "3145728");
}

#[test]
fn filesystem_never_grows_over_data_behind_it() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    let device = node.device("d --create --size 1G --frontend loop");
    node.sh(&format!(
        "mkfs.xfs -qd size=400m {device}; echo precious | dd of={device} bs=1M seek=400 conv=fsync"
    ));
    node.run("disk mount d mnt");
    assert!(
        node.run("disk resize d --size 2G")["note"].as_str().unwrap().contains("data behind it")
    );
    assert_eq!(
        node.sh(&format!("dd if={device} bs=1M skip=400 count=1 iflag=direct | head -n1")),
        "precious"
    );
}

#[test]
fn bind_mounts_neither_hide_a_filesystem_from_a_snapshot_nor_go_in_a_failed_unmount() {
    let Some(_kernel) = own_kernel() else { return };
    let node = lone_node();
    mount_new(&node, "ext4");
    let snapshot_has = |name: &str| {
        node.run(&format!("snapshot create d {name}"));
        node.run(&format!("snapshot export {name} {name}.raw"));
        node.sh(&format!("debugfs -R 'cat {name}' {name}.raw")) == "unsynced"
    };
    node.sh("touch mnt/file bound; mount --bind mnt/file bound; echo unsynced >mnt/one");
    assert!(snapshot_has("one"));

    let mut container = Command::new("unshare");
    container.args(["--mount", "sh", "-c", "cd mnt; touch ready; exec sleep 600"]);
    let container = Process::spawn(container.current_dir(node.dir.path()));
    mica_testkit::real::wait_until("it has its namespace", || node.path("mnt/ready").exists());
    node.fails("disk unmount d", 4, "sleep");
    node.sh(&format!("umount bound mnt; echo unsynced >/proc/{}/cwd/two", container.0.id()));
    assert!(snapshot_has("two"));
}

#[test]
fn mount_returns_as_it_was_and_keeps_its_folder_meanwhile() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    mount_new(&node, "ext4");
    node.fails("disk mount d mnt --fs xfs", 4, "which is ext4");
    node.run("disk mount d mnt --owner 12:34");
    node.run("disk unmount d");
    node.device("d --read-only");
    node.run("disk mount d mnt");
    assert_eq!(node.try_run("service unmount d").code, Some(0));
    node.run("disk create other --size 64M");
    node.fails("disk mount other mnt", 4, "is to return");
    assert_eq!(node.try_run("service mount d").code, Some(0));
    assert_eq!(node.sh("stat -c %u:%g mnt; findmnt -no OPTIONS mnt | cut -d, -f1"), "12:34\nro");
}
