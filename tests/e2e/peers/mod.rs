//! Peers, mirrors and failovers between real daemons.

mod caches;
mod calls;
mod failures;
mod migration;
mod moves;
mod strangers;

use mica_testkit::real::{Nbd, wait_until};
use mica_testkit::{MIB, assert_same, noise};
use serde_json::{Value, json};

use crate::kernel::share_kernel;
use crate::*;

/// A store in a folder, and its nodes. Each has a free port on loopback, and one of the `zones`.
pub fn cluster<const N: usize>(zones: [&str; N]) -> (Node, [Node; N]) {
    let mut outsider = lone_node();
    outsider.access = StoreAccess::folder(&outsider.path("store"));
    outsider.run("store init");
    let nodes = zones.map(|zone| {
        let node = node(&outsider.access);
        node.run(&format!("service start --peer-listen 127.0.0.1:0 --zone {zone}"));
        node.run("node ls");
        node
    });
    (outsider, nodes)
}

pub fn id(node: &Node) -> String {
    node.run("status")["node"].as_str().unwrap().into()
}

/// The entry of the node with this id in `node ls`, or null.
fn listed(asked: &Node, id: &str) -> Value {
    asked
        .run("node ls")
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["node"] == id)
        .cloned()
        .unwrap_or_default()
}

fn until_mirrored_on(owner: &Node, mirror: &Node) {
    let wanted = json!({"node": id(mirror), "state": "in-sync"});
    wait_until("the mirror is in sync", || owner.status_of("d")["mirror"] == wanted);
}

fn mirrored_disk(owner: &Node, mirror: &Node) -> Nbd {
    let client = owner.attach("d --create --size 16M");
    assert!(owner.status_of("d")["mirror"].is_null());
    owner.run("disk set d mirror=TRUE");
    until_mirrored_on(owner, mirror);
    client
}

fn write_flushed(client: &mut Nbd, seed: u64) {
    client.write(seed * MIB as u64, &noise(seed, MIB));
    client.flush();
}

/// On a busy machine the flush may cost the disk its mirror for a moment, so this waits for it again.
fn write_mirrored(client: &mut Nbd, seed: u64, owner: &Node, mirror: &Node) {
    write_flushed(client, seed);
    until_mirrored_on(owner, mirror);
}

fn assert_has(client: &mut Nbd, seeds: std::ops::Range<u64>) {
    seeds.for_each(|seed| assert_same(&client.read(seed * MIB as u64, MIB), &noise(seed, MIB)));
}

#[test]
fn nodes_are_listed_checked_and_forgotten() {
    let (outsider, [first, second]) = cluster(["a", "B"]);
    outsider.attach("d --create --size 1M");
    let (gone, entry) = (id(&second), listed(&first, &id(&second)));
    assert_eq!(
        [&entry["state"], &entry["zone"], &entry["version"]],
        ["up", "b", env!("CARGO_PKG_VERSION")]
    );
    let owner = listed(&first, &id(&outsider));
    assert_eq!(
        [&owner["state"], &owner["address"], &owner["disks"]],
        [&json!("unknown"), &Value::Null, &json!(["d"])]
    );
    assert!(first.run("doctor").to_string().contains("reach each other"));
    first.fails(&format!("node forget {gone}"), 4, "is up");

    second.run("service restart --peer-address 127.0.0.1:1");
    second.fails("doctor", 1, "correct this node's peer address");
    second.run("service stop");
    assert_eq!(listed(&first, &gone)["state"], "down");
    first.fails("doctor", 1, "forget it");
    first.run(&format!("node forget {gone}"));
    assert!(listed(&first, &gone).is_null());
    first.fails(&format!("node forget {gone}"), 3, "no node");
    first.fails("service restart --peer-listen nonsense", 2, "HOST:PORT");
}

#[test]
fn config_file_gives_the_peer_settings_and_a_copied_root_gets_its_own_key() {
    let (outsider, []) = cluster([]);
    let (first, copy) = (node(&outsider.access), node(&outsider.access));
    first.sh(r"mkdir root; printf '\357\273\277Peer_Listen = \042 127.0.0.1:0 \042\r\nzone = \042EU-1\042\r\n' >root/config.toml");
    assert_eq!(listed(&first, &id(&first))["zone"], "eu-1");
    first.run("service stop");
    first.sh(&format!("cp -a root {}", copy.root.display()));
    assert_eq!(listed(&copy, &id(&copy))["state"], "up");
    assert_ne!(first.sh("cut -d, -f2- root/peer-key"), copy.sh("cut -d, -f2- root/peer-key"));
}

#[test]
fn failover_keeps_flushed_writes_and_stops_the_old_owner() {
    let (outsider, [owner, near, far]) = cluster(["a", "a", "b"]);
    // On a busy machine any node may answer too late, so each disk has only one mirror to choose.
    near.run("node drain");
    let mut client = mirrored_disk(&owner, &far);
    write_mirrored(&mut client, 0, &owner, &far);
    assert_eq!(far.run("status")["mirroring"], json!(["d"]));
    near.fails("disk attach d", 4, "--failover");
    outsider.fails("disk attach d --failover", 4, "--peer-listen");
    outsider.fails("disk attach d --force", 4, "--accept-loss");
    write_flushed(&mut client, 1);

    let mut taken = near.attach("d --failover");
    assert_has(&mut taken, 0..2);
    assert_eq!(near.run("status")["drained"], false);
    wait_until("the old owner is fenced", || owner.status_of("d")["state"] == "fenced");
    assert!(client.try_write(0, &[0; 512]).is_err());
    owner.kill();
    until_mirrored_on(&near, &far);
    write_mirrored(&mut taken, 2, &near, &far);
    near.destroy();
    outsider.fails(&format!("node forget {}", id(&far)), 4, "is the mirror of");
    assert_has(&mut far.attach("d --failover"), 0..3);

    drop(client);
    owner.run("service start --peer-listen 127.0.0.1:0");
    owner.fails("disk attach d", 4, "Rescue them");
    until_mirrored_on(&far, &owner);
    assert_has(&mut owner.attach("d --failover"), 0..3);
}

#[test]
fn unmirrored_disk_fails_over_only_if_its_mode_waits_and_force_tells_its_owner() {
    let (_store, [first, second]) = cluster(["a", "a"]);
    write_flushed(&mut first.attach("d --create --size 16M --failover"), 0);
    second.fails("disk attach d --failover", 4, "not mirrored");
    first.run("disk set d mode=write-through");
    let mut client = second.attach("d --failover");
    assert_has(&mut client, 0..1);
    second.run("disk set d mode=write-back");
    wait_until("the old owner is fenced", || first.status_of("d")["state"] == "fenced");
    first.attach("d --force");
    wait_until("that owner is fenced too", || second.status_of("d")["state"] == "fenced");
}

#[test]
fn disk_without_a_mirror_says_so_and_force_needs_consent_to_lose_writes() {
    let (outsider, [owner, mirror]) = cluster(["a", "a"]);
    let mut client = mirrored_disk(&owner, &mirror);
    mirror.run("node drain");
    assert_eq!(mirror.sh("ls root/mirrors"), "");
    wait_until("it has no mirror", || owner.status_of("d")["mirror"]["state"] == "none");
    owner.fails("status --check", 1, "has no mirror");
    let metrics = mica_testkit::real::run(&mut owner.curl("/v1/metrics"));
    assert!(metrics.contains(r#"mica_disk_mirror_state{disk="d",state="none"} 1"#));
    // The stream never ends, so each attempt is cut off.
    wait_until("a new stream of events says so", || {
        let events = owner.curl("/v1/events").arg("-m1").output().unwrap().stdout;
        String::from_utf8_lossy(&events).contains("mirror_lost")
    });
    write_flushed(&mut client, 0);
    assert_has(&mut outsider.attach("d --read-only"), 0..1);
    outsider.run("disk detach d");

    mirror.run("service restart");
    assert_eq!(mirror.run("status")["drained"], true);
    // The owner looks for a mirror as soon as the restarted node greets it.
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(mirror.run("status")["mirroring"], json!([]));
    assert_eq!(mirror.run("node undrain")["drained"], false);
    until_mirrored_on(&owner, &mirror);
    write_mirrored(&mut client, 1, &owner, &mirror);
    owner.destroy();
    mirror.fails("service stop", 4, "Fail them over");
    mirror.run("service stop --force");
    outsider.fails("disk attach d --force", 4, "--accept-loss");
    assert_has(&mut outsider.attach("d --force --accept-loss"), 0..1);
}

#[test]
fn restart_or_kill_of_either_daemon_is_a_pause_and_a_mount_fails_over() {
    let Some(_kernel) = share_kernel() else { return };
    let (_store, [owner, mirror]) = cluster(["a", "a"]);
    owner.run("disk create d --size 256M");
    owner.run("disk set d mirror=true");
    owner.run("disk mount d mnt");
    let writer = mica_testkit::real::Writer::start(&owner.path("mnt/records"));
    for node in [&mirror, &owner] {
        node.run("service restart");
        writer.wait_for_progress();
        node.kill();
        writer.wait_for_progress();
        until_mirrored_on(&owner, &mirror);
    }
    let records = writer.finish();
    owner.destroy();
    mirror.run("disk mount d mnt --failover");
    mica_testkit::real::Writer::check(&mirror.path("mnt/records"), records);
}
