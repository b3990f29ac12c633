"""A real API server, etcd and controller manager on loopback, with the chart installed. There is no node."""

import subprocess
import uuid

import pytest

from phasetune.lab.rig.cluster import RIG, TOOLS, Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    subprocess.run([RIG / "control-plane", "up", TOOLS], check=True)
    try:
        made = Cluster(TOOLS / "kubeconfig", tmp_path_factory.mktemp("cluster"))
        made.helm("install", "phasetune", made.chart, "--namespace=system", "--create-namespace", "--set=interval=1s")
        made.kubectl("wait", "--for=condition=Established", "crd/inferenceslos.phasetune.io")
        yield made
    finally:
        subprocess.run([RIG / "control-plane", "down", TOOLS], check=True)


@pytest.fixture
def namespace(cluster):
    name = f"t{uuid.uuid4().hex[:8]}"
    cluster.kubectl("create", "namespace", name)
    yield name
    cluster.kubectl("delete", "inferenceslo", "--all", "-n", name)
