//! The system service: its units, and `systemctl`.

use std::path::{Path, PathBuf};

use mica_api::Result;
use mica_format::Name;
use mica_linux::programs;
use sd_notify::NotifyState;

pub use crate::root::installed::{installed_program, installed_root};
use crate::root::{Root, escape_for_uri, installed};

pub const SERVICE: &str = "mica.service";
pub(super) const TIMERS: [&str; 2] = ["mica-gc.timer", "mica-verify.timer"];
pub(super) const COPY_TIMER: &str = "mica-copy.timer";
pub(super) const UNITS: &str = "/etc/systemd/system";
const RULES: &str = "/etc/udev/rules.d";
pub(super) const UDEV_RULES: &str = include_str!("files/55-mica.rules");

/// Each file of the service, and its template.
const FILES: [(&str, &str, &str); 9] = [
    (UNITS, "mica-mount@.service", include_str!("files/mica-mount@.service")),
    (UNITS, "mica-gc.service", include_str!("files/mica-gc.service")),
    (UNITS, TIMERS[0], include_str!("files/mica-gc.timer")),
    (UNITS, "mica-verify.service", include_str!("files/mica-verify.service")),
    (UNITS, TIMERS[1], include_str!("files/mica-verify.timer")),
    (UNITS, "mica-copy.service", include_str!("files/mica-copy.service")),
    (UNITS, COPY_TIMER, include_str!("files/mica-copy.timer")),
    (RULES, "55-mica.rules", UDEV_RULES),
    (UNITS, SERVICE, include_str!("files/mica.service")),
];

/// They tell Docker and Podman of the volume plugin.
const PLUGIN_FILES: [&str; 2] =
    ["/etc/docker/plugins/mica.spec", "/etc/containers/containers.conf.d/50-mica.conf"];

pub(super) fn paths() -> impl Iterator<Item = PathBuf> {
    FILES
        .into_iter()
        .map(|(folder, name, _)| Path::new(folder).join(name))
        .chain(PLUGIN_FILES.map(PathBuf::from))
}

/// Makes one word of a unit's line, in which no specifier is expanded.
pub(super) fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%"))
}

/// Returns the service's files with their contents. Neither path may hold a control character.
pub(super) fn render(program: &str, root: &str) -> Vec<(PathBuf, String)> {
    let command = format!("{} --root {}", quote(program), quote(root).replace('$', "$$"));
    let fill = |template: &str| {
        let line = |line: &str| match line.split_once("@MICA@") {
            Some((before, after)) => format!("{before}{command}{after}\n"),
            None => format!("{}\n", line.replace("@ROOT@", &quote(root))),
        };
        let comments = installed::comments(root, program);
        let head = "# Written by `mica service setup`, which replaces it.\n";
        format!("{head}{comments}{}", template.lines().map(line).collect::<String>())
    };
    let socket = format!("{root}/mica.sock");
    let podman = format!(
        "[engine]\n# A volume is released only when the store has everything.\nvolume_plugin_timeout = 3600\n\n[engine.volume_plugins]\nmica = {}\n",
        toml::Value::from(&*socket)
    );
    let plugins = [format!("unix://{}\n", escape_for_uri(&socket)), podman];
    paths().zip(FILES.map(|(_, _, template)| fill(template)).into_iter().chain(plugins)).collect()
}

pub fn is_running() -> bool {
    sd_notify::booted().unwrap_or(false)
}

/// Whether the root's daemon is the system service.
pub fn serves(root: &Root) -> bool {
    is_running() && installed_root().is_some_and(|installed| installed == root.path())
}

/// Whether a service manager runs this daemon, and starts it again if it dies.
pub fn is_parent() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

pub(crate) fn report_ready() {
    let _ = sd_notify::notify(&[NotifyState::MainPid(std::process::id()), NotifyState::Ready]);
}

pub async fn systemctl(arguments: &[&str]) -> Result<String> {
    Ok(programs::run("systemctl", arguments).await?)
}

pub async fn is_shutting_down() -> bool {
    let state = ["show", "--property=SystemState", "--value"];
    is_running() && systemctl(&state).await.is_ok_and(|state| state == "stopping")
}

fn mount_unit(name: &Name) -> String {
    format!("mica-mount@{name}.service")
}

/// The unit has to be active, or nothing stops it at shutdown.
pub(crate) async fn enable_mount(name: &Name) -> Result<()> {
    systemctl(&["enable", "--now", "--no-reload", &mount_unit(name)]).await?;
    // The mount has to return even if the power fails right now.
    let wants = std::fs::File::open(Path::new(UNITS).join("multi-user.target.wants"));
    let _ = wants.and_then(|folder| folder.sync_all());
    Ok(())
}

/// Failures are ignored. A unit that stays enabled finds no mount record, and does nothing.
pub(crate) async fn disable_mount(name: &Name, stop: bool) {
    let unit = mount_unit(name);
    let _ = systemctl(&["disable", "--no-reload", &unit]).await;
    if stop {
        let _ = (systemctl(&["stop", &unit]).await, systemctl(&["reset-failed", &unit]).await);
    }
}
