//! Ephemeral snapshots, live rollbacks and pinned templates, through the command line.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use mica_testkit::real::{Fault, Process, Proxy, S3Server};
use mica_testkit::{MIB, assert_same, noise};
use serde_json::json;

use crate::kernel::share_kernel;
use crate::*;

fn assert_fork_has(node: &Node, source: &str, expected: &[u8]) {
    let mut fork = node.attach(&format!("check --create --ephemeral {source}"));
    assert_same(&fork.read(0, expected.len()), expected);
    node.run("disk detach check");
}

#[test]
fn sandbox_is_snapshot_forked_and_rolled_back_while_the_store_hangs() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, other) = pair(&proxy.access);
    let (mut client, data) = (node.attach("d --create --size 16M"), noise(1, MIB));
    client.write(0, &data);
    proxy.set(Fault::Hang);

    let taken = node.run("snapshot create d s --ephemeral --label step=1");
    assert_eq!([&taken["ephemeral"], &taken["saved"]], [true, false]);
    node.fails("snapshot create d s --ephemeral", 4, "already exists");
    assert_fork_has(&node, "--from-disk d", &data);
    client.write(0, &noise(2, 2 * MIB));
    node.kill();
    assert_fork_has(&node, "--from-snapshot s --size 32M", &data);
    assert_eq!(node.run("snapshot ls --local")[0]["name"], "s");
    let mut client = node.attach("d");
    node.run("disk rollback d --to s --live -y");
    assert_same(&client.read(0, 2 * MIB), &[data.clone(), vec![0; MIB]].concat());

    proxy.set(Fault::None);
    node.run("disk detach d");
    node.fails("snapshot create d t --ephemeral", 2, "not attached");
    node.fails("snapshot create d s", 4, "already exists");
    node.fails("snapshot export s out", 2, "Persist it");
    node.fails("disk rollback d --to s -y", 2, "Persist it");
    node.fails(&format!("disk ls --store file://{}", node.path("x").display()), 4, "not saved");
    assert_same(&other.attach("d").read(0, MIB), &data);
    other.fails("disk create e --from-snapshot s", 3, "does not exist");
    node.run("disk create e --from-snapshot s");
    assert_same(&other.attach("e").read(0, MIB), &data);
    node.fails("disk attach e --create --ephemeral --exclusive --from-snapshot s", 4, "exists");
    assert_eq!(node.run("snapshot persist s")["saved"], true);
    assert_eq!(other.run("snapshot ls --label step=1")[0]["name"], "s");
    assert_fork_has(&other, "--from-snapshot s", &data);
}

#[test]
fn event_tells_when_a_snapshot_that_was_not_waited_for_has_replaced_the_old_one() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, other) = pair(&proxy.access);
    let mut client = node.attach("d --create --size 16M");
    node.run("snapshot create d s");
    let mut events = Process::spawn(node.curl("/v1/events").arg("-N").stdout(Stdio::piped()));
    let mut events = BufReader::new(events.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(events.any(|line| line.contains(r#""attached""#)));

    client.write(0, &noise(1, MIB));
    proxy.set(Fault::Hang);
    let taken = node.run("snapshot create d s --no-wait --replace");
    assert_eq!([&taken["ephemeral"], &taken["saved"]], [false, false]);
    client.write(0, &noise(2, MIB));
    assert_fork_has(&node, "--from-snapshot s", &noise(1, MIB));
    assert_eq!(node.run("status")["unsaved_snapshots"], json!(["s"]));
    proxy.set(Fault::None);
    assert!(events.any(|it| it.contains("snapshot_saved") && it.contains(r#""snapshot":"s""#)));
    assert_fork_has(&other, "--from-snapshot s", &noise(1, MIB));

    node.run("snapshot create d s --ephemeral");
    node.fails("snapshot persist s", 4, "use --replace");
    node.run("snapshot create d s --ephemeral --replace");
    node.run("snapshot delete s --purge -y");
    assert_eq!(node.run("snapshot ls"), json!([]));
}

#[test]
fn ephemeral_snapshots_are_replaced_deleted_by_label_and_drained() {
    let node = lone_node();
    let mut client = node.attach("d --create --size 16M --ephemeral");
    for (seed, name) in (0..).zip(["a --label t=1", "b --label t=1", "c", "c --replace", "e"]) {
        client.write(0, &noise(seed, MIB));
        node.run(&format!("snapshot create d {name} --ephemeral"));
    }
    node.run("disk detach d");
    assert_eq!(node.run("snapshot delete --label t=1 -y")["deleted"], json!(["a", "b"]));
    assert_fork_has(&node, "--from-snapshot c", &noise(3, MIB));
    fs::write(node.path("image"), noise(9, MIB)).unwrap();
    assert_eq!(node.run("snapshot import image e --replace")["saved"], true);
    assert_fork_has(&node, "--from-snapshot e", &noise(9, MIB));

    let refused = node.try_run("node drain");
    assert!(
        refused.code != Some(0) && refused.stdout.contains("ephemeral snapshot"),
        "{refused:?}"
    );
    node.run("node drain -y");
    assert_eq!(node.run("snapshot ls").as_array().unwrap().len(), 1);
}

#[test]
fn pinned_template_starts_after_a_restart_while_the_store_is_down() {
    let Some(_kernel) = share_kernel() else { return };
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, other) = pair(&proxy.access);
    let publish = |seed| {
        fs::write(other.path("image"), noise(seed, MIB)).unwrap();
        other.run("snapshot import image t --replace");
    };
    publish(1);
    node.fails("rootfs provision t a --pinned", 3, "is not pinned");
    node.fails("disk attach d --create --from-snapshot t --pinned", 2, "--ephemeral");
    node.run("snapshot warm t --pin");
    publish(2);
    other.run("gc --grace 0s --keep 0s");

    proxy.set(Fault::Refuse("", 503));
    node.run("service stop");
    node.run("service start");
    node.run("rootfs provision t a --pinned");
    assert_same(&fs::read(node.path("a")).unwrap(), &noise(1, MIB));
    let fork = node.run("rootfs ls")[0]["name"].as_str().unwrap().to_owned();
    fs::File::options().write(true).open(node.path("a")).unwrap().write_all_at(b"x", 0).unwrap();
    node.run(&format!("disk rollback {fork} --to t --live --pinned -y"));
    assert_same(&fs::read(node.path("a")).unwrap(), &noise(1, MIB));
    node.run("rootfs release a");
    proxy.set(Fault::None);
    node.run("snapshot warm t --pin");
    assert_fork_has(&node, "--from-snapshot t --pinned", &noise(2, MIB));
}

#[test]
fn mounted_filesystem_is_frozen_for_a_snapshot_and_a_device_forgets_what_is_rolled_back() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    let path = node.device("d --create --size 64M --ephemeral");
    node.run("disk mount d mnt --no-persist");
    fs::write(node.path("mnt/step"), "1").unwrap();
    node.run("snapshot create d s --ephemeral");
    node.fails("disk rollback d --to s --live -y", 4, "mounted");
    fs::write(node.path("mnt/step"), "2").unwrap();
    node.run("disk attach f --create --from-snapshot s --ephemeral");
    node.run("disk mount f branch --no-persist");
    assert_eq!(fs::read(node.path("branch/step")).unwrap(), b"1");
    for disk in ["f", "d"] {
        node.run(&format!("disk unmount {disk}"));
    }
    assert!(!std::path::Path::new(&path).exists());

    let path = node.device("raw --create --size 16M");
    let device = fs::File::options().read(true).write(true).open(path).unwrap();
    node.run("snapshot create raw empty --ephemeral");
    device.write_all_at(&[1; 4096], 0).unwrap();
    node.run("disk rollback raw --to empty --live -y");
    let mut page = [2; 4096];
    device.sync_all().and_then(|()| device.read_exact_at(&mut page, 0)).unwrap();
    assert_same(&page, &[0; 4096]);
}
