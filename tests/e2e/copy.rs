//! `store copy` between real stores.

use std::process::Stdio;

use mica_testkit::real::{Fault, Nbd, Process, Proxy, S3Server, wait_until};
use mica_testkit::{MIB, assert_same, noise};
use serde_json::{Value, json};

use crate::*;

/// Writes a config with the endpoint and the credentials of `access`, as an editor on Windows would.
fn write_config(node: &Node, file: &str, access: &StoreAccess) {
    let [endpoint, id, secret] =
        ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|it| access.get(it));
    let text = format!(
        "\u{feff}[s3]\r\nendpoint = '{endpoint}'\r\naccess-key-id = '{id}'\r\nsecret-access-key = '{secret}'\r\n"
    );
    std::fs::write(node.path(file), text).unwrap();
}

/// Returns the path of a new key file.
fn new_key(node: &Node, file: &str) -> String {
    node.sh(&format!("head -c 32 /dev/urandom >{file}"));
    node.path(file).display().to_string()
}

/// Gives the attached disk "d" these bytes at its start, and commits them.
fn commit(node: &Node, client: &mut Nbd, bytes: &[u8]) {
    client.write(0, bytes);
    node.run("disk sync d");
}

fn check(node: &Node, expected: &[u8]) {
    assert_eq!(node.run("verify --data")["ok"], true);
    let mut client = node.attach("check --create --from-disk d --ephemeral");
    assert_same(&client.read(0, expected.len()), expected);
    drop(client);
    node.run("disk detach check -y");
}

#[test]
fn read_only_node_pulls_from_minio_to_garage_under_another_key() {
    let (minio, garage) = (S3Server::minio(), S3Server::garage());
    let keys = lone_node();
    let (old, new) = (new_key(&keys, "old.key"), new_key(&keys, "new.key"));
    let access = minio.access().with("MICA_KEY_FILE", &old);
    let owner = node(&access);
    owner.run("store init");
    let (mut client, mut bytes) = (owner.attach("d --create --size 100G"), noise(1, 8 * MIB));
    commit(&owner, &mut client, &bytes);
    owner.run("snapshot create d s --label kind=nightly");

    let policy = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/iam/reader.json");
    let source = Proxy::to(minio.port, &minio.user("reader", policy));
    let destination = Proxy::new(&garage);
    let puller = node(&source.access.with("MICA_KEY_FILE", &old));
    write_config(&puller, "to.toml", &destination.access);
    // Both providers have a bucket and a prefix of the same name.
    let copy = format!("store copy {} --to-config to.toml", access.get("MICA_STORE"));
    let first = puller.run(&format!("{copy} --to-key-file {new}"));
    assert_eq!([&first["created"], &first["bytes"]], [&json!(true), &json!(8 * MIB)]);
    assert!(
        source.take().iter().all(|it| it.line.starts_with("GET") || it.line.starts_with("HEAD"))
    );
    assert!(destination.take_uploaded_bytes() < 9 * MIB);

    bytes[..MIB].copy_from_slice(&noise(2, MIB));
    commit(&owner, &mut client, &bytes[..MIB]);
    let second = puller.run(&format!("{copy} --to-key-file {new}"));
    assert_eq!([&second["unchanged"], &second["names"][0]["bytes"]], [&json!(1), &json!(MIB)]);
    let seen = [source.take(), destination.take()].concat();
    let (sent, received) =
        (seen.iter().map(|it| it.sent_bytes), seen.iter().map(|it| it.received_bytes));
    assert!(seen.len() < 50 && sent.sum::<usize>().max(received.sum()) < 2 * MIB, "{seen:#?}");
    puller.fails(&copy, 1, "--to-key-file");

    drop((client, owner, minio));
    node(&garage.access().with("MICA_KEY_FILE", &old)).fails("disk ls", 1, "is not a key");
    let survivor = node(&garage.access().with("MICA_KEY_FILE", &new));
    assert_eq!(survivor.run("snapshot ls")[0]["labels"]["kind"], "nightly");
    survivor.run("gc --grace 0 --keep 0");
    check(&survivor, &bytes);
    assert_same(&survivor.attach("d").read(0, MIB), &bytes[..MIB]);
}

#[test]
fn killed_copy_leaves_the_older_state_and_reports_its_progress() {
    let server = S3Server::minio();
    let (proxy, first) = (Proxy::new(&server), lone_node());
    let (mut client, old) = (first.attach("d --create --size 1G"), noise(1, 4 * MIB));
    commit(&first, &mut client, &old);
    write_config(&first, "to.toml", &proxy.access);
    let copy = format!("store copy {} --to-config to.toml", proxy.access.get("MICA_STORE"));
    first.run(&copy);

    let new = noise(2, 4 * MIB);
    commit(&first, &mut client, &new);
    drop(client);
    proxy.set(Fault::Refuse("/packs/", 503));
    let mut command = Process::spawn(first.command(&copy).stderr(Stdio::null()));
    // The copy gives up after a while, which must leave the same state as a kill does.
    let mut has_ended = || command.0.try_wait().unwrap().is_some();
    wait_until("the copy has sent its data", || {
        let operations = first.api("GET /v1/operations", &[], Value::Null).body;
        operations[0]["progress"]["done"] == 4 * MIB || has_ended()
    });
    first.kill();
    assert!(!command.0.wait().unwrap().success());
    let second = node(&server.access());
    check(&second, &old);

    proxy.set(Fault::None);
    proxy.take();
    first.run(&copy);
    assert!(proxy.take_uploaded_bytes() < MIB);
    check(&second, &new);
}

#[test]
fn copy_to_a_folder_explains_what_it_refuses_and_tells_its_listeners() {
    let mut first = lone_node();
    first.access =
        StoreAccess::folder(&first.path("store")).with("MICA_KEY_FILE", &new_key(&first, "key"));
    first.run("store init");
    let mut client = first.attach("d --create --size 1G");
    commit(&first, &mut client, &noise(1, MIB));
    first.run("snapshot create d s");
    let [same, plain] = ["same key", "plain"].map(|it| StoreAccess::folder(&first.path(it)));
    let copy = format!("store copy {}", plain.get("MICA_STORE"));

    first.fails("store copy /no/scheme", 2, "has no scheme");
    first.fails(
        &format!("store copy {}", first.access.get("MICA_STORE")),
        2,
        "the source store itself",
    );
    first.fails(&format!("{copy} --to-key-file key --to-plain"), 2, "Leave one out");
    first.fails(&format!("{copy} --to-config missing"), 3, "cannot read the config file");
    first.fails(&format!("{copy} a/b"), 2, "not a valid name");
    first.fails(&format!("{copy} disk:s --to-plain"), 3, "no disk or snapshot \"s\"");
    first.fails(&copy, 1, "--to-plain");
    let reply = first.api("POST /v1/store/copy", &[], json!({"to": same.get("MICA_STORE")}));
    assert_eq!(reply.body["ok"], true, "{reply:?}");
    node(&same).fails("disk ls", 1, "is encrypted");

    let log = std::fs::File::create(first.path("events")).unwrap();
    let _listener = Process::spawn(first.curl("/v1/events").stdout(log));
    let await_event = |words: &str| {
        wait_until(words, || std::fs::read_to_string(first.path("events")).unwrap().contains(words))
    };
    await_event("attached");
    let (copy, second) = (format!("{copy} --to-plain"), node(&plain));
    assert_eq!(first.run(&format!("{copy} d"))["names"].as_array().unwrap().len(), 1);
    await_event(r#""event":"copied","disk":"d""#);
    check(&second, &noise(1, MIB));

    let mut used = second.attach("d");
    commit(&second, &mut used, b"used here");
    first.fails(&copy, 4, "attached or in use in the destination");
    await_event(r#""event":"copy_failed","disk":"d""#);
    first.run("snapshot delete s -y");
    first.fails(&copy, 4, "rename or delete the disk");
    assert_eq!(second.run("snapshot ls")[0]["name"], "s");
    assert_eq!(first.run(&format!("{copy} s --delete"))["names"][0]["state"], "deleted");
    assert_eq!(second.run("snapshot ls"), json!([]));

    let metrics = first.api("GET /v1/metrics", &[], Value::Null).body;
    // The snapshot could not share the data of a disk that was in use, so that went a third time.
    for line in [
        "mica_copy_age_seconds{",
        "mica_copy_runs_total{result=\"ok\"} 3",
        "mica_copy_bytes_total 3145728",
    ] {
        assert!(metrics.as_str().unwrap().contains(line), "{metrics}");
    }
}
