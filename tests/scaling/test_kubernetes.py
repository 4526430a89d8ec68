"""The Kubernetes target and the example manifests, against a real API server."""

import asyncio
import json
import os
import uuid
from pathlib import Path
from urllib.error import HTTPError

import pytest
import yaml

from listener import Listener
from listener.scaling import Agent, KubernetesDeployment
from pubsub import AsyncPublisher, Queue
from pubsub.stores.embedded import MemoryStorage
from tests.cli.test_agent import WORKER, running_agent
from tests.support import kubernetes
from tests.support.waiting import until, wait_until
from triggers.errors import ConfigurationError
from triggers.memory import MemoryBus

MANIFESTS = Path(__file__).parents[2] / "examples" / "kubernetes"
JOBS = Queue("jobs", int)

pytestmark = [pytest.mark.timeout(300), pytest.mark.xdist_group("kubernetes")]


@pytest.fixture(scope="module")
def server():
    if not (kubernetes.can_install() or os.environ.get("CI")):
        pytest.skip("installing the Kubernetes API server needs micromamba")
    with kubernetes.ApiServer() as running:
        yield running


class Namespace:
    """A fresh one, with the example manifests applied."""

    def __init__(self, server):
        self.server, self.name = server, f"n{uuid.uuid4().hex[:12]}"
        server.request("/api/v1/namespaces", {"metadata": {"name": self.name}})
        for path in MANIFESTS.glob("*.yaml"):
            for manifest in yaml.safe_load_all(path.read_text()):
                kinds = self.path(manifest["apiVersion"], f"{manifest['kind'].lower()}s")
                server.request(f"{kinds}?fieldValidation=Strict", manifest)
        issued = server.request(self.path("v1", "serviceaccounts/wakeq-agent/token"), {"spec": {}})
        self.token = json.loads(issued)["status"]["token"]
        self.kubeconfig = server.kubeconfig(self.token, self.name)
        wait_until(lambda: self.agent_may_read("apps/v1", "deployments/worker/scale"))

    def path(self, version, rest):
        return f"/{'apis' if '/' in version else 'api'}/{version}/namespaces/{self.name}/{rest}"

    def replicas(self):
        deployment = self.server.request(self.path("apps/v1", "deployments/worker"))
        return json.loads(deployment)["spec"]["replicas"]

    def agent_may_read(self, version, rest):
        try:
            return bool(self.server.request(self.path(version, rest), token=self.token))
        except HTTPError as error:
            error.close()
            assert error.code in (401, 403)
            return False


@pytest.fixture
def namespace(server):
    return Namespace(server)


async def test_the_agent_adopts_a_deployment_and_scales_it_with_the_example_role(namespace):
    settings = {"storage": MemoryStorage(), "bus": MemoryBus()}
    app = Listener(**settings)
    app.on(JOBS)(lambda item: None)
    store, _ = settings["storage"].connect()
    admin = KubernetesDeployment(
        f"{namespace.name}/worker", kubeconfig=namespace.server.kubeconfig()
    )
    await admin.scale(3)
    await admin.close()
    async with AsyncPublisher(**settings) as publisher:
        await publisher.publish(JOBS, 1)
        [running] = await store.lease("jobs", 1, 600)
        asked = []

        def policy(backlog):
            asked.append(backlog)
            return min(1, backlog.ready)

        target = KubernetesDeployment("worker", kubeconfig=namespace.kubeconfig)
        agent = Agent(app, target, cooldown=0, policy=policy)
        serving = asyncio.create_task(agent.serve())
        try:
            await until(lambda: sum(backlog.items for backlog in asked) >= 3)
            assert (agent.instances, namespace.replicas()) == (3, 3)
            await store.delete("jobs", running.id, running.receipt)
            await until(lambda: namespace.replicas() == 0)
            await publisher.publish(JOBS, 2)
            await until(lambda: namespace.replicas() == 1)
        finally:
            agent.stop()
            await serving
    assert namespace.replicas() == 1


def test_the_command_scales_the_deployment_that_it_names(namespace, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(namespace.kubeconfig))
    monkeypatch.setenv("WAKEQ_STORAGE", str(tmp_path / "store"))
    (tmp_path / "worker.py").write_text(WORKER.format(queue="jobs"))
    with running_agent(tmp_path, "--kubernetes", "worker", "--min", "2") as (agent, log):
        wait_until(lambda: namespace.replicas() == 2)
        assert not agent.children()
        assert not any("HTTP" in line for line in log())


async def test_the_example_role_allows_nothing_else(namespace):
    assert not namespace.agent_may_read("apps/v1", "deployments/worker")
    assert not namespace.agent_may_read("v1", "secrets")
    other = KubernetesDeployment("wakeq-agent", kubeconfig=namespace.kubeconfig)
    with pytest.raises(Exception, match="forbidden"):
        await other.scale(5)
    await other.close()


@pytest.mark.parametrize("name", ["", "a/b/c", "../secrets", "Worker", "worker?dryRun=All"])
def test_a_malformed_name_is_refused(name, tmp_path):
    with pytest.raises(ConfigurationError, match="names no Deployment"):
        KubernetesDeployment(name, kubeconfig=tmp_path / "none")


def test_a_missing_config_names_the_fix(tmp_path):
    with pytest.raises(ConfigurationError, match="set KUBECONFIG"):
        KubernetesDeployment("worker", kubeconfig=tmp_path / "none")
