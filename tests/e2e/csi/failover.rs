//! A stage that finds the volume held by another node.

use std::time::{Duration, Instant};

use mica_testkit::real::{Fault, Proxy, S3Server};

use super::*;

#[test]
fn loss_of_a_node_costs_only_what_the_volume_allows() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = peers();
    let (next, lost) = (Driver::start(&first), Driver::start(&second));
    let claims = ["mirrored", "plain", "lossy"].map(Claim::filesystem);
    for (claim, parameters) in claims.iter().zip(["mirror=true", "", "failover=last-commit"]) {
        next.ok(claim.create(parameters));
        lost.bring_up(claim);
        lost.write(claim, "committed");
        second.run(&format!("disk sync {}", claim.id));
        lost.write(claim, "flushed");
    }
    let [mirrored, plain, lossy] = &claims;
    until_mirrored(&second, mirrored);
    second.destroy();

    next.bring_up(mirrored);
    next.bring_up(lossy);
    assert_eq!([next.read(mirrored), next.read(lossy)], ["flushed", "committed"]);
    next.fails(next.assign(plain), Code::FailedPrecondition, "it is not mirrored");
    next.fails(from_volume(&Claim::filesystem("clone"), "plain"), Code::FailedPrecondition, "node");
    next.fails(snapshot("plain", "s"), Code::FailedPrecondition, "node");
    let status = next.ok(ControllerGetVolumeRequest { volume_id: "plain".into() }).status;
    assert!(status.unwrap().volume_condition.unwrap().abnormal);
    // A person gives the writes up, and the orchestrator's next try goes through.
    first.run("disk attach plain --force");
    next.bring_up(plain);
    assert_eq!(next.read(plain), "committed");
}

#[test]
fn owner_that_answers_loses_no_write_and_cannot_take_the_volume_back() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = peers();
    let (next, old) = (Driver::start(&first), Driver::start(&second));
    let classes = [("mirrored", "mirror=true"), ("lossy", "failover=last-commit"), ("plain", "")];
    for (id, parameters) in classes {
        let claim = Claim::filesystem(id);
        old.ok(claim.create(parameters));
        let stale_stage = old.assign(&claim);
        old.bring_up(&claim);
        let stage = next.assign(&claim);
        // A commit in between does not make the owner another one.
        second.run(&format!("disk sync {id}"));
        old.write(&claim, "flushed");
        wait_until("the volume is taken over", || next.call(stage.clone()).is_ok());
        next.ok(next.publish(&claim, id));
        assert_eq!(next.read(&claim), "flushed");
        wait_until("the old node knows", || old.stats(&claim).volume_condition.unwrap().abnormal);
        old.fails(old.publish(&claim, "other"), Code::FailedPrecondition, "another node");

        old.fails(stale_stage, Code::FailedPrecondition, "changed hands");
        next.write(&claim, "later");
        old.take_down(&claim);
        assert!(second.status_of(id).is_null());
        next.take_down(&claim);
        old.bring_up(&claim);
        assert_eq!(old.read(&claim), "later");
    }
    assert_eq!(names_of_disks(&first), ["lossy", "mirrored", "plain"]);
}

#[test]
fn node_that_returns_keeps_the_writes_that_its_volume_has_lost() {
    let Some(_kernel) = share_kernel() else { return };
    // Without peers, neither node can tell whether the other is alive.
    let (first, second) = folder_pair();
    second.run("service start --checkpoint-interval 1h");
    let (next, old, claim) =
        (Driver::start(&first), Driver::start(&second), Claim::filesystem("d"));
    old.ok(claim.create("failover=last-commit"));
    old.bring_up(&claim);
    old.write(&claim, "committed");
    second.run("disk sync d");
    old.write(&claim, "flushed");
    next.bring_up(&claim);
    assert_eq!(next.read(&claim), "committed");

    old.take_down(&claim);
    second.sh("rmdir staging/d");
    let disks = names_of_disks(&first);
    assert!(matches!(&disks[..], [_, rescued] if rescued.starts_with("d.rescued-")), "{disks:?}");
    let rescued = Claim::filesystem(&disks[1]);
    old.bring_up(&rescued);
    assert_eq!([old.read(&rescued), next.read(&claim)], ["flushed", "committed"]);
}

#[test]
fn member_of_a_group_does_not_take_the_others_from_their_node() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = peers();
    let (next, old) = (Driver::start(&first), Driver::start(&second));
    let [data, wal] = ["data", "wal"].map(Claim::filesystem);
    old.ok(data.create("failover=last-commit"));
    old.ok(wal.create(""));
    second.run("group create db data wal");
    old.bring_up(&data);
    old.bring_up(&wal);
    next.fails(next.assign(&data), Code::FailedPrecondition, "other members");

    // A drain unstages one member before the other.
    old.take_down(&data);
    let stage = next.assign(&data);
    next.fails(stage.clone(), Code::FailedPrecondition, "node");
    old.write(&wal, "undisturbed");
    old.take_down(&wal);
    next.ok(stage);
    next.bring_up(&wal);
    assert_eq!(next.read(&wal), "undisturbed");
}

#[test]
fn publish_for_two_nodes_gives_up_on_neither() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = peers();
    let (next, old) = (Driver::start(&first), Driver::start(&second));
    let claim = raw_block::migrating("vm");
    old.ok(claim.create("failover=last-commit"));
    old.bring_up(&claim);
    // The kubelet stages with the first of a claim's access modes.
    let volume_capability = Some(VolumeCapability::raw_block(Mode::SingleNodeWriter));
    let stage = NodeStageVolumeRequest { volume_capability, ..next.assign(&claim) };
    next.fails(stage, Code::FailedPrecondition, "stays where it is");
    assert_eq!(first.run("disk show vm")["owner"], *old.node_id);
    old.take_down(&claim);
}

#[test]
fn volume_of_a_lost_node_is_deleted_only_if_it_could_fail_over() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = peers();
    let (next, lost) = (Driver::start(&first), Driver::start(&second));
    let claims = ["mirrored", "plain", "lossy", "protected"].map(Claim::filesystem);
    let classes = ["mirror=true", "", "failover=last-commit", "failover=last-commit protect=true"];
    for (claim, parameters) in claims.iter().zip(classes) {
        next.ok(claim.create(parameters));
        lost.bring_up(claim);
        lost.write(claim, "flushed");
        next.fails(delete(&claim.id), Code::FailedPrecondition, "attached on node");
    }
    until_mirrored(&second, &claims[0]);
    second.destroy();
    std::thread::scope(|scope| {
        scope.spawn(|| next.twice(delete("mirrored")));
        scope.spawn(|| next.twice(delete("lossy")));
        next.fails(delete("plain"), Code::FailedPrecondition, "could lose flushed writes");
    });
    next.fails(delete("protected"), Code::FailedPrecondition, "attached on node");
    assert_eq!(first.run("disk show protected")["owner"], *lost.node_id);
    assert_eq!(names_of_disks(&first), ["plain", "protected"]);
    first.run("disk undelete mirrored");
    next.bring_up(&claims[0]);
    assert_eq!(next.read(&claims[0]), "flushed");
}

#[test]
fn delete_spares_a_node_that_is_silent_for_a_moment() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = peers();
    let (next, owner) = (Driver::start(&first), Driver::start(&second));
    let claim = raw_block::with_one_writer("d");
    next.ok(claim.create("failover=last-commit"));
    owner.bring_up(&claim);
    second.run("service stop --force");
    let began = Instant::now();
    let (outcome, silence) = std::thread::scope(|scope| {
        let deleting = scope.spawn(|| next.call(delete("d")));
        wait_until("the eviction has begun", || first.run("audit d").to_string().contains("evict"));
        std::thread::sleep(Duration::from_secs(1));
        second.run("service start --peer-listen 127.0.0.1:0");
        let silence = began.elapsed();
        (deleting.join().unwrap(), silence)
    });
    // On a very busy machine, the node may have been away for long enough to count as lost.
    if silence < Duration::from_secs(5) {
        assert_eq!(outcome.unwrap_err().code(), Code::FailedPrecondition);
        assert_eq!(second.status_of("d")["state"], "attached");
    }
    owner.take_down(&claim);
}

#[test]
fn node_that_is_never_told_to_unstage_discards_only_the_copies_that_nobody_needs() {
    let Some(_kernel) = share_kernel() else { return };
    let (first, second) = peers();
    let (next, old) = (Driver::start(&first), Driver::start(&second));
    // The driver goes through the disks in the order of their names, so `superseded` is the last.
    let [lossy, other, superseded] =
        ["lossy", "other", "superseded"].map(raw_block::with_one_writer);
    old.ok(lossy.create(""));
    second.run("disk create other --size 8M");
    old.ok(superseded.create(""));
    for claim in [&lossy, &other, &superseded] {
        old.bring_up(claim);
        raw_block::write(&second, &claim.id, "flushed");
        old.ok(old.unpublish(claim, &claim.id));
    }
    first.run("disk attach lossy --force");
    for claim in [&other, &superseded] {
        next.ok(next.assign(claim));
    }
    wait_until("the copy is discarded", || second.status_of("superseded").is_null());
    for id in ["lossy", "other"] {
        wait_until("the copy stays, and is fenced", || second.status_of(id)["state"] == "fenced");
    }
}

#[test]
fn old_copy_is_kept_until_the_new_owner_has_saved_its_writes() {
    let Some(_kernel) = share_kernel() else { return };
    let server = S3Server::minio();
    let (proxy, (mut first, second)) = (Proxy::new(&server), pair(&server.access()));
    first.access = first.access.with("AWS_ENDPOINT_URL", proxy.access.get("AWS_ENDPOINT_URL"));
    let (first, second) = start_as_peers((first, second));
    let (old, claim) = (Driver::start(&second), raw_block::with_one_writer("d"));
    old.ok(claim.create("mirror=true"));
    old.bring_up(&claim);
    until_mirrored(&second, &claim);
    raw_block::write(&second, "d", "flushed");
    old.ok(old.unpublish(&claim, "d"));

    // The mirror takes the disk over, and is lost before it can upload or find a mirror of its own.
    proxy.set(Fault::Refuse("/packs/", 403));
    second.run("service stop --force");
    first.attach("d --failover");
    first.destroy();
    second.run("service start --peer-listen 127.0.0.1:0");
    wait_until("the copy is fenced", || second.status_of("d")["state"] == "fenced");
    old.fails(old.unstage(&claim), Code::Unavailable, "has not saved");
    old.fails(old.assign(&claim), Code::FailedPrecondition, "mirror");
    let rescued = raw_block::with_one_writer(&names_of_disks(&second)[1]);
    old.bring_up(&rescued);
    assert_eq!(raw_block::read(&second, &rescued.id), "flushed");
    old.take_down(&rescued);
}
