//! `top`.

use std::io::{IsTerminal, Read, stdin, stdout};
use std::time::Duration;

use mica_api::Result;
use mica_api::types::{Activity, DiskActivity};
use mica_node::units::format_size;
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use crate::context::Context;
use crate::output::{print, titled};

/// What happened between two readings. Each rate is for one second.
#[derive(Serialize)]
struct View {
    log_bytes: u64,
    log_limit: u64,
    cache_bytes: u64,
    cache_limit: u64,
    upload_rate: f64,
    download_rate: f64,
    store_request_rate: f64,
    /// The busiest comes first.
    disks: Vec<DiskView>,
}

#[derive(Serialize)]
struct DiskView {
    name: String,
    state: String,
    read: Direction,
    write: Direction,
    read_hit_percent: Option<f64>,
    unsaved_bytes: u64,
    unsaved_age_seconds: u64,
}

#[derive(Serialize)]
struct Direction {
    iops: f64,
    byte_rate: f64,
    mean_latency_us: Option<f64>,
}

/// A total that has shrunk was reset, so all of its value is new.
fn growth(before: u64, now: u64) -> f64 {
    now.checked_sub(before).unwrap_or(now) as f64
}

impl View {
    fn between(before: Option<&Activity>, now: &Activity) -> Self {
        let seconds = growth(before.map_or(0, |it| it.uptime_ms), now.uptime_ms).max(1.0) / 1e3;
        let rate = |total: &dyn Fn(&Activity) -> u64| {
            growth(before.map_or(0, total), total(now)) / seconds
        };
        let bytes = |kind| rate(&|it| it.store.get(kind).map_or(0, |it| it.bytes));
        let earlier = |name: &str| before?.disks.iter().find(|it| it.name == name);
        let mut disks: Vec<_> = now
            .disks
            .iter()
            .map(|disk| DiskView::between(earlier(&disk.name), disk, seconds))
            .collect();
        disks.sort_by(|a, b| (b.read.iops + b.write.iops).total_cmp(&(a.read.iops + a.write.iops)));
        Self {
            log_bytes: now.log_bytes,
            log_limit: now.log_limit,
            cache_bytes: now.cache_bytes,
            cache_limit: now.cache_limit,
            upload_rate: bytes("put"),
            download_rate: bytes("get"),
            store_request_rate: rate(&|it| it.store.values().map(|it| it.requests).sum()),
            disks,
        }
    }

    fn text(&self) -> String {
        let size = |bytes: f64| format_size(bytes as u64);
        let direction = |it: &Direction| {
            let latency = it.mean_latency_us.map_or("-".into(), |us| format!("{:.2}", us / 1e3));
            [format!("{:.0}", it.iops), size(it.byte_rate), latency]
        };
        let row = |it: &DiskView| {
            let ([reads, read, read_ms], [writes, written, write_ms]) =
                (direction(&it.read), direction(&it.write));
            let hits = it.read_hit_percent.map_or("-".into(), |percent| format!("{percent:.0}%"));
            let (unsaved, age) =
                (format_size(it.unsaved_bytes), format!("{}s", it.unsaved_age_seconds));
            [
                it.name.clone(),
                it.state.clone(),
                reads,
                read,
                read_ms,
                hits,
                writes,
                written,
                write_ms,
                unsaved,
                age,
            ]
        };
        let titles = [
            "DISK", "STATE", "R/S", "READ/S", "R MS", "HITS", "W/S", "WRITE/S", "W MS", "UNSAVED",
            "AGE",
        ];
        let [log, log_limit, cache, cache_limit] =
            [self.log_bytes, self.log_limit, self.cache_bytes, self.cache_limit].map(format_size);
        format!(
            "Log {log} of {log_limit}, cache {cache} of {cache_limit}\nStore: {}/s up, {}/s down, {:.1} requests/s\n\n{}",
            size(self.upload_rate),
            size(self.download_rate),
            self.store_request_rate,
            titled(titles, self.disks.iter().map(row).collect(), "No disk is attached.")
        )
    }
}

impl DiskView {
    fn between(before: Option<&DiskActivity>, now: &DiskActivity, seconds: f64) -> Self {
        let grown =
            |total: &dyn Fn(&DiskActivity) -> u64| growth(before.map_or(0, total), total(now));
        let requests =
            |op: &str| grown(&|it| it.latencies.get(op).map_or(0, |it| it.buckets.iter().sum()));
        let each = |amount: f64, op: &str| Some(amount / requests(op)).filter(|it| it.is_finite());
        let direction = |op: &str, bytes: &str| Direction {
            iops: requests(op) / seconds,
            byte_rate: grown(&|it| it.count(bytes)) / seconds,
            mean_latency_us: each(
                grown(&|it| it.latencies.get(op).map_or(0, |it| it.total_ns)) / 1e3,
                op,
            ),
        };
        Self {
            name: now.name.clone(),
            state: now.state.clone(),
            read: direction("read", "client_read_bytes"),
            write: direction("write", "client_written_bytes"),
            read_hit_percent: each(100.0 * grown(&|it| it.count("read_hits")), "read")
                .map(|it| it.min(100.0)),
            unsaved_bytes: now.unsaved_bytes,
            unsaved_age_seconds: now.unsaved_age_ms / 1000,
        }
    }
}

/// The terminal's alternate screen, with unbuffered input. Dropping it restores the terminal.
struct Screen(Option<Termios>);

impl Screen {
    fn enter() -> Result<Self> {
        let screen = Self(termios::tcgetattr(stdin()).ok());
        if let Some(mut keys) = screen.0.clone() {
            keys.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &keys);
        }
        print(b"\x1b[?1049h\x1b[?25l\n").map(|()| screen)
    }

    fn draw(&self, text: &str) -> Result<()> {
        let size = termios::tcgetwinsize(stdout()).ok().filter(|it| it.ws_row > 0 && it.ws_col > 0);
        let (rows, columns) = size.map_or((24, 120), |it| (it.ws_row.into(), it.ws_col.into()));
        let lines: String =
            text.lines().take(rows - 1).map(|line| format!("{line:.columns$}\x1b[K\n")).collect();
        print(format!("\x1b[H{lines}\x1b[J").as_bytes())
            .map(|()| _ = std::io::Write::flush(&mut stdout()))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.0
            .iter()
            .for_each(|keys| _ = termios::tcsetattr(stdin(), OptionalActions::Flush, keys));
        let _ = print(b"\x1b[?25h\x1b[?1049l");
    }
}

/// Returns when q is pressed, or on a signal that would otherwise leave the terminal unrestored.
async fn until_quit() {
    let (pressed, quit) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        let is_quit = stdin().lock().bytes().map_while(|key| key.ok()).any(|key| key == b'q');
        is_quit.then(|| pressed.send(()))
    });
    let [Ok(mut interrupt), Ok(mut terminate)] =
        [SignalKind::interrupt(), SignalKind::terminate()].map(signal)
    else {
        return;
    };
    tokio::select! {
        Ok(()) = quit => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
}

pub async fn run(context: &Context, interval: Duration, count: Option<u64>) -> Result<()> {
    let client = context.daemon().await?;
    let mut before: Activity = client.get("activity").await?;
    if count.is_some() || context.output.json || !stdout().is_terminal() {
        for _ in 0..count.unwrap_or(1) {
            tokio::time::sleep(interval).await;
            let now = client.get("activity").await?;
            context.output.print(&View::between(Some(&before), &now), |view| view.text() + "\n")?;
            before = now;
        }
        return Ok(());
    }
    let screen = Screen::enter()?;
    let watch = async {
        screen.draw(&View::between(Some(&before), &before).text())?;
        loop {
            tokio::time::sleep(interval).await;
            match client.get::<Activity>("activity").await {
                Ok(now) => {
                    // After a restart, every total starts from zero.
                    screen.draw(
                        &View::between(
                            Some(&before).filter(|it| it.uptime_ms < now.uptime_ms),
                            &now,
                        )
                        .text(),
                    )?;
                    before = now;
                }
                Err(_) => screen.draw("The daemon does not answer. Waiting for it; q quits.")?,
            }
        }
    };
    tokio::select! {
        failed = watch => failed,
        () = until_quit() => Ok(()),
    }
}
