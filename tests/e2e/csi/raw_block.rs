//! Raw block volumes: their paths, and their moves between nodes.

use mica_testkit::real::{Fault, Proxy, S3Server};

use super::*;

pub fn with_one_writer(id: &str) -> Claim {
    Claim::new(id, VolumeCapability::raw_block(Mode::SingleNodeWriter))
}

pub fn migrating(id: &str) -> Claim {
    Claim::new(id, VolumeCapability::raw_block(Mode::MultiNodeMultiWriter))
}

pub fn write(node: &Node, id: &str, text: &str) {
    node.sh(&format!(
        "test -b pods/{id}; echo {text} | dd of=pods/{id} bs=4k conv=sync,fsync oflag=direct"
    ));
}

pub fn read(node: &Node, id: &str) -> String {
    node.sh(&format!("dd if=pods/{id} bs=4k count=1 iflag=direct | head -n 1"))
}

fn give_up(id: &str, node: &Driver) -> ControllerUnpublishVolumeRequest {
    ControllerUnpublishVolumeRequest { volume_id: id.into(), node_id: node.node_id.clone() }
}

#[test]
fn raw_block_volume_is_on_two_nodes_while_it_moves() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = peers();
    let (source, destination) = (Driver::start(&first), Driver::start(&second));
    let claim = migrating("vm");
    source.ok(claim.create(""));
    source.bring_up(&claim);
    write(&first, "vm", "one");
    destination.twice(destination.assign(&claim));
    destination.twice(destination.publish(&claim, "vm"));
    assert_eq!(read(&second, "vm"), "one");
    write(&second, "vm", "two");
    assert_eq!(read(&first, "vm"), "two");
    assert_eq!(destination.stats(&claim).usage[0].total, 64 << 20);
    let read_only = NodePublishVolumeRequest { readonly: true, ..source.publish(&claim, "reader") };
    source.fails(read_only, Code::FailedPrecondition, "access mode");

    source.fails(source.unstage(&claim), Code::FailedPrecondition, "still published");
    source.take_down(&claim);
    source.ok(source.unstage(&claim));
    source.ok(give_up("vm", &source));
    assert_eq!(first.run("disk show vm")["owner"], *destination.node_id);
    assert_eq!(read(&second, "vm"), "two");
    destination.take_down(&claim);
    second.sh("rmdir pods");
}

#[test]
fn volume_that_migrates_outlives_the_nodes_that_the_orchestrator_gives_up_on() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = peers();
    let (next, lost) = (Driver::start(&first), Driver::start(&second));
    for id in ["mirrored", "plain", "other", "leaving", "arriving"] {
        let (claim, owner) = (migrating(id), if id == "arriving" { &next } else { &lost });
        next.ok(claim.create(if id == "mirrored" { "mirror=true" } else { "" }));
        owner.bring_up(&claim);
        write(owner.node, id, "flushed");
    }
    next.bring_up(&migrating("leaving"));
    lost.bring_up(&migrating("arriving"));
    until_mirrored(&second, &migrating("mirrored"));
    second.destroy();

    // The owner may only be cut off from this node, with its VM still running.
    let stage = next.assign(&migrating("mirrored"));
    assert!(next.call(stage.clone()).is_err());
    let (next, lost) = (&next, &lost);
    std::thread::scope(|scope| {
        for id in ["mirrored", "leaving", "arriving"] {
            scope.spawn(move || next.twice(give_up(id, lost)));
        }
        scope.spawn(|| next.fails(give_up("other", next), Code::Unavailable, "does not answer"));
        next.fails(give_up("plain", lost), Code::FailedPrecondition, "could lose flushed writes");
    });
    next.ok(stage);
    next.ok(next.publish(&migrating("mirrored"), "mirrored"));
    for id in ["mirrored", "leaving", "arriving"] {
        assert_eq!(read(&first, id), "flushed", "{id}");
        assert!(first.status_of(id)["move"].is_null(), "{id}");
        write(&first, id, "later");
        next.take_down(&migrating(id));
    }
    assert_eq!(first.run("disk show plain")["owner"], *lost.node_id);
}

#[test]
fn next_daemon_finishes_an_eviction() {
    let Some(_kernel) = share_kernel() else { return };
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (first, second) = start_as_peers(pair(&proxy.access));
    let (next, lost, claim) = (Driver::start(&first), Driver::start(&second), migrating("vm"));
    next.ok(claim.create("mirror=true"));
    lost.bring_up(&claim);
    until_mirrored(&second, &claim);
    write(&second, "vm", "flushed");
    second.destroy();

    proxy.set(Fault::Refuse("/packs/", 403));
    assert!(next.call(give_up("vm", &lost)).is_err());
    assert_eq!(first.run("disk show vm")["owner"], *next.node_id);
    first.run("service restart");
    proxy.set(Fault::None);
    wait_until("the disk is released", || first.run("disk show vm")["owner"].is_null());
    next.bring_up(&claim);
    assert_eq!(read(&first, "vm"), "flushed");
    next.take_down(&claim);
}

#[test]
fn owner_that_answers_gives_up_a_volume_that_it_was_never_told_to_unstage() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = peers();
    let (next, old) = (Driver::start(&first), Driver::start(&second));
    let claim = migrating("vm");
    next.ok(claim.create(""));
    old.bring_up(&claim);
    write(&second, "vm", "flushed");
    // That node is not the owner, so nothing changes.
    next.ok(give_up("vm", &next));
    next.fails(give_up("vm", &old), Code::FailedPrecondition, "could lose flushed writes");
    assert_eq!(read(&second, "vm"), "flushed");

    old.ok(old.unpublish(&claim, "vm"));
    next.twice(give_up("vm", &old));
    assert!(second.status_of("vm").is_null());
    next.bring_up(&claim);
    assert_eq!(read(&first, "vm"), "flushed");
    next.take_down(&claim);
}

#[test]
fn fenced_volume_keeps_its_device_until_it_is_unpublished() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = peers();
    let (driver, claim) = (Driver::start(&second), with_one_writer("d"));
    driver.ok(claim.create(""));
    let stage = driver.assign(&claim);
    driver.bring_up(&claim);
    write(&second, "d", "unsaved");
    first.run("disk attach d --force");
    wait_until("the copy is fenced", || second.status_of("d")["state"] == "fenced");
    second.fails("disk rescue d --as copy", 4, "the mount on");
    driver.fails(stage, Code::FailedPrecondition, "the mount on");
    assert_eq!(names_of_disks(&first), ["d"]);
    driver.take_down(&claim);
    assert_eq!(names_of_disks(&first).len(), 2);
}

#[test]
fn published_path_never_leads_to_another_disk() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    let driver = Driver::start(&node);
    let claim = with_one_writer("idle");
    driver.ok(claim.create(""));
    node.device("idle --frontend loop");
    driver.bring_up(&claim);
    write(&node, "idle", "kept");
    node.fails("disk detach idle", 4, "the mount on");

    let number = || node.sh("stat -c %t:%T pods/idle");
    let old_number = number();
    kill_with_keeper(&node);
    let backing = node.sh("cat /sys/dev/block/$(stat -c %Hr:%Lr pods/idle)/loop/backing_file");
    assert!(backing.contains(&format!("{}.idle", driver.node_id)), "{backing}");
    driver.bring_up(&claim);
    assert_ne!(number(), old_number);
    assert_eq!(read(&node, "idle"), "kept");
    driver.take_down(&claim);

    // The dead device goes with the next start.
    node.run("service restart");
    let listed =
        format!("cat /sys/block/loop*/loop/backing_file | grep -c {} || true", driver.node_id);
    wait_until("no device is left", || node.sh(&listed) == "0");
}
