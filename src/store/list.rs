//! Asking what exists.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::bail;
use aws_sdk_s3::types::EncodingType;

use super::{ErrorKind, Result, Store, StoreError, Version, bare_etag, request};

const PATIENCE: Duration = Duration::from_secs(3);
const CHECK_LIMIT: Duration = Duration::from_secs(4);

/// One page of a listing. Paths are below the prefix, and those of directories end in a slash.
#[derive(Default)]
pub struct Page {
    pub objects: Vec<Version>,
    pub directories: Vec<String>,
    pub next: Option<String>,
}

#[derive(PartialEq)]
pub enum Access {
    Listable,
    Empty,
    /// Known paths may still be readable.
    ListingDenied,
}

impl Store {
    /// Lists the paths that start with `start`: one level of them, or with `deep` all.
    pub async fn list(&self, start: &str, deep: bool, most: i32, token: Option<&str>, limit: Duration) -> Result<Page> {
        let output = self.retry(limit, PATIENCE, || async {
            let request = request!(self, list_objects_v2)
                .prefix(self.key(start))
                .set_delimiter((!deep).then(|| "/".to_owned()))
                .max_keys(most)
                .set_continuation_token(token.map(str::to_owned))
                .encoding_type(EncodingType::Url);
            self.timed(request.send()).await
        });
        let output = output.await?;
        if output.name().is_none() && output.is_truncated().is_none() {
            return Err(StoreError::new(ErrorKind::Rejected, "the answer is not an S3 listing"));
        }
        let encoded = output.encoding_type().is_some();
        let path = |key: Option<&str>| {
            let key = if encoded { decode_key(key?)? } else { key?.to_owned() };
            key.strip_prefix(&self.config.source.prefix).filter(|path| path.starts_with(start)).map(str::to_owned)
        };
        let objects = output.contents().iter().filter_map(|object| {
            let (size, modified) = (object.size()?.try_into().ok()?, object.last_modified().map_or(0, |at| at.secs()));
            Some(Version { path: path(object.key())?, size, etag: bare_etag(object.e_tag()), modified })
        });
        let next = output.next_continuation_token().filter(|next| !next.is_empty());
        let next = next.filter(|_| output.is_truncated() != Some(false));
        if next.is_some() && next == token || next.is_none() && output.is_truncated() == Some(true) {
            return Err(StoreError::new(ErrorKind::Rejected, "the store cut a listing short and gave no way to go on"));
        }
        Ok(Page {
            objects: objects.collect(),
            directories: output.common_prefixes().iter().filter_map(|common| path(common.prefix())).collect(),
            next: next.map(str::to_owned),
        })
    }

    /// Every object whose path starts with `start`, or `None` if there are more than `most`.
    pub async fn list_all(&self, start: &str, most: usize, limit: Duration) -> Result<Option<Vec<Version>>> {
        let mut page = self.list(start, true, 1000, None, limit).await?;
        let mut objects = page.objects;
        while let Some(token) = page.next.filter(|_| objects.len() <= most) {
            page = self.list(start, true, 1000, Some(&token), limit).await?;
            objects.append(&mut page.objects);
        }
        Ok((objects.len() <= most).then_some(objects))
    }

    /// Whether any object's path starts with `start`.
    pub async fn has_any(&self, start: &str, limit: Duration) -> Result<bool> {
        let mut page = self.list(start, false, 1, None, limit).await?;
        while let Some(token) = page.next.take().filter(|_| page.objects.is_empty() && page.directories.is_empty()) {
            page = self.list(start, false, 1000, Some(&token), limit).await?;
        }
        Ok(!page.objects.is_empty() || !page.directories.is_empty())
    }

    pub async fn head(&self, path: &str, limit: Duration) -> Result<Version> {
        let head = || self.timed(request!(self, head_object).key(self.key(path)).send());
        let output = self.retry(limit, PATIENCE, head).await?;
        let size = output.content_length().and_then(|length| length.try_into().ok());
        let size = size.ok_or_else(|| StoreError::new(ErrorKind::Rejected, "the store gave no size"))?;
        let modified = output.last_modified().map_or(0, |at| at.secs());
        Ok(Version { path: path.to_owned(), size, etag: bare_etag(output.e_tag()), modified })
    }

    /// Finds out within seconds whether the bucket can be used, and if not, says what to change.
    pub async fn check(&self, start: &str) -> anyhow::Result<Access> {
        let (bucket, endpoint) = (&self.config.source.bucket, self.config.endpoint_name());
        let error = match self.has_any(start, CHECK_LIMIT).await {
            Ok(true) => return Ok(Access::Listable),
            Ok(false) => return Ok(Access::Empty),
            Err(error) => error,
        };
        // Some stores answer an unknown key with a plain AccessDenied, and say the rest in words.
        let is_about_keys = ["No such key", "Invalid signature"].iter().any(|words| error.message.contains(words));
        let advice = match error.kind {
            ErrorKind::Denied if !is_about_keys => return Ok(Access::ListingDenied),
            ErrorKind::Denied | ErrorKind::Credentials => {
                "the credentials are missing or refused; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, use \
                 --profile, or use --no-sign-request for a public bucket"
                    .to_owned()
            }
            ErrorKind::NoBucket | ErrorKind::NotFound => format!("{endpoint} has no bucket {bucket}; check its name"),
            ErrorKind::Moved => format!("the bucket {bucket} is in another region; name it in --region"),
            ErrorKind::Transient if error.message.contains("certificate") => {
                format!("the certificate of {endpoint} is not trusted; give its CA in --ca-bundle")
            }
            ErrorKind::Transient => format!("cannot reach {endpoint}; check --endpoint-url, --region and the network"),
            _ => format!("{endpoint} does not answer as S3 does; check --endpoint-url"),
        };
        bail!(anyhow::Error::new(error).context(advice))
    }

    async fn timed<T, E: Into<StoreError>>(
        &self,
        request: impl Future<Output = std::result::Result<T, E>>,
    ) -> Result<T> {
        let start = Instant::now();
        self.link.requests.fetch_add(1, Ordering::Relaxed);
        let output = request.await.map_err(Into::into)?;
        self.link.note_latency(start.elapsed());
        Ok(output)
    }
}

/// S3 encodes keys as a form would: a plus is a space, and a real plus is `%2B`.
pub(super) fn decode_key(key: &str) -> Option<String> {
    Some(percent_encoding::percent_decode_str(&key.replace('+', " ")).decode_utf8().ok()?.into_owned())
}
