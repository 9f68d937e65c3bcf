//! The fields of CSI v1 and of kubelet's plugin registration that a node-only driver uses.

use std::collections::BTreeMap;

use prost::Message;

include!(concat!(env!("OUT_DIR"), "/csi.v1.Identity.rs"));
include!(concat!(env!("OUT_DIR"), "/csi.v1.Node.rs"));
include!(concat!(env!("OUT_DIR"), "/pluginregistration.Registration.rs"));

/// Also stands for a response whose fields are all left out, such as an empty list of capabilities.
#[derive(Clone, Message)]
pub struct Empty {}

#[derive(Clone, Message)]
pub struct PluginIdentity {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub vendor_version: String,
}

#[derive(Clone, Message)]
pub struct NodeInfo {
    #[prost(string, tag = "1")]
    pub node_id: String,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct PublishRequest {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(string, tag = "4")]
    pub target_path: String,
    #[prost(message, optional, tag = "5")]
    pub capability: Option<Capability>,
    #[prost(bool, tag = "6")]
    pub readonly: bool,
    #[prost(btree_map = "string, string", tag = "7")]
    pub secrets: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "8")]
    pub context: BTreeMap<String, String>,
}

/// The secrets and the context, which holds tokens, must never reach a log.
impl std::fmt::Debug for PublishRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PublishRequest").field("target_path", &self.target_path).finish_non_exhaustive()
    }
}

#[derive(Clone, Message)]
pub struct Capability {
    /// Absent for a block volume.
    #[prost(message, optional, tag = "2")]
    pub mount: Option<MountVolume>,
    #[prost(message, optional, tag = "3")]
    pub access_mode: Option<AccessMode>,
}

#[derive(Clone, Message)]
pub struct MountVolume {
    #[prost(string, repeated, tag = "2")]
    pub mount_flags: Vec<String>,
}

#[derive(Clone, Message)]
pub struct AccessMode {
    #[prost(int32, tag = "1")]
    pub mode: i32,
}

impl AccessMode {
    pub fn is_read_only(&self) -> bool {
        const SINGLE_NODE_READER_ONLY: i32 = 2;
        const MULTI_NODE_READER_ONLY: i32 = 3;
        matches!(self.mode, SINGLE_NODE_READER_ONLY | MULTI_NODE_READER_ONLY)
    }
}

#[derive(Clone, Message)]
pub struct UnpublishRequest {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(string, tag = "2")]
    pub target_path: String,
}

#[derive(Clone, Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub endpoint: String,
    #[prost(string, repeated, tag = "4")]
    pub supported_versions: Vec<String>,
}

#[derive(Clone, Message)]
pub struct RegistrationStatus {
    #[prost(bool, tag = "1")]
    pub plugin_registered: bool,
    #[prost(string, tag = "2")]
    pub error: String,
}
