"""One operator with 50 SLOs over 1,000 pods, on a real control plane. One process plays all the sidecars."""

import asyncio
import functools
import json
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import httpx
from aiohttp import web

from benchmarks.sidecar import usage
from phasetune.controller.kube import names
from phasetune.controller.kube.api import MERGE, PODS, Api, path
from phasetune.exporters.client import OBSERVATION
from phasetune.lab.rig.builders import slo_text
from phasetune.lab.rig.cluster import RIG, TOOLS, Cluster, deployment, vllm_pod
from phasetune.lab.rig.kubelet import Engine

SLOS, REPLICAS, SECONDS = 50, 20, 150


async def play_pods(cluster: Cluster) -> web.AppRunner:
    engine = Engine("one for all", rate=5)

    @functools.lru_cache(16)
    def body(seconds: float, detail: bool, tick: int) -> bytes:
        return OBSERVATION.dump_json(engine.observe(seconds, detail))

    async def observation(request: web.Request) -> web.Response:
        return web.Response(
            body=body(round(float(request.query["seconds"])), request.query["detail"] == "1", int(time.time() / 15))
        )

    app, api = web.Application(), await Api.connect(cluster.kubeconfig)
    app.router.add_get("/observation", observation)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    ready = [{"type": "Ready", "status": "True", "lastTransitionTime": datetime.now(UTC).isoformat()}]
    for number in range(SLOS * REPLICAS):
        address, pod = f"127.88.{number // 250}.{1 + number % 250}", vllm_pod()
        await web.TCPSite(runner, address, names.SIDECAR_PORT).start()
        pod["metadata"] = {
            "name": f"p{number}",
            "labels": {"app": f"w{number % SLOS}"},
            "annotations": {names.INJECTED: "metrics,spans,live"},
        }
        pod["metadata"]["labels"][names.LEVEL], pod["spec"]["schedulerName"] = "live", "none"
        await api.call("POST", path(PODS, "default"), pod)
        status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}], "conditions": ready}
        await api.call("PATCH", path(PODS, "default", f"p{number}", "status"), {"status": status}, MERGE)
    await api.close()
    return runner


def watch(cluster: Cluster) -> None:
    with cluster.operator() as operator:
        peak, ticks, gaps, last = 0.0, [], [], {}
        began, (cpu, _) = time.monotonic(), usage(operator)
        while time.monotonic() - began < SECONDS:
            time.sleep(5)
            text, peak = (
                httpx.get(f"{operator.url}/metrics", trust_env=False, timeout=60).text,
                max(peak, usage(operator)[1]),
            )
            ticks += map(float, re.findall(r"^phasetune_slo_tick_seconds\{.*\} (\S+)", text, re.MULTILINE))
            for slo, at in re.findall(
                r'^phasetune_slo_last_tick_timestamp_seconds\{.*slo="(\w+)"\} (\S+)', text, re.MULTILINE
            ):
                gaps += [float(at) - last[slo]] if last.get(slo, float(at)) != float(at) else []
                last[slo] = float(at)
        studied = text.count("phasetune_objective_predicted_seconds{") // 3
        print(
            f"{len(last)} SLOs ticked, {studied} studied; "
            f"tick median {sorted(ticks)[len(ticks) // 2]:.2f} s, worst {max(ticks):.2f} s"
        )
        print(
            f"longest time between two ticks of an SLO {max(gaps):.1f} s; "
            f"{peak:.0f} MB; {(usage(operator)[0] - cpu) / SECONDS:.0%} of a core"
        )


async def main(cluster: Cluster) -> None:
    cluster.helm("install", "phasetune", cluster.chart, "--namespace=system", "--create-namespace")
    cluster.kubectl("wait", "--for=condition=Established", "crd/inferenceslos.phasetune.io")
    runner, documents = await play_pods(cluster), []
    for number in range(SLOS):
        template = vllm_pod()
        template["metadata"]["labels"]["app"] = name = f"w{number}"
        # Paused, so that it makes no pods of its own.
        documents.append(deployment(template, name, replicas=REPLICAS, paused=True))
        documents.append(json.loads(slo_text(name=name, pools=[{"targetRef": {"kind": "Deployment", "name": name}}])))
    cluster.apply("default", *documents)
    with ThreadPoolExecutor(1) as thread:
        await asyncio.get_running_loop().run_in_executor(thread, watch, cluster)
    await runner.cleanup()


if __name__ == "__main__":
    subprocess.run([RIG / "control-plane", "up", TOOLS], check=True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(main(Cluster(TOOLS / "kubeconfig", Path(folder))))
    finally:
        subprocess.run([RIG / "control-plane", "down", TOOLS], check=True)
