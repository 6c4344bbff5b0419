//! The methods that concern snapshots, of three services.

use super::{Empty, Map, ServiceCapabilities};

service!(Controller {
    CreateSnapshot(CreateSnapshotRequest) -> SnapshotEntry;
    DeleteSnapshot(DeleteSnapshotRequest) -> Empty;
    ListSnapshots(ListSnapshotsRequest) -> ListSnapshotsResponse;
    GetSnapshot(GetSnapshotRequest) -> SnapshotEntry;
});

service!(GroupController {
    GroupControllerGetCapabilities(GroupControllerGetCapabilitiesRequest) -> ServiceCapabilities;
    CreateVolumeGroupSnapshot(CreateVolumeGroupSnapshotRequest) -> GroupSnapshotEntry;
    DeleteVolumeGroupSnapshot(DeleteVolumeGroupSnapshotRequest) -> Empty;
    GetVolumeGroupSnapshot(GetVolumeGroupSnapshotRequest) -> GroupSnapshotEntry;
});

service!(SnapshotMetadata {
    GetMetadataAllocated(GetMetadataAllocatedRequest) -> MetadataPage;
    GetMetadataDelta(GetMetadataDeltaRequest) -> MetadataPage;
});

messages! {
    CreateSnapshotRequest {
        #[prost(string, tag = 1)] source_volume_id: String,
        #[prost(string, tag = 2)] name: String,
        #[prost(btree_map = "string, string", tag = 4)] parameters: Map,
    }
    DeleteSnapshotRequest {
        #[prost(string, tag = 1)] snapshot_id: String,
    }
    GetSnapshotRequest {
        #[prost(string, tag = 1)] snapshot_id: String,
    }
    ListSnapshotsRequest {
        #[prost(int32, tag = 1)] max_entries: i32,
        #[prost(string, tag = 2)] starting_token: String,
        #[prost(string, tag = 3)] source_volume_id: String,
        #[prost(string, tag = 4)] snapshot_id: String,
    }
    ListSnapshotsResponse {
        #[prost(message, repeated, tag = 1)] entries: Vec<SnapshotEntry>,
        #[prost(string, tag = 2)] next_token: String,
    }
    /// An entry of a list, or the reply about one snapshot.
    SnapshotEntry {
        #[prost(message, optional, tag = 1)] snapshot: Option<Snapshot>,
    }
    Snapshot {
        #[prost(int64, tag = 1)] size_bytes: i64,
        #[prost(string, tag = 2)] snapshot_id: String,
        #[prost(string, tag = 3)] source_volume_id: String,
        #[prost(message, optional, tag = 4)] creation_time: Option<Timestamp>,
        #[prost(bool, tag = 5)] ready_to_use: bool,
        #[prost(string, tag = 6)] group_snapshot_id: String,
    }
    /// The time since 1970.
    Timestamp {
        #[prost(int64, tag = 1)] seconds: i64,
        #[prost(int32, tag = 2)] nanos: i32,
    }

    GroupControllerGetCapabilitiesRequest {}
    CreateVolumeGroupSnapshotRequest {
        #[prost(string, tag = 1)] name: String,
        #[prost(string, repeated, tag = 2)] source_volume_ids: Vec<String>,
        #[prost(btree_map = "string, string", tag = 4)] parameters: Map,
    }
    DeleteVolumeGroupSnapshotRequest {
        #[prost(string, tag = 1)] group_snapshot_id: String,
        #[prost(string, repeated, tag = 2)] snapshot_ids: Vec<String>,
    }
    GetVolumeGroupSnapshotRequest {
        #[prost(string, tag = 1)] group_snapshot_id: String,
        #[prost(string, repeated, tag = 2)] snapshot_ids: Vec<String>,
    }
    /// The reply about one group snapshot.
    GroupSnapshotEntry {
        #[prost(message, optional, tag = 1)] group_snapshot: Option<VolumeGroupSnapshot>,
    }
    VolumeGroupSnapshot {
        #[prost(string, tag = 1)] group_snapshot_id: String,
        #[prost(message, repeated, tag = 2)] snapshots: Vec<Snapshot>,
        #[prost(message, optional, tag = 3)] creation_time: Option<Timestamp>,
        #[prost(bool, tag = 4)] ready_to_use: bool,
    }

    GetMetadataAllocatedRequest {
        #[prost(string, tag = 1)] snapshot_id: String,
        #[prost(int64, tag = 2)] starting_offset: i64,
        #[prost(int32, tag = 3)] max_results: i32,
    }
    GetMetadataDeltaRequest {
        #[prost(string, tag = 1)] base_snapshot_id: String,
        #[prost(string, tag = 2)] target_snapshot_id: String,
        #[prost(int64, tag = 3)] starting_offset: i64,
        #[prost(int32, tag = 4)] max_results: i32,
    }
    /// One message of either stream of ranges.
    MetadataPage {
        #[prost(int32, tag = 1)] block_metadata_type: i32,
        #[prost(int64, tag = 2)] volume_capacity_bytes: i64,
        #[prost(message, repeated, tag = 3)] block_metadata: Vec<BlockMetadata>,
    }
    BlockMetadata {
        #[prost(int64, tag = 1)] byte_offset: i64,
        #[prost(int64, tag = 2)] size_bytes: i64,
    }
}

/// The `block_metadata_type` of ranges that may differ in length.
pub const VARIABLE_LENGTH: i32 = 2;

pub mod group_controller_can {
    pub const CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT: i32 = 1;
}
