//! The command line and the environment that start a daemon.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use mica_api::types::{Launch, PeerSettings};
use mica_bucket::VARIABLE_PREFIXES;
use mica_linux::programs::own_command;
use serde::{Deserialize, Serialize};

use crate::config::{EPHEMERAL_QUOTA, limits_by_key, peers_by_key};
use crate::root::Root;

/// How to start a daemon in the background.
#[derive(Clone, Serialize, Deserialize)]
pub struct Invocation {
    arguments: Vec<String>,
    /// The store's variables. Secrets travel in the environment only.
    environment: BTreeMap<String, String>,
}

impl Invocation {
    pub fn new(
        root: &Root,
        store: Option<&str>,
        Launch { config, key_file, limits }: &Launch,
        environment: BTreeMap<String, String>,
    ) -> Self {
        let text = |path: &Path| path.display().to_string();
        let flags = [
            ("root", Some(text(root.path()))),
            ("store", store.map(Into::into)),
            ("config", config.as_deref().map(text)),
            ("key-file", key_file.as_deref().map(text)),
        ];
        let flags = flags.into_iter().chain(limits_by_key(limits)).filter_map(argument);
        Self {
            arguments: ["daemon".into(), "--background".into()].into_iter().chain(flags).collect(),
            environment,
        }
    }

    #[doc(hidden)]
    pub fn with_peers(mut self, peers: &PeerSettings) -> Self {
        self.arguments.extend(peers_by_key(peers).into_iter().filter_map(argument));
        self
    }

    #[doc(hidden)]
    pub fn with_ephemeral_quota(mut self, bytes: Option<u64>) -> Self {
        self.arguments.extend(argument((EPHEMERAL_QUOTA, bytes.map(|it| it.to_string()))));
        self
    }

    pub fn command(&self, program: &Path) -> Command {
        let mut command = own_command(program);
        for (name, _) in std::env::vars_os() {
            if VARIABLE_PREFIXES.iter().any(|it| name.as_encoded_bytes().starts_with(it.as_bytes()))
            {
                command.env_remove(name);
            }
        }
        // A daemon must keep no folder busy, least of all one on its own disks.
        command.args(&self.arguments).envs(&self.environment).current_dir("/");
        command
    }
}

fn argument((flag, value): (&str, Option<String>)) -> Option<String> {
    Some(format!("--{flag}={}", value?))
}
