//! Reads of data that is on the SSD and not in memory, on every front end.

use std::os::unix::fs::{FileExt, OpenOptionsExt};

use mica_testkit::real::{Nbd, Virtio, is_root_or_skip};
use mica_testkit::{KIB, MIB, assert_same, noise};
use seccompiler::{
    SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::*;

const SIZE: usize = 24 * MIB;

/// Returns the data of a detached disk, which has a hole and scattered overwrites.
fn fill(node: &Node) -> Vec<u8> {
    let (mut client, mut data) = (node.attach("d --create --size 24M"), noise(1, SIZE));
    data[5 * MIB + 8 * KIB..6 * MIB].fill(0);
    client.write(0, &data);
    node.run("disk sync d");
    for at in (0..SIZE).step_by(340 * KIB) {
        data[at..at + 4 * KIB].copy_from_slice(&noise(at as u64, 4 * KIB));
        client.write(at as u64, &data[at..at + 4 * KIB]);
    }
    drop(client);
    node.run("disk detach d");
    data
}

/// Reads the disk in order and at random, with none of it in memory. `read` gets a page-aligned range.
fn check(node: &Node, data: &[u8], mut read: impl FnMut(usize, usize) -> Vec<u8>) {
    let mut dice = fastrand::Rng::with_seed(1);
    let scattered =
        (0..300).map(|_| (dice.usize(..SIZE / 4096 - 64) * 4096, dice.usize(1..64) * 4096));
    let in_order = (0..SIZE).step_by(128 * KIB).map(|at| (at, 128 * KIB));
    for ranges in [scattered.collect::<Vec<_>>(), in_order.collect()] {
        node.drop_from_memory();
        for (at, len) in ranges {
            assert_same(&read(at, len), &data[at..at + len]);
        }
    }
}

#[test]
fn nbd_answers_deep_queues_from_the_cache_and_the_log() {
    let node = lone_node();
    let (mut data, mut client) = (fill(&node), node.attach("d"));
    for at in [512, 7 * MIB, 9 * MIB + 100] {
        data[at..at + 70 * KIB].copy_from_slice(&noise(at as u64, 70 * KIB));
        client.write(at as u64, &data[at..at + 70 * KIB]);
    }
    check(&node, &data, |at, len| client.read(at as u64, len));

    // The client takes no reply until it has sent all requests, so the socket fills up.
    node.drop_from_memory();
    let ranges: Vec<_> =
        (0..200).map(|it| (it * 100 * KIB + it, [512, 4096, 99 * KIB][it % 3])).collect();
    let send =
        |&(at, len): &(usize, usize)| client.send(Nbd::READ, at as u64, len as u32, &[]).unwrap();
    let cookies: Vec<_> = ranges.iter().map(send).collect();
    for _ in &ranges {
        let (cookie, errno) = client.receive().unwrap();
        let (at, len) = ranges[cookies.binary_search(&cookie).unwrap()];
        let mut found = vec![0; len];
        std::io::Read::read_exact(&mut client.stream, &mut found).unwrap();
        assert_eq!(errno, 0);
        assert_same(&found, &data[at..at + len]);
    }
}

#[test]
fn corruption_in_the_cache_is_only_a_miss() {
    let node = lone_node();
    let (data, mut client) = (fill(&node), node.attach("d"));
    for (len, path) in files_below(&node.root.join("cache")).iter().filter(|it| it.0 > MIB as u64) {
        let file = std::fs::File::options().write(true).open(path).unwrap();
        (0..*len).step_by(100 * KIB).for_each(|at| file.write_all_at(b"corrupt", at).unwrap());
    }
    check(&node, &data, |at, len| client.read(at as u64, len));
}

#[test]
fn vhost_user_reads_many_parts_at_once() {
    let node = lone_node();
    let data = fill(&node);
    let attached = node.run("disk attach d --frontend vhost-user");
    let mut client = Virtio::connect(attached["path"].as_str().unwrap(), 1, false).unwrap();
    check(&node, &data, |at, len| client.queues[0].read_in_parts(at as u64, len, 4 * KIB));
    check(&node, &data, |at, len| client.queues[0].read(at as u64, len));
}

#[test]
fn block_device_reads_with_direct_io() {
    if !is_root_or_skip("make block devices") {
        return;
    }
    let node = lone_node();
    let (data, path) = (fill(&node), node.device("d"));
    let device =
        std::fs::File::options().read(true).custom_flags(libc::O_DIRECT).open(path).unwrap();
    let mut memory = memmap2::MmapMut::map_anon(MIB).unwrap();
    check(&node, &data, |at, len| {
        device.read_exact_at(&mut memory[..len], at as u64).unwrap();
        memory[..len].to_vec()
    });
}

/// Makes a system call fail in this thread and its children, as a container runtime would.
fn forbid(call: libc::c_long, rules: Vec<SeccompRule>, errno: i32) {
    let (action, cpu) = (SeccompAction::Errno(errno as u32), std::env::consts::ARCH.try_into());
    let filter =
        SeccompFilter::new([(call, rules)].into(), SeccompAction::Allow, action, cpu.unwrap());
    seccompiler::apply_filter(&Vec::try_from(filter.unwrap()).unwrap()).unwrap();
}

/// Checks that the disk reads right after `restrict` has run, and that `doctor` names what is lacking.
fn check_without(feature: &str, restrict: impl FnOnce() + Send) {
    let restricted = || {
        let (node, verdict) = (lone_node(), |node: &Node| {
            let report = node.run("doctor");
            let mut checks = report.as_array().unwrap().iter();
            checks.find(|it| it["check"] == feature).unwrap().to_string()
        });
        assert!(!verdict(&node).contains("slower"));
        node.run("service stop");
        restrict();
        assert!(verdict(&node).contains("slower"));
        let (data, mut client) = (fill(&node), node.attach("d"));
        check(&node, &data, |at, len| client.read(at as u64, len));
    };
    std::thread::scope(|scope| _ = scope.spawn(restricted));
}

#[test]
fn reads_work_without_io_uring_and_doctor_says_so() {
    check_without("io_uring", || forbid(libc::SYS_io_uring_setup, Vec::new(), libc::EPERM));
}

#[test]
fn reads_work_without_direct_io_and_doctor_says_so() {
    let flag = libc::O_DIRECT as u64;
    let is_direct =
        SeccompCondition::new(2, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(flag), flag);
    let rules = vec![SeccompRule::new(vec![is_direct.unwrap()]).unwrap()];
    check_without("direct I/O", || forbid(libc::SYS_openat, rules, libc::EINVAL));
}
