//! What the timer that copies the store is given. That lives in drop-in files of its units, which a
//! later setup leaves alone unless it is told otherwise.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mica_api::{ErrorKind, Result};

use super::systemd::{UNITS, quote};

const DROP_INS: [&str; 2] =
    ["mica-copy.service.d/destination.conf", "mica-copy.timer.d/interval.conf"];

#[derive(Clone, Debug, Default)]
pub struct CopyTimer {
    pub url: String,
    /// The pause between the end of one copy and the start of the next.
    pub interval: Duration,
    /// Both paths are absolute.
    pub config: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub plain: bool,
    pub history: bool,
    pub delete: bool,
}

pub(super) fn paths() -> impl Iterator<Item = PathBuf> {
    DROP_INS.into_iter().map(|name| Path::new(UNITS).join(name))
}

impl CopyTimer {
    /// Checks that only root can change the files. Whoever can change the config could send every
    /// disk elsewhere, or have the service run a program.
    pub fn check_files(&self) -> Result<()> {
        let is_roots =
            |path: &Path| path.metadata().is_ok_and(|it| it.uid() == 0 && it.mode() & 0o022 == 0);
        let is_safe = |path: &&PathBuf| {
            path.ancestors().all(is_roots)
                && path.canonicalize().is_ok_and(|real| real.ancestors().all(is_roots))
        };
        match self.config.iter().chain(&self.key_file).find(|path| !is_safe(path)) {
            Some(path) => Err(ErrorKind::Usage.error(format!(
                "the timer cannot use {}, which others than root can change. Move it to /etc/mica.",
                path.display()
            ))),
            None => Ok(()),
        }
    }

    /// Returns the drop-in files with their contents.
    pub(super) fn render(&self) -> Result<Vec<(PathBuf, String)>> {
        let switches =
            [("--to-plain", self.plain), ("--history", self.history), ("--delete", self.delete)];
        let flags: Vec<_> =
            switches.into_iter().filter(|(_, is_on)| *is_on).map(|it| it.0).collect();
        let variables = [
            ("MICA_COPY_URL", Some(self.url.as_ref())),
            ("MICA_COPY_FLAGS", Some(flags.join(" ").as_ref())),
            ("MICA_TO_CONFIG", self.config.as_deref()),
            ("MICA_TO_KEY_FILE", self.key_file.as_deref()),
        ]
        .map(|(name, value): (_, Option<&Path>)| value.map(|it| assignment(name, it)));
        let environment = variables.into_iter().flatten().collect::<Result<String>>()?;
        let interval = format!("[Timer]\nOnUnitInactiveSec={}s\n", self.interval.as_secs().max(1));
        Ok(paths().zip([format!("[Service]\n{environment}"), interval]).collect())
    }
}

fn assignment(name: &str, value: &Path) -> Result<String> {
    match value.to_str().filter(|text| !text.contains(char::is_control)) {
        Some(text) => Ok(format!("Environment={}\n", quote(&format!("{name}={text}")))),
        None => Err(ErrorKind::Usage.error(format!("a unit cannot name {value:?}. Rename it."))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_urls_stay_text_in_the_units() {
        let mut timer = CopyTimer {
            url: "file:///a b/100%25 $x".into(),
            interval: Duration::from_secs(900),
            config: Some("/etc/\"q\".toml".into()),
            history: true,
            ..CopyTimer::default()
        };
        let files = timer.render().unwrap();
        let expected = r#"[Service]
Environment="MICA_COPY_URL=file:///a b/100%%25 $x"
Environment="MICA_COPY_FLAGS=--history"
Environment="MICA_TO_CONFIG=/etc/\"q\".toml"
"#;
        assert_eq!([&files[0].1, &files[1].1], [expected, "[Timer]\nOnUnitInactiveSec=900s\n"]);
        timer.key_file = Some("/k\nExecStart=/bin/sh".into());
        assert!(timer.render().is_err());
    }

    #[test]
    fn file_below_a_folder_that_anyone_can_write_is_refused() {
        let file = tempfile::NamedTempFile::new_in("/tmp").unwrap();
        let with = |path: &Path| CopyTimer { config: Some(path.into()), ..CopyTimer::default() };
        assert!(with(file.path()).check_files().is_err());
        assert!(with("/etc/passwd".as_ref()).check_files().is_ok());
    }
}
