//! Metrics, alert rules, `status --check`, `top` and the bill.

use std::process::Stdio;

use mica_testkit::real::{Fault, Process, Proxy, S3Server, free_port, run, wait_until};
use mica_testkit::{MIB, noise};

use crate::*;

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/mica.rules.yml");

#[test]
fn prometheus_scrapes_every_metric_that_the_alerts_use() {
    let (node, port, server_port) = (lone_node(), free_port(), free_port());
    node.run(&format!("service start --metrics {port}"));
    lone_node().fails(&format!("service start --metrics {port}"), 1, "another address");
    node.run("service restart");
    let mut client = node.attach("d-1 --create --size 64M");
    client.write(0, &noise(1, MIB));
    client.flush();
    client.read(0, 4096);
    node.run("disk stats --reset");
    node.attach("mirrored --create --size 1M");
    node.run("disk set mirrored mirror=true");
    let curl = |url: &str| node.sh(&format!("curl -sg --noproxy '*' '{url}' || true"));
    let text = curl(&format!("http://127.0.0.1:{port}/metrics"));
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
        "scrape_configs: [{{job_name: mica, scrape_interval: 1s, static_configs: [{{targets: ['127.0.0.1:{port}']}}]}}]"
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
}

#[test]
fn alert_rules_fire_when_they_should() {
    run(Command::new("promtool").args([
        "test",
        "rules",
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/alerts.yml"),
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
