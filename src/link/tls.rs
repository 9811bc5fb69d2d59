//! Mutual TLS 1.3 with raw public keys. Each end derives an Ed25519 key from the set key and
//! accepts only peers that prove they did the same.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};
use aws_lc_rs::hmac;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, sign::any_eddsa_type};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, ClientConnection, Connection, DigitallySignedStruct,
    DistinguishedName, Error, ServerConfig, ServerConnection, SignatureScheme,
};

use crate::config::SetKey;

/// The PKCS#8 wrapping of an Ed25519 seed (RFC 8410, section 7).
const PKCS8_PREFIX: [u8; 16] =
    [0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20];

pub type PublicKey = CertificateDer<'static>;

pub struct Keys {
    accepted: Arc<Accepted>,
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

fn derive(key: &SetKey) -> Result<Arc<CertifiedKey>> {
    let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key.0), b"pts tls identity 1");
    let signer = any_eddsa_type(&PrivatePkcs8KeyDer::from([&PKCS8_PREFIX, seed.as_ref()].concat()))?;
    let public = signer.public_key().context("the key has no public half")?.to_vec();
    Ok(Arc::new(CertifiedKey::new(vec![public.into()], signer)))
}

impl Keys {
    /// The first key is presented, and all are accepted.
    pub fn new(keys: &[SetKey]) -> Result<Self> {
        let identities = keys.iter().map(derive).collect::<Result<Vec<_>>>()?;
        let presented = identities.first().context("there is no key")?;
        let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256, cipher_suite::TLS13_CHACHA20_POLY1305_SHA256];
        let provider = Arc::new(CryptoProvider { cipher_suites, ..default_provider() });
        let accepted = Arc::new(Accepted {
            keys: identities.iter().flat_map(|identity| identity.cert.clone()).collect(),
            algorithms: provider.signature_verification_algorithms,
        });
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(accepted.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(presented.clone())));
        client.resumption = Resumption::disabled();
        client.enable_sni = false;
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(accepted.clone())
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(presented.clone())));
        server.send_tls13_tickets = 0;
        Ok(Self { accepted, client: Arc::new(client), server: Arc::new(server) })
    }

    pub fn accepts(&self, key: &PublicKey) -> bool {
        self.accepted.check(key).is_ok()
    }

    pub(super) fn dialling(&self) -> io::Result<Connection> {
        let name = ServerName::try_from("pts").map_err(io::Error::other)?;
        Ok(ClientConnection::new(self.client.clone(), name).map_err(explain)?.into())
    }

    pub(super) fn answering(&self) -> io::Result<Connection> {
        Ok(ServerConnection::new(self.server.clone()).map_err(explain)?.into())
    }
}

pub(super) fn explain(error: Error) -> io::Error {
    match error {
        Error::InvalidCertificate(_) | Error::AlertReceived(AlertDescription::AccessDenied) => {
            let cure = "the two nodes have different set keys; copy set.key from one to the other and run `ptsconfigure -reload`";
            io::Error::new(io::ErrorKind::PermissionDenied, cure)
        }
        Error::InvalidMessage(_) => {
            io::Error::new(io::ErrorKind::InvalidData, format!("the peer does not speak pts ({error})"))
        }
        other => io::Error::new(io::ErrorKind::InvalidData, format!("TLS failed: {other}")),
    }
}

#[derive(Debug)]
struct Accepted {
    keys: Vec<PublicKey>,
    algorithms: WebPkiSupportedAlgorithms,
}

type SignatureCheck = Result<HandshakeSignatureValid, Error>;

impl Accepted {
    fn check(&self, key: &CertificateDer<'_>) -> Result<(), Error> {
        let known = self.keys.iter().any(|accepted| accepted == key);
        if known { Ok(()) } else { Err(CertificateError::ApplicationVerificationFailure.into()) }
    }
}

/// The methods that the two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> SignatureCheck {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> SignatureCheck {
            verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signed, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Accepted {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for Accepted {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}
