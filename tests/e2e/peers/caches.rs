//! Reads from the caches of peers, and from a saved hot set.

use super::*;

const SIZE: usize = 24 * MIB;

/// Returns the value of one of the node's metrics.
fn metric(node: &Node, name: &str) -> usize {
    let text = node.sh("curl -s --unix-socket root/mica.sock http://mica/v1/metrics");
    text.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().parse().unwrap()
}

fn received(node: &Node) -> usize {
    metric(node, r#"mica_peer_cache_bytes_total{direction="received"}"#)
}

/// After this, a read succeeds only if it needs none of the store's chunks.
fn remove_chunks(outsider: &Node) {
    outsider.sh("rm -r store/chunks");
}

#[test]
fn cache_follows_a_disk_to_its_next_owner_and_verify_asks_the_store() {
    let ((outsider, [old, new]), data) = (cluster(["a", "b"]), noise(1, SIZE));
    old.attach("d --create --size 24M").write(0, &data);
    old.run("disk detach d");
    remove_chunks(&outsider);
    let mut client = new.attach("d");
    wait_until("the cache is copied", || received(&new) >= SIZE);
    assert!(metric(&old, r#"mica_peer_cache_bytes_total{direction="sent"}"#) >= SIZE);
    assert_eq!(new.try_run("verify").code, Some(1));
    old.destroy();
    assert_same(&client.read(0, SIZE), &data);
}

#[test]
fn fork_reads_from_a_peer_and_from_the_store_while_that_peer_is_frozen() {
    let ((outsider, [warm, cold]), data) = (cluster(["a", "a"]), noise(1, SIZE));
    std::fs::write(warm.path("image.raw"), &data).unwrap();
    outsider.run(&format!("snapshot import {} s", warm.path("image.raw").display()));
    warm.run("snapshot warm s");
    let mut client = cold.attach("vm --create --from-snapshot s");
    // On a busy machine the store may be faster, and the peer is then left alone for a while.
    wait_until("the peer has supplied data", || {
        cold.run("cache prune");
        assert_same(&client.read(0, MIB), &data[..MIB]);
        received(&cold) > 0
    });

    let pid = warm.pid().unwrap();
    warm.sh(&format!("kill -STOP {pid}"));
    let read = client.read(0, SIZE);
    warm.sh(&format!("kill -CONT {pid}"));
    assert_same(&read, &data);
    assert!(metric(&cold, "mica_peer_cache_failures_total") > 0);
}

#[test]
fn hot_set_serves_a_resume_on_a_cold_node_without_peers() {
    let ((first, []), data) = (cluster([]), noise(1, SIZE));
    let offsets = || (0..40).map(|step| step * 7 % 40 * 512 * 1024);
    let mut client = first.attach("d --create --size 24M");
    client.write(0, &data);
    offsets().for_each(|at| drop(client.read(at as u64, 4096)));
    first.run("disk detach d");
    wait_until("the hot set is saved", || first.path("store/profiles").exists());

    let second = node(&first.access);
    let mut client = second.attach("d");
    wait_until("it is downloaded", || metric(&second, "mica_cache_bytes") > 40 * 65536);
    remove_chunks(&first);
    offsets().for_each(|at| assert_same(&client.read(at as u64, 4096), &data[at..][..4096]));
}
