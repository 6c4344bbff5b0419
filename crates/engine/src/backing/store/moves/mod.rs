//! Moving a disk between two live nodes. `docs/design/moves.md` states the protocol.
//!
//! | On the owner | On the incoming node |
//! |---|---|
//! | `outgoing`: beginning, watching and calling off | `request`: asking for the disk; `incoming`: waiting for it |
//! | `connection`: serving forwarded requests | `forwarder`: forwarding its guest's requests |
//! | `departure`: the hand-over | `arrival`: the hand-over, and a failover in its place |

mod arrival;
mod connection;
mod departure;
mod forwarder;
mod incoming;
mod outgoing;
mod request;
mod status;

use std::time::Duration;

pub use departure::{Departure, HandedOver};
pub use forwarder::Forwarder;
pub use incoming::Incoming;
use mica_format::moves::{MoveRequest, Step};
use mica_format::peer::{Reply, Request};
use mica_format::{Id, Name};
pub use outgoing::{Caller, Outgoing};
pub use request::begin_incoming;
pub use status::{MoveDirection, MoveError, MoveState, MoveStatus};

use crate::peers::{Channel, PATIENCE, PeerError, Peers};

/// Each end of the forwarding connection sends something this often.
const HEARTBEAT: Duration = Duration::from_millis(500);
/// It gives the connection up after this long without a message.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// A command waits this long for the other node of a move.
const NODE_PATIENCE: Duration = Duration::from_secs(10);

fn request(disk: &Name, id: Id, step: Step) -> Request {
    Request::Move(MoveRequest { disk: disk.clone(), id, step })
}

/// Sends a step of the move `id` to `node`, and returns the first reply.
async fn ask(
    peers: &Peers,
    node: Id,
    (disk, id): (&Name, Id),
    step: Step,
) -> Result<(Reply, Channel), PeerError> {
    peers.open(&peers.with_id(node).await?, request(disk, id, step), 2 * PATIENCE).await
}
