//! The settings, the credentials and the key that a store is opened with.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cloud {
    S3,
    Gcs,
    Azure,
}

/// The prefixes of the environment variables that configure a store's client, in the order of
/// [`Cloud`].
pub const VARIABLE_PREFIXES: [&str; 3] = ["AWS_", "GOOGLE_", "AZURE_"];
pub const CREDENTIALS: [&str; 3] =
    ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

/// Reads the options in a config file, or returns `None` if the file cannot be used.
pub type ReadConfig = fn(&Path) -> Option<Options>;

/// Whether the variable's value is a path.
pub fn names_file(variable: &str) -> bool {
    ["_FILE", "_CA_BUNDLE", "_APPLICATION_CREDENTIALS", "_SERVICE_ACCOUNT", "_SERVICE_ACCOUNT_PATH"]
        .iter()
        .any(|suffix| variable.ends_with(suffix))
}

/// Settings and credentials, under the names of the usual environment variables.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Options {
    pub variables: BTreeMap<String, String>,
    /// Whether the cloud's instance metadata service may be asked for credentials.
    pub instance_metadata: bool,
    /// The key of an encrypted store, as derived from its key file.
    pub key: Option<[u8; 32]>,
    /// Where `variables` came from, so that they can be read again.
    config_file: Option<PathBuf>,
    environment: BTreeMap<String, String>,
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.variables.keys()).finish()
    }
}

impl Options {
    /// Lets the process's environment override these options.
    pub fn under_environment(self) -> Self {
        let environment = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        self.under_variables(environment)
    }

    /// Lets those of the variables that concern a store override these options.
    pub fn under_variables(self, all: impl IntoIterator<Item = (String, String)>) -> Self {
        let ours = all.into_iter().filter(|(name, value)| {
            VARIABLE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
                && !value.trim().is_empty()
        });
        let clean = |(name, value): (String, String)| {
            let value =
                if names_file(&name) { absolute(value.trim()) } else { value.trim().into() };
            (name, value)
        };
        let mut environment: BTreeMap<_, _> = ours.map(clean).collect();
        let ignores_endpoints = environment.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS");
        if ignores_endpoints.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            environment.retain(|name, _| !name.starts_with("AWS_ENDPOINT_URL"));
        }
        for (usual, aliases) in [
            ("AWS_ENDPOINT_URL", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT"]),
            ("AWS_REGION", ["AWS_REGION", "AWS_DEFAULT_REGION"]),
        ] {
            let values: Vec<_> =
                aliases.iter().filter_map(|alias| environment.remove(*alias)).collect();
            environment.extend(values.into_iter().next().map(|value| (usual.to_owned(), value)));
        }
        self.under(environment)
    }

    /// Records the config file that these options were read from.
    pub fn set_config_file(&mut self, path: &Path) {
        self.config_file = Some(path.into());
    }

    /// Returns these options with the credentials that the config file has now.
    pub(crate) fn reloaded(&self, read_config: ReadConfig) -> Option<Self> {
        let Some(path) = &self.config_file else { return Some(self.clone()) };
        let mut options = read_config(path)?.under(self.environment.clone());
        // Only the credentials rotate. Another endpoint would be another store.
        for name in [
            "AWS_ENDPOINT_URL",
            "AWS_REGION",
            "GOOGLE_BASE_URL",
            "AZURE_STORAGE_ENDPOINT",
            "AZURE_STORAGE_ACCOUNT_NAME",
        ] {
            options.variables.remove(name);
            options.set_default(name, self.get(name));
        }
        Some(options)
    }

    fn under(mut self, environment: BTreeMap<String, String>) -> Self {
        // A key, its secret and its token only work together, so they come from one source.
        if environment.contains_key("AWS_ACCESS_KEY_ID") || environment.contains_key("AWS_PROFILE")
        {
            self.variables.retain(|name, _| !CREDENTIALS.contains(&name.as_str()));
        }
        self.variables.extend(environment.clone());
        // The environment keeps the two apart, because only the general one applies to STS too.
        if let Some(endpoint) = self.variables.remove("AWS_ENDPOINT_URL_S3") {
            self.variables.insert("AWS_ENDPOINT_URL".into(), endpoint);
        }
        Self { environment, ..self }
    }

    pub(crate) fn is_from_environment(&self, name: &str) -> bool {
        self.environment.contains_key(name)
    }

    /// The variables that came from the environment.
    pub fn environment(&self) -> &BTreeMap<String, String> {
        &self.environment
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    pub fn set_default(&mut self, name: &str, value: Option<&str>) {
        if let Some(value) = value {
            self.variables.entry(name.into()).or_insert_with(|| value.into());
        }
    }
}

/// The daemon runs in another folder than the command that starts it.
fn absolute(path: &str) -> String {
    let in_home = path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    let absolute = in_home.or_else(|| std::path::absolute(path).ok());
    absolute.as_deref().and_then(Path::to_str).unwrap_or(path).into()
}
