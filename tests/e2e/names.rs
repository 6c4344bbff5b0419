//! Lists in pages, labels of snapshots, expiry, and deleting by label.

use mica_testkit::real::{Proxy, S3Server};
use mica_testkit::{MIB, noise};
use serde_json::{Value, json};

use crate::*;

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap()).collect()
}

fn check_pages(node: &Node) {
    for name in ["vm", "vm-1", "vm-2", "vm.x", "vm0", "web"] {
        node.run(&format!("disk create {name} --size 1M --label odd={}", name.len() % 2));
    }
    node.attach_nbd("vm-15 --create --size 1M --ephemeral --label odd=1");
    let page = |query: &str| node.api(&format!("GET /v1/disks?{query}"), &[], Value::Null);
    for (query, expected) in [
        ("limit=3", &["vm", "vm-1", "vm-15"][..]),
        ("limit=3&after=vm-15", &["vm-2", "vm.x", "vm0"]),
        ("limit=3&after=vm0", &["web"]),
        ("after=vm&prefix=vm-", &["vm-1", "vm-15", "vm-2"]),
        ("limit=2&label=odd=1", &["vm-15", "vm0"]),
        ("prefix=vm&limit=1", &["vm"]),
        ("after=%2F..%00&prefix=w", &["web"]),
    ] {
        assert_eq!(names(&page(query).body), expected, "{query}");
    }
    assert_eq!(page("limit=0").status, 400);
    assert_eq!(names(&node.run("disk ls")).len(), 7);
}

#[test]
fn api_pages_its_lists_on_a_folder() {
    check_pages(&lone_node());
}

#[test]
fn api_pages_its_lists_on_s3_and_downloads_no_record_twice() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, other) = pair(&proxy.access);
    check_pages(&node);
    other.run("disk ls");
    proxy.take();
    assert_eq!(names(&other.run("disk ls --label odd=1")), ["vm0", "web"]);
    assert_eq!(proxy.take().len(), 1);
}

#[test]
fn snapshots_have_labels_and_are_replaced() {
    let node = lone_node();
    std::fs::write(node.path("image"), noise(1, MIB)).unwrap();
    node.run("disk create d --size 2M --label own=1");
    let old = node.run("snapshot import image base --replace --label os=a&b --label v=1");
    assert_eq!(old["labels"], json!({"os": "a&b", "v": "1"}));
    node.run("disk create fork --from-snapshot base");
    node.fails("snapshot create d base", 4, "already exists");
    node.fails("snapshot create d base --replace --label =x", 2, "a label needs a key");
    let new = node.run("snapshot create d base --replace --label v=2");
    assert_eq!((&new["size"], &new["labels"]), (&json!(2 * MIB), &json!({"v": "2"})));
    node.run("snapshot import image other --label v=2");
    assert_eq!(names(&node.run("snapshot ls --label v=2")), ["base", "other"]);
    assert_eq!(names(&node.run("snapshot ls --label v=2 --prefix o")), ["other"]);
    assert_eq!(
        node.run("snapshot delete --label v=2 --purge -y")["deleted"],
        json!(["base", "other"])
    );
    node.run("gc --grace 0");
    assert!(node.attach("fork").read(0, MIB) == noise(1, MIB));
}

#[test]
fn deleting_by_label_asks_first_and_skips_what_is_in_use() {
    let (node, other) = folder_pair();
    node.attach("a --create --size 8M --label t=1").write(0, &noise(1, 4 * MIB));
    node.run("disk detach a");
    node.run("disk create guarded --size 1M --label t=1");
    node.run("disk set guarded protect=true");
    node.run("disk create neighbour --size 1M --label t=2");
    node.attach_nbd("here --create --size 1M --label t=1");
    other.attach_nbd("there --create --size 1M --label t=1");

    node.fails("disk delete", 2, "required");
    node.fails("disk delete --label t=1 --label t=2 -y", 2, "two values");
    node.fails("disk delete --label t=1 --purge", 2, "1 disk (a), and give up the history");
    node.fails("disk delete a --purge", 2, "give up the history");
    let delete = |body| node.api("POST /v1/delete-disks", &[], body);
    assert_eq!(delete(json!({"labels": {}})).status, 400);
    assert_eq!(
        delete(json!({"labels": {"t": "1"}, "names": ["neighbour"]})).body["deleted"],
        json!([])
    );

    let done = node.run("disk delete --label t=1 --purge -y");
    assert_eq!(done["deleted"], json!(["a"]));
    assert_eq!(names(&done["skipped"]), ["guarded", "here", "there"]);
    assert!(node.run("gc --grace 0")["freed_bytes"].as_u64().unwrap() >= 4 * MIB as u64);
    node.fails("disk undelete a", 3, "was purged");
    assert_eq!(files_below(&node.path("store/chunks")), []);

    node.run("disk delete neighbour -y");
    node.run("disk delete neighbour --purge -y");
    node.fails("disk undelete neighbour", 3, "was purged");
    node.fails("disk delete never --purge -y", 3, "does not exist");
}

#[test]
fn gc_deletes_expired_disks_that_are_not_in_use() {
    let node = lone_node();
    node.run("disk create old --size 1M");
    node.run("disk create young --size 1M");
    node.attach_nbd("running --create --size 1M");
    node.attach_nbd("scratch --create --size 1M --ephemeral");
    for name in ["old", "running", "scratch"] {
        node.run(&format!("disk set {name} expires=2001-01-01T01:00:00+01:00"));
    }
    assert_eq!(node.run("disk show old")["settings"]["expires"], "2001-01-01T00:00:00Z");
    let young = node.run("disk set young expires=7d");
    assert!(young["settings"]["expires"].as_str() > young["time"].as_str());
    node.fails("disk set young expires=soon", 2, "is not a time");

    for line in ["gc --dry-run", "gc"] {
        let expired = &node.run(line)["expired"];
        assert_eq!(expired["deleted"], json!(["old"]));
        assert_eq!(names(&expired["skipped"]), ["running", "scratch"]);
    }
    assert_eq!(names(&node.run("disk ls")), ["running", "scratch", "young"]);
    assert_eq!(node.run("disk undelete old")["settings"], json!({}));
    assert_eq!(node.run("disk set young expires=never")["settings"], json!({}));
}
