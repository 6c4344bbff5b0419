//! The diff of two roots, against a comparison of their bytes.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use mica_format::frame::FrameRef;
use mica_format::node::{Node, Root};
use mica_format::{Hash, PAGE, is_zero};
use mica_store::map::{ChangedRange, Diff, Frames};
use mica_store::{Store, When};
use mica_testkit::sim::{Dice, for_each_seed, simulate};
use mica_testkit::{MIB, noise};

use crate::*;

/// This round discards most of the disk, which makes it worth compacting.
const DISCARDING_ROUND: u64 = 7;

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
        let count = match round {
            1 => 4000,
            DISCARDING_ROUND => 25,
            _ => dice.pick(&[0, 1, 15, 15, 40, 1200]),
        };
        for number in 0..count {
            let (at, len) = match dice.below(100) {
                _ if round == 1 => (number * 2 * PAGE, PAGE),
                _ if round == DISCARDING_ROUND => (number * 320 * PAGE, 200 * PAGE),
                0 => (bytes.len() - 512, 512),
                1..5 => (dice.below(bytes.len() as u64) as usize, 1 + dice.below(200_000) as usize),
                _ => (dice.below((bytes.len() / PAGE) as u64) as usize * PAGE, PAGE),
            };
            let len = len.min(bytes.len() - at);
            if round == DISCARDING_ROUND || (round > 1 && dice.percent(30)) {
                bytes[at..at + len].fill(0);
                apply(&disk, Change::zero(at as u64, len as u64)).await.unwrap();
            } else {
                bytes[at..at + len].fill(1 + dice.below(255) as u8);
                // Compaction leaves data alone that compresses to almost nothing.
                let start = noise(dice.below(u64::MAX), len.min(128));
                bytes[at..at + start.len()].copy_from_slice(&start);
                write(&disk, at, &bytes[at..at + len]).await;
            }
            written_in[at / PAGE..(at + len).div_ceil(PAGE)].fill(round);
        }
        disk.sync().await.unwrap();
        if round == DISCARDING_ROUND || dice.percent(15) {
            compactions += u64::from(node.engine().compact(&name("d")).await.unwrap());
        }
        let (bytes, written_in) = (bytes.clone(), written_in.clone());
        versions.push(Version { source: commit(&disk).await, bytes, written_in, compactions });
    }
    assert!(compactions > 0);
    versions
}

#[test]
fn random_diffs_agree_with_a_comparison_of_bytes() {
    for_each_seed(0..2, |seed, _| {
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

/// Downloads every node that it is asked for, and counts the nodes and the round trips.
struct Counting {
    store: Store,
    nodes: AtomicUsize,
    round_trips: AtomicUsize,
}

#[async_trait]
impl Frames for Counting {
    fn cached_node(&self, _: &FrameRef) -> Option<Arc<Node>> {
        None
    }

    async fn load_nodes(
        &self,
        wanted: &[FrameRef],
        _: &[FrameRef],
    ) -> mica_store::Result<Vec<Arc<Node>>> {
        self.nodes.fetch_add(wanted.len(), Relaxed);
        self.round_trips.fetch_add(1, Relaxed);
        let (codec, mut nodes) = (&self.store.open().await?.codec, Vec::new());
        for frame in wanted {
            let bytes = self.store.get(&frame.object.key(), Some(frame.range())).await?;
            nodes.push(Arc::new(Node::decode(&codec.decode(frame, &bytes).unwrap()).unwrap()));
        }
        Ok(nodes)
    }

    fn keep(&self, _: &Hash, _: &[u8]) {}
}

/// Returns how many pages differ, how many nodes that took, and how many round trips.
async fn cost(world: &World, old: &Root, new: &Root) -> [usize; 3] {
    let frames = Counting { store: world.store(), nodes: 0.into(), round_trips: 0.into() };
    let (mut diff, mut pages) = (Diff::new(&frames, old, new, 0), 0);
    while let Some(extent) = diff.next().await.unwrap() {
        pages += extent.count as usize;
    }
    [pages, frames.nodes.load(Relaxed), frames.round_trips.load(Relaxed)]
}

#[test]
fn diff_reads_only_the_nodes_that_differ_however_the_layers_are_stacked() {
    simulate(1, async |world| {
        let node = world.node().await;
        let disk = node.create("d", GIB).await;
        // It writes every other page, so each is an extent of its own.
        let change = async |numbers: Vec<usize>, fill: u8| {
            for number in numbers {
                write(&disk, number * 2 * PAGE, &[fill; PAGE]).await;
            }
            disk.sync().await.unwrap().contents.root
        };
        let first = change((0..20_000).collect(), 1).await;
        assert_eq!(cost(&world, &Root::default(), &first).await, [20_000, 80, 4]);
        assert_eq!(cost(&world, &first, &first).await, [0, 0, 0]);

        let merged = change(vec![7], 2).await;
        let stacked = change((5000..5020).collect(), 3).await;
        let merged_above = change(vec![15_000], 4).await;
        let folded = change((100..2100).collect(), 5).await;
        let scattered = change((0..20).map(|number| number * 1000).collect(), 6).await;
        let roots = [&first, &merged, &stacked, &merged_above, &folded, &scattered];
        assert_eq!(roots.map(|root| root.layers.len()), [1, 1, 2, 2, 1, 2]);
        for (pair, (pages, most_nodes)) in
            roots.windows(2).zip([(1, 4), (20, 4), (1, 4), (2000, 26), (20, 24)])
        {
            for (old, new) in [(pair[0], pair[1]), (pair[1], pair[0])] {
                let [found, nodes, round_trips] = cost(&world, old, new).await;
                assert_eq!(found, pages);
                assert!(
                    nodes <= most_nodes && round_trips <= 4,
                    "{pages}: {nodes} in {round_trips}"
                );
            }
        }
    });
}
