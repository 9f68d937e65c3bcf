//! The SDK's requests, over our own HTTP client.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use aws_sdk_s3::config::SharedHttpClient;
use aws_smithy_runtime_api::client::http::{HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;

use crate::origin::fleet::Member;
use crate::origin::http;

#[derive(Clone, Debug)]
struct Transport {
    client: reqwest::Client,
    /// The SDK gives one for the metadata service, which is silent on most machines.
    timeout: Option<Duration>,
    sent: Arc<AtomicU64>,
}

pub(super) fn for_sdk(client: reqwest::Client) -> SharedHttpClient {
    counting(client, Arc::default())
}

/// Adds each request that does not go to a member to `sent`.
pub(super) fn counting(client: reqwest::Client, sent: Arc<AtomicU64>) -> SharedHttpClient {
    http_client_fn(move |settings, _| {
        SharedHttpConnector::new(Transport {
            client: client.clone(),
            timeout: settings.read_timeout(),
            sent: sent.clone(),
        })
    })
}

impl HttpConnector for Transport {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        HttpConnectorFuture::new(self.clone().send(request))
    }
}

impl Transport {
    async fn send(self, request: HttpRequest) -> Result<HttpResponse, ConnectorError> {
        let url = http::exact_url(request.uri()).map_err(|error| ConnectorError::user(error.into()))?;
        let (parts, body) = request.try_into_http1x().map_err(|error| ConnectorError::user(error.into()))?.into_parts();
        let mut request = reqwest::Request::new(parts.method, url);
        *request.headers_mut() = parts.headers;
        *request.body_mut() = Some(reqwest::Body::wrap(body));
        *request.timeout_mut() = self.timeout;
        let response = match parts.extensions.get::<Arc<Member>>() {
            Some(member) => member.relay(request).await.map_err(|error| ConnectorError::other(error.into(), None))?,
            None => {
                self.sent.fetch_add(1, Ordering::Relaxed);
                self.client.execute(request).await.map_err(|error| match error.is_timeout() {
                    true => ConnectorError::timeout(error.without_url().into()),
                    false => ConnectorError::io(error.without_url().into()),
                })?
            }
        };
        let response = ::http::Response::from(response).map(SdkBody::from_body_1_x);
        HttpResponse::try_from(response).map_err(|error| ConnectorError::other(error.into(), None))
    }
}
