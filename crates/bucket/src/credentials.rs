//! Credentials that `aws-config` gets from STS, SSO, a program or a container's credential service,
//! renewed before they expire.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_config::ecs::EcsCredentialsProvider;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::retry::RetryConfig;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use mica_api::{ErrorKind, Result};
use mica_store::bucket::BucketError;
use object_store::CredentialProvider;
use object_store::aws::{AwsCredential, AwsCredentialProvider};
use tokio::sync::Mutex;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;

use crate::http::{Http, brief, causes, find};
use crate::identity::CONTAINER_URIS;
use crate::options::Options;
use crate::profile::Profile;

const RENEW_BEFORE_EXPIRY: Duration = Duration::from_secs(5 * 60);
/// The requests that have waited for a renewal share its failure, and do not each try again.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(60);

pub fn of_profile(profile: &Profile, options: &Options, http: Http) -> AwsCredentialProvider {
    let mut builder = ProfileFileCredentialsProvider::builder()
        .configure(&provider_config(options, &http))
        .profile_files(profile.files.clone())
        .profile_name(profile.name());
    if !options.instance_metadata {
        let refuse = provide_credentials_fn(|| async {
            Err(CredentialsError::invalid_configuration(BucketError::Denied(
                "cannot be used, because the AWS profile takes its credentials from the instance metadata service. Put `instance-metadata = true` in the config to allow that.".into(),
            )))
        });
        builder = builder.with_custom_provider("Ec2InstanceMetadata", refuse);
    }
    Renewing::provider(builder.build(), http)
}

pub fn of_container(options: &Options, http: Http) -> Result<AwsCredentialProvider> {
    // `aws-config` reads these variables from the process itself.
    let is_own = |name| {
        std::env::var(name).ok().as_deref().map(str::trim).filter(|it| !it.is_empty())
            == options.get(name)
    };
    if !CONTAINER_URIS.into_iter().all(is_own) {
        return Err(ErrorKind::Failed.error(
            "the daemon was started without this container's AWS_CONTAINER_CREDENTIALS variables. Restart it with them set.",
        ));
    }
    let builder = EcsCredentialsProvider::builder().configure(&provider_config(options, &http));
    Ok(Renewing::provider(builder.build(), http))
}

/// The region is always given, since the library would ask the metadata service for it. Retries
/// are left to the store crate.
fn provider_config(options: &Options, http: &Http) -> ProviderConfig {
    let connector = SharedHttpConnector::new(http.clone());
    let region = options.get("AWS_REGION").unwrap_or("us-east-1");
    ProviderConfig::without_region()
        .with_region(Some(Region::new(region.to_owned())))
        .with_behavior_version(Some(BehaviorVersion::latest()))
        .with_retry_config(RetryConfig::disabled())
        .with_http_client(http_client_fn(move |_, _| connector.clone()))
}

impl HttpConnector for Http {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let http = self.clone();
        let exchange = async move {
            let request = request.try_into_http1x()?;
            let request = request.map(|body| body.bytes().unwrap_or_default().to_vec().into());
            let (head, body) = http.send(request).await?.into_parts();
            let reply = http::Response::from_parts(head, SdkBody::from(body.bytes().await?));
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(HttpResponse::try_from(reply)?)
        };
        HttpConnectorFuture::new(async move { exchange.await.map_err(ConnectorError::io) })
    }
}

#[derive(Debug)]
struct Renewing {
    source: SharedCredentialsProvider,
    http: Http,
    lease: Arc<Mutex<Option<Lease>>>,
}

/// The outcome of asking for credentials. A time that is `None` never comes.
#[derive(Clone, Debug)]
struct Lease {
    credential: Result<Arc<AwsCredential>, BucketError>,
    expires: Option<SystemTime>,
    renew_at: Option<SystemTime>,
}

impl Lease {
    fn granted(credential: AwsCredential, expires: Option<SystemTime>, now: SystemTime) -> Self {
        let renew_at = expires.map(|expires| {
            let lifetime = expires.duration_since(now).unwrap_or_default();
            now + lifetime
                .saturating_sub(RENEW_BEFORE_EXPIRY)
                .max(lifetime / 2)
                .max(PAUSE_AFTER_FAILURE)
        });
        Self { credential: Ok(Arc::new(credential)), expires, renew_at }
    }

    /// The old credentials serve until they expire.
    fn failed(old: Option<Self>, error: BucketError, now: SystemTime) -> Self {
        let renew_at = Some(now + PAUSE_AFTER_FAILURE);
        match old {
            Some(old) if old.expires > renew_at => Self { renew_at, ..old },
            _ => Self { credential: Err(error), expires: None, renew_at },
        }
    }

    fn is_current(&self, now: SystemTime) -> bool {
        self.renew_at.is_none_or(|renew_at| now < renew_at)
    }
}

impl Renewing {
    fn provider(source: impl ProvideCredentials + 'static, http: Http) -> AwsCredentialProvider {
        Arc::new(Self {
            source: SharedCredentialsProvider::new(source),
            http,
            lease: Arc::default(),
        })
    }

    async fn current(&self) -> Result<Arc<AwsCredential>, BucketError> {
        let mut lease = self.lease.clone().lock_owned().await;
        if let Some(lease) = lease.as_ref().filter(|lease| lease.is_current(self.http.now())) {
            return lease.credential.clone();
        }
        let (source, http) = (self.source.clone(), self.http.clone());
        // The renewal has a task of its own, so that a slow one outlives the request that gives up on it.
        let renewal = tokio::spawn(async move {
            let renewed = match fetch(&source).await {
                Ok((credential, expires)) => Lease::granted(credential, expires, http.now()),
                Err(error) => Lease::failed(lease.take(), error, http.now()),
            };
            lease.insert(renewed).credential.clone()
        });
        renewal.await.unwrap_or_else(|_| Err(BucketError::unavailable("mica is stopping")))
    }
}

async fn fetch(
    source: &SharedCredentialsProvider,
) -> Result<(AwsCredential, Option<SystemTime>), BucketError> {
    // The library logs each step, with the ids of keys.
    let asking = source.provide_credentials().with_subscriber(Dispatch::none());
    let found = tokio::time::timeout(TIMEOUT, asking)
        .await
        .map_err(|_| BucketError::Unavailable(no_credentials("no answer in a minute")))?
        .map_err(|error| explain(&error))?;
    let (key_id, token) = (found.access_key_id(), found.session_token());
    // The signer would panic on a value that cannot be part of a header.
    if !key_id.chars().chain(token.unwrap_or_default().chars()).all(|c| c.is_ascii_graphic()) {
        return Err(BucketError::Denied(no_credentials("the key or its token is malformed")));
    }
    let secret_key = found.secret_access_key().into();
    let credential =
        AwsCredential { key_id: key_id.into(), secret_key, token: token.map(Into::into) };
    Ok((credential, found.expiry()))
}

fn explain(error: &CredentialsError) -> BucketError {
    find(error).cloned().unwrap_or_else(|| {
        let specific = causes(error).filter(|cause| !cause.is::<CredentialsError>());
        let texts: Vec<_> = specific.take(3).map(brief).collect();
        BucketError::Denied(no_credentials(&texts.join(": ")))
    })
}

fn no_credentials(cause: &str) -> String {
    format!(
        "cannot be used, because getting AWS credentials failed ({cause}). Check the profile with `aws sts get-caller-identity`; an SSO login is renewed with `aws sso login`."
    )
}

#[async_trait]
impl CredentialProvider for Renewing {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let wrap = |error| object_store::Error::Generic { store: "S3", source: Box::new(error) };
        self.current().await.map_err(wrap)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn granted(expires: Option<u64>) -> Lease {
        let credential =
            AwsCredential { key_id: "id".into(), secret_key: "key".into(), token: None };
        Lease::granted(credential, expires.map(at), at(1000))
    }

    #[test]
    fn credentials_are_renewed_before_they_expire_but_not_for_every_request() {
        for (expires, renew_at) in [(4600, 4300), (1060, 1030), (0, 1001)] {
            let lease = granted(Some(expires));
            assert!(lease.is_current(at(renew_at - 1)) && !lease.is_current(at(renew_at)));
        }
        assert!(granted(None).is_current(at(1 << 40)));
    }

    #[test]
    fn failed_renewal_keeps_the_old_credentials_until_they_expire() {
        let fail = |old, now| Lease::failed(Some(old), BucketError::NoBucket, at(now));
        let kept = fail(granted(Some(4600)), 4400);
        assert!(kept.credential.is_ok() && !kept.is_current(at(4401)));
        assert!(fail(kept, 4600).credential.is_err());
    }
}
