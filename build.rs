//! Generates the gRPC servers for CSI from the messages in `src/csi/proto.rs`, so that no protoc is needed.

use tonic_build::manual::{Builder, Method, Service};

/// Each method is its name in the protocol, its name in Rust, its request and its response.
fn service(package: &str, name: &str, methods: &[[&str; 4]]) -> Service {
    let methods = methods.iter().map(|[route, name, request, response]| {
        let method = Method::builder().route_name(route).name(name).codec_path("tonic_prost::ProstCodec");
        method.input_type(format!("super::{request}")).output_type(format!("super::{response}")).build()
    });
    methods.fold(Service::builder().package(package).name(name), |service, method| service.method(method)).build()
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let identity = [
        ["GetPluginInfo", "get_plugin_info", "Empty", "PluginIdentity"],
        ["GetPluginCapabilities", "get_plugin_capabilities", "Empty", "Empty"],
        ["Probe", "probe", "Empty", "Empty"],
    ];
    let node = [
        ["NodePublishVolume", "publish", "PublishRequest", "Empty"],
        ["NodeUnpublishVolume", "unpublish", "UnpublishRequest", "Empty"],
        ["NodeGetCapabilities", "get_capabilities", "Empty", "Empty"],
        ["NodeGetInfo", "get_node_info", "Empty", "NodeInfo"],
    ];
    let registration = [
        ["GetInfo", "get_info", "Empty", "PluginInfo"],
        ["NotifyRegistrationStatus", "notify_registration_status", "RegistrationStatus", "Empty"],
    ];
    Builder::new().build_client(false).compile(&[
        service("csi.v1", "Identity", &identity),
        service("csi.v1", "Node", &node),
        service("pluginregistration", "Registration", &registration),
    ]);
}
