//! `snapshot-every` and `snapshot-keep`.

use std::thread::sleep;
use std::time::Duration;

use mica_testkit::real::Nbd;

use super::*;

/// Writes `value`, and returns the scheduled snapshots once there are `count`, and the newest has it.
fn after_write(
    node: &Node,
    client: &mut Nbd,
    value: u8,
    prefix: &str,
    count: usize,
) -> Vec<String> {
    let list = || names(&node.run(&format!("snapshot ls --prefix {prefix}")));
    let before = list().pop();
    let is_last_member = |name: &str| !name.ends_with(".a");
    client.write(0, &[value]);
    wait_until("a snapshot is taken, and the oldest is gone", || {
        let now = list();
        now.len() == count && now.last() > before.as_ref() && is_last_member(&now[count - 1])
    });
    let now = list();
    assert_eq!(first_byte(node, &now[count - 1]), value);
    now
}

#[test]
fn schedule_follows_its_disk_and_skips_it_while_it_is_unchanged() {
    let (first, second) = folder_pair();
    let mut client = first.attach("d --create --size 1M");
    first.fails("disk set d snapshot-every=10ms", 2, "1s or more");
    first.fails("disk set d snapshot-keep=0", 2, "from 1 to");
    first.run("snapshot create d d.auto-by-hand");
    first.run("disk set d snapshot-every=1s snapshot-keep=2");
    let list = || names(&first.run("snapshot ls --prefix d.auto-2"));
    wait_until("the first is taken", || list().len() == 1);
    let two = after_write(&first, &mut client, 1, "d.auto-2", 2);
    drop(client);
    first.run("disk detach d");

    let mut client = second.attach("d");
    sleep(Duration::from_secs(3));
    assert_eq!(list(), two);
    assert_eq!(after_write(&second, &mut client, 2, "d.auto-2", 2)[0], two[1]);
    assert_eq!(names(&first.run("snapshot ls --prefix d.auto-by")).len(), 1);
}

#[test]
fn schedule_of_a_group_takes_all_members_if_one_has_changed() {
    let node = lone_node();
    node.run("disk create a --size 1M");
    let mut client = node.attach("b --create --size 1M");
    node.run("group create g a b");
    node.run("disk set a snapshot-every=1s snapshot-keep=1");
    wait_until("the first are taken", || names(&node.run("snapshot ls")).len() == 2);
    let old = names(&node.run("snapshot ls"));
    let new = after_write(&node, &mut client, 1, "g.auto-", 2);
    assert!(new[0] > old[1] && new[0].strip_suffix(".a") == new[1].strip_suffix(".b"), "{new:?}");
}
