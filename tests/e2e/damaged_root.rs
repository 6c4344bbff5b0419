//! A file of the root that cannot be decoded is reported, and never taken for a default.

use std::fs;

use mica_format::frame::Codec;

use crate::*;

/// Replaces a text in both copies of a disk's state with one as long, and keeps their checksums valid.
fn edit_state(node: &Node, disk: &str, old: &str, new: &str) {
    for copy in ["state.0", "state.1"] {
        let path = node.root.join("disks").join(disk).join(copy);
        let mut bytes = fs::read(&path).unwrap();
        let at = bytes.windows(old.len()).position(|it| it == old.as_bytes()).unwrap();
        bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
        let end = 32 + u32::from_le_bytes(bytes[28..32].try_into().unwrap()) as usize;
        let checksum = Codec::default().hash(&bytes[..end]);
        bytes[end..end + 16].copy_from_slice(&checksum.0[..16]);
        fs::write(&path, bytes).unwrap();
    }
}

#[test]
fn unknown_front_end_is_reported_and_the_disk_keeps_its_data() {
    let node = lone_node();
    node.attach("d --create --size 1M").write(0, b"kept");
    node.kill();
    edit_state(&node, "d", r#""nbd""#, r#""new""#);

    let status = node.status_of("d");
    assert!(status["frontend"].is_null(), "{status}");
    assert!(status["last_error"].as_str().unwrap().contains("which front end"), "{status}");
    assert_eq!(node.attach("d").read(0, 4), b"kept");
    assert!(node.status_of("d")["last_error"].is_null());
}

#[test]
fn damaged_node_id_stops_the_daemon() {
    let node = lone_node();
    node.run("service start");
    let id = node.run("status")["node"].as_str().unwrap().to_owned();
    node.run("service stop");
    node.sh(&format!("sed -i s/{id}/nonsense/ root/node"));
    node.fails("service start", 1, "its node id");
}

#[test]
fn damaged_mount_record_and_limits_are_reported() {
    let node = lone_node();
    node.attach("d --create --size 1M");
    node.kill();
    node.sh("mkdir root/mounts; echo nonsense | tee root/mounts/d root/limits.json");

    let status = node.status_of("d");
    assert!(status["last_error"].as_str().unwrap().contains("mounts/d is damaged"), "{status}");
    let reply = node.api("POST /v1/disks/d/mount/resume", &[], serde_json::Value::Null);
    assert!(reply.body["message"].as_str().unwrap().contains("mounts/d is damaged"), "{reply:?}");
    assert!(node.sh("cat root/daemon.log").contains("limits.json is damaged"));
}
