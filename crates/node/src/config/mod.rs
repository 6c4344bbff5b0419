//! The config file. A flag beats the environment, which beats the file.

mod limits;
mod peers;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub(crate) use limits::{limits_by_key, parse_address};
pub use limits::{parse_cache_line, parse_log_limit, parse_metrics};
pub use mica_api::types::Limits;
use mica_api::types::{PeerSettings, WithPeers};
use mica_api::{Error, ErrorKind, Result};
use mica_bucket::{Options, decode_text, is_setting, names_file, read_small_file};
use mica_engine::settings::{parse_interval, parse_quota};
use mica_engine::units::parse_size;

pub(crate) use peers::peers_by_key;
#[doc(hidden)]
pub use peers::{parse_peer_address, parse_peer_listen, parse_zone};

use crate::bill::{Prices, parse_price};

pub(crate) const EPHEMERAL_QUOTA: &str = "ephemeral-quota";
const KEYS: [&str; 6] =
    ["group", "mount-roots", "store", "key-file", "instance-metadata", EPHEMERAL_QUOTA];
/// The section for the variables that have no key of their own.
const ENVIRONMENT: &str = "environment.";
/// Keys that stand in for an environment variable.
const VARIABLES: [(&str, &str); 11] = [
    ("s3.endpoint", "AWS_ENDPOINT_URL"),
    ("s3.region", "AWS_REGION"),
    ("s3.access-key-id", "AWS_ACCESS_KEY_ID"),
    ("s3.secret-access-key", "AWS_SECRET_ACCESS_KEY"),
    ("s3.session-token", "AWS_SESSION_TOKEN"),
    ("s3.profile", "AWS_PROFILE"),
    ("gcs.service-account", "GOOGLE_SERVICE_ACCOUNT"),
    ("azure.account", "AZURE_STORAGE_ACCOUNT_NAME"),
    ("azure.access-key", "AZURE_STORAGE_ACCOUNT_KEY"),
    ("azure.sas-token", "AZURE_STORAGE_SAS_TOKEN"),
    ("azure.endpoint", "AZURE_STORAGE_ENDPOINT"),
];

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub store: Option<String>,
    pub key_file: Option<PathBuf>,
    pub limits: Limits,
    pub access: Options,
    pub group: Option<String>,
    pub prices: Prices,
    /// The folders below which the group's members may mount.
    pub mount_roots: Option<Vec<PathBuf>>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        Self::load_with_peers(path).map(|all| all.base)
    }

    pub fn decode(bytes: &[u8], dir: &Path) -> Result<Self, String> {
        Self::decode_with_peers(bytes, dir).map(|all| all.base)
    }

    pub fn to_toml(&self) -> Result<String> {
        self.to_toml_with_peers(&PeerSettings::default(), None)
    }

    #[doc(hidden)]
    pub fn load_with_peers(path: &Path) -> Result<WithPeers<Self>> {
        let bytes = read_small_file(path).map_err(Error::file("read the config file", path))?;
        let parsed = Self::decode_with_peers(&bytes, path.parent().unwrap_or(path));
        let mut all = parsed
            .map_err(|cause| ErrorKind::Usage.error(format!("{}: {cause}", path.display())))?;
        all.base.access.set_config_file(path);
        Ok(all)
    }

    /// Its errors quote no value that could be a secret. Relative paths start at `dir`.
    fn decode_with_peers(bytes: &[u8], dir: &Path) -> Result<WithPeers<Self>, String> {
        let text = decode_text(bytes)?;
        let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
            let line = text
                .bytes()
                .take(error.span().map_or(0, |span| span.start))
                .filter(|&byte| byte == b'\n')
                .count()
                + 1;
            let cause = error.message().lines().next().unwrap_or_default();
            format!("line {line} is not valid TOML ({cause}). Write it as key = \"value\".")
        })?;
        let (mut config, mut peers) = (Self::default(), PeerSettings::default());
        let (mut seen, mut ephemeral_quota) = (BTreeSet::new(), None);
        for (written, value) in flatten(table) {
            let key = written.trim().to_lowercase().replace('_', "-");
            if let Some(name) = variable_of(&key) {
                if !is_setting(&name) {
                    return Err(format!(
                        "{:?} is not a variable of a store's client. Check its spelling, or remove it.",
                        name.chars().take(100).collect::<String>()
                    ));
                }
            } else if !known_keys().any(|known| known == key) {
                return Err(unknown_key(&written, &key));
            }
            if !seen.insert(key.clone()) {
                return Err(format!("{key} is set twice. Keep one."));
            }
            if key == "mount-roots" {
                config.mount_roots = Some(parse_folders(&value).ok_or(
                    "mount-roots: write it as a list of absolute paths, like [\"/mnt\", \"/srv\"].",
                )?);
                continue;
            }
            let value = match value {
                toml::Value::String(text) => text.trim().to_owned(),
                toml::Value::Integer(_) | toml::Value::Float(_) | toml::Value::Boolean(_) => {
                    value.to_string()
                }
                _ => {
                    return Err(format!(
                        "{key} cannot be of type {}. Put its value in quotes.",
                        value.type_str()
                    ));
                }
            };
            let set = match &*key {
                "peer-listen" => parse_peer_listen(&value).map(|it| peers.listen = Some(it)),
                "peer-address" => parse_peer_address(&value).map(|it| peers.address = Some(it)),
                "zone" => parse_zone(&value).map(|it| peers.zone = Some(it)),
                EPHEMERAL_QUOTA => parse_quota(&value).map(|it| ephemeral_quota = Some(it)),
                _ => config.set(&key, value, dir),
            };
            set.map_err(|cause| format!("{key}: {cause}"))?;
        }
        Ok(WithPeers { base: config, peers, ephemeral_quota })
    }

    /// Returns the text of a file that [`Self::load_with_peers`] reads as these settings.
    pub(crate) fn to_toml_with_peers(
        &self,
        peers: &PeerSettings,
        ephemeral_quota: Option<u64>,
    ) -> Result<String> {
        let text = |path: &PathBuf| path.display().to_string();
        let own = [
            ("store", self.store.clone()),
            ("key-file", self.key_file.as_ref().map(text)),
            ("group", self.group.clone()),
            (EPHEMERAL_QUOTA, ephemeral_quota.map(|bytes| bytes.to_string())),
            ("instance-metadata", self.access.instance_metadata.then(|| "true".into())),
        ];
        let variables = VARIABLES.map(|(key, name)| (key, self.access.get(name).map(Into::into)));
        let others = self.access.variables.iter().filter(|(name, _)| {
            is_setting(name) && !VARIABLES.iter().any(|(_, known)| known == name)
        });
        let others: Vec<_> =
            others.map(|(name, value)| (format!("{ENVIRONMENT}{name}"), value)).collect();
        let roots =
            self.mount_roots.as_ref().map(|roots| roots.iter().map(text).collect::<Vec<_>>());
        let values = own
            .into_iter()
            .chain(limits_by_key(&self.limits))
            .chain(peers_by_key(peers))
            .chain(variables)
            .chain(
                self.prices
                    .clone()
                    .by_key()
                    .map(|(key, price)| (key, price.map(|it| it.to_string()))),
            )
            .map(|(key, value)| (key, value.map(toml::Value::from)))
            .chain(others.iter().map(|(key, value)| (key.as_str(), Some(value.as_str().into()))));
        let mut file = toml::Table::new();
        for (key, value) in values.chain([("mount-roots", roots.map(Into::into))]) {
            let Some(value) = value else { continue };
            let (table, key) = match key.split_once('.') {
                Some((section, key)) => {
                    (file.entry(section).or_insert(toml::Table::new().into()).as_table_mut(), key)
                }
                None => (Some(&mut file), key),
            };
            table.and_then(|table| table.insert(key.into(), value));
        }
        toml::to_string(&file).map_err(|error| ErrorKind::Failed.error(error))
    }

    fn set(&mut self, key: &str, value: String, dir: &Path) -> Result<(), String> {
        match key {
            _ if value.is_empty() => {
                return Err("it is empty. Give it a value, or remove the line.".into());
            }
            "store" => self.store = Some(value),
            "group" => self.group = Some(value),
            "key-file" => self.key_file = Some(dir.join(value)),
            "cache-size" => self.limits.cache_size = Some(parse_size(&value)?),
            "cache-dir" => self.limits.cache_dir = Some(dir.join(value)),
            "cache-line" => self.limits.cache_line = Some(parse_cache_line(&value)?),
            "log-limit" => self.limits.log_limit = Some(parse_log_limit(&value)?),
            "checkpoint-interval" => {
                self.limits.checkpoint_interval = Some(parse_interval(&value)?)
            }
            "metrics" => self.limits.metrics = Some(parse_metrics(&value)?),
            _ if let Some((_, price)) = self.prices.by_key().into_iter().find(|it| it.0 == key) => {
                *price = Some(parse_price(&value)?)
            }
            "instance-metadata" => {
                self.access.instance_metadata =
                    value.to_lowercase().parse().map_err(|_| "write true or false.")?;
            }
            _ => {
                let known = VARIABLES.iter().find(|(known, _)| *known == key);
                if let Some(name) = known.map(|(_, name)| name.to_string()).or(variable_of(key)) {
                    let value = if names_file(&name) {
                        dir.join(value).display().to_string()
                    } else {
                        value
                    };
                    self.access.variables.insert(name, value);
                }
            }
        }
        Ok(())
    }
}

/// The variable that a key in the section `[environment]` names.
fn variable_of(key: &str) -> Option<String> {
    key.strip_prefix(ENVIRONMENT).map(|name| name.to_uppercase().replace('-', "_"))
}

fn parse_folders(value: &toml::Value) -> Option<Vec<PathBuf>> {
    let folder = |value: &toml::Value| {
        Some(PathBuf::from(value.as_str()?.trim())).filter(|it| it.is_absolute())
    };
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().map(folder).collect()
}

fn known_keys() -> impl Iterator<Item = &'static str> {
    KEYS.into_iter()
        .chain(limits_by_key(&Limits::default()).map(|(key, _)| key))
        .chain(peers_by_key(&PeerSettings::default()).map(|(key, _)| key))
        .chain(VARIABLES.map(|(key, _)| key))
        .chain(Prices::default().by_key().map(|(key, _)| key))
}

fn unknown_key(written: &str, key: &str) -> String {
    let leaf = |key: &'_ str| key.rsplit('.').next().unwrap_or_default().to_owned();
    let key: String = key.chars().take(100).collect();
    let distance = |known: &&str| {
        strsim::damerau_levenshtein(&key, known)
            .min(strsim::damerau_levenshtein(&leaf(&key), &leaf(known)) + 1)
    };
    let nearest = known_keys().min_by_key(distance).unwrap_or_default();
    format!(
        "unknown key {:?}. Did you mean {nearest:?}?",
        written.chars().take(100).collect::<String>()
    )
}

/// The keys of sections become `section.key`.
fn flatten(table: toml::Table) -> Vec<(String, toml::Value)> {
    let section = |(key, value): (String, toml::Value)| match value {
        toml::Value::Table(section) => {
            section.into_iter().map(|(inner, value)| (format!("{key}.{inner}"), value)).collect()
        }
        value => vec![(key, value)],
    };
    table.into_iter().flat_map(section).collect()
}
