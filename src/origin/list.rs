//! Asking what exists.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::bail;

use super::{ErrorKind, Page, Query, Result, Store, Version};

const PATIENCE: Duration = Duration::from_secs(3);
const CHECK_LIMIT: Duration = Duration::from_secs(4);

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
        let query = Query { start, deep, most, token };
        self.retry(limit, PATIENCE, || self.timed(self.origin.list(query))).await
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
        Ok(!self.first_paths(start, 1, limit).await?.is_empty())
    }

    /// At least `count` of the paths one level below `start`, if there are so many. Those of directories end in a slash.
    pub async fn first_paths(&self, start: &str, count: usize, limit: Duration) -> Result<Vec<String>> {
        let mut page = self.list(start, false, count as i32, None, limit).await?;
        let mut paths = Vec::new();
        loop {
            paths.extend(page.objects.into_iter().map(|object| object.path).chain(page.directories));
            match page.next {
                Some(token) if paths.len() < count => page = self.list(start, false, 1000, Some(&token), limit).await?,
                _ => return Ok(paths),
            }
        }
    }

    pub async fn head(&self, path: &str, limit: Duration) -> Result<Version> {
        self.retry(limit, PATIENCE, || self.timed(self.origin.stat(path))).await
    }

    /// Finds out within seconds whether the bucket can be used, and if not, says what to change.
    pub async fn check(&self, start: &str) -> anyhow::Result<Access> {
        let (bucket, endpoint) = (&self.config().source.bucket, self.config().endpoint_name());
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

    pub(super) async fn timed<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let start = Instant::now();
        self.link.requests.fetch_add(1, Ordering::Relaxed);
        let output = request.await?;
        self.link.note_latency(start.elapsed());
        Ok(output)
    }
}
