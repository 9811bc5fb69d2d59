//! Reads the files that the `ETCD_*` parameters name: whom pts trusts, and who it says it is. Touches the disk.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use super::messages::AuthenticateRequest;
use crate::config::{Home, PoolConfig};

fn read_file(home: &Home, param: &str, path: &Path) -> Result<Vec<u8>> {
    std::fs::read(home.path().join(path)).with_context(|| format!("cannot read {param} {}", path.display()))
}

fn read_certificates(home: &Home, param: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = read_file(home, param, path)?;
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(&pem).map_while(Result::ok).collect();
    ensure!(!certificates.is_empty(), "{param} {} holds no certificate; name a PEM file", path.display());
    Ok(certificates)
}

fn read_authorities(home: &Home, config: &PoolConfig, urls: &[String]) -> Result<RootCertStore> {
    let certificates = match &config.etcd_ca {
        Some(path) => read_certificates(home, "ETCD_CA", path)?,
        None if urls.iter().any(|url| url.starts_with("https:")) => rustls_native_certs::load_native_certs().certs,
        // Reading the system's authorities takes milliseconds, which every command would pay.
        None => Vec::new(),
    };
    let mut authorities = RootCertStore::empty();
    authorities.add_parsable_certificates(certificates);
    Ok(authorities)
}

/// Checks the files even if no URL needs them, so that `ptsconfigure` refuses a bad one when it is named.
pub fn read_tls(home: &Home, config: &PoolConfig, urls: &[String]) -> Result<Arc<ClientConfig>> {
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(read_authorities(home, config, urls)?);
    let mut tls = match (&config.etcd_cert, &config.etcd_key) {
        (Some(cert_path), Some(key_path)) => {
            let chain = read_certificates(home, "ETCD_CERT", cert_path)?;
            let pem = read_file(home, "ETCD_KEY", key_path)?;
            let mismatch = || format!("ETCD_KEY {} is not the PEM private key of ETCD_CERT", key_path.display());
            let key = PrivateKeyDer::from_pem_slice(&pem).ok().with_context(mismatch)?;
            builder.with_client_auth_cert(chain, key).ok().with_context(mismatch)?
        }
        (None, None) => builder.with_no_client_auth(),
        _ => bail!("set both ETCD_CERT and ETCD_KEY, or neither"),
    };
    tls.alpn_protocols = vec![b"h2".into()];
    Ok(tls.into())
}

pub fn read_login(home: &Home, config: &PoolConfig) -> Result<Option<AuthenticateRequest>> {
    let Some(path) = &config.etcd_auth_file else { return Ok(None) };
    let text = String::from_utf8(read_file(home, "ETCD_AUTH_FILE", path)?).unwrap_or_default();
    let mut lines = text.trim_start_matches('\u{feff}').lines();
    let (name, password) = lines
        .find(|line| !line.trim().is_empty() && !line.starts_with('#'))
        .and_then(|line| line.split_once(':'))
        .with_context(|| format!("ETCD_AUTH_FILE {} must hold one line, USER:PASSWORD", path.display()))?;
    Ok(Some(AuthenticateRequest { name: name.trim().into(), password: password.into() }))
}
