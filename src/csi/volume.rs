//! From a publish request to a mount's settings. Anyone who can create a pod writes an inline volume's attributes.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use clap::Parser;
use globset::GlobSet;
use sha2::{Digest, Sha256};

use super::proto::PublishRequest;
use crate::config::{Audience, CacheConfig, MountConfig, Rights};
use crate::logging::LogConfig;
use crate::options::{MountOptions, join_flag, refuse_unsupported, split_option};
use crate::origin::Source;

pub const KUBELET_PREFIX: &str = "csi.storage.k8s.io/";
/// Attributes that stand for a flag.
const FLAGS: [(&str, &str); 5] = [
    ("prefix", "prefix"),
    ("endpointUrl", "endpoint-url"),
    ("region", "region"),
    ("prefetch", "prefetch"),
    ("metadataTtl", "metadata-ttl"),
];
const OTHER_ATTRIBUTES: [&str; 5] = ["bucketName", "warm", "writable", "authenticationSource", "roleArn"];
/// Mountpoint's settings for things that the chart decides here. They are passed over in a persistent volume.
const NODE_WIDE_ATTRIBUTES: [&str; 4] = ["cache", "mountpoint", "stsRegion", "storage.kubernetes.io/"];
const NODE_WIDE_OPTIONS: [&str; 10] = [
    "cache",
    "max-borrowed-memory",
    "max-cache-size",
    "debug",
    "debug-crt",
    "log-metrics",
    "no-log",
    "aws-max-attempts",
    "allow-other",
    "allow-root",
];

/// What the cluster's operator has set for all volumes.
pub struct Policy {
    pub cache: CacheConfig,
    pub log: LogConfig,
    pub endpoints: GlobSet,
    pub buckets: GlobSet,
    pub lends_node_credentials: bool,
    pub memory_target: Option<u64>,
    pub most_borrowed: Option<u64>,
    pub allows_writing: bool,
    /// Each volume's quota. A volume may ask for less.
    pub most_staged: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Identity {
    Anonymous,
    Node,
    Secret,
    Pod,
}

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true, args_override_self = true)]
struct Flags {
    #[command(flatten)]
    options: MountOptions,
}

pub fn is_inline(request: &PublishRequest) -> bool {
    request.context.get("csi.storage.k8s.io/ephemeral").is_some_and(|value| value == "true")
}

/// The same for a repeated request, whose tokens and secrets may differ.
pub fn fingerprint(request: &PublishRequest) -> String {
    let attributes: Vec<_> = request.context.iter().filter(|(name, _)| !name.starts_with(KUBELET_PREFIX)).collect();
    hex::encode(Sha256::digest(
        serde_json::json!([request.volume_id, request.readonly, mount_flags(request), attributes]).to_string(),
    ))
}

pub fn identity(request: &PublishRequest) -> anyhow::Result<Identity> {
    let has_keys = request.secrets.keys().any(|name| !name.starts_with(KUBELET_PREFIX));
    let is_unsigned =
        mount_flags(request).iter().filter_map(|flag| split_option(flag)).any(|(name, _)| name == "no-sign-request");
    Ok(match request.context.get("authenticationSource").map(String::as_str) {
        None | Some("driver") if is_unsigned => Identity::Anonymous,
        None if has_keys => Identity::Secret,
        None if request.context.contains_key("roleArn") => Identity::Pod,
        None | Some("driver") => Identity::Node,
        Some("secret") => Identity::Secret,
        Some("pod") => Identity::Pod,
        Some("none") => Identity::Anonymous,
        Some(other) => bail!("authenticationSource is {other:?}; write secret, pod, driver or none"),
    })
}

pub fn config(request: &PublishRequest, policy: &Policy, credentials_file: &Path) -> anyhow::Result<MountConfig> {
    let attribute = |name: &str| request.context.get(name).map(String::as_str);
    let switch = |name: &str| {
        attribute(name).map_or(Ok(false), str::parse).map_err(|_| anyhow!("{name} must be \"true\" or \"false\""))
    };
    for name in request.context.keys().filter(|name| !name.starts_with(KUBELET_PREFIX)) {
        let is_known = FLAGS.iter().any(|flag| flag.0 == name) || OTHER_ATTRIBUTES.contains(&&**name);
        let is_passed_over = !is_inline(request) && NODE_WIDE_ATTRIBUTES.iter().any(|start| name.starts_with(start));
        let known = || FLAGS.map(|flag| flag.0).into_iter().chain(OTHER_ATTRIBUTES).collect::<Vec<_>>().join(", ");
        ensure!(is_known || is_passed_over, "unknown volume attribute {name:?}; the attributes are {}", known());
    }
    let options = mount_flags(request).into_iter().filter_map(split_option);
    let options =
        options.filter(|(name, _)| !NODE_WIDE_OPTIONS.contains(&&**name)).map(|(name, value)| join_flag(&name, value));
    let attributes = FLAGS.iter().filter_map(|(name, flag)| Some(join_flag(flag, Some(attribute(name)?))));
    let arguments: Vec<String> = options.chain(attributes).collect();
    arguments.iter().try_for_each(|argument| refuse_unsupported(argument))?;
    let first_line = |error: clap::Error| {
        anyhow!("{}", error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
    };
    let Flags { options } = Flags::try_parse_from(arguments).map_err(first_line)?;

    let bucket = attribute("bucketName").context("the volume attribute bucketName is missing")?;
    let source = Source::new(bucket, "").map_err(|_| {
        anyhow!("bucketName {bucket:?} is not a bucket's name; leave out s3:// and put folders in prefix")
    })?;
    let mut config = options.resolve(source, PathBuf::from(&request.target_path), policy.cache.clone())?;
    ensure!(policy.buckets.is_match(bucket), "the bucket {bucket} is not in the chart's allowedBuckets");
    let is_allowed = options.store.endpoint_url.is_none() || policy.endpoints.is_match(config.store.endpoint_name());
    ensure!(is_allowed, "the endpoint {} is not in the chart's allowedEndpoints", config.store.endpoint_name());

    match identity(request)? {
        Identity::Anonymous => config.store.no_sign_request = true,
        Identity::Secret | Identity::Pod => config.store.credentials_file = Some(credentials_file.to_owned()),
        Identity::Node if policy.lends_node_credentials && !is_inline(request) => {}
        Identity::Node => bail!(
            "the volume has no credentials: name a Secret in nodePublishSecretRef, or set authenticationSource to pod or \
             none; the node's own are only for persistent volumes, with the chart's allowNodeCredentials"
        ),
    }
    let access_mode = request.capability.as_ref().and_then(|capability| capability.access_mode.as_ref());
    if switch("writable")? {
        config.rights = Rights::new(true, true, true);
    }
    if request.readonly || options.read_only || access_mode.is_some_and(|mode| mode.is_read_only()) {
        config.rights = Rights::default();
    }
    ensure!(
        policy.allows_writing || !config.rights.create,
        "the chart's allowWritableVolumes forbids writable volumes; remove writable and the options that allow changes"
    );
    if config.rights.create {
        (config.file_mode, config.dir_mode) = (options.file_mode.unwrap_or(0o666), options.dir_mode.unwrap_or(0o777));
    }
    let (memory_target, log) = (config.memory_target.or(policy.memory_target), policy.log.clone());
    Ok(MountConfig {
        audience: Audience::Everyone,
        is_volume: true,
        warm: switch("warm")? || config.warm,
        metadata_ttl: options.metadata_ttl.unwrap_or(config.rights.metadata_ttl()),
        most_staged: [config.most_staged, policy.most_staged].into_iter().flatten().min(),
        tenant: attribute("csi.storage.k8s.io/pod.namespace").map(str::to_owned),
        memory_target,
        most_borrowed: policy.most_borrowed,
        log,
        ..config
    })
}

fn mount_flags(request: &PublishRequest) -> Vec<&str> {
    let mount = request.capability.as_ref().and_then(|capability| capability.mount.as_ref());
    mount.into_iter().flat_map(|mount| &mount.mount_flags).map(String::as_str).collect()
}

#[cfg(test)]
mod tests {
    use globset::Glob;

    use super::super::proto::{Capability, MountVolume};
    use super::*;

    fn resolve(inline: bool, attributes: &[(&str, &str)], flags: &[&str]) -> Result<MountConfig, String> {
        resolve_under(true, inline, attributes, flags)
    }

    fn resolve_under(
        allows_writing: bool,
        inline: bool,
        attributes: &[(&str, &str)],
        flags: &[&str],
    ) -> Result<MountConfig, String> {
        let globs = |pattern| GlobSet::new([Glob::new(pattern).unwrap()]).unwrap();
        let policy = Policy {
            cache: CacheConfig { directory: "/cache".into(), limit: None },
            log: LogConfig::default(),
            endpoints: globs("http://127.0.0.1:9000"),
            buckets: globs("models*"),
            lends_node_credentials: true,
            memory_target: None,
            most_borrowed: None,
            allows_writing,
            most_staged: Some(100 << 20),
        };
        let base = [("bucketName", "models"), ("csi.storage.k8s.io/ephemeral", if inline { "true" } else { "false" })];
        let mount = MountVolume { mount_flags: flags.iter().map(|flag| flag.to_string()).collect() };
        let request = PublishRequest {
            target_path: "/pod/mount".into(),
            context: base.iter().chain(attributes).map(|(name, value)| (name.to_string(), value.to_string())).collect(),
            capability: Some(Capability { mount: Some(mount), access_mode: None }),
            ..PublishRequest::default()
        };
        config(&request, &policy, Path::new("/keys")).map_err(|error| error.to_string())
    }

    #[test]
    fn a_volume_written_for_mountpoint_works() {
        let flags = [
            "allow-delete",
            "region us-west-2",
            "prefix llama/",
            "uid=1000",
            "allow-other",
            "cache /tmp/x",
            "metadata-ttl indefinite",
        ];
        let config = resolve(false, &[("authenticationSource", "driver"), ("cache", "emptyDir")], &flags).unwrap();
        assert_eq!((config.store.source.to_string(), config.uid), ("s3://models/llama/".to_owned(), 1000));
        assert_eq!((config.rights, config.cache.directory), (Rights::new(false, false, true), "/cache".into()));
    }

    #[test]
    fn a_writable_volume_sees_others_at_once_and_keeps_to_its_quota() {
        let writable = ("writable", "true");
        let config = resolve(false, &[writable], &["max-staging-size 1Gi"]).unwrap();
        assert_eq!((config.metadata_ttl.as_secs(), config.most_staged), (0, Some(100 << 20)));
        assert_eq!(resolve(false, &[writable], &["max-staging-size 5"]).unwrap().most_staged, Some(5 << 20));
        assert_eq!(resolve(false, &[], &[]).unwrap().metadata_ttl.as_secs(), 60);
    }

    #[test]
    fn an_operator_can_forbid_every_way_of_writing() {
        let forbid = |attributes, flags| resolve_under(false, false, attributes, flags);
        assert!(forbid(&[("writable", "true")], &[]).unwrap_err().contains("allowWritableVolumes"));
        assert!(forbid(&[], &["allow-delete"]).unwrap_err().contains("allowWritableVolumes"));
        assert!(forbid(&[], &[]).is_ok());
    }

    #[test]
    fn a_pod_author_gets_no_more_than_the_fixed_list() {
        let none = ("authenticationSource", "none");
        for (attributes, reason) in [
            (vec![], "has no credentials"),
            (vec![("authenticationSource", "driver")], "has no credentials"),
            (vec![none, ("cache", "/etc")], "unknown volume attribute"),
            (vec![none, ("bucketName", "secrets")], "allowedBuckets"),
            (vec![none, ("bucketName", "models/../secrets")], "not a bucket's name"),
            (vec![none, ("prefix", "../secrets")], "not a usable prefix"),
            (vec![none, ("endpointUrl", "http://127.0.0.1:9001")], "allowedEndpoints"),
            (vec![none, ("region", "x --profile admin")], "region"),
            (vec![none, ("warm", "yes")], "true"),
        ] {
            let error = resolve(true, &attributes, &[]).unwrap_err();
            assert!(error.contains(reason), "{error}");
        }
        assert_eq!(resolve(true, &[none, ("prefix", "--writable")], &[]).unwrap().store.source.prefix, "--writable/");
    }
}
