"""Scales a Kubernetes Deployment through its scale subresource. Needs the `kubernetes` extra."""

import logging
import os
import re

from triggers.errors import ConfigurationError

_LABEL = "[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_NAME = re.compile(f"(?:({_LABEL})/)?({_LABEL})")


class KubernetesDeployment:
    """`name` is "deployment" or "namespace/deployment". Its pods outlive the agent.

    Without `kubeconfig`, it uses $KUBECONFIG, the pod's service account, or else ~/.kube/config.
    """

    def __init__(self, name: str, *, kubeconfig: str | os.PathLike[str] | None = None) -> None:
        if not (parts := _NAME.fullmatch(name)):
            raise ConfigurationError(
                f"{name[:80]!r} names no Deployment: give its name, or namespace/name"
            )
        self._namespace, self._name = parts.groups()
        try:
            from lightkube import AsyncClient, ConfigError, KubeConfig
            from lightkube.resources.apps_v1 import DeploymentScale
        except ImportError:
            raise ConfigurationError(
                "Scaling a Deployment needs lightkube: install wakeq's `kubernetes` extra"
            ) from None
        logging.getLogger("httpx2").setLevel(logging.WARNING)  # It logs each request.
        self._resource = DeploymentScale
        kubeconfig = kubeconfig or os.environ.get("KUBECONFIG")
        try:
            config = KubeConfig.from_file(os.fspath(kubeconfig)) if kubeconfig else None
            self._client = AsyncClient(config)
        except ConfigError as error:
            raise ConfigurationError(
                f"No Kubernetes cluster is configured ({error}): run in a pod, or set KUBECONFIG"
            ) from None

    async def current(self) -> int:
        scale = await self._client.get(self._resource, self._name, namespace=self._namespace)
        return (scale.spec and scale.spec.replicas) or 0

    async def scale(self, instances: int) -> None:
        change = {"spec": {"replicas": instances}}
        await self._client.patch(self._resource, self._name, change, namespace=self._namespace)

    def cpu(self) -> None:
        return None

    async def close(self) -> None:
        await self._client.close()
