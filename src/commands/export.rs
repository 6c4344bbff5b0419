//! `snapshot export`.

use std::path::Path;

use mica_api::client::Client;
use mica_api::image::{self, Piece};
use mica_api::types::{ExportOptions, ImageFormat, Info, has_qcow2_name};
use mica_api::{ErrorKind, Result};
use reqwest::Method;
use serde_json::json;

use crate::args::{ExportArgs, ExportFormat};
use crate::context::Context;
use crate::output::{progress, warn};
use crate::raw::{RawStream, RawTarget};

pub async fn run(context: &Context, args: ExportArgs) -> Result<()> {
    let ExportArgs { name, file: path, format, base, backing_file } = args;
    let format = format.map(|format| match format {
        ExportFormat::Raw => ImageFormat::Raw,
        ExportFormat::Qcow2 => ImageFormat::Qcow2,
    });
    // A daemon of release 1 takes no options, and its images are raw.
    let asked = format.filter(|it| *it != ImageFormat::Raw || base.is_some());
    let options =
        ExportOptions { format: asked, base: base.map(|it| it.to_string()), backing_file };
    let client = context.daemon().await?;
    let info: Info = client.get(&format!("snapshots/{name}")).await?;
    if path == Path::new("-") {
        // Standard output carries the image, so no report is printed.
        let mut target = RawStream::open()?;
        let write = |offset, bytes: &[u8]| target.write(offset, bytes);
        let size = download(&client, &info, &options, write).await?;
        return target.write(size, &[]);
    }
    let backing = options.backing_name();
    if backing.as_ref().is_some_and(|backing| is_same_file(&path, backing)) {
        return Err(ErrorKind::Usage.error(format!(
            "{} is the overlay's backing file, which has to keep the base. Write to another file.",
            path.display()
        )));
    }
    if format.is_none() && backing.is_none() && has_qcow2_name(&path.to_string_lossy()) {
        warn("the image is raw, whatever its name. For qcow2, add --format qcow2.");
    }
    let target = RawTarget::create(&path)?;
    if path.metadata().is_ok_and(|existing| existing.len() > 0) {
        context.output.confirm(&format!("replace {}", path.display()))?;
    }
    let file_size = tokio::select! {
        size = download(&client, &info, &options, |offset, bytes| target.write(offset, bytes)) => size,
        _ = tokio::signal::ctrl_c() => Err(ErrorKind::Failed.error("the export was interrupted, and left no file.")),
    }?;
    target.finish(file_size)?;
    let done = json!({
        "name": name.as_str(),
        "path": path.to_string_lossy(),
        "size": if is_raw(&options) { file_size } else { info.size },
        "file_size": file_size,
        "backing_file": backing,
    });
    context.output.print(&done, |_| match &backing {
        Some(backing) => format!(
            "Exported the changes of snapshot \"{name}\" to {}, whose backing file is {backing}.",
            path.display()
        ),
        None => format!("Exported snapshot \"{name}\" to {}.", path.display()),
    })
}

fn is_raw(options: &ExportOptions) -> bool {
    options.format.is_none() && options.base.is_none()
}

/// The name of a `backing` file is relative to its overlay.
fn is_same_file(overlay: &Path, backing: &str) -> bool {
    let resolve = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    resolve(overlay) == resolve(&overlay.with_file_name(backing))
}

/// Hands the image's data to `write` in order, and returns the size of its file.
async fn download(
    client: &Client,
    snapshot: &Info,
    options: &ExportOptions,
    mut write: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<u64> {
    let request = client.request(Method::GET, &format!("snapshots/{}/image", snapshot.name));
    let mut reader =
        image::Reader::new(client.stream(request.query(options)).await?.bytes_stream());
    let bar =
        progress("Exporting", if is_raw(options) { snapshot.size } else { snapshot.used_bytes });
    loop {
        match reader.next().await? {
            Piece::Data { offset, bytes } => {
                write(offset, &bytes).map(|()| bar.set_position(offset))?
            }
            Piece::End { size } => return Ok(size),
        }
    }
}
