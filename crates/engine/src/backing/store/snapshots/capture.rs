//! A disk at one instant, as only this node has it.

use std::sync::Arc;

use futures::future::try_join_all;
use mica_format::record::Contents;
use mica_store::{Head, Origin, Pin, Subject};

use crate::backing::types::PendingAttach;
use crate::local::LocalDisk;
use crate::log::{Layer, LayerCut, LayerSegment, Log};
use crate::pins::PinRef;
use crate::state::{LayerState, State};
use crate::{Error, Result};

/// It keeps its layer on the SSD, and its root in the store, for as long as it lives.
#[derive(Clone)]
pub struct Capture {
    /// Their root lies under the layer, and has the size of the whole.
    pub contents: Contents,
    /// An empty root needs none.
    pub pin: Option<PinRef>,
    pub layer: Option<Arc<Layer>>,
    /// What the layer holds.
    pub unsaved_bytes: u64,
}

impl Capture {
    /// The pin as a state stores it.
    pub fn stored_pin(&self) -> Option<(Origin, Pin)> {
        let share = &self.pin.as_ref()?.share;
        Some((share.origin().clone(), share.pin()?))
    }

    pub fn segments(&self) -> Vec<LayerSegment> {
        self.layer.iter().flat_map(|layer| layer.segments.iter().copied()).collect()
    }

    /// Gives these bytes to the `new` contents of an ephemeral disk. This makes no request.
    pub fn fork(self, new: Contents) -> PendingAttach {
        let layer = LayerState { segments: self.segments(), sequence: 1, base: None };
        let layer = Some(layer).filter(|it| !it.segments.is_empty());
        let state = State {
            is_ephemeral: true,
            pin: self.stored_pin(),
            source_layer: layer.as_ref().map(|it| it.segments.clone()),
            layer,
            ..State::without_record(new)
        };
        PendingAttach { capture: Some(self), ..state.into() }
    }
}

/// Returns the disks as they are now, all at one instant. They must be in the order of their names.
/// This makes no request, and waits for no checkpoint.
pub async fn capture(disks: Vec<Arc<LocalDisk>>) -> Result<Vec<Capture>> {
    let Some(services) = disks.first().map(|it| it.services.clone()) else { return Ok(Vec::new()) };
    disks.iter().try_for_each(|it| it.check_running().and_then(|()| it.check_owned()))?;
    let budget = &services.ephemeral_budget;
    // The rest of the limit is left for writes, so that snapshots cannot stall the ephemeral disks.
    let ordinary = disks.iter().filter(|it| !it.lifecycle.is_ephemeral());
    let added: u64 = ordinary.map(|it| it.log.held_bytes()).sum();
    if disks.iter().any(|it| it.log.is_dirty())
        && budget.held_bytes.get() + added > budget.limit_bytes() / 4 * 3
    {
        return Err(Error::Invalid(
            "this node's ephemeral disks and snapshots would take more than three quarters of its log-limit. Delete or persist some of them, or raise the limit.".into(),
        ));
    }
    let cutting = disks.clone();
    let cuts = services.blocking(move || cut(&cutting)).await?;
    let make_durable = |(local, (cut, capture)): (Arc<LocalDisk>, (LayerCut, Capture))| {
        services.blocking(move || {
            let layers = &local.services.layers;
            let layer =
                local.log.make_layer(cut, layers).map_err(Error::file(layers.pool.dir()))?;
            Ok(Capture { layer: Some(layer).filter(|it| !it.segments.is_empty()), ..capture })
        })
    };
    let syncing: Vec<_> = disks.into_iter().zip(cuts).map(make_durable).collect();
    try_join_all(syncing).await
}

/// The captures are still without their layers.
fn cut(disks: &[Arc<LocalDisk>]) -> Result<Vec<(LayerCut, Capture)>> {
    // While a state is locked, no commit is prepared or finished. So the root fits the log, and the
    // next record finds the pin that it has to store first.
    let states: Vec<_> = disks.iter().map(|it| it.state.get()).collect();
    if let Some(index) = states.iter().position(|state| state.is_leaving()) {
        return Err(Error::Leaving(disks[index].name.clone()));
    }
    let cuts = Log::cut_together(&disks.iter().map(|it| &*it.log).collect::<Vec<_>>());
    let describe = |(index, cut): (usize, LayerCut)| {
        let capture = capture_base(&disks[index], &states[index], cut.unsaved_bytes());
        (cut, capture)
    };
    Ok(cuts.into_iter().enumerate().map(describe).collect())
}

fn capture_base(local: &LocalDisk, state: &State, unsaved_bytes: u64) -> Capture {
    let services = &local.services;
    let prepared = state.prepared.clone().and_then(|it| Head::of(it.id, it.record));
    // The log applies to a prepared commit as well, and that may already have replaced the last.
    let base = prepared.filter(|_| !state.is_rolled_back()).unwrap_or_else(|| state.base().clone());
    let mut root = base.contents.root;
    let pin = match (&state.pin, &state.claim) {
        (Some((origin, pin)), _) => {
            Some(services.pins.release_on_drop(services.pins.share(origin, &root, Some(pin))))
        }
        (None, Some(_)) if root.table.is_some() => Some(
            services
                .pins
                .defer(&Origin { subject: Subject::disk(&local.name), id: base.id }, &root),
        ),
        (None, _) => None,
    };
    root.size_bytes = state.description.root.size_bytes;
    let contents = Contents { root, ..state.description.clone() };
    Capture { contents, pin, layer: None, unsaved_bytes }
}
