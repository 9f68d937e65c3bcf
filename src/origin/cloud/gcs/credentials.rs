//! GCS's endpoint and credentials, from where Google's own tools keep them.

use std::path::PathBuf;

use google_cloud_auth::credentials::{external_account, impersonated};
use object_store::gcp::GoogleCloudStorageBuilder;
use serde_json::Value;

use super::super::{Connector, no_retries};
use crate::origin::error::innermost;
use crate::origin::{StoreConfig, Variables};

const DEFAULT_ENDPOINT: &str = "https://storage.googleapis.com";
const KEY_FILES: [&str; 3] =
    ["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH"];
const KEY: &str = "GOOGLE_SERVICE_ACCOUNT_KEY";
const TOKENS: [&str; 2] = ["GOOGLE_OAUTH_ACCESS_TOKEN", "GOOGLE_BEARER_TOKEN"];
/// A parser's message could quote a secret.
const MALFORMED: &str = "Google's credentials are malformed; give the JSON file as it was downloaded";

pub(in crate::origin) fn complete(config: &mut StoreConfig, variables: &Variables) {
    let emulator = variables.get("STORAGE_EMULATOR_HOST").filter(|_| config.endpoint_url.is_none());
    if let Some(host) = emulator {
        config.endpoint_url = Some(if host.contains("://") { host.to_owned() } else { format!("http://{host}") });
        // Google's libraries look for no credentials for an emulator.
        config.no_sign_request |= variables.first_of(&[&KEY_FILES[..], &TOKENS, &[KEY]].concat()).is_none();
    }
    config.endpoint_url.get_or_insert_with(|| variables.get("GOOGLE_BASE_URL").unwrap_or(DEFAULT_ENDPOINT).to_owned());
}

/// Returns a bearer token.
pub(super) async fn load(config: StoreConfig, variables: Variables, connector: Connector) -> Result<String, String> {
    if let Some(token) = variables.first_of(&TOKENS) {
        return Ok(token.to_owned());
    }
    let mut builder = GoogleCloudStorageBuilder::new();
    if let Some(key) = variables.get(KEY) {
        builder = builder.with_service_account_key(key);
    } else if let Some(file) = key_file(&variables) {
        let text = tokio::fs::read_to_string(&file).await.map_err(|error| format!("cannot read {file:?}: {error}"))?;
        let json: Value = serde_json::from_str(&text).map_err(|_| MALFORMED)?;
        builder = match json["type"].as_str() {
            Some("authorized_user") => builder.with_application_credentials(file.to_string_lossy()),
            Some("external_account" | "impersonated_service_account") => return exchange(json).await,
            _ => builder.with_service_account_key(text),
        };
    }
    let builder =
        builder.with_bucket_name(&config.source.bucket).with_retry(no_retries()).with_http_connector(connector);
    let credential = builder.build().map_err(|_| MALFORMED)?.credentials().get_credential().await;
    Ok(credential.map_err(|error| innermost(&error))?.bearer.clone())
}

fn key_file(variables: &Variables) -> Option<PathBuf> {
    KEY_FILES.iter().find_map(|name| variables.path(name)).or_else(|| {
        let folder = variables.path("CLOUDSDK_CONFIG").or_else(|| variables.in_home(".config/gcloud"))?;
        Some(folder.join("application_default_credentials.json")).filter(|file| file.exists())
    })
}

/// Workload identity federation and impersonation, which `object_store` lacks.
async fn exchange(json: Value) -> Result<String, String> {
    let credentials = match json["type"] == "external_account" {
        true => external_account::Builder::new(json).build_access_token_credentials(),
        false => impersonated::Builder::new(json).build_access_token_credentials(),
    };
    Ok(credentials.map_err(|_| MALFORMED)?.access_token().await.map_err(|error| innermost(&error))?.token)
}
