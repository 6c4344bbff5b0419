//! The audit log.

use std::process::Stdio;

use mica_testkit::real::{Fault, Process, Proxy, S3Server, wait_until};
use serde_json::{Value, json};

use crate::*;

fn lines(node: &Node) -> Vec<Value> {
    let text = std::fs::read_to_string(node.root.join("audit.log")).unwrap_or_default();
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Waits for the line with this action, target and outcome. `-` stands for no target.
#[track_caller]
pub fn line(node: &Node, wanted: &str) -> Value {
    let is_wanted = |line: &Value| {
        let fields = ["action", "target", "outcome"].map(|it| line[it].as_str().unwrap_or("-"));
        fields.join(" ") == wanted
    };
    wait_until(&format!("the audit log has {wanted}"), || lines(node).iter().any(is_wanted));
    lines(node).into_iter().rfind(is_wanted).unwrap()
}

#[test]
fn every_change_is_logged_with_its_caller_and_its_outcome() {
    let (node, _) = folder_pair();
    let init = line(&node, &format!("initStore {} done", node.access.get("MICA_STORE")));
    assert_eq!(init["caller"]["via"], "command");

    node.run("disk create d --size 1M --label team=a");
    node.run("snapshot create d s");
    std::fs::write(
        node.path("tidy.sh"),
        format!("#!/bin/sh\n{MICA} --root root disk delete --label team=a -y\ntrue\n"),
    )
    .unwrap();
    node.sh("cp tidy.sh tidy; chmod +x tidy; ./tidy");
    let caller = &line(&node, "deleteDisk d done")["caller"];
    assert_eq!([&caller["via"], &caller["parent"]], ["api", "tidy"]);
    assert_eq!(caller["uid"].to_string(), node.sh("id -u"));
    assert_eq!(caller["user"], node.sh("id -un"));
    assert!(caller["pid"].is_u64() && caller["program"].as_str().unwrap().ends_with("/mica"));
    let all = line(&node, "deleteDisks - done");
    assert_eq!(
        [&all["request"]["labels"], &all["result"]["deleted"]],
        [&json!({"team": "a"}), &json!(["d"])]
    );

    node.fails("snapshot delete nothing -y", 3, "does not exist");
    assert_eq!(line(&node, "deleteSnapshot nothing failed")["error"]["code"], "not_found");
    node.run("snapshot warm s --pin");
    assert_eq!(line(&node, "warmSnapshot s done")["request"]["pin"], true);
    node.fails("snapshot warm nothing", 3, "does not exist");
    line(&node, "warmSnapshot nothing failed");
    node.sh("yes | head -c 4096 >image");
    node.run("snapshot import image i --raw --replace");
    assert_eq!(line(&node, "importSnapshot i done")["request"]["replace"], "true");
    node.api("POST /VolumeDriver.Create", &[], json!({"Name": "v", "Opts": {"size": "16M"}}));
    assert_eq!(line(&node, "createVolume v done")["caller"]["via"], "volume-plugin");
    node.run("disk set v expires=2001-01-01T00:00:00Z");
    node.run("gc");
    let expiry = &line(&node, "deleteDisk v done")["caller"];
    assert_eq!([&expiry["via"], &expiry["reason"]], ["daemon", "expiry"]);

    node.run("disk ls");
    assert!(lines(&node).iter().all(|line| !line["action"].as_str().unwrap().starts_with("list")));
    let about_d = node.run("audit d");
    let actions = about_d.as_array().unwrap().iter().map(|it| it["action"].as_str().unwrap());
    assert_eq!(actions.collect::<Vec<_>>(), ["createDisk", "createSnapshot", "deleteDisk"]);
    assert!(node.try_run("audit d -n 1").stdout.contains("from tidy"));
}

#[test]
fn log_has_no_secret_and_no_line_that_a_caller_has_made_up() {
    let node = lone_node();
    node.run("disk create d --size 1M");
    let store = json!({"store": "ftp://user:hunter2@bucket", "options": {"key": vec![77; 32]}});
    assert_eq!(node.api("PUT /v1/store", &[], store).status, 400);
    node.api("POST /v1/keys", &[], json!({"key": vec![77; 32]}));
    let restart = json!({"program": node.path("missing"), "environment": {"A": "hunter2"}});
    node.api("POST /v1/service/restart", &[], restart);
    let forged = "x\"}\n{\"action\":\"forged\"}\u{2028}\u{1b}[2J";
    node.api("POST /v1/disks/d/settings", &[], json!({"label.a": forged}));
    node.api("DELETE /v1/disks/a%0Ab", &[], Value::Null);
    for wanted in [
        "useStore - failed",
        "addKey - failed",
        "restartService - failed",
        "deleteDisk a\nb failed",
    ] {
        line(&node, wanted);
    }
    assert_eq!(line(&node, "setDisk d failed")["request"]["label.a"], forged);
    let text = std::fs::read_to_string(node.root.join("audit.log")).unwrap();
    assert!(text.is_ascii() && !text.contains("hunter2") && !text.contains("77,77"), "{text}");
    let shown = node.try_run("audit").stdout;
    assert!(shown.lines().count() == 7 && shown.is_ascii() && !shown.contains('\x1b'), "{shown}");
}

#[test]
fn request_is_logged_before_it_begins_and_goes_ahead_without_the_log() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, _) = pair(&proxy.access);
    node.run("disk create d --size 1M");
    proxy.set(Fault::Hang);
    let deletion = Process::spawn(node.command("disk delete d -y").stderr(Stdio::null()));
    assert_eq!(line(&node, "deleteDisk d begun")["caller"]["pid"], deletion.0.id());
    node.kill();
    drop(deletion);
    proxy.set(Fault::None);

    node.sh("rm root/audit.log; mkdir root/audit.log");
    node.run("disk create e --size 1M");
    let log = std::fs::read_to_string(node.root.join("daemon.log")).unwrap();
    assert!(log.contains(r#""action":"createDisk","target":"e""#), "{log}");
}
