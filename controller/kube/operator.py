"""One loop for each InferenceSLO, while this operator leads."""

import asyncio
import contextlib
import logging
import time
from concurrent.futures import Executor

import aiohttp
from pydantic import ValidationError

from phasetune.controller.decide.fleet import Trouble
from phasetune.controller.decide.state import State, parse_state
from phasetune.controller.families import Published
from phasetune.controller.kube import pods
from phasetune.controller.kube.api import SLOS, Api, ApiError, Object, path
from phasetune.controller.kube.lease import Lease
from phasetune.controller.kube.target import KubeTarget
from phasetune.controller.loop import Loop
from phasetune.controller.status import condition
from phasetune.errors import InputError, first_problem
from phasetune.slo import Spec

LIST_SECONDS = 3.0
logger = logging.getLogger("phasetune")


def cluster_spec(slo: Object) -> Spec:
    try:
        spec = Spec.model_validate(slo["spec"])
    except ValidationError as error:
        raise InputError(f"spec.{first_problem(error)}") from None
    if any(pool.target_ref is None for pool in spec.pools):
        raise InputError("spec.pools: in a cluster each pool needs a targetRef, and endpoints are refused")
    return spec


class Keeper:
    """Holds one SLO. The state lives in its status, so any operator can carry on."""

    def __init__(self, target: KubeTarget, executor: Executor, interval: float, observe_only: bool = False) -> None:
        self.observe_only = observe_only
        self.target, self.interval, self.published = target, interval, Published()
        self.loop, self.wake = Loop(target, State(), time.time, executor), asyncio.Event()

    async def run(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while True:
            began, pause = time.monotonic(), self.interval
            try:
                await self.tick()
            except ApiError as error:
                pause = min(pause, 1.0) if error.status == 409 else pause
                logger.warning("%s/%s: %s", self.target.namespace, self.target.name, error)
            except Exception:
                logger.exception("%s/%s: the tick failed", self.target.namespace, self.target.name)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.wake.wait(), max(0.2, pause - (time.monotonic() - began)))
            self.wake.clear()

    async def tick(self) -> None:
        target = self.target
        target.slo = await target.api.get(path(SLOS, target.namespace, target.name))
        status = target.slo.get("status") or {}
        target.troubles = list(self._gaps(status))
        try:
            self.loop.state = parse_state(status["state"], "status.state") if "state" in status else State()
        except InputError as error:
            self.loop.state = State()
            target.troubles.append(Trouble("StateReset", f"{error}; starting afresh from the knobs in force"))
        try:
            spec = cluster_spec(target.slo)
        except InputError as error:
            await self.stop()
            status = target.slo.get("status") or {}
            conditions = [condition("Ready", False, "InvalidSpec", str(error), time.time(), status)]
            if conditions != status.get("conditions"):
                await target.write_status(status | {"verdict": "unknown", "conditions": conditions})
                await target.event("Warning", "InvalidSpec", str(error))
            return
        if self.observe_only and spec.mode == "Apply":
            spec = spec.model_copy(update={"mode": "Recommend"})
            target.troubles.append(
                Trouble("ObserveOnly", "phasetune is installed with observeOnly, so it only recommends")
            )
        self.published.add(await self.loop.tick(spec))

    def _gaps(self, status: Object) -> list[Trouble]:
        found, now = [], self.target.leader()
        with contextlib.suppress(KeyError, ValueError):
            if (gap := time.time() - pods.seconds(status["updatedAt"])) > 3 * self.interval + 15:
                found.append(
                    Trouble(
                        "ControllerWasAway", f"no decision for {gap:.0f} s: the operator or the API server was away"
                    )
                )
        if status.get("controller") not in (None, now):
            found.append(Trouble("LeaderChanged", f"{now} took over from {status['controller']}"))
        return found

    async def stop(self) -> None:
        with contextlib.suppress(ApiError):
            await self.loop.stop()


class Operator:
    def __init__(
        self,
        api: Api,
        session: aiohttp.ClientSession,
        lease: Lease,
        namespaces: list[str],
        executor: Executor,
        interval: float,
        observe_only: bool,
    ) -> None:
        """Without `namespaces`, all of them."""
        self.api, self.session, self.lease, self.executor, self.interval = api, session, lease, executor, interval
        self.observe_only = observe_only
        self.namespaces: list[str | None] = [*namespaces] or [None]
        self.slos: list[Object] = []
        """Kept fresh on every operator, for the webhook and the status page."""
        self._keepers: dict[str, tuple[Keeper, asyncio.Task[None]]] = {}

    @property
    def published(self) -> dict[tuple[str, str], Published]:
        return {(keeper.target.namespace, keeper.target.name): keeper.published for keeper, _ in self._keepers.values()}

    async def run(self) -> None:
        complaint = ""
        while True:
            try:
                self.slos = [slo for each in self.namespaces for slo in await self.api.items(path(SLOS, each))]
                complaint = ""
            except ApiError as error:
                if str(error) != complaint:
                    logger.warning("cannot list InferenceSLOs: %s", error)
                complaint = str(error)
            await self._keep({slo["metadata"]["uid"]: slo for slo in self.slos} if self.lease.held else {})
            await asyncio.sleep(min(LIST_SECONDS, self.interval))

    async def stop(self) -> None:
        await self._keep({})

    async def _keep(self, wanted: dict[str, Object]) -> None:
        ended = [self._keepers.pop(uid) for uid in self._keepers.keys() - wanted.keys()]
        for _, task in ended:
            task.cancel()
        await asyncio.gather(*(task for _, task in ended), return_exceptions=True)
        if self.lease.held:
            await asyncio.gather(*(keeper.stop() for keeper, _ in ended))
        new = sorted(wanted.keys() - self._keepers.keys())
        for uid, slo in wanted.items():
            if uid not in self._keepers:
                target = KubeTarget(
                    self.api, self.session, slo, lambda: self.lease.identity if self.lease.held else None
                )
                keeper = Keeper(target, self.executor, self.interval, self.observe_only)
                # Spread over the interval, so that the SLOs do not all tick at once.
                self._keepers[uid] = keeper, asyncio.create_task(keeper.run(self.interval * new.index(uid) / len(new)))
            keeper = self._keepers[uid][0]
            keeper.target.siblings = [
                each for each in self.slos if each["metadata"]["namespace"] == keeper.target.namespace
            ]
            # An edit or a pause does not wait for the next tick.
            if any(
                slo["metadata"].get(key) != keeper.target.slo["metadata"].get(key)
                for key in ("generation", "annotations")
            ):
                keeper.wake.set()
