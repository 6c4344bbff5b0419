//! The options that `service setup` saves. The service has neither the environment nor the home
//! folder of whoever sets it up, so its config has to stand in for both.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use mica_api::{Error, ErrorKind, Result};

use crate::clouds;
use crate::identity::{self, Identity};
use crate::location::Location;
use crate::options::{Cloud, Options, VARIABLE_PREFIXES};
use crate::profile::Profile;

/// They expire within hours, and the service could not renew them.
const TEMPORARY: [&str; 4] =
    ["AWS_SESSION_TOKEN", "AWS_TOKEN", "GOOGLE_BEARER_TOKEN", "AZURE_STORAGE_TOKEN"];

/// Looks up a variable in the environment of whoever sets the service up.
type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Options {
    /// Returns options that reach `store` as these do, once they are written to a config file. The
    /// error names what a config cannot keep.
    pub fn for_service(&self, store: &Location, environment: Environment<'_>) -> Result<Self> {
        let cloud = match store {
            Location::Cloud { cloud, .. } => Some(*cloud),
            Location::Folder(_) => None,
        };
        let prefix = cloud.map(|cloud| VARIABLE_PREFIXES[cloud as usize]);
        let mut options = if cloud == Some(Cloud::S3) { for_s3(self)? } else { self.clone() };
        let is_from_config =
            |name: &str| self.get(name).is_some() && !self.is_from_environment(name);
        options.variables.retain(|name, _| {
            is_from_config(name) || prefix.is_some_and(|prefix| name.starts_with(prefix))
        });
        if let Some(name) =
            TEMPORARY.iter().find(|name| options.get(name).is_some() && !is_from_config(name))
        {
            return Err(cannot_keep(&format!(
                "the temporary token in {name} or the profile, which expires"
            )));
        }
        if cloud == Some(Cloud::Gcs) && !clouds::names_google_credentials(&options) {
            let login = clouds::gcloud_login();
            options.set_default(
                "GOOGLE_APPLICATION_CREDENTIALS",
                login.as_deref().and_then(Path::to_str),
            );
        }
        if let Some(prefix) = prefix {
            keep_network(&mut options, prefix, environment)?;
        }
        Ok(options)
    }
}

fn for_s3(given: &Options) -> Result<Options> {
    let (identity, mut options) = identity::resolve(given)?;
    let default_name = options.variables.remove("AWS_DEFAULT_PROFILE");
    match identity {
        Identity::Container => return Err(cannot_keep("the credentials of a container")),
        Identity::Profile(profile) => {
            check_profile(&profile, given)?;
            options.set_default("AWS_PROFILE", default_name.as_deref().or(Some("default")));
            for (variable, path) in &profile.paths {
                options.set_default(variable, path.to_str());
            }
        }
        _ => {
            for name in ["AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"] {
                options.variables.remove(name);
            }
        }
    }
    Ok(options)
}

fn check_profile(profile: &Profile, given: &Options) -> Result<()> {
    if profile.inherited("sso_account_id").is_some() {
        return Err(cannot_keep("an SSO login, which expires"));
    }
    if (profile.inherited("credential_source"))
        .is_some_and(|source| !source.eq_ignore_ascii_case("Ec2InstanceMetadata"))
    {
        return Err(cannot_keep("a profile whose credential_source is in the environment"));
    }
    let is_set = |name: &&str| given.is_from_environment(name);
    if profile.get("role_arn").is_some()
        && let Some(name) = ["AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL"].into_iter().find(is_set)
    {
        return Err(ErrorKind::Usage.error(format!(
            "the service cannot keep {name} as the STS endpoint of a profile's role. Unset it, and put the endpoint into the profile."
        )));
    }
    // Whoever can change a profile can have the service run a program as root.
    let is_roots =
        |path: &Path| path.metadata().is_ok_and(|it| it.uid() == 0 && it.mode() & 0o022 == 0);
    match profile.paths.iter().find(|(_, path)| !path.ancestors().all(is_roots)) {
        Some((_, path)) => Err(ErrorKind::Usage.error(format!(
            "the service cannot keep a profile in {}, which others than root can change. Move it to /root/.aws.",
            path.display()
        ))),
        None => Ok(()),
    }
}

/// Turns the usual variables for proxies and certificates into settings of the store's client.
fn keep_network(options: &mut Options, prefix: &str, environment: Environment<'_>) -> Result<()> {
    let variable =
        |name: &str| environment(name).or_else(|| environment(&name.to_ascii_lowercase()));
    let endpoint =
        options.get(if prefix == "AWS_" { "AWS_ENDPOINT_URL" } else { "AZURE_STORAGE_ENDPOINT" });
    let plain =
        endpoint.and_then(|url| url::Url::parse(url).ok()).filter(|url| url.scheme() == "http");
    let mut excludes: Vec<_> = variable("NO_PROXY").into_iter().collect();
    let mut proxy = variable(if plain.is_some() { "HTTP_PROXY" } else { "HTTPS_PROXY" })
        .or(variable("ALL_PROXY"));
    if let (None, Some(url)) = (&proxy, &plain) {
        // The store is reached directly, but its credential service may not be.
        proxy = variable("HTTPS_PROXY");
        excludes.extend(url.host_str().map(String::from));
    }
    let proxy_name = format!("{prefix}PROXY_URL");
    if proxy.is_some() && options.get(&proxy_name).is_none() {
        options.set_default(&proxy_name, proxy.as_deref());
        let excludes = (!excludes.is_empty()).then(|| excludes.join(","));
        options.set_default(&format!("{prefix}PROXY_EXCLUDES"), excludes.as_deref());
    }

    let is_systems =
        |folders: &str| folders.split(':').all(|it| Path::new(it).starts_with("/etc/ssl/certs"));
    if environment("SSL_CERT_DIR").is_some_and(|folders| !is_systems(&folders)) {
        return Err(ErrorKind::Usage.error(
            "the service cannot keep SSL_CERT_DIR. Unset it, and name one PEM file in SSL_CERT_FILE.",
        ));
    }
    let file = environment("SSL_CERT_FILE").and_then(|path| std::path::absolute(path).ok());
    options.set_default("SSL_CERT_FILE", file.as_deref().and_then(Path::to_str));
    Ok(())
}

fn cannot_keep(what: &str) -> Error {
    ErrorKind::Usage.error(format!(
        "the service cannot keep {what}. Give it a long-lived key, a profile with a role, or `instance-metadata = true` in the config."
    ))
}
