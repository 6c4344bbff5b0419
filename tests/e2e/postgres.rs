//! PostgreSQL on a disk whose node is lost.

use std::os::unix::process::CommandExt;
use std::process::Stdio;

use mica_testkit::real::{Process, S3Server, run, wait_until};

use crate::kernel::{mount_new, share_kernel};
use crate::*;

/// `nobody`, since PostgreSQL refuses to run as root.
const USER: u32 = 65534;

fn postgres(node: &Node, line: &str) -> Command {
    let folders = node.sh("ls -d /usr/lib/postgresql/*/bin 2>/dev/null | tail -n1");
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.env_clear().env("PATH", format!("{folders}:/usr/bin:/bin")).args(words);
    command.env("PGDATA", node.path("mnt/data")).env("PGHOST", node.path("sockets"));
    command.env("PGDATABASE", "postgres").current_dir(node.dir.path()).uid(USER).gid(USER);
    command
}

fn start(node: &Node) -> Process {
    // The id in it is of a process on another machine.
    node.sh("mkdir -m777 sockets; rm -f mnt/data/postmaster.pid");
    let line = format!("postgres -k {} -c listen_addresses=", node.path("sockets").display());
    let server = Process::spawn(postgres(node, &line).stderr(Stdio::null()));
    wait_until("PostgreSQL is up", || postgres(node, "pg_isready -q").status().unwrap().success());
    server
}

fn number(node: &Node, query: &str) -> i64 {
    run(postgres(node, "psql -Atc").arg(query)).trim().parse().unwrap_or(0)
}

#[test]
fn database_recovers_on_another_node_and_its_balances_agree() {
    let Some(_kernel) = share_kernel() else { return };
    let server = S3Server::minio();
    let (first, second) = pair(&server.access());
    first.run("service start --checkpoint-interval 500ms");
    mount_new(&first, "ext4");
    first.sh(&format!("chmod 755 . '{}'; chown {USER} mnt", second.dir.path().display()));
    run(&mut postgres(&first, "initdb --data-checksums --no-sync"));
    first.sh("sync -f mnt");
    let database = start(&first);
    run(&mut postgres(&first, "pgbench -qi"));
    let load = Process::spawn(
        postgres(&first, "pgbench -c 4 -T 600").stdout(Stdio::null()).stderr(Stdio::null()),
    );

    let transactions = |node: &Node| number(node, "select count(*) from pgbench_history");
    wait_until("pgbench is under way", || transactions(&first) > 500);
    let saved = transactions(&first);
    first.run("disk sync d");
    let commits = || first.run("disk history d").as_array().unwrap().len();
    let goal = commits() + 2;
    wait_until("checkpoints have cut through its work", || commits() >= goal);
    first.destroy();
    drop((load, database));

    second.fails("disk mount d mnt", 4, "is attached on node");
    second.device("d --force");
    second.run("disk mount d mnt");
    let mut database = start(&second);
    assert!(transactions(&second) >= saved);
    let sums = [
        ("abalance", "accounts"),
        ("bbalance", "branches"),
        ("tbalance", "tellers"),
        ("delta", "history"),
    ]
    .map(|(column, table)| number(&second, &format!("select sum({column}) from pgbench_{table}")));
    assert!(sums[0] != 0 && sums == [sums[0]; 4], "{sums:?}");
    second.sh(&format!("kill -INT {}", database.0.id()));
    database.0.wait().unwrap();
    run(&mut postgres(&second, "pg_checksums --check"));
    second.run("disk unmount d");
}
