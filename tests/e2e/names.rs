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

#[test]
fn snapshots_are_protected_expire_and_come_back() {
    let node = lone_node();
    std::fs::write(node.path("image"), noise(1, MIB)).unwrap();
    node.run("snapshot import image s");
    node.attach_nbd("d --create --size 1M");
    let set = node.run("snapshot set s PROTECT=Yes expires=2001-01-01T00:00:00Z label.t=1");
    assert_eq!((&set["settings"]["protect"], &set["labels"]), (&json!("yes"), &json!({"t": "1"})));
    assert!(node.try_run("snapshot ls").stdout.contains("protected, expires 2001-01-01"));
    for line in
        ["delete s -y", "delete s --purge -y", "create d s --replace", "import image s --replace"]
    {
        node.fails(&format!("snapshot {line}"), 4, "`mica snapshot set s protect=false`");
    }
    assert_eq!(names(&node.run("snapshot delete --label t=1 --purge -y")["skipped"]), ["s"]);
    assert_eq!(names(&node.run("gc")["expired_snapshots"]["skipped"]), ["s"]);
    node.run("disk create fork --from-snapshot s");
    node.run("disk delete fork -y");

    node.fails("snapshot set s protect=false iops=5", 2, "Use protect, expires or label.KEY");
    node.fails("snapshot set s protect=maybe", 2, "neither true nor false");
    node.fails("snapshot set nothing protect=true", 3, "does not exist");
    node.fails("snapshot undelete s", 4, "already exists");
    node.run("snapshot create d local --ephemeral");
    node.fails("snapshot set local protect=true", 2, "Persist it first");

    node.run("snapshot set s protect=");
    assert_eq!(node.run("gc --grace 0")["expired_snapshots"]["deleted"], json!(["s"]));
    let back = node.run("snapshot undelete s");
    assert_eq!((&back["uuid"], &back["settings"]), (&set["uuid"], &json!({})));
    node.run("snapshot export s out");
    exec(&node, "cmp out image");
    node.run("snapshot delete s -y");
    node.run("gc --keep 0");
    node.fails("snapshot undelete s", 3, "has been collected");
    node.run("snapshot delete s --purge -y");
    node.fails("snapshot undelete s", 3, "was purged");
}

#[test]
fn renamed_disk_keeps_its_settings_and_its_restore_points() {
    let (node, other) = folder_pair();
    node.attach("a --create --size 1M --label t=1").write(0, b"first");
    node.fails("disk rename a b", 4, "Detach it first");
    other.fails("disk rename a b", 4, "is attached on node");
    let point = node.run("disk detach a")["point"].as_str().unwrap().to_owned();
    node.attach("a").write(0, b"later");
    node.run("disk detach a");
    let before = node.run("disk set a protect=true");
    node.run("disk create taken --size 1M");
    node.fails("disk rename a taken", 4, "already exists");
    node.run("disk create member --size 1M");
    node.run("group create g taken member");
    node.fails("disk rename member b", 2, "Remove it from the group");
    node.fails("disk rename a a", 2, "Choose another");
    node.fails("disk rename nothing b", 3, "does not exist");
    node.fails("disk rename nothing taken", 3, "does not exist");

    let history = node.run("disk history a");
    for after in [other.run("disk rename a b"), node.run("disk rename a b")] {
        for field in ["uuid", "created", "settings", "labels"] {
            assert_eq!(after[field], before[field], "{field}");
        }
    }
    assert_eq!(
        node.run("disk history b").as_array().unwrap()[1..],
        history.as_array().unwrap()[..]
    );
    assert_eq!(names(&node.run("disk ls")), ["b", "member", "taken"]);
    node.fails("disk undelete a", 3, "does not exist");
    node.run("gc --grace 0");
    assert_eq!(node.attach(&format!("fork --create --from-disk b@{point}")).read(0, 5), b"first");
    assert_eq!(node.attach("b").read(0, 5), b"later");
}

#[test]
fn usage_tells_exclusive_from_shared_bytes_and_counts_history() {
    let node = lone_node();
    std::fs::write(node.path("image"), noise(1, 4 * MIB)).unwrap();
    node.run("snapshot import image base");
    for (seed, disk, team) in [(2, "a", "x"), (3, "a", "x"), (4, "b", "x"), (5, "gone", "y")] {
        let arguments = format!("{disk} --create --from-snapshot base --label team={team}");
        node.attach(&arguments).write(0, &noise(seed, MIB));
        node.run(&format!("disk detach {disk}"));
    }
    node.run("disk delete gone -y");
    let mib = |bytes: &Value| bytes.as_u64().unwrap() / MIB as u64;
    let rows = |by: &str| {
        let row = |it: &Value| {
            let [exclusive, shared] = ["exclusive_bytes", "shared_bytes"].map(|key| mib(&it[key]));
            format!("{} {} {exclusive} {shared}", it["name"].as_str().unwrap_or("-"), it["deleted"])
        };
        let usage = node.run(&format!("store usage --by {by}"));
        let mut rows: Vec<_> = usage["shares"].as_array().unwrap().iter().map(row).collect();
        rows.sort();
        rows
    };
    assert_eq!(rows("disk"), ["a false 2 4", "b false 1 4", "base false 0 4", "gone true 1 4"]);
    assert_eq!(rows("label:team"), ["- false 0 4", "x false 3 4", "y false 1 4"]);
    assert_eq!(rows("label:other"), ["- false 8 0"]);

    let exclusive = node.run("store usage --by disk")["shares"][0]["exclusive_bytes"].clone();
    node.run("disk delete a --purge -y");
    let (usage, folders) = (node.run("store usage --by disk"), &node.run("store usage")["folders"]);
    assert_eq!(usage["other_bytes"], exclusive);
    let sum = |a: &Value, b: &Value| a.as_u64().unwrap() + b.as_u64().unwrap();
    let stored = sum(&folders["chunks"]["bytes"], &folders["packs"]["bytes"]);
    assert_eq!(sum(&usage["used_bytes"], &usage["other_bytes"]), stored);
    node.fails("store usage --by label:", 2, "label:KEY");
}
