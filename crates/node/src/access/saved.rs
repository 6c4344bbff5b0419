//! The options that `service setup` saves. The service has neither the environment nor the home
//! folder of whoever sets it up, so its config has to stand in for both.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::identity::{self, Identity};
use super::profile::Profile;
use super::{Cloud, Location, Options, VARIABLE_PREFIXES, clouds};
use crate::{Error, ErrorKind, Result};

/// They expire within hours, and the service could not renew them.
const TEMPORARY: [&str; 4] =
    ["AWS_SESSION_TOKEN", "AWS_TOKEN", "GOOGLE_BEARER_TOKEN", "AZURE_STORAGE_TOKEN"];

impl Options {
    /// Options that reach `store` as these do, once they are written to a config file. The error
    /// names what a config cannot keep.
    pub fn for_service(&self, store: &Location) -> Result<Self> {
        for_service(self, store, &|name| {
            std::env::var(name).ok().filter(|it| !it.trim().is_empty())
        })
    }
}

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

fn for_service(given: &Options, store: &Location, environment: Environment<'_>) -> Result<Options> {
    let cloud = match store {
        Location::Cloud { cloud, .. } => Some(*cloud),
        Location::Folder(_) => None,
    };
    let prefix = cloud.map(|cloud| VARIABLE_PREFIXES[cloud as usize]);
    let mut options = if cloud == Some(Cloud::S3) { for_s3(given)? } else { given.clone() };
    let is_from_config = |name: &str| given.get(name).is_some() && !given.is_from_environment(name);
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
        options
            .set_default("GOOGLE_APPLICATION_CREDENTIALS", login.as_deref().and_then(Path::to_str));
    }
    if let Some(prefix) = prefix {
        keep_network(&mut options, prefix, environment)?;
    }
    Ok(options)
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
        "the service cannot keep {what}. Give it a lasting key, a profile with a role, or `instance-metadata = true` in the config."
    ))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::config::Config;

    const KEYS: &str = "AWS_ACCESS_KEY_ID=id AWS_SECRET_ACCESS_KEY=secret";

    fn variables(line: &str) -> BTreeMap<String, String> {
        let pairs = line.split_whitespace().filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// The variables that the service reads from its config, after a setup in this environment.
    fn saved(store: &str, line: &str) -> Result<BTreeMap<String, String>> {
        let all = variables(&format!(
            "AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null {line}"
        ));
        let given = Options::default().under_variables(all.clone());
        let access = for_service(&given, &store.parse()?, &|name| all.get(name).cloned())?;
        let text = Config { access, ..Config::default() }.to_toml()?;
        Ok(Config::decode(text.as_bytes(), "/".as_ref()).unwrap().access.variables)
    }

    #[test]
    fn service_gets_every_setting_that_its_store_was_tested_with() {
        let s3 = "AWS_SERVER_SIDE_ENCRYPTION=aws:kms AWS_SSE_KMS_KEY_ID=k AWS_REQUEST_PAYER=true \
            AWS_VIRTUAL_HOSTED_STYLE_REQUEST=true AWS_CA_BUNDLE=/ca.pem";
        for (store, line) in [
            ("s3://b", &*format!("{KEYS} {s3}")),
            (
                "s3://b",
                "AWS_WEB_IDENTITY_TOKEN_FILE=/token AWS_ROLE_ARN=arn AWS_ENDPOINT_URL_STS=https://sts",
            ),
            ("gs://b", "GOOGLE_APPLICATION_CREDENTIALS=/key.json SSL_CERT_FILE=/ca.pem"),
            ("az://b", "AZURE_CLIENT_ID=c AZURE_TENANT_ID=t AZURE_FEDERATED_TOKEN_FILE=/token"),
        ] {
            assert_eq!(saved(store, line).unwrap(), variables(line));
        }
    }

    #[test]
    fn proxy_for_the_endpoints_scheme_is_saved() {
        let plain = "AWS_ENDPOINT_URL=http://s3";
        for (line, expected) in [
            (
                "HTTP_PROXY=a https_proxy=b no_proxy=c".into(),
                "AWS_PROXY_URL=b AWS_PROXY_EXCLUDES=c".into(),
            ),
            (format!("{plain} HTTP_PROXY=a HTTPS_PROXY=b"), format!("{plain} AWS_PROXY_URL=a")),
            (
                format!("{plain} HTTPS_PROXY=b"),
                format!("{plain} AWS_PROXY_URL=b AWS_PROXY_EXCLUDES=s3"),
            ),
        ] {
            let found = saved("s3://b", &format!("{KEYS} {line}")).unwrap();
            assert_eq!(found, variables(&format!("{KEYS} {expected}")));
        }
    }

    #[test]
    fn what_the_service_cannot_keep_is_named() {
        let dir = tempfile::tempdir().unwrap();
        let profile = |name: &str, text: &str| {
            let path = dir.path().join(name);
            std::fs::write(&path, format!("[default]\n{text}")).unwrap();
            format!("AWS_CONFIG_FILE={}", path.display())
        };
        for (line, words) in [
            (format!("{KEYS} AWS_SESSION_TOKEN=t"), "temporary token"),
            (
                profile("a", "aws_access_key_id=a\naws_secret_access_key=b\naws_session_token=t"),
                "temporary token",
            ),
            (profile("b", "sso_account_id = 1"), "SSO"),
            (profile("c", "credential_process = true"), "others than root"),
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI=http://127.0.0.1".into(), "container"),
            (format!("{KEYS} SSL_CERT_DIR=/home/me/certs"), "SSL_CERT_DIR"),
        ] {
            let error = saved("s3://b", &line).unwrap_err();
            assert!(error.message.contains(words), "{error}");
        }
    }
}
