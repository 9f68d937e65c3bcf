//! A volume's credentials, left in private files where its serving process reads them afresh when it needs to.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use aws_smithy_runtime_api::client::http::HttpConnector;
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_smithy_types::body::SdkBody;
use aws_smithy_types::byte_stream::ByteStream;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::proto::PublishRequest;
use super::volume::{self, Identity, KUBELET_PREFIX};
use crate::origin::{self, VolumeCredentials};

const TOKENS: &str = "csi.storage.k8s.io/serviceAccount.tokens";
const OWN_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub struct CredentialFiles(PathBuf);

#[derive(Deserialize)]
struct Token {
    token: String,
}

impl CredentialFiles {
    pub fn new(run_directory: &Path, target: &Path) -> Self {
        Self(
            run_directory
                .join("volumes")
                .join(hex::encode(&Sha256::digest(target.as_os_str().as_encoded_bytes())[..16])),
        )
    }

    pub fn path(&self) -> PathBuf {
        self.0.join("credentials.json")
    }

    pub async fn update(&self, request: &PublishRequest) -> anyhow::Result<()> {
        let credentials = match volume::identity(request)? {
            Identity::Anonymous | Identity::Node => return Ok(()),
            Identity::Secret => keys(&request.secrets)?,
            Identity::Pod => {
                let tokens = request.secrets.get(TOKENS).or(request.context.get(TOKENS));
                let tokens: Option<BTreeMap<String, Token>> = tokens.and_then(|json| serde_json::from_str(json).ok());
                let token = tokens.and_then(|tokens| tokens.into_values().next());
                let token_file = self.0.join("token");
                self.write(
                    &token_file,
                    token.context("kubelet sent no token; set the chart's webIdentity.enabled")?.token.as_bytes(),
                )?;
                // A republish comes every minute or so, and must not cost a call to the API server.
                if self.path().exists() {
                    return Ok(());
                }
                let role_arn = match request.context.get("roleArn") {
                    Some(role) => role.clone(),
                    None => annotated_role(request)
                        .await
                        .context("the volume has no roleArn, and its pod's service account gives none")?,
                };
                VolumeCredentials::WebIdentity { role_arn, token_file }
            }
        };
        self.write(&self.path(), &serde_json::to_vec(&credentials)?)
    }

    pub fn remove(&self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }

    fn write(&self, path: &Path, content: &[u8]) -> anyhow::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(content)?;
        Ok(file.persist(path).map(drop)?)
    }
}

/// Takes the usual names, and those that Mountpoint's chart uses.
fn keys(secret: &BTreeMap<String, String>) -> anyhow::Result<VolumeCredentials> {
    // A Secret made from a file usually ends in a newline.
    let field = |names: [&str; 2]| names.iter().find_map(|name| secret.get(*name)).map(|value| value.trim().to_owned());
    let keys = field(["AWS_ACCESS_KEY_ID", "key_id"]).zip(field(["AWS_SECRET_ACCESS_KEY", "access_key"]));
    let (access_key_id, secret_access_key) =
        keys.context("the Secret needs the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")?;
    Ok(VolumeCredentials::Keys {
        access_key_id,
        secret_access_key,
        session_token: field(["AWS_SESSION_TOKEN", "session_token"]),
    })
}

async fn annotated_role(request: &PublishRequest) -> anyhow::Result<String> {
    let pod =
        |field: &str| request.context.get(&format!("{KUBELET_PREFIX}{field}")).context("kubelet did not name the pod");
    let (host, port) = (std::env::var("KUBERNETES_SERVICE_HOST")?, std::env::var("KUBERNETES_SERVICE_PORT")?);
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let (namespace, account) = (pod("pod.namespace")?, pod("serviceAccount.name")?);
    let question =
        http::Request::get(format!("https://{host}:{port}/api/v1/namespaces/{namespace}/serviceaccounts/{account}"));
    let question = question
        .header("authorization", format!("Bearer {}", std::fs::read_to_string(format!("{OWN_ACCOUNT}/token"))?.trim()));
    let connector = origin::connector(Some(&Path::new(OWN_ACCOUNT).join("ca.crt")), false)?;
    let answer = connector.call(HttpRequest::try_from(question.body(SdkBody::empty())?)?);
    let answer = tokio::time::timeout(Duration::from_secs(10), answer).await??;
    ensure!(
        answer.status().is_success(),
        "the API server answered {}; set the chart's webIdentity.readServiceAccounts",
        answer.status()
    );
    let account: serde_json::Value =
        serde_json::from_slice(&ByteStream::new(answer.into_body()).collect().await?.to_vec())?;
    let role = account["metadata"]["annotations"]["eks.amazonaws.com/role-arn"].as_str();
    Ok(role.context("annotate it with eks.amazonaws.com/role-arn")?.to_owned())
}
