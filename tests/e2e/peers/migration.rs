//! Live migration between two QEMUs, of a guest that writes and verifies throughout.

use mica_testkit::real::{Guest, Node, Qemu, VerifyingGuest};

use super::{cluster, id};

#[test]
fn guest_migrates_over_vhost_user() {
    cancel_and_migrate_there_and_back("vhost-user");
}

#[test]
fn guest_migrates_over_nbd() {
    cancel_and_migrate_there_and_back("nbd");
}

fn cancel_and_migrate_there_and_back(frontend: &str) {
    if !Guest::is_available_or_skip() {
        return;
    }
    let (_store, [first, second]) = cluster(["a", "b"]);
    let guest = VerifyingGuest::build();
    let attach =
        |node: &Node, flags| node.run(&format!("disk attach vm --frontend {frontend} {flags}"));
    let mut source = guest.boot(&attach(&first, "--create --size 4M"));
    source.verify();
    let begin = |source: &mut Qemu, to: &Node| {
        let target = guest.expect(&attach(to, "--incoming"));
        source.begin_migration(&target);
        source.verify();
        target
    };

    // At the switchover, the guest's queues have stopped, and have to start again.
    for reaches_switchover in [false, true] {
        let target = begin(&mut source, &second);
        if reaches_switchover {
            source.reach_switchover();
        }
        source.cancel_migration();
        target.quit();
        assert_eq!(second.run("disk detach vm")["stays_on"], id(&first));
        source.verify();
    }

    for (from, to) in [(&first, &second), (&second, &first)] {
        let target = begin(&mut source, to);
        from.run("service restart");
        source.verify();
        source.reach_switchover();
        source.switch_over();
        // The guest's requests are forwarded until the detach.
        target.verify();
        source.quit();
        assert_eq!(from.run("disk detach vm")["handed_to"], id(to));
        target.verify();
        source = target;
    }

    second.destroy();
    source.verify();
    source.quit();
    first.run("disk detach vm");
    first.run("verify");
}
