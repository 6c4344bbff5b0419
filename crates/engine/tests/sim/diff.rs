//! The diff of two roots, against a comparison of their bytes.

use mica_format::{PAGE, is_zero};
use mica_store::When;
use mica_store::map::ChangedRange;
use mica_testkit::sim::{Dice, for_each_seed, simulate};
use mica_testkit::{MIB, noise};

use crate::*;

/// A commit, with the disk's bytes, and the round in which each page was last written.
struct Version {
    source: Source,
    bytes: Vec<u8>,
    written_in: Vec<u64>,
    /// How often the disk had been compacted.
    compactions: u64,
}

async fn commit(disk: &Disk) -> Source {
    Source::Disk(name("d"), Some(When::Point(disk.sync().await.unwrap().id.point())))
}

async fn diff(
    node: &SimNode,
    base: Option<&Source>,
    target: &Source,
    limit: usize,
) -> Vec<ChangedRange> {
    let changes = node.engine().changes(base, target).await.unwrap();
    let (mut all, mut next) = (Vec::new(), Some(0));
    while let Some(offset) = next {
        let (ranges, after) = changes.page(offset, limit).await.unwrap();
        all.extend(ranges);
        next = after;
    }
    all
}

fn check(ranges: &[ChangedRange], old: &Version, new: &Version) {
    let mut reported = vec![None; new.bytes.len().div_ceil(PAGE)];
    for pair in ranges.windows(2) {
        let is_apart = pair[0].bytes.end < pair[1].bytes.start;
        assert!(
            is_apart
                || pair[0].bytes.end == pair[1].bytes.start && pair[0].is_zero != pair[1].is_zero
        );
    }
    for ChangedRange { bytes, is_zero } in ranges {
        assert!(!bytes.is_empty() && bytes.end <= new.bytes.len() as u64);
        reported[bytes.start as usize / PAGE..(bytes.end as usize).div_ceil(PAGE)]
            .fill(Some(*is_zero));
    }
    let mut before = old.bytes.clone();
    before.resize(new.bytes.len(), 0);
    for (page, (before, after)) in before.chunks(PAGE).zip(new.bytes.chunks(PAGE)).enumerate() {
        let was_written = old.written_in.get(page).unwrap_or(&0) != &new.written_in[page];
        match reported[page] {
            None => assert!(before == after, "page {page} is left out"),
            Some(zero) => {
                assert_eq!(zero, is_zero(after), "page {page}");
                let may_differ = was_written || old.compactions != new.compactions;
                assert!(may_differ, "page {page} was not written");
            }
        }
    }
}

/// The first round leaves thousands of extents, so that small changes become layers of their own.
async fn random_versions(node: &SimNode, dice: &Dice) -> Vec<Version> {
    let mut bytes = vec![0; 32 * MIB + 512 * dice.below(8) as usize];
    let disk = node.create("d", bytes.len() as u64).await;
    let (mut written_in, mut versions, mut compactions) = (Vec::new(), Vec::new(), 0);
    for round in 1..=10 {
        if dice.percent(20) {
            bytes.resize(bytes.len() + 512 * dice.below(600) as usize, 0);
            disk.edit(Edit::Resize(bytes.len() as u64)).await.unwrap();
        }
        written_in.resize(bytes.len().div_ceil(PAGE), 0);
        let count = if round == 1 { 4000 } else { dice.pick(&[0, 1, 15, 15, 40, 1200]) };
        for number in 0..count {
            let (at, len) = match dice.below(100) {
                _ if round == 1 => (number * 2 * PAGE, PAGE),
                0 => (bytes.len() - 512, 512),
                1..5 => (dice.below(bytes.len() as u64) as usize, 1 + dice.below(200_000) as usize),
                _ => (dice.below((bytes.len() / PAGE) as u64) as usize * PAGE, PAGE),
            };
            let len = len.min(bytes.len() - at);
            if round > 1 && dice.percent(30) {
                bytes[at..at + len].fill(0);
                apply(&disk, Change::zero(at as u64, len as u64)).await.unwrap();
            } else {
                bytes[at..at + len].fill(1 + dice.below(255) as u8);
                write(&disk, at, &bytes[at..at + len]).await;
            }
            written_in[at / PAGE..(at + len).div_ceil(PAGE)].fill(round);
        }
        disk.sync().await.unwrap();
        if dice.percent(15) {
            compactions += u64::from(node.engine().compact(&name("d")).await.unwrap());
        }
        let (bytes, written_in) = (bytes.clone(), written_in.clone());
        versions.push(Version { source: commit(&disk).await, bytes, written_in, compactions });
    }
    versions
}

#[test]
fn random_diffs_agree_with_a_comparison_of_bytes() {
    for_each_seed(0..3, |seed, _| {
        simulate(seed, async |world| {
            let (dice, reader) = (Dice::new(seed), world.node().await);
            let versions = random_versions(&world.node().await, &dice).await;
            for (number, new) in versions.iter().enumerate() {
                let other = &versions[dice.below(versions.len() as u64) as usize];
                for old in [&versions[number.saturating_sub(1)], other] {
                    let limit = dice.pick(&[97, usize::MAX]);
                    check(&diff(&reader, Some(&old.source), &new.source, limit).await, old, new);
                }
            }
            let last = &versions[versions.len() - 1];
            let (source, bytes, written_in) = (last.source.clone(), Vec::new(), Vec::new());
            let empty = Version { source, bytes, written_in, compactions: last.compactions };
            check(&diff(&reader, None, &last.source, 1000).await, &empty, last);
        });
    });
}

/// The map has some 120 leaves. The changes are merged into it, get a layer of their own, and are
/// merged into that layer.
#[test]
fn diff_reads_only_the_nodes_that_differ_however_the_layers_are_stacked() {
    simulate(1, async |world| {
        let node = world.node().await;
        let disk = node.create("d", 100 * GIB).await;
        for number in 0..30_000 {
            write(&disk, number * 3 * MIB, &[1; PAGE]).await;
        }
        let (mut old, mut layers) = (commit(&disk).await, Vec::new());
        let whole = world.node().await;
        assert_eq!(diff(&whole, None, &old, usize::MAX).await.len(), 30_000);
        let whole_bytes = downloads(&whole).1;
        for (round, count) in [1, 20, 1, 1].into_iter().enumerate() {
            let offsets = (0..count).map(|number| round * 3000 * MIB + number * 3 * MIB);
            for offset in offsets.clone() {
                write(&disk, offset, &noise(offset as u64, PAGE)).await;
            }
            let (new, reader) = (commit(&disk).await, world.node().await);
            layers.push(disk.head().contents.root.layers.len());
            let ranges = diff(&reader, Some(&old), &new, usize::MAX).await;
            assert!(ranges.iter().map(|it| it.bytes.start as usize).eq(offsets));
            let (gets, bytes) = downloads(&reader);
            assert!(gets <= 6 && bytes < whole_bytes / 4, "{gets} GETs, {bytes} of {whole_bytes}");
            old = new;
        }
        assert_eq!(layers, [1, 2, 2, 2]);
        let reader = world.node().await;
        assert_eq!(diff(&reader, Some(&old), &old, 1).await, []);
        assert_eq!(downloads(&reader).0, 0);
    });
}
