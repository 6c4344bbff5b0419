//! Random histories, in which two copiers with bad links are killed at random while a guest writes
//! and GC runs in both stores.

use std::cell::Cell;

use mica_testkit::sim::for_each_seed;
use tokio::time::timeout;

use super::*;

const LEN: usize = 6 * MIB;
const STEPS: usize = 16;

/// Returns every version that each name has had in the source, the newest last.
async fn use_source(world: &World) -> BTreeMap<Subject, Vec<Vec<u8>>> {
    let (node, dice) = (world.node().await, &world.dice);
    let mut guest = Guest::new(&node, "d", LEN).await;
    let mut versions = BTreeMap::from([(disk("d"), vec![guest.bytes.clone()])]);
    for step in 0..STEPS {
        let len = dice.pick(&[4 * KIB, 40 * KIB, 300 * KIB, 1100 * KIB]);
        let at = dice.below((LEN - len) as u64 / 4096) as usize * 4096;
        match dice.below(8) {
            0 => guest.zero(at, len).await,
            1 => _ = Box::pin(collect(&node, EAGER)).await,
            2 => {
                take_snapshot(&node, "d", &format!("s{step}")).await;
                versions.insert(snapshot(&format!("s{step}")), vec![guest.bytes.clone()]);
            }
            3 if let Some((subject, bytes)) = versions.iter().nth(1) => {
                guest.disk.detach(false).await.unwrap();
                let source = Source::Snapshot(subject.name.clone());
                Box::pin(node.engine().roll_back(&name("d"), &source)).await.unwrap();
                (guest.disk, guest.bytes) = (node.attach("d").await, bytes[0].clone());
            }
            _ => guest.write(at, len).await,
        }
        guest.sync().await;
        versions.get_mut(&disk("d")).unwrap().push(guest.bytes.clone());
        sleep(Duration::from_millis(dice.below(20_000))).await;
    }
    versions
}

async fn history(world: World) {
    let dice = &world.dice;
    let (last, is_over) = (Copier::new(&world, dice.pick(&[None, KEY])).await, Cell::new(false));
    let to = &last.destination;
    let keep_copying = async || {
        let mut copier = Copier::between(&world, to);
        while !is_over.get() {
            for link in [&copier.down, &copier.up] {
                link.set_faults(Faults {
                    refused_percent: dice.pick(&[0, 5]),
                    lost_reply_percent: dice.pick(&[0, 5]),
                    late_percent: dice.pick(&[0, 5]),
                    max_delay_ms: dice.pick(&[5, 100, 1000]),
                    ..Faults::default()
                });
            }
            copier.options.history = dice.percent(30);
            let life = Duration::from_millis(dice.below(40_000));
            if let Ok(Ok(outcomes)) = timeout(life, copier.try_run()).await {
                assert!(
                    !outcomes.values().any(|it| matches!(it, Outcome::Refused(_))),
                    "{outcomes:?}"
                );
            }
            sleep(Duration::from_millis(dice.below(20_000))).await;
        }
        copier.traffic();
    };
    let keep_collecting = async {
        let collector = to.node().await;
        while !is_over.get() {
            // GC stops if a name's newest commit is replaced while it reads, and is run again.
            let _ = Box::pin(collector.engine().collect(EAGER)).await;
            sleep(Duration::from_millis(dice.below(15_000))).await;
        }
    };
    let guest = async {
        let versions = Box::pin(use_source(&world)).await;
        is_over.set(true);
        versions
    };
    let (versions, ..) =
        tokio::join!(biased; guest, keep_copying(), keep_copying(), keep_collecting);

    // Requests may land up to a minute late.
    sleep(seconds(61)).await;
    for (subject, versions) in &versions {
        if exists(to, subject).await {
            assert!(versions.contains(&read_name(to, subject, LEN).await), "{subject} is torn");
        }
    }
    last.run().await;
    collect_eagerly(to).await;
    for (subject, versions) in &versions {
        check(to, subject, versions.last().unwrap()).await;
    }
}

#[test]
fn random_copies_end_in_whole_names() {
    for_each_seed(0..16, |seed, _| simulate(seed, async |world| Box::pin(history(world)).await));
}
