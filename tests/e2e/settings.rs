//! The cache folder, the IO classes, and the limits on a disk's settings.

use std::fs;

use serde_json::json;

use crate::*;

fn class_ids(node: &Node) -> Vec<u64> {
    let classes = node.run("cache classes");
    classes.as_array().unwrap().iter().map(|class| class["id"].as_u64().unwrap()).collect()
}

#[test]
fn io_classes_outlast_the_cache_folder() {
    let node = lone_node();
    node.sh("echo 7,lba:ge:4096,3,0.5 >rules.csv");
    node.run("cache classes --load rules.csv");
    node.run("service stop");
    node.sh("rm -r root/cache");
    assert_eq!(class_ids(&node), [0, 7]);
    node.run("service restart --cache-dir elsewhere");
    assert_eq!(class_ids(&node), [0, 7]);
    node.run("cache classes --clear");
    node.run("service restart");
    assert_eq!(class_ids(&node), [0]);
}

#[test]
fn cache_folder_serves_one_root() {
    let (first, second) = (lone_node(), lone_node());
    let shared = first.path("shared");
    second.sh(&format!("ln -s '{}' link", shared.display()));
    let start = format!("service start --cache-dir {}", shared.display());
    let refusal = format!("belongs to the state directory {}", first.root.display());

    first.run(&start);
    second.fails(&start, 4, &refusal);
    first.run("service restart");
    second.fails("service start --cache-dir link", 4, &refusal);
    // The first root keeps the folder while its daemon is down.
    first.run("service stop");
    second.fails(&start, 4, &refusal);
    first.run(&start);

    first.destroy();
    second.run(&start);
}

#[test]
fn copy_of_a_root_has_its_own_cache_folder() {
    let (original, copy) = (lone_node(), lone_node());
    original.run("service start");
    copy.sh(&format!("cp -a '{}' root", original.root.display()));
    assert_ne!(copy.run("service start")["pid"], json!(original.pid()));
}

#[test]
fn class_file_is_loaded_with_warnings_or_refused_with_its_cause() {
    let node = lone_node();
    let rules = "Allocation,Note,IO class id,IO class name,Eviction priority\n\
        1,,0,unclassified,22\n0.5,\"hot, small\",1,lba:lt:8&direction:read|lba:64,3\n\
        1,,2,io_class:eq:1,\n1,,33,prefetch,21\n";
    fs::write(node.path("rules.csv"), rules).unwrap();
    let loaded = node.try_run("cache classes --load rules.csv");
    for words in ["warning: class 33 is ignored", "warning: class 1: mica reads"] {
        assert!(loaded.code == Some(0) && loaded.stderr.contains(words), "{loaded:?}");
    }
    let class = &node.run("cache classes")[1];
    assert_eq!([&class["priority"], &class["max_share_percent"]], [3, 50]);

    node.sh("touch empty.csv; head -n1 rules.csv >header.csv");
    node.fails("cache classes --load empty.csv", 2, "is empty");
    node.fails("cache classes --load header.csv", 2, "has no class");
    assert_eq!(class_ids(&node), [0, 1, 2]);
}

#[test]
fn long_setting_is_refused_wherever_it_is_given() {
    let (node, long) = (lone_node(), "daily:7,".repeat(40) + "weekly:4");
    node.run("disk create d --size 1M");
    node.fails(&format!("disk set d retain={long}"), 2, "at most 256 bytes");
    let created =
        node.api("PUT /v1/disks/e", &[], json!({"size": 512, "settings": {"retain": long}}));
    assert_eq!(created.status, 400, "{created:?}");
    assert_eq!(node.run("disk show d")["settings"], json!({}));
}

#[test]
fn advice_to_use_force_says_that_writes_are_lost() {
    let (owner, other) = folder_pair();
    owner.attach("d --create --size 1M");
    for advice in [
        other.fails("disk attach d", 4, "--force"),
        owner.fails("service stop", 4, "--force"),
        other.try_run("disk attach --help").stdout,
    ] {
        assert!(advice.contains("lost"), "{advice}");
    }
}
