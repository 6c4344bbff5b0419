//! Mixed load for `MINUTES` (60), with checkpoints, GC, restarts and a store that comes and goes.
//!
//! One node is restarted and killed again and again. Another runs throughout, so that a leak shows.
//! Every read is checked, and so is each disk as a third node finds it in the store.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use mica_testkit::real::measure::{setting, titles};
use mica_testkit::real::{Fault, Nbd, Node, Proxy, S3Server};
use mica_testkit::{KIB, MIB, assert_same, noise};

const DISK_BYTES: usize = 96 * MIB;
const FLAGS: &str = "--checkpoint-interval 5s --cache-size 64M --log-limit 128M";
const MODES: [&str; 6] = ["wb", "wb", "wo", "wt", "wa", "pt"];

struct Disk<'a> {
    node: &'a Node,
    name: &'static str,
    socket: String,
    /// What it has to hold. No request is made while this is locked.
    bytes: Mutex<Vec<u8>>,
}

impl Disk<'_> {
    /// A request whose connection is lost to a kill is made again. No other error is allowed.
    fn step(&self, client: &mut Option<Nbd>, dice: &mut Rng) {
        let len = dice.choice([512, 4 * KIB, 4 * KIB, 4 * KIB, 20 * KIB, 64 * KIB, MIB]).unwrap();
        let (at, kind, data) = (
            dice.usize(..(DISK_BYTES - len) / 512) * 512,
            dice.u8(..100),
            noise(dice.u64(..), len),
        );
        let (mut bytes, offset) = (self.bytes.lock().unwrap(), at as u64);
        let expected = &mut bytes[at..][..len];
        loop {
            let Some(nbd) = client else {
                sleep(Duration::from_millis(20));
                *client = Nbd::try_connect(&self.socket).ok();
                continue;
            };
            let outcome = match kind {
                ..50 => nbd.try_read(offset, len).map(|found| assert_same(&found, expected)),
                50..92 => nbd.try_write(offset, &data).map(|()| expected.copy_from_slice(&data)),
                92..97 => {
                    nbd.request(Nbd::TRIM, offset, len as u32, &[]).map(|()| expected.fill(0))
                }
                _ => nbd.request(Nbd::FLUSH, 0, 0, &[]),
            };
            match outcome {
                Ok(()) => return,
                Err(error) => {
                    use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
                    assert!(
                        matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof),
                        "{}: {error}",
                        self.name
                    );
                    *client = None;
                }
            }
        }
    }

    fn check_backing(&self, reader: &Node) {
        let bytes = self.bytes.lock().unwrap();
        self.node.run(&format!("disk sync {}", self.name));
        if self.node.path(self.name).exists() {
            return assert_same(&std::fs::read(self.node.path(self.name)).unwrap(), &bytes);
        }
        assert_same(&reader.attach(&format!("{} --read-only", self.name)).read_all(), &bytes);
        reader.run(&format!("disk detach {}", self.name));
        reader.run("cache prune");
    }
}

fn disk<'a>(node: &'a Node, name: &'static str) -> Disk<'a> {
    let source = match name.ends_with("hdd") {
        true => node.sh(&format!("truncate -s {DISK_BYTES} {name}; echo --device {name}")),
        false => format!("--size {DISK_BYTES}"),
    };
    let socket =
        node.attach_nbd(&format!("{name} --create {source}"))["path"].as_str().unwrap().into();
    Disk { node, name, socket, bytes: Mutex::new(vec![0; DISK_BYTES]) }
}

/// Memory and threads rise and fall with each checkpoint, so one reading would not show a trend.
#[derive(Default)]
struct Footprint {
    memory_mib: Vec<usize>,
    threads: Vec<usize>,
}

impl Footprint {
    fn sample(&mut self, node: &Node) {
        self.memory_mib.push(node.memory_bytes() as usize / MIB);
        self.threads.push(node.count_in_proc("task"));
    }

    /// Returns the cells of the table for the samples since the last report.
    fn report(&mut self, node: &Node) -> String {
        let Self { memory_mib, threads } = std::mem::take(self);
        let [memory_mib, threads] = [memory_mib, threads].map(|mut samples| {
            samples.sort_unstable();
            format!("{} ({})", samples[samples.len() / 2], samples[samples.len() - 1])
        });
        let ssd_mib = node.sh("du -sm root 2>/dev/null | cut -f1");
        format!("{memory_mib} | {threads} | {} | {ssd_mib}", node.count_in_proc("fd"))
    }
}

fn main() {
    let (server, mut dice) = (S3Server::minio(), Rng::with_seed(setting("SEED", 1)));
    let proxy = Proxy::new(&server);
    let [steady, restarted, reader] = [&proxy.access, &proxy.access, &server.access()]
        .map(|it| Node::new(env!("CARGO_BIN_EXE_mica"), it));
    steady.run("store init");
    for node in [&steady, &restarted] {
        node.run(&format!("service start {FLAGS}"));
    }
    let disks = [
        (&steady, "a"),
        (&steady, "b"),
        (&steady, "a-hdd"),
        (&restarted, "c"),
        (&restarted, "d"),
        (&restarted, "c-hdd"),
    ];
    let disks = disks.map(|(node, name)| disk(node, name));
    let (began, length, requests) =
        (Instant::now(), Duration::from_secs(60 * setting("MINUTES", 60)), AtomicU64::new(0));
    let mut events = [0; 6];
    titles(&[
        "minute",
        "requests",
        "MiB of memory: median (most)",
        "threads",
        "descriptors",
        "MiB on the SSD",
        "restarted: memory",
        "threads",
        "descriptors",
        "SSD",
        "MiB in the store",
    ]);
    scope(|scope| {
        for disk in &disks {
            let (mut dice, mut client, requests) = (dice.fork(), None, &requests);
            scope.spawn(move || {
                while began.elapsed() < length {
                    disk.step(&mut client, &mut dice);
                    requests.fetch_add(1, Relaxed);
                    sleep(Duration::from_millis(setting("PAUSE_MS", 30)));
                }
            });
        }
        let (mut reports, mut footprints) = (0, <[Footprint; 2]>::default());
        while began.elapsed() < length {
            sleep(Duration::from_secs(3));
            let (event, disk) = (dice.usize(..events.len()), &disks[dice.usize(..disks.len())]);
            events[event] += 1;
            match event {
                0 => drop(restarted.run("service restart")),
                1 => {
                    restarted.kill();
                    restarted.run("service start");
                }
                2 => {
                    let faults = [
                        Fault::Hang,
                        Fault::Refuse("", 503),
                        Fault::Refuse("PUT", 500),
                        Fault::Refuse("GET", 503),
                    ];
                    proxy.set(dice.choice(faults).unwrap());
                    sleep(Duration::from_secs(dice.u64(1..25)));
                    proxy.set(Fault::None);
                }
                3 => drop(reader.run("gc --grace 0 --keep 0")),
                4 => drop(disk.node.run(&format!(
                    "disk set {} mode={}",
                    disk.name,
                    dice.choice(MODES).unwrap()
                ))),
                _ => disk.check_backing(&reader),
            }
            proxy.take();
            footprints[0].sample(&steady);
            footprints[1].sample(&restarted);
            if began.elapsed() >= length / 12 * (reports + 1) {
                reports += 1;
                let stored_mib = reader.run("store usage")["bytes"].as_u64().unwrap() >> 20;
                let (minute, requests) = (began.elapsed().as_secs() / 60, requests.load(Relaxed));
                println!(
                    "| {minute} | {requests} | {} | {} | {stored_mib} |",
                    footprints[0].report(&steady),
                    footprints[1].report(&restarted)
                );
            }
        }
    });
    disks.iter().for_each(|disk| disk.check_backing(&reader));
    reader.run("verify --data");
    let [restarts, kills, outages, collections, switches, checks] = events;
    println!(
        "\nNo wrong byte, after {restarts} restarts, {kills} kills, {outages} outages, {collections} runs of GC, {switches} switches of mode and {checks} checks of a whole disk."
    );
}
