//! Takeover, history, GC and encryption, from the command line.

use std::fs;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use mica_testkit::real::S3Server;
use mica_testkit::{MIB, assert_same, noise};
use serde_json::Value;

use crate::*;

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[test]
fn takeover_fences_the_old_owner_whose_log_can_be_rescued() {
    let server = S3Server::garage();
    let (old, new) = pair(&server.access());
    let mut client = old.attach("d --create --size 1M");
    client.write(0, b"saved");
    let early = old.run("disk sync d")["point"].clone();
    client.write(5, b" too");
    let point = old.run("disk sync d")["point"].clone();
    client.write(9, b" unsaved");

    new.fails("disk attach d --wait 300ms", 4, "is attached on node");
    new.fails(&format!("disk attach d --force --expect-point {}", text(&early)), 4, text(&point));
    assert_eq!(
        new.attach(&format!("d --force --expect-point {}", text(&point))).read(0, 10),
        b"saved too\0"
    );
    old.fails("disk sync d", 4, "disk rescue");
    assert!(client.try_write(0, b"no").is_err());
    assert_eq!(
        (&old.status_of("d")["state"], &old.status_of("d")["unsaved_bytes"]),
        (&"fenced".into(), &8.into())
    );
    old.fails("disk detach d", 4, "--discard");
    old.run("disk rescue d --as rescued");
    let discarded = old.run("disk detach d --discard -y");
    assert!(text(&discarded["warning"]).contains("stays attached on node"));
    assert_eq!(new.attach("rescued").read(0, 17), b"saved too unsaved");

    std::thread::scope(|scope| {
        scope.spawn(|| old.attach_nbd("d --wait 2m"));
        new.run("disk detach d");
    });
}

#[test]
fn of_nodes_that_race_on_garage_one_wins_and_the_others_exit_4() {
    let server = S3Server::garage();
    let nodes: Vec<_> = (0..4).map(|_| node(&server.access())).collect();
    let at_once = |line: &str| {
        let children: Vec<_> = nodes
            .iter()
            .map(|node| node.command(line).stdout(std::process::Stdio::null()).spawn().unwrap())
            .collect();
        children
            .into_iter()
            .map(|mut child| child.wait().unwrap().code().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(at_once("store init"), [0; 4]);
    nodes[0].run("disk create d --size 1M");
    for _ in 0..5 {
        let mut codes = at_once("disk attach d --frontend nbd");
        nodes[codes.iter().position(|&code| code == 0).unwrap()].run("disk detach d");
        codes.sort();
        assert_eq!(codes, [0, 4, 4, 4]);
    }
}

#[test]
fn history_serves_forks_rollbacks_and_undeletes() {
    let node = lone_node();
    let mut client = node.attach("d --create --size 1M");
    client.write(0, b"one");
    node.run("snapshot create d first");
    client.write(0, b"two");
    node.run("disk sync d");
    client.write(0, b"end");
    node.run("disk sync d");
    let two = node.run("disk history d")[1].clone();
    assert_eq!(
        node.attach(&format!("a --create --from-disk d@{}", text(&two["point"]))).read(0, 3),
        b"two"
    );
    assert_eq!(
        node.attach(&format!("b --create --from-disk d@{}", text(&two["time"]))).read(0, 3),
        b"two"
    );
    node.fails("disk create c --from-disk d@2001-01-01T00:00:00Z", 3, "no such point");
    node.fails("disk rollback d --to first -y", 4, "Detach it first");

    let end = node.run("disk detach d")["point"].clone();
    for (to, expected) in [("first", b"one"), (text(&end), b"end")] {
        node.run(&format!("disk rollback d --to {to} -y"));
        assert_eq!(&node.attach("d").read(0, 3), expected);
        node.run("disk detach d");
    }
    node.run("disk set d protect=true");
    node.fails("disk delete d -y", 4, "protected");
    node.fails("disk rollback d --to first -y", 4, "protected");
    node.run("disk set d protect=false");
    node.run("disk delete d -y");
    node.run("gc --grace 0");
    node.run("disk undelete d");
    assert_eq!(node.attach("d").read(0, 3), b"end");
    node.run("disk detach d");
    node.run("disk delete d -y");
    node.run("gc --keep 0");
    node.fails("disk undelete d", 3, "collected");
}

#[test]
fn forks_survive_a_collector_that_never_rests() {
    let server = S3Server::minio();
    let (writer, collector) = pair(&server.access());
    let (mut client, mut data, done) =
        (writer.attach("d --create --size 12M"), vec![0; 12 * MIB], AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                collector.run("gc --grace 0 --keep 0");
            }
        });
        let rounds = scope.spawn(|| {
            for round in 0..12 {
                // The same few chunks come back, after the collector may have chosen them.
                for (at, bytes) in [
                    (round % 3 * 4 * MIB, noise(round as u64 % 4, 4 * MIB)),
                    (round * 900_000, noise(99, 5000)),
                ] {
                    data[at..at + bytes.len()].copy_from_slice(&bytes);
                    client.write(at as u64, &bytes);
                }
                writer.run("snapshot create d s");
                writer.run("disk create fork --from-snapshot s");
                writer.run("snapshot delete s -y");
                writer.run("verify fork --data");
                assert_same(&collector.attach("fork").read_all(), &data);
                collector.run("disk detach fork");
                writer.run("disk delete fork -y");
            }
        });
        let outcome = rounds.join();
        done.store(true, Relaxed);
        outcome.unwrap();
    });
    collector.run("gc --grace 0 --keep 0");
    assert!(collector.run("store usage")["bytes"].as_u64().unwrap() < 18 * MIB as u64);
}

#[test]
fn verify_names_the_disk_and_range_of_a_flipped_bit() {
    let (first, second) = folder_pair();
    first.attach("d --create --size 4M").write(0, &noise(1, 4 * MIB));
    first.run("disk detach d");
    first.run("verify --data");
    let (_, path) = files_below(&first.path("store")).remove(0);
    let mut bytes = fs::read(&path).unwrap();
    bytes[100_000] ^= 1;
    fs::write(&path, bytes).unwrap();

    // The first node's cache still has the frame, which must not hide the damage.
    let outcome = first.try_run("verify d --data");
    assert!(
        outcome.code == Some(1)
            && outcome.stdout.contains("disk d")
            && outcome.stdout.contains("65536..131072"),
        "{outcome:?}"
    );
    let mut client = second.attach("d");
    let readable: Vec<_> =
        (0..4).map(|frame| client.try_read(frame << 16, 1 << 16).is_ok()).collect();
    assert_eq!(readable, [true, false, true, true]);
}

#[test]
fn encrypted_store_shows_no_data_and_opens_only_with_a_key() {
    let mut first = lone_node();
    let plain = StoreAccess::folder(&first.path("store"));
    let [key, spare, short] = [("key", 32), ("spare", 64), ("short", 31)].map(|(name, len)| {
        fs::write(first.path(name), noise(len as u64, len)).unwrap();
        plain.with("MICA_KEY_FILE", first.path(name).to_str().unwrap())
    });
    node(&short).fails("store init", 1, "too short");
    first.access = key.clone();
    first.run("store init");
    let data = [noise(1, 4 * MIB), b"a secret ".repeat(100)].concat();
    for disk in ["d --label who=a-secret-label", "twin"] {
        first.attach(&format!("{disk} --create --size 8M")).write(0, &data);
    }
    first.run("disk sync d");
    first.run("disk detach twin");
    assert!(bytes_below(&first.path("store")) < 5 * MIB, "equal chunks are stored once");
    for bytes in files_below(&first.path("store")).iter().map(|(_, path)| fs::read(path).unwrap()) {
        assert!(
            !bytes
                .windows(8)
                .any(|window| [&data[..8], b"a secret", b"a-secret"].contains(&window))
        );
    }

    node(&plain).fails("disk ls", 1, "--key-file");
    node(&spare).fails("disk ls", 1, "not a key of the store");
    first.fails("disk ls --key-file spare", 1, "not a key of the store");
    let old = first.run("key ls")[0]["id"].clone();
    first.fails(&format!("key remove {} -y", text(&old)), 4, "last");
    first.run("key add spare");
    first.run(&format!("key remove {} -y", text(&old)));
    node(&key).fails("disk ls", 1, "not a key of the store");
    assert_same(&node(&spare).attach("twin").read(0, data.len()), &data);

    first.kill();
    first.access = plain;
    first.fails("status", 1, "--key-file");
    first.run("verify --data --key-file spare");
}

#[test]
fn time_that_disk_show_prints_leads_to_its_commit_and_the_command_names_that() {
    let node = lone_node();
    node.attach("d --create --size 1M").write(0, b"data");
    let point = node.run("disk sync d")["point"].as_str().unwrap().to_owned();
    let shown = node.try_run("disk show d").stdout;
    let (_, time) = shown.lines().find_map(|it| it.split_once(&format!("{point} at "))).unwrap();
    let print = |line, last: &str| mica_testkit::real::run(node.command(line).arg(last.trim()));
    let forked = print("disk create e --from-disk", &format!("d@{time}"));
    assert!(forked.contains(&format!("from disk:d@{point}.")), "{forked}");
    node.run("disk detach d");
    assert!(print("disk rollback d -y --to", time).contains("It has the data of point 2-"));
}

#[test]
fn rescue_after_a_restored_store_warns_of_what_it_could_not_find() {
    let (node, _) = folder_pair();
    let mut client = node.attach("d --create --size 8M");
    client.write(0, &noise(1, MIB));
    node.run("disk sync d");
    node.sh("cp -a store backup");
    client.write(0, &noise(2, MIB));
    node.run("disk sync d");
    node.run("cache prune");
    node.sh("rm -r store; mv backup store");
    client.write(4 * MIB as u64, b"unsaved");
    node.fails("disk sync d", 1, "has lost its last commit");

    let rescue = node.try_run("disk rescue d --as saved");
    assert!(rescue.code == Some(0) && rescue.stderr.contains("warning: "), "{rescue:?}");
    assert_eq!(node.attach("saved").read(4 * MIB as u64, 7), b"unsaved");
}
