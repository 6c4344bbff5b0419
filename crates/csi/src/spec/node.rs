//! The node service.

use super::{CapacityRange, Empty, Map, ServiceCapabilities, VolumeCapability, VolumeCondition};

service!(Node {
    NodeGetCapabilities(NodeGetCapabilitiesRequest) -> ServiceCapabilities;
    NodeGetInfo(NodeGetInfoRequest) -> NodeGetInfoResponse;
    NodeStageVolume(NodeStageVolumeRequest) -> Empty;
    NodeUnstageVolume(NodeUnstageVolumeRequest) -> Empty;
    NodePublishVolume(NodePublishVolumeRequest) -> Empty;
    NodeUnpublishVolume(NodeUnpublishVolumeRequest) -> Empty;
    NodeGetVolumeStats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse;
    NodeExpandVolume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse;
});

messages! {
    NodeGetCapabilitiesRequest {}
    NodeGetInfoRequest {}
    NodeGetInfoResponse {
        #[prost(string, tag = 1)] node_id: String,
    }

    NodeStageVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(btree_map = "string, string", tag = 2)] publish_context: Map,
        #[prost(string, tag = 3)] staging_target_path: String,
        #[prost(message, optional, tag = 4)] volume_capability: Option<VolumeCapability>,
        #[prost(btree_map = "string, string", tag = 6)] volume_context: Map,
    }
    NodeUnstageVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(string, tag = 2)] staging_target_path: String,
    }

    NodePublishVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(string, tag = 3)] staging_target_path: String,
        #[prost(string, tag = 4)] target_path: String,
        #[prost(message, optional, tag = 5)] volume_capability: Option<VolumeCapability>,
        #[prost(bool, tag = 6)] readonly: bool,
    }
    NodeUnpublishVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(string, tag = 2)] target_path: String,
    }

    NodeGetVolumeStatsRequest {
        #[prost(string, tag = 1)] volume_id: String,
        /// Where the volume is staged or published.
        #[prost(string, tag = 2)] volume_path: String,
    }
    NodeGetVolumeStatsResponse {
        #[prost(message, repeated, tag = 1)] usage: Vec<VolumeUsage>,
        #[prost(message, optional, tag = 2)] volume_condition: Option<VolumeCondition>,
    }
    VolumeUsage {
        #[prost(int64, tag = 1)] available: i64,
        #[prost(int64, tag = 2)] total: i64,
        #[prost(int64, tag = 3)] used: i64,
        #[prost(int32, tag = 4)] unit: i32,
    }

    NodeExpandVolumeRequest {
        #[prost(string, tag = 1)] volume_id: String,
        #[prost(string, tag = 2)] volume_path: String,
        #[prost(message, optional, tag = 3)] capacity_range: Option<CapacityRange>,
    }
    NodeExpandVolumeResponse {
        #[prost(int64, tag = 1)] capacity_bytes: i64,
    }
}

impl VolumeUsage {
    pub const BYTES: i32 = 1;
    pub const INODES: i32 = 2;
}

pub mod node_can {
    pub const STAGE_UNSTAGE_VOLUME: i32 = 1;
    pub const GET_VOLUME_STATS: i32 = 2;
    pub const EXPAND_VOLUME: i32 = 3;
    pub const VOLUME_CONDITION: i32 = 4;
    pub const SINGLE_NODE_MULTI_WRITER: i32 = 5;
    pub const VOLUME_MOUNT_GROUP: i32 = 6;
}
