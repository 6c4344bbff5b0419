//! PostgreSQL under pgbench on a mirrored disk, while its owner or its mirror is killed, frozen or
//! cut off. `ROUNDS` sets how many times, and each round ends with a failover.

use std::io::Read;
use std::process::Stdio;

use mica_testkit::real::measure::setting;
use mica_testkit::real::{Hosts, Postgres, Process, run};

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Failure {
    Kill,
    Freeze,
    CutOff,
}

struct Cluster {
    /// Each is on the host with its index.
    nodes: [Node; 3],
    hosts: Hosts,
    outsider: Node,
}

impl Cluster {
    fn new() -> Self {
        let (outsider, []) = cluster([]);
        let cluster = Self {
            nodes: [(); 3].map(|()| node(&outsider.access)),
            hosts: Hosts::new(3),
            outsider,
        };
        (0..3).for_each(|host| cluster.start(host));
        cluster
    }

    fn start(&self, host: usize) {
        self.hosts.start(host, &self.nodes[host], "--checkpoint-interval 3s");
    }

    /// Destroys a node with its SSD, and puts a new one on its host.
    fn replace(&mut self, host: usize, id: &str) {
        self.nodes[host] = node(&self.outsider.access);
        self.outsider.run(&format!("node forget {id}"));
        self.start(host);
    }

    /// Waits until the owner's mirror is in sync, on another host than `not_on`, and returns its host.
    fn mirror_of(&self, owner: usize, ids: &[String; 3], not_on: usize) -> usize {
        let mut host = None;
        wait_until("the mirror is in sync", || {
            let mirror = &self.nodes[owner].status_of("d")["mirror"];
            host = ids.iter().position(|id| mirror["node"] == **id && mirror["state"] == "in-sync");
            host.is_some_and(|host| host != not_on)
        });
        host.unwrap()
    }

    /// Makes a host fail during `meanwhile`. A killed node stays dead.
    fn fail(&self, host: usize, failure: Failure, meanwhile: impl FnOnce()) {
        let (node, pid) = (&self.nodes[host], self.nodes[host].pid().unwrap());
        match failure {
            Failure::Kill => node.destroy(),
            Failure::Freeze => drop(node.sh(&format!("kill -STOP {pid}"))),
            Failure::CutOff => self.hosts.set_cut_off(host, true),
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(meanwhile));
        match failure {
            Failure::Kill => {}
            Failure::Freeze => drop(node.sh(&format!("kill -CONT {pid}"))),
            Failure::CutOff => self.hosts.set_cut_off(host, false),
        }
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    }
}

fn transactions(postgres: &Postgres) -> i64 {
    postgres.number("select count(*) from pgbench_history")
}

fn wait_for_progress(postgres: &Postgres) {
    let before = transactions(postgres);
    wait_until("pgbench makes progress", || transactions(postgres) > before + 100);
}

/// Ends a database whose disk is gone, and returns how many transactions pgbench saw committed.
fn acknowledged(node: &Node, mut database: Process, mut load: Process) -> i64 {
    node.sh(&format!("kill -QUIT {} || true", database.0.id()));
    database.0.wait().unwrap();
    let mut report = String::new();
    load.0.stdout.take().unwrap().read_to_string(&mut report).unwrap();
    let count = report.split("actually processed: ").nth(1).expect(&report);
    count.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn no_acknowledged_transaction_is_missing_after_a_failover() {
    let Some(_kernel) = share_kernel() else { return };
    let (mut cluster, mut owner, mut at_least) = (Cluster::new(), 0, 0);
    let first = &cluster.nodes[owner];
    first.run("disk create d --size 4G");
    first.run("disk mount d mnt");
    run(&mut Postgres::new(first.dir.path(), "mnt").command("initdb --data-checksums --no-sync"));
    first.run("disk set d mirror=true");
    first.sh("sync -f mnt");

    let rounds = setting("ROUNDS", 6) as usize;
    for round in 0..=rounds {
        let postgres = Postgres::new(cluster.nodes[owner].dir.path(), "mnt");
        let mut database = postgres.start();
        if round == 0 {
            run(&mut postgres.command("pgbench -qi"));
        }
        let found = transactions(&postgres);
        assert!(found >= at_least, "round {round} has {found} of {at_least} transactions");
        let sums = ["abalance) from pgbench_accounts", "delta) from pgbench_history"];
        assert_eq!(
            postgres.number(&format!("select sum({}", sums[0])),
            postgres.number(&format!("select sum({}", sums[1]))
        );
        if round == rounds {
            cluster.outsider.sh(&format!("kill -INT {}", database.0.id()));
            database.0.wait().unwrap();
            run(&mut postgres.command("pg_checksums --check"));
            return println!("{rounds} rounds, {found} transactions");
        }

        let ids = cluster.nodes.each_ref().map(id);
        let mut mirror = cluster.mirror_of(owner, &ids, owner);
        let load = Process::spawn(
            postgres.command("pgbench -n -c 4 -T 600").stdout(Stdio::piped()).stderr(Stdio::null()),
        );
        wait_for_progress(&postgres);
        let mut failure = [Failure::Kill, Failure::Freeze, Failure::CutOff][round % 3];
        let mut killed_mirror = None;
        if round % 2 == 1 {
            let failed = mirror;
            cluster.fail(failed, failure, || {
                wait_for_progress(&postgres);
                mirror = cluster.mirror_of(owner, &ids, failed);
                wait_for_progress(&postgres);
            });
            killed_mirror = Some(failed).filter(|_| failure == Failure::Kill);
            failure = Failure::Kill;
        }
        killed_mirror.into_iter().for_each(|host| cluster.replace(host, &ids[host]));

        let taker = if round / 6 % 2 == round % 2 { mirror } else { 3 - owner - mirror };
        cluster
            .fail(owner, failure, || drop(cluster.nodes[taker].run("disk mount d mnt --failover")));
        if failure != Failure::Kill {
            // Whatever the old owner acknowledges until it is fenced counts too.
            wait_until("the old owner is fenced", || {
                cluster.nodes[owner].status_of("d")["state"] == "fenced"
            });
            cluster.nodes[owner].destroy();
        }
        at_least = found + acknowledged(&cluster.outsider, database, load);
        cluster.replace(owner, &ids[owner]);
        owner = taker;
    }
}
