//! Opening a disk's folder, at an attach or after a restart.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use mica_format::Name;
use mica_store::PackNumbers;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, SetOnce, watch};

use super::ledger::{self, Ledger, State};
use super::{Disk, Stop, ahead};
use crate::Error;
use crate::device::fingerprint::RegionData;
use crate::device::{Device, Identity, layout, refusal};
use crate::engine::Shared;
use crate::log::{Home, Log};
use crate::policy::admission::Misses;
use crate::settings::Settings;
use crate::stats::Counters;
use crate::throttle::Throttle;

impl Disk {
    /// Opens the disk in `dir`, which `ledger` and `state` are from. It waits for the SSD.
    pub(crate) fn open(
        node: &Arc<Shared>,
        name: &Name,
        dir: PathBuf,
        ledger: Ledger,
        mut state: State,
    ) -> std::io::Result<Arc<Self>> {
        let host = node.store.host();
        // The clock keeps a root that was restored from a backup from using its numbers again.
        state.run = (state.run + 1).max(host.wall_ms() / 1000);
        // A root that was copied to another machine is another node, and holds no claim.
        state.fenced |=
            state.claim.as_ref().is_some_and(|claim| claim.holder().node != node.holder.node);

        if let Some((_, pin)) = &mut state.pin {
            pin.adopt(node.holder.node, host.random());
        }
        // Whoever asks for an ephemeral disk is in a hurry, and has nothing to lose yet.
        let is_anchored = !state.ephemeral || state.generation > 0;
        if is_anchored {
            ledger.write(&mut state)?;
            ledger::sync_folder(&*node.files, &dir)?;
        } else {
            ledger.write_unsynced(&mut state)?;
        }

        let home = Home {
            dir: dir.clone(),
            files: node.files.clone(),
            host: host.clone(),
            first_budget: if state.ephemeral { &node.ephemeral_budget } else { &node.budget }
                .clone(),
            later_budget: OnceLock::new(),
            disk: state.head.contents.uuid,
            epoch: state.log_epoch,
            is_optional: state.device.is_some(),
            accepts_loss: state.device.as_ref().is_some_and(Identity::accepts_anything),
        };
        let noted_sequence =
            state.noted.as_ref().map_or(0, |noted| noted.record.coverage.log_sequence);
        let stop = if state.is_leaving() {
            Some(Stop::Leaving)
        } else {
            state.fenced.then_some(Stop::Fenced)
        };
        let log = Log::open(home, &state.head, state.covered, noted_sequence)?;
        let device = open_device(node, name, &log, &ledger, &mut state)?;
        let [a, b, c, d, e, f, g, h, ..] = state.head.contents.uuid.0;
        let settings = Settings::of(&state.wanted.settings);
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            owner: device
                .as_ref()
                .map_or(u64::from_le_bytes([a, b, c, d, e, f, g, h]), |it| it.owner),
            device,
            counters: Counters::new(),
            requests: 0.into(),
            streams: Default::default(),
            misses: Mutex::new(Misses::new()),
            flushes: Mutex::new(Some(Vec::new())),
            flush_wanted: Notify::new(),
            name: name.clone(),
            dir,
            node: node.clone(),
            log,
            is_read_only: state.is_read_only(),
            packs: SetOnce::new_with(
                state.claim.as_ref().map(|claim| PackNumbers::new(claim.writer(), state.run)),
            ),
            pin: Mutex::new(state.pin.as_ref().map(|(origin, pin)| {
                Arc::new(node.pins.share(origin, &state.head.contents.root, Some(pin)))
            })),
            size_bytes: state.wanted.root.size_bytes.into(),
            settings: RwLock::new(settings),
            throttle: Throttle::new(settings.limits),
            ledger: Arc::new(Mutex::new(ledger)),
            state: Arc::new(Mutex::new(state)),
            turn: Default::default(),
            turn_waiters: 0.into(),
            turn_wanted: Notify::new(),
            saved: Notify::new(),
            stopped: stop.map_or_else(OnceLock::new, OnceLock::from),
            health: Mutex::default(),
            used: false.into(),
            became_used: Notify::new(),
            gone: watch::Sender::new(false),
            impatience: 0.into(),
            is_anchored: is_anchored.into(),
            ahead: ahead::Ahead::new(),
            boot: OnceLock::new(),
        }))
    }
}

/// Opens the device and notes its fingerprint.
fn open_device(
    node: &Shared,
    name: &Name,
    log: &Log,
    ledger: &Ledger,
    state: &mut State,
) -> std::io::Result<Option<Arc<Device>>> {
    let Some(identity) = &mut state.device else { return Ok(None) };
    let unsaved_bytes = log.unsaved().bytes;
    let is_attached = unsaved_bytes > 0 || !identity.accepts_anything();
    let size_bytes = state.wanted.root.size_bytes;
    let refused = |error| match error {
        Error::Device { name, path, cause, .. } => {
            std::io::Error::other(Error::Device { name, path, cause, unsaved_bytes })
        }
        other => std::io::Error::other(other),
    };
    let device = Device::open(node, name, identity, size_bytes, is_attached).map_err(refused)?;
    let (drive, failed) = (device.drive()?, |cause| refused(refusal(name, &device.path, cause)));
    let read = |identity: &Identity| RegionData::read(&*drive, &identity.regions(size_bytes));
    let mut found = read(identity).map_err(failed)?;
    check_together(node, name, log, identity, &found).map_err(refused)?;
    // What was just read may still be lost to a power cut, if the last process wrote it.
    if let Err(cause) = drive.sync() {
        identity.has_unreported_loss |= is_attached && !identity.read_only;
        return ledger.write(state).and(Err(failed(cause)));
    }
    let volumes = layout::volume_starts(&*drive);
    if volumes != identity.volumes {
        identity.volumes = volumes;
        found = read(identity).map_err(failed)?;
    }
    (identity.fingerprints, identity.node) = (vec![found.fingerprint()], Some(node.holder.node));
    *device.fingerprinted.lock() = identity.regions(size_bytes);
    *device.region_data.lock() = Some(found);
    ledger.write(state).map(|()| Some(device))
}

/// Refuses a device that the log may not lie on any more. Even if nothing is unsaved, a guest may
/// be going on from what it has read, and it may be another device altogether.
fn check_together(
    node: &Shared,
    name: &Name,
    log: &Log,
    identity: &Identity,
    found: &RegionData,
) -> Result<(), Error> {
    let Identity { path, fingerprints: known, .. } = identity;
    let is_copy = identity.node.is_some_and(|last| last != node.holder.node);
    let causes = [
        log.failure().map(str::to_owned),
        (!found.is_among(known))
            .then(|| format!("someone else has written to {path}, or it is another device")),
        is_copy.then(|| {
            format!("this root is a copy, and the original may have written to {path} since")
        }),
    ];
    let causes: Vec<_> = causes.into_iter().flatten().collect();
    if causes.is_empty() || identity.accepts_anything() {
        return Ok(());
    }
    let unsaved_bytes =
        Some(log.unsaved().bytes).filter(|&bytes| bytes > 0 || log.failure().is_some());
    Err(Error::Diverged { name: name.clone(), cause: causes.join("; "), unsaved_bytes })
}
