//! Sending the records of one cut.

use futures::future::join_all;
use mica_store::{Commit, PreparedCommit};

use crate::Result;
use crate::backing::store::committer::{Committer, Sent};
use crate::backing::store::ownership::Ownership;
use crate::local::SaveGuard;

/// Commits each member's record. No record is sent until all are saved, and no member goes on until all
/// are sent. The caller releases the logs.
pub async fn commit_together(
    members: &[&Ownership],
    prepared: &[PreparedCommit],
    guard: &SaveGuard<'_>,
) -> Vec<Result<Commit>> {
    let sent = match save_and_send(members, prepared, guard).await {
        Ok(sent) => sent,
        Err(error) => return members.iter().map(|_| Err(error.clone())).collect(),
    };
    let mut commits = Vec::new();
    for (member, sent) in members.iter().zip(sent) {
        commits.push(Committer::new(&member.local, member, guard).record(sent).await);
    }
    commits
}

async fn save_and_send(
    members: &[&Ownership],
    prepared: &[PreparedCommit],
    guard: &SaveGuard<'_>,
) -> Result<Vec<Sent>> {
    let committers: Vec<_> =
        members.iter().map(|it| Committer::new(&it.local, it, guard)).collect();
    let pairs = || committers.iter().zip(prepared);
    let saving: Vec<_> = pairs().map(|(it, record)| it.save(record.clone())).collect();
    if let Err(error) = join_all(saving).await.into_iter().collect::<Result<()>>() {
        // Only a restart can tell which of the states have the cut.
        for member in members {
            member.local.log.fail(format!("a commit of its group could not be saved ({error})"));
        }
        return Err(error);
    }
    let sending: Vec<_> = pairs().map(|(it, record)| it.send(record)).collect();
    let sent = join_all(sending).await;
    for (member, sent) in members.iter().zip(&sent) {
        if let Err(error) = sent {
            let _ = member.record_failure(Err(error.clone())).await;
        }
    }
    sent.into_iter().collect()
}
