//! Mutual TLS 1.3 with raw public keys. Each end derives an Ed25519 key from the set key and
//! accepts only peers that prove they did the same.
//!
//! A directory's key works alike. The caller names it in place of a server's name, so that the collector knows which
//! identity to show.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};
use aws_lc_rs::hmac;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, sign::any_eddsa_type};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, ClientConnection, Connection, DigitallySignedStruct,
    DistinguishedName, Error, ServerConfig, ServerConnection, SignatureScheme,
};

use crate::config::{CollectedDir, DirKey, Home, SetKey};

/// The PKCS#8 wrapping of an Ed25519 seed (RFC 8410, section 7).
const PKCS8_PREFIX: [u8; 16] =
    [0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20];

pub type PublicKey = CertificateDer<'static>;

pub struct Keys {
    /// The set keys, and the granted ones.
    accepted: Arc<Accepted>,
    client: Arc<ClientConfig>,
    server_name: String,
    server: Arc<ServerConfig>,
    /// The directory that each granted key opens.
    granted: Vec<(PublicKey, CollectedDir)>,
    /// For each key that a collector has granted this node, keys that show only that one.
    held: Vec<(CollectedDir, Arc<Self>)>,
}

/// One secret, as TLS uses it.
struct Identity {
    signer: Arc<CertifiedKey>,
    public: PublicKey,
}

impl Identity {
    fn derive(secret: &[u8; 32]) -> Result<Self> {
        let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), b"pts tls identity 1");
        let signer = any_eddsa_type(&PrivatePkcs8KeyDer::from([&PKCS8_PREFIX, seed.as_ref()].concat()))?;
        let public = PublicKey::from(signer.public_key().context("the key has no public half")?.to_vec());
        Ok(Self { signer: Arc::new(CertifiedKey::new(vec![public.clone()], signer)), public })
    }

    fn server_name(&self) -> String {
        format!("key-{}", hex::encode(crate::wire::hash(&self.public)))
    }
}

/// What the answering end shows.
#[derive(Debug)]
struct Presented {
    set: Arc<CertifiedKey>,
    granted_by_name: HashMap<String, Arc<CertifiedKey>>,
}

impl ResolvesServerCert for Presented {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(hello.server_name().and_then(|name| self.granted_by_name.get(name)).unwrap_or(&self.set).clone())
    }

    fn only_raw_public_keys(&self) -> bool {
        true
    }
}

impl Keys {
    /// The first key is presented, and all are accepted.
    pub fn new(keys: &[SetKey]) -> Result<Self> {
        Self::build(keys, &[], false)
    }

    /// With the keys to directories that the home holds and has granted.
    pub fn of_home(home: &Home) -> Result<Self> {
        let own = home.keys()?;
        let hold = |key: DirKey| Ok((key.dir, Arc::new(Self::build(&[SetKey(key.secret)], &[], true)?)));
        let held = own.dirs.into_iter().map(hold).collect::<Result<_>>()?;
        Ok(Self { held, ..Self::build(&own.set, &home.granted_keys()?, false)? })
    }

    fn build(keys: &[SetKey], granted_keys: &[DirKey], names_its_key: bool) -> Result<Self> {
        let set = keys.iter().map(|key| Identity::derive(&key.0)).collect::<Result<Vec<_>>>()?;
        let granted = granted_keys.iter().map(|key| Identity::derive(&key.secret)).collect::<Result<Vec<_>>>()?;
        let presented = set.first().context("there is no key")?;
        let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256, cipher_suite::TLS13_CHACHA20_POLY1305_SHA256];
        let provider = Arc::new(CryptoProvider { cipher_suites, ..default_provider() });
        let accepting = |others: &[Identity]| {
            let keys = set.iter().chain(others).map(|identity| identity.public.clone()).collect();
            Arc::new(Accepted { keys, algorithms: provider.signature_verification_algorithms })
        };
        // The holder of a granted key may call, and must never pass for a node of the set.
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(accepting(&[]))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(presented.signer.clone())));
        client.resumption = Resumption::disabled();
        client.enable_sni = names_its_key;
        let accepted = accepting(&granted);
        let granted_by_name = granted.iter().map(|key| (key.server_name(), key.signer.clone())).collect();
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(accepted.clone())
            .with_cert_resolver(Arc::new(Presented { set: presented.signer.clone(), granted_by_name }));
        server.send_tls13_tickets = 0;
        Ok(Self {
            accepted,
            client: Arc::new(client),
            server_name: presented.server_name(),
            server: Arc::new(server),
            granted: granted.into_iter().zip(granted_keys).map(|(own, key)| (own.public, key.dir.clone())).collect(),
            held: Vec::new(),
        })
    }

    pub fn takes_calls_with(&self, key: &PublicKey) -> bool {
        self.accepted.check(key).is_ok()
    }

    /// Whether a peer that this node has dialled may show this key.
    pub fn may_dial(&self, key: &PublicKey) -> bool {
        self.takes_calls_with(key) || self.held.iter().any(|(_, held)| held.takes_calls_with(key))
    }

    /// The only directory that a caller with this key may use. `None` for a set key.
    pub fn dir_opened_by(&self, key: &PublicKey) -> Option<&CollectedDir> {
        self.granted.iter().find(|(granted, _)| granted == key).map(|(_, dir)| dir)
    }

    /// The keys that this node holds to a directory of that name. Several collectors may have one.
    pub(super) fn held_for(&self, dir: Option<&CollectedDir>) -> Vec<Arc<Self>> {
        self.held.iter().filter(|(opened, _)| Some(opened) == dir).map(|(_, keys)| keys.clone()).collect()
    }

    /// A directory to which this node holds a key.
    pub(super) fn some_held_dir(&self) -> Option<CollectedDir> {
        self.held.first().map(|(dir, _)| dir.clone())
    }

    pub(super) fn dialling(&self) -> io::Result<Connection> {
        let name = ServerName::try_from(self.server_name.clone()).map_err(io::Error::other)?;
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
