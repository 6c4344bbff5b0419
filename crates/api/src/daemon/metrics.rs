//! The node's activity as Prometheus scrapes it.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;

use crate::types::{Activity, Ages, DiskActivity, MirrorState, MoveState, StoreRequests};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const STATES: [&str; 4] = ["attached", "behind", "fenced", "failed"];
/// Pairs each value of the label `result` with the suffix of its counters' names.
const RESULTS: [(&str, &str); 4] = [
    ("hit", "hits"),
    ("partial_miss", "partial_misses"),
    ("full_miss", "full_misses"),
    ("pass_through", "pass_through"),
];

pub fn render(activity: Activity, ages: Ages) -> String {
    let (mut registry, mut rendered) = (Registry::default(), String::new());
    registry.register_collector(Box::new(Scrape { activity, ages }));
    let _ = text::encode(&mut rendered, &registry);
    rendered
}

#[derive(Debug)]
struct Scrape {
    activity: Activity,
    ages: Ages,
}

/// A sample's labels, and its value.
type Sample<'a> = (Vec<(&'a str, &'a str)>, f64);

struct Families<'a, 'e> {
    encoder: DescriptorEncoder<'e>,
    activity: &'a Activity,
}

impl<'a> Families<'a, '_> {
    fn add(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = Sample<'a>>,
    ) -> fmt::Result {
        let mut family = self.encoder.encode_descriptor(name, help, None, kind)?;
        let encode = |metric: &mut MetricEncoder, value: f64| match kind {
            Counter => metric.encode_counter::<NoLabelSet, _, u64>(&(value as u64), None),
            _ if value.fract() == 0.0 => metric.encode_gauge(&(value as i64)),
            _ => metric.encode_gauge(&value),
        };
        samples.into_iter().try_for_each(|(labels, value)| match labels.is_empty() {
            true => encode(&mut family, value),
            false => encode(&mut family.encode_family(&labels)?, value),
        })
    }

    fn of_disks<I: IntoIterator<Item = Sample<'a>>>(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        samples: impl Fn(&'a DiskActivity) -> I,
    ) -> fmt::Result {
        let labelled = |disk: &'a DiskActivity| {
            samples(disk)
                .into_iter()
                .map(|(labels, value)| ([vec![("disk", &*disk.name)], labels].concat(), value))
        };
        self.add(kind, name, help, self.activity.disks.iter().flat_map(labelled))
    }

    fn latencies(&mut self) -> fmt::Result {
        let Activity { disks, latency_bounds_us, .. } = self.activity;
        let help = "How long the guest's requests took in mica.";
        let mut family = self.encoder.encode_descriptor(
            "mica_disk_request_duration_seconds",
            help,
            None,
            Histogram,
        )?;
        for disk in disks {
            for (op, latency) in &disk.latencies {
                let bounds =
                    latency_bounds_us.iter().map(|us| *us as f64 / 1e6).chain([f64::INFINITY]);
                let buckets: Vec<_> = bounds.zip(latency.buckets.iter().copied()).collect();
                let (labels, count) =
                    ([("disk", &*disk.name), ("op", op)], latency.buckets.iter().sum());
                family.encode_family(&labels)?.encode_histogram::<NoLabelSet>(
                    latency.total_ns as f64 / 1e9,
                    count,
                    &buckets,
                    None,
                )?;
            }
        }
        Ok(())
    }

    fn disks(&mut self) -> fmt::Result {
        let one = |value: u64| [(Vec::new(), value as f64)];
        let by_op = |[read, write]: [&'static str; 2]| {
            move |disk: &DiskActivity| {
                [("read", read), ("write", write)]
                    .map(|(op, name)| (vec![("op", op)], disk.count(name) as f64))
            }
        };
        let outcomes = |disk: &DiskActivity, op| {
            RESULTS.map(|(result, name)| {
                (vec![("op", op), ("result", result)], disk.count(&format!("{op}_{name}")) as f64)
            })
        };
        self.of_disks(Gauge, "mica_disk_state", "1 for the state that the disk is in.", |disk| {
            STATES.map(|state| (vec![("state", state)], f64::from(disk.state == state)))
        })?;
        self.of_disks(
            Gauge,
            "mica_disk_mirror_state",
            "1 for the state of a mirrored disk's mirror.",
            |disk| {
                let samples = |now| {
                    MirrorState::ALL.map(|it| (vec![("state", it.name())], f64::from(it == now)))
                };
                disk.mirror.into_iter().flat_map(samples)
            },
        )?;
        self.of_disks(
            Gauge,
            "mica_disk_move_state",
            "1 for the state of a disk's move.",
            |disk| {
                let samples = |now| {
                    MoveState::ALL.map(|it| (vec![("state", it.name())], f64::from(it == now)))
                };
                disk.moving.into_iter().flat_map(samples)
            },
        )?;
        self.of_disks(Gauge, "mica_disk_size_bytes", "The disk's size.", |disk| one(disk.size))?;
        self.of_disks(
            Gauge,
            "mica_disk_quota_bytes",
            "The most that the disk may hold beyond its source.",
            |disk| disk.quota.into_iter().flat_map(one),
        )?;
        self.of_disks(
            Gauge,
            "mica_disk_quota_used_bytes",
            "What counts against the disk's quota.",
            |disk| disk.quota_used_bytes.into_iter().flat_map(one),
        )?;
        self.of_disks(Gauge, "mica_disk_unsaved_bytes", "What the backing lacks.", |disk| {
            one(disk.unsaved_bytes)
        })?;
        self.of_disks(
            Gauge,
            "mica_disk_unsaved_age_seconds",
            "The age of the oldest write that the backing lacks.",
            |disk| [(Vec::new(), disk.unsaved_age_ms as f64 / 1e3)],
        )?;
        self.of_disks(
            Counter,
            "mica_disk_bytes",
            "What the guest has read and written.",
            by_op(["client_read_bytes", "client_written_bytes"]),
        )?;
        self.of_disks(
            Counter,
            "mica_disk_backing_bytes",
            "What came from and went to the backing, before compression.",
            by_op(["backing_read_bytes", "backing_written_bytes"]),
        )?;
        self.of_disks(
            Counter,
            "mica_disk_errors",
            "Requests that failed.",
            by_op(["read_errors", "write_errors"]),
        )?;
        self.of_disks(
            Counter,
            "mica_disk_throttled_requests",
            "Requests that waited for the disk's limits.",
            |disk| one(disk.throttled),
        )?;
        self.of_disks(
            Counter,
            "mica_disk_slowed_writes",
            "Writes that were slowed because they outran the backing.",
            |disk| one(disk.count("slowed_writes")),
        )?;
        self.of_disks(
            Counter,
            "mica_disk_cache_requests",
            "Requests, by what the SSD had of them.",
            |disk| ["read", "write"].into_iter().flat_map(move |op| outcomes(disk, op)),
        )?;
        self.of_disks(
            Gauge,
            "mica_disk_read_hit_ratio",
            "The share of all reads so far that were hits.",
            |disk| {
                let reads = outcomes(disk, "read").map(|(_, count)| count);
                Some((Vec::new(), reads[0] / reads.iter().sum::<f64>()))
                    .filter(|(_, ratio)| ratio.is_finite())
            },
        )?;
        self.latencies()
    }

    fn ages(&mut self, ages: &'a Ages) -> fmt::Result {
        let (store, seconds) = (("store", &*ages.store_id), |ms: u64| ms as f64 / 1e3);
        for (name, help, value) in [
            ("mica_store_info", "1 for the store that the node uses.", Some(1.0)),
            (
                "mica_gc_age_seconds",
                "Since this node last collected garbage.",
                ages.gc_age_ms.map(seconds),
            ),
            (
                "mica_verify_age_seconds",
                "Since this node last verified the whole store.",
                ages.verify_age_ms.map(seconds),
            ),
            (
                "mica_verify_problems",
                "What that verification has found.",
                ages.verify_problems.map(|it| it as f64),
            ),
        ] {
            self.add(Gauge, name, help, value.map(|value| (vec![store], value)))?;
        }
        self.add(
            Gauge,
            "mica_copy_age_seconds",
            "Since this node last finished a copy of the store.",
            ages.copy_ages_ms
                .iter()
                .map(|(url, ms)| (vec![store, ("destination", url.as_str())], seconds(*ms))),
        )?;
        self.add(
            Gauge,
            "mica_disk_snapshot_age_seconds",
            "The age of the disk's newest snapshot in the store.",
            ages.snapshots.iter().map(|it| (vec![("disk", &*it.disk)], seconds(it.age_ms))),
        )?;
        let intervals = ages.snapshots.iter().filter_map(|it| Some((&*it.disk, it.interval_ms?)));
        self.add(
            Gauge,
            "mica_disk_snapshot_interval_seconds",
            "How often the disk is to have a snapshot.",
            intervals.map(|(disk, ms)| (vec![("disk", disk)], seconds(ms))),
        )
    }

    fn copies(&mut self) -> fmt::Result {
        let copies = &self.activity.copies;
        let one = |value: u64| [(Vec::new(), value as f64)];
        let runs = [("ok", copies.succeeded), ("failed", copies.failed)];
        let runs = runs.map(|(result, count)| (vec![("result", result)], count as f64));
        self.add(
            Gauge,
            "mica_copies_running",
            "The copies to other stores that are under way.",
            one(copies.running),
        )?;
        self.add(Counter, "mica_copy_runs", "The copies to other stores that have ended.", runs)?;
        self.add(
            Counter,
            "mica_copy_bytes",
            "What was copied to other stores, before compression.",
            one(copies.bytes),
        )
    }

    fn node(&mut self) -> fmt::Result {
        let node = self.activity;
        for (name, help, value) in [
            ("mica_log_bytes", "What the logs take on the SSD.", node.log_bytes),
            (
                "mica_ephemeral_log_bytes",
                "What the logs of ephemeral disks take.",
                node.ephemeral_log_bytes,
            ),
            ("mica_log_limit_bytes", "The limit for each kind of log.", node.log_limit),
            (
                "mica_mirrored_log_bytes",
                "What the logs of other nodes take.",
                node.mirrored_log_bytes,
            ),
            (
                "mica_mirrored_logs",
                "The logs that this node holds as a mirror.",
                node.mirrored_logs,
            ),
            ("mica_cache_bytes", "What the cache holds.", node.cache_bytes),
            ("mica_cache_limit_bytes", "The most that the cache holds.", node.cache_limit),
        ] {
            self.add(Gauge, name, help, [(Vec::new(), value as f64)])?;
        }
        let bytes = [("received", node.peers.received_bytes), ("sent", node.peers.sent_bytes)];
        self.add(
            Counter,
            "mica_peer_cache_bytes",
            "What came from the caches of other nodes, and went to them.",
            bytes.map(|(direction, bytes)| (vec![("direction", direction)], bytes as f64)),
        )?;
        self.add(
            Counter,
            "mica_peer_cache_failures",
            "Times that a peer was found dead, slow or wrong as a source of data.",
            [(Vec::new(), node.peers.failures as f64)],
        )?;
        let by_kind = |field: fn(&StoreRequests) -> u64| {
            node.store.iter().map(move |(kind, it)| (vec![("kind", &**kind)], field(it) as f64))
        };
        self.add(
            Counter,
            "mica_store_requests",
            "Requests to the store, each attempt counted.",
            by_kind(|it| it.requests),
        )?;
        self.add(
            Counter,
            "mica_store_errors",
            "Requests to the store that failed or were given up.",
            by_kind(|it| it.errors),
        )?;
        self.add(
            Counter,
            "mica_store_bytes",
            "What was sent to the store, and asked of it.",
            by_kind(|it| it.bytes),
        )
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut families = Families { encoder, activity: &self.activity };
        families.disks()?;
        families.copies()?;
        families.node()?;
        families.ages(&self.ages)
    }
}
