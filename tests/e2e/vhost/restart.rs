//! vhost-user sessions and sockets while the daemon is replaced, or away.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use mica_testkit::real::{Virtio, Vmm, tools_dir, wait_until};
use mica_testkit::{MIB, assert_same, noise};

use super::{check_slow_writes, guest_of, socket, submit_slow_requests};
use crate::*;

const GET_FEATURES: u32 = 1;
const GET_VRING_BASE: u32 = 11;
const SET_VRING_ENABLE: u32 = 18;
const SET_BACKEND_REQ_FD: u32 = 21;

fn message(request: u32, body: &[u8]) -> Vec<u8> {
    [&[request, 1, body.len() as u32].map(u32::to_le_bytes).concat(), body].concat()
}

/// The body of a reply that has eight bytes.
fn reply(vmm: &Vmm) -> [u8; 8] {
    let mut reply = [0; 20];
    vmm.socket().read_exact(&mut reply).unwrap();
    *reply.last_chunk().unwrap()
}

#[test]
fn vmm_that_never_reconnects_has_each_request_answered_once() {
    for tracks_inflight in [false, true] {
        let node = lone_node();
        let mut vmm = Vmm::default();
        vmm.tracks_inflight = tracks_inflight;
        vmm.connect(&socket(&node, "d --create --size 1M")).unwrap();
        submit_slow_requests(&node, &mut vmm);
        // The VMM asks to stop the ring. Half of that message is sent, and then its answer waits.
        let stop = message(GET_VRING_BASE, &[0; 8]);
        for part in [&stop[..7], &stop[7..]] {
            vmm.socket().write_all(part).unwrap();
            node.run("service restart");
            assert!(vmm.answered().len() < 40, "nothing is in flight");
        }
        node.run("disk set d iops=none");
        assert_eq!((reply(&vmm)[4], vmm.answered().len()), (40, 40));
        assert!((0..40).all(|slot| vmm.status(slot) == 0));
        check_slow_writes(&node, vmm);
    }
}

#[test]
fn paused_vm_keeps_its_disk_and_goes_on_after_a_restart() {
    let node = lone_node();
    let mut vmm = guest_of(&socket(&node, "d --create --size 1M"));
    let (mut channel, theirs) = UnixStream::pair().unwrap();
    vmm.tell(SET_BACKEND_REQ_FD, &[], Some(theirs.as_fd())).unwrap();
    vmm.tell(SET_VRING_ENABLE, &[0; 8], None).unwrap();
    vmm.submit(0, Vmm::WRITE, 0, 512);
    node.run("service restart");
    node.fails("disk detach d", 4, "in use by a VM");
    assert!(vmm.answered().is_empty());
    vmm.tell(SET_VRING_ENABLE, &(1u64 << 32).to_le_bytes(), None).unwrap();
    assert_eq!(vmm.status(0), 0);
    assert!(node.run("disk resize d --size 2M")["note"].is_null());
    channel.read_exact(&mut [0; 12]).unwrap();
}

#[test]
fn blkio_keeps_its_queues_through_a_restart_and_a_stop() {
    let node = lone_node();
    let mut client = Virtio::connect(&socket(&node, "d --create --size 8M"), 4, false).unwrap();
    for (seed, lines) in
        (0..).zip([&["service restart"][..], &["service stop --force", "service start"]])
    {
        let data = noise(seed, MIB);
        client.queues[0].write(0, &data);
        lines.iter().for_each(|line| drop(node.run(line)));
        client.queues.iter_mut().for_each(|queue| assert_same(&queue.read(0, MIB), &data));
    }
}

#[test]
fn vmm_that_connects_while_no_daemon_runs_waits_for_the_next() {
    let node = lone_node();
    let path = socket(&node, "d --create --size 1M");
    let first = guest_of(&path);
    node.run("service stop --force");
    drop(first);
    let mut waiting = UnixStream::connect(&path).unwrap();
    waiting.write_all(&message(GET_FEATURES, &[])).unwrap();
    node.run("service start");
    waiting.read_exact(&mut [0; 20]).unwrap();
    drop(waiting);

    // A socket whose file is gone is made again, and a detach leaves none with the keeper.
    std::fs::remove_file(&path).unwrap();
    node.run("service restart");
    drop(guest_of(&path));
    std::fs::hard_link(&path, node.path("link")).unwrap();
    node.run("disk detach d");
    wait_until("nothing listens", || UnixStream::connect(node.path("link")).is_err());
}

#[test]
fn release_1_and_its_keeper_give_way_to_this_version_and_take_over_again() {
    let (mut node, release_1) = (lone_node(), tools_dir().join("release-1/mica"));
    node.binary = release_1.clone();
    let path = socket(&node, "d --create --size 1M");
    let mut vmm = guest_of(&path);
    // Only between two daemons of this version does the VMM keep its connection.
    let steps = [(MICA.into(), true), (MICA.into(), false), (release_1, true)];
    for (slot, (binary, reconnects)) in (0..).zip(steps) {
        node.binary = binary;
        node.run("service restart");
        if reconnects {
            vmm.connect(&path).unwrap();
        }
        vmm.submit(slot, Vmm::WRITE, 0, 512);
        assert_eq!(vmm.status(slot), 0);
    }
}
