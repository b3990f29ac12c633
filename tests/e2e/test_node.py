"""The built image, installed by its chart on a real node: real vLLM on the stand-in GPU, and light engines."""

import asyncio
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest

from phasetune.controller.kube import pods
from phasetune.lab.replay import replay
from phasetune.requests import Request
from phasetune.tuner.pairs import Service
from phasetune.tuner.verdict import judge
from tests.builders import slo_text, spec
from tests.cluster.kube import Cluster, deployment, vllm_pod
from tests.processes import ROOT, wait_for
from tests.real.rig import ENVIRONMENT, VENV

TOOLS, IMAGE, PYTHON = ROOT / ".tools/node", "localhost/phasetune:dev", "localhost/python:dev"
MOUNTS = [
    {"name": "tree", "mountPath": str(ROOT), "readOnly": True},
    {"name": "python", "mountPath": sys.base_prefix, "readOnly": True},
]
VOLUMES = [{"name": each["name"], "hostPath": {"path": each["mountPath"]}} for each in MOUNTS]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    made = Cluster(Path(os.environ["E2E_KUBECONFIG"]), tmp_path_factory.mktemp("e2e"), TOOLS)
    values = "image.registry=localhost,image.tag=dev,replicas=1,interval=5s,resources.requests.cpu=50m"
    made.helm("install", "phasetune", made.chart, "-n", "phasetune", "--create-namespace", "--set", values, "--wait")
    time.sleep(5)  # For kube-proxy to learn of the webhook's endpoint.
    yield made
    print(made.kubectl("logs", "-n", "phasetune", "deployment/phasetune", "--tail=20"))
    made.helm("uninstall", "phasetune", "-n", "phasetune")


def start(cluster, namespace, name, level, port=8000, **container):
    """A Deployment and its Service. Returns the Service's URL."""
    probe = {
        "httpGet": {"path": "/metrics", "port": port},
        "periodSeconds": 2,
        "timeoutSeconds": 5,
        "failureThreshold": 10,
    }
    template = vllm_pod(level, **{"volumeMounts": MOUNTS, "readinessProbe": probe} | container)
    template["metadata"]["labels"]["app"] = name
    pause = {"preStop": {"sleep": {"seconds": 60}}}
    template["spec"]["containers"][0]["lifecycle"] = pause
    template["spec"] |= {"volumes": VOLUMES, "enableServiceLinks": False, "terminationGracePeriodSeconds": 62}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}}
    cluster.kubectl("create", "namespace", namespace, check=False)
    cluster.apply(
        namespace,
        deployment(template, name),
        service | {"spec": {"selector": {"app": name}, "ports": [{"port": port}]}},
    )
    cluster.kubectl("rollout", "status", f"deployment/{name}", "-n", namespace, "--timeout=6m")
    time.sleep(2)
    return f"http://{cluster.get(namespace, f'service/{name}')['spec']['clusterIP']}:{port}"


def light(cluster, namespace, name, *flags, level="metrics"):
    command = ["python", str(ROOT / "tests/e2e/light_engine.py"), "vllm", "serve", "--host=0.0.0.0"]
    flags = ["--max-num-batched-tokens=1024", "--max-num-seqs=64", *flags]
    return start(cluster, namespace, name, level, image=IMAGE, command=command, args=flags)


def load(*stretches, seed=0):
    """Each stretch is (seconds, requests a second, prompt tokens, output tokens)."""
    rng, requests, start = np.random.default_rng(seed), [], 0.0
    for seconds, rate, prompt, output in stretches:
        for at in np.sort(rng.uniform(0, seconds, int(seconds * rate))):
            requests.append(Request(start + float(at), *(int(n * rng.uniform(0.5, 1.5)) for n in (prompt, output))))
        start += seconds
    return requests


def send(url, requests):
    result = asyncio.run(replay(url, requests, "m"))
    assert not result.errors
    return result


def decisions(cluster, namespace):
    events = cluster.get(namespace, "events", "--field-selector=involvedObject.kind=InferenceSLO")["items"]
    return "\n".join(sorted(f"{e['lastTimestamp']} {e['reason']}: {e['message'][:170]}" for e in events))


def target(name, **fields):
    return {"targetRef": {"kind": "Deployment", "name": name}, **fields}


def prometheus_in(cluster, namespace):
    """It finds sidecars by their port's name, as the chart's PodMonitor does."""
    keep = {"source_labels": ["__meta_kubernetes_pod_container_port_name"], "regex": "phasetune", "action": "keep"}
    job = {"job_name": "sidecars", "kubernetes_sd_configs": [{"role": "pod", "namespaces": {"names": [namespace]}}]}
    config = {"global": {"scrape_interval": "5s"}, "scrape_configs": [job | {"relabel_configs": [keep]}]}
    cluster.kubectl("create", "role", "pods", "--verb=list,watch", "--resource=pods", "-n", namespace)
    cluster.kubectl(
        "create", "rolebinding", "pods", "--role=pods", f"--serviceaccount={namespace}:default", "-n", namespace
    )
    script = (
        f'echo "$CONFIG" >/tmp/c.yml; exec {TOOLS}/bin/prometheus --config.file=/tmp/c.yml --storage.tsdb.path=/tmp/d'
    )
    env = [{"name": "CONFIG", "value": json.dumps(config)}]
    return start(cluster, namespace, "prometheus", None, 9090, image=PYTHON, command=["sh", "-c", script], env=env)


def test_real_vllm_is_retuned_survives_its_sidecar_and_drains(cluster):
    env = [{"name": name, "value": value} for name, value in ENVIRONMENT.items() if not name.startswith("OTEL")]
    command = [str(VENV / "bin/vllm"), "serve", str(VENV / "model"), "--served-model-name=m", "--enforce-eager"]
    url = start(cluster, "real", "vllm", "live", image=PYTHON, command=command, env=env)
    prometheus, objectives = prometheus_in(cluster, "real"), {"ttft": {"p90": "3s"}, "itl": {"p99": "100ms"}}
    slo = json.loads(slo_text(objectives, mode="Apply", window="1m", pools=[target("vllm", manage=["knobs"])]))
    cluster.apply("real", slo)
    result = send(url, load((210, 2.5, 2200, 60)))
    before, after = (
        judge(spec(objectives).objectives.all(), Service({"both": [result.observation(*t)]}))
        for t in ((0, 40), (150, 210))
    )
    print(
        f"\n{decisions(cluster, 'real')}\nbefore: {before}\nafter: {after}\n"
        f"{cluster.kubectl('get', 'islo', '-n', 'real')}"
    )
    assert (before.status, after.status) == ("broken", "met")
    answer = httpx.get(
        f"{prometheus}/api/v1/query", params={"query": 'phasetune_token_budget{bound="in_force"}'}, trust_env=False
    )
    assert float(answer.json()["data"]["result"][0]["value"][1]) < 8192

    with ThreadPoolExecutor() as threads:
        streams = threads.submit(send, url, load((20, 3, 300, 100)))
        time.sleep(3)
        # The shell's only child in that container is the exporter.
        kill = "kill -9 $(cat /proc/1/task/1/children)"
        cluster.kubectl("exec", "-n", "real", "deployment/vllm", "-c", "phasetune", "--", "sh", "-c", kill)
        streams.result()
        (pod,) = cluster.get("real", "pods", "-l", "app=vllm")["items"]
        assert {
            each["restartCount"]
            for key in ("containerStatuses", "initContainerStatuses")
            for each in pod["status"][key]
        } == {0}
        scrapes = httpx.get(f"{pods.address(pod, 9470)}/metrics", trust_env=False).text.partition(
            'scrapes_total{outcome="ok"} '
        )[2]
        assert float(scrapes.split()[0]) < 60, "a new exporter took over"
        streams = threads.submit(send, url, [Request(0, 300, 1200)] * 6)
        time.sleep(3)
        cluster.kubectl("scale", "deployment/vllm", "-n", "real", "--replicas=0")
        assert not streams.done()
        assert [each.output_tokens for each in streams.result().requests] == [1200] * 6
    cluster.kubectl("delete", "namespace", "real", "--wait=false")


def test_replicas_follow_load_and_the_ratio_follows_a_shift(cluster):
    one = light(cluster, "one", "engine")
    pair = light(cluster, "pair", "prefill", f"--decode-url={light(cluster, 'pair', 'decode')}")
    objectives, four = {"ttft": {"p90": "5s"}, "tpot": {"p90": "300ms"}}, {"replicas": {"max": 4}}
    cluster.apply("one", json.loads(slo_text(objectives, mode="Apply", window="1m", pools=[target("engine", **four)])))
    pools = [target(role, role=role, **four) for role in ("prefill", "decode")]
    # TTFT has room for the backlog of one start-up, since a breach would hold the count for a quarter of an hour.
    objectives = {"ttft": {"p90": "30s"}, "tpot": {"p90": "100ms"}}
    cluster.apply("pair", json.loads(slo_text(objectives, mode="Apply", window="1m", pools=pools)))

    def counts():
        return [
            cluster.get(n, f"deployment/{name}")["spec"]["replicas"]
            for n, name in (("one", "engine"), ("pair", "prefill"), ("pair", "decode"))
        ]

    with ThreadPoolExecutor() as threads:
        sending = [
            threads.submit(send, one, load((80, 2, 500, 20), (90, 3.6, 500, 20), (450, 1.2, 500, 20))),
            threads.submit(send, pair, load((80, 1.5, 1000, 10), (80, 2.8, 1000, 10), (460, 6, 100, 130))),
        ]
        seen = []
        while not all(future.done() for future in sending):
            seen.append(counts())
            time.sleep(10)
    print(f"\n{decisions(cluster, 'one')}\n\n{decisions(cluster, 'pair')}\nevery 10 s: {seen}")
    print("requests:", [len(future.result().requests) for future in sending])
    assert seen[0][0] < max(row[0] for row in seen) > seen[-1][0]
    assert any(prefill > decode for _, prefill, decode in seen[:20])
    assert seen[-1][1] < seen[-1][2]
    cluster.kubectl("delete", "namespace", "one", "pair", "--wait=false")


def test_a_missing_sidecar_image_leads_to_a_serving_pod_without_it(cluster):
    arguments = cluster.get("phasetune", "deployment/phasetune")["spec"]["template"]["spec"]["containers"][0]["args"]
    missing = [each.replace(IMAGE, "localhost/missing:dev").replace("IfNotPresent", "Never") for each in arguments]
    patch = [{"op": "replace", "path": "/spec/template/spec/containers/0/args", "value": missing}]
    cluster.kubectl("patch", "deployment/phasetune", "-n", "phasetune", "--type=json", "-p", json.dumps(patch))
    wait_for(
        lambda: [p["spec"]["containers"][0]["args"] for p in cluster.get("phasetune", "pods")["items"]] == [missing],
        "it",
        180,
    )
    time.sleep(5)
    send(light(cluster, "missing", "engine"), load((3, 2, 100, 5)))
    (pod,) = filter(pods.alive, cluster.get("missing", "pods")["items"])
    assert "ErrImageNeverPull" in pods.annotation(pod, "phasetune.io/note")
    assert "initContainers" not in pod["spec"]
