//! What a migrating VMM needs of vhost-user: the dirty log, and rings that stop cleanly.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use mica_testkit::real::{Vmm, wait_until};
use mica_testkit::{MIB, assert_same, noise};

use super::{guest_of, socket, submit_slow_requests};
use crate::*;

const GET_FEATURES: u32 = 1;
const SET_LOG_BASE: u32 = 6;
const GET_VRING_BASE: u32 = 11;
const ADD_MEM_REG: u32 = 37;

const PAGE: u64 = 4096;
/// The log has room for twice the guest's memory, and the used ring is logged in its second half.
const LOG_BYTES: u64 = 2 * Vmm::MEMORY_BYTES / PAGE / 8;
const USED_PAGE: u64 = Vmm::MEMORY_BYTES / PAGE + 7;
/// The log's file has this many bytes before and after the log.
const MARGIN: u64 = 8;

struct Log(File);

impl Log {
    fn new() -> Self {
        let file = tempfile::tempfile().unwrap();
        file.set_len(LOG_BYTES + 2 * MARGIN).map(|()| Self(file)).unwrap()
    }

    fn give_to(vmm: &Vmm) -> Self {
        let log = Self::new();
        vmm.set_log(&log.0, MARGIN, LOG_BYTES).map(|()| log).unwrap()
    }

    /// Sends what QEMU sends when a migration begins.
    fn start(vmm: &Vmm) -> Self {
        let log = Self::give_to(vmm);
        vmm.log_buffers(true).unwrap();
        vmm.log_used_ring_at(Some(USED_PAGE * PAGE)).unwrap();
        assert_eq!(log.take(vmm), [USED_PAGE].into());
        log
    }

    /// Returns the marked pages, and clears them.
    fn take(&self, vmm: &Vmm) -> BTreeSet<u64> {
        // An answer is marked just after the guest can see it. This message waits for the ring's
        // lock, and so for that mark.
        vmm.tell(13, &(1u64 << 8).to_le_bytes(), None).unwrap();
        let mut bytes = [0; (LOG_BYTES + 2 * MARGIN) as usize];
        self.0.read_exact_at(&mut bytes, 0).unwrap();
        self.0.write_all_at(&bytes.map(|_| 0), 0).unwrap();
        let marked = (0..8 * bytes.len()).filter(|bit| bytes[bit / 8] >> (bit % 8) & 1 == 1);
        marked.map(|bit| (bit as u64).wrapping_sub(8 * MARGIN)).collect()
    }
}

/// The pages of a request's status, of `len` bytes of its data, and of the used ring.
fn pages_of(slot: u16, len: u64) -> BTreeSet<u64> {
    let first = Vmm::data_at(slot) / PAGE;
    (first - 1..first + len.div_ceil(PAGE)).chain([USED_PAGE]).collect()
}

fn run(vmm: &mut Vmm, slot: u16, kind: u32, offset: u64, len: u32) {
    vmm.submit(slot, kind, offset, len);
    assert_eq!(vmm.status(slot), 0);
}

#[test]
fn reads_from_the_store_the_ssd_and_memory_mark_exactly_their_pages() {
    let (first, node) = folder_pair();
    let data = noise(1, 4 * MIB);
    first.attach("d --create --size 4M").write(0, &data);
    first.run("disk detach d");
    let mut vmm = guest_of(&socket(&node, "d"));
    assert_ne!(vmm.ask(GET_FEATURES, &[]).unwrap()[3] & (Vmm::LOG_FEATURE >> 24) as u8, 0);
    let log = Log::start(&vmm);
    for (slot, len) in (0..).zip([9 << 12, 9 << 12, 9 << 12, 512, 2 << 20, 2 << 20, 200 << 10]) {
        if slot % 3 == 1 {
            node.run("disk warm d");
            node.drop_from_memory();
        }
        run(&mut vmm, slot, Vmm::READ, 4096, len);
        assert_same(&vmm.peek(Vmm::data_at(slot), len as usize), &data[4096..][..len as usize]);
        assert_eq!(log.take(&vmm), pages_of(slot, len.into()), "read {slot}");
    }
}

#[test]
fn other_requests_mark_what_they_write_and_only_while_logging_is_on() {
    let node = lone_node();
    let mut vmm = guest_of(&socket(&node, "d --create --size 1M"));
    let log = Log::start(&vmm);
    for (slot, kind, len, written) in
        [(0, Vmm::WRITE, 8192, 0), (1, Vmm::FLUSH, 0, 0), (2, Vmm::SERIAL, 20, 20)]
    {
        run(&mut vmm, slot, kind, 0, len);
        assert_eq!(log.take(&vmm), pages_of(slot, written), "request {slot}");
    }
    vmm.submit(3, Vmm::READ, 0, u32::MAX);
    assert_eq!((vmm.status(3), log.take(&vmm)), (1, pages_of(3, 0)));

    // QEMU replaces the log when the guest's memory grows.
    let next = Log::give_to(&vmm);
    run(&mut vmm, 4, Vmm::READ, 0, 512);
    assert_eq!((log.take(&vmm), next.take(&vmm)), ([].into(), pages_of(4, 512)));
    vmm.log_buffers(false).unwrap();
    run(&mut vmm, 5, Vmm::READ, 0, 512);
    assert_eq!(next.take(&vmm), [USED_PAGE].into());
    vmm.log_used_ring_at(None).unwrap();
    run(&mut vmm, 6, Vmm::READ, 0, 512);
    assert_eq!(next.take(&vmm), [].into());
}

#[test]
fn each_part_of_the_used_ring_is_marked() {
    let node = lone_node();
    let mut vmm = Vmm::default();
    vmm.features |= Vmm::EVENT_INDEX_FEATURE;
    vmm.connect(&socket(&node, "d --create --size 1M")).unwrap();
    let log = Log::give_to(&vmm);
    // A page ends after the ring's index, and then before its event index.
    for (slot, bytes_in_first_page) in [(0, 4), (1, 4 + 8 * 128)] {
        vmm.log_used_ring_at(Some(USED_PAGE * PAGE - bytes_in_first_page)).unwrap();
        log.take(&vmm);
        run(&mut vmm, slot, Vmm::READ, 0, 512);
        wait_until("the ring asks for a kick", || vmm.event_index() == slot + 1);
        assert_eq!(log.take(&vmm), [USED_PAGE - 1, USED_PAGE].into());
    }
}

#[test]
fn requests_in_flight_are_logged_through_a_restart_and_flushed_when_the_ring_stops() {
    let node = lone_node();
    let mut vmm = guest_of(&socket(&node, "d --create --size 1M --mode write-through"));
    submit_slow_requests(&node, &mut vmm);
    let log = Log::give_to(&vmm);
    vmm.log_buffers(true).unwrap();
    vmm.log_used_ring_at(Some(USED_PAGE * PAGE)).unwrap();
    node.run("service restart");
    let answered = vmm.answered();
    assert!(answered.len() < 40, "nothing is in flight");
    node.run("disk set d iops=none");
    assert_eq!((vmm.ask(GET_VRING_BASE, &[0; 8]).unwrap()[4], vmm.answered().len()), (40, 40));
    let marked = log.take(&vmm);
    for slot in (0..40).filter(|slot| !answered.contains(slot)) {
        assert!(marked.is_superset(&pages_of(slot, 0)), "request {slot}");
    }
    // In this mode, a flush saves the writes.
    assert_eq!(node.status_of("d")["unsaved_bytes"], 0);
}

#[test]
fn log_that_arrives_after_the_ring_has_started_gets_every_page_marked() {
    let node = lone_node();
    let mut vmm = Vmm::default();
    vmm.features |= Vmm::LOG_FEATURE;
    vmm.connect(&socket(&node, "d --create --size 1M")).unwrap();
    run(&mut vmm, 0, Vmm::READ, 0, 512);
    assert_eq!(Log::give_to(&vmm).take(&vmm), (0..Vmm::MEMORY_BYTES / PAGE).collect());
}

#[test]
fn bad_log_ends_the_session_and_nothing_else() {
    let node = lone_node();
    let (path, pid, log) = (socket(&node, "d --create --size 1M"), node.pid(), Log::new());
    let refused = |words: &str, send: &dyn Fn(&Vmm) -> std::io::Result<()>| {
        assert!(send(&guest_of(&path)).is_err(), "{words}");
        wait_until(words, || {
            node.status_of("d")["last_error"].as_str().is_some_and(|it| it.contains(words))
        });
    };
    refused("is empty", &|vmm| vmm.set_log(&log.0, 0, 0));
    refused("longer than its file", &|vmm| vmm.set_log(&log.0, 2 * MARGIN + 1, LOG_BYTES));
    refused("longer than its file", &|vmm| vmm.set_log(&log.0, u64::MAX, u64::MAX));
    refused("lacks its descriptor", &|vmm| vmm.tell(SET_LOG_BASE, &[1; 16], None));
    refused("too short", &|vmm| vmm.tell(SET_LOG_BASE, &[1; 8], Some(log.0.as_fd())));
    refused("too small", &|vmm| {
        vmm.set_log(&log.0, 0, LOG_BYTES / 2 - 1).unwrap();
        vmm.log_buffers(true)
    });
    refused("too small", &|vmm| {
        Log::start(vmm);
        let region = [0, 1 << 30, LOG_BYTES, 1 << 40, 0].map(u64::to_le_bytes).concat();
        vmm.tell(ADD_MEM_REG, &region, Some(log.0.as_fd()))
    });
    for address in [2 * Vmm::MEMORY_BYTES - 8 * 128, u64::MAX] {
        refused("outside of its dirty log", &|vmm| {
            Log::start(vmm);
            vmm.log_used_ring_at(Some(address))
        });
    }
    run(&mut guest_of(&path), 0, Vmm::READ, 0, 512);
    assert_eq!(node.pid(), pid);
}
