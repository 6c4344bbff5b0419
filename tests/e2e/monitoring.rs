//! Metrics, alert rules, the dashboard, `status --check`, `top` and the bill.

use std::process::Stdio;

use mica_testkit::real::{Fault, Process, Proxy, S3Server, free_port, run, wait_until};
use mica_testkit::{MIB, noise};
use serde_json::{Value, json};

use crate::*;

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/mica.rules.yml");
const DASHBOARD: &str = include_str!("../../packaging/mica.dashboard.json");

/// The queries of the dashboard's panels and variables, as Grafana sends them with "All" selected.
fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let targets = items(&dashboard["panels"]).into_iter().flat_map(|it| items(&it["targets"]));
    let mut queries: Vec<String> = targets.map(|it| it["expr"].as_str().unwrap().into()).collect();
    assert_eq!(queries.len(), DASHBOARD.matches(r#""expr""#).count());
    for variable in
        items(&dashboard["templating"]["list"]).iter().filter(|it| it["type"] == "query")
    {
        let arguments = variable["query"].as_str().unwrap().strip_prefix("label_values(").unwrap();
        let (series, label) = arguments.trim_end_matches(')').rsplit_once(", ").unwrap();
        queries.push(format!(r#"{series} and {{{label}!=""}}"#));
    }
    let expand = |query: String| {
        query.replace("$instance", ".*").replace("$disk", ".*").replace("$__rate_interval", "2m")
    };
    queries.into_iter().map(expand).collect()
}

#[test]
fn prometheus_scrapes_every_metric_that_the_alerts_and_the_dashboard_use() {
    let ((node, other), [port, other_port, server_port]) =
        (folder_pair(), [(); 3].map(|()| free_port()));
    node.run(&format!("service start --metrics {port}"));
    other.run(&format!("service start --metrics {other_port}"));
    lone_node().fails(&format!("service start --metrics {port}"), 1, "another address");
    node.run("service restart");
    let mut client = node.attach("d-1 --create --size 64M");
    client.write(0, &noise(1, MIB));
    client.flush();
    client.read(0, 4096);
    node.run("disk stats --reset");
    node.attach("mirrored --create --size 1M");
    node.run("disk set mirrored mirror=true");
    node.run("disk set mirrored quota=1M snapshot-every=1h");
    for line in [
        "snapshot create mirrored s",
        "gc",
        "verify",
        &format!(r#"store copy file://{}/a"b"#, node.dir.path().display()),
    ] {
        node.run(line);
    }
    let curl = |url: &str| node.sh(&format!("curl -sg --noproxy '*' '{url}' || true"));
    let mut text = String::new();
    wait_until("the snapshots are listed", || {
        text = curl(&format!("http://127.0.0.1:{port}/metrics"));
        text.contains("mica_disk_snapshot_age_seconds{")
    });
    for line in [
        r#"mica_disk_unsaved_bytes{disk="d-1"} 1048576"#,
        r#"mica_disk_bytes_total{disk="d-1",op="write"} 1048576"#,
        r#"mica_disk_cache_requests_total{disk="d-1",op="read",result="hit"} 1"#,
        r#"mica_disk_request_duration_seconds_count{disk="d-1",op="flush"} 1"#,
        r#"mica_disk_state{disk="d-1",state="attached"} 1"#,
        r#"mica_store_errors_total{kind="put"} 0"#,
    ] {
        assert!(text.lines().any(|it| it == line), "{line} is not in\n{text}");
    }
    assert_eq!(curl(&format!("http://127.0.0.1:{port}/v1/status")), "");
    let rules = std::fs::read_to_string(RULES).unwrap();
    for name in rules
        .split(|c: char| !c.is_ascii_lowercase() && c != '_')
        .filter(|it| it.starts_with("mica_"))
    {
        assert!(text.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "{name}");
    }

    let config = format!(
        "scrape_configs: [{{job_name: mica, scrape_interval: 1s, static_configs: [{{targets: ['127.0.0.1:{port}', '127.0.0.1:{other_port}']}}]}}]"
    );
    std::fs::write(node.path("prometheus.yml"), config).unwrap();
    let mut prometheus = Command::new("prometheus");
    prometheus.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        &format!("--web.listen-address=127.0.0.1:{server_port}"),
    ]);
    let _prometheus = Process::spawn(prometheus.current_dir(node.dir.path()).stderr(Stdio::null()));
    let query = "histogram_quantile(0.5,mica_disk_request_duration_seconds_bucket{op=\"read\"})>0";
    wait_until("Prometheus has the histogram", || {
        curl(&format!("http://127.0.0.1:{server_port}/api/v1/query?query={query}")).contains("d-1")
    });
    let count_series = |query: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "--data-urlencode", &format!("query={query}")]);
        let reply = run(curl.arg(format!("http://127.0.0.1:{server_port}/api/v1/query")));
        let reply: Value = serde_json::from_str(&reply).unwrap();
        reply["data"]["result"].as_array().unwrap_or_else(|| panic!("{query}: {reply}")).len()
    };
    wait_until("both nodes are scraped", || count_series("mica_store_info") == 2);
    for query in dashboard_queries() {
        wait_until(&format!("{query} has a result"), || count_series(&query) > 0);
    }
}

#[test]
fn ages_survive_a_restart_and_a_snapshots_age_follows_its_disk() {
    let (node, other) = folder_pair();
    let ages = |node: &Node| node.api("GET /v1/ages", &[], Value::Null).body;
    let await_snapshots = |node: &Node, disks: Value| {
        wait_until(&format!("{disks} have snapshots"), || {
            let found = ages(node)["snapshots"].as_array().unwrap().clone();
            found.iter().map(|it| it["disk"].clone()).collect::<Value>() == disks
        })
    };
    for disk in ["a", "b", "c"] {
        node.attach(&format!("{disk} --create --size 1M")).write(0, b"data");
    }
    for line in
        ["gc --dry-run", "verify a", "snapshot create c local --ephemeral", "snapshot create a s"]
    {
        node.run(line);
    }
    await_snapshots(&node, json!(["a"]));
    assert!(ages(&node)["gc_age_ms"].is_null() && ages(&node)["verify_age_ms"].is_null());
    node.run("snapshot create b later --no-wait");
    await_snapshots(&node, json!(["a", "b"]));
    node.run("gc");
    node.run("verify");

    let before = ages(&node);
    node.kill();
    node.run("service start");
    let after = ages(&node);
    for age in ["gc_age_ms", "verify_age_ms"] {
        assert!(after[age].as_u64().unwrap() >= before[age].as_u64().unwrap());
    }
    assert_eq!(after["verify_problems"], 0);
    await_snapshots(&node, json!(["a", "b"]));

    // The new disk `a` is not the one that has the snapshot.
    for line in ["disk detach a", "disk detach b", "disk delete a -y"] {
        node.run(line);
    }
    other.attach_nbd("a --create --size 1M");
    other.attach_nbd("b");
    await_snapshots(&other, json!(["b"]));
    node.sh("rm -r store/packs/*");
    assert_eq!(other.try_run("verify").code, Some(1));
    assert!(ages(&other)["verify_problems"].as_u64() > Some(0));
}

#[test]
fn alert_rules_fire_when_they_should() {
    run(Command::new("promtool").args([
        "test",
        "rules",
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/alerts.yml"),
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/alerts-over-days.yml"),
    ]));
}

#[test]
fn check_fails_for_a_lag_a_disk_that_is_behind_and_a_dead_daemon() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, _) = pair(&proxy.access);
    node.run("status --check");
    node.attach("d --create --size 1M").write(0, b"x");
    assert_eq!(node.run("status --check --max-lag 1h")["disks"][0]["name"], "d");
    node.fails("status --check --max-lag 0", 1, "disk \"d\" has had unsaved writes");
    proxy.set(Fault::Hang);
    node.run("disk set d checkpoint-interval=100ms");
    node.fails("status --check", 1, "disk \"d\" is behind");
    node.kill();
    node.fails("status --check", 1, "no daemon runs");
}

#[test]
fn top_shows_the_busy_disk_first_and_leaves_a_terminal_as_it_was() {
    let node = lone_node();
    node.attach("a-idle --create --size 1M");
    let mut client = node.attach("busy --create --size 1M");
    let view = std::thread::scope(|scope| {
        let top = scope.spawn(|| node.run("top --interval 500ms"));
        while !top.is_finished() {
            client.write(0, &[1; 4096]);
        }
        top.join().unwrap()
    });
    let (busy, idle) = (&view["disks"][0], &view["disks"][1]);
    assert!(
        busy["name"] == "busy"
            && busy["write"]["iops"].as_f64() > Some(0.0)
            && idle["write"]["iops"] == 0.0,
        "{view}"
    );
    let screen = node.sh(&format!(
        "(until grep -qs UNSAVED screen; do sleep 0.1; done; echo q) | script -qefc '{MICA} --root root top && stty' screen"
    ));
    assert!(
        screen.contains("a-idle") && screen.contains("\x1b[?1049l") && !screen.contains("-icanon"),
        "{screen}"
    );
}

#[test]
fn bill_goes_by_the_configs_prices_and_then_by_the_flags() {
    let node = lone_node();
    node.sh("mkdir root; printf '[prices]\\nstorage-per-gb-month = 1024.0\\nper-1000-puts = 0\\n' >root/config.toml");
    node.attach("d --create --size 8M").write(0, &noise(1, 8 * MIB));
    node.run("disk sync d");
    let bill = |flags: &str| {
        node.run(&format!("store usage --per-1000-gets 0 {flags}"))["monthly_bill"]["total"]
            .as_f64()
            .unwrap()
    };
    assert_eq!([bill("").round(), bill("--storage-per-gb-month 0")], [8.0, 0.0]);
    assert!(bill("--per-1000-puts 1") > 9.0);
    node.fails("store usage --download-per-gb NaN", 2, "no price");
}
