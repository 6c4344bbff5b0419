//! The identity service.

use super::{Feature, Map};

service!(Identity {
    GetPluginInfo(GetPluginInfoRequest) -> GetPluginInfoResponse;
    GetPluginCapabilities(GetPluginCapabilitiesRequest) -> GetPluginCapabilitiesResponse;
    Probe(ProbeRequest) -> ProbeResponse;
});

messages! {
    GetPluginInfoRequest {}
    GetPluginInfoResponse {
        #[prost(string, tag = 1)] name: String,
        #[prost(string, tag = 2)] vendor_version: String,
        #[prost(btree_map = "string, string", tag = 3)] manifest: Map,
    }

    GetPluginCapabilitiesRequest {}
    GetPluginCapabilitiesResponse {
        #[prost(message, repeated, tag = 1)] capabilities: Vec<PluginCapability>,
    }
    /// Exactly one of the fields is set.
    PluginCapability {
        #[prost(message, optional, tag = 1)] service: Option<Feature>,
        #[prost(message, optional, tag = 2)] volume_expansion: Option<Feature>,
    }

    ProbeRequest {}
    ProbeResponse {
        /// prost encodes this as protobuf's `BoolValue`.
        #[prost(message, optional, tag = 1)] ready: Option<bool>,
    }
}

pub mod plugin_can {
    pub const CONTROLLER_SERVICE: i32 = 1;
    pub const GROUP_CONTROLLER_SERVICE: i32 = 3;
    pub const SNAPSHOT_METADATA_SERVICE: i32 = 4;
    /// This one is a kind of `volume_expansion`.
    pub const EXPAND_ONLINE: i32 = 1;
}
