//! The controller service, as far as it concerns volumes.

use super::{CapacityRange, Empty, Map, ServiceCapabilities, VolumeCapability, VolumeCondition};

service!(Controller {
    ControllerGetCapabilities(ControllerGetCapabilitiesRequest) -> ServiceCapabilities;
    CreateVolume(CreateVolumeRequest) -> CreateVolumeResponse;
    DeleteVolume(DeleteVolumeRequest) -> Empty;
    ControllerPublishVolume(ControllerPublishVolumeRequest) -> ControllerPublishVolumeResponse;
    ControllerUnpublishVolume(ControllerUnpublishVolumeRequest) -> Empty;
    ValidateVolumeCapabilities(ValidateVolumeCapabilitiesRequest) -> ValidateVolumeCapabilitiesResponse;
    ListVolumes(ListVolumesRequest) -> ListVolumesResponse;
    ControllerGetVolume(ControllerGetVolumeRequest) -> VolumeEntry;
    ControllerExpandVolume(ControllerExpandVolumeRequest) -> ControllerExpandVolumeResponse;
    ControllerModifyVolume(ControllerModifyVolumeRequest) -> Empty;
});

messages! {
    ControllerGetCapabilitiesRequest {}

    CreateVolumeRequest {
        #[prost(string, tag = 1)] name: String,
        #[prost(message, optional, tag = 2)] capacity_range: Option<CapacityRange>,
        #[prost(message, repeated, tag = 3)] volume_capabilities: Vec<VolumeCapability>,
        #[prost(btree_map = "string, string", tag = 4)] parameters: Map,
        #[prost(message, optional, tag = 6)] volume_content_source: Option<VolumeContentSource>,
        #[prost(btree_map = "string, string", tag = 8)] mutable_parameters: Map,
    }
    CreateVolumeResponse {
        #[prost(message, optional, tag = 1)] volume: Option<Volume>,
    }
    /// Exactly one of the fields is set.
    VolumeContentSource {
        #[prost(message, optional, tag = 1)] snapshot: Option<SnapshotSource>,
        #[prost(message, optional, tag = 2)] volume: Option<VolumeSource>,
    }
    SnapshotSource {
        #[prost(string, tag = 1)] snapshot_id: String,
    }
    VolumeSource {
        #[prost(string, tag = 1)] volume_id: String,
    }
    Volume {
        #[prost(int64, tag = 1)] capacity_bytes: i64,
        #[prost(string, tag = 2)] volume_id: String,
        #[prost(btree_map = "string, string", tag = 3)] volume_context: Map,
        #[prost(message, optional, tag = 4)] content_source: Option<VolumeContentSource>,
    }

    DeleteVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
    }

    ControllerPublishVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(string, tag = 2)] node_id: String,
        #[prost(message, optional, tag = 3)] volume_capability: Option<VolumeCapability>,
        #[prost(bool, tag = 4)] readonly: bool,
        #[prost(btree_map = "string, string", tag = 6)] volume_context: Map,
    }
    ControllerPublishVolumeResponse {
        /// The orchestrator passes this on to the node.
        #[prost(btree_map = "string, string", tag = 1)] publish_context: Map,
    }
    ControllerUnpublishVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(string, tag = 2)] node_id: String,
    }

    ValidateVolumeCapabilitiesRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(btree_map = "string, string", tag = 2)] volume_context: Map,
        #[prost(message, repeated, tag = 3)] volume_capabilities: Vec<VolumeCapability>,
        #[prost(btree_map = "string, string", tag = 4)] parameters: Map,
        #[prost(btree_map = "string, string", tag = 6)] mutable_parameters: Map,
    }
    ValidateVolumeCapabilitiesResponse {
        #[prost(message, optional, tag = 1)] confirmed: Option<Confirmed>,
        /// Why nothing is confirmed.
        #[prost(string, tag = 2)] message: String,
    }
    Confirmed {
        #[prost(btree_map = "string, string", tag = 1)] volume_context: Map,
        #[prost(message, repeated, tag = 2)] volume_capabilities: Vec<VolumeCapability>,
        #[prost(btree_map = "string, string", tag = 3)] parameters: Map,
        #[prost(btree_map = "string, string", tag = 4)] mutable_parameters: Map,
    }

    ListVolumesRequest {
        #[prost(int32, tag = 1)] max_entries: i32,
        #[prost(string, tag = 2)] starting_token: String,
    }
    ListVolumesResponse {
        #[prost(message, repeated, tag = 1)] entries: Vec<VolumeEntry>,
        #[prost(string, tag = 2)] next_token: String,
    }
    ControllerGetVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
    }
    /// An entry of a list, or the reply about one volume.
    VolumeEntry {
        #[prost(message, optional, tag = 1)] volume: Option<Volume>,
        #[prost(message, optional, tag = 2)] status: Option<VolumeStatus>,
    }
    VolumeStatus {
        #[prost(message, optional, tag = 2)] volume_condition: Option<VolumeCondition>,
    }

    ControllerExpandVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(message, optional, tag = 2)] capacity_range: Option<CapacityRange>,
    }
    ControllerExpandVolumeResponse {
        #[prost(int64, tag = 1)] capacity_bytes: i64,
        #[prost(bool, tag = 2)] node_expansion_required: bool,
    }

    ControllerModifyVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(btree_map = "string, string", tag = 3)] mutable_parameters: Map,
    }
}

pub mod controller_can {
    pub const CREATE_DELETE_VOLUME: i32 = 1;
    pub const PUBLISH_UNPUBLISH_VOLUME: i32 = 2;
    pub const LIST_VOLUMES: i32 = 3;
    pub const CREATE_DELETE_SNAPSHOT: i32 = 5;
    pub const LIST_SNAPSHOTS: i32 = 6;
    pub const CLONE_VOLUME: i32 = 7;
    pub const EXPAND_VOLUME: i32 = 9;
    pub const VOLUME_CONDITION: i32 = 11;
    pub const GET_VOLUME: i32 = 12;
    pub const SINGLE_NODE_MULTI_WRITER: i32 = 13;
    pub const MODIFY_VOLUME: i32 = 14;
    pub const GET_SNAPSHOT: i32 = 15;
}
