"""When a pod cannot start because of what was added to it, its workload drops to the level that works."""

import json
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from phasetune.controller.kube import names, pods
from phasetune.controller.kube.api import MERGE, PODS, Api, Object, path

REMEMBER_SECONDS = 6 * 3600.0
SPREAD_SECONDS = 8.0
"""Until every webhook replica has read a new limit."""
CRASHES = 2
_CANNOT_START = (
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CrashLoopBackOff",
)
logger = logging.getLogger("phasetune")


class Limit(NamedTuple):
    level: str
    reason: str
    since: float
    image: str
    """A new phasetune image gets a new chance."""


def key(namespace: str, identity: str) -> str:
    return f"{namespace}.{identity}"


def _key(pod: Object) -> str:
    return key(pod["metadata"]["namespace"], pods.annotation(pod, names.IDENTITY))


def failure(pod: Object, peers: Sequence[Object]) -> tuple[str, str] | None:
    """The level to fall back to, and why. Only a pod that has never served is judged."""
    added, status = pods.injected(pod), pod.get("status", {})
    if not added or not pods.alive(pod) or not pods.never_ready(pod):
        return None
    for each in status.get("initContainerStatuses", ()):
        reason = each.get("state", {}).get("waiting", {}).get("reason")
        if each["name"] in (names.SIDECAR, names.INSTALLER) and reason in _CANNOT_START:
            return "none", f"phasetune's container cannot start ({reason})"
    crashed = any(each.get("restartCount", 0) >= CRASHES for each in status.get("containerStatuses", ()))
    # If the same additions work in another pod, they are not the cause.
    works = any(pods.ready(peer) and _key(peer) == _key(pod) and pods.injected(peer) == added for peer in peers)
    if crashed and len(added) > 1 and not works:
        return added[-2], f"the engine crashed at start with {added[-1]} added"
    return None


class Backoff:
    def __init__(self, api: Api, namespace: str, name: str, image: str) -> None:
        self.api, self.image = api, image
        self.address = path(("v1", "configmaps"), namespace, f"{name}-injection")
        self.limits: dict[str, Limit] = {}
        self._stored: list[str] = []

    async def refresh(self) -> None:
        stored, limits = (await self.api.get(self.address)).get("data") or {}, {}
        for name, text in stored.items():
            try:
                limit = Limit(**json.loads(text))
                if (
                    limit.level in names.LEVELS
                    and limit.image == self.image
                    and time.time() - limit.since < REMEMBER_SECONDS
                ):
                    limits[name] = limit
            except (ValueError, TypeError):
                continue
        self.limits, self._stored = limits, list(stored)

    async def repair(self, namespaces: Sequence[str | None]) -> None:
        """Notes each failure, and later deletes the pod, so that its owner makes one with less added."""
        changes: dict[str, str | None] = dict.fromkeys(set(self._stored) - self.limits.keys())
        for namespace in namespaces:
            found = await self.api.items(path(PODS, namespace), names.LEVEL)
            for pod in found:
                if not (failed := failure(pod, found)) or not pods.annotation(pod, names.IDENTITY).isalnum():
                    continue
                limit, metadata = self.limits.get(_key(pod)), pod["metadata"]
                if limit is None or names.LEVELS.index(limit.level) > names.LEVELS.index(failed[0]):
                    changes[_key(pod)] = json.dumps(Limit(*failed, time.time(), self.image)._asdict())
                elif time.time() - limit.since > SPREAD_SECONDS and metadata.get("ownerReferences"):
                    logger.warning(
                        "replacing %s/%s, which never served: %s", metadata["namespace"], metadata["name"], failed[1]
                    )
                    unchanged = {"preconditions": {"resourceVersion": metadata["resourceVersion"]}}
                    await self.api.call("DELETE", path(PODS, metadata["namespace"], metadata["name"]), unchanged)
        if changes:
            await self.api.call("PATCH", self.address, {"data": changes}, MERGE)
