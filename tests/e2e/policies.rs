//! The policies in `packaging/iam`, with real users of MinIO.

use mica_testkit::real::{S3Server, run, wait_until};
use mica_testkit::{MIB, assert_same, noise};
use serde_json::Value;

use crate::*;

const STORE: &str = "s3/disks/some/prefix";

fn user(server: &S3Server, policy: &str) -> StoreAccess {
    server.user(policy, format!("{}/packaging/iam/{policy}.json", env!("CARGO_MANIFEST_DIR")))
}

fn keys(server: &S3Server) -> String {
    run(&mut server.mc(&server.access(), &format!("find {STORE}")))
}

#[test]
fn node_does_its_daily_work_and_is_refused_nothing() {
    let server = S3Server::minio();
    let (collector, access) = (node(&user(&server, "collector")), user(&server, "node"));
    collector.run("store init");
    let (first, second) = (node(&access), node(&access));
    for node in [&first, &second] {
        assert_eq!(node.run("store init")["created"], false);
        node.run("service start --peer-listen 127.0.0.1:0");
        node.run("node ls");
    }
    let (mut client, data) = (first.attach("d --create --size 16M"), noise(1, 5 * MIB));
    first.run("disk set d mirror=true retain=all:48h,daily:30");
    wait_until("it is mirrored", || first.status_of("d")["mirror"]["state"] == "in-sync");
    client.write(0, &data);
    client.flush();
    second.run("snapshot create d s");
    first.run("snapshot create d s --replace");
    first.run("disk set d mirror=false");
    first.run("disk detach d");

    let mut fork = second.attach("fork --create --from-snapshot s --ephemeral");
    for page in (0..40).rev() {
        fork.read(page * 128 * 1024, 4096);
    }
    second.run("disk detach fork");
    wait_until("there is a boot profile", || {
        first.try_run("snapshot warm s --profile").code == Some(0)
    });
    for line in [
        "disk create copy --from-disk d",
        "disk rollback d --to s -y",
        "snapshot delete s -y",
        "disk delete d -y",
        "disk undelete d",
        "verify --data",
        "gc --dry-run",
        "doctor",
    ] {
        second.run(line);
    }
    assert_same(&second.attach("d").read(0, data.len()), &data);
    second.run("disk detach d");

    for node in [&first, &second] {
        let requests = node.api("GET /v1/activity", &[], Value::Null).body["store"].clone();
        assert!(requests["put"]["errors"] == 0 && requests["delete"]["errors"] == 0, "{requests}");
        let log = std::fs::read_to_string(node.root.join("daemon.log")).unwrap();
        // On a busy machine, a mirror can be silent for long enough to be replaced.
        let mut lines = log.lines().filter(|it| !it.contains("mirror"));
        assert!(!lines.any(|it| it.contains("WARN") || it.contains("ERROR")), "{log}");
    }
}

#[test]
fn only_the_collector_destroys_anything() {
    let server = S3Server::minio();
    let (collector, access) = (node(&user(&server, "collector")), user(&server, "node"));
    collector.run("store init");
    let (ordinary, data) = (node(&access), noise(1, 4 * MIB));
    ordinary.attach("d --create --size 4M --label a=b").write(0, &data);
    ordinary.run("disk detach d");
    ordinary.run("disk set d expires=2001-01-01T00:00:00Z");

    let before = keys(&server);
    for line in [
        "gc --grace 0 --keep 0 --force",
        "disk delete d --purge -y",
        "disk delete --label a=b --purge -y",
        "disk set d retain=none",
    ] {
        ordinary.fails(line, 1, "Nothing was changed");
    }
    assert_eq!(ordinary.run("gc --if-permitted")["permitted"], false);
    // The bucket itself refuses these.
    let mc = |line: &str| server.mc(&access, line).output().unwrap().status.success();
    assert!(!mc(&format!("rm --recursive --force {STORE}/")));
    let put = |key: &str| mc(&format!("cp node.json {STORE}/{key}"));
    assert!(
        !["format/x", "keys/x", "gc/runs/x", "gc/dropped/0-1", "gc/doomed/0-1"]
            .into_iter()
            .any(put)
    );
    assert_eq!(keys(&server), before);
    assert!(put("gc/doomed/00.damaged"));

    // An expired disk is only deleted, and keeps its history.
    assert_eq!(collector.run("gc --grace 0")["expired"]["deleted"][0], "d");
    ordinary.run("disk undelete d");
    assert_same(&ordinary.attach("d").read(0, data.len()), &data);
    ordinary.run("disk detach d");
    collector.run("disk set d retain=none");
    collector.run("disk delete d --purge -y");
    assert!(collector.run("gc --grace 0")["freed_bytes"].as_u64() >= Some(4 * MIB as u64));
    assert!(before.contains("/chunks/") && !keys(&server).contains("/chunks/"));
}
