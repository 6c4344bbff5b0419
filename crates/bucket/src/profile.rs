//! A profile in AWS's shared `config` and `credentials` files, which `aws-config` parses.

use std::path::{Path, PathBuf};

use aws_config::profile::ProfileSet;
use aws_runtime::env_config::EnvConfigValue;
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_types::os_shim_internal::{Env, Fs};
use futures::FutureExt;
use mica_api::{Error, ErrorKind, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tracing::Dispatch;

use crate::files::{decode_text, read_small_file};
use crate::http::causes;
use crate::options::Options;

/// The variable that moves each file, and its name in `~/.aws`. The later file wins.
const FILES: [(EnvConfigFileKind, &str, &str); 2] = [
    (EnvConfigFileKind::Config, "AWS_CONFIG_FILE", "config"),
    (EnvConfigFileKind::Credentials, "AWS_SHARED_CREDENTIALS_FILE", "credentials"),
];

pub struct Profile {
    pub files: EnvConfigFiles,
    /// The files that exist, each with the variable that would name it.
    pub paths: Vec<(&'static str, PathBuf)>,
    /// Whether the credentials file has a key for the profile. Unlike a key in the config file,
    /// that one wins over a `credential_process`.
    pub has_key_in_credentials_file: bool,
    sections: ProfileSet,
    /// The names of the `[services NAME]` sections.
    services: Vec<String>,
}

impl Profile {
    /// The profile that `options` name, or else the default one, which may be empty.
    pub fn load(options: &Options) -> Result<Self> {
        let named = options.get("AWS_PROFILE").or(options.get("AWS_DEFAULT_PROFILE"));
        let name = identifier(named.unwrap_or("default"));
        let (mut files, mut paths) = (EnvConfigFiles::builder(), Vec::new());
        let (mut has_key_in_credentials_file, mut services) = (false, Vec::new());
        for (kind, variable, file_name) in FILES {
            let default = || Some(std::env::home_dir()?.join(".aws").join(file_name));
            let path = options.get(variable).map(PathBuf::from).or_else(default);
            let mut text = String::new();
            if let Some(path) = path.filter(|path| path.exists()) {
                let bytes = read_small_file(&path).map_err(Error::file("read", &path))?;
                text = normalize(&decode_text(&bytes).map_err(unusable(&path))?, kind);
                // Each file is parsed alone first, so that an error can name its file.
                let alone = EnvConfigFiles::builder().with_contents(kind, &text).build();
                let alone = parse(&alone, &name).map_err(unusable(&path))?;
                match kind {
                    EnvConfigFileKind::Config => services = services_in(&text),
                    _ => has_key_in_credentials_file = alone.get("aws_access_key_id").is_some(),
                }
                paths.push((variable, path));
            }
            files = files.with_contents(kind, text);
        }
        let files = files.build();
        let sections = parse(&files, &name).map_err(|cause| ErrorKind::Failed.error(cause))?;
        match named {
            Some(named) if sections.get_profile(&name).is_none() => {
                Err(ErrorKind::Failed.error(format!(
                    "the AWS profile {named:?} is in neither ~/.aws/credentials nor ~/.aws/config. Check AWS_PROFILE."
                )))
            }
            _ => Ok(Self { files, paths, has_key_in_credentials_file, sections, services }),
        }
    }

    /// Returns its name within [`Self::files`].
    pub fn name(&self) -> &str {
        self.sections.selected_profile()
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.sections.get(key).map(unquote).filter(|value| !value.is_empty())
    }

    /// The endpoint under the profile's `services`, or else its `endpoint_url`.
    pub fn endpoint(&self, service: &str) -> Result<Option<String>> {
        if let Some(name) = self.get("services")
            && !self.services.iter().any(|known| known == name)
        {
            let name = percent_decode_str(name).decode_utf8_lossy();
            return Err(ErrorKind::Failed.error(format!(
                "the AWS profile names the services {name:?}, but the config file has no such section. Add it, or correct the name."
            )));
        }
        let (setting, env) = (EnvConfigValue::new().profile("endpoint_url"), Env::from_slice(&[]));
        let setting = setting.service_id(service);
        Ok(setting.load(&env, Some(&self.sections)).map(|(url, _)| unquote(&url).into()))
    }

    /// The value of `key` in this profile, or in one that it takes its credentials from.
    pub fn inherited(&self, key: &str) -> Option<&str> {
        let chain = std::iter::successors(self.sections.get_profile(self.name()), |profile| {
            self.sections.get_profile(profile.get("source_profile")?)
        });
        // The chain may be a loop.
        chain.take(self.sections.profiles().count()).find_map(|profile| profile.get(key))
    }
}

fn unusable(path: &Path) -> impl FnOnce(String) -> Error {
    move |cause| ErrorKind::Failed.error(format!("{}: {cause}", path.display()))
}

fn parse(files: &EnvConfigFiles, name: &str) -> Result<ProfileSet, String> {
    let (fs, env) = (Fs::from_slice(&[]), Env::from_slice(&[]));
    let load = aws_config::profile::load(&fs, &env, files, Some(name.to_owned().into()));
    // The library would log warnings about other profiles, with their lines.
    let loaded = tracing::dispatcher::with_default(&Dispatch::none(), || load.now_or_never());
    loaded.expect("files in memory are read at once").map_err(|error| {
        let cause = causes(&error).last().map(ToString::to_string).unwrap_or_default();
        let cause = cause.split_whitespace().collect::<Vec<_>>().join(" ");
        format!("{cause}. Write each line as [section] or key = value.")
    })
}

fn services_in(normalized: &str) -> Vec<String> {
    let name = |line: &str| Some(line.strip_prefix("[services ")?.strip_suffix(']')?.into());
    normalized.lines().filter_map(name).collect()
}

fn unquote(text: &str) -> &str {
    let within = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    within('"').or(within('\'')).unwrap_or(text)
}

/// `aws-config` ignores a profile whose name has a space or is not ASCII.
fn identifier(name: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(unquote(name.trim()), ESCAPED).to_string()
}

/// Rewrites what the AWS CLI accepts and `aws-config` does not: quoted names of profiles, indented
/// keys, and `key: value`. Every line keeps its number.
fn normalize(text: &str, kind: EnvConfigFileKind) -> String {
    let mut key_indent = None;
    let rewrite = |line: &str| {
        let (content, indent) = (line.trim(), line.len() - line.trim_start().len());
        if content.is_empty() || content.starts_with(['#', ';']) {
            return String::new();
        }
        if key_indent.is_some_and(|key_indent| indent > key_indent) {
            return line.into();
        }
        if let Some((title, _)) = content.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            key_indent = None;
            return section(title.trim(), kind);
        }
        key_indent = Some(indent);
        match content.split_once(['=', ':']) {
            Some((key, name)) if names_section(key.trim()) => {
                format!("{key}={}", identifier(name.split(" #").next().unwrap_or(name)))
            }
            Some((key, value)) => format!("{key}={value}"),
            None => content.into(),
        }
    };
    let lines: Vec<_> = text.lines().map(rewrite).collect();
    // In the config file, `[work]` stands for `[profile work]` only if there is no such section.
    let resolve_bare = |line: &String| {
        let prefixed = line.strip_prefix("[bare ").map(|rest| format!("[profile {rest}"));
        prefixed.filter(|prefixed| !lines.contains(prefixed)).unwrap_or(line.clone())
    };
    lines.iter().map(resolve_bare).collect::<Vec<_>>().join("\n")
}

fn names_section(key: &str) -> bool {
    ["source_profile", "services"].iter().any(|known| key.eq_ignore_ascii_case(known))
}

/// Either file may name a profile with or without the word `profile`. In the config file, a section
/// without it gets the prefix `bare`, which `aws-config` ignores.
fn section(title: &str, kind: EnvConfigFileKind) -> String {
    let (prefix, name) = match title.split_once([' ', '\t']) {
        Some(("profile", name)) => ("profile ", name),
        Some(("services", name)) => return format!("[services {}]", identifier(name)),
        Some(("sso-session", _)) => return format!("[{title}]"),
        _ => ("bare ", title),
    };
    let prefix = if matches!(kind, EnvConfigFileKind::Config) { prefix } else { "" };
    format!("[{prefix}{}]", identifier(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(config: &str, name: &str) -> Result<Profile, String> {
        let kind = EnvConfigFileKind::Config;
        let text = normalize(config, kind);
        let files = EnvConfigFiles::builder().with_contents(kind, &text).build();
        Ok(Profile {
            sections: parse(&files, &identifier(name))?,
            files,
            paths: Vec::new(),
            has_key_in_credentials_file: false,
            services: services_in(&text),
        })
    }

    #[test]
    fn profile_is_found_however_the_aws_cli_lets_it_be_written() {
        for (config, name) in [
            ("[default] # work\nregion = r", "default"),
            ("[profile \"my work\"]\nregion = r", "my work"),
            ("[profile 'büro']\nRegion=r # near", "büro"),
            (" [ work ]\n  # note\n  output = json\n  region: r", "work"),
            ("[profile a]\nregion = r\n[a]\nregion = stray", "a"),
            ("[a]\nregion = stray\n[profile a]\nregion = r", "a"),
            ("[profile a]\ns3 =\n  region = other\nregion = \"r\"", "a"),
        ] {
            assert_eq!(profile(config, name).unwrap().get("region"), Some("r"), "{config}");
        }
    }

    #[test]
    fn services_section_beats_the_profiles_endpoint() {
        let config = "[default]\nendpoint_url = http://all\nservices = m\n[services m]\ns3 =\n  endpoint_url = http://s3";
        let profile = profile(config, "default").unwrap();
        assert_eq!(profile.endpoint("s3").unwrap().as_deref(), Some("http://s3"));
        assert_eq!(profile.endpoint("sts").unwrap().as_deref(), Some("http://all"));
    }

    #[test]
    fn services_section_is_found_by_any_spelling_and_has_to_exist() {
        let endpoint = |named: &str, title: &str| {
            let config = format!(
                "[default]\nservices = {named}\n[services {title}]\ns3 =\n  endpoint_url = http://s3"
            );
            profile(&config, "default").unwrap().endpoint("s3")
        };
        for (named, title) in [("my svc", "\"my svc\""), ("\"m\"", "m")] {
            assert_eq!(endpoint(named, title).unwrap().as_deref(), Some("http://s3"));
        }
        assert!(endpoint("a typo", "m").unwrap_err().message.contains("\"a typo\""));
    }

    #[test]
    fn chain_of_profiles_is_followed_and_a_loop_ends() {
        let config = "[profile a]\nsource_profile = b c\n[profile 'b c']\nsource_profile = a\nsso_session = s";
        let profile = profile(config, "a").unwrap();
        assert_eq!(
            (profile.inherited("sso_session"), profile.inherited("other")),
            (Some("s"), None)
        );
    }

    #[test]
    fn error_names_the_line_and_does_not_quote_it() {
        let error = profile("[default]\n\ns3cret", "default").err().unwrap();
        assert!(error.contains("line 3") && !error.contains("s3cret"), "{error}");
    }
}
