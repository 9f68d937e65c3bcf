//! Reading a file of a commit, with as few resolves as can be. The Hub counts them.

use std::ops::Range;
use std::sync::Arc;

use reqwest::{Response, Url};

use super::client::Client;
use super::names::Repository;
use crate::origin::heading::Heading;
use crate::origin::http::encode_path;
use crate::origin::{Body, ErrorKind, Result, StoreError, Version};

const SHA256_DIGITS: usize = 64;

pub(super) struct Files {
    client: Arc<Client>,
    /// Where each file's bytes are, by its address on the Hub. A signed address lasts about an hour.
    locations: moka::future::Cache<Url, Url>,
}

impl Files {
    pub fn new(client: Arc<Client>) -> Self {
        Self { client, locations: moka::future::Cache::new(4096) }
    }

    /// `path` is the version's in the repository.
    pub async fn get(
        &self,
        repository: &Repository,
        path: &str,
        version: &Version,
        range: &Range<u64>,
    ) -> Result<Body> {
        let address = self.address(repository, path, version)?;
        let response = match self.request(repository, &address, version, range).await {
            Err(error) if has_expired(&error) => self.request(repository, &address, version, range).await,
            outcome => outcome,
        };
        // A repository that was there has more likely been closed to an old token than been removed.
        let response = response.map_err(|error| match error.kind {
            ErrorKind::NoBucket => StoreError { kind: ErrorKind::Denied, ..error },
            ErrorKind::NotFound => StoreError { kind: ErrorKind::Changed, ..error },
            _ => error,
        })?;
        // The commit names the version. Each of the Hub's storages has ETags of its own, and mirrors send none.
        let heading = Heading { etag: None, modified: None, ..Heading::of(&response) };
        match heading.check(version, range) {
            Ok(offset) if heading.size().is_some() => Ok(Body::of(response, offset, false)),
            _ => {
                self.locations.invalidate(&address).await;
                Err(StoreError::new(ErrorKind::Transient, format!("the Hub sent something other than {path}")))
            }
        }
    }

    /// Shows whether the file may be read, and spares its first read the resolve.
    pub async fn locate(&self, repository: &Repository, path: &str, version: &Version) -> Result<()> {
        self.location(repository, &self.address(repository, path, version)?).await.map(drop)
    }

    fn address(&self, repository: &Repository, path: &str, version: &Version) -> Result<Url> {
        let commit =
            version.commit.as_deref().ok_or_else(|| StoreError::new(ErrorKind::Changed, "no commit is known"))?;
        self.client.url(&format!("{}/resolve/{commit}/{}", repository.id, encode_path(path)))
    }

    async fn location(&self, repository: &Repository, address: &Url) -> Result<Url> {
        let resolve = self.client.resolve(repository, address.clone());
        self.locations.try_get_with_by_ref(address, resolve).await.map_err(|error| (*error).clone())
    }

    async fn request(
        &self,
        repository: &Repository,
        address: &Url,
        version: &Version,
        range: &Range<u64>,
    ) -> Result<Response> {
        // The Hub itself serves a file that is not in LFS, so one that is read whole needs no resolve before.
        if version.etag.len() != SHA256_DIGITS && *range == (0..version.size) {
            return self.client.get(repository, address.clone(), Some(range)).await;
        }
        let location = self.location(repository, address).await?;
        let outcome = self.client.get(repository, location.clone(), Some(range)).await;
        // Other flights meet the same refusal, and must not throw away the address that the first of them has got.
        if outcome.as_ref().is_err_and(has_expired) && self.locations.get(address).await == Some(location) {
            self.locations.invalidate(address).await;
        }
        outcome
    }
}

/// The Hub's own refusals have a code, and are not cured by a new address.
fn has_expired(error: &StoreError) -> bool {
    matches!(error.status, 400 | 401 | 403 | 404 | 410) && error.code.is_empty()
}
