//! The messages that several services use.

pub type Map = std::collections::BTreeMap<String, String>;

messages! {
    /// Stands for every message that has no field.
    Empty {}

    /// One thing that a service can do. Each service has its own numbers for them.
    Feature {
        #[prost(int32, tag = 1)] kind: i32,
    }
    ServiceCapability {
        #[prost(message, optional, tag = 1)] rpc: Option<Feature>,
    }
    /// The reply to `GetCapabilities` of the controller, the group controller and the node.
    ServiceCapabilities {
        #[prost(message, repeated, tag = 1)] capabilities: Vec<ServiceCapability>,
    }

    /// How a workload wants to use a volume. Exactly one of `block` and `mount` is set.
    VolumeCapability {
        #[prost(message, optional, tag = 1)] block: Option<Empty>,
        #[prost(message, optional, tag = 2)] mount: Option<MountVolume>,
        #[prost(message, optional, tag = 3)] access_mode: Option<AccessMode>,
    }
    MountVolume {
        #[prost(string, tag = 1)] fs_type: String,
        #[prost(string, repeated, tag = 2)] mount_flags: Vec<String>,
        /// Kubernetes sends a pod's `fsGroup` here.
        #[prost(string, tag = 3)] volume_mount_group: String,
    }
    AccessMode {
        #[prost(enumeration = "Mode", tag = 1)] mode: i32,
    }

    /// A bound of 0 is no bound.
    CapacityRange {
        #[prost(int64, tag = 1)] required_bytes: i64,
        #[prost(int64, tag = 2)] limit_bytes: i64,
    }
    VolumeCondition {
        #[prost(bool, tag = 1)] abnormal: bool,
        #[prost(string, tag = 2)] message: String,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Mode {
    Unknown = 0,
    SingleNodeWriter = 1,
    SingleNodeReaderOnly = 2,
    MultiNodeReaderOnly = 3,
    MultiNodeSingleWriter = 4,
    MultiNodeMultiWriter = 5,
    SingleNodeSingleWriter = 6,
    SingleNodeMultiWriter = 7,
}

impl ServiceCapabilities {
    pub fn of(kinds: &[i32]) -> Self {
        let capability = |&kind| ServiceCapability { rpc: Some(Feature { kind }) };
        Self { capabilities: kinds.iter().map(capability).collect() }
    }
}

impl VolumeCapability {
    pub fn filesystem(mode: Mode) -> Self {
        Self { block: None, mount: Some(MountVolume::default()), ..Self::raw_block(mode) }
    }

    pub fn raw_block(mode: Mode) -> Self {
        let access_mode = Some(AccessMode { mode: mode.into() });
        Self { block: Some(Empty {}), mount: None, access_mode }
    }
}

impl VolumeCondition {
    pub fn of(problem: Option<String>) -> Self {
        let abnormal = problem.is_some();
        Self { abnormal, message: problem.unwrap_or("The volume is healthy.".into()) }
    }
}
