//! What a release has stored opens whole. `scripts/make-fixtures` and `scripts/make-peer-fixture` made
//! these.

use std::fs;

use mica_csi::spec::{CreateVolumeRequest, Mode, VolumeCapability};
use mica_testkit::real::{StoreAccess, wait_until};
use serde_json::Value;

use crate::csi::driver::{Claim, Driver, mebibytes};
use crate::*;

fn unpack(node: &Node, fixture: &str) {
    node.sh(&format!("tar -xJf '{}/tests/fixtures/{fixture}.tar.xz'", env!("CARGO_MANIFEST_DIR")));
}

/// Unpacks a fixture, and makes its folder `root` the node's root, as on the machine that wrote it.
fn adopt_root(node: &Node, fixture: &str, root: &str) {
    let read_identity =
        || serde_json::from_slice::<Value>(&fs::read(node.root.join("node")).unwrap()).unwrap();
    node.run("store init");
    let home = read_identity()["home"].take();
    node.sh("rm -r root");
    unpack(node, fixture);
    fs::rename(node.path(root), &node.root).unwrap();
    let mut identity = read_identity();
    identity["home"] = home;
    fs::write(node.root.join("node"), identity.to_string()).unwrap();
}

/// Reads every byte of each disk, point and snapshot that has a line in `expected`.
fn check_data(node: &Node, expected: &str) {
    for (number, line) in expected.lines().enumerate() {
        let (name, checksum) = line.split_once(' ').unwrap();
        let disk = match name.strip_prefix("snapshot:") {
            Some(snapshot) => format!("copy{number} --create --from-snapshot {snapshot}"),
            None if name.contains('@') => format!("copy{number} --create --from-disk {name}"),
            None => name.into(),
        };
        fs::write(node.path("found"), node.attach(&disk).read_all()).unwrap();
        assert_eq!(node.sh("sha256sum found | cut -c1-64"), checksum, "{name}");
    }
}

/// Checks a fixture of release 1. The disk `base` is expected as `base_name`.
fn check(node: &Node, base_name: &str) {
    let expected = fs::read_to_string(node.path("expected")).unwrap();
    assert_eq!(expected.lines().count(), 4);
    check_data(node, &expected.replace("base", base_name));
    assert_eq!(node.run("disk show base")["labels"]["purpose"], "fixture");
    assert_eq!(node.run("disk show fork")["settings"]["retain"], "all:36500d");
    node.run("verify --data");
}

#[test]
fn stores_of_format_1_open_whole_and_take_writes_and_gc() {
    for fixture in ["plain", "encrypted"] {
        let mut node = lone_node();
        unpack(&node, &format!("format-1/{fixture}"));
        node.access = StoreAccess::folder(&node.path("store"));
        if fixture == "encrypted" {
            node.access = node.access.with("MICA_KEY_FILE", "key");
        }
        check(&node, "base");
        node.attach("copy0").write(5, b"new");
        for line in ["node drain", "disk delete copy0 -y", "gc --grace 0 --keep 0", "cache prune"] {
            node.run(line);
        }
        check(&node, "base");
    }
}

#[test]
fn root_of_format_1_resumes_its_unsaved_log() {
    let node = lone_node();
    adopt_root(&node, "format-1/unsaved", "root");
    node.sh("mv root/store away");
    assert!(node.status_of("base")["unsaved_bytes"].as_u64() > Some(1 << 20));
    node.sh("mv away root/store");
    check(&node, "base");
    node.run("node drain");
    node.run("cache prune");
    check(&node, "base");
}

#[test]
fn copied_root_of_format_1_gives_up_its_unsaved_log() {
    let node = lone_node();
    unpack(&node, "format-1/unsaved");
    node.run("disk rescue base --as rescued");
    check(&node, "rescued");
}

const PEERS: &str = "release-2/peers";
/// The disk of the CSI volume `vm[0]`, which is moving from the owner to the mirror.
const VOLUME: &str = "vm-0--56a17acbd83937ae91ec07de8d717353";

/// Checks what the fixture of release 2 promises in `place`.
fn check_peers(node: &Node, place: &str) {
    let expected = fs::read_to_string(node.path(&format!("{place}.expected"))).unwrap();
    assert!(expected.lines().count() >= 5);
    check_data(node, &expected);
    assert_eq!(node.run("group ls")[0]["disks"], serde_json::json!(["data", "wal"]));
    assert_eq!(node.run("disk show renamed")["settings"]["snapshot-every"], "1000d");
    node.run("verify --data");
}

/// It uses the store of `other`, or else a copy of its own.
fn peer_of_release_2(root: &str, other: Option<&Node>) -> Node {
    let mut node = lone_node();
    adopt_root(&node, PEERS, root);
    node.access = StoreAccess::folder(&other.unwrap_or(&node).path("store"));
    node.run("service start --peer-listen 127.0.0.1:0");
    node
}

#[test]
fn root_of_release_2_resumes_its_group_and_its_sandboxes() {
    let node = peer_of_release_2("owner", None);
    check_peers(&node, "owner");
    assert!(node.run("audit old-name").to_string().contains("renameDisk"));
    assert!(node.run("snapshot ls").to_string().contains("protect"));
}

#[test]
fn mirror_of_release_2_fails_over_with_every_flushed_write() {
    let node = peer_of_release_2("mirror", None);
    for disk in ["data", VOLUME] {
        node.run(&format!("disk attach {disk} --failover --frontend nbd"));
    }
    check_peers(&node, "mirror");
}

#[test]
fn move_that_release_2_has_begun_ends_with_a_hand_over() {
    let owner = peer_of_release_2("owner", None);
    let incoming = peer_of_release_2("mirror", Some(&owner));
    wait_until("the move goes on", || owner.status_of(VOLUME)["move"]["state"] == "in-sync");
    owner.run(&format!("disk detach {VOLUME}"));
    wait_until("the disk has arrived", || incoming.status_of(VOLUME)["move"].is_null());
    check_data(&incoming, &fs::read_to_string(incoming.path("moving.expected")).unwrap());
}

#[test]
fn driver_knows_the_volume_and_the_snapshot_that_release_2_has_made() {
    let node = peer_of_release_2("owner", None);
    let driver = Driver::start(&node);
    let claim = Claim::new("vm[0]", VolumeCapability::raw_block(Mode::SingleNodeWriter));
    let request = claim.create("failover=last-commit");
    let repeated = driver.ok(CreateVolumeRequest { capacity_range: mebibytes(8), ..request });
    assert_eq!(repeated.volume.unwrap().volume_id, VOLUME);
    let repeated = driver.ok(crate::csi::snapshot(VOLUME, "backup"));
    assert_eq!(repeated.snapshot.unwrap().source_volume_id, VOLUME);
}

#[test]
fn copy_by_release_2_opens_with_its_own_key() {
    let mut node = lone_node();
    unpack(&node, PEERS);
    node.access = StoreAccess::folder(&node.path("copy")).with("MICA_KEY_FILE", "key");
    check_peers(&node, "copy");
}
