//! Requests that have to wait, for the store, the SSD or room in the log.

use std::sync::Arc;

use mica_block::{Block, Change};

use crate::outbox::Outbox;
use crate::wire::{Command, Request};

/// Replies from the thread that synced, which saves a hop back to the queue.
pub fn flush(block: &dyn Block, outbox: &Arc<Outbox>, request: Request) {
    let (ticket, outbox) = (outbox.defer(request.as_flush(), Arc::default()), outbox.clone());
    block
        .flush(Box::new(move |outcome| outbox.complete(ticket, [request.reply(outcome).to_vec()])));
}

/// Runs the request on tokio. It ends with its connection, so a write that a vanished client left
/// waiting cannot land on top of a later client's.
pub fn start(block: &Arc<dyn Block>, outbox: &Arc<Outbox>, request: Request, payload: &[u8]) {
    let (block, outbox, payload) = (block.clone(), outbox.clone(), Arc::<[u8]>::from(payload));
    let ticket = outbox.defer(request, payload.clone());
    outbox.seat.runtime().clone().spawn(async move {
        let mut closed = outbox.closed.subscribe();
        tokio::select! {
            biased;
            _ = closed.wait_for(|closed| *closed) => {}
            reply = serve(&*block, request, &payload) => outbox.complete(ticket, reply),
        }
    });
}

async fn serve(block: &dyn Block, request: Request, payload: &[u8]) -> Vec<Vec<u8>> {
    let reply = async {
        Ok(match request.command {
            Command::Read => vec![
                request.data_header().to_vec(),
                block.read(request.offset, request.len as usize).await?,
            ],
            Command::BlockStatus => {
                vec![request.spans_reply(&block.spans(request.offset, request.len.into()).await?)]
            }
            _ => {
                block.write(change(&request, payload)).await?;
                if request.wants_flush() {
                    block.flushed().await?;
                }
                vec![request.reply(Ok(())).to_vec()]
            }
        })
    };
    reply.await.unwrap_or_else(|error| vec![request.reply(Err(error)).to_vec()])
}

pub fn change<'a>(request: &Request, payload: &'a [u8]) -> Change<'a> {
    match request.command {
        Command::Write => Change::write(request.offset, payload),
        _ if request.is_trim() => Change::discard(request.offset, request.len.into()),
        _ => Change::zero(request.offset, request.len.into()),
    }
}
