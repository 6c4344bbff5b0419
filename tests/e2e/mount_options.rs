//! `disk mount --options`, and the same for a volume.

use serde_json::json;

use crate::kernel::share_kernel;
use crate::*;

#[track_caller]
pub fn assert_mounted_with(node: &Node, dir: &str, wanted: &str) {
    let found = node.sh(&format!("findmnt -no OPTIONS -T {dir}"));
    assert!(wanted.split(',').all(|it| found.split(',').any(|other| other == it)), "{found}");
}

#[test]
fn options_reach_the_kernel_and_return_with_the_mount() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    node.run("disk create d --size 64M");
    for (options, code, words) in [
        ("noatime,sparkle", 2, "option \"sparkle\": ext4: Unknown parameter"),
        ("commit=soon", 2, "option \"commit=soon\": ext4: Bad value"),
        ("nobarrier", 2, "would lose synced data"),
        ("journal_path=journal", 2, "names another device"),
        ("ro", 1, "is blank"),
    ] {
        node.fails(&format!("disk mount d mnt -o {options}"), code, words);
    }
    let line = "disk mount d mnt -o noatime,noexec --options commit=7,data=writeback";
    let mounted = node.run(line);
    assert!(mounted["formatted"] == true && mounted["notes"].to_string().contains("old data"));
    assert_eq!(mounted["options"], json!(["noatime", "noexec", "commit=7", "data=writeback"]));
    for repeat in [line, "disk mount d mnt"] {
        assert_eq!(node.run(repeat)["options"], mounted["options"]);
    }
    node.fails("disk mount d mnt -o exec", 4, "with other options");

    // The unit of a mount runs these two commands at a shutdown and at a boot.
    assert_eq!(node.try_run("service unmount d").code, Some(0));
    node.run("service restart");
    assert_eq!(node.try_run("service mount d").code, Some(0));
    assert_mounted_with(&node, "mnt", "rw,nosuid,nodev,noatime,noexec,commit=7,data=writeback");

    node.run("disk unmount d");
    node.fails("disk mount d mnt -o data=journal,delalloc", 1, "options data=journal,delalloc");
    node.run("disk mount d mnt -o ro,suid");
    assert_eq!(node.sh("findmnt -no VFS-OPTIONS mnt"), "ro,nodev,relatime");
    node.run("snapshot create d s");
}

#[test]
fn volume_has_its_options_but_none_that_needs_root() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    node.run("service start");
    let plugin = |verb: &str, options: &str| {
        let request = json!({"Name": "v", "ID": "c", "Opts": {"size": "64M", "o": options}});
        node.api(&format!("POST /VolumeDriver.{verb}"), &[], request).body
    };
    assert!(plugin("Create", "dev")["Err"].as_str().unwrap().contains("only root"));
    assert_eq!(plugin("Create", "noatime,commit=9"), json!({}));
    assert_mounted_with(
        &node,
        plugin("Mount", "")["Mountpoint"].as_str().unwrap(),
        "noatime,commit=9",
    );
    assert_eq!(plugin("Unmount", ""), json!({}));
    node.run("disk set v label.volume.options=suid");
    assert!(plugin("Mount", "")["Err"].as_str().unwrap().contains("only root"));
}
