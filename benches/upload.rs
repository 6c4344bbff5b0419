//! How fast data reaches the store, and how much is sent.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::time::{Duration, Instant};

use mica_testkit::real::measure::{Spread, fill, interleave, is_wanted, scatter, setting, titles};
use mica_testkit::real::{Node, Proxy, S3Server, StoreAccess};
use mica_testkit::{MIB, noise};

const LINK: f64 = 100e6;
const UPLOAD_MIB: usize = 1024;

fn speed() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    proxy.slow_down(Duration::from_millis(30), LINK);
    let node = Node::new(env!("CARGO_BIN_EXE_mica"), &proxy.access);
    node.run("store init");
    node.run("service start --checkpoint-interval 1h");
    let (mut client, mut seed) = (node.attach("d --create --size 16G"), 0);
    let shares = interleave(["in order", "scattered", "import"], |&kind| {
        seed += 1;
        match kind {
            "in order" => fill(&mut client, seed, UPLOAD_MIB),
            "scattered" => {
                scatter(&mut client, seed, UPLOAD_MIB as u64 * 256, 4 << 20, |it| noise(it, 4096))
            }
            _ => drop(node.sh(&format!("head -c {UPLOAD_MIB}M /dev/urandom >image"))),
        }
        node.sh("sync -f .");
        let began = Instant::now();
        node.run(&if kind == "import" {
            format!("snapshot import image s{seed}")
        } else {
            "disk sync d".into()
        });
        100.0 * (UPLOAD_MIB * MIB) as f64 / began.elapsed().as_secs_f64() / LINK
    });
    titles(&["1 GiB", "percent of a 100 MB/s link"]);
    for (name, share) in
        ["a checkpoint of writes in order", "a checkpoint of scattered 4K writes", "an import"]
            .iter()
            .zip(shares)
    {
        println!("| {name} | {share} |");
    }
}

/// A guest writes as fast as it can, over a link that is much slower.
fn slowdown() {
    let (link, log_mib) = (setting("LINK_MB", 10) as f64 * 1e6, setting("LOG_MIB", 640));
    let time = Duration::from_secs(setting("FLOOD_SECONDS", 120));
    titles(&["writes that outrun the link", "longest wait in ms", "percent of the link"]);
    for (name, bytes, stride) in [("1M in order", MIB, MIB), ("4K scattered", 4096, 16 * 4096)] {
        let server = S3Server::minio();
        let proxy = Proxy::new(&server);
        proxy.slow_down(Duration::from_millis(30), link);
        let node = Node::new(env!("CARGO_BIN_EXE_mica"), &proxy.access);
        node.run("store init");
        node.run(&format!("service start --log-limit {log_mib}M"));
        let mut client = node.attach("d --create --size 1T");
        let (began, mut longest, mut first_upload) = (Instant::now(), Duration::ZERO, None);
        for number in (0..).take_while(|_| began.elapsed() < time) {
            // The first checkpoint begins at half of the log.
            if number * bytes as u64 >= log_mib * MIB as u64 / 2 {
                first_upload.get_or_insert_with(Instant::now);
            }
            let (data, sent) = (noise(number, bytes), Instant::now());
            client.write(number * stride as u64, &data);
            longest = longest.max(sent.elapsed());
        }
        // Uploads count when they end, so those that are under way have to end too.
        node.run("disk sync d");
        let carried = link * first_upload.unwrap_or(began).elapsed().as_secs_f64();
        let percent = 100.0 * proxy.take_uploaded_bytes() as f64 / carried;
        println!("| {name} | {} | {percent:.0} |", longest.as_millis());
    }
}

/// The time that the daemon's threads have run, in seconds.
fn cpu_seconds(pid: i32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let user_and_system = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    let ticks: f64 = user_and_system.map(|ticks| ticks.parse::<f64>().unwrap()).sum();
    ticks / rustix::param::clock_ticks_per_second() as f64
}

fn cpu() {
    let (mib, server) = (setting("CPU_MIB", 1024), S3Server::minio());
    titles(&["the daemon's CPU seconds for a checkpoint of 1 GiB", "in order", "scattered"]);
    for (name, access) in [("to MinIO", server.access()), ("to a folder", StoreAccess::default())] {
        let node = Node::new(env!("CARGO_BIN_EXE_mica"), &access);
        node.run("store init");
        node.run("service start --checkpoint-interval 1h");
        let (mut client, mut seed) = (node.attach("d --create --size 16G"), 0);
        let pid = node.pid().unwrap();
        let [in_order, scattered] = interleave([true, false], |&is_in_order| {
            seed += 1;
            match is_in_order {
                true => fill(&mut client, seed, mib as usize),
                false => scatter(&mut client, seed, mib * 256, 4 << 20, |it| noise(it, 4096)),
            }
            client.flush();
            let before = cpu_seconds(pid);
            node.run("disk sync d");
            (cpu_seconds(pid) - before) * 1024.0 / mib as f64
        });
        println!("| {name} | {in_order} | {scattered} |");
    }
}

fn amplification() {
    const PAGES: u64 = 100 << 18;
    let node = Node::new(env!("CARGO_BIN_EXE_mica"), &StoreAccess::default());
    let mut client = node.attach("d --create --size 100G");
    // What the old pages hold does not matter, only that each has its own place in the map.
    for round in 0..20 {
        scatter(&mut client, round, 50_000, PAGES, |it| (it + 1).to_le_bytes().repeat(512));
        node.run("disk sync d");
    }
    let checkpoint = |round| {
        let before = node.store_total(&["put"], "bytes");
        scatter(&mut client, round, 10_000, PAGES, |it| noise(it, 4096));
        node.run("disk sync d");
        (node.store_total(&["put"], "bytes") - before) as f64 / (10_000.0 * 4096.0)
    };
    let ratios: Vec<_> = (100..160).map(checkpoint).collect();
    let (mean, worst) =
        (ratios.iter().sum::<f64>() / 60.0, ratios.iter().copied().fold(0.0, f64::max));
    titles(&["uploaded / written, over 60 checkpoints", "median", "mean", "worst"]);
    println!(
        "| 10,000 scattered 4K writes on an aged 100 GiB disk | {:.2} | {mean:.2} | {worst:.2} |",
        Spread::of(ratios).median
    );
}

fn requests() {
    let node = Node::new(env!("CARGO_BIN_EXE_mica"), &StoreAccess::default());
    node.run("disk create d --size 10G");
    titles(&["requests", "PUT and LIST", "GET and HEAD"]);
    let count = |name: &str, line: &str| {
        let totals =
            || [["put", "list"], ["get", "head"]].map(|kinds| node.store_total(&kinds, "requests"));
        let before = totals();
        node.run(line);
        let after = totals();
        println!("| {name} | {} | {} |", after[0] - before[0], after[1] - before[1]);
    };
    count("an attach", "disk attach d --frontend nbd");
    let mut client = node.attach("d");
    client.write(0, &noise(1, 4096));
    count("a checkpoint of one small write", "disk sync d");
    scatter(&mut client, 1, 15_360, 10 << 18, |it| noise(it, 4096));
    count("a checkpoint of 60 MiB of scattered writes", "disk sync d");
    fill(&mut client, 1, 600);
    count("a checkpoint of 600 MiB in order", "disk sync d");
    scatter(&mut client, 1, 700, 10 << 18, |it| noise(it, 4096));
    count("a detach with 3 MiB unsaved", "disk detach d");
}

fn main() {
    for (name, run) in [
        ("speed", speed as fn()),
        ("slowdown", slowdown),
        ("cpu", cpu),
        ("amplification", amplification),
        ("requests", requests),
    ] {
        if is_wanted(name) {
            run();
        }
    }
}
