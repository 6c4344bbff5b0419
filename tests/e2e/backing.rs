//! A local device as a disk's backing, and the cache's controls.

use std::fs;

use mica_testkit::{MIB, assert_same, noise};

use crate::kernel::share_kernel;
use crate::*;

#[test]
fn cached_pages_of_a_file_survive_a_restart_but_not_a_write_by_someone_else() {
    let (node, mut data) = (lone_node(), noise(1, 8 * MIB));
    fs::write(node.path("hdd"), &data).unwrap();
    node.run("disk create d --device hdd");
    let mut client = node.attach("d");
    assert_same(&client.read_all(), &data);
    node.run("service restart");
    assert_eq!(node.run("cache status")["used_bytes"], 8 * MIB);
    assert_same(&client.read_all(), &data);

    drop(client);
    node.run("service stop --force");
    data[5 * MIB + 8192] ^= 1;
    fs::write(node.path("hdd"), &data).unwrap();
    assert_same(&node.attach("d").read_all(), &data);
}

#[test]
fn file_is_cached_in_place_through_a_kill_and_stands_alone_afterwards() {
    let (node, mut data) = (lone_node(), noise(1, 4 * MIB + 512));
    fs::write(node.path("hdd"), &data).unwrap();
    node.run("service start --cache-line 8K");
    node.run("disk create d --device hdd --mode WB");
    assert_eq!(node.run("disk set d cleaning=nop")["settings"]["mode"], "write-back");
    let mut client = node.attach("d");
    assert_same(&client.read_all(), &data);
    client.write(5000, b"dirty");
    assert_same(&fs::read(node.path("hdd")).unwrap(), &data);
    data[5000..][..5].copy_from_slice(b"dirty");
    node.kill();
    let mut client = node.attach("d");
    assert_same(&client.read_all(), &data);

    node.run("disk set d mode=write-through");
    for at in [MIB + 1, data.len() - 7] {
        client.write(at as u64, b"through");
        data[at..][..7].copy_from_slice(b"through");
        assert_same(&fs::read(node.path("hdd")).unwrap(), &data);
    }
    for line in [
        "snapshot create d s",
        "disk history d",
        "disk resize d --size 1G",
        "disk create e --from-disk d",
    ] {
        node.fails(line, 4, "on a local device");
    }
    node.fails("disk create d --size 1M", 4, "already exists");
    node.sh("ln hdd link; cp hdd other");
    node.fails("disk create e --device link", 1, "the device of disk");
    for source in ["--size 1M", "--device other"] {
        node.fails(&format!("disk attach d --create {source}"), 4, "another backing");
    }
    node.fails("disk create e --device nothing", 1, "it is missing");
    node.fails("disk set d mode=fast", 2, "write-around");
    assert_eq!(node.run("disk ls")[0]["device"], node.path("hdd").to_str().unwrap());
    node.run("disk detach d");
    let mut reader = node.attach("d --read-only");
    assert!(reader.try_write(0, b"no").is_err() && reader.read(5000, 5) == b"dirty");
    for line in ["disk detach d", "disk detach d", "disk delete d -y"] {
        node.run(line);
    }
    node.fails("disk show d", 3, "does not exist");
    assert_same(&fs::read(node.path("hdd")).unwrap(), &data);
}

#[test]
fn log_outlasts_a_file_that_is_replaced_goes_missing_and_grows() {
    let node = lone_node();
    fs::write(node.path("hdd"), noise(1, MIB)).unwrap();
    node.attach("d --create --device hdd --mode write-back").write(100_000, b"kept");
    node.sh("cp hdd copy; rm hdd");
    node.fails("disk detach d", 1, "deleted, replaced");
    node.kill();
    node.fails("disk attach d", 1, "4 B of unsaved writes");
    assert_eq!(node.status_of("d")["unsaved_bytes"], 4);
    node.fails("disk attach d --keep-device", 2, "Add -y");
    node.sh("mv copy hdd; truncate -s 2M hdd");
    node.run("disk detach d");
    assert_eq!(&fs::read(node.path("hdd")).unwrap()[100_000..][..4], b"kept");
    node.fails("disk attach d", 1, "create it again");
}

#[test]
fn other_device_at_the_same_path_is_not_served_even_if_nothing_is_unsaved() {
    let node = lone_node();
    fs::write(node.path("hdd"), noise(1, MIB)).unwrap();
    node.attach("d --create --device hdd").write(0, b"mine");
    node.kill();
    fs::write(node.path("hdd"), noise(2, MIB)).unwrap();
    node.fails("disk attach d", 4, "it is another device");
    node.run("disk detach d");
    assert_same(&node.attach("d").read_all(), &noise(2, MIB));
}

#[test]
fn stats_count_by_class() {
    let node = lone_node();
    fs::write(node.path("hdd"), noise(1, 4 * MIB)).unwrap();
    fs::write(node.path("bad.csv"), "0,unclassified,22,1\n1,metadata&done,0,1\n").unwrap();
    node.fails("cache classes --load bad.csv", 2, "line 2: `metadata`");
    fs::write(
        node.path("rules.csv"),
        "IO class id,IO class name,Eviction priority,Allocation\r\n7,lba:ge:4096,,0\r\n",
    )
    .unwrap();
    node.run("cache classes --load rules.csv");
    node.run("service restart");
    let mut client = node.attach("d --create --device hdd --mode write-back");
    for (at, len) in [(MIB, 65536), (MIB, 65536), (MIB, 131072), (3 * MIB, 4096)] {
        client.read(at as u64, len);
    }
    client.write(MIB as u64, &[1; 4096]);
    let stats = node.run("disk stats d");
    let names = [
        "read_full_misses",
        "read_hits",
        "read_partial_misses",
        "read_pass_through",
        "write_hits",
        "dirty_bytes",
        "clean_bytes",
        "backing_read_bytes",
    ];
    assert_eq!(
        names.map(|name| stats[name].as_u64().unwrap()),
        [1, 1, 1, 1, 1, 4096, 131072, 135168]
    );
    assert_eq!(stats["classes"][1]["read_pass_through"], 1);
    let print = |line| mica_testkit::real::run(&mut node.command(line));
    assert!(print("disk stats").contains("read partial misses"));
    assert!(print("disk stats d --csv --reset").lines().last().unwrap().starts_with("d,7,"));
    assert_eq!(node.run("disk stats")["read_hits"], 0);
}

#[test]
fn block_device_is_held_alone_and_its_filesystem_mounts_before_and_after() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    node.sh("truncate -s 64M image; mke2fs -qt ext4 -b 4096 image; mkdir bare");
    let device = node.sh("losetup --find --show --sector-size 4096 image");
    let checks = || {
        node.sh(&format!("mount {device} bare; echo before >bare/file"));
        node.fails(&format!("disk create d --device {device}"), 1, "it is mounted");
        node.fails("disk create d --device image", 1, "it is mounted");
        node.sh("umount bare");
        node.run(&format!("disk create d --device {device} --mode write-back"));
        node.fails("disk create e --device image", 1, "the device of disk");
        node.sh(&format!("blockdev --setro {device}"));
        let refused = node.try_run("disk attach d");
        node.sh(&format!("blockdev --setrw {device}"));
        assert!(refused.stderr.contains("it is read-only"));
        node.run("disk mount d mnt --no-persist");
        node.sh(&format!("if mount {device} bare || flock -sn {device} true; then exit 1; fi; echo cached >>mnt/file; sync mnt/file"));
        node.run("service restart");
        node.sh("echo restarted >>mnt/file; fstrim mnt");
        assert!(node.try_run("disk unmount d").stdout.contains("its device has all of its data"));
        assert_eq!(
            node.sh(&format!(
                "e2fsck -fn {device} >/dev/null 2>&1; mount {device} bare; cat bare/file"
            )),
            "before\ncached\nrestarted"
        );
    };
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(checks));
    node.sh(&format!("umount bare || true; losetup -d {device}"));
    outcome.unwrap();
}
