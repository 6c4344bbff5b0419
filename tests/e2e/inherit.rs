//! The settings and labels of forks.

use serde_json::json;

use crate::*;

#[test]
fn fork_names_the_settings_that_it_lacks_and_inherits_them_on_request() {
    let node = lone_node();
    node.attach("d --create --size 1M --label team=a --label tier=db").write(0, b"data");
    node.run("disk set d iops=500 protect=true retain=daily:30 expires=2099-01-01T00:00:00Z");
    let kept = json!({"iops": "500", "protect": "true", "retain": "daily:30"});

    let plain = node.try_run("disk create plain --from-disk d");
    assert!(plain.stderr.contains("iops=500 protect=true") && plain.stderr.contains("--inherit"));
    assert_eq!(node.run("disk show plain")["settings"], json!({}));
    let heir = node.run("disk create heir --from-disk d --inherit --label tier=test");
    assert_eq!(
        [&heir["settings"], &heir["labels"]],
        [&kept, &json!({"team": "a", "tier": "test"})]
    );
    assert_eq!(heir["not_inherited"], json!({"expires": "2099-01-01T00:00:00Z"}));
    node.fails("disk create empty --size 1M --inherit", 2, "needs --from-snapshot or --from-disk");

    // A snapshot passes on the settings that its disk had, and is not itself protected by them.
    node.run("snapshot create d stored --label os=debian");
    node.run("snapshot create d local --label os=debian --ephemeral");
    node.run("disk set d iops=7000");
    for snapshot in ["stored", "local"] {
        let attach = |name: &str, flags: &str| {
            let name = format!("{snapshot}-{name}");
            let attached =
                node.attach_nbd(&format!("{name} --create --from-snapshot {snapshot} {flags}"));
            let info = node.run(&format!("disk show {name}"));
            json!([info["settings"], info["labels"], attached["not_inherited"]])
        };
        assert_eq!(attach("plain", ""), json!([{}, {}, kept]));
        assert_eq!(attach("heir", "--inherit"), json!([kept, {"os": "debian"}, null]));
        assert_eq!(
            attach("brief", "--inherit --ephemeral"),
            json!([{"iops": "500", "retain": "daily:30"}, {"os": "debian"}, {"protect": "true"}])
        );
        node.run(&format!("snapshot delete {snapshot} -y"));
    }
    node.attach_nbd("live --create --from-disk d --ephemeral --inherit");
    assert_eq!(node.run("disk show live")["settings"]["iops"], "7000");
}
