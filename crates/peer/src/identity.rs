//! A node's key, and the TLS settings that use it.

use std::io;
use std::sync::Arc;

use aws_lc_rs::signature::Ed25519KeyPair;
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{ClientConfig, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::verifier::AnyKey;

pub struct Identity {
    pub(crate) public_key: Vec<u8>,
    pub(crate) connector: TlsConnector,
    pub(crate) acceptor: TlsAcceptor,
}

impl Identity {
    /// Returns a new private key, as PKCS #8.
    pub fn generate_key() -> io::Result<Vec<u8>> {
        let key = Ed25519KeyPair::generate().and_then(|key| key.to_pkcs8v1());
        key.map(|key| key.as_ref().into()).map_err(io::Error::other)
    }

    pub fn new(private_key: Vec<u8>) -> io::Result<Self> {
        Self::configure(private_key).map_err(io::Error::other)
    }

    fn configure(private_key: Vec<u8>) -> Result<Self, rustls::Error> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let key =
            provider.key_provider.load_private_key(PrivatePkcs8KeyDer::from(private_key).into())?;
        let public_key = key.public_key().ok_or(rustls::InconsistentKeys::Unknown)?.to_vec();
        let own = Arc::new(CertifiedKey::new(vec![public_key.clone().into()], key));
        let verifier = Arc::new(AnyKey(provider.signature_verification_algorithms));

        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                own.clone(),
            )));
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own)));
        // Each connection proves the keys anew.
        (client.resumption, server.send_tls13_tickets) = (Resumption::disabled(), 0);
        Ok(Self {
            public_key,
            connector: Arc::new(client).into(),
            acceptor: Arc::new(server).into(),
        })
    }
}
