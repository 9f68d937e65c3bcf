//! Building the SDK's client: TLS, proxies, addresses and region.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use aws_config::meta::region::{ProvideRegion, RegionProviderChain};
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::{
    BehaviorVersion, IdentityCache, Region, RequestChecksumCalculation, ResponseChecksumValidation,
    StalledStreamProtectionConfig,
};
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::{self, TlsContext, TrustStore, rustls_provider::CryptoMode};
use aws_smithy_runtime_api::client::dns::{DnsFuture, ResolveDns, ResolveDnsError};
use aws_smithy_runtime_api::client::http::{HttpConnectorSettings, SharedHttpConnector, http_client_fn};
use parking_lot::Mutex;
use rustls_pki_types::{CertificateDer, pem::PemObject};

use super::credentials::Refreshing;
use crate::origin::StoreConfig;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) async fn build(config: &StoreConfig) -> anyhow::Result<(aws_sdk_s3::Client, Option<Arc<Refreshing>>)> {
    let connector = connector(config.ca_bundle.as_deref(), true)?;
    let http = http_client_fn(move |_, _| connector.clone());
    let region = region(config).await;
    let mut builder = aws_sdk_s3::Config::builder()
        .behavior_version(BehaviorVersion::v2026_12_14())
        .region(region.clone())
        .http_client(http.clone())
        // Bodies outlive the SDK's retries and its token bucket empties in an outage, so all of that is ours.
        .retry_config(RetryConfig::disabled())
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
        .timeout_config(aws_sdk_s3::config::timeout::TimeoutConfig::disabled())
        .identity_cache(IdentityCache::no_cache())
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
        .force_path_style(config.force_path_style || config.endpoint_url.as_deref().is_some_and(needs_path_style));
    builder.set_endpoint_url(config.endpoint_url.clone());
    if config.no_sign_request {
        return Ok((aws_sdk_s3::Client::from_conf(builder.allow_no_auth().build()), None));
    }
    let credentials = Arc::new(Refreshing::new(config, http, region));
    let shared: Arc<dyn aws_credential_types::provider::ProvideCredentials> = credentials.clone();
    Ok((aws_sdk_s3::Client::from_conf(builder.credentials_provider(shared).build()), Some(credentials)))
}

/// Few private stores have the wildcard DNS that bucket host names need. These hosted ones refuse path style.
fn needs_path_style(endpoint: &str) -> bool {
    let host = endpoint.parse::<http::Uri>().ok().and_then(|uri| uri.host().map(str::to_owned)).unwrap_or_default();
    !["amazonaws.com", "aliyuncs.com", "myqcloud.com", "cwobject.com", "cwlota.com"]
        .iter()
        .any(|end| host.ends_with(end))
}

/// The instance metadata service is not asked: a wrong guess costs one redirect, and asking can cost seconds.
async fn region(config: &StoreConfig) -> Region {
    let mut profile = aws_config::profile::ProfileFileRegionProvider::builder();
    if let Some(name) = &config.profile {
        profile = profile.profile_name(name);
    }
    let chain = RegionProviderChain::first_try(config.region.clone().map(Region::new))
        .or_else(aws_config::environment::EnvironmentVariableRegionProvider::new())
        .or_else(profile.build());
    ProvideRegion::region(&chain).await.unwrap_or(Region::from_static("us-east-1"))
}

/// The `endpoint_url` of a profile in the AWS files.
pub fn profile_endpoint(profile: Option<&str>) -> Option<String> {
    let loader = aws_config::defaults(BehaviorVersion::v2026_12_14()).no_credentials().region("us-east-1");
    let loader = if let Some(name) = profile { loader.profile_name(name) } else { loader };
    let load = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
        runtime.block_on(loader.load()).endpoint_url().map(str::to_owned)
    };
    // On a thread of its own, because the caller may be inside a runtime already.
    std::thread::scope(|scope| scope.spawn(load).join().ok()?)
}

/// Reads a PEM file, and fails here because the SDK would panic on a bad one.
fn ca_certificates(path: &Path) -> anyhow::Result<Vec<u8>> {
    let pem = std::fs::read(path).with_context(|| format!("cannot read the CA bundle {path:?}"))?;
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(&pem).collect::<Result<_, _>>().unwrap_or_default();
    let usable = certificates.iter().all(|der| webpki::anchor_from_trusted_cert(der).is_ok());
    ensure!(usable && !certificates.is_empty(), "the CA bundle {path:?} must hold certificates in PEM form");
    Ok(pem)
}

pub fn connector(ca_bundle: Option<&Path>, uses_proxy: bool) -> anyhow::Result<SharedHttpConnector> {
    let mut trust = TrustStore::default();
    if let Some(path) = ca_bundle {
        trust = trust.with_pem_certificate(ca_certificates(path)?);
    }
    let connector = aws_smithy_http_client::Connector::builder()
        .connector_settings(HttpConnectorSettings::builder().connect_timeout(CONNECT_TIMEOUT).build())
        .proxy_config(if uses_proxy { ProxyConfig::from_env() } else { ProxyConfig::disabled() })
        .tls_provider(tls::Provider::Rustls(CryptoMode::AwsLc))
        .tls_context(TlsContext::builder().with_trust_store(trust).build()?)
        .build_with_resolver(RotatingResolver::default());
    Ok(SharedHttpConnector::new(connector))
}

/// Spreads connections over all the addresses that a name has lately had. S3 answers with a few of many.
#[derive(Clone, Debug, Default)]
struct RotatingResolver(Arc<Rotation>);

#[derive(Debug, Default)]
struct Rotation {
    seen: Mutex<Vec<(String, IpAddr, Instant)>>,
    turn: AtomicUsize,
}

impl Rotation {
    const MEMORY: Duration = Duration::from_secs(30);

    fn rotate(&self, name: &str, fresh: &[IpAddr]) -> Vec<IpAddr> {
        let mut seen = self.seen.lock();
        seen.retain(|(host, address, at)| at.elapsed() < Self::MEMORY && !(host == name && fresh.contains(address)));
        seen.extend(fresh.iter().map(|&address| (name.to_owned(), address, Instant::now())));
        let mut addresses: Vec<IpAddr> = seen.iter().filter(|(host, ..)| host == name).map(|seen| seen.1).collect();
        addresses.sort();
        // The resolver knows which family this machine can reach, so its first choice stays in front.
        let is_preferred = |address: &IpAddr| fresh.first().is_none_or(|first| first.is_ipv4() == address.is_ipv4());
        let (mut preferred, others): (Vec<_>, Vec<_>) = addresses.into_iter().partition(is_preferred);
        let turn = self.turn.fetch_add(1, Ordering::Relaxed) % preferred.len().max(1);
        preferred.rotate_left(turn);
        [preferred, others].concat()
    }
}

impl ResolveDns for RotatingResolver {
    fn resolve_dns<'a>(&'a self, name: &'a str) -> DnsFuture<'a> {
        DnsFuture::new(async move {
            let found = tokio::net::lookup_host((name, 0)).await.map_err(ResolveDnsError::new)?;
            Ok(self.0.rotate(name, &found.map(|address| address.ip()).collect::<Vec<_>>()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_take_turns_over_every_address_seen() {
        let rotation = Rotation::default();
        let [a, b, c]: [IpAddr; 3] = ["10.0.0.1", "10.0.0.2", "10.0.0.3"].map(|text| text.parse().unwrap());
        rotation.rotate("s3", &[a, b]);
        let mut firsts: Vec<IpAddr> = (0..3).map(|_| rotation.rotate("s3", &[c])[0]).collect();
        firsts.sort();
        assert_eq!(firsts, [a, b, c]);
        assert_eq!(rotation.rotate("other", &[a]), [a]);
    }
}
