//! This version beside release 1 itself, which `scripts/build-release-1` builds.

use std::collections::BTreeMap;
use std::fs;

use mica_testkit::real::{Fault, Proxy, S3Server, Writer, run, tools_dir, wait_until};
use mica_testkit::{MIB, assert_same, noise};
use serde_json::json;

use crate::kernel::{devices_grow_in_use, mount_new, share_kernel};
use crate::*;

fn old_node(access: &StoreAccess) -> Node {
    let binary = tools_dir().join("release-1/mica");
    assert!(binary.exists(), "{binary:?} is missing. scripts/test builds it.");
    Node::new(binary.to_str().unwrap(), access)
}

#[track_caller]
fn assert_upgraded(node: &Node) {
    let program = fs::read_link(format!("/proc/{}/exe", node.pid().unwrap())).unwrap();
    assert_eq!(program, fs::canonicalize(MICA).unwrap());
}

#[test]
fn upgrade_under_a_mounted_disk_keeps_its_unsaved_writes() {
    let Some(_kernel) = share_kernel() else { return };
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (mut upgraded, data) = (old_node(&proxy.access), noise(1, 6 * MIB));
    upgraded.run("store init");
    mount_new(&upgraded, "ext4");

    // With the store out of reach, only the log can carry these writes to the next daemon.
    proxy.set(Fault::Hang);
    fs::write(upgraded.path("mnt/before"), &data).unwrap();
    upgraded.sh("sync mnt/before");
    let writer = Writer::start(&upgraded.path("mnt/during"));
    writer.wait_for_progress();
    upgraded.binary = MICA.into();
    upgraded.run("service restart");
    assert_upgraded(&upgraded);
    writer.wait_for_progress();
    assert!(upgraded.status_of("d")["unsaved_bytes"].as_u64() >= Some(data.len() as u64));

    // The daemon that replaces a killed one has to be of the new version too.
    upgraded.kill();
    wait_until("another daemon answers", || upgraded.pid().is_some());
    assert_upgraded(&upgraded);
    writer.wait_for_progress();
    let records = writer.finish();
    proxy.set(Fault::None);
    upgraded.run("disk unmount d");

    for reader in [node(&server.access()), old_node(&server.access())] {
        reader.sh(&format!("e2fsck -fn {}", reader.device("d")));
        reader.run("disk mount d mnt");
        assert_same(&fs::read(reader.path("mnt/before")).unwrap(), &data);
        Writer::check(&reader.path("mnt/during"), records);
        reader.run("disk unmount d");
    }
}

#[test]
fn resize_grows_a_mounted_device_that_release_1_made() {
    let Some(_kernel) = share_kernel() else { return };
    let (mut node, data) = (old_node(&StoreAccess::default()), noise(1, MIB));
    mount_new(&node, "xfs");
    let writer = Writer::start(&node.path("mnt/during"));
    writer.wait_for_progress();
    node.binary = MICA.into();
    node.run("service restart");
    assert_upgraded(&node);
    let resized = node.run("disk resize d --size 2G");
    assert_eq!(resized["note"].is_null(), devices_grow_in_use(), "{resized}");

    // The new size has to outlast the daemon that set it.
    node.run("service restart");
    writer.wait_for_progress();
    let records = writer.finish();
    if !devices_grow_in_use() {
        node.run("disk unmount d");
        node.run("disk mount d mnt");
    }
    fs::write(node.path("data"), &data).unwrap();
    node.sh("fallocate -l 1500M mnt/large; dd if=data of=mnt/large bs=1M seek=1499 conv=fsync");
    node.run("disk unmount d");
    node.run("disk mount d mnt");
    node.sh("tail -c 1M mnt/large | cmp - data");
    Writer::check(&node.path("mnt/during"), records);
}

#[test]
fn upgrade_to_a_larger_cache_keeps_its_contents_and_its_pins() {
    let (mut node, data) = (old_node(&StoreAccess::default()), noise(1, 8 * MIB));
    node.run("store init");
    node.run("service start --cache-size 1G");
    let mut client = node.attach("d --create --size 8M");
    client.write(0, &data);
    drop(client);
    node.run("disk sync d");
    node.run("disk warm d --pin");
    let before = node.run("cache status");

    node.binary = MICA.into();
    node.run("service restart --cache-size 2T");
    assert_upgraded(&node);
    let after = node.run("cache prune");
    assert_eq!(after["pins"], before["pins"]);
    node.sh("mv root/store/chunks away");
    assert_same(&node.attach("d").read_all(), &data);
}

#[test]
fn upgrade_moves_the_io_classes_into_the_root() {
    let mut node = old_node(&StoreAccess::default());
    node.sh(r"printf 'IO class id,Rule,Rank,Room\r\n3;lba:lt:8;;30%%\r\n' >rules.csv");
    node.run("service start --cache-dir fast");
    let classes = node.run("cache classes --load rules.csv");
    assert_eq!(classes[1]["max_share_percent"], 30);

    node.binary = MICA.into();
    node.run("service restart");
    assert_upgraded(&node);
    assert_eq!(node.run("cache classes"), classes);
    node.run("service stop");
    node.sh("mv fast emptied");
    assert_eq!(node.run("cache classes"), classes);

    // Classes that were cleared do not come back from the old file.
    node.run("cache classes --clear");
    node.run("service restart --cache-dir emptied");
    assert_eq!(node.run("cache classes").as_array().unwrap().len(), 1);
}

#[test]
fn setting_that_release_1_stored_past_the_limit_still_opens() {
    let mut node = old_node(&StoreAccess::default());
    let long = "daily:7,".repeat(225_000) + "weekly:4";
    let mut client = node.attach("d --create --size 1M");
    fs::write(node.path("body"), json!({"retain": long}).to_string()).unwrap();
    run(node.curl("/v1/disks/d/settings").arg("-fd@body").current_dir(node.dir.path()));
    client.write(0, b"unsaved");
    node.kill();

    node.binary = MICA.into();
    assert_eq!(node.attach("d").read(0, 7), b"unsaved");
    node.run("disk set d iops=500");
    node.run("disk detach d");
    assert!(node.run("disk show d")["settings"]["retain"] == long);
    assert_eq!(
        node.run("disk set d retain=7d")["settings"],
        json!({"iops": "500", "retain": "7d"})
    );
}

/// What each disk of a store should hold.
#[derive(Default)]
struct Disks {
    expected: BTreeMap<String, Vec<u8>>,
    writes: u64,
}

impl Disks {
    const BYTES: usize = 12 * MIB;

    fn create(&mut self, node: &Node, disk: &str) {
        node.run(&format!("disk create {disk} --size {}", Self::BYTES));
        self.expected.insert(disk.into(), vec![0; Self::BYTES]);
    }

    /// `source` is the option that names `like`, or a snapshot of it.
    fn fork(&mut self, node: &Node, disk: &str, source: &str, like: &str) {
        node.run(&format!("disk create {disk} {source}"));
        self.expected.insert(disk.into(), self.expected[like].clone());
    }

    /// Commits a whole chunk and a few scattered bytes, and leaves the disk attached.
    fn write(&mut self, node: &Node, disk: &str, chunk: usize) {
        let (mut client, expected) = (node.attach(disk), self.expected.get_mut(disk).unwrap());
        self.writes += 1;
        for (at, len) in [(chunk * 4 * MIB, 4 * MIB), (8 * MIB + self.writes as usize * 9001, 5000)]
        {
            let data = noise(self.writes + len as u64, len);
            client.write(at as u64, &data);
            expected[at..at + len].copy_from_slice(&data);
        }
        node.run(&format!("disk sync {disk}"));
    }
}

#[test]
fn both_releases_write_fork_and_collect_in_one_store() {
    let (server, home) = (S3Server::minio(), lone_node());
    fs::write(home.path("key"), noise(1, 32)).unwrap();
    let plain = server.access();
    let encrypted = StoreAccess::folder(&home.path("store"))
        .with("MICA_KEY_FILE", home.path("key").to_str().unwrap());

    // Each release creates one of the stores.
    for (access, nodes) in [
        (&plain, [old_node(&plain), node(&plain)]),
        (&encrypted, [node(&encrypted), old_node(&encrypted)]),
    ] {
        let mut disks = Disks::default();
        nodes[0].run("store init");
        for (round, [one, other]) in
            [[&nodes[0], &nodes[1]], [&nodes[1], &nodes[0]]].iter().enumerate()
        {
            let [base, fork, copy] = ["base", "fork", "copy"].map(|it| format!("{it}{round}"));
            disks.create(one, &base);
            disks.write(one, &base, 0);
            one.run(&format!("snapshot create {base} {base}"));
            disks.fork(other, &copy, &format!("--from-snapshot {base}"), &base);
            disks.write(one, &base, 1);
            disks.fork(other, &fork, &format!("--from-disk {base}"), &base);
            disks.write(other, &fork, 0);
            // The base moves to the other release. Only the forks then need its first chunks.
            one.run(&format!("disk detach {base}"));
            one.run(&format!("snapshot delete {base} -y"));
            for chunk in [0, 1, 1] {
                disks.write(other, &base, chunk);
            }
            let collected = one.run("gc --grace 0 --keep 0");
            assert!(collected["freed_bytes"].as_u64() >= Some(4 << 20), "{collected}");
            disks.write(other, &fork, 0);
        }
        for node in &nodes {
            node.run("node drain");
            node.run("gc --grace 0 --keep 0");
        }
        // New nodes have empty caches, so they read all from the store.
        for reader in [old_node(access), node(access)] {
            for (disk, expected) in &disks.expected {
                assert_same(&reader.attach(&format!("{disk} --read-only")).read_all(), expected);
            }
            assert_eq!(reader.run("verify --data")["names"], disks.expected.len());
        }
    }
}

#[test]
fn release_1_refuses_a_mirrored_disk_by_name_and_goes_on_with_the_others() {
    let (new, _) = folder_pair();
    let (mut old, data) = (old_node(&new.access), noise(1, MIB));
    new.run("service start --peer-listen 127.0.0.1:0");
    let mut client = new.attach("d --create --size 1M");
    new.run("disk set d mirror=true");
    client.write(0, &data);
    client.flush();
    old.fails("disk attach d --frontend nbd --force", 1, "disk \"d\"");
    drop(client);
    new.run("disk detach d");
    old.fails("disk attach d --frontend nbd", 1, "newer");
    old.attach("other --create --size 1M").write(0, &data);
    assert_eq!(old.run("disk ls").as_array().unwrap().len(), 2);
    old.run("gc --grace 0 --keep 0");

    // The upgrade also gives it its peer address, which release 1 cannot pass on.
    old.binary = MICA.into();
    old.run("service restart --peer-listen 127.0.0.1:0");
    assert_same(&old.attach("d").read_all(), &data);
    wait_until("it has a mirror", || old.status_of("d")["mirror"]["state"] == "in-sync");
}

#[test]
fn release_1_refuses_the_members_of_a_group_and_collects_around_them() {
    let (new, _) = folder_pair();
    let (old, data) = (old_node(&new.access), noise(1, MIB));
    new.run("disk create b --size 1M");
    new.attach("a --create --size 1M").write(0, &data);
    new.run("group create g a b");
    for disk in ["a", "b"] {
        old.fails(&format!("disk attach {disk} --frontend nbd --force"), 1, "newer");
    }
    old.run("gc --grace 0 --keep 0");
    new.run("group delete g");
    new.run("disk detach a");
    assert_same(&old.attach("a").read_all(), &data);
}

#[test]
fn release_1_uses_verifies_and_collects_a_store_with_a_hot_set() {
    let (mut new, data) = (lone_node(), noise(1, 24 * MIB));
    new.access = StoreAccess::folder(&new.path("store"));
    new.run("store init");
    let mut client = new.attach("d --create --size 24M");
    client.write(0, &data);
    (0..40).for_each(|step| drop(client.read(step * 7 % 40 * 512 * 1024, 4096)));
    new.run("disk detach d");
    let has_hot_set = || !new.sh("find store -type f -path '*/profiles/*'").is_empty();
    wait_until("the hot set is saved", has_hot_set);

    let old = old_node(&new.access);
    old.run("verify --data");
    wait_until("GC has deleted it", || {
        old.run("gc --grace 0");
        !has_hot_set()
    });
    assert_same(&old.attach("d").read(0, data.len()), &data);
}

#[test]
fn release_1_keeps_a_protected_snapshot_and_uses_a_renamed_disk_with_its_history() {
    let (new, _) = folder_pair();
    let old = old_node(&new.access);
    old.attach("a --create --size 1M").write(0, b"first");
    let point = old.run("disk detach a")["point"].as_str().unwrap().to_owned();
    old.attach("a").write(0, b"later");
    old.run("disk detach a");
    old.run("snapshot create a s");
    new.run("snapshot set s protect=true expires=2001-01-01T00:00:00Z label.t=1");
    new.run("disk rename a b");

    old.fails("snapshot delete s -y", 4, "is protected");
    old.run("gc --grace 0");
    old.run("verify --data");
    assert_eq!(old.attach(&format!("f --create --from-disk b@{point}")).read(0, 5), b"first");
    assert_eq!(old.attach("g --create --from-snapshot s").read(0, 5), b"later");
    assert_eq!(old.attach("b").read(0, 5), b"later");
}

#[test]
fn release_1_collects_verifies_and_attaches_a_copy_that_is_still_updated() {
    let new = lone_node();
    let (old, mut data) = (old_node(&StoreAccess::folder(&new.path("copy"))), noise(1, 4 * MIB));
    let copy = format!("store copy {}", old.access.get("MICA_STORE"));
    let mut client = new.attach("d --create --size 1G");
    for len in [4 * MIB, 3 * MIB, 4096] {
        data[..len].copy_from_slice(&noise(len as u64, len));
        client.write(0, &data[..len]);
        new.run("disk sync d");
        new.run(&copy);
        old.run("gc --grace 0 --keep 0");
        assert_eq!(old.run("verify --data")["ok"], true);
    }
    assert_same(&old.attach("d").read(0, data.len()), &data);
}
