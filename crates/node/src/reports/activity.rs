//! The node's running totals, in the API's terms.

use std::collections::BTreeMap;

use mica_api::types::{
    Activity, DiskActivity, Latency, MirrorState, MoveDirection, MoveState, MoveStatus,
    PeerTraffic, StoreRequests,
};
use mica_engine::stats::{COUNTERS, LATENCY_BOUNDS_US, OPERATIONS};
use mica_engine::{CacheUsage, Condition, Disk, DiskStatus, Engine};
use mica_store::{Tally, VERBS};

pub fn state_name(condition: Condition) -> String {
    let name = match condition {
        Condition::Attached => "attached",
        Condition::Behind => "behind",
        Condition::Fenced => "fenced",
        Condition::Failed => "failed",
    };
    name.into()
}

pub fn mirror_state(state: mica_engine::MirrorState) -> MirrorState {
    match state {
        mica_engine::MirrorState::InSync => MirrorState::InSync,
        mica_engine::MirrorState::CatchingUp => MirrorState::CatchingUp,
        mica_engine::MirrorState::None => MirrorState::None,
    }
}

pub fn move_of(disk: &Disk) -> Option<MoveStatus> {
    let mica_engine::MoveStatus { direction, node, state, .. } = disk.moves()?.status()?;
    let direction = match direction {
        mica_engine::MoveDirection::Outgoing => MoveDirection::Outgoing,
        mica_engine::MoveDirection::Incoming => MoveDirection::Incoming,
    };
    let state = match state {
        mica_engine::MoveState::Waiting => MoveState::Waiting,
        mica_engine::MoveState::CatchingUp => MoveState::CatchingUp,
        mica_engine::MoveState::InSync => MoveState::InSync,
        mica_engine::MoveState::HandingOver => MoveState::HandingOver,
    };
    Some(MoveStatus { direction, node: node.node.to_string(), host: node.host, state })
}

fn by_name<T, const N: usize>(names: [&str; N], values: [T; N]) -> BTreeMap<String, T> {
    names.map(String::from).into_iter().zip(values).collect()
}

/// Makes no request to the store and does not scan the cache, so it is cheap enough to poll.
pub fn activity(engine: &Engine, cache: CacheUsage) -> Activity {
    let ([log_bytes, ephemeral_log_bytes], log_limit) = engine.log_usage();
    let disks: BTreeMap<_, _> =
        engine.disks().into_iter().map(|disk| (disk.name().clone(), disk)).collect();
    let describe = |status: DiskStatus| {
        let disk = disks.get(&status.name);
        let totals = disk.map(|disk| disk.activity()).unwrap_or_default();
        let mut counts = by_name(COUNTERS, totals.counts);
        counts.insert("slowed_writes".into(), disk.map_or(0, |disk| disk.slowed_writes()));
        let latencies =
            totals.timings.map(|it| Latency { buckets: it.buckets.into(), total_ns: it.total_ns });
        let quota = disk.and_then(|disk| disk.quota());
        DiskActivity {
            name: status.name.to_string(),
            state: state_name(status.condition),
            size: status.size_bytes,
            unsaved_bytes: status.unsaved_bytes,
            unsaved_age_ms: status.unsaved_age.as_millis() as u64,
            throttled: totals.throttled,
            counts,
            quota: quota.map(|it| it.limit_bytes),
            quota_used_bytes: quota.and_then(|it| it.used_bytes),
            mirror: disk.and_then(|disk| disk.mirror()).map(|it| mirror_state(it.state)),
            moving: disk.and_then(|disk| move_of(disk)).map(|it| it.state),
            latencies: by_name(OPERATIONS, latencies),
        }
    };
    let requests =
        |it: Tally| StoreRequests { requests: it.requests, errors: it.errors, bytes: it.bytes };
    let mica_engine::PeerTraffic { received_bytes, sent_bytes, failures } = engine.peer_traffic();
    Activity {
        uptime_ms: engine.uptime().as_millis() as u64,
        log_bytes,
        ephemeral_log_bytes,
        log_limit,
        mirrored_log_bytes: engine.replicas().bytes(),
        mirrored_logs: engine.replicas().count(),
        peers: PeerTraffic { received_bytes, sent_bytes, failures },
        copies: Default::default(),
        cache_bytes: cache.used_bytes,
        cache_limit: cache.limit_bytes,
        store: by_name(VERBS, engine.store().tallies().map(requests)),
        latency_bounds_us: LATENCY_BOUNDS_US.into(),
        disks: engine.statuses().into_iter().map(describe).collect(),
    }
}
