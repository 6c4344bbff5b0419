//! What the driver says about itself.

use crate::daemon::{Daemon, Socket};
use crate::spec::*;

pub const DRIVER_NAME: &str = "csi.mica";

pub fn info() -> GetPluginInfoResponse {
    let vendor_version = env!("CARGO_PKG_VERSION").into();
    GetPluginInfoResponse { name: DRIVER_NAME.into(), vendor_version, manifest: Map::new() }
}

pub fn capabilities() -> GetPluginCapabilitiesResponse {
    use plugin_can::*;
    let feature = |kind| Some(Feature { kind });
    let services = [CONTROLLER_SERVICE, GROUP_CONTROLLER_SERVICE, SNAPSHOT_METADATA_SERVICE]
        .map(|kind| PluginCapability { service: feature(kind), volume_expansion: None });
    let expansion = PluginCapability { service: None, volume_expansion: feature(EXPAND_ONLINE) };
    GetPluginCapabilitiesResponse { capabilities: [&services[..], &[expansion]].concat() }
}

/// The driver is ready while its daemon answers. The store is not asked, since restarting the
/// driver would not help with that.
pub async fn probe(socket: Socket) -> ProbeResponse {
    let connected = Daemon::connect(socket).await;
    let connected = connected.inspect_err(|status| tracing::warn!("{}", status.message()));
    ProbeResponse { ready: Some(connected.is_ok()) }
}
