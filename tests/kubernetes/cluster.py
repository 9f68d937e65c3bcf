"""A one-node cluster with no registry, DNS or pod network. Run it only inside private namespaces."""

import hashlib
import io
import json
import re
import subprocess
import tarfile
from pathlib import Path

from servers import until

SOCKET = "/run/containerd/containerd.sock"
CERTIFICATE = "/run/pki/apiserver.crt"
# Kubelet writes these as it starts. They are not per namespace.
HOST_SETTINGS = "vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys"
HOST_SETTINGS += " kernel/keys/root_maxbytes"


def run(*command, text=None):
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command}: {done.stderr}")
    return done.stdout


def tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name.lstrip("/"))
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


class Cluster:
    def __init__(self, work, subtree):
        self.work, self.kubelet_directory, self.config = work, work / "kubelet", work / "kubeconfig"
        self.isolate(subtree)
        self.start_control_plane()
        self.start_containerd()
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": "127.0.0.1",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs",
            "cgroupRoot": f"/{subtree}",
            "containerRuntimeEndpoint": f"unix://{SOCKET}",
            "evictionHard": {"memory.available": "1Mi"},
            "imageGCHighThresholdPercent": 100,
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
            "resolvConf": "",
            "syncFrequency": "3s",
            "volumePluginDir": str(work / "flex"),
        }
        (work / "kubelet.json").write_text(json.dumps(settings))
        self.start_kubelet()
        until("the node ready", lambda: " Ready" in self.kubectl("get", "nodes"))
        until("the default account", lambda: self.kubectl("get", "serviceaccount", "default"))

    def isolate(self, subtree):
        run("ip", "link", "set", "lo", "up")
        run("hostname", "node")
        # The API server and kubelet refuse a loopback address as their own.
        run("ip", "link", "add", "inner", "type", "veth", "peer", "name", "outer")
        run("ip", "address", "add", "192.0.2.1/24", "dev", "inner")
        for link in ("inner", "outer"):
            run("ip", "link", "set", link, "up")
        for path in ("/run", "/var/log", "/var/lib"):
            run("mount", "-t", "tmpfs", "none", path)
        for number, name in enumerate(HOST_SETTINGS.split()):
            (stand_in := self.work / f"setting-{number}").write_text(Path("/proc/sys", name).read_text())
            run("mount", "--bind", stand_in, f"/proc/sys/{name}")
        run("mount", "--make-rshared", "/")
        root = Path("/sys/fs/cgroup")
        for hierarchy in [root] if (root / "cgroup.controllers").exists() else root.iterdir():
            (hierarchy / subtree).mkdir(exist_ok=True)
            for name in ("cpuset.cpus", "cpuset.mems") if hierarchy.name == "cpuset" else ():
                (hierarchy / subtree / name).write_text((hierarchy / name).read_text())

    def start(self, program, *flags):
        with open(self.work / f"{program}.log", "a") as log:
            return subprocess.Popen([program, *map(str, flags)], cwd=self.work, stdout=log, stderr=log)

    def start_control_plane(self):
        run("openssl", "genrsa", "-out", key := self.work / "accounts.key", "2048")
        (self.work / "tokens").write_text('dummy,admin,1,"system:masters"\n')
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": CERTIFICATE}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": "dummy"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **config}))
        self.start("etcd", "--unsafe-no-fsync")
        self.start(
            "kube-apiserver",
            *"--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=192.0.2.1".split(),
            *"--cert-dir=/run/pki --token-auth-file=tokens --authorization-mode=RBAC --allow-privileged".split(),
            *"--service-account-issuer=https://cluster.test --service-cluster-ip-range=10.0.0.0/24".split(),
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        until("the API server", lambda: self.kubectl("get", "--raw", "/readyz"))
        common = [f"--kubeconfig={self.config}", "--leader-elect=false", "--secure-port=0"]
        self.start("kube-controller-manager", *common, f"--root-ca-file={CERTIFICATE}", "--flex-volume-plugin-dir=flex")
        self.start("kube-scheduler", *common)

    def start_containerd(self):
        (networks := self.work / "networks").mkdir()
        network = {"cniVersion": "0.3.1", "name": "none", "plugins": [{"type": "loopback"}]}
        (networks / "none.conflist").write_text(json.dumps(network))
        cri = 'plugins."io.containerd.grpc.v1.cri"'
        (self.work / "containerd.toml").write_text(
            f'version = 2\nroot = "{self.work}/containerd"\ndisabled_plugins = ["io.containerd.internal.v1.opt"]\n'
            f'[{cri}]\nsandbox_image = "test.invalid/reader:1"\nrestrict_oom_score_adj = true\n'
            f'[{cri}.cni]\nconf_dir = "{networks}"\n'
        )
        self.start("containerd", "--config", "containerd.toml")
        until("containerd", lambda: run("ctr", "--timeout=2s", "version"))

    def start_kubelet(self):
        flags = [f"--kubeconfig={self.config}", f"--root-dir={self.kubelet_directory}", "--node-ip=192.0.2.1"]
        self.kubelet = self.start("kubelet", "--config=kubelet.json", "--cert-dir=/run/kubelet-pki", *flags)

    def import_image(self, program, *tags):
        """Makes an image of a program and the libraries that it needs."""
        libraries = re.findall(r"(/\S+) \(0x", run("ldd", program))
        files = {path: Path(path).read_bytes() for path in [*libraries, "/etc/ssl/certs/ca-certificates.crt"]}
        # A program of conda's finds its own libraries by a relative path, which does not lead there in the image.
        files = {f"/usr/lib/{Path(path).name}" if "/../" in path else path: data for path, data in files.items()}
        layer = tar({**files, (entry := f"/usr/local/bin/{Path(program).name}"): Path(program).read_bytes()})
        architecture = run("dpkg", "--print-architecture").strip()
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
        config = {"architecture": architecture, "os": "linux", "config": {"Entrypoint": [entry]}, "rootfs": rootfs}
        manifest = [{"Config": "config.json", "RepoTags": tags, "Layers": ["layer.tar"]}]
        documents = {"manifest.json": json.dumps(manifest).encode(), "config.json": json.dumps(config).encode()}
        (self.work / "image.tar").write_bytes(tar({**documents, "layer.tar": layer}))
        run("ctr", "--namespace=k8s.io", "images", "import", self.work / "image.tar")

    def kubectl(self, *arguments, text=None):
        return run(
            "kubectl", f"--kubeconfig={self.config}", f"--cache-dir={self.work}/cache-dir", *arguments, text=text
        )

    def apply(self, kind, name, **body):
        document = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, **body.pop("metadata", {})}, **body}
        self.kubectl("apply", "-f", "-", text=json.dumps(document))

    def logs(self, pod):
        paths = sorted(Path("/var/log/pods").glob(f"*_{pod}*/*/*.log"))
        return "\n".join(line.split(" ", 3)[3] for path in paths for line in path.read_text().splitlines())
