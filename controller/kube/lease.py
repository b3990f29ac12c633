"""Leader election on a Lease. A leader that cannot renew stops acting well before another may take over."""

import asyncio
import contextlib
import logging
import math
import time
from datetime import UTC, datetime

from phasetune.controller.kube.api import Api, ApiError, path

LEASE_SECONDS, ACT_SECONDS, RETRY_SECONDS = 15, 10.0, 2.0
logger = logging.getLogger("phasetune")


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, identity: str) -> None:
        """The chart creates the Lease, so that RBAC can be narrowed to its name."""
        self.api, self.identity = api, identity
        self.address = path(("coordination.k8s.io/v1", "leases"), namespace, name)
        self._renewed_at = -math.inf
        self._seen: tuple[object, float] = (None, 0.0)

    @property
    def held(self) -> bool:
        return time.monotonic() - self._renewed_at < ACT_SECONDS

    async def run(self) -> None:
        complaint = ""
        while True:
            try:
                await self._attempt()
                complaint = ""
            except ApiError as error:
                if error.status != 409 and str(error) != complaint:
                    logger.warning("cannot take or renew the lease: %s", error)
                complaint = str(error)
            await asyncio.sleep(RETRY_SECONDS)

    async def _attempt(self) -> None:
        began = time.monotonic()
        lease = await self.api.get(self.address)
        spec = lease.get("spec") or {}
        # Expiry is judged by how long the record has stood still, so the nodes' clocks need not agree.
        if (record := (spec.get("holderIdentity"), spec.get("renewTime"))) != self._seen[0]:
            self._seen = record, time.monotonic()
        if record[0] and record[0] != self.identity:
            self._renewed_at = -math.inf
            if began - self._seen[1] < LEASE_SECONDS:
                return
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        lease["spec"] = {"holderIdentity": self.identity, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        await self.api.call("PUT", self.address, lease)
        self._renewed_at = began

    async def release(self) -> None:
        self._renewed_at = -math.inf
        with contextlib.suppress(ApiError):
            lease = await self.api.get(self.address)
            if (lease.get("spec") or {}).get("holderIdentity") == self.identity:
                await self.api.call("PUT", self.address, lease | {"spec": {}})
