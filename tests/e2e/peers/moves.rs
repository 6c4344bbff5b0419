//! Moves between real daemons.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use mica_testkit::real::{Process, Writer};

use super::*;

fn until_in_sync(node: &Node) {
    wait_until("the move is in sync", || node.status_of("d")["move"]["state"] == "in-sync");
}

#[test]
fn both_ends_serve_one_disk_until_the_owner_hands_it_over() {
    let (outsider, [owner, next, third]) = cluster(["a", "a", "a"]);
    let mut old = owner.attach("d --create --size 16M");
    old.write(0, &noise(0, MIB));
    outsider.fails("disk attach d --incoming", 4, "--peer-listen");
    next.fails("disk attach d --incoming --force", 2, "--incoming");
    next.fails("disk attach missing --incoming", 3, "does not exist");
    let mut events = Process::spawn(next.curl("/v1/events").arg("-N").stdout(Stdio::piped()));
    let mut events = BufReader::new(events.0.stdout.take().unwrap()).lines().map(Result::unwrap);

    let mut new = next.attach("d --incoming");
    assert!(events.any(|line| line.contains(r#""attached""#)));
    assert_eq!(next.attach_nbd("d --incoming")["moving_from"], id(&owner));
    new.write(MIB as u64, &noise(1, MIB));
    [&mut old, &mut new].into_iter().for_each(|client| assert_has(client, 0..2));
    let moving = &owner.status_of("d")["move"];
    assert_eq!([&moving["direction"], &moving["node"]], ["outgoing", &id(&next)]);
    let metrics = mica_testkit::real::run(&mut next.curl("/v1/metrics"));
    assert!(metrics.contains(r#"mica_disk_move_state{disk="d",state="in-sync"}"#));
    third.fails("disk attach d --incoming", 4, "is moving it to");
    next.fails("disk attach d --frontend nbd", 4, "still owns it");
    next.fails("disk resize d --size 1G", 2, "Finish the move");
    next.run("disk set d label.team=blue");
    write_flushed(&mut old, 2);

    for _repeat in 0..2 {
        let detached = owner.run("disk detach d");
        assert_eq!(
            [&detached["handed_to"], &detached["warning"]],
            [&json!(id(&next)), &Value::Null]
        );
    }
    assert!(events.any(|line| line.contains(r#""arrived""#)));
    assert_eq!(third.run("disk show d")["owner"], id(&next));
    write_flushed(&mut new, 3);
    assert_has(&mut new, 0..4);
    assert!(next.run("disk detach d")["handed_to"].is_null());
    assert_has(&mut third.attach("d --incoming"), 0..4);
    assert_eq!(third.run("disk show d")["labels"]["team"], "blue");
}

#[test]
fn move_is_called_off_by_either_node_and_a_drain_hands_over() {
    let (_store, [owner, next]) = cluster(["a", "a"]);
    let mut old = owner.attach("d --create --size 16M");
    owner.fails("disk cancel-move d", 4, "is not moving");
    write_flushed(&mut next.attach("d --incoming"), 0);
    assert_eq!(next.run("disk detach d")["stays_on"], id(&owner));
    wait_until("the owner knows", || owner.status_of("d")["move"].is_null());

    let mut new = next.attach("d --incoming");
    write_flushed(&mut new, 1);
    owner.run("disk cancel-move d");
    assert!(new.try_write(0, &[0; 512]).is_err());
    assert!(next.status_of("d")["last_error"].as_str().unwrap().contains("without a hand-over"));
    write_flushed(&mut old, 2);

    let mut new = next.attach("d --incoming");
    assert_eq!(owner.run("node drain --deadline 60s")["detached"][0]["handed_to"], id(&next));
    assert_has(&mut new, 0..3);
}

#[test]
fn ephemeral_disk_moves_and_survives_the_loss_of_its_owner() {
    let (_store, [first, second]) = cluster(["a", "a"]);
    write_flushed(&mut first.attach("d --create --size 16M --ephemeral"), 0);
    second.attach("d --incoming");
    second.run("disk cancel-move d");
    first.fails("disk detach d", 4, "a detach would delete it");
    first.run("disk cancel-move d");
    let mut client = second.attach("d --incoming");
    write_flushed(&mut client, 1);
    let detached = first.run("disk detach d");
    assert_eq!(
        [&detached["handed_to"], &detached["deleted"]],
        [&json!(id(&second)), &json!(false)]
    );
    assert_eq!(second.status_of("d")["ephemeral"], true);

    let mut back = first.attach("d --incoming");
    write_flushed(&mut back, 2);
    second.destroy();
    first.fails("disk attach d --failover", 4, "--force");
    first.fails("disk detach d", 4, "last copy");
    first.attach_nbd("d --force");
    assert_has(&mut back, 0..3);
}

#[test]
fn guest_of_the_incoming_node_outlives_the_owner() {
    let (_store, [owner, next]) = cluster(["a", "a"]);
    write_flushed(&mut owner.attach("d --create --size 16M"), 0);
    let mut client = next.attach("d --incoming");
    client.write(MIB as u64, &noise(1, MIB));
    owner.destroy();
    next.attach_nbd("d --failover");
    write_flushed(&mut client, 2);
    assert_has(&mut client, 0..3);
}

#[test]
fn device_and_file_move_through_restarts_of_both_daemons() {
    let Some(_kernel) = share_kernel() else { return };
    let (_store, [first, second]) = cluster(["a", "a"]);
    write_flushed(&mut first.attach("d --create --size 16M"), 0);
    for (seed, frontend, [owner, next]) in
        [(1, "auto", [&first, &second]), (2, "file", [&second, &first])]
    {
        let path = next.device(&format!("d --incoming --frontend {frontend}"));
        let file = std::fs::File::options().read(true).write(true).open(path).unwrap();
        for node in [owner, next] {
            node.run("service restart");
            file.write_all_at(&noise(seed, MIB), seed * MIB as u64).unwrap();
            file.sync_data().unwrap();
        }
        until_in_sync(owner);
        assert_eq!(owner.run("disk detach d")["handed_to"], id(next));
        for seed in 0..=seed {
            let mut data = vec![0; MIB];
            file.read_exact_at(&mut data, seed * MIB as u64).unwrap();
            assert_same(&data, &noise(seed, MIB));
        }
    }
}

#[test]
fn filesystem_is_mounted_on_the_incoming_node_only_after_the_hand_over() {
    let Some(_kernel) = share_kernel() else { return };
    let (_store, [owner, next]) = cluster(["a", "a"]);
    owner.run("disk create d --size 512M");
    owner.run("disk mount d mnt -o noatime,suid,commit=7");
    let writer = Writer::start(&owner.path("mnt/records"));
    next.fails("disk mount d mnt --incoming -o sparkle", 2, "Unknown parameter");
    assert!(next.status_of("d").is_null());
    assert_eq!(next.run("disk mount d mnt --incoming -o noexec")["options"], json!(["noexec"]));
    assert_eq!(next.run("disk unmount d")["stays_on"], id(&owner));

    let pending = next.run("disk mount d mnt --incoming");
    assert_eq!([&pending["moving_from"], &pending["fs"]], [&id(&owner), "ext4"]);
    next.fails("disk mount d mnt", 4, "still owns it");
    next.run("service restart");
    writer.wait_for_progress();
    assert!(next.status_of("d")["mountpoint"].is_null());

    let records = writer.finish();
    let unmounted = owner.run("disk unmount d");
    assert_eq!([&unmounted["handed_to"], &unmounted["warning"]], [&json!(id(&next)), &Value::Null]);
    Writer::check(&next.path("mnt/records"), records);
    crate::mount_options::assert_mounted_with(&next, "mnt", "noatime,nosuid,commit=7");

    owner.run("disk mount d mnt --incoming");
    next.run("disk cancel-move d");
    wait_until("the mount is given up", || owner.status_of("d").is_null());
}
