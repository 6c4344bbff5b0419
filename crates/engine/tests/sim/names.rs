//! Many names, and replacing, expiring and purging them.

use std::collections::BTreeSet;

use mica_engine::{Error, SnapshotOptions, expiry};
use mica_format::record::{Contents, RecordId};
use mica_format::{Name, Space};
use mica_store::{NameRange, Store, When};
use mica_testkit::real::measure::setting;
use mica_testkit::sim::{Order, simulate};
use mica_testkit::{MIB, assert_same, noise};
use tokio::time::sleep;

use crate::*;

const USUAL: GcOptions = GcOptions { keep: None, ..EAGER };

fn disk(text: &str) -> Subject {
    Subject::disk(&name(text))
}

fn setting_of(key: &str, value: &str) -> Edit {
    Edit::Set(vec![(key.into(), value.into())])
}

async fn create(node: &SimNode, text: &str) {
    let store = node.engine().store();
    let contents = Contents { root: mica_format::node::Root::empty(GIB), ..Contents::default() };
    store.create(&disk(text), &node.holder, contents, None).await.unwrap();
}

/// Gives the name a newest commit, and below it keys that no listing of names should read.
async fn lengthen_history(world: &World, node: &SimNode, text: &str, records: u64) {
    let old = world.store().summary(&disk(text)).await.unwrap().head.id;
    node.engine().edit_disk(&name(text), setting_of("iops", "9")).await.unwrap();
    for sequence in 2..records {
        world.bucket.tamper(&disk(text).key(&RecordId { sequence, ..old }), Some(Vec::new()));
    }
}

async fn list_in_pages(store: &Store, prefix: &str, limit: usize) -> Vec<String> {
    let mut all: Vec<String> = Vec::new();
    loop {
        let after = all.last().cloned().unwrap_or_default();
        let range = NameRange { prefix, after: &after, limit };
        let page = store.summaries_in(Space::Disk, range, &|_| true).await.unwrap();
        all.extend(page.iter().map(|it| it.subject.name.to_string()));
        if page.len() < limit {
            return all;
        }
    }
}

fn count(node: &SimNode, verb: Verb) -> usize {
    node.bucket.take_requests().iter().filter(|request| request.verb == verb).count()
}

/// `DISKS=10000` gives the counts that the manual states.
#[test]
fn listing_and_idle_gc_cost_no_request_for_each_name() {
    simulate(1, async |world| {
        let (node, disks) = (world.node().await, setting("DISKS", 1500) as usize);
        for number in 0..disks {
            create(&node, &format!("box-{number:05}")).await;
        }
        node.bucket.take_requests();
        assert_eq!(list_in_pages(node.engine().store(), "", 5000).await.len(), disks);
        let listing = node.bucket.take_requests().len();
        collect(&node, USUAL).await;
        let gc = node.bucket.take_requests().len();
        println!("{disks} disks: {listing} requests for a listing, {gc} for GC");
        assert!(listing <= disks / 100 && gc <= disks / 20);

        let other = world.node().await;
        for downloads in [disks, 0] {
            other.engine().store().open().await.unwrap();
            other.bucket.take_requests();
            other.engine().store().summaries(Space::Disk, "").await.unwrap();
            assert_eq!(count(&other, Verb::Get), downloads);
        }

        for number in 0..disks / 2 {
            let subject = disk(&format!("box-{number:05}"));
            let allow = |_: &Contents| Ok::<_, mica_store::Error>(());
            node.engine().store().delete(&subject, &node.holder, allow).await.unwrap();
        }
        assert_eq!(list_in_pages(other.engine().store(), "", 5000).await.len(), disks / 2);
        assert!(other.bucket.take_requests().len() <= disks / 100);
    });
}

#[test]
fn second_idle_gc_downloads_nothing_of_disks_with_data() {
    simulate(1, async |world| {
        let node = world.node().await;
        for number in 0..5 {
            stored_disk(&world, &format!("d{number}"), &noise(number, 8192)).await;
        }
        collect(&node, USUAL).await;
        node.bucket.take_requests();
        collect(&node, USUAL).await;
        assert_eq!(count(&node, Verb::Get), 0);
    });
}

#[test]
fn long_histories_are_skipped() {
    simulate(1, async |world| {
        let node = world.node().await;
        for number in 0..400 {
            create(&node, &format!("d{number:03}")).await;
        }
        for text in ["d000", "d200"] {
            lengthen_history(&world, &node, text, 20_000).await;
        }
        node.bucket.take_requests();
        assert_eq!(list_in_pages(node.engine().store(), "", 5000).await.len(), 400);
        assert!(node.bucket.take_requests().len() <= 8);

        node.bucket.set_faults(Faults { ignores_start: true, ..Faults::default() });
        assert_eq!(list_in_pages(node.engine().store(), "", 5000).await.len(), 400);
    });
}

#[test]
fn pages_hold_each_name_once_and_in_order_however_the_store_lists() {
    for seed in 0..3 {
        simulate(seed, async |world| {
            let (node, mut names) = (world.node().await, BTreeSet::new());
            while names.len() < 90 {
                let letter = |_| ["a", "b", "-", ".", "0"][world.dice.below(5) as usize];
                let rest: String = (0..world.dice.below(4)).map(letter).collect();
                let text = format!("{}{rest}", ["a", "b"][world.dice.below(2) as usize]);
                if names.insert(text.clone()) {
                    create(&node, &text).await;
                }
            }
            for text in names.iter().step_by(30) {
                lengthen_history(&world, &node, text, 12).await;
            }
            for text in names.clone().iter().skip(1).step_by(10) {
                node.engine().delete(&disk(text)).await.unwrap();
                names.remove(text);
            }
            let stores = [
                (Order::Ascending, 0, false),
                (Order::Ascending, 5, false),
                (Order::Ascending, 5, true),
                (Order::Ascending, 40, false),
                (Order::Ascending, 40, true),
                (Order::Descending, 40, false),
                (Order::Hashed, 40, false),
                (Order::HashedPages, 40, false),
            ];
            for (order, page_keys, ignores_start) in stores {
                let faults = Faults { order, page_keys, ignores_start, ..Faults::default() };
                node.bucket.set_faults(faults.clone());
                for (prefix, limit) in [("", 1000), ("", 17), ("a", 9), ("b-", 3), ("c", 3)] {
                    let expected = names.iter().filter(|it| it.starts_with(prefix));
                    let found = list_in_pages(node.engine().store(), prefix, limit).await;
                    assert!(found.iter().eq(expected), "{faults:?} {prefix:?} {limit}: {found:?}");
                }
            }
        });
    }
}

#[test]
fn gc_on_a_store_that_lists_out_of_order_spares_every_name() {
    for order in [Order::Descending, Order::Hashed, Order::HashedPages] {
        simulate(1, async |world| {
            let node = world.node().await;
            for number in 0..20 {
                create(&node, &format!("d{number}")).await;
            }
            stored_disk(&world, "kept", &noise(1, 8192)).await;
            node.bucket.set_faults(Faults { order, page_keys: 10, ..Faults::default() });
            collect(&node, EAGER).await;
            assert!(problems(&world, "kept").await.is_empty());
        });
    }
}

#[test]
fn remembered_record_stands_in_only_for_the_object_that_is_listed() {
    simulate(1, async |world| {
        let node = world.node().await;
        let store = node.engine().store();
        let labels = async || {
            let summaries = store.summaries(Space::Disk, "").await.unwrap();
            summaries.iter().map(|it| it.head.contents.labels.len()).collect::<Vec<_>>()
        };
        create(&node, "d").await;
        let before = world.bucket.keys("disks/");
        node.engine().edit_disk(&name("d"), setting_of("label.a", "b")).await.unwrap();
        assert_eq!(labels().await, [1]);

        sleep(seconds(1)).await;
        let newest = disk("d").key(&store.summary(&disk("d")).await.unwrap().head.id);
        flip_a_bit(&world, &newest, 40);
        assert!(!Verifier::new(store, false).check(&disk("d")).await.unwrap().is_empty());
        assert_eq!(labels().await, [0]);

        // An older copy of the bucket is put back, and then one without the disk.
        for key in world.bucket.keys("disks/").iter().filter(|key| !before.contains(key)) {
            world.bucket.tamper(key, None);
        }
        assert_eq!(labels().await, [0]);
        before.iter().for_each(|key| world.bucket.tamper(key, None));
        assert!(labels().await.is_empty());
    });
}

#[test]
fn replaced_snapshot_is_never_missing_and_its_forks_go_on() {
    let stops = [".claim", ".pending", ".release", "nothing"];
    for (is_import, stop) in stops.into_iter().flat_map(|it| [(false, it), (true, it)]) {
        simulate(1, async |world| {
            let (mut node, other) = (world.node().await, world.node().await);
            let (old, new) = (noise(1, 8192), noise(2, 8192));
            import(&node, "base", &old, None).await;
            stored_disk(&world, "next", &new).await;
            let early = fork(&other, "base", "early", 0).await;
            let (base, labels) = (name("base"), [("v".to_owned(), "2".to_owned())].into());
            let options = SnapshotOptions { labels, replace: true };
            node.bucket.set_faults(held(Verb::Put, stop));
            let replace = async {
                if !is_import {
                    let source = Source::Disk(name("next"), None);
                    return node.engine().publish_snapshot(&base, &source, &options).await;
                }
                let itself = ImportBase { snapshot: base.clone(), is_rearranged: false };
                let mut import = node.engine().import_with(&base, Some(&itself), &options).await?;
                import.write(0, &new).await?;
                import.finish(8192).await
            };
            let replaced = tokio::time::timeout(seconds(2), replace).await;
            let is_replaced = replaced.map(Result::unwrap).is_ok();
            assert_eq!(is_replaced, stop == "nothing");
            node.cut_power();

            let expected = if is_replaced { &new } else { &old };
            assert_same(&read(&*fork(&other, "base", "during", 0).await, 0, 8192).await, expected);
            node.bucket.set_faults(Faults::default());
            node.start().await;
            node.engine().await_interrupted_operations(seconds(60)).await;
            collect(&other, EAGER).await;
            let summary = world.store().summary(&Subject::snapshot(&base)).await.unwrap();
            assert!(summary.held.is_none());
            assert_eq!(summary.head.contents.labels.len(), usize::from(is_replaced));
            assert_same(&read(&*fork(&other, "base", "late", 0).await, 0, 8192).await, expected);
            assert_same(&read(&early, 0, 8192).await, &old);
            assert!(problems(&world, "early").await.is_empty());
        });
    }
}

#[test]
fn purge_frees_all_but_what_forks_use_and_in_the_end_leaves_nothing() {
    simulate(1, async |world| {
        let (node, subject, shared) = (world.node().await, disk("d"), noise(1, 4 * MIB));
        let attached = node.create("d", GIB).await;
        write(&attached, 0, &shared).await;
        let first = attached.sync().await.unwrap().id.point();
        let source = Source::Disk(name("d"), None);
        node.engine().create_disk(&name("fork"), &source, &Edit::default()).await.unwrap();
        write(&attached, 0, &noise(2, 4 * MIB)).await;
        assert!(matches!(node.engine().purge(&subject).await, Err(Error::Attached(_))));
        attached.detach(false).await.unwrap();

        node.engine().delete(&subject).await.unwrap();
        collect(&node, USUAL).await;
        assert!(
            world.bucket.keys("chunks/").len() == 2
                && !world.store().is_purged(&subject).await.unwrap()
        );
        node.engine().purge(&subject).await.unwrap();
        assert!(node.engine().undelete(&name("d")).await.is_err());
        assert!(world.store().restore_point(&subject, When::Point(first)).await.is_err());
        collect(&node, USUAL).await;
        assert!(
            world.bucket.keys("chunks/").len() == 1
                && world.store().is_purged(&subject).await.unwrap()
        );
        assert_same(&read(&*committed(&world, "fork").await, 0, shared.len()).await, &shared);

        sleep(seconds(8 * DAY)).await;
        for _ in 0..2 {
            collect(&node, USUAL).await;
        }
        assert_eq!(world.bucket.keys("disks/d/"), [""; 0]);
    });
}

#[test]
fn expired_disk_is_deleted_only_while_it_is_free_and_still_expired() {
    simulate(1, async |world| {
        let (node, other, d) = (world.node().await, world.node().await, name("d"));
        let now_ms = || world.store().host().wall_ms();
        let expire = async |node: &SimNode| {
            let now_ms = now_ms();
            node.engine().delete_if(&disk("d"), false, &|it| expiry::has_expired(it, now_ms)).await
        };
        let edit = async |d: &Name, key: &str, value: &str| {
            let mut pairs = vec![(key.into(), value.into())];
            expiry::resolve(&mut pairs, now_ms());
            node.engine().edit_disk(d, Edit::Set(pairs)).await
        };
        create(&node, "d").await;
        for value in ["0", "soon", "2030-01-31T14:00:00"] {
            assert!(edit(&d, "expires", value).await.is_err(), "{value}");
        }
        edit(&d, "expires", "1h").await.unwrap();
        assert!(matches!(expire(&other).await, Err(Error::Invalid(_))));
        sleep(seconds(3600)).await;

        let attached = node.attach("d").await;
        assert!(matches!(expire(&node).await, Err(Error::Attached(_))));
        assert!(matches!(expire(&other).await, Err(Error::Store(mica_store::Error::Held { .. }))));
        write(&attached, 0, b"kept").await;
        attached.detach(false).await.unwrap();
        edit(&d, "protect", "true").await.unwrap();
        assert!(matches!(expire(&other).await, Err(Error::Protected(_))));
        edit(&d, "protect", "false").await.unwrap();

        expire(&other).await.unwrap();
        node.engine().undelete(&d).await.unwrap();
        assert!(matches!(expire(&other).await, Err(Error::Invalid(_))));
        assert_eq!(read(&*committed(&world, "d").await, 0, 4).await, b"kept");
    });
}

#[test]
fn protected_snapshot_is_neither_deleted_nor_replaced() {
    simulate(1, async |world| {
        let (node, bytes) = (world.node().await, noise(1, MIB));
        let (engine, s, subject) = (node.engine(), name("s"), Subject::snapshot(&name("s")));
        import(&node, "s", &bytes, None).await;
        let uuid =
            engine.edit_snapshot(&s, &setting_of("protect", "on")).await.unwrap().contents.uuid;
        node.create("d", MIB as u64).await;
        let replace = SnapshotOptions { replace: true, ..SnapshotOptions::default() };
        let source = Source::Disk(name("d"), None);
        let mut outcomes = vec![
            engine.delete(&subject).await,
            engine.purge(&subject).await,
            engine.delete_if(&subject, false, &|_| true).await,
            engine.publish_snapshot(&s, &source, &replace).await.map(drop),
            engine.import_with(&s, None, &replace).await.map(drop),
        ];
        engine.sandboxes().snapshot(&name("d"), &s, &replace, true).await.unwrap();
        sleep(seconds(60)).await;
        assert!(engine.snapshots().get(&s).unwrap().error.unwrap().contains("is protected"));
        outcomes.push(engine.snapshots().persist(&s, true).await.map(drop));
        outcomes.push(engine.delete(&subject).await);
        for (number, outcome) in outcomes.iter().enumerate() {
            assert!(matches!(outcome, Err(Error::Protected(_))), "{number}: {outcome:?}");
        }
        collect(&node, EAGER).await;
        let summary = world.store().summary(&subject).await.unwrap();
        assert_eq!((summary.head.contents.uuid, summary.held), (uuid, None));
        assert_same(&read(&*fork(&world.node().await, "s", "f", 0).await, 0, MIB).await, &bytes);
    });
}
