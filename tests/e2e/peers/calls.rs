//! Requests about a disk that another node holds.

use super::*;

/// The disk's `owner_state` and `unsaved_bytes` in `disk ls`.
fn owner_of(asked: &Node, disk: &str) -> Value {
    let disks = asked.run("disk ls");
    let entry = disks.as_array().unwrap().iter().find(|it| it["name"] == disk).unwrap();
    json!([entry["owner_state"], entry["unsaved_bytes"]])
}

/// Two peers. The first makes no checkpoint unless it is asked to.
fn owner_and_other() -> (Node, [Node; 2]) {
    let (outsider, nodes) = cluster(["a", "a"]);
    nodes[0].run("service restart --checkpoint-interval 1h");
    nodes[0].run("node ls");
    (outsider, nodes)
}

#[test]
fn owner_syncs_edits_and_commits_for_another_node() {
    let (outsider, [owner, other]) = owner_and_other();
    let mut client = owner.attach("d --create --size 16M");
    write_flushed(&mut client, 0);
    wait_until("the owner says what is unsaved", || owner_of(&other, "d") == json!(["up", MIB]));
    wait_until("show says so too", || other.run("disk show d")["unsaved_bytes"] == MIB);
    assert_eq!(owner_of(&owner, "d"), json!(["up", MIB]));
    assert_eq!(owner_of(&outsider, "d"), json!(["unknown", null]));

    assert_eq!(other.run("disk sync d"), owner.run("disk sync d"));
    assert_has(&mut outsider.attach("d --read-only"), 0..1);
    write_flushed(&mut client, 1);
    other.run("snapshot create d s");
    assert_has(&mut other.attach("of-snapshot --create --from-snapshot s"), 0..2);
    write_flushed(&mut client, 2);
    assert!(other.run("disk create fork --from-disk d")["note"].is_null());
    assert_eq!(owner_of(&other, "fork"), json!([null, null]));
    assert_has(&mut other.attach("fork"), 0..3);
    write_flushed(&mut client, 3);
    assert_has(&mut other.attach("scratch --create --from-disk d --ephemeral"), 0..4);
    other.fails("disk set scratch mirror=true", 2, "Persist it first");

    // A reader on the node that is asked does not hide the owner.
    other.attach("d --read-only");
    let set = other.run("disk set d protect=true label.team=db");
    assert_eq!([&set["settings"]["protect"], &set["labels"]["team"]], ["true", "db"]);
    assert_eq!(owner.run("disk show d")["settings"], set["settings"]);
    let logged = crate::audit::line(&owner, "set d done");
    assert_eq!([&logged["caller"]["node"], &logged["request"]["protect"]], [&id(&other), "true"]);
    other.run("disk detach d");
    let resized = other.run("disk resize d --size 32M");
    assert!(resized["size"] == 32 * MIB && resized["attachment"].is_null(), "{resized}");
    assert_eq!(owner.status_of("d")["size"], 32 * MIB);
    for (line, code) in [
        ("disk resize d --size 1M", 2),
        ("disk set d colour=red", 2),
        ("snapshot create d s", 4),
        ("disk sync missing", 3),
    ] {
        assert_eq!(other.fails(line, code, ""), owner.fails(line, code, ""));
    }
}

#[test]
fn owner_that_cannot_be_asked_is_named_and_a_fork_says_what_it_lacks() {
    let (outsider, [owner, other]) = owner_and_other();
    let mut client = owner.attach("d --create --size 16M");
    write_flushed(&mut client, 0);
    owner.run("disk sync d");
    write_flushed(&mut client, 1);
    outsider.attach("lone --create --size 16M");
    assert_eq!(owner_of(&other, "lone")[1], Value::Null);
    wait_until("that owner is unknown", || owner_of(&other, "lone")[0] == "unknown");

    let assert_refused = |asked: &Node, disk: &str, fork: &str, cause: &str| {
        for line in [
            "disk sync @",
            "disk set @ protect=true",
            "disk resize @ --size 1G",
            "snapshot create @ s",
        ] {
            assert!(
                asked.fails(&line.replace('@', disk), 4, cause).contains("is attached on node")
            );
        }
        for line in [
            "create @-1",
            "attach @-2 --create --frontend nbd",
            "attach @-3 --create --frontend nbd --ephemeral",
        ] {
            let line = format!("disk {} --from-disk {disk}", line.replace('@', fork));
            assert!(asked.fails(&line, 0, "only the last commit").contains(cause));
        }
    };
    assert_refused(&other, "lone", "a", "has no peer address, so it cannot be asked");
    assert_refused(&outsider, "d", "b", "This node has no peer address");
    assert!(outsider.run("disk create own --from-disk lone")["note"].is_null());

    let pid = owner.pid().unwrap();
    owner.sh(&format!("kill -STOP {pid}"));
    let (frozen, listed) = (other.try_run("disk set d protect=true"), other.try_run("disk show d"));
    owner.sh(&format!("kill -CONT {pid}"));
    assert!(frozen.code == Some(4) && frozen.stderr.contains("does not answer"), "{frozen:?}");
    assert!(listed.stdout.contains("its owner is down"), "{listed:?}");
    assert!(owner.run("disk show d")["settings"]["protect"].is_null());

    owner.destroy();
    assert_eq!(owner_of(&other, "d"), json!(["down", null]));
    assert_refused(&other, "d", "c", "cannot be reached");
    let mut fork = other.attach("c-1");
    assert_has(&mut fork, 0..1);
    assert_same(&fork.read(MIB as u64, MIB), &vec![0; MIB]);
}

#[test]
fn fenced_node_does_not_pass_a_sync_to_the_new_owner() {
    let (_store, [first, second]) = owner_and_other();
    write_flushed(&mut first.attach("d --create --size 16M"), 0);
    second.attach("d --force");
    first.fails("disk sync d", 4, "belongs to another node");
    first.fails("disk sync d", 4, "Rescue them");
}

#[test]
fn owner_freezes_and_grows_its_filesystem_for_another_node() {
    let Some(_kernel) = share_kernel() else { return };
    let (_store, [owner, other]) = owner_and_other();
    owner.run("disk create d --size 512M");
    owner.run("disk mount d mnt --fs xfs");
    // Only the owner's kernel has this so far.
    owner.sh("echo cached >mnt/file");
    other.run("snapshot create d s");
    other.run("disk create fork --from-snapshot s");
    other.run("disk mount fork mnt");
    assert_eq!(other.sh("cat mnt/file"), "cached");

    // A kernel that cannot grow a device in use gives a note instead.
    if other.run("disk resize d --size 1G")["note"].is_null() {
        let mib: u64 = owner.sh("df -m --output=size mnt | tail -n1").parse().unwrap();
        assert!(mib > 800, "{mib}");
    }
}
