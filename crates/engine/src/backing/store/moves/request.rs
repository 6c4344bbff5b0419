//! Finding a disk's owner, and asking it to move the disk to this node.

use futures::{StreamExt, stream};
use mica_format::moves::{MovingDisk, Step};
use mica_format::peer::Reply;
use mica_format::record::Holder;
use mica_format::{Id, MAX_DISK_BYTES, Name};
use mica_store::{Head, Origin, Subject};

use super::{MoveError, ask};
use crate::backing::store::StoreCatalog;
use crate::backing::types::{AttachOptions, PendingAttach};
use crate::peers::{PATIENCE, PeerError};
use crate::services::Services;
use crate::state::{IncomingMove, Move, State};

const NODES_AT_ONCE: usize = 32;

/// For a disk that no other node has, this is an ordinary attach.
pub async fn begin_incoming(
    catalog: &StoreCatalog,
    name: &Name,
    options: &AttachOptions,
) -> Result<PendingAttach, MoveError> {
    let (services, subject) = (&*catalog.0, Subject::disk(name));
    let id = services.store.host().new_id();
    let owner = match services.store.summary(&subject).await {
        Err(mica_store::Error::NotFound(_)) if services.peers.own().is_none() => {
            return Err(MoveError::NoPeers(name.clone()));
        }
        Err(mica_store::Error::NotFound(_)) => find_ephemeral(services, name, id).await?,
        summary => summary?.held.map(|(holder, _)| holder),
    };
    let Some(owner) = owner.filter(|it| it.node != services.holder.node) else {
        return Ok(catalog.begin_attach(name, options).await?);
    };
    let blame = |error| MoveError::Owner { name: name.clone(), owner: owner.clone(), error };
    let disk =
        match ask(&services.peers, owner.node, (name, id), Step::Begin).await.map_err(blame)?.0 {
            Reply::Moving(disk) if is_valid(&disk) => *disk,
            // It has just detached the disk, or holds the name only for a moment.
            Reply::NoMove => return Ok(catalog.begin_attach(name, options).await?),
            _ => return Err(blame(PeerError::unexpected())),
        };
    let MovingDisk { epoch, log_epoch, commit, contents, description, origin } = disk;
    let head = Head { id: commit, time_ms: contents.created_ms, contents, same_since: commit };
    let moving = Some(Move::Incoming(IncomingMove { id, from: owner, epoch, session: None }));
    let is_ephemeral = epoch.is_none();
    let state = State { description, log_epoch, is_ephemeral, moving, ..State::new(None, head) };
    let Some((space, name, id)) = origin else { return Ok(state.into()) };
    Ok(catalog.pin(state, Origin { subject: Subject { space, name }, id }).await?)
}

fn is_valid(MovingDisk { contents, description, .. }: &MovingDisk) -> bool {
    contents.root.check().is_ok() && description.root.size_bytes <= MAX_DISK_BYTES
}

/// The store knows nothing of an ephemeral disk, so every peer is asked.
async fn find_ephemeral(
    services: &Services,
    name: &Name,
    id: Id,
) -> Result<Option<Holder>, MoveError> {
    let peers = &*services.peers;
    let asking =
        peers.others(Default::default(), PATIENCE).await.into_iter().map(|node| async move {
            let reply = ask(peers, node.node, (name, id), Step::FindEphemeral).await;
            matches!(reply, Ok((Reply::Done, _)))
                .then_some(Holder { node: node.node, host: node.host })
        });
    let answers: Vec<_> =
        stream::iter(asking.collect::<Vec<_>>()).buffered(NODES_AT_ONCE).collect().await;
    let mut owners: Vec<_> = answers.into_iter().flatten().collect();
    match owners.len() {
        count @ 2.. => Err(MoveError::Ambiguous { name: name.clone(), count }),
        _ => Ok(owners.pop()),
    }
}
