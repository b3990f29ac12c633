"""A real API server, etcd and controller manager on loopback, with the chart installed. There is no node."""

import contextlib
import subprocess
import uuid

import pytest

from phasetune.lab.rig.cluster import RIG, TOOLS, Cluster
from phasetune.lab.rig.kubelet import Engines
from tests.cluster.service import INSTALL, Service


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    subprocess.run([RIG / "control-plane", "up", TOOLS], check=True)
    try:
        made = Cluster(TOOLS / "kubeconfig", tmp_path_factory.mktemp("cluster"))
        made.helm(*INSTALL, made.chart)
        made.kubectl(
            "wait", "--for=condition=Established", "crd/inferenceslos.phasetune.io", "crd/gpubudgets.phasetune.io"
        )
        yield made
    finally:
        subprocess.run([RIG / "control-plane", "down", TOOLS], check=True)


@pytest.fixture
def namespace(cluster):
    name = f"t{uuid.uuid4().hex[:8]}"
    cluster.kubectl("create", "namespace", name)
    yield name
    cluster.kubectl("delete", "inferenceslo", "--all", "-n", name)


@pytest.fixture
def service(cluster, namespace):
    with contextlib.closing(Engines(cluster, namespace)) as engines:
        yield Service(cluster, namespace, engines)
