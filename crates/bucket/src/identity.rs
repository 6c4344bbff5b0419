//! Choosing where S3's credentials and settings come from, in the order of the AWS CLI.

use mica_api::Result;

use crate::options::{CREDENTIALS, Options};
use crate::profile::Profile;

const WEB_IDENTITY: [&str; 2] = ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"];
pub const CONTAINER_URIS: [&str; 2] =
    ["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];

pub enum Identity {
    /// The options hold an access key, or a part of one.
    Keys,
    /// Web identity: the options name a token file and a role.
    WebToken,
    /// A profile with a role, an SSO login or a `credential_process`.
    Profile(Box<Profile>),
    /// The credential service of ECS, or of EKS Pod Identity.
    Container,
    /// Only the instance metadata service is left.
    Instance,
}

impl Options {
    /// Replaces an AWS profile that holds plain keys with those keys and its settings.
    pub fn with_profile_resolved(&self) -> Result<Self> {
        let (identity, mut options) = resolve(self)?;
        if !matches!(identity, Identity::Profile(_)) {
            options.variables.remove("AWS_PROFILE");
        }
        Ok(options)
    }
}

/// Returns the identity, and the options with what their profile adds to them.
pub fn resolve(given: &Options) -> Result<(Identity, Options)> {
    let mut options = given.clone();
    let has = |name: &&str| given.get(name).is_some();
    let is_in_environment = |name: &&str| given.is_from_environment(name);
    let (has_keys, has_web_identity) =
        (CREDENTIALS[..2].iter().any(has), WEB_IDENTITY.iter().all(has));
    // A config with credentials of its own does not depend on the files of whoever runs mica.
    let own = if has_keys { &CREDENTIALS[..2] } else { &WEB_IDENTITY };
    if (has_keys || has_web_identity) && !has(&"AWS_PROFILE") && !own.iter().any(is_in_environment)
    {
        return Ok((if has_keys { Identity::Keys } else { Identity::WebToken }, options));
    }

    let profile = Profile::load(given)?;
    options.set_default("AWS_REGION", profile.get("region"));
    options.set_default("AWS_CA_BUNDLE", profile.get("ca_bundle"));
    let ignores_endpoints = (given.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"))
        .or(profile.get("ignore_configured_endpoint_urls"))
        .is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let endpoint = |service| if ignores_endpoints { Ok(None) } else { profile.endpoint(service) };
    if !has(&"AWS_ENDPOINT_URL") {
        options.set_default("AWS_ENDPOINT_URL", endpoint("s3")?.as_deref());
    }

    let profile_has = |key| profile.get(key).is_some();
    let identity = if has_keys {
        Identity::Keys
    } else if has_web_identity && !profile_has("role_arn") {
        let for_all_services = given.environment().get("AWS_ENDPOINT_URL").cloned();
        let sts = for_all_services.map_or_else(|| endpoint("sts"), |url| Ok(Some(url)))?;
        options.set_default("AWS_ENDPOINT_URL_STS", sts.as_deref());
        Identity::WebToken
    } else if profile_has("role_arn")
        || profile_has("sso_account_id")
        || (profile_has("credential_process") && !profile.has_key_in_credentials_file)
    {
        Identity::Profile(Box::new(profile))
    } else if profile_has("aws_access_key_id") || profile_has("aws_secret_access_key") {
        for name in CREDENTIALS {
            options.variables.remove(name);
            options.set_default(name, profile.get(&name.to_ascii_lowercase()));
        }
        Identity::Keys
    } else if CONTAINER_URIS.iter().any(has) {
        Identity::Container
    } else {
        Identity::Instance
    };
    Ok((identity, options))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "[default]\naws_access_key_id = a\naws_secret_access_key = b\n";

    /// A file without a text is a folder, which even root cannot read.
    fn resolved(
        files: [Option<&str>; 2],
        variables: &[(&str, &str)],
    ) -> Result<(Identity, Options)> {
        let dir = tempfile::tempdir().unwrap();
        let mut all: Vec<_> =
            variables.iter().map(|&(name, it)| (name.into(), it.into())).collect();
        for (name, text) in
            ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"].into_iter().zip(files)
        {
            let path = dir.path().join(name);
            text.map_or_else(|| std::fs::create_dir(&path), |it| std::fs::write(&path, it))
                .unwrap();
            all.push((name.into(), path.display().to_string()));
        }
        resolve(&Options::default().under_variables(all))
    }

    #[test]
    fn process_beats_a_key_in_the_config_file_but_not_one_in_the_credentials_file() {
        let config = format!("{KEY}credential_process = true");
        assert!(matches!(resolved([Some(&config), Some("")], &[]), Ok((Identity::Profile(_), _))));
        assert!(matches!(resolved([Some(&config), Some(KEY)], &[]), Ok((Identity::Keys, _))));
    }

    #[test]
    fn file_that_exists_but_cannot_be_read_is_reported() {
        for files in [[None, Some(KEY)], [Some(KEY), None]] {
            assert!(resolved(files, &[]).is_err_and(|error| error.message.contains("cannot read")));
        }
    }

    #[test]
    fn endpoints_in_the_environment_can_be_ignored_too() {
        for name in ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"] {
            for (ignore, expected) in [("false", Some("http://s3")), ("True", None)] {
                let variables =
                    [(name, "http://s3"), ("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", ignore)];
                let (_, options) = resolved([Some(KEY), Some("")], &variables).unwrap();
                assert_eq!(options.get("AWS_ENDPOINT_URL"), expected);
            }
        }
    }
}
