//! The paths under which release 1 exported what now lives in `mica-api` and `mica-bucket`.

mod wire;

pub use mica_api::types::Filesystem;
pub use mica_api::{Error, ErrorKind, Name, Result};

pub mod access {
    pub use mica_bucket::{Cloud, Location, Options, read_key_file};
}

pub mod api {
    pub use mica_api::image;

    pub mod activity {
        pub use mica_api::types::{Latency, StoreRequests};

        pub use crate::compat::wire::{Activity, DiskActivity};
    }

    pub mod cache {
        pub use mica_api::types::{CacheInfo, Pin, Unpin, Warm, Warmed, Warming};
    }

    pub mod stats {
        pub use mica_api::types::{
            COUNTERS, Class, ClassFigures, Figures, MAX_RULES_BYTES, Rules, Stats,
        };
    }

    pub mod types {
        pub use mica_api::types::*;

        pub use crate::compat::wire::{
            Attach, Attached, Collected, Committed, CreateDisk, CreateSnapshot, DiskStatus,
            Drained, Filter, ImportOptions, Info, Mount, Mounted, Rollback, Status, Unmounted,
        };

        pub type UseStore = mica_api::types::UseStore<mica_bucket::Options>;
    }
}
