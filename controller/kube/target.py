"""One InferenceSLO's workloads as a target. It reads and writes only within that SLO's namespace."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import aiohttp

from phasetune.controller.decide.fleet import Action, Fleet, PoolView, SetKnobs, Trouble
from phasetune.controller.decide.state import State
from phasetune.controller.kube import names, pods
from phasetune.controller.kube.api import JSON_PATCH, MERGE, PODS, SLOS, Api, ApiError, Object, path
from phasetune.controller.kube.reading import PodReader
from phasetune.controller.kube.views import Workload
from phasetune.controller.loop import Report
from phasetune.controller.status import status_document, timestamp
from phasetune.errors import InputError
from phasetune.knobs import knob_file_text
from phasetune.observation import Observation
from phasetune.slo import Pool, RouterQueue, Spec, TargetRef

API_VERSIONS = {"LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1", "Rollout": "argoproj.io/v1alpha1"}
AUTOSCALERS = "autoscaling/v2", "horizontalpodautoscalers"
MAX_STATUS_BYTES = 30_000
WARNINGS = ("rollback", "unattainable", "hold")


class KubeTarget:
    def __init__(self, api: Api, session: aiohttp.ClientSession, slo: Object, leader: Callable[[], str | None]) -> None:
        """`leader` gives this operator's name while it may act."""
        self.api, self.reader, self.leader = api, PodReader(session), leader
        self.slo = slo
        """As read at the start of this tick. Saving fails if it has changed since."""
        self.namespace, self.name = slo["metadata"]["namespace"], slo["metadata"]["name"]
        self.siblings: Sequence[Object] = ()
        self.troubles: list[Trouble] = []
        """Of the controller itself."""
        self._plurals: dict[tuple[str, str], str] = {}
        self._scales: dict[str, tuple[str, Object]] = {}

    async def fleet(self, spec: Spec) -> Fleet:
        autoscalers = await self.api.items(path(AUTOSCALERS, self.namespace))
        views = {}
        sidecars: dict[str, str] = {}
        engines: dict[str, str] = {}
        for pool in spec.pools:
            try:
                workload = await self._workload(pool, autoscalers)
            except ApiError as error:
                if not 400 <= error.status < 429:
                    raise
                reason = "TargetNotFound" if error.status == 404 else "TargetUnreadable"
                views[pool.name] = PoolView(troubles=(Trouble(reason, str(error)),))
                continue
            views[pool.name] = await self._with_router(workload.view(), pool.router_queue)
            sidecars |= workload.addresses(sidecar=True)
            engines |= workload.addresses(sidecar=False)
        await self.reader.follow(sidecars, engines, spec.window)
        asked = pods.annotation(self.slo, names.PAUSE)
        # A brake that is misspelt at three in the morning must still brake.
        return Fleet(views, "scale-down" if asked == "scale-down" else "all" if asked else None, tuple(self.troubles))

    async def _resource(self, reference: TargetRef) -> tuple[str, str]:
        key = reference.api_version or API_VERSIONS.get(reference.kind, "apps/v1"), reference.kind
        if key not in self._plurals:
            listed = (await self.api.get(path((key[0], ""), None).rstrip("/")))["resources"]
            found = [
                each for each in listed if each["kind"] == key[1] and "/" not in each["name"] and each["namespaced"]
            ]
            if not found:
                raise ApiError(404, f"{key[0]} has no namespaced kind {key[1]}; set targetRef.apiVersion")
            self._plurals[key] = found[0]["name"]
        return key[0], self._plurals[key]

    async def _workload(self, pool: Pool, autoscalers: list[Object]) -> Workload:
        assert pool.target_ref, "the operator checks this before it ticks"
        address = path(await self._resource(pool.target_ref), self.namespace, pool.target_ref.name)
        target, scale = await self.api.get(address), await self.api.get(f"{address}/scale")
        if not (selector := scale.get("status", {}).get("selector")):
            raise ApiError(422, f"the scale subresource of {pool.target_ref.kind} names no pod selector")
        self._scales[pool.name] = f"{address}/scale", scale
        found = await self.api.items(path(PODS, self.namespace), selector)
        return Workload(pool, target, scale, found, autoscalers, self._older_slo(pool.target_ref), time.time())

    def _older_slo(self, reference: TargetRef) -> str | None:
        def age(slo: Object) -> tuple[float, str]:
            return pods.created(slo), slo["metadata"]["name"]

        for other in self.siblings:
            targets = [
                (p["targetRef"]["kind"], p["targetRef"]["name"])
                for p in other["spec"].get("pools", ())
                if "targetRef" in p
            ]
            if (
                age(other) < age(self.slo)
                and other["spec"].get("mode") == "Apply"
                and (reference.kind, reference.name) in targets
            ):
                return age(other)[1]
        return None

    async def _with_router(self, view: PoolView, queue: RouterQueue | None) -> PoolView:
        if queue is None:
            return view
        try:
            # By its pods and not by its DNS name, which could point anywhere.
            service = await self.api.get(path(("v1", "services"), self.namespace, queue.service))
            selector = ",".join(f"{key}={value}" for key, value in service["spec"].get("selector", {}).items())
            routers = await self.api.items(path(PODS, self.namespace), selector) if selector else []
            urls = [pods.address(pod, queue.port) for pod in routers if pods.ready(pod)]
            return replace(view, router_waiting=await self.reader.total(urls, queue.metric))
        except InputError as error:
            return replace(view, keeps_replicas=Trouble("MissingData", f"the router's queue: {error}"))

    async def read(self, replicas: Sequence[str], seconds: float, detail: bool) -> list[Observation]:
        return await asyncio.gather(*(self.reader.read(name, seconds, detail) for name in replicas))

    async def _write(self, method: str, address: str, body: object, content_type: str) -> Object:
        if not self.leader():
            raise ApiError(0, "this operator is no longer the leader")
        return await self.api.call(method, address, body, content_type)

    async def act(self, action: Action) -> None:
        if isinstance(action, SetKnobs):
            patch = {"metadata": {"annotations": {names.KNOBS: knob_file_text(action.knobs)}}}
            await self._write("PATCH", path(PODS, self.namespace, action.replica), patch, MERGE)
            return
        address = self._scales[action.pool][0]
        scale = await self.api.get(address)
        if scale["spec"].get("replicas", 0) != action.seen:
            raise InputError("the replica count changed while phasetune was deciding")
        await self._write("PUT", address, scale | {"spec": {"replicas": action.replicas}}, "application/json")

    async def save(self, report: Report) -> None:
        earlier = self.slo.get("status") or {}
        status = status_document(report, earlier)
        for pool in status["pools"]:
            pool["selector"] = (
                self._scales[pool["name"]][1]["status"]["selector"] if pool["name"] in self._scales else ""
            )
        room = MAX_STATUS_BYTES - len(json.dumps(status))
        try:
            await self.write_status(status | {"state": _fitted(report.outcome.state, room)})
        except ApiError as error:
            # A trial is taken back even though its SLO has been deleted.
            if error.status != 404 or not report.outcome.final:
                raise
        known = {each["type"] for each in earlier.get("conditions", ())}
        events = [("Warning", *trouble) for trouble in dict(report.outcome.troubles).items() if trouble[0] not in known]
        for each in report.outcome.decisions:
            bad = each.kind in WARNINGS or each.reason.startswith("broken")
            events += [("Warning" if bad else "Normal", each.kind.title(), each.reason)] * (each.kind != "study")
        for event in events[:10]:
            await self.event(*event)

    async def write_status(self, status: Object) -> None:
        metadata = self.slo["metadata"]
        status = status | {"observedGeneration": metadata["generation"], "controller": self.leader()}
        # The version fences out an edited spec, a pause that was just set, and a second operator.
        patch = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": metadata["resourceVersion"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        self.slo = await self._write("PATCH", path(SLOS, self.namespace, self.name, "status"), patch, JSON_PATCH)

    async def event(self, kind: str, reason: str, message: str) -> None:
        now = timestamp(time.time())
        about = {"apiVersion": SLOS[0], "kind": "InferenceSLO", "namespace": self.namespace, "name": self.name}
        event = {
            "metadata": {"generateName": f"{self.name[:50].rstrip('.-')}-"},
            "involvedObject": about | {"uid": self.slo["metadata"]["uid"]},
            "source": {"component": names.FIELD_MANAGER},
            "type": kind,
            "reason": reason,
            "message": message[:1000],
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        with contextlib.suppress(ApiError):
            await self.api.call("POST", path(("v1", "events"), self.namespace), event)


def _fitted(state: State, room: int) -> str:
    """Gives up old decisions, then former identities and then old demand, rather than let the status grow."""
    forgetful = {name: pool.but(former={}) for name, pool in state.pools.items()}
    brief = {
        name: pool.but(scaling=pool.scaling.but(demand=pool.scaling.demand[-40:])) for name, pool in forgetful.items()
    }
    smaller = [state.but(decisions=(), pools=pools) for pools in (forgetful, brief)]
    for each in (state, state.but(decisions=state.decisions[-3:]), *smaller):
        if len(json.dumps(text := each.model_dump_json(by_alias=True, exclude_none=True))) <= room:
            break
    return text
