//! Consistency groups and schedules, through the command line.

mod postgres;
mod schedules;

use mica_testkit::real::{Writer, wait_until};
use serde_json::{Value, json};

use crate::kernel::share_kernel;
use crate::peers::{cluster, id};
use crate::*;

fn names(list: &Value) -> Vec<String> {
    list.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().into()).collect()
}

fn first_byte(node: &Node, snapshot: &str) -> u8 {
    let fork = format!("of-{snapshot}");
    let byte = node
        .attach(&format!("{fork} --create --from-snapshot {snapshot} --ephemeral"))
        .read(0, 1)[0];
    node.run(&format!("disk detach {fork}"));
    byte
}

#[test]
fn group_is_changed_and_snapshotted_from_any_peer() {
    let (outsider, [owner, other]) = cluster(["a", "b"]);
    let mut a = owner.attach("a --create --size 1M");
    for disk in ["b", "c"] {
        other.run(&format!("disk create {disk} --size 1M"));
    }
    other.fails("group create g a a", 2, "twice");
    other.fails("group create g a missing", 3, "does not exist");
    other.fails("group add g a", 3, "mica group ls");
    outsider.fails("group create g a b", 4, "on one node");
    assert_eq!(other.run("group create g b a")["disks"], json!(["a", "b"]));
    other.fails("group create g c", 4, "already exists");
    other.fails("group create h b c", 4, "is attached on node");
    owner.fails("group create h b c", 4, "in group \"g\" already");
    other.fails("disk attach b", 4, "disk \"a\" is attached on node");
    other.fails("disk delete b -y", 2, "Remove it from the group");
    other.fails("disk set b group=h", 2, "joins or leaves");
    other.run("group add g c");
    let listed = outsider.run("group ls");
    assert_eq!(
        [&listed[0]["disks"], &listed[0]["owner"]],
        [&json!(["a", "b", "c"]), &json!(id(&owner))]
    );

    assert!(
        other.run("disk set c Mirror=true iops=500")["note"]
            .as_str()
            .unwrap()
            .contains("share mirror")
    );
    wait_until("the mirror is in sync", || owner.status_of("a")["mirror"]["state"] == "in-sync");
    assert!(owner.run("disk show b")["settings"]["iops"].is_null());

    let mut b = owner.attach("b");
    for (value, flags) in [(1, ""), (2, "--no-wait --label k=v")] {
        [&mut a, &mut b].into_iter().for_each(|client| client.write(0, &[value]));
        let taken = names(&other.run(&format!("group snapshot g s{value} {flags}")));
        assert_eq!(taken, ["a", "b", "c"].map(|disk| format!("s{value}.{disk}")));
        [&mut a, &mut b].into_iter().for_each(|client| client.write(0, &[9]));
        wait_until("they are saved", || {
            names(&other.run(&format!("snapshot ls --prefix s{value}"))) == taken
        });
        assert_eq!([0, 1, 2].map(|it| first_byte(&other, &taken[it])), [value, value, 0]);
    }
    other.run("snapshot delete s1.a -y");
    other.fails("group snapshot g s1", 4, "already exists");
    assert_eq!(names(&other.run("snapshot ls --prefix s1")), ["s1.b", "s1.c"]);
    other.fails(&format!("group snapshot g {}", "x".repeat(63)), 2, "shorter name");
    let fork = other.run("disk create fork --from-disk a --inherit");
    assert_eq!(fork["settings"], json!({"mirror": "true"}));

    other.run("group remove g c");
    other.fails("group remove g c", 3, "is not in group");
    other.run("disk delete c -y");
    other.run("group delete g");
    assert_eq!(outsider.run("group ls"), json!([]));
    assert_eq!(owner.run("disk show a")["settings"], json!({"mirror": "true"}));

    // Disks need not be a group for this.
    let request = json!({"snapshots": {"a": "x", "b": "y", "fork": "z"}});
    assert_eq!(names(&other.api("POST /v1/group-snapshots", &[], request).body), ["x", "y", "z"]);
    assert_eq!(["x", "y", "z"].map(|it| first_byte(&outsider, it)), [9; 3]);
}

#[test]
fn discarding_a_damaged_member_keeps_the_others_from_going_ahead() {
    for damaged in ["log.*", "state.*"] {
        let node = lone_node();
        for disk in ["a", "b"] {
            node.run(&format!("disk create {disk} --size 1M"));
        }
        node.run("group create g a b");
        for mut client in ["a", "b"].map(|disk| node.attach(disk)) {
            client.write(0, &[1]);
            client.flush();
        }
        node.kill();
        node.sh(&format!(
            "for file in root/disks/a/{damaged}; do head -c 64K /dev/urandom >$file; done"
        ));
        assert_eq!(node.status_of("a")["state"], "failed", "{damaged}");
        node.run("disk detach a --discard -y");
        node.fails("disk sync b", 1, "no longer fit");
        node.run("disk detach b --discard -y");
        assert_eq!(node.attach("b --force").read(0, 1), [0]);
    }
}

#[test]
fn mounted_group_moves_as_a_whole_and_fails_over() {
    let Some(_kernel) = share_kernel() else { return };
    let (_store, [first, second]) = cluster(["a", "b"]);
    for disk in ["a", "b"] {
        first.run(&format!("disk create {disk} --size 64M"));
        first.run(&format!("disk mount {disk} {disk}"));
    }
    first.run("group create g a b");
    let writer = Writer::start(&first.path("b/records"));
    first.run("group snapshot g s");
    for disk in ["a", "b"] {
        first.run(&format!("snapshot export s.{disk} image"));
        assert!(!first.sh("dumpe2fs -h image; rm image").contains("needs_recovery"));
    }

    second.run("disk mount a a --incoming");
    first.fails("disk unmount a", 4, "disk \"b\" is not moving");
    second.run("disk mount b b --incoming");
    assert_eq!(first.run("disk unmount a")["waits_for"], json!(["b"]));
    first.run("service restart");
    writer.wait_for_progress();
    let records = writer.finish();
    assert_eq!(first.run("disk unmount b")["handed_to"], id(&second));
    assert_eq!(first.run("status")["disks"], json!([]));
    Writer::check(&second.path("b/records"), records);

    second.run("disk set a mirror=true");
    second.sh("for disk in a b; do mountpoint $disk; echo new >$disk/file; sync -f $disk; done");
    second.destroy();
    first.run("disk mount b b --failover");
    // The other member has come too, and keeps its log through a restart without a front end.
    first.run("service restart");
    assert!(first.status_of("a")["frontend"].is_null());
    first.run("disk mount a a");
    assert_eq!(first.sh("cat a/file b/file"), "new\nnew");
}
