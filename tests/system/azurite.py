"""Azurite, Microsoft's emulator of Azure Blob Storage, on loopback with the container `models`."""

import base64
import os
import subprocess

from azure.storage.blob import ContainerClient, ContentSettings
from servers import free_ports, until

ACCOUNT, KEY = "weightfs", base64.b64encode(b"a dummy key for the tests").decode()


class Azurite:
    scheme, bucket, keeps_old_versions = "az", "models", False

    def __init__(self, folder):
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}/{ACCOUNT}"
        connection = f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={self.url};"
        self.env = {"AZURE_STORAGE_CONNECTION_STRING": connection}
        flags = [
            "--blobHost=127.0.0.1",
            f"--blobPort={port}",
            "--disableTelemetry",
            "--skipApiVersionCheck",
            "--silent",
        ]
        self.process = subprocess.Popen(
            ["azurite-blob", *flags, "--inMemoryPersistence"],
            cwd=folder,
            env={**os.environ, "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
            stdout=subprocess.DEVNULL,
        )
        self.container = ContainerClient.from_connection_string(connection, "models", retry_total=0)
        until("Azurite up", self.container.create_container)

    def put(self, key, data, **description):
        self.container.upload_blob(key, data, overwrite=True, **description)
        return data

    def put_described(self, key, data, content_type, cache_control, metadata):
        self.put(
            key, data, content_settings=ContentSettings(content_type, cache_control=cache_control), metadata=metadata
        )

    def description(self, key):
        found = self.container.get_blob_client(key).get_blob_properties()
        return found.content_settings.content_type, found.content_settings.cache_control, found.metadata

    def get(self, key):
        return self.container.download_blob(key).readall()

    def keys(self, prefix):
        return [name[len(prefix) :] for name in self.container.list_blob_names(name_starts_with=prefix)]

    def remove_all(self, prefix):
        for key in self.keys(prefix):
            self.container.delete_blob(prefix + key)

    def stop(self):
        self.process.kill()
        self.process.wait()
