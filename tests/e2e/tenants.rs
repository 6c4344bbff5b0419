//! What the sandboxes of one node share, and what keeps them apart: memory snapshots and quotas.

use std::fs;
use std::io::ErrorKind::{ReadOnlyFilesystem, StorageFull};
use std::os::unix::fs::{FileExt, MetadataExt};

use memmap2::MmapMut;
use mica_testkit::real::{run, wait_until};
use mica_testkit::{MIB, assert_same, noise};
use serde_json::json;

use crate::kernel::share_kernel;
use crate::*;

fn import(node: &Node, snapshot: &str, data: &[u8]) {
    fs::write(node.path("image"), data).unwrap();
    node.run(&format!("snapshot import image {snapshot}"));
}

/// Maps the file as a VMM does when it restores a guest's memory.
fn restore(node: &Node, dest: &str) -> MmapMut {
    let file = fs::File::open(node.path(dest)).unwrap();
    // SAFETY: nobody changes the file while it is mapped.
    #[expect(unsafe_code)]
    unsafe { memmap2::MmapOptions::new().map_copy(&file) }.unwrap()
}

/// The bytes that the guests of all attached disks have read since the daemon started.
fn bytes_read(node: &Node) -> u64 {
    let activity = node.api("GET /v1/activity", &[], json!(null)).body;
    let disks = activity["disks"].as_array().unwrap().iter();
    disks.map(|disk| disk["counts"]["client_read_bytes"].as_u64().unwrap()).sum()
}

fn identity(node: &Node, dest: &str) -> (u64, u64) {
    node.path(dest).metadata().map(|it| (it.dev(), it.ino())).unwrap()
}

#[test]
fn read_only_files_share_their_pages_through_restarts_until_the_last_is_released() {
    let Some(_kernel) = share_kernel() else { return };
    let (node, data) = (lone_node(), noise(1, 12 * MIB));
    import(&node, "mem", &data);
    std::thread::scope(|scope| {
        for dest in ["a", "b", "c"] {
            let node = &node;
            scope.spawn(move || node.run(&format!("rootfs provision mem {dest} --read-only")));
        }
    });
    let shared = identity(&node, "a");
    assert_eq!([identity(&node, "b"), identity(&node, "c")], [shared; 2]);
    assert_eq!(fs::write(node.path("a"), "x").unwrap_err().kind(), ReadOnlyFilesystem);
    assert_eq!(node.path("a").metadata().unwrap().mode() & 0o227, 0);

    let mut first = restore(&node, "a");
    assert_same(&first[..2 * MIB], &data[..2 * MIB]);
    first[0] ^= 1;
    // After the restart nothing has been read, so a page that was dropped would show.
    node.run("service restart");
    let last = restore(&node, "c");
    assert_same(&last[..MIB], &data[..MIB]);
    assert_same(&first[1..MIB], &data[1..MIB]);
    assert_eq!(bytes_read(&node), 0);

    node.fails("rootfs release a", 4, &format!("(pid {})", std::process::id()));
    drop(first);
    node.run("rootfs release a");
    node.kill();
    node.run("rootfs provision mem d --read-only");
    assert_eq!(identity(&node, "d"), shared);
    assert_same(&last[..6 * MIB], &data[..6 * MIB]);
    for dest in ["b", "d"] {
        node.run(&format!("rootfs release {dest}"));
    }
    assert_same(&last, &data);
    assert!(bytes_read(&node) > 0);

    // Another version under the same name has a file of its own.
    node.run("snapshot delete mem -y");
    import(&node, "mem", &noise(2, 12 * MIB));
    for dest in ["e", "f"] {
        node.run(&format!("rootfs provision mem {dest} --read-only"));
    }
    drop(last);
    node.run("service stop --force");
    node.run("service start");
    assert_eq!(identity(&node, "e"), identity(&node, "f"));
    assert_same(&restore(&node, "f"), &noise(2, 12 * MIB));
    assert_same(&restore(&node, "c"), &data);

    let folder = fs::read_link(node.path("c")).unwrap().parent().unwrap().to_owned();
    for dest in ["c", "e", "f"] {
        node.run(&format!("rootfs release {dest}"));
    }
    assert_eq!(node.run("status")["disks"], json!([]));
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
    let descriptors = format!("ls -l /proc/{}/fd", node.pid().unwrap());
    wait_until("no session is left", || {
        !node.sh(&format!("{descriptors} || true")).contains("fuse")
    });
}

#[test]
fn vmm_merges_its_dirty_pages_into_a_fork() {
    let Some(_kernel) = share_kernel() else { return };
    let (node, mut data) = (lone_node(), noise(1, 4 * MIB));
    import(&node, "mem", &data);
    node.run("rootfs provision mem next --label vm=17 --set quota=1M");
    let name = node.run("rootfs ls")[0]["name"].as_str().unwrap().to_owned();
    assert_eq!(node.run(&format!("disk show {name}"))["labels"], json!({"vm": "17"}));

    // These are Firecracker's calls for a diff snapshot.
    let mut options = fs::File::options();
    let file = options.write(true).create(true).truncate(false).open(node.path("next")).unwrap();
    file.set_len(4 * MIB as u64).unwrap();
    for at in [8192, 3 * MIB] {
        data[at..][..4096].fill(7);
        file.write_all_at(&data[at..][..4096], at as u64).unwrap();
    }
    file.sync_all().unwrap();
    for size in [0, MIB, 8 * MIB] {
        assert!(file.set_len(size as u64).is_err(), "{size}");
    }
    assert!(options.truncate(true).open(node.path("next")).is_err());
    let error = file.write_all_at(&data[MIB..3 * MIB], MIB as u64).unwrap_err();
    assert_eq!(error.kind(), StorageFull);

    node.run(&format!("disk persist {name}"));
    node.run(&format!("snapshot create {name} mem-2"));
    node.run("rootfs provision mem-2 restored --read-only");
    assert_same(&restore(&node, "restored"), &data);
    drop(file);
    node.fails("rootfs provision image copy --read-only", 2, "snapshot import");
    node.fails("rootfs provision mem bad --set quota=lots", 2, "quota");
    for dest in ["next", "restored"] {
        node.run(&format!("rootfs release {dest}"));
    }
}

#[test]
fn every_ephemeral_disk_gets_the_quota_of_the_config_or_the_flag() {
    let node = lone_node();
    fs::write(node.path("config.toml"), "ephemeral-quota = '2M'").unwrap();
    node.run("service start --config config.toml");
    let mut client = node.attach("job --create --size 64M --ephemeral");
    client.write(0, &noise(1, 2 * MIB));
    assert_eq!(client.try_write(2 << 20, &[1; 512]).unwrap_err().kind(), StorageFull);
    client.write(0, &noise(2, MIB));
    node.attach("kept --create --size 64M").write(0, &noise(1, 4 * MIB));
    assert!(node.status_of("kept")["quota"].is_null());

    node.run("service restart --ephemeral-quota 3M");
    node.kill();
    let mut client = node.attach("job");
    client.write(2 << 20, &noise(3, MIB));
    assert_eq!(client.try_write(3 << 20, &[1; 512]).unwrap_err().kind(), StorageFull);
    node.run("disk set job quota=4M");
    let status = node.status_of("job");
    assert_eq!([&status["quota"], &status["quota_used_bytes"]], [4 * MIB, 3 * MIB]);
    let metrics = run(&mut node.curl("/v1/metrics"));
    assert!(metrics.contains(r#"mica_disk_quota_used_bytes{disk="job"} 3145728"#), "{metrics}");
}

#[test]
fn exclusive_attach_fails_if_the_disk_exists() {
    let node = lone_node();
    for (disk, flag) in [("a", ""), ("b", "--ephemeral")] {
        let arguments = format!("{disk} --create --size 1M {flag}");
        assert_eq!(node.attach_nbd(&format!("{arguments} --exclusive"))["created"], true);
        node.fails(&format!("disk attach {arguments} --exclusive"), 4, "already exists");
        assert_eq!(node.attach_nbd(&arguments)["created"], false);
    }
    node.run("disk detach a");
    node.fails("disk attach a --create --size 1M --exclusive", 4, "already exists");
    assert!(node.status_of("a").is_null());
    assert_eq!(node.attach_nbd("a --create --size 1M")["created"], false);
    node.fails("disk attach a --exclusive", 2, "--create");
}

#[test]
fn larger_fork_grows_its_filesystem() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    node.sh("truncate -s 320M image; mkfs.xfs -q image");
    node.run("snapshot import image base");
    node.fails("disk create small --from-snapshot base --size 16M", 2, "smaller than its source");
    node.fails("disk create both --from-snapshot base --from-disk d", 2, "--from-disk");
    assert_eq!(node.run("disk create d --from-snapshot base --size 512M")["size"], 512 * MIB);
    node.device("e --create --from-disk d --size 1G --ephemeral");
    node.run("disk mount e mnt --no-persist");
    let mib: u64 = node.sh("df -m --output=size mnt | tail -n1").trim().parse().unwrap();
    assert!(mib > 900, "{mib} MiB");
    node.run("disk unmount e");
}
