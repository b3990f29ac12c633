"""A workload's objects as the controller's view of a pool. Pure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from phasetune.controller.decide.fleet import PoolView, Replica, Trouble
from phasetune.controller.kube import names, pods
from phasetune.controller.kube.podspec.launch import Launch, Object, find_launch, gpu_count, identity, is_worker
from phasetune.knobs import parse_knob_file
from phasetune.slo import Pool


@dataclass(frozen=True)
class Workload:
    pool: Pool
    target: Object
    scale: Object
    all_pods: Sequence[Object]
    autoscalers: Sequence[Object]
    older_slo: str | None
    """Another InferenceSLO that had this target first."""
    now: float

    @cached_property
    def heads(self) -> list[tuple[Object, Launch | None]]:
        """The oldest first."""
        found = [(pod, find_launch(pod)) for pod in sorted(filter(pods.alive, self.all_pods), key=pods.created)]
        return [(pod, launch) for pod, launch in found if not is_worker(pod, launch)]

    def addresses(self, sidecar: bool) -> dict[str, str]:
        return {
            pod["metadata"]["name"]: pods.address(
                pod, names.SIDECAR_PORT if sidecar else launch.port if launch else 8000
            )
            for pod, launch in self.heads
            if pods.ready(pod) and bool(pods.injected(pod)) == sidecar
        }

    def view(self) -> PoolView:
        identities = [identity(pod, launch) for pod, launch in self.heads]
        current, status = identities[-1] if identities else "", self.target.get("status", {})
        startup = pods.startup_seconds([pod for pod, _ in self.heads])
        waiting = [pod for pod, _ in self.heads if pods.lacks_gpu(pod, self.now)]
        stuck = [
            pod for pod, _ in self.heads if pod not in waiting and pods.unready_seconds(pod, self.now) > 2 * startup
        ]
        others = [manager for manager, _ in pods.replica_managers(self.target) if manager != names.FIELD_MANAGER]
        drains = [pods.drain(pod, launch) for pod, launch in self.heads if launch]
        return PoolView(
            replicas=tuple(
                self._replica(*head, own == current) for head, own in zip(self.heads, identities, strict=True)
            ),
            desired=self.scale["spec"].get("replicas", 0),
            identity=current,
            scalable=True,
            gpus_per_replica=self.pool.gpus_per_replica or max(1, self._gpus()),
            startup_seconds=startup,
            unschedulable=len(waiting),
            stuck=len(stuck),
            rolling=len(set(identities)) > 1 or self._rolling(status),
            drain=min(drains, key=lambda drain: drain.seconds, default=None),
            scaled_by=self._scaled_by(),
            last_scaler=others[0] if others else "",
            troubles=tuple(self._troubles(stuck)),
        )

    def _rolling(self, status: Object) -> bool:
        # Kubernetes leaves a count of zero out.
        assumed = 0 if self.target.get("kind") in ("Deployment", "StatefulSet") else status.get("replicas", 0)
        return bool(status.get("updatedReplicas", assumed) < status.get("replicas", 0))

    def _replica(self, pod: Object, launch: Launch | None, current: bool) -> Replica:
        stated = self.pool.stated_knobs
        return Replica(
            name=pod["metadata"]["name"],
            ready=pods.ready(pod),
            steerable="live" in pods.injected(pod) and not self.older_slo,
            asked=parse_knob_file(pods.annotation(pod, names.KNOBS)),
            launch=launch.knobs(stated or pods.default_knobs(pod)) if launch else stated,
            current=current,
        )

    def _gpus(self) -> int:
        if group := self.target.get("spec", {}).get("leaderWorkerTemplate"):
            worker = gpu_count(group["workerTemplate"]["spec"])
            leader = gpu_count(group["leaderTemplate"]["spec"]) if "leaderTemplate" in group else worker
            return int(leader + (group.get("size", 1) - 1) * worker)
        return gpu_count(self.heads[-1][0]["spec"]) if self.heads else 1

    def _scaled_by(self) -> Trouble | None:
        own = self.target.get("kind"), self.target["metadata"]["name"]
        follow = "phasetune only publishes the count that it wants"
        for autoscaler in self.autoscalers:
            if (autoscaler["spec"]["scaleTargetRef"]["kind"], autoscaler["spec"]["scaleTargetRef"]["name"]) == own:
                return Trouble(
                    "ScaledByOther", f"HorizontalPodAutoscaler {autoscaler['metadata']['name']} scales it; {follow}"
                )
        if self.older_slo:
            return Trouble("ScaledByOther", f"InferenceSLO {self.older_slo} has the same target; {follow}")
        if ("helm", "Apply") in pods.replica_managers(self.target):
            fix = "a change would fail its next upgrade; take replicas out of that chart"
            return Trouble("ScaledByOther", f"helm owns spec.replicas, and {fix}")
        return None

    def _troubles(self, stuck: list[Object]) -> Iterator[Trouble]:
        if stuck:
            yield Trouble(
                "PodNotReady", f"{stuck[0]['metadata']['name']} has not been ready for twice the usual start-up"
            )
        for pod, launch in self.heads:
            name, asked = pod["metadata"]["name"], (pod["metadata"].get("labels") or {}).get(names.LEVEL, "none")
            if note := pods.annotation(pod, names.NOTE):
                yield Trouble("InjectionReduced", f"{name}: {note}")
            elif asked != "none" and not pods.annotation(pod, names.INJECTED):
                yield Trouble("NotInjected", f"{name} was created while the webhook was away; it is scraped directly")
            stated = (
                self.pool.launch or "live" in pods.injected(pod) or (launch and launch.number("max-num-batched-tokens"))
            )
            if not stated and pod is self.heads[-1][0]:
                assumed = f"its flags set no budget, so vLLM's defaults are taken to be {pods.default_knobs(pod)}"
                yield Trouble("KnobsAssumed", f"{assumed}; if the engine's log differs, set the pool's launch")
