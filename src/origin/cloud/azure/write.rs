//! Changing a container. Parts are blocks, which a conditional request commits.

use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Method, Response};
use serde::Deserialize;

use super::super::Request;
use super::super::request::{parse_xml, url_of};
use super::super::write::{Writes, etag_of, span_of};
use super::{Azure, COPY_SOURCE};
use crate::origin::heading::quoted_etag;
use crate::origin::http::{encode, header};
use crate::origin::write::unless_missing;
use crate::origin::{
    ErrorKind, Expect, Part, PartSource, Properties, Result, Span, StoreError, Target, Version, Writer, Written,
};

/// Azure tells of a copy's end only when it is asked.
const COPY_POLL: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Tags {
    tag_set: TagSet,
}

#[derive(Deserialize)]
struct TagSet {
    #[serde(default, rename = "Tag")]
    tags: Vec<Tag>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Tag {
    key: String,
    value: String,
}

#[async_trait]
impl Writer for Writes<'_, Azure> {
    async fn written_at(&self, path: &str) -> Result<Option<Written>> {
        self.read_token(path).await
    }

    async fn properties(&self, path: &str) -> Result<Properties> {
        let (mut properties, response) = self.read_properties(path).await?;
        if response.is_some_and(|response| header(&response, "x-ms-tag-count").is_some_and(|count| count != "0")) {
            match self.store.retry_change(|| self.read_tags(path)).await {
                Ok(tags) => properties.tags = tags,
                Err(error) if error.may_pass() => return Err(error),
                Err(error) => tracing::warn!(path, "the object's tags will not be kept: {error}"),
            }
        }
        Ok(properties)
    }

    async fn put(&self, target: Target<'_>, content: Option<Span>) -> Result<Version> {
        let start = || async { Ok(self.creating(target).header("x-ms-blob-type", "BlockBlob")) };
        let response = self.upload(content.as_ref(), start).await?;
        Ok(target.made(content.as_ref().map_or(0, Span::length), etag_of(&response)?))
    }

    async fn copy(&self, from: &Version, target: Target<'_>) -> Result<Version> {
        let attempt = || async {
            let request = self
                .creating(target)
                .header(COPY_SOURCE, url_of(&self.cloud.config, &self.cloud.config.key(&from.path)))
                .header_if("x-ms-source-if-match", quoted_etag(from));
            self.await_copy(target.path, self.cloud.send(request).await?).await
        };
        self.assemble(target, from.size, attempt).await
    }

    /// Azure knows of no uploads.
    async fn begin(&self, _: Target<'_>) -> Result<String> {
        Ok(String::new())
    }

    /// Each call makes a block of its own, so a request that was given up and lands late cannot replace a newer one.
    async fn send_part(&self, path: &str, _: &str, index: u64, source: PartSource<'_>) -> Result<Part> {
        let id = BASE64_STANDARD.encode(format!("{:032x}", fastrand::u128(..)));
        let start =
            || async { Ok(self.cloud.request(Method::PUT, path).parameter("comp", "block").parameter("blockid", &id)) };
        self.upload(Some(&span_of(source)?), start).await?;
        Ok(Part { index, etag: Some(id) })
    }

    async fn complete(&self, target: Target<'_>, _: &str, parts: &[Part], size: u64) -> Result<Version> {
        let blocks: String =
            parts.iter().flat_map(|part| &part.etag).map(|id| format!("<Latest>{id}</Latest>")).collect();
        let attempt = || async {
            let list = format!(r#"<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>"#);
            etag_of(&self.cloud.send(self.creating(target).parameter("comp", "blocklist").xml(list)).await?)
        };
        self.assemble(target, size, attempt).await
    }

    /// There is no request for it. Azure drops blocks that were never committed after a week.
    async fn abort(&self, _: &str, _: &str) {}

    async fn delete(&self, version: &Version) -> Result<()> {
        let request = || self.cloud.request(Method::DELETE, &version.path).header_if("if-match", quoted_etag(version));
        match self.store.retry_change(|| self.cloud.send(request())).await {
            // A blob that has gone fails the condition too.
            Err(error) if error.kind == ErrorKind::Changed && self.read_token(&version.path).await?.is_none() => Ok(()),
            outcome => unless_missing(outcome.map(drop)),
        }
    }

    async fn delete_marker(&self, path: &str) -> Result<()> {
        self.remove(path).await
    }
}

impl Writes<'_, Azure> {
    /// Starts a request that makes an object.
    fn creating(&self, target: Target<'_>) -> Request {
        let tag = |(key, value): &(String, String)| format!("{}={}", encode(key), encode(value));
        let tags: Vec<String> = target.properties.tags.iter().map(tag).collect();
        Self::describe(self.cloud.request(Method::PUT, target.path), target, "x-ms-blob-")
            .header_if("x-ms-tags", (!tags.is_empty()).then(|| tags.join("&")))
            .header_if("x-ms-access-tier", self.cloud.config.storage_class.as_ref())
            .header_if("if-match", target.expect.and_then(Expect::version).and_then(quoted_etag))
            .header_if("if-none-match", (target.expect == Some(&Expect::Nothing)).then_some("*"))
    }

    async fn read_tags(&self, path: &str) -> Result<Vec<(String, String)>> {
        let response = self.cloud.send(self.cloud.request(Method::GET, path).parameter("comp", "tags")).await?;
        let Tags { tag_set } = parse_xml(&response.bytes().await?)?;
        Ok(tag_set.tags.into_iter().map(|tag| (tag.key, tag.value)).collect())
    }

    /// Returns the copy's ETag. Within one account a copy is mostly over when it is answered.
    async fn await_copy(&self, path: &str, mut response: Response) -> Result<String> {
        let id = header(&response, "x-ms-copy-id").map(str::to_owned);
        while header(&response, "x-ms-copy-status") == Some("pending") {
            tokio::time::sleep(COPY_POLL).await;
            response = self.store.retry_change(|| self.cloud.head(path)).await?.1;
        }
        if header(&response, "x-ms-copy-status") != Some("success")
            || header(&response, "x-ms-copy-id") != id.as_deref()
        {
            return Err(StoreError::new(ErrorKind::Changed, format!("the copy to {path} failed or was overwritten")));
        }
        etag_of(&response)
    }
}
