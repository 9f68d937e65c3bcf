//! Which bucket, and how to reach it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A bucket and a prefix, which is empty or ends in a slash.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub bucket: String,
    pub prefix: String,
}

impl Source {
    pub fn new(bucket: &str, prefix: &str) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric())
            || bucket.len() > 255
            || !bucket.chars().all(allowed)
        {
            return Err(format!("{bucket:?} is not a bucket name; write s3://BUCKET or s3://BUCKET/PREFIX"));
        }
        let prefix = prefix.trim_matches('/');
        if prefix.split('/').any(|part| part == "." || part == "..") || prefix.contains('\0') || prefix.len() > 1023 {
            return Err(format!(
                "{prefix:?} is not a usable prefix; write it out without . or .., in under 1,024 bytes"
            ));
        }
        Ok(Self {
            bucket: bucket.to_owned(),
            prefix: if prefix.is_empty() { String::new() } else { format!("{prefix}/") },
        })
    }
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rest = text.strip_prefix("s3://").unwrap_or(text);
        if let Some((scheme, _)) = rest.split_once("://") {
            return Err(format!(
                "{scheme}:// names no bucket; write s3://BUCKET and give the server in --endpoint-url"
            ));
        }
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        Self::new(bucket, prefix)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s3://{}/{}", self.bucket, self.prefix)
    }
}

/// Holds no secret, so it may be logged and handed to other processes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoreConfig {
    pub source: Source,
    pub endpoint_url: Option<String>,
    pub region: Option<String>,
    pub profile: Option<String>,
    pub no_sign_request: bool,
    /// A file of [`super::VolumeCredentials`], to be used instead of the usual chain.
    pub credentials_file: Option<PathBuf>,
    pub force_path_style: bool,
    pub ca_bundle: Option<PathBuf>,
    pub requester_pays: bool,
    pub expected_bucket_owner: Option<String>,
    pub sse: Option<String>,
    pub sse_kms_key_id: Option<String>,
    pub storage_class: Option<String>,
    pub part_size: Option<u64>,
}

impl StoreConfig {
    /// Checks an endpoint and gives it one spelling, because it is part of every cached object's name.
    pub fn parse_endpoint(text: &str) -> Result<String, String> {
        let uri = text.parse::<http::Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        match uri.as_ref().and_then(|uri| Some((uri, uri.scheme_str()?, uri.authority()?.as_str()))) {
            Some((uri, scheme, host)) if !host.contains('@') && uri.query().is_none() && !text.contains('#') => {
                Ok(format!("{scheme}://{}{}", host.to_ascii_lowercase(), uri.path().trim_end_matches('/')))
            }
            _ => Err("an endpoint is http://HOST[:PORT] or https://HOST[:PORT], with no credentials in it".to_owned()),
        }
    }

    pub fn endpoint_name(&self) -> &str {
        self.endpoint_url.as_deref().unwrap_or("AWS")
    }
}
