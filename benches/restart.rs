//! How long a writer that syncs on a mounted disk waits when the daemon is replaced. Needs root.

use std::time::Duration;

use mica_testkit::real::{Node, StoreAccess, Writer};

const ROUNDS: usize = 21;

fn main() {
    let node = Node::new(env!("CARGO_BIN_EXE_mica"), &StoreAccess::default());
    node.run("disk create d --size 10G");
    let mounted = node.run("disk mount d mnt --no-persist");
    let writer = Writer::start(&node.path("mnt/file"));
    let (idle, restart, kill) = (|| (), || drop(node.run("service restart")), || node.kill());
    let events =
        [("nothing", &idle as &dyn Fn()), ("`service restart`", &restart), ("`kill -9`", &kill)];
    let mut pauses = events.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for ((_, event), pauses) in events.iter().zip(&mut pauses) {
            std::thread::sleep(Duration::from_millis(500));
            writer.take_longest();
            event();
            writer.wait_for_progress();
            pauses.push(writer.take_longest().as_millis());
        }
    }
    writer.finish();
    println!(
        "| longest write and sync on {}, in ms | median | worst |\n|---|--:|--:|",
        mounted["frontend"]
    );
    for ((name, _), mut pauses) in events.into_iter().zip(pauses) {
        pauses.sort();
        println!("| {name} | {} | {} |", pauses[ROUNDS / 2], pauses[ROUNDS - 1]);
    }
}
