"""Real nginx members on loopback, and certificates for them."""

import http.client
import os
import signal
import ssl
import subprocess
from contextlib import suppress

from servers import free_ports, until


def certificates(folder, name="weightfs-fleet"):
    """Makes an authority and one certificate of it, as docs/fleet.md says."""
    folder.mkdir()
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    extensions = f"-addext subjectAltName=DNS:{name} -addext basicConstraints=CA:FALSE"
    for command in (
        f"{new} -subj /CN=authority -keyout ca.key -out ca.crt",
        f"{new} -subj /CN={name} -CA ca.crt -CAkey ca.key {extensions} -keyout tls.key -out tls.crt",
    ):
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


class Member:
    def __init__(self, folder, endpoints, tls, *flags, address=None):
        self.address = address or f"127.0.0.1:{free_ports(1)[0]}"
        self.folder, self.tls, self.log = folder, tls, folder.parent / f"{self.address}.log"
        flags = [*flags, *(f"--endpoint-url={url}" for url in endpoints), *([f"--tls={tls}"] if tls else [])]
        command = ["weightfs", "fleet", "config", "--listen", self.address, "--cache", folder, *flags]
        self.config = folder.parent / f"{self.address}.conf"
        self.config.write_bytes(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        self.start()

    def start(self):
        with open(self.log, "a") as log:
            self.process = subprocess.Popen(["nginx", "-c", self.config], stderr=log, start_new_session=True)
        until("nginx up", lambda: self.process.poll() or self.ask("GET", "/", {"weightfs-ping": "1"}).status == 204)
        assert self.process.poll() is None, self.log.read_text()

    def ask(self, method, target, headers, shown=None):
        """Shows the certificate in the folder `shown`, or the fleet's own, or with False none."""
        connection = http.client.HTTPConnection(self.address, timeout=10)
        if self.tls:
            context = ssl.create_default_context(cafile=self.tls / "ca.crt")
            context.check_hostname = False
            if shown is not False:
                context.load_cert_chain((shown or self.tls) / "tls.crt", (shown or self.tls) / "tls.key")
            connection = http.client.HTTPSConnection(self.address, timeout=10, context=context)
        connection.request(method, target, headers=headers)
        return connection.getresponse()

    def chunks(self):
        return [path for path in (self.folder / "chunks").rglob("*") if path.is_file()]

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.poll() is None:
            self.signal(signal.SIGKILL)
            self.process.wait()
