//! `service setup` and `service uninstall`.

use mica_api::types::{ServiceInfo, Stop};
use mica_api::{ErrorKind, Result};
use mica_node::audit_command;
use mica_node::config::{Config, Limits};
use mica_node::service::setup::{self, Installation};
use serde_json::json;

use super::control;
use super::copy::{TimerChange, tested_timer};
use crate::args::{CopyTimerArgs, Flags};
use crate::context::Context;
use crate::launch;
use crate::output::note;

pub async fn setup(context: &Context, flags: Flags, copy: CopyTimerArgs) -> Result<()> {
    setup::check_host(&context.root)?;
    audit_command(&context.root, "setUpService", Box::pin(install(context, flags, copy))).await
}

async fn install(
    context: &Context,
    Flags { base: limits, peers, ephemeral_quota }: Flags,
    copy: CopyTimerArgs,
) -> Result<()> {
    let config = tested_config(context, limits).await?;
    let timer = tested_timer(&config, copy).await?;
    let mut installation = Installation::default();
    let installed = async {
        let peers = peers.or(context.peers.clone());
        let quota = ephemeral_quota.or(context.ephemeral_quota);
        let path = installation.write_with_peers(&context.root, &config, &peers, quota).await?;
        Ok((path, take_over(context).await?))
    };
    let (path, pid) = match installed.await {
        Ok(installed) => installed,
        Err(error) => {
            installation.undo().await;
            return Err(error);
        }
    };
    installation.finish().await?;
    match timer {
        TimerChange::Keep => {}
        TimerChange::Remove => setup::remove_copy_timer().await?,
        TimerChange::Set(timer) => setup::start_copy_timer(&timer).await?,
    }
    let store = config.store.unwrap_or_default();
    let done = json!({"store": store, "config": path.to_string_lossy(), "pid": pid});
    context.output.print(&done, |_| {
        format!(
            "mica.service runs on {store}, with its config in {}.\nTo let a user work without sudo: usermod -aG {} USER",
            path.display(),
            config.group.as_deref().unwrap_or("mica")
        )
    })
}

/// Returns the config that the service gets. It is tested as the service will see it, with no environment.
async fn tested_config(context: &Context, limits: Limits) -> Result<Config> {
    let (root, mut config) = (&context.root, context.config.clone());
    let known = root.node_file()?.and_then(|file| file.store);
    config.store = config.store.or(known.and_then(|known| known.url));
    let Some(store) = config.store.clone() else {
        return Err(ErrorKind::Usage
            .error("the service needs a store. Give one with --store s3://bucket/prefix."));
    };
    config.limits = limits.or(config.limits);
    config.key_file = context.key_path.clone().or(config.key_file);
    let environment = |name: &str| std::env::var(name).ok().filter(|it| !it.trim().is_empty());
    config.access = config.access.for_service(&store.parse()?, &environment)?;
    let written = Config::decode(config.to_toml()?.as_bytes(), "/".as_ref());
    let mut access = written.map_err(|cause| ErrorKind::Usage.error(cause))?.access;
    access.key = config.access.key;

    mica_node::init_store(root, Some(&store), access.clone()).await?;
    for check in mica_node::doctor(root, Some(&store), access).await? {
        match (check.ok, check.warning) {
            (false, _) => return Err(ErrorKind::Failed.error(check.detail)),
            (true, true) => note(&format!("note: {}", check.detail)),
            (true, false) => {}
        }
    }
    Ok(config)
}

/// Makes the installed program the root's daemon. Guests only notice a pause.
async fn take_over(context: &Context) -> Result<u32> {
    if let Some((client, _)) = launch::running_or_revived(&context.root).await? {
        if client.get::<ServiceInfo>("service").await?.supervised {
            return control::restart(context, Flags::default()).await;
        }
        control::stop(context, &client, Stop { force: true, pause: true }).await?;
    }
    Ok(launch::start(&context.root, &context.config, &Default::default()).await?.1.pid)
}

pub async fn uninstall(context: &Context) -> Result<()> {
    setup::check_host(&context.root)?;
    audit_command(&context.root, "uninstallService", setup::uninstall(&context.root)).await?;
    context.output.print(&json!({"installed": false}), |_| {
        format!("The service is removed. Its config and {} stay.", context.root.path().display())
    })
}
