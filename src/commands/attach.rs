//! `disk attach`.

use std::time::{Duration, Instant};

use mica_api::client::Client;
use mica_api::types::{Attach, Attached, Frontend, Info};
use mica_api::{ErrorKind, Result};

use crate::args::{AttachArgs, TakeoverArgs};
use crate::context::Context;
use crate::output::{note, note_not_inherited, table, warn};

const HELD_POLL: Duration = Duration::from_millis(500);

pub async fn attach(context: &Context, client: &Client, args: AttachArgs) -> Result<()> {
    let name = args.name;
    if args.keep_device {
        context.output.confirm(&format!(
            "drop the unsaved writes to disk \"{name}\", if it has stopped because its log and its device have diverged"
        ))?;
    }
    let is_vhost = args.frontend == crate::args::Frontend::VhostUser;
    let listen = args.listen.map(|listen| absolute_address(listen, is_vhost));
    let create = args.create.then(|| args.source.into());
    let mut request = Attach {
        frontend: args.frontend.into(),
        listen,
        read_only: args.read_only,
        force: false,
        failover: false,
        accept_loss: false,
        incoming: args.incoming,
        expect_point: args.expect_point,
        prefetch: args.prefetch,
        exclusive: args.exclusive,
        ephemeral: args.ephemeral,
        pinned: args.pinned,
        link: None,
        keep_device: args.keep_device,
        keep_log: args.keep_log,
        mknod: args.mknod.map(|path| std::path::absolute(&path).unwrap_or(path)),
        owner: args.owner,
        create,
    };
    // The waiting is done here, so that a command which is interrupted attaches nothing later.
    let deadline = Instant::now() + args.wait.unwrap_or_default();
    let attached: Attached = loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let takeover = if left.is_zero() { args.takeover } else { TakeoverArgs::default() };
        TakeoverArgs {
            force: request.force,
            failover: request.failover,
            accept_loss: request.accept_loss,
        } = takeover;
        match client.post(&format!("disks/{name}/attach"), &request).await {
            Err(error) if error.kind == ErrorKind::Held && !left.is_zero() => {
                tokio::time::sleep(left.min(HELD_POLL)).await
            }
            attached => break attached?,
        }
    };
    attached.note.iter().for_each(warn);
    note_not_inherited(
        &attached.not_inherited,
        request.create.as_ref().is_some_and(|it| it.inherit),
    );
    let from_disk = request.create.and_then(|create| create.from_disk);
    if from_disk.is_some_and(|source| source.contains('@'))
        && let Ok(Info { parent: Some(parent), .. }) = client.get(&format!("disks/{name}")).await
    {
        note(&format!("Disk \"{name}\" is a fork of {parent}."));
    }
    if let Some(owner) = &attached.moving_from {
        note(&format!(
            "Node {owner} still owns the disk. To hand it over, run `mica disk detach {name}` there."
        ));
    }
    let is_public =
        |uri: &String| !uri.starts_with("nbd://127.") && !uri.starts_with("nbd://[::1]");
    if attached.path.is_none() && attached.uri.as_ref().is_some_and(is_public) {
        note(
            "NBD has no login and no encryption: whoever can reach this address can use the disk.",
        );
    }
    context.output.print(&attached, describe)
}

/// The daemon has another working folder, so a socket's path has to be absolute.
fn absolute_address(listen: String, is_vhost: bool) -> String {
    let is_path = is_vhost
        || (!listen.starts_with("tcp:") && (listen.contains('/') || listen.ends_with(".sock")));
    let path = listen.strip_prefix("unix:").or(is_path.then_some(listen.as_str()));
    let absolute = path.and_then(|path| std::path::absolute(path).ok());
    absolute.map_or(listen, |path| path.display().to_string())
}

fn describe(Attached { name, frontend, path, uri, reason, mknod, .. }: &Attached) -> String {
    let at =
        uri.clone().or(path.as_ref().map(|path| path.display().to_string())).unwrap_or_default();
    let inspect = ["  Inspect it".into(), format!("qemu-img info '{at}'")];
    let (how, first_use) = match frontend {
        Frontend::Nbd => ("over NBD", inspect),
        Frontend::File => ("as a file", inspect),
        Frontend::VhostUser => (
            "over vhost-user",
            [
                "  Share a VM's memory".into(),
                "-m 1G -object memory-backend-memfd,id=ram,size=1G -machine memory-backend=ram"
                    .into(),
            ],
        ),
        _ => (
            if *frontend == Frontend::Ublk {
                "through ublk"
            } else {
                "through FUSE and a loop device"
            },
            ["  Mount it".into(), format!("mica disk mount {name} /mnt/{name}")],
        ),
    };
    let why = reason.as_ref().map_or(String::new(), |reason| format!(", because {reason}"));
    let drive = at.replace(',', ",,");
    let plug = match frontend {
        Frontend::VhostUser => format!(
            "-chardev 'socket,id=disk,path={drive},reconnect-ms=100' -device vhost-user-blk-pci,chardev=disk"
        ),
        _ => format!("-drive 'file={drive},format=raw,if=virtio,cache=none,discard=unmap'"),
    };
    let uses = table([
        first_use,
        ["  Give it to a VM".into(), format!("qemu-system-x86_64 {plug} ...")],
        ["  Detach it".into(), format!("mica disk detach {name}")],
    ]);
    let also = mknod.as_ref().map_or(String::new(), |path| format!("\n  {}", path.display()));
    format!("Disk \"{name}\" is attached {how}{why}:\n\n  {at}{also}\n\n{uses}")
}
