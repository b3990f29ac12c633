"""The real loop on an emulated fleet that a test can disturb."""

import asyncio
from dataclasses import replace

import numpy as np

from phasetune.controller.decide.state import State
from phasetune.controller.loop import Loop
from phasetune.lab import traffic
from phasetune.lab.fleet import EmulatedFleet
from phasetune.lab.gpus import smooth_gpu
from phasetune.lab.pool import DEFAULT_KNOBS
from phasetune.lab.target import AtOnce, LabTarget
from phasetune.tuner.twin.simulate import one_pool


class Bench(LabTarget):
    """A lab whose view and telemetry a test can bend."""

    def __init__(self, slo, replicas=1, rate=5.0, minutes=30, layout=None, lengths=(traffic.CHAT,), seed=0, load=None):
        rng = np.random.default_rng(seed)
        arrival = traffic.arrivals(rate if callable(rate) else lambda time: np.full_like(time, rate), minutes * 60, rng)
        layout = layout or one_pool(DEFAULT_KNOBS, replicas)
        load = load or traffic.generated(arrival, rng, *lengths)
        super().__init__(EmulatedFleet(load, smooth_gpu(), layout, detailed=True), slo)
        self.spec, self.view, self.pause, self.bend, self.actions = slo, {}, None, lambda observation: observation, []
        self.loop, self.pool = Loop(self, State(), self.clock, AtOnce()), self.emulated.front

    async def fleet(self, slo):
        fleet = await super().fleet(slo)
        return replace(
            fleet, pause=self.pause, pools={name: replace(view, **self.view) for name, view in fleet.pools.items()}
        )

    async def read(self, *arguments):
        return list(map(self.bend, await super().read(*arguments)))

    async def act(self, action):
        self.actions.append(action)
        await super().act(action)

    def run(self, minutes, until=None):
        async def ticks():
            for _ in range(round(minutes * 4)):
                self.emulated.run()
                self.report = await self.loop.tick(self.spec)
                if until in self.kinds:
                    return

        asyncio.run(ticks())
        return self

    @property
    def kinds(self):
        return [decision.kind for decision in self.decisions]

    @property
    def troubles(self):
        return dict(self.report.outcome.troubles)

    @property
    def replicas(self):
        return len(self.pool.wanted)

    @property
    def knobs(self):
        return {self.pool.in_force(pod) for pod in self.pool.wanted}
