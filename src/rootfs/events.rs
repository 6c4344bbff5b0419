//! A file with a line of JSON for each operation, which many processes append to.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use mica_api::types::time;
use mica_api::{Error, ErrorKind, Result};
use serde::Serialize;

use super::paths::real_path;
use super::report::Report;
use crate::output::warn;

pub struct Events(Option<File>);

#[derive(Serialize)]
struct Event<'a> {
    time: String,
    operation: &'a str,
    ok: bool,
    #[serde(flatten)]
    report: &'a Report,
    error: Option<&'a str>,
}

impl Events {
    /// Opens the file before the operation, so that none goes unrecorded. It must not be one of the
    /// `images`.
    pub fn open(path: Option<&Path>, images: &[&Path]) -> Result<Self> {
        let Some(path) = path else { return Ok(Self(None)) };
        let identity = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino())).ok();
        if images.iter().any(|&image| {
            real_path(image).is_ok_and(|it| real_path(path).ok() == Some(it))
                || identity(path).is_some_and(|it| identity(image) == Some(it))
        }) {
            return Err(ErrorKind::Usage.error(format!(
                "{} is an image. Choose another file for --events.",
                path.display()
            )));
        }
        let file = File::options().create(true).append(true).open(path);
        file.map(|file| Self(Some(file))).map_err(|cause| {
            ErrorKind::Failed.error(format!(
                "cannot append to {}: {cause}. Choose another file for --events.",
                path.display()
            ))
        })
    }

    /// Appends a whole line or nothing. A failure is only a warning, since the operation is done.
    pub fn append(&self, operation: &str, report: &Report, error: Option<&Error>) {
        let Some(mut file) = self.0.as_ref() else { return };
        let now_ms = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let event = Event {
            time: time(now_ms),
            operation,
            ok: error.is_none(),
            report,
            error: error.map(|it| &*it.message),
        };
        let line = serde_json::to_string(&event).unwrap_or_default() + "\n";
        let len_before = file.lock().and_then(|()| file.metadata()).map(|found| found.len());
        if let Err(cause) = file.write_all(line.as_bytes()) {
            let _ = len_before.and_then(|len| file.set_len(len));
            warn(format!("the event was not recorded: {cause}."));
        }
        let _ = file.unlock();
    }
}
