//! PostgreSQL with its data and its WAL on two disks, whose node is lost at a random moment. `ROUNDS`
//! sets how many times.

use std::process::Stdio;
use std::time::Duration;

use mica_testkit::real::measure::setting;
use mica_testkit::real::{Postgres, Process, run};

use super::*;

#[test]
fn database_on_two_disks_starts_after_every_loss_of_its_node() {
    let Some(_kernel) = share_kernel() else { return };
    let (store, mut owner) = folder_pair();
    // Without the group, each disk would commit at its own pace.
    for (disk, interval) in [("data", "700ms"), ("wal", "1100ms")] {
        owner.run(&format!("disk create {disk} --size 1G"));
        owner.run(&format!("disk set {disk} checkpoint-interval={interval}"));
        owner.run(&format!("disk mount {disk} {disk}"));
    }
    owner.run("group create pg data wal");
    run(&mut Postgres::new(owner.dir.path(), "data").command("initdb --data-checksums --no-sync"));
    // With few buffers and little WAL, PostgreSQL writes to both disks all the time.
    owner.sh("mv data/data/pg_wal wal/; ln -s ../../wal/pg_wal data/data/pg_wal
        printf 'shared_buffers=1MB\\nmin_wal_size=32MB\\nmax_wal_size=32MB\\n' >>data/data/postgresql.conf
        sync -f data wal");

    let (rounds, mut random) = (setting("ROUNDS", 3), fastrand::Rng::with_seed(setting("SEED", 1)));
    let mut saved = 0;
    for round in 0..=rounds {
        let postgres = Postgres::new(owner.dir.path(), "data");
        let database = postgres.start();
        if round == 0 {
            run(&mut postgres.command("pgbench -qi"));
        }
        run(&mut postgres
            .command("pg_amcheck --install-missing --heapallindexed --relation=pgbench_*"));
        let transactions = || postgres.number("select count(*) from pgbench_history");
        let found = transactions();
        assert!(found >= saved, "round {round} has {found} of {saved} transactions");
        let sums = ["abalance) from pgbench_accounts", "delta) from pgbench_history"];
        let [balances, deltas] = sums.map(|it| postgres.number(&format!("select sum({it}")));
        assert_eq!(balances, deltas, "in round {round}");
        if round == rounds {
            return println!("{rounds} rounds, {found} transactions");
        }

        let mut pgbench = postgres.command("pgbench -n -c 4 -T 600");
        let load = Process::spawn(pgbench.stdout(Stdio::null()).stderr(Stdio::null()));
        wait_until("pgbench is under way", || transactions() > found + 50);
        saved = transactions();
        owner.run("disk sync wal");
        run(postgres.command("psql -c").arg("checkpoint"));
        std::thread::sleep(Duration::from_millis(random.u64(..2000)));
        owner.destroy();
        store.sh(&format!("kill -QUIT {} || true", database.0.id()));
        drop((load, database));

        owner = node(&store.access);
        let order = if random.bool() { ["data", "wal"] } else { ["wal", "data"] };
        owner.run(&format!("disk mount {0} {0} --force", order[0]));
        owner.run(&format!("disk mount {0} {0}", order[1]));
    }
}
