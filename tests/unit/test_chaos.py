"""Random faults and SLO edits, thrown at the real loop. CHAOS_SEEDS runs more than the few that CI does."""

import os
import random
from dataclasses import replace

import pytest

from phasetune.controller.decide.fleet import SetReplicas
from phasetune.controller.decide.state import State, parse_state
from phasetune.controller.loop import Loop
from phasetune.lab.target import AtOnce
from phasetune.observation import Observation
from tests.bench import Bench
from tests.builders import CHAT, spec

STORMY_MINUTES, CALM_MINUTES = 35, 25


def edited(rng):
    low = rng.randint(1, 3)
    pools = [{"replicas": {"min": low, "max": rng.randint(low, 6)}}]
    objectives = CHAT | {"itl": {"p99": rng.choice(["40ms", "80ms", "5ms"])}}
    return spec(
        objectives, mode=rng.choice(["Apply"] * 3 + ["Recommend"]), gpus={"max": rng.randint(low, 6)}, pools=pools
    )


def disturb(bench, rng):
    bench.view, bench.pause, bench.bend = {}, None, lambda seen: seen
    victim = rng.choice(bench.pool.wanted)
    match rng.randrange(9):
        case 0:
            bench.spec = edited(rng)
        case 1:
            bench.pause = rng.choice(["all", "scale-down"])
        case 2:
            bench.bend = lambda seen: Observation(name=seen.name, problem="away") if seen.name == victim.name else seen
        case 3:
            bench.pool.lose(victim)
        case 4:
            bench.view = {"rolling": True, "identity": rng.choice(["emulated", "next"])}
        case 5:
            bench.loop = Loop(bench, parse_state(bench.loop.state.to_json(), "state"), bench.clock, AtOnce())
        case 6:
            bench.loop = Loop(bench, State(), bench.clock, AtOnce())
        case 7:
            bench.bend = lambda seen: replace(seen, sketches={}, steps=[], requests=[])


def check_tick(bench):
    before, trial = len(bench.actions), bench.loop.state.pools.get("main") and bench.loop.state.pools["main"].trial
    actions, slo = bench.run(0.25).actions[before:], bench.spec
    low, high = slo.pools[0].replicas.bounds(1, 99)
    high = min(high, slo.gpus.max)
    if bench.pause == "all" or slo.mode != "Apply":
        assert all(trial and getattr(action, "replica", None) == trial.replica for action in actions), (
            "only a trial is taken back"
        )
        return
    state = bench.loop.state.pools["main"]
    assert sum(pod.knobs != state.tuning.knobs for pod in bench.pool.wanted) <= bool(state.trial)
    assert low <= bench.replicas <= high or (bench.pause and bench.replicas > high)
    for action in actions:
        if isinstance(action, SetReplicas) and action.replicas < action.seen:
            assert not bench.pause
            assert action.replicas == high or not ("MissingData" in bench.troubles or bench.view or state.trial)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_SEEDS", 3))))
def test_the_limits_hold_throughout_and_the_slo_comes_back(seed):
    rng, calm = random.Random(seed), spec(mode="Apply", gpus={"max": 6})
    bench = Bench(calm, replicas=3, rate=10, minutes=STORMY_MINUTES + CALM_MINUTES)
    for _ in range(STORMY_MINUTES * 4):
        if rng.random() < 0.12:
            disturb(bench, rng)
        check_tick(bench)
    bench.spec, bench.view, bench.pause, bench.bend = calm, {}, None, lambda seen: seen
    for _ in range(CALM_MINUTES * 4):
        check_tick(bench)
    assert bench.report.assessment.verdict.status == "met"
