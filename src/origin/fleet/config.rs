//! How a node finds the fleet's members, and the certificates by which they know each other.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use serde::{Deserialize, Serialize};

/// Every member's certificate has this name. Members come and go, so their addresses cannot be in it.
pub const TLS_NAME: &str = "weightfs-fleet";
/// As a Kubernetes Secret has them: the authority, the holder's own certificate, and its key.
pub const TLS_FILES: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FleetConfig {
    /// Each is `HOST:PORT`.
    pub members: Vec<String>,
    /// The folder of the [`TLS_FILES`].
    pub tls: Option<PathBuf>,
}

/// The contents of the [`TLS_FILES`].
#[derive(PartialEq)]
pub struct Certificates([Vec<u8>; 3]);

impl FleetConfig {
    pub fn parse_member(text: &str) -> Result<String, String> {
        let is_name =
            |host: &str| !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        let is_named = text.rsplit_once(':').is_some_and(|(host, port)| is_name(host) && port.parse::<u16>().is_ok());
        match is_named || text.parse::<SocketAddr>().is_ok() {
            true => Ok(text.to_owned()),
            false => Err("write HOST:PORT with no scheme, such as fleet.example.com:7480".to_owned()),
        }
    }
}

impl Certificates {
    pub fn check(folder: &Path) -> anyhow::Result<()> {
        Self::read(folder)?.for_a_node().map(drop)
    }

    pub(super) fn read(folder: &Path) -> anyhow::Result<Self> {
        let read = |name: &str| {
            let advice = || format!("cannot read {name} in {folder:?}, which must hold {}", TLS_FILES.join(", "));
            std::fs::read(folder.join(name)).with_context(advice)
        };
        let [authority, certificate, key] = TLS_FILES.map(read);
        Ok(Self([authority?, certificate?, key?]))
    }

    /// It trusts the fleet's own authority and no other.
    pub(super) fn for_a_node(&self) -> anyhow::Result<ClientConfig> {
        let [authority, certificate, key] = &self.0;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authority).flatten());
        ensure!(!roots.is_empty(), "the fleet's ca.crt must hold a certificate in PEM form");
        let chain: Vec<_> = CertificateDer::pem_slice_iter(certificate).flatten().collect();
        ensure!(!chain.is_empty(), "the fleet's tls.crt must hold a certificate in PEM form");
        // The parser's complaint could quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(key).ok();
        let key = key.context("the fleet's tls.key must hold a key in PEM form, with no passphrase")?;
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
        let config = builder.with_root_certificates(roots).with_client_auth_cert(chain, key);
        config.context("the fleet's tls.key must be the key of its tls.crt")
    }
}
