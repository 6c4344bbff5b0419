//! vhost-user-blk, with QEMU, libblkio, and a VMM that misbehaves.

mod dirty_log;
mod restart;

use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use mica_testkit::real::{Guest, Virtio, Vmm, tools_dir, wait_until};
use mica_testkit::{MIB, assert_same, noise};

use crate::*;

fn socket(node: &Node, arguments: &str) -> String {
    let attached = node.run(&format!("disk attach {arguments} --frontend vhost-user"));
    assert_eq!(attached["frontend"], "vhost-user");
    attached["path"].as_str().unwrap().into()
}

fn guest_of(socket: &str) -> Vmm {
    let mut vmm = Vmm::default();
    vmm.connect(socket).unwrap();
    vmm
}

#[test]
fn blkio_uses_four_queues_and_another_node_reads_what_it_wrote() {
    let (first, second) = folder_pair();
    let (path, mut data) = (socket(&first, "d --create --size 40M"), noise(1, 40 * MIB));
    let mut client = Virtio::connect(&path, 4, false).unwrap();
    assert_eq!(client.size, data.len() as u64);
    std::thread::scope(|scope| {
        for ((queue, part), at) in
            client.queues.iter_mut().zip(data.chunks(10 * MIB)).zip((0..).step_by(10 * MIB))
        {
            scope.spawn(move || {
                for bytes in [0..5 * MIB, 5 * MIB..8 * MIB + 512, 8 * MIB + 512..9 * MIB] {
                    queue.write(at + bytes.start as u64, &part[bytes]);
                }
                (9 * MIB..)
                    .step_by(2048)
                    .zip(part[9 * MIB..].chunks(2048))
                    .for_each(|(within, piece)| queue.write(at + within as u64, piece));
                queue.flush();
                assert_same(&queue.read(at, part.len()), part);
            });
        }
    });
    client.queues[1].discard(4096, 8192);
    client.queues[2].write_zeros(MIB as u64 + 512, 512);
    data[4096..][..8192].fill(0);
    data[MIB + 512..][..512].fill(0);
    first.fails("disk detach d", 4, "in use by a VM");
    first.fails("disk attach d --frontend nbd", 4, "other options");
    assert!(Virtio::connect(&path, 1, false).is_err());
    drop(client);
    first.run("disk detach d");
    assert!(!std::fs::exists(path).unwrap());

    let path = socket(&second, "d --read-only --listen mine");
    assert_eq!(path, second.path("mine").to_str().unwrap());
    let mut reader = Virtio::connect(&path, 1, true).unwrap();
    // Each of these goes further, so only its start is local.
    for mib in 1..=4 {
        assert_same(&reader.queues[0].read(20 << 20, mib * MIB), &data[20 * MIB..][..mib * MIB]);
    }
    // Long reads that wait together are spread over threads: at first cold, and then local.
    for (at, part) in (0..).step_by(10 * MIB).zip(data.chunks(10 * MIB)) {
        assert_same(&reader.queues[0].read_in_parts(at, part.len(), MIB), part);
        assert_same(&reader.queues[0].read(at, part.len()), part);
        assert_same(
            &reader.queues[0].read_in_parts(at + 512, 9 * MIB, MIB),
            &part[512..][..9 * MIB],
        );
    }
    drop(reader);
    let mut vmm = guest_of(&path);
    vmm.submit(0, Vmm::WRITE, 0, 512);
    assert_eq!((vmm.ask(1, &[]).unwrap()[0] & 1 << 5, vmm.status(0)), (1 << 5, 1));
}

#[test]
fn vmm_may_ask_for_any_part_of_the_config_and_hears_of_a_resize() {
    let node = lone_node();
    let mut vmm = guest_of(&socket(&node, "a-name-of-more-than-twenty-bytes --create --size 1M"));
    let config = |vmm: &Vmm, offset: u32, len: u32| {
        let header = [offset, len, 0].map(u32::to_le_bytes).concat();
        let reply = vmm.ask(24, &[&header, &vec![7; len as usize][..]].concat()).unwrap();
        assert_eq!((&reply[..12], reply.len()), (&header[..], 12 + len as usize));
        reply[12..].to_vec()
    };
    for len in [8, 36, 57, 60, 96, 256] {
        assert_eq!(config(&vmm, 0, len)[..8], 2048u64.to_le_bytes());
    }
    assert_eq!([config(&vmm, 20, 4), config(&vmm, 256, 4)], [[0, 2, 0, 0], [0; 4]]);
    vmm.submit(0, Vmm::SERIAL, 0, 20);
    assert!(vmm.status(0) == 0 && vmm.peek(Vmm::data_at(0), 20).starts_with(b"a-name-of-m-"));

    let resize =
        |size| node.run(&format!("disk resize a-name-of-more-than-twenty-bytes --size {size}"));
    assert!(resize("2M")["note"].as_str().unwrap().contains("Plug the disk"));
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    vmm.tell(21, &[], Some(theirs.as_fd())).unwrap();
    assert!(resize("4M")["note"].is_null());
    let mut header = [0; 12];
    ours.read_exact(&mut header).unwrap();
    assert_eq!((header[0], &config(&vmm, 0, 8)[..]), (2, &8192u64.to_le_bytes()[..]));
    assert_eq!(vmm.tell(8, &[255; 8], None).unwrap_err().to_string(), "refused");
}

/// Submits 40 requests to the disk `d`. The writes wait for its limit and the flushes do not, so the
/// answers are out of order.
fn submit_slow_requests(node: &Node, vmm: &mut Vmm) {
    node.run("disk set d iops=1");
    for slot in 0..40 {
        vmm.poke(Vmm::data_at(slot), &noise(slot.into(), 4096));
        vmm.submit(
            slot,
            if slot % 4 == 3 { Vmm::FLUSH } else { Vmm::WRITE },
            u64::from(slot) * 4096,
            4096,
        );
    }
    assert_eq!(vmm.status(39), 0);
}

fn check_slow_writes(node: &Node, vmm: Vmm) {
    drop(vmm);
    node.run("disk detach d");
    let mut client = node.attach("d");
    for slot in (0..40).filter(|slot| slot % 4 != 3) {
        assert_same(&client.read(slot * 4096, 4096), &noise(slot, 4096));
    }
}

#[test]
fn each_request_in_flight_completes_once_after_a_kill() {
    let node = lone_node();
    let path = socket(&node, "d --create --size 1M");
    let mut vmm = guest_of(&path);
    submit_slow_requests(&node, &mut vmm);
    for end in [Node::kill, |node: &Node| drop(node.run("service restart"))] {
        assert!(vmm.answered().len() < 40, "nothing is in flight");
        end(&node);
        wait_until("the next daemon listens", || vmm.connect(&path).is_ok());
    }
    node.run("disk set d iops=none");
    assert!((0..40).all(|slot| vmm.status(slot) == 0));
    assert_eq!(vmm.ask(11, &[0; 8]).unwrap()[4], 40);
    assert_eq!(vmm.answered().len(), 40);
    // Its ring has stopped, as that of a paused VM has.
    node.fails("disk detach d", 4, "in use by a VM");
    check_slow_writes(&node, vmm);
}

#[test]
fn guest_that_knows_no_flush_has_each_write_flushed() {
    let node = lone_node();
    let mut vmm = Vmm::default();
    vmm.features &= !Vmm::FLUSH_FEATURE;
    vmm.connect(&socket(&node, "d --create --size 1M --mode write-through")).unwrap();
    vmm.submit(0, Vmm::WRITE, 0, 4096);
    assert_eq!((vmm.status(0), node.status_of("d")["unsaved_bytes"].as_u64()), (0, Some(0)));
}

#[test]
fn bad_descriptor_fails_its_request_or_its_queue_and_nothing_else() {
    let node = lone_node();
    let (path, pid) = (socket(&node, "d --create --size 1M"), node.pid());
    let mut vmm = guest_of(&path);
    let end = Vmm::MEMORY_BYTES;
    // The kind, the offset, the data's address and length, and the status.
    let requests = [
        (Vmm::WRITE, 0, end - 512, 1024, 1),
        (Vmm::READ, 0, u64::MAX - 100, 512, 1),
        (Vmm::READ, 0, 0x8000, u32::MAX, 1),
        (Vmm::WRITE, 0, 0x8000, 100, 1),
        (Vmm::WRITE, 1 << 20, 0x8000, 512, 1),
        (Vmm::READ, u64::MAX, 0x8000, 512, 1),
        (11, 0, 0x8000, 8, 1),
        (77, 0, 0x8000, 512, 2),
        (Vmm::READ, 0, 0x8000, 512, 0),
    ];
    for (slot, (kind, offset, address, len, status)) in (0..).zip(requests) {
        let mut chain = vmm.prepare(slot, kind, offset, len);
        chain[1].0 = address;
        vmm.offer(slot, &chain);
        assert_eq!(vmm.status(slot), status, "request {slot}");
    }
    assert_eq!(node.status_of("d")["unsaved_bytes"], 0);
    drop(vmm);

    for (descriptor, words) in [
        ((0x8000, 16, 1, 0), "does not end"),
        ((0x8000, 16, 1, 999), "outside"),
        ((0x8000, 16, 0, 0), "no room for its status"),
        ((0, 16, 4, 0), "holds another"),
        ((end, 48, 4, 0), "outside"),
    ] {
        let mut vmm = guest_of(&path);
        vmm.offer(0, &[descriptor]);
        wait_until(words, || {
            node.status_of("d")["last_error"].as_str().is_some_and(|it| it.contains(words))
        });
    }
    let mut dice = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut vmm = guest_of(&path);
        for slot in 0..20 {
            let mut chain =
                vmm.prepare(slot, dice.u32(..15), dice.u64(..1 << 21), dice.u32(..4) * 512);
            let it = &mut chain[dice.usize(..3)];
            match dice.u8(..12) {
                0 => it.0 = dice.u64(..) >> dice.u8(..64),
                1 => it.1 = dice.u32(..) >> dice.u8(..32),
                2 => it.2 = dice.u16(..8),
                3 => it.3 = dice.u16(..140),
                4 => vmm.poke(0x1002, &[dice.u8(..)]),
                _ => {}
            }
            vmm.offer(slot, &chain);
        }
        vmm.ask(11, &[0; 8]).unwrap();
    }
    let mut vmm = guest_of(&path);
    vmm.submit(0, Vmm::READ, 0, 512);
    assert_eq!((vmm.status(0), node.pid()), (0, pid));
}

#[test]
fn qemu_boots_from_it_and_fio_verifies_through_a_restart_and_kills() {
    if !Guest::is_available_or_skip() {
        return;
    }
    let node = lone_node();
    std::os::unix::fs::symlink(tools_dir().join("debian.raw"), node.path("debian.raw")).unwrap();
    node.run("snapshot import debian.raw debian");
    let mut guest = Guest::on_vhost_user(&socket(&node, "vm --create --from-snapshot debian"));
    guest.boot();
    assert_eq!(guest.sh("cd /sys/block/vda; echo $(cat serial) $(ls mq) $(cat queue/physical_block_size queue/write_cache)"), "vm 0 1 4096 write back");
    guest.sh(
        "(until [ -e /tmp/enough ]; do chroot /mnt/host fio --name=job --directory=/tmp --numjobs=2 --size=8M --rw=randwrite --bsrange=4k-64k
            --direct=1 --ioengine=libaio --iodepth=32 --fsync=64 --verify=crc32c --verify_backlog=128 --verify_fatal=1 --loops=4 --thread
            --verify_state_save=0 >/tmp/fio.log 2>&1 || echo failed; done; echo done) >/tmp/verdict 2>&1 &",
    );
    let goes_on = || {
        let written = || node.run("disk stats vm")["client_written_bytes"].as_u64().unwrap();
        let goal = written() + (8 << 20);
        wait_until("the guest goes on writing", || written() > goal);
    };
    let stop_and_start = |node: &Node| {
        ["service stop --force", "service start"].into_iter().for_each(|line| drop(node.run(line)))
    };
    for end in
        [|node: &Node| drop(node.run("service restart")), Node::kill, Node::kill, stop_and_start]
    {
        goes_on();
        end(&node);
    }
    goes_on();
    let verdict = guest.sh("touch /tmp/enough; until grep -q done /tmp/verdict; do sleep 0.2; done; cat /tmp/verdict; dmesg | grep -iE 'I/O error|EXT4-fs error|not a head' || true");
    assert_eq!(verdict, "done", "{}", guest.sh("cat /tmp/fio.log"));

    node.run("disk resize vm --size 5G");
    guest.sh("until [ $(blockdev --getsize64 /dev/vda) = 5368709120 ]; do sleep 0.2; done; rm /tmp/job.*; sync; fstrim /; fsfreeze -f /");
    node.run("snapshot create vm after");
    node.run("snapshot export after after.raw");
    node.sh("e2fsck -fn after.raw");
}
