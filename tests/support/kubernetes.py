"""Installs and runs a real Kubernetes API server on loopback. As a script, only installs."""

import contextlib
import json
import secrets
import shutil
import ssl
import subprocess
import tempfile
import urllib.request
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support import tools
from tests.support.tools import HOST
from tests.support.waiting import wait_until

VERSION = "1.34"

_HOME = tools.FOLDER / f"kubernetes-{VERSION}"
_PROGRAMS = ("etcd", "kube-apiserver")


def can_install():
    return tools.is_installed(_HOME) or bool(shutil.which("micromamba"))


def install():
    """Give the folder of etcd and kube-apiserver, installing them on first need."""
    needs = "The Kubernetes tests need micromamba on the PATH"
    return tools.install_from_conda(_HOME, [f"kubernetes-server={VERSION}", "etcd"], needs)


class ApiServer:
    """It enforces RBAC. There is no controller or node, so no pod ever starts."""

    def __enter__(self):
        self._programs = install()
        with contextlib.ExitStack() as self._stack:
            self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            self._certificate = self._folder / "apiserver.crt"
            self._admin_token = secrets.token_hex(16)
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    def kubeconfig(self, token=None, namespace="default"):
        """The path of a config for this token, or else for the administrator."""
        cluster = {"server": self.url, "certificate-authority": str(self._certificate)}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "contexts": [{"name": "test", "context": context}],
            "users": [{"name": "test", "user": {"token": token or self._admin_token}}],
        }
        path = self._folder / f"config-{secrets.token_hex(4)}"
        path.write_text(json.dumps(config))
        return path

    def request(self, path, body=None, token=None):
        """GET, or POST `body`. Raises `HTTPError` for a refusal."""
        headers = {
            "Authorization": f"Bearer {token or self._admin_token}",
            "Content-Type": "application/json",
        }
        request = urllib.request.Request(
            self.url + path, body and json.dumps(body).encode(), headers
        )
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(
                context=ssl.create_default_context(cafile=self._certificate)
            ),
        )
        with opener.open(request, timeout=20) as response:
            return response.read()

    def _start(self):
        client, peer, port = tools.free_ports(3)
        etcd, peers = f"http://{HOST}:{client}", f"http://{HOST}:{peer}"
        self.url = f"https://{HOST}:{port}"
        tokens, key = self._folder / "tokens.csv", self._folder / "accounts.key"
        tokens.write_text(f"{self._admin_token},admin,admin,system:masters\n")
        key.write_bytes(
            ec.generate_private_key(ec.SECP256R1()).private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
        )
        etcd_options = {
            "data-dir": self._folder / "etcd",
            "listen-client-urls": etcd,
            "advertise-client-urls": etcd,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        }
        server_options = {
            "etcd-servers": etcd,
            "bind-address": HOST,
            "advertise-address": HOST,
            "external-hostname": HOST,
            "secure-port": port,
            "endpoint-reconciler-type": "none",  # It refuses to publish a loopback address.
            "cert-dir": self._folder,
            "token-auth-file": tokens,
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/24",  # Only recorded; nothing connects to it.
        }
        processes = list(map(self._spawn, _PROGRAMS, (etcd_options, server_options)))

        def ready():
            if any(process.poll() is not None for process in processes):
                raise RuntimeError((self._folder / "log").read_text()[-4000:])
            with contextlib.suppress(OSError):
                return self.request("/readyz")

        wait_until(ready, 100)

    def _spawn(self, program, options):
        with open(self._folder / "log", "a") as log:
            process = subprocess.Popen(
                [self._programs / program, *(f"--{k}={v}" for k, v in options.items())],
                env={},
                stdout=log,
                stderr=log,
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process


if __name__ == "__main__":
    install()
