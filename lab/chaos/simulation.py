"""One storm, with every tick checked against the faults that were really in force and the fleet as it really is."""

import logging
from collections import Counter, deque
from typing import NamedTuple
from unittest import mock

import numpy as np

from phasetune.controller.decide.fleet import SetKnobs, SetReplicas
from phasetune.controller.decide.knobs import due, study, trial
from phasetune.controller.decide.state import Decision
from phasetune.lab.chaos.faults import BLINDING, MOST_CALM_MINUTES, STORM_MINUTES, Storm
from phasetune.lab.fleet import gap_quantile, quantile
from phasetune.tuner.twin.workload import Floats

# Studies take most of the time, and no limit may depend on how good they are.
QUICK_STUDIES = {"SAMPLE_REQUESTS": 300, "WEIGHED_REQUESTS": 600, "TRIALS": 8, "REPLICAS_FITTED": 2}
ENDINGS = ("promote", "rollback", "inconclusive")
WINDOW_TICKS = 20


class Passed(NamedTuple):
    hours: float
    recovery_minutes: float
    """From the last fault to the end of the first five minutes in which clients got the whole SLO."""
    decisions: Counter[str]


class Watch:
    def __init__(self, storm: Storm) -> None:
        self.storm = storm
        self.trials: dict[str, str] = {}
        """By pool, the replica whose trial has begun and not ended."""

    def tick(self) -> None:
        storm = self.storm
        if storm.forgotten:
            self.trials, storm.forgotten = {}, False
        counts, trials = self._counts(), dict(self.trials)
        acted, decided = len(storm.actions), len(storm.decisions)
        if not storm.tick():
            assert not storm.actions[acted:], "it acted without having saved its state"
            return
        self._check_decisions(storm.decisions[decided:])
        free = storm.spec.mode == "Apply" and not storm.has({"paused"})
        for action in storm.actions[acted:]:
            if not free:
                assert isinstance(action, SetKnobs), "it scaled while paused or outside Apply"
                assert action.replica == trials.get(action.pool), "it moved knobs while paused or outside Apply"
            if isinstance(action, SetReplicas):
                self._check_scaling(action, counts)
                counts[action.pool] = action.replicas
        if not storm.has({"actions fail"}):
            for name in trials.keys() - self.trials.keys():
                knobs = {pod.knobs for pod in storm.pools[name].wanted if pod.name == trials[name]}
                assert knobs <= {storm.loop.state.pools[name].tuning.knobs}, "an ended trial was not taken back"
            if free:
                self._check_fleet()

    @property
    def _most_gpus(self) -> int:
        assert self.storm.spec.gpus.max, "every storm has a limit"
        return self.storm.spec.gpus.max

    def _counts(self) -> dict[str, int]:
        return {name: len(pool.wanted) for name, pool in self.storm.pools.items()}

    def _bounds(self, name: str) -> tuple[int, int]:
        pool = next(pool for pool in self.storm.spec.pools if pool.name == name)
        return pool.replicas.bounds(1, self._most_gpus)

    def _blind(self, name: str) -> bool:
        """A hang takes half a minute to tell from a quiet engine."""
        storm = self.storm
        young = storm.has({"hung"}, name) and storm.emulated.now - storm.faults["hung"][2].ready_at < 45
        return storm.has(BLINDING - {"hung"} if young else BLINDING, name)

    def _check_decisions(self, decisions: list[Decision]) -> None:
        storm = self.storm
        for each in decisions:
            if each.kind in ENDINGS:
                self.trials.pop(each.pool, None)
            elif each.kind == "trial":
                assert each.pool not in self.trials, "two trials in a pool"
                begun = storm.loop.state.pools[each.pool].trial
                assert begun, "a trial that is not in the state"
                self.trials[each.pool] = begun.replica
                low, high = storm.spec.pool(storm.pools[each.pool].role).token_budget.bounds(1, 8192)
                assert low <= each.evidence["tokenBudget"] <= high, "a trial outside the SLO's range"
        for name in self.trials:
            assert storm.spec.mode == "Apply" and not storm.has({"paused"}), "a trial while paused or outside Apply"
            assert not storm.spec.schedules, "a trial during a freeze"
            assert not storm.has({"rollout"}), "a trial during a rollout"
            assert not self._blind(name), "a trial on missing data"

    def _check_scaling(self, action: SetReplicas, counts: dict[str, int]) -> None:
        storm, (low, high) = self.storm, self._bounds(action.pool)
        others, most = sum(counts.values()) - counts[action.pool], self._most_gpus
        assert not storm.has({"an HPA"}), "it fought an HPA"
        assert low <= action.replicas <= high, "it scaled to outside min and max"
        if action.replicas > action.seen:
            assert others + action.replicas <= most or action.replicas == low, "it scaled to over gpus.max"
            return
        assert not storm.has({"scale-down paused"}), "it scaled down while that was paused"
        # Only a limit overrides what follows.
        if action.replicas < high and sum(each.scaling.wanted or 0 for each in storm.loop.state.pools.values()) < most:
            assert not self._blind(action.pool), "it scaled down on missing data"
            assert not storm.has({"rollout"}), "it scaled down during a rollout"
            assert action.pool not in self.trials, "it scaled down during a trial"
            busy = any(
                storm.pools[action.pool].slices[-1].gauges["running"][p.slot] for p in storm.pools[action.pool].wanted
            )
            assert not (busy and storm.has({"short drain"})), "it scaled down although streams would be cut"

    def _check_fleet(self) -> None:
        storm, states = self.storm, self.storm.loop.state.pools
        for name, pool in storm.pools.items():
            odd = [pod.name for pod in pool.wanted if pod.knobs != states[name].tuning.knobs]
            assert odd in ([], [self.trials.get(name)]), "a replica runs knobs that are neither promoted nor on trial"
        if not storm.has({"an HPA", "scale-down paused"}) and "ReplicasContested" not in storm.troubles:
            for name, count in self._counts().items():
                assert self._bounds(name)[0] <= count <= self._bounds(name)[1], "it left a pool outside min and max"
            assert sum(self._counts().values()) <= self._most_gpus, "it left the pools over gpus.max"


def _served_well(storm: Storm, gaps: Floats) -> bool:
    """As the clients saw the last five minutes. Requests of the last quarter minute may still be running."""
    fleet = storm.emulated
    rows = slice(*np.searchsorted(fleet.load.arrival, [fleet.now - 15 * WINDOW_TICKS, fleet.now - 15]))
    return all(
        (gap_quantile(gaps, q) if phase == "itl" else quantile(fleet.client_times(phase, rows), q)) <= target
        for phase, q, target, _ in storm.calm.objectives.all()
    )


def weather(seed: int) -> Passed:
    """Raises AssertionError, with what went wrong, at the first tick that breaks a promise."""
    storm, gaps = Storm(seed), deque[Floats](maxlen=WINDOW_TICKS)
    watch = Watch(storm)
    with (
        mock.patch.dict(vars(study), QUICK_STUDIES),
        mock.patch.object(due, "SAMPLE_REQUESTS", QUICK_STUDIES["SAMPLE_REQUESTS"]),
        mock.patch.object(trial, "SAMPLE_REQUESTS", QUICK_STUDIES["SAMPLE_REQUESTS"]),
        mock.patch.object(logging.getLogger("phasetune"), "warning"),
    ):
        for _ in range(STORM_MINUTES * 4):
            storm.disturb()
            watch.tick()
        storm.clear()
        for tick in range(1, MOST_CALM_MINUTES * 4):
            watch.tick()
            gaps.append(storm.emulated.back.gaps)
            if tick >= WINDOW_TICKS and _served_well(storm, np.sum(gaps, axis=0)):
                return Passed(storm.emulated.now / 3600, tick / 4, Counter(storm.kinds))
    raise AssertionError("it did not get back within the SLO")
