//! The stream of what happens to the node's disks.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::body::Body;
use mica_engine::{Condition, DiskStatus, Event as Announced};
use mica_format::Name;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::mpsc;

use super::table::Call;
use super::transfer::lines;
use super::types::time;

/// A disk falls behind by the clock alone, so nothing announces that.
const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Serialize, JsonSchema)]
pub struct Event {
    event: EventKind,
    disk: String,
    time: String,
    /// It tells how things stood when the stream began.
    initial: bool,
    /// Of a commit to the store.
    #[serde(skip_serializing_if = "Option::is_none")]
    point: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum EventKind {
    Attached,
    Committed,
    Behind,
    CaughtUp,
    Fenced,
    Failed,
    Detached,
}

struct Listener {
    call: Call,
    sender: mpsc::Sender<Event>,
    is_initial: bool,
    /// The last that it was told of each disk that is not well.
    troubles: BTreeMap<Name, EventKind>,
}

/// It ends with the daemon, and when the caller has fallen too far behind to be told everything.
pub fn stream(call: Call) -> Body {
    let (sender, events) = mpsc::channel(16);
    tokio::spawn(async move {
        let (service, gone) = (call.service.clone(), sender.clone());
        tokio::select! {
            _ = Listener { call, sender, is_initial: true, troubles: BTreeMap::new() }.listen() => {}
            () = gone.closed() => {}
            _ = service.ending.wait() => {}
        }
    });
    lines(events)
}

impl Listener {
    async fn listen(mut self) -> Option<()> {
        let mut announcements = self.call.engine().await.listen();
        for status in self.statuses().await {
            self.tell(&status.name, EventKind::Attached, None, None).await?;
            self.look_at(status).await?;
        }
        self.is_initial = false;
        let mut looks = tokio::time::interval(LOOK_EVERY);
        looks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                announced = announcements.recv() => self.pass_on(announced.ok()?).await?,
                _ = looks.tick() => for status in self.statuses().await {
                    self.look_at(status).await?;
                },
            }
        }
    }

    async fn statuses(&self) -> Vec<DiskStatus> {
        self.call.engine().await.statuses()
    }

    async fn pass_on(&mut self, (name, announced): (Name, Announced)) -> Option<()> {
        let (kind, point) = match announced {
            Announced::Attached => (EventKind::Attached, None),
            Announced::Committed(point) => (EventKind::Committed, point.map(|it| it.to_string())),
            Announced::Fenced => {
                let disk = self.call.engine().await.disk(&name).ok().flatten();
                return self
                    .note(
                        &name,
                        Some(EventKind::Fenced),
                        disk.and_then(|it| it.status().last_error),
                    )
                    .await;
            }
            Announced::Detached => {
                self.troubles.remove(&name);
                (EventKind::Detached, None)
            }
        };
        self.tell(&name, kind, point, None).await
    }

    async fn look_at(&mut self, status: DiskStatus) -> Option<()> {
        let disk = self.call.engine().await.disk(&status.name).ok().flatten();
        let is_leaving = disk.is_none_or(|disk| disk.check_running().is_err());
        let trouble = match status.condition {
            Condition::Attached => None,
            // That is a detach which has only its last record to send.
            Condition::Behind if is_leaving && status.unsaved_bytes == 0 => return Some(()),
            Condition::Behind => Some(EventKind::Behind),
            Condition::Fenced => Some(EventKind::Fenced),
            Condition::Failed => Some(EventKind::Failed),
        };
        self.note(&status.name, trouble, status.last_error).await
    }

    async fn note(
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
            Some(trouble) => self.tell(name, trouble, None, error).await,
            None => self.tell(name, EventKind::CaughtUp, None, None).await,
        }
    }

    async fn tell(
        &self,
        name: &Name,
        event: EventKind,
        point: Option<String>,
        error: Option<String>,
    ) -> Option<()> {
        let time = time(self.call.devices.host.wall_ms());
        self.sender
            .send(Event {
                event,
                disk: name.to_string(),
                time,
                initial: self.is_initial,
                point,
                error,
            })
            .await
            .ok()
    }
}
