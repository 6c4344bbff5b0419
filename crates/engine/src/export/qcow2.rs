//! Streaming changes as a qcow2 file.
//!
//! A qcow2 file's tables say where its data lies, and a pipe cannot go back to them. So the maps are
//! compared twice: first to count the clusters, and then for one L2 table at a time.

use std::ops::Range;
use std::sync::Arc;

use futures::future::{BoxFuture, ready, try_join_all};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use mica_format::{CHUNK_BYTES, PAGE_BYTES};

use super::layout::{
    BackingFile, CLUSTER_BYTES, Cluster, Layout, TABLE_ENTRIES, Table, encode_l2_table,
};
use super::{CHUNKS_IN_FLIGHT, Changes, Export, read_range};
use crate::{Error, Result};

/// An L2 table covers this much of the disk.
const TABLE_BYTES: u64 = TABLE_ENTRIES * CLUSTER_BYTES;
const CHUNK_CLUSTERS: usize = (CHUNK_BYTES / CLUSTER_BYTES) as usize;

/// Makes the next part of the file, which is at most a chunk long.
type Part = BoxFuture<'static, Result<Vec<u8>>>;

impl Export {
    /// Returns the bytes of a qcow2 file that has the clusters which the `changes` touch.
    #[doc(hidden)]
    pub async fn qcow2(changes: Changes, backing: Option<BackingFile>) -> Result<Self> {
        let layout = Layout::new(changes.size_bytes(), count_clusters(&changes).await?);
        let changes = Arc::new(changes);
        let prologue = stream::iter(layout.prologue(backing.as_ref())).map(Ok);
        let tables = stream::iter(layout.tables())
            .then(move |(table, position)| parts_of(changes.clone(), table, position))
            .try_flatten()
            .try_buffered(CHUNKS_IN_FLIGHT);
        let mut next = 0;
        let place = move |bytes: Vec<u8>| {
            let offset = next;
            next += bytes.len() as u64;
            (offset, bytes)
        };
        let data = prologue.chain(tables).map_ok(place).boxed();
        Ok(Self { size_bytes: layout.file_bytes(), data })
    }
}

/// Returns the L2 tables that the file needs.
async fn count_clusters(changes: &Changes) -> Result<Vec<Table>> {
    let (mut tables, mut from) = (Vec::new(), 0);
    while let Some(extent) = changes.diff_from(from).next().await? {
        let index = extent.start * PAGE_BYTES / TABLE_BYTES;
        let clusters = classify(changes, index).await?;
        let data_clusters = clusters.iter().filter(|it| **it == Cluster::Data).count() as u64;
        tables.push(Table { index, data_clusters });
        from = (index + 1) * TABLE_BYTES;
    }
    Ok(tables)
}

/// Says what the L2 table with this `index` has for each of its clusters.
async fn classify(changes: &Changes, index: u64) -> Result<Vec<Cluster>> {
    let start = index * TABLE_BYTES;
    let mut clusters = vec![Cluster::Unchanged; TABLE_ENTRIES as usize];
    let mut diff = changes.diff_from(start).until((start + TABLE_BYTES) / PAGE_BYTES);
    while let Some(range) = diff.next_range().await? {
        for number in range.bytes.start / CLUSTER_BYTES..range.bytes.end.div_ceil(CLUSTER_BYTES) {
            let whole = bytes_of(changes, number..number + 1);
            let is_covered = range.bytes.start <= whole.start && whole.end <= range.bytes.end;
            clusters[(number % TABLE_ENTRIES) as usize] =
                if range.is_zero && is_covered { Cluster::Zeros } else { Cluster::Data };
        }
    }
    Ok(clusters)
}

/// The disk may end within its last cluster.
fn bytes_of(changes: &Changes, clusters: Range<u64>) -> Range<u64> {
    clusters.start * CLUSTER_BYTES..(clusters.end * CLUSTER_BYTES).min(changes.size_bytes())
}

/// Returns an L2 table and its data clusters.
async fn parts_of(
    changes: Arc<Changes>,
    table: Table,
    position: u64,
) -> Result<stream::Iter<std::vec::IntoIter<Result<Part>>>> {
    let clusters = classify(&changes, table.index).await?;
    let mut parts = vec![Ok(ready(Ok::<_, Error>(encode_l2_table(&clusters, position))).boxed())];
    // A run stays within one chunk, so that no two parts download the same object.
    let runs = clusters.chunks(CHUNK_CLUSTERS).flat_map(|chunk| chunk.chunk_by(|a, b| a == b));
    let (mut number, mut batch, mut batched) = (table.index * TABLE_ENTRIES, Vec::new(), 0);
    for run in runs {
        if run[0] == Cluster::Data {
            if batched + run.len() > CHUNK_CLUSTERS {
                parts.push(Ok(read_runs(changes.clone(), std::mem::take(&mut batch)).boxed()));
                batched = 0;
            }
            batch.push(number..number + run.len() as u64);
            batched += run.len();
        }
        number += run.len() as u64;
    }
    if !batch.is_empty() {
        parts.push(Ok(read_runs(changes, batch).boxed()));
    }
    Ok(stream::iter(parts))
}

/// Returns these runs of clusters, back to back.
async fn read_runs(changes: Arc<Changes>, runs: Vec<Range<u64>>) -> Result<Vec<u8>> {
    let read = |run| read_range(&changes.reader, &changes.target, bytes_of(&changes, run));
    let mut bytes = try_join_all(runs.into_iter().map(read)).await?.concat();
    bytes.resize(bytes.len().next_multiple_of(CLUSTER_BYTES as usize), 0);
    Ok(bytes)
}
