//! Keeping credentials fresh. The SDK's cache cannot be told that the store has refused what it holds.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::{StaticConfiguration, WebIdentityTokenCredentialsProvider};
use aws_credential_types::Credentials;
use aws_credential_types::provider::{self, ProvideCredentials, error::CredentialsError, future};
use aws_sdk_s3::config::{Region, SharedHttpClient};
use serde::{Deserialize, Serialize};

use crate::origin::StoreConfig;

/// Keys without an expiry can still be replaced in their file.
const LONGEST_USE: Duration = Duration::from_secs(15 * 60);
/// A store that refuses everything must not turn each request into a call to the token service.
const SHORTEST_USE: Duration = Duration::from_millis(500);
const LOAD_TIMEOUT: Duration = Duration::from_secs(8);

/// The credentials of one Kubernetes volume, as the driver leaves them for the serving process.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VolumeCredentials {
    Keys { access_key_id: String, secret_access_key: String, session_token: Option<String> },
    WebIdentity { role_arn: String, token_file: PathBuf },
}

#[derive(Debug)]
pub(super) struct Refreshing {
    profile: Option<String>,
    file: Option<PathBuf>,
    http: SharedHttpClient,
    region: Region,
    held: tokio::sync::Mutex<Option<Held>>,
    refused: AtomicBool,
}

#[derive(Debug)]
struct Held {
    outcome: Result<Credentials, String>,
    loaded: Instant,
    good_for: Duration,
}

impl Refreshing {
    pub fn new(config: &StoreConfig, http: SharedHttpClient, region: Region) -> Self {
        let (profile, file) = (config.profile.clone(), config.credentials_file.clone());
        Self { profile, file, http, region, held: tokio::sync::Mutex::default(), refused: AtomicBool::new(false) }
    }

    pub fn note_refusal(&self) {
        self.refused.store(true, Ordering::Relaxed);
    }

    async fn current(&self) -> provider::Result {
        let mut held = self.held.lock().await;
        let refused = self.refused.load(Ordering::Relaxed);
        let is_good = |held: &Held| held.loaded.elapsed() < if refused { SHORTEST_USE } else { held.good_for };
        if !held.as_ref().is_some_and(is_good) {
            self.refused.store(false, Ordering::Relaxed);
            let old = held.as_ref().and_then(|old| old.outcome.clone().ok());
            // The request may give up on us in the middle. The next ones then go on with the old keys for a while.
            *held = old.clone().map(|old| Held { outcome: Ok(old), loaded: Instant::now(), good_for: LOAD_TIMEOUT });
            *held = Some(self.renew(old).await);
        }
        held.as_ref().map_or(Err(String::new()), |held| held.outcome.clone()).map_err(CredentialsError::provider_error)
    }

    async fn renew(&self, old: Option<Credentials>) -> Held {
        let loaded = tokio::time::timeout(LOAD_TIMEOUT, self.load()).await;
        let (outcome, good_for) = match loaded.unwrap_or(Err(CredentialsError::provider_timed_out(LOAD_TIMEOUT))) {
            Ok(fresh) => {
                let left = fresh.expiry().map(|at| at.duration_since(SystemTime::now()).unwrap_or_default());
                (Ok(fresh), left.map_or(LONGEST_USE, |left| (left / 2).clamp(SHORTEST_USE, LONGEST_USE)))
            }
            // The old ones may well outlast the token service's trouble.
            Err(_) if old.is_some() => (old.ok_or_else(String::new), Duration::from_secs(5)),
            Err(CredentialsError::CredentialsNotLoaded(_)) => (Err("none were found".to_owned()), SHORTEST_USE),
            Err(error) => (Err(super::error::innermost(&error)), SHORTEST_USE),
        };
        Held { outcome, loaded: Instant::now(), good_for }
    }

    /// Providers are built anew each time, because they remember the files that they have read.
    async fn load(&self) -> provider::Result {
        let providers = ProviderConfig::default().with_http_client(self.http.clone());
        let providers = providers.with_region(Some(self.region.clone()));
        if let Some(file) = &self.file {
            return Self::load_for_volume(file, &providers).await;
        }
        match &self.profile {
            Some(name) => {
                let provider = ProfileFileCredentialsProvider::builder().configure(&providers).profile_name(name);
                provider.build().provide_credentials().await
            }
            None => {
                let chain = DefaultCredentialsChain::builder().region(self.region.clone()).configure(providers);
                chain.build().await.provide_credentials().await
            }
        }
    }

    async fn load_for_volume(file: &Path, providers: &ProviderConfig) -> provider::Result {
        let text = tokio::fs::read(file).await.map_err(CredentialsError::provider_error)?;
        // The parser's message could quote a secret.
        match serde_json::from_slice(&text).map_err(|_| CredentialsError::provider_error("their file is damaged"))? {
            VolumeCredentials::Keys { access_key_id, secret_access_key, session_token } => {
                Ok(Credentials::new(access_key_id, secret_access_key, session_token, None, "volume"))
            }
            VolumeCredentials::WebIdentity { role_arn, token_file } => {
                let session_name = "weightfs".to_owned();
                let role = StaticConfiguration { web_identity_token_file: token_file, role_arn, session_name };
                let provider = WebIdentityTokenCredentialsProvider::builder().configure(providers);
                provider.static_configuration(role).build().provide_credentials().await
            }
        }
    }
}

impl ProvideCredentials for Refreshing {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(self.current())
    }
}
