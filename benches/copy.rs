//! What `store copy` costs the first time, and after a small change.
//!
//! Both stores are on MinIO, each behind a link of its own, and they have different keys.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::time::{Duration, Instant};

use mica_testkit::real::measure::{Spread, fill, is_wanted, scatter, setting, titles};
use mica_testkit::real::{Node, Proxy, S3Server};
use mica_testkit::{MIB, noise};

const MICA: &str = env!("CARGO_BIN_EXE_mica");
const DISK_PAGES: u64 = 100 << 18;

/// A node that writes the source, and another that only copies it.
struct Rig {
    /// It is dropped first, because its key file is in the owner's folder.
    copier: Node,
    owner: Node,
    down: Proxy,
    up: Proxy,
    _server: S3Server,
}

impl Rig {
    fn new() -> Self {
        let server = S3Server::minio();
        let (down, up) = (Proxy::new(&server), Proxy::new(&server));
        let mut owner = Node::new(MICA, &server.access());
        owner.sh("head -c 32 /dev/urandom >key");
        let key = owner.path("key").display().to_string();
        owner.access = owner.access.with("MICA_KEY_FILE", &key);
        owner.run("store init");
        owner.run("service start --checkpoint-interval 1h");
        let copier = Node::new(MICA, &down.access.with("MICA_KEY_FILE", &key));
        let [endpoint, id, secret] =
            ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
                .map(|name| up.access.get(name));
        let config = format!(
            "key-file = 'key'\n[s3]\nendpoint = '{endpoint}'\naccess-key-id = '{id}'\nsecret-access-key = '{secret}'\n"
        );
        std::fs::write(copier.path("to.toml"), config).unwrap();
        copier.sh("head -c 32 /dev/urandom >key");
        Self { copier, owner, down, up, _server: server }
    }

    /// Copies with a new daemon, which remembers nothing, and returns the seconds that it took.
    fn copy(&self, prefix: &str) -> f64 {
        self.copier.try_run("service stop");
        self.copier.run("service start");
        let _ = (self.down.take(), self.up.take());
        let began = Instant::now();
        self.copier.run(&format!("store copy s3://disks/{prefix} --to-config to.toml"));
        began.elapsed().as_secs_f64()
    }
}

fn first() {
    let (rig, mib, link) =
        (Rig::new(), setting("COPY_MIB", 1024), setting("LINK_MB", 50) as f64 * 1e6);
    fill(&mut rig.owner.attach("d --create --size 100G"), 1, mib as usize);
    rig.owner.run("disk sync d");
    for proxy in [&rig.down, &rig.up] {
        proxy.slow_down(Duration::from_millis(30), link);
    }
    let (mut shares, mut peaks) = (Vec::new(), Vec::new());
    for round in 0..setting("ROUNDS", 5) {
        shares.push(100.0 * (mib * MIB as u64) as f64 / rig.copy(&format!("copy-{round}")) / link);
        peaks.push((rig.copier.peak_memory_bytes() >> 20) as f64);
    }
    titles(&["a first copy", "percent of the link", "the daemon's peak memory in MiB"]);
    println!(
        "| {mib} MiB at {} MB/s | {} | {} |",
        link / 1e6,
        Spread::of(shares),
        Spread::of(peaks)
    );
}

/// The disk's map is as deep as that of a full one, which has three levels.
fn incremental() {
    let rig = Rig::new();
    let mut client = rig.owner.attach("d --create --size 100G");
    scatter(&mut client, 0, setting("COPY_PAGES", 80_000), DISK_PAGES, |it| noise(it, 4096));
    rig.owner.run("disk sync d");
    rig.copy("copy");
    titles(&["1 MiB changed in 100 GiB", "requests", "KiB received", "KiB sent"]);
    for is_scattered in [false, true] {
        let mut figures = [(); 3].map(|()| Vec::new());
        for round in 1..=setting("ROUNDS", 5) {
            match is_scattered {
                false => client.write(round * (7 << 30), &noise(round, MIB)),
                true => scatter(&mut client, 1000 + round, 256, DISK_PAGES, |it| noise(it, 4096)),
            }
            rig.owner.run("disk sync d");
            rig.copy("copy");
            let seen = [rig.down.take(), rig.up.take()].concat();
            figures[0].push(seen.len() as f64);
            figures[1].push(seen.iter().map(|it| it.received_bytes as f64 / 1024.0).sum());
            figures[2].push(seen.iter().map(|it| it.sent_bytes as f64 / 1024.0).sum());
        }
        let [requests, received, sent] = figures.map(Spread::of);
        let name = if is_scattered { "256 scattered pages" } else { "in one place" };
        println!("| {name} | {requests} | {received} | {sent} |");
    }
}

fn main() {
    for (name, measure) in [("first", first as fn()), ("incremental", incremental)] {
        if is_wanted(name) {
            measure();
        }
    }
}
