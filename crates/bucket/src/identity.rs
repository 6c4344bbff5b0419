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
    let endpoint = |service| profile.endpoint(service).filter(|_| !ignores_endpoints);
    options.set_default("AWS_ENDPOINT_URL", endpoint("s3").as_deref());

    let profile_has = |key| profile.get(key).is_some();
    let identity = if has_keys {
        Identity::Keys
    } else if has_web_identity && !profile_has("role_arn") {
        let for_all_services = given.environment().get("AWS_ENDPOINT_URL").cloned();
        options
            .set_default("AWS_ENDPOINT_URL_STS", for_all_services.or(endpoint("sts")).as_deref());
        Identity::WebToken
    } else if profile_has("role_arn") || profile_has("sso_account_id") {
        Identity::Profile(Box::new(profile))
    } else if profile_has("aws_access_key_id") || profile_has("aws_secret_access_key") {
        for name in CREDENTIALS {
            options.variables.remove(name);
            options.set_default(name, profile.get(&name.to_ascii_lowercase()));
        }
        Identity::Keys
    } else if profile_has("credential_process") {
        Identity::Profile(Box::new(profile))
    } else if CONTAINER_URIS.iter().any(has) {
        Identity::Container
    } else {
        Identity::Instance
    };
    Ok((identity, options))
}
