//! The stream of what happens to the node's disks.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::body::Body;
use mica_api::types::{Event, EventKind, MirrorState, time};
use mica_engine::{Condition, DiskStatus, Event as EngineEvent, MoveEvent, SnapshotEvent};
use mica_format::{Name, Space};
use tokio::sync::mpsc;

use super::call::Call;
use super::streams::lines;
use crate::copies::CopyEvent;
use crate::reports::{last_error, mirror_of};

/// The statuses are polled, because a disk falls behind merely as time passes, without an event.
const POLL: Duration = Duration::from_millis(250);

/// Each method returns `None` when the stream has to end.
struct Listener {
    call: Call,
    sender: mpsc::Sender<Event>,
    is_initial: bool,
    /// The last event that was sent for each disk that is behind, fenced or failed.
    troubles: BTreeMap<Name, EventKind>,
    /// The last event that was sent about each disk's mirror, with the mirror's node.
    mirrors: BTreeMap<Name, (EventKind, Option<String>)>,
}

/// The stream ends with the daemon, or when its reader is so slow that events would be lost.
pub fn stream(call: Call) -> Body {
    let (sender, events) = mpsc::channel(16);
    tokio::spawn(async move {
        let (server, gone) = (call.server.clone(), sender.clone());
        tokio::select! {
            _ = Listener { call, sender, is_initial: true, troubles: BTreeMap::new(), mirrors: BTreeMap::new() }.listen() => {}
            () = gone.closed() => {}
            _ = server.control.is_ending.wait() => {}
        }
    });
    lines(events)
}

impl Listener {
    async fn listen(mut self) -> Option<()> {
        let mut events = self.call.storage.engine().await.listen();
        let mut snapshots = self.call.storage.engine().await.snapshots().listen();
        let mut moves = self.call.storage.engine().await.listen_to_moves();
        let mut copies = self.call.copies.listen();
        for status in self.statuses().await {
            self.send(&status.name, EventKind::Attached, None, None).await?;
            self.check(status).await?;
        }
        self.is_initial = false;
        let mut polls = tokio::time::interval(POLL);
        polls.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                // A hand-over comes before the detach that it ends in.
                event = moves.recv() => self.forward_move(event.ok()?).await?,
                event = events.recv() => self.forward(event.ok()?).await?,
                event = snapshots.recv() => self.forward_snapshot(event.ok()?).await?,
                event = copies.recv() => self.forward_copy(event.ok()?).await?,
                _ = polls.tick() => for status in self.statuses().await {
                    self.check(status).await?;
                },
            }
        }
    }

    async fn statuses(&self) -> Vec<DiskStatus> {
        self.call.storage.engine().await.statuses()
    }

    async fn forward(&mut self, (name, event): (Name, EngineEvent)) -> Option<()> {
        let (kind, point) = match event {
            EngineEvent::Attached => (EventKind::Attached, None),
            EngineEvent::Committed(point) => (EventKind::Committed, point.map(|it| it.to_string())),
            EngineEvent::Fenced => {
                let engine = self.call.storage.engine().await;
                let disk = engine.disk(&name).ok().flatten();
                let error =
                    disk.and_then(|it| last_error(&engine, &it.status(), self.call.audience));
                drop(engine);
                return self.set_trouble(&name, Some(EventKind::Fenced), error).await;
            }
            EngineEvent::Detached => {
                self.troubles.remove(&name);
                self.mirrors.remove(&name);
                (EventKind::Detached, None)
            }
        };
        self.send(&name, kind, point, None).await
    }

    async fn forward_move(&self, (name, event): (Name, MoveEvent)) -> Option<()> {
        let kind = match event {
            MoveEvent::InSync => EventKind::MoveInSync,
            MoveEvent::CalledOff => EventKind::MoveCalledOff,
            MoveEvent::HandedOver => EventKind::HandedOver,
            MoveEvent::Arrived => EventKind::Arrived,
        };
        self.send(&name, kind, None, None).await
    }

    async fn forward_snapshot(
        &self,
        SnapshotEvent { disk, snapshot, error }: SnapshotEvent,
    ) -> Option<()> {
        let kind =
            if error.is_none() { EventKind::SnapshotSaved } else { EventKind::SnapshotFailed };
        let snapshot = Some(snapshot.to_string());
        self.sender.send(Event { snapshot, error, ..self.event(&disk, kind) }).await.ok()
    }

    /// The event for a snapshot has an empty `disk`.
    async fn forward_copy(&self, CopyEvent { subject, outcome }: CopyEvent) -> Option<()> {
        let kind = if outcome.is_ok() { EventKind::Copied } else { EventKind::CopyFailed };
        let mut event = self.event(&subject.name, kind);
        if subject.space == Space::Snapshot {
            event.snapshot = Some(std::mem::take(&mut event.disk));
        }
        match outcome {
            Ok(point) => event.point = Some(point.to_string()),
            Err(failure) => event.error = Some(failure.message(self.call.audience).into()),
        }
        self.sender.send(event).await.ok()
    }

    async fn check(&mut self, status: DiskStatus) -> Option<()> {
        let engine = self.call.storage.engine().await;
        let disk = engine.disk(&status.name).ok().flatten();
        let is_moving = disk.as_ref().and_then(|it| it.moves()).is_some_and(|it| it.is_outgoing());
        let is_leaving = disk.is_none_or(|disk| disk.check_running().is_err());
        let error = last_error(&engine, &status, self.call.audience);
        let mirror = mirror_of(&engine, &status.name);
        drop(engine);
        match mirror.map(|it| (it.state, it.node)) {
            Some((MirrorState::InSync, node)) => {
                self.set_mirror(&status.name, EventKind::MirrorInSync, node, None).await?
            }
            Some((MirrorState::None, _)) => {
                self.set_mirror(&status.name, EventKind::MirrorLost, None, error.clone()).await?
            }
            Some((MirrorState::CatchingUp, _)) => {}
            None => _ = self.mirrors.remove(&status.name),
        }
        let trouble = match status.condition {
            Condition::Attached => None,
            // A detach that has only its last record to send is not worth an event.
            Condition::Behind if is_leaving && (status.unsaved_bytes == 0 || is_moving) => {
                return Some(());
            }
            Condition::Behind => Some(EventKind::Behind),
            Condition::Fenced => Some(EventKind::Fenced),
            Condition::Failed => Some(EventKind::Failed),
        };
        self.set_trouble(&status.name, trouble, error).await
    }

    /// Sends an event if the disk has lost its mirror, or has a new one.
    async fn set_mirror(
        &mut self,
        name: &Name,
        event: EventKind,
        node: Option<String>,
        error: Option<String>,
    ) -> Option<()> {
        let now = (event, node);
        if self.mirrors.insert(name.clone(), now.clone()) == Some(now) {
            return Some(());
        }
        self.send(name, event, None, error).await
    }

    /// Sends an event if the disk's trouble has changed.
    async fn set_trouble(
        &mut self,
        name: &Name,
        trouble: Option<EventKind>,
        error: Option<String>,
    ) -> Option<()> {
        let before = match trouble {
            Some(trouble) => self.troubles.insert(name.clone(), trouble),
            None => self.troubles.remove(name),
        };
        match trouble {
            _ if before == trouble => Some(()),
            Some(trouble) => self.send(name, trouble, None, error).await,
            None => self.send(name, EventKind::CaughtUp, None, None).await,
        }
    }

    async fn send(
        &self,
        name: &Name,
        event: EventKind,
        point: Option<String>,
        error: Option<String>,
    ) -> Option<()> {
        self.sender.send(Event { point, error, ..self.event(name, event) }).await.ok()
    }

    fn event(&self, name: &Name, event: EventKind) -> Event {
        let (disk, time, initial) =
            (name.to_string(), time(self.call.host.wall_ms()), self.is_initial);
        Event { event, disk, time, initial, point: None, snapshot: None, error: None }
    }
}
