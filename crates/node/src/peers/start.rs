//! Giving the engine its network: the node's port, its key, and the address that it registers.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use mica_api::types::PeerSettings;
use mica_api::{Error, ErrorKind, Result};
use mica_engine::PeerOptions;
use mica_format::record::Holder;
use mica_peer::{Identity, TlsNetwork};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use crate::root::{Root, RootLock, read_json, write_private};

/// The file `peer-key`. The key never leaves it.
#[derive(Serialize, Deserialize)]
struct KeyFile {
    /// A copy of the root is another node, and so makes another key.
    node: String,
    /// This is in PKCS #8.
    private_key: Vec<u8>,
}

pub async fn listen(address: SocketAddr) -> Result<TcpListener> {
    crate::ports::bind(address).await.map_err(|cause| {
        ErrorKind::Refused.error(format!(
            "cannot listen for peers on {address}: {cause}. Give --peer-listen another address."
        ))
    })
}

/// Returns `None` for a node that has no peers.
pub fn options(
    root: &Root,
    _: &RootLock,
    holder: &Holder,
    settings: PeerSettings,
    listener: Option<TcpListener>,
) -> Result<Option<PeerOptions>> {
    let Some(wanted) = settings.listen else { return Ok(None) };
    let bound = listener.as_ref().and_then(|it| it.local_addr().ok()).unwrap_or(wanted);
    let address = settings.address.unwrap_or_else(|| match bound.ip().is_unspecified() {
        true => format!("{}:{}", holder.host, bound.port()),
        false => bound.to_string(),
    });
    let identity = identity(&root.path().join("peer-key"), holder.node.to_string())?;
    Ok(Some(PeerOptions {
        network: Arc::new(TlsNetwork::new(identity, listener)),
        address,
        zone: settings.zone,
    }))
}

/// A damaged key is simply replaced, since the node then registers the new one.
fn identity(path: &Path, node: String) -> Result<Identity> {
    let stored = read_json::<KeyFile>(path).ok().flatten().filter(|file| file.node == node);
    if let Some(identity) = stored.and_then(|file| Identity::new(file.private_key).ok()) {
        return Ok(identity);
    }
    let create = || {
        let file = KeyFile { node, private_key: Identity::generate_key()? };
        write_private(path, &serde_json::to_vec(&file)?)?;
        Identity::new(file.private_key)
    };
    create().map_err(Error::file("write", path))
}
