//! The API, through `curl`, a generated client and Schemathesis.

use std::io::{BufRead, BufReader};
use std::net::{Shutdown, TcpListener};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use mica_testkit::real::{Fault, Process, Proxy, S3Server, is_root_or_skip, run, tool, wait_until};
use mica_testkit::{MIB, noise};
use serde_json::{Value, json};

use crate::*;

#[test]
fn errors_have_their_codes_and_a_key_makes_a_retry_safe() {
    let (node, other) = folder_pair();
    other.attach("theirs --create --size 1M");
    node.run("service start");
    let create = |headers| {
        node.api(
            "PUT /v1/disks/d",
            headers,
            json!({"size": 4096, "labels": {"a": "b=c"}, "settings": {"iops": "9"}}),
        )
    };
    let (first, again) = (create(&["Idempotency-Key: k-1"]), create(&["Idempotency-Key: k-1"]));
    assert_eq!(
        (first.status, again.status, &first.body["settings"]["iops"]),
        (200, 200, &json!("9"))
    );
    assert_eq!(first.body, again.body);
    assert_eq!(
        node.api("GET /v1/disks?label=a=b=c", &[], Value::Null).body.as_array().unwrap().len(),
        1
    );
    for (reply, status, code) in [
        (create(&[]), 409, "conflict"),
        (node.api("DELETE /v1/disks/d", &["Idempotency-Key: k-1"], Value::Null), 409, "conflict"),
        (node.api("POST /v1/disks/theirs/attach", &[], json!({"frontend": "nbd"})), 409, "held"),
        (node.api("GET /v1/disks/nothing", &[], Value::Null), 404, "not_found"),
        (node.api("GET /v1/disks/a%20b", &[], Value::Null), 400, "usage"),
        (node.api("GET /v1/disks?prefx=a", &[], Value::Null), 400, "usage"),
        (node.api("PUT /v1/disks/e", &["Prefer: respond-async"], json!({"sise": 1})), 400, "usage"),
        (node.api("PUT /v1/disks/e", &[], json!({"device": node.path("missing")})), 422, "refused"),
        (node.api("POST /v1/gc?dry_run=true", &[], Value::Null), 400, "usage"),
        (node.api("DELETE /v1/disks/d", &[], json!({"dry_run": true})), 400, "usage"),
        (node.api("PATCH /v1/disks/d", &[], Value::Null), 405, "usage"),
    ] {
        assert_eq!((reply.status, reply.body["code"].as_str()), (status, Some(code)), "{reply:?}");
    }
    let delete = || node.api("DELETE /v1/disks/d", &["Idempotency-Key: k-2"], Value::Null).status;
    assert_eq!([delete(), create(&[]).status, delete()], [200; 3]);
    node.run("disk show d");
}

#[test]
fn remedy_names_routes_and_fields_to_a_program_and_commands_and_flags_to_a_person() {
    let (node, other) = folder_pair();
    other.attach("d --create --size 1M").write(0, b"unsaved");
    node.fails("disk attach d --frontend nbd", 4, "attach it with --force");
    node.fails("disk show nothing", 3, "`mica disk ls`");
    node.fails("disk attach d --frontend loop --listen 1234", 2, "Leave out --listen");
    let check = |message: &Value, words: &str| {
        let message = message.as_str().unwrap();
        assert!(message.contains(words), "{message}");
        assert!(!message.contains(" --") && !message.contains("`mica"), "{message}");
    };
    for (line, body, words) in [
        ("POST /v1/disks/d/attach", json!({"frontend": "nbd"}), r#""force": true"#),
        ("GET /v1/disks/nothing", Value::Null, "GET /v1/disks"),
        ("POST /v1/disks/d/attach", json!({"frontend": "loop", "listen": "1234"}), r#""listen""#),
    ] {
        check(&node.api(line, &[], body).body["message"], words);
    }

    node.attach("d --force");
    other.fails("disk sync d", 4, "`mica disk detach d --discard`");
    let last_error = |status: Value| status["disks"][0]["last_error"].clone();
    assert!(last_error(other.run("status")).as_str().unwrap().contains("`mica disk rescue d --as"));
    check(&last_error(other.api("GET /v1/status", &[], Value::Null).body), r#""discard": true"#);
}

#[test]
fn long_work_shows_its_progress_and_events_tell_what_happened() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, other) = pair(&proxy.access);
    node.sh("truncate -s 1M hdd");
    node.attach("lost --create --device hdd");
    node.kill();
    node.sh("rm hdd");
    node.run("service start --checkpoint-interval 200ms");
    let mut curl =
        Process::spawn(node.curl("/v1/events").args(["-m", "120"]).stdout(Stdio::piped()));
    let mut lines = BufReader::new(curl.0.stdout.take().unwrap()).lines();
    let mut next = |kind: &str, disk: &str| {
        let mut events =
            lines.by_ref().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        events
            .find(|it| it["event"] == kind && it["disk"] == disk)
            .unwrap_or_else(|| panic!("no {kind} of {disk}"))
    };
    assert_eq!(next("failed", "lost")["initial"], true);
    assert_eq!(node.run("disk show lost")["attachment"]["state"], "failed");
    let mut client = node.attach("d --create --size 64M");
    assert_eq!(next("attached", "d")["initial"], false);

    proxy.set(Fault::Hang);
    client.write(0, &noise(1, MIB));
    next("behind", "d");
    let sync = || {
        node.api(
            "POST /v1/disks/d/sync",
            &["Prefer: respond-async", "Idempotency-Key: s"],
            Value::Null,
        )
    };
    assert_eq!([sync().status, sync().status], [202; 2]);
    let show = |wait_ms: u32| {
        node.api(&format!("GET /v1/operations/s?wait_ms={wait_ms}"), &[], Value::Null).body
    };
    wait_until("it shows its progress", || show(10)["progress"]["unit"] == "bytes");
    assert_eq!(node.api("GET /v1/operations", &[], Value::Null).body.as_array().unwrap().len(), 1);
    assert_eq!(show(0)["state"], "running");
    proxy.set(Fault::None);
    assert_eq!(show(100_000)["result"]["point"], next("committed", "d")["point"]);
    next("caught_up", "d");

    other.attach("d --force");
    node.fails("disk sync d", 4, "another node");
    assert!(next("fenced", "d")["error"].as_str().unwrap().contains("/v1/disks/d/rescue"));
    node.run("disk detach d");
    next("detached", "d");
    node.run("service restart");
    assert!(curl.0.wait().unwrap().success());
}

#[test]
fn generated_python_client_has_every_route_and_works() {
    let node = lone_node();
    node.run("service start");
    run(node.curl("/v1/openapi.json").arg("-o").arg(node.path("openapi.json")));
    // The hooks only format the code.
    node.sh("echo 'post_hooks: []' >generator.yml");
    let options = "--path openapi.json --config generator.yml --meta none --fail-on-warning";
    let mut generator = tool("openapi-python-client");
    run(generator.arg("generate").args(options.split(' ')).current_dir(node.dir.path()));

    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/api_client.py");
    let mut python = tool("python3");
    run(python.arg(script).arg(node.root.join("mica.sock")).env("PYTHONPATH", node.dir.path()));
}

/// Schemathesis speaks TCP only.
fn bridge(socket: std::path::PathBuf) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for outer in listener.incoming().flatten() {
            let inner = UnixStream::connect(&socket).unwrap();
            let (outer_copy, inner_copy) = (outer.try_clone().unwrap(), inner.try_clone().unwrap());
            outer.set_nodelay(true).unwrap();
            std::thread::spawn(move || {
                (
                    std::io::copy(&mut &outer_copy, &mut &inner_copy),
                    inner_copy.shutdown(Shutdown::Both),
                )
            });
            std::thread::spawn(move || {
                (std::io::copy(&mut &inner, &mut &outer), outer.shutdown(Shutdown::Both))
            });
        }
    });
    port
}

/// The daemon gets paths and addresses made up at random, so it has no rights and no network.
#[test]
fn schemathesis_finds_nothing() {
    if !is_root_or_skip("run a daemon as another user, without a network") {
        return;
    }
    let node = lone_node();
    node.sh(&format!(
        "ln '{MICA}' mica || cp '{MICA}' mica; chown 64243 .
        unshare --net setpriv --reuid 64243 --regid 64243 --clear-groups env -i ./mica --root root service start"
    ));
    for line in [
        "disk create a --size 1M",
        "snapshot create a a",
        "disk attach b --create --size 1M --frontend nbd",
    ] {
        node.run(line);
    }
    let (port, pid) = (bridge(node.root.join("mica.sock")), node.pid());
    let mut schemathesis = tool("schemathesis");
    schemathesis.args([
        "--no-color",
        "--config-file",
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/schemathesis.toml"),
    ]);
    schemathesis
        .args(["run", &format!("http://127.0.0.1:{port}/v1/openapi.json")])
        .env("NO_PROXY", "*")
        .current_dir(node.dir.path());
    let examples = std::env::var("API_EXAMPLES").unwrap_or("5".into());
    run(schemathesis.args(["--max-examples", &examples]));
    assert_eq!(node.pid(), pid);
}
