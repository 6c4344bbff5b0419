//! The ranges of a snapshot that hold data, or that differ from another snapshot.

use std::num::NonZeroU32;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use mica_api::types::{DiffPage, DiffQuery, DiffRange};
use tonic::Status;

use crate::daemon::Daemon;
use crate::spec::*;
use crate::{Result, names};

/// This many ranges fit well into the 4 MiB that gRPC clients accept in a message.
const MAX_RANGES: u32 = 10_000;

pub type Pages = BoxStream<'static, Result<MetadataPage>>;

pub async fn allocated(daemon: Daemon, request: GetMetadataAllocatedRequest) -> Result<Pages> {
    let target = names::existing("snapshot_id", &request.snapshot_id)?.to_string();
    let query = DiffQuery { target, ..DiffQuery::default() };
    pages(daemon, query, request.starting_offset, request.max_results).await
}

/// A range that has become zeros counts as changed.
pub async fn delta(daemon: Daemon, request: GetMetadataDeltaRequest) -> Result<Pages> {
    let base = names::existing("base_snapshot_id", &request.base_snapshot_id)?.to_string();
    let target = names::existing("target_snapshot_id", &request.target_snapshot_id)?.to_string();
    let query = DiffQuery { target, base: Some(base), ..DiffQuery::default() };
    pages(daemon, query, request.starting_offset, request.max_results).await
}

/// Even without a range there is one page, which tells the caller the snapshot's size.
async fn pages(daemon: Daemon, query: DiffQuery, offset: i64, max_results: i32) -> Result<Pages> {
    let outside = || Status::out_of_range("starting_offset lies outside the snapshot.");
    let limit = match u32::try_from(max_results) {
        Ok(0) => MAX_RANGES,
        Ok(count) => count.min(MAX_RANGES),
        Err(_) => return Err(Status::invalid_argument("max_results cannot be negative.")),
    };
    let offset = u64::try_from(offset).map_err(|_| outside())?;
    let query = DiffQuery { offset, limit: NonZeroU32::new(limit), ..query };
    let pages = stream::try_unfold((daemon, Some(query)), move |(daemon, query)| async move {
        let Some(query) = query else { return Ok(None) };
        let page: DiffPage = daemon.get("diff", &query).await?;
        if query.offset > page.size {
            return Err(outside());
        }
        let version = Some(page.version.clone());
        let next = page.next_offset.map(|offset| DiffQuery { offset, version, ..query });
        Ok(Some((page, (daemon, next))))
    });
    Ok(pages.map_ok(describe).boxed())
}

fn describe(page: DiffPage) -> MetadataPage {
    let range = |it: &DiffRange| BlockMetadata {
        byte_offset: it.offset as i64,
        size_bytes: it.length as i64,
    };
    MetadataPage {
        block_metadata_type: VARIABLE_LENGTH,
        volume_capacity_bytes: page.size as i64,
        block_metadata: page.ranges.iter().map(range).collect(),
    }
}
