//! The route that copies the store.

use std::sync::Arc;

use mica_api::types::{CopyReport, CopyStore};
use mica_bucket::Options;
use mica_store::Progress;

use super::call::Call;
use crate::failure::Result;
use crate::last_runs::Run;

pub async fn run(call: Call, request: CopyStore<Options>) -> Result<CopyReport> {
    // The daemon would write to any folder, read any file of credentials, run a profile's program
    // and use the machine's role, all on the caller's word.
    call.caller.check_administrator("copy the store")?;
    // A copy may take days, so it holds no lock that a change of the node's store would wait for.
    let engine = call.storage.engine().await;
    let (source, holder) = (engine.store().clone(), engine.holder().clone());
    drop(engine);
    let progress = Arc::<Progress>::default();
    call.meter.count_bytes(progress.clone());
    let is_whole = request.names.is_empty();
    let report = call.copies.run(&source, &holder, request, progress).await?;
    // A copy of some names says nothing of how old the backup of the others is.
    if is_whole && report.is_ok() {
        call.reports.last_runs.record(&source, Run::Copy(report.store.clone())).await;
    }
    Ok(report.worded(call.audience))
}
