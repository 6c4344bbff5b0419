//! pgbench on a mounted disk, against the same filesystem on a plain loop device. Needs root.
//!
//! `cargo bench --bench pgbench [-- memory | ssd]` runs it on a small database, and on one of scale
//! `SCALE` (default 300, which is 4.4 GiB) whose server may use 512 MiB of memory.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where")]

use std::path::{Path, PathBuf};

use mica_testkit::real::measure::{compare, is_wanted, setting, titles};
use mica_testkit::real::{Node, Postgres, StoreAccess, run};

/// A memory cgroup, which is removed when this is dropped.
struct MemoryLimit(PathBuf);

impl MemoryLimit {
    fn new(name: &str, limit: &str) -> Self {
        let own = std::fs::read_to_string("/proc/self/cgroup").unwrap();
        let (parent, file) = match own.lines().find_map(|line| line.split_once(":memory:")) {
            Some((_, path)) => (format!("/sys/fs/cgroup/memory{path}"), "memory.limit_in_bytes"),
            // Version 2 allows no limit below a cgroup that has processes.
            None => ("/sys/fs/cgroup".into(), "memory.max"),
        };
        let folder = Path::new(&parent).join(format!("mica-{name}-{}", std::process::id()));
        std::fs::create_dir(&folder).unwrap();
        std::fs::write(folder.join(file), limit).unwrap();
        Self(folder)
    }

    /// Moves the process and its children into the cgroup.
    fn add(&self, pid: u32) {
        let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        let add = |pid: &str| std::fs::write(self.0.join("cgroup.procs"), pid);
        add(&pid.to_string()).unwrap();
        // A child may have ended meanwhile.
        children.split_whitespace().for_each(|child| drop(add(child)));
    }
}

impl Drop for MemoryLimit {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(&self.0);
    }
}

fn measure(case: &str, scale: u64, memory: Option<&str>) {
    let (node, size) =
        (Node::new(env!("CARGO_BIN_EXE_mica"), &StoreAccess::default()), 3 + scale / 60);
    node.run(&format!("disk create d --size {size}G"));
    let mounted = node.run("disk mount d mica --no-persist");
    // Filled, so that none of its writes has to allocate.
    node.sh(&format!(
        "head -c {size}G /dev/zero >plain.raw; mke2fs -qt ext4 -E nodiscard,lazy_itable_init=0 plain.raw
        sync plain.raw; mkdir plain
        device=$(losetup --find --show --direct-io=on plain.raw); mount $device plain; losetup -d $device"
    ));
    let databases = ["mica", "plain"].map(|mount| (mount, Postgres::new(node.dir.path(), mount)));
    let servers = databases.each_ref().map(|(name, postgres)| {
        run(&mut postgres.command("initdb"));
        let (server, limit) = (postgres.start(), memory.map(|it| MemoryLimit::new(name, it)));
        limit.iter().for_each(|limit| limit.add(server.0.id()));
        run(&mut postgres.command(&format!("pgbench -qis {scale} -I dtGvp")));
        (server, limit)
    });
    let mica = format!("mica on {}", mounted["frontend"].as_str().unwrap());
    titles(&["transactions a second", &mica, "a plain loop device", "mica / that"]);
    for clients in [1, 8] {
        let row = compare(&databases, 2, |(_, postgres)| {
            postgres.number("checkpoint");
            node.run("disk sync d");
            if memory.is_some() {
                node.drop_from_memory()
            } else {
                drop(node.sh("sync -f ."))
            }
            let line = format!("pgbench -c {clients} -T {}", setting("RUNTIME", 2) * 2);
            let report = run(&mut postgres.command(&line));
            report.split("tps = ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
        });
        println!("| {case}, {clients} clients | {row} |");
    }
    databases.iter().for_each(|(_, postgres)| drop(postgres.command("pg_ctl stop -Ws").status()));
    servers.into_iter().for_each(|(mut server, _limit)| _ = server.0.wait());
}

fn main() {
    if is_wanted("memory") {
        measure("in memory", 20, None);
    }
    if is_wanted("ssd") {
        measure("on the SSD", setting("SCALE", 300), Some("512M"));
    }
}
