"""Real S3 servers, on loopback, with dummy credentials."""

import json
import os
import socket
import subprocess
import time
import urllib.request

import boto3
import botocore.config

KEY, SECRET = "GK" + "1" * 24, "2" * 64
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def until(what, check, seconds=60):
    """Returns the first true result of `check`, which may raise meanwhile."""
    deadline, last = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        try:
            if result := check():
                return result
        except Exception as error:
            last = error
        time.sleep(0.2)
    raise TimeoutError(f"never happened: {what} ({last})")


class Store:
    """A server of `kind` with the bucket `models`."""

    scheme, bucket, keeps_old_versions = "s3", "models", False

    def __init__(self, kind, folder):
        folder.mkdir(exist_ok=True)
        self.folder, (self.port, *self.spare) = folder, free_ports(8)
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {"AWS_ENDPOINT_URL": self.url}
        self.s3 = self.client("s3")
        getattr(self, kind)()
        until(f"{kind} up", self.make_bucket)

    def client(self, service):
        config = botocore.config.Config(retries={"max_attempts": 0}, request_checksum_calculation="when_required")
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        return boto3.client(service, "us-east-1", endpoint_url=self.url, config=config, **keys)

    def make_bucket(self):
        if not self.s3.list_buckets()["Buckets"]:
            self.s3.create_bucket(Bucket="models")
        return self.s3.put_object(Bucket="models", Key="ready", Body=b"x")

    def start(self, *command, **env):
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env={**os.environ, **env}, stdout=log, stderr=log)

    def minio(self):
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_PROMETHEUS_AUTH_TYPE": "public",
        }
        self.start("minio", "server", "--address", f"127.0.0.1:{self.port}", "data", **settings)

    def seaweedfs(self):
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
        ports = [f"-{name}={port}" for name, port in zip([*parts, "s3.port.grpc"], self.spare, strict=True)]
        flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-master.volumeSizeLimitMB=256", "-volume.max=50"]
        quiet = ["-master.telemetry=false", "-s3.port.iceberg=0"]
        self.start("weed", "server", *flags, *quiet, *ports, "-s3", f"-s3.port={self.port}", "-s3.config=s3.json")

    def garage(self):
        rpc = f"127.0.0.1:{self.spare[0]}"
        (self.folder / "garage.toml").write_text(
            f'metadata_dir = "meta"\ndata_dir = "data"\nreplication_factor = 1\nrpc_secret = "{SECRET}"\n'
            f'rpc_bind_addr = "{rpc}"\nrpc_public_addr = "{rpc}"\n'
            f'[s3_api]\ns3_region = "us-east-1"\napi_bind_addr = "127.0.0.1:{self.port}"\n'
        )
        self.start("garage", "-c", "garage.toml", "server")

        def garage(words):
            command = ["garage", "-c", "garage.toml", *words.split()]
            return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=True).stdout

        until("garage up", lambda: garage("status"))
        garage(f"layout assign -z test -c 10G {garage('node id -q').split('@')[0]}")
        for words in (
            "layout apply --version 1",
            f"key import --yes {KEY} {SECRET}",
            f"key allow --create-bucket {KEY}",
        ):
            garage(words)

    def limited_keys(self, prefix):
        """Temporary MinIO credentials that may list the bucket but read only below `prefix`."""
        rights = [("s3:ListBucket", "models"), ("s3:GetObject", f"models/{prefix}*")]
        statements = [{"Effect": "Allow", "Action": [a], "Resource": [f"arn:aws:s3:::{r}"]} for a, r in rights]
        policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
        role = {"RoleArn": "arn:aws:iam::111122223333:role/test", "RoleSessionName": "test", "Policy": policy}
        return self.client("sts").assume_role(**role)["Credentials"]

    def bytes_sent(self):
        """By MinIO's own count."""
        with urllib.request.urlopen(f"{self.url}/minio/metrics/v3/api/requests") as reply:
            lines = reply.read().decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith("minio_api_requests_traffic_sent"))

    def put(self, key, data):
        self.s3.put_object(Bucket="models", Key=key, Body=data)
        return data

    def put_described(self, key, data, content_type, cache_control, metadata):
        described = {"ContentType": content_type, "CacheControl": cache_control, "Metadata": metadata}
        self.s3.put_object(Bucket="models", Key=key, Body=data, **described)

    def description(self, key):
        head = self.s3.head_object(Bucket="models", Key=key)
        return head["ContentType"], head["CacheControl"], head["Metadata"]

    def get(self, key):
        return self.s3.get_object(Bucket="models", Key=key)["Body"].read()

    def keys(self, prefix):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket="models", Prefix=prefix)
        return [entry["Key"][len(prefix) :] for page in pages for entry in page.get("Contents", [])]

    def remove_all(self, prefix):
        for key in self.keys(prefix):
            self.s3.delete_object(Bucket="models", Key=prefix + key)

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}{path.relative_to(folder)}", path.read_bytes())

    def stop(self):
        self.process.kill()
        self.process.wait()
