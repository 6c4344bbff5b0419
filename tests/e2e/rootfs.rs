//! `rootfs`, on XFS, btrfs and ext4.

use std::fs;
use std::os::unix::fs::FileExt;

use mica_testkit::real::{Process, Volume, Writer, boot, run, tools_dir, wait_until};
use mica_testkit::{MIB, assert_same, noise};
use serde_json::{Value, json};

use crate::kernel::{own_kernel, share_kernel};
use crate::*;

const DATA_BYTES: i64 = 24 << 20;

/// A node whose root is on a new filesystem. That is `v` in its folder, with the sparse `v/image`.
fn node_on(filesystem: &str) -> (Node, Volume) {
    let (volume, mut node) = (Volume::new(filesystem, "400M"), lone_node());
    std::os::unix::fs::symlink(&volume.path, node.path("v")).unwrap();
    node.root = volume.path.join("root");
    let image = fs::File::create(node.path("v/image")).unwrap();
    image.set_len(64 << 20).unwrap();
    (0..3).for_each(|part| {
        image.write_all_at(&noise(part, 8 * MIB), part * 20 * MIB as u64).unwrap()
    });
    node.sh("chmod 444 v/image");
    (node, volume)
}

fn events(node: &Node) -> Vec<Value> {
    let text = fs::read_to_string(node.path("events")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Provisions three, checks that they are private, and releases them. Returns how much they took.
fn provision_three((node, volume): &(Node, Volume), arguments: &str, method: &str) -> i64 {
    let (source, before) = (node.sh("md5sum <v/image"), volume.used_bytes());
    for dest in ["a", "b", "c"] {
        assert_eq!(
            node.run(&format!("rootfs provision {arguments} v/{dest}"))["rootfs_method"],
            method
        );
    }
    let growth = volume.used_bytes() - before;
    node.sh("echo mine | dd of=v/a conv=notrunc,fsync");
    assert_eq!(
        node.sh("head -n1 v/a; md5sum <v/image; md5sum <v/b"),
        format!("mine\n{source}\n{source}")
    );
    node.fails(&format!("rootfs provision {arguments} v/a"), 4, "already exists");
    for dest in ["a", "b", "c"] {
        assert_eq!(node.run(&format!("rootfs release v/{dest}"))["rootfs_method"], method);
        assert!(node.path("v").join(dest).symlink_metadata().is_err());
    }
    growth
}

fn reflink_shares_and_copy_does_not(filesystem: &str) {
    let Some(_kernel) = share_kernel() else { return };
    let scene = node_on(filesystem);
    assert!(provision_three(&scene, "v/image", "reflink") < 4 << 20);
    let copied = provision_three(&scene, "v/image --backend copy", "copy");
    assert!((3 * DATA_BYTES - (1 << 20)..4 * DATA_BYTES).contains(&copied), "{copied}");

    let (node, _) = &scene;
    node.fails("rootfs provision v/image outside --backend reflink", 1, "different filesystems");
    assert!(!node.path("outside").exists() && !node.root.exists());
    assert_eq!(node.run("rootfs provision v/image outside")["rootfs_method"], "plain-copy");
    assert_eq!(
        node.sh("cmp outside v/image; du -m outside | cut -f1").parse::<i64>().unwrap() / 2,
        12
    );
}

#[test]
fn on_xfs_reflink_shares_and_copy_does_not() {
    reflink_shares_and_copy_does_not("xfs");
}

#[test]
fn on_btrfs_reflink_shares_and_copy_does_not() {
    reflink_shares_and_copy_does_not("btrfs");
}

#[test]
fn on_ext4_auto_copies_and_says_why_and_lazy_takes_no_room() {
    let Some(_kernel) = share_kernel() else { return };
    let scene = node_on("ext4");
    let (node, _) = &scene;
    node.fails(
        "rootfs provision v/image v/a --backend reflink --events events",
        1,
        "does not support reflink",
    );
    assert!(
        provision_three(&scene, "v/image --backend CURRENT --events events", "copy")
            > 2 * DATA_BYTES
    );
    let [failed, copied, ..] = &events(node)[..] else { panic!() };
    assert!(
        failed["ok"] == false
            && failed["rootfs_backend"] == "reflink"
            && failed["rootfs_method"].is_null()
    );
    assert!(
        copied["rootfs_backend"] == "auto"
            && copied["duration_ms"].is_number()
            && copied["time"].is_string()
    );
    assert!(copied["fallback_reason"].as_str().unwrap().contains("does not support reflink"));

    node.run("snapshot import v/image base");
    assert!(provision_three(&scene, "base", "lazy") < 4 << 20);
    // Two forks were read whole.
    assert!(node.run("cache status")["used_bytes"].as_i64() < Some(DATA_BYTES + (1 << 20)));
    assert_eq!(node.run("status")["disks"], json!([]));

    let results = node.run("rootfs bench v/image v --count 3 --parallel 2 --snapshot base");
    let [lazy, _, copy] = &results["backends"].as_array().unwrap()[..] else { panic!("{results}") };
    assert!(lazy["methods"] == json!({"lazy": 3}) && lazy["growth_bytes"].as_i64() < Some(4 << 20));
    // The root is on the same filesystem, and may still be freeing what the lazy forks took.
    assert!(copy["growth_bytes"].as_i64() > Some(3 * DATA_BYTES - (4 << 20)), "{copy}");
    assert_eq!(copy["apparent_bytes"], 3 * 64 * MIB);
    assert!(results["skipped"]["reflink"].is_string());
    assert_eq!(node.sh("ls v | xargs"), "image lost+found root");
}

#[test]
fn full_disk_or_a_kill_leaves_no_file_and_release_takes_only_its_own() {
    let Some(_kernel) = share_kernel() else { return };
    let (node, _volume) = &node_on("ext4");
    node.sh(&format!("! strace -fo /dev/null -e inject=sendfile:signal=KILL:when=2 {MICA} rootfs provision v/image v/a --backend copy"));
    node.run("rootfs provision v/image made");
    node.sh("head -c 1G /dev/zero >v/hog || truncate -s -9M v/hog");
    node.fails("rootfs provision v/image v/a", 1, "No space left");
    assert_eq!(node.sh("ls -A v | xargs"), "hog image lost+found");

    node.sh("cp -a made twin; ln -s made link; mv made moved");
    for other in ["v/image", "twin", "link", "v/lost+found"] {
        node.fails(&format!("rootfs release {other}"), 1, "left as it is");
    }
    node.fails("rootfs provision moved new --events moved", 2, "is an image");
    node.fails("rootfs provision moved new --backend zfs", 2, "is no backend");
    assert_eq!(node.run("rootfs release moved")["rootfs_method"], "plain-copy");
    assert!(node.run("rootfs release moved")["rootfs_method"].is_null());
}

#[test]
fn hundred_at_once_are_all_right_and_each_has_its_event() {
    let Some(_kernel) = share_kernel() else { return };
    let (node, _volume) = &node_on("xfs");
    node.sh("truncate -s 300K v/image");
    node.run("snapshot import v/image base");
    let at_once = |line: &(dyn Fn(usize) -> String + Sync)| {
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..100)
                .map(|number| scope.spawn(move || node.try_run(&line(number)).code))
                .collect();
            threads
                .into_iter()
                .filter_map(|thread| thread.join().unwrap())
                .filter(|&code| code == 0)
                .count()
        })
    };
    for source in ["v/image", "base"] {
        assert_eq!(
            at_once(&|number| format!("rootfs provision {source} v/{number} --events events")),
            100
        );
        node.sh("for number in $(seq 0 99); do cmp v/image v/$number; done");
        assert_eq!(events(node).iter().filter(|event| event["ok"] == true).count(), 100);
        assert_eq!(at_once(&|number| format!("rootfs release v/{number}")), 100);
        assert_eq!(at_once(&|number| format!("rootfs provision {source} v/{}", number % 25)), 25);
        assert_eq!(at_once(&|number| format!("rootfs release v/{number}")), 100);
        node.sh("rm events");
    }
    assert_eq!(node.run("status")["disks"], json!([]));
}

/// With the snapshot `base` of these bytes, and its lazy fork at `dest`.
fn node_with_lazy_dest(data: &[u8]) -> Node {
    let node = lone_node();
    fs::write(node.path("image"), data).unwrap();
    node.run("snapshot import image base");
    node.run("rootfs provision base dest");
    node
}

#[test]
fn lazy_file_maps_privately_and_keeps_its_size() {
    let Some(_kernel) = share_kernel() else { return };
    let data = noise(1, 3 * MIB);
    let node = node_with_lazy_dest(&data);
    let file = fs::File::open(node.path("dest")).unwrap();
    // SAFETY: nobody changes the file while it is mapped.
    #[expect(unsafe_code)]
    let mut map = unsafe { memmap2::MmapOptions::new().map_copy(&file) }.unwrap();
    drop(file);
    node.run("service restart");
    map[5000] ^= 1;
    assert!(map[5000] != data[5000] && map[5001..] == data[5001..]);
    assert_same(&fs::read(node.path("dest")).unwrap(), &data);
    node.fails("rootfs release dest", 4, &format!("(pid {})", std::process::id()));
    drop(map);

    assert!(fs::write(node.path("dest"), "truncated").is_err());
    node.sh("chown 12:34 dest; chmod 640 dest");
    node.kill();
    assert_eq!(
        node.sh("stat -Lc '%F %s %u:%g %a' dest"),
        format!("regular file {} 12:34 640", data.len())
    );
    node.run("rootfs release dest");
}

#[test]
fn lazy_file_rides_through_restarts_and_can_be_persisted() {
    let Some(_kernel) = share_kernel() else { return };
    let node = node_with_lazy_dest(&vec![7; 16 * MIB]);
    let writer = Writer::start(&node.path("dest"));
    let name = node.run("rootfs ls")[0]["name"].as_str().unwrap().to_owned();
    node.fails(&format!("snapshot create {name} s"), 4, "disk persist");
    let restart = || drop(node.run("service restart"));
    for event in [
        &restart as &dyn Fn(),
        &|| node.kill(),
        &|| drop(node.run(&format!("disk persist {name}"))),
        &restart,
    ] {
        writer.wait_for_progress();
        event();
    }
    writer.wait_for_progress();
    let records = writer.finish();
    node.run("service stop --force");
    node.run("service start");
    Writer::check(&node.path("dest"), records);
    node.run("rootfs release dest");
    Writer::check(node.device(&name).as_ref(), records);
}

#[test]
fn leaked_forks_are_listed_and_released_unless_they_are_in_use() {
    let Some(_kernel) = share_kernel() else { return };
    let node = node_with_lazy_dest(&[7; 4096]);
    node.sh("mkdir job");
    for dest in ["job/idle", "job/busy", "job/named"] {
        node.run(&format!("rootfs provision base {dest}"));
    }
    let vm = Process::spawn(
        Command::new("sleep").arg("600").stdin(fs::File::open(node.path("job/busy")).unwrap()),
    );
    node.sh("rm -r job; cp -a dest alias");
    let leaked = || {
        node.run("rootfs ls")
            .as_array()
            .unwrap()
            .iter()
            .filter(|fork| fork["leaked"] == true)
            .count()
    };
    assert_eq!(leaked(), 3);
    node.fails("rootfs release alias", 1, "left as it is");
    assert_eq!(node.run("rootfs release job/named")["rootfs_method"], "lazy");
    node.fails("rootfs release --leaked -y", 4, "sleep");
    assert_eq!(leaked(), 1);
    drop(vm);
    node.run("rootfs release --leaked -y");
    assert_eq!((leaked(), fs::read(node.path("dest")).unwrap()), (0, vec![7; 4096]));
    node.fails("rootfs provision nothing new", 3, "snapshot import");
}

#[test]
fn moved_link_keeps_its_fork() {
    let Some(_kernel) = share_kernel() else { return };
    let node = node_with_lazy_dest(&[7; 4096]);
    node.sh("mv dest renamed");
    node.run("rootfs release dest");
    node.run("rootfs release --leaked -y");
    node.sh("printf mine | dd of=renamed conv=notrunc; mkdir job; mv renamed job/moved");
    node.fails("rootfs release dest", 2, "deleted or moved");
    assert_eq!(node.sh("head -c4 job/moved"), "mine");
    node.run("rootfs release job/moved");
    assert_eq!(node.run("rootfs ls"), json!([]));
}

#[test]
fn fork_that_is_open_in_another_namespace_is_not_released() {
    let Some(_kernel) = own_kernel() else { return };
    let node = node_with_lazy_dest(&[7; 4096]);
    let mut jailed = Command::new("unshare");
    jailed.args(["-m", "sh", "-c", "exec 3<dest; touch open; exec sleep 600"]);
    let vm = Process::spawn(jailed.current_dir(node.path("")));
    wait_until("it has the file", || node.path("open").exists());
    node.kill();
    node.fails("rootfs release dest", 4, "sleep");
    drop(vm);
    node.run("rootfs release dest");
}

#[test]
fn fork_whose_writer_waits_for_room_can_be_released() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    node.run("service start --log-limit 16M");
    fs::File::create(node.path("image")).unwrap().set_len(64 << 20).unwrap();
    node.run("snapshot import image base");
    node.run("rootfs provision base dest");
    let file = fs::File::options().write(true).open(node.path("dest")).unwrap();
    let writer = std::thread::spawn(move || file.write_all_at(&noise(1, 64 * MIB), 0));
    wait_until("the log is full", || node.run("status")["disks"][0]["last_error"].is_string());
    node.run("rootfs release dest");
    assert!(writer.join().unwrap().is_err());
}

#[test]
fn lazy_dest_boots() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    run(node.command("snapshot import").arg(tools_dir().join("debian.raw")).arg("debian"));
    node.run("rootfs provision debian rootfs.ext4");
    assert!(boot(node.path("rootfs.ext4").to_str().unwrap()).contains("BOOT NUMBER 1"));
    node.sh("e2fsck -fn rootfs.ext4");
    node.run("rootfs release rootfs.ext4");
}
