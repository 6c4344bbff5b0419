//! What a node says and does when work is cut short or hangs.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use mica_testkit::real::{Process, wait_until};
use mica_testkit::{MIB, noise};
use serde_json::Value;

use crate::*;

/// An import of the snapshot `s` that has claimed its name, and waits for data.
fn begin_import(node: &Node) -> Process {
    node.run("service start");
    let mut curl = node.curl("/v1/snapshots/s/image");
    let import = Process::spawn(curl.args(["-T", "-", "-H", "Expect:"]).stdin(Stdio::piped()));
    wait_until("the name is claimed", || !files_below(&node.path("store/snapshots")).is_empty());
    import
}

#[test]
fn name_that_a_killed_daemon_held_is_free_once_the_next_has_started() {
    let (first, second) = folder_pair();
    second.run("disk create d --size 1M");
    let _import = begin_import(&first);
    first.kill();
    second.fails("snapshot create d s", 4, "is being written");
    first.run("service start");
    second.run("snapshot create d s");
}

#[test]
fn name_that_cannot_be_released_shows_in_status_and_keeps_a_drain_from_succeeding() {
    let (first, second) = folder_pair();
    second.run("disk create d --size 1M");
    let import = begin_import(&first);
    first.sh("mv store away");
    drop(import);
    let warning = || first.run("status")["warning"].as_str().map(String::from);
    wait_until("status names it", || warning().is_some_and(|it| it.contains("snapshot \"s\"")));
    let drained = first.try_run("node drain");
    assert!(drained.code == Some(1) && drained.stdout.contains("interrupted"), "{drained:?}");
    first.sh("mv away store");
    first.run("node drain");
    assert_eq!(warning(), None);
    second.run("snapshot create d s");
}

#[test]
fn writes_that_hang_on_a_full_ephemeral_log_fail_the_health_check_and_raise_an_event() {
    let node = lone_node();
    node.run("service start --log-limit 16M");
    let mut curl = node.curl("/v1/events");
    let mut events = Process::spawn(curl.args(["-m", "120"]).stdout(Stdio::piped()));
    let mut client = node.attach("e --create --size 1G --ephemeral");
    node.run("status --check");
    client.send(1u32, 0, 24 * MIB as u32, &noise(1, 24 * MIB)).unwrap();

    let lines = BufReader::new(events.0.stdout.take().unwrap()).lines();
    let mut events = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let event = events.find(|event| event["event"] == "behind").unwrap();
    assert!(event["error"].as_str().unwrap().contains("have filled their log"), "{event}");
    node.fails("status --check", 1, "have filled their log");
    assert_eq!(node.api("GET /v1/health", &[], Value::Null).body["ok"], false);
}
