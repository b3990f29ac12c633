"""How large the real loop makes a pool, on emulated fleets, and the oracle that it is compared with."""

import numpy as np
import pytest

from phasetune.controller.decide.demand import measure, work
from phasetune.controller.decide.state import Demand
from phasetune.lab import traffic
from phasetune.lab.bench.hindsight import oracle
from phasetune.lab.bench.scenarios import Scenario
from phasetune.lab.bench.trials import Arena
from phasetune.lab.gpus import smooth_gpu
from phasetune.lab.pool import DEFAULT_KNOBS
from phasetune.lab.rig.builders import EASY, PROFILE, REPLICAS_ONLY, spec
from phasetune.lab.testbed import Bench
from phasetune.observation import EngineInfo, Interval, Observation
from phasetune.tuner.twin.capacity import gpu_seconds

SCALING = spec(EASY, mode="Apply", pools=REPLICAS_ONLY)


def misjudged(bench, factor):
    """From now on the twin is off by this factor, and no new study corrects it."""
    state = bench.loop.state
    pool = state.pools["main"]
    tuning = pool.tuning.but(study=pool.tuning.study.scaled(factor))
    bench.loop.state = state.but(pools={"main": pool.but(tuning=tuning, study_asked_at=bench.clock() + 3600)})
    return bench


def test_swinging_load_gets_more_margin_than_steady_load_and_headroom_is_the_least():
    def wanted(rate, **fields):
        bench = Bench(spec(EASY, mode="Apply", pools=REPLICAS_ONLY, **fields), replicas=6, rate=rate).run(16)
        return bench.replicas

    steady = wanted(30)
    assert wanted(lambda time: 30 + 15 * np.sin(time / 30)) > steady
    assert wanted(30, headroom=0.8) >= 1.5 * steady


def test_narrow_misses_are_remembered_and_overload_is_not():
    def missed(objectives):
        bench = Bench(spec(objectives, mode="Observe"), replicas=2, rate=8).run(4)
        return bench.loop.state.pools["main"].scaling.missed, bench.report.assessment.phases["ttft"]["p95"]

    met, ttft = missed(EASY)
    narrow, plain = (missed({"ttft": {"p95": f"{share * ttft:.3f}s"}})[0] for share in (0.8, 0.3))
    assert (met, plain) == (0, 0)
    assert narrow == pytest.approx(3.5 / 60, rel=0.35)


def test_remembered_misses_widen_the_margin():
    bench = Bench(SCALING, replicas=6, rate=lambda time: 30 + 10 * np.sin(time / 30)).run(14)
    before, pool = bench.replicas, bench.loop.state.pools["main"]
    bench.loop.state = bench.loop.state.but(pools={"main": pool.but(scaling=pool.scaling.but(missed=0.05))})
    bench.pool.scale(before - 1)
    assert bench.run(0.5).replicas > before


def test_a_mix_of_long_prompts_and_long_answers_is_not_taken_for_requests_that_are_both():
    rng = np.random.default_rng(0)
    load = traffic.generated(np.sort(rng.uniform(0, 600, 12_000)), rng, traffic.Lengths(4000, 20))
    answers = traffic.generated(load.arrival, rng, traffic.Lengths(100, 800))
    load.prompt[::2], load.output[::2] = answers.prompt[::2], answers.output[::2]
    bench = Bench(spec(EASY, mode="Observe"), replicas=8, load=load).run(9)
    demand = bench.loop.state.pools["main"].scaling.demand[-1]
    reading = PROFILE.but(cost=PROFILE.cost.but(per_token=0.0, per_attention_pair=0.0))
    true = gpu_seconds(reading, load).mean()
    assert work(reading, demand) == pytest.approx(true, rel=0.3)
    assert work(reading, demand._replace(context_tokens=0)) > 2.5 * true


def test_a_saturated_pool_is_sized_on_what_it_serves_whatever_the_twin_says():
    bench = Bench(SCALING, replicas=4, rate=lambda time: np.where(time < 180, 20, 90)).run(3)
    capacity = bench.loop.state.pools["main"].tuning.study
    per_replica = capacity.current.capacity / capacity.work_per_request
    assert misjudged(bench, 5).run(2.5).replicas >= 90 / per_replica


def test_a_first_study_gives_way_to_the_load_that_the_pool_is_seen_to_carry():
    bench = Bench(SCALING, replicas=6, rate=30).run(2)
    assert misjudged(bench, 0.2).run(2).replicas <= 8


def test_a_surge_that_has_yet_to_break_the_slo_is_no_proof_of_capacity():
    patient = spec({"ttft": {"p95": "20s"}}, mode="Apply", pools=REPLICAS_ONLY)
    bench = Bench(patient, replicas=2, rate=lambda time: np.where(time < 195, 10, 80)).run(3.25)
    before = bench.loop.state.pools["main"].tuning.study.current.capacity
    assert bench.run(0.5).loop.state.pools["main"].tuning.study.current.capacity <= before


def test_a_huge_request_among_tiny_ones_does_not_blow_up_the_demand():
    history = [Demand(time, 0.1, 10, 0, 2, 50_000) for time in range(0, 180, 15)]
    counters = {"arrivals": 9.0, "first_tokens": 9.0, "prompt_tokens": 18_000.0}
    interval = Interval(180.0, 30.0, {"kv_usage": 0.5, "running": 100.0}, counters)
    engine = Observation(engine=EngineInfo("vllm", kv_tokens=400_000), intervals=[interval])
    assert measure([engine], 180.0, history).context_tokens < 50_000


def test_replicas_that_better_knobs_free_go_without_waiting_out_the_first_five_minutes():
    bench = Bench(spec(mode="Apply"), replicas=16, rate=24).run(4, until="promote")
    assert bench.replicas == 16
    assert bench.run(1).replicas <= 10
    assert bench.emulated.now < 300


def test_steady_load_keeps_room_for_a_lost_replica():
    bench = Bench(SCALING, replicas=12, rate=100).run(8)
    study = bench.loop.state.pools["main"].tuning.study
    load = 100 * study.work_per_request
    misjudged(bench, load / (bench.replicas - 0.6) / study.current.capacity)
    before = bench.replicas
    assert bench.run(1).replicas == before + 1


def test_the_oracle_does_not_pay_after_a_burst_for_the_backlog_of_a_smaller_fleet():
    def burst(rng):
        return traffic.generated(traffic.arrivals(lambda t: np.where((t > 300) & (t < 600), 60, 10), 1500, rng), rng)

    scenario = Scenario("burst", burst, smooth_gpu(), max_gpus=16)
    arena = Arena(scenario, spec(EASY).objectives.all(), 0, scenario.load(0))
    result = oracle(arena, DEFAULT_KNOBS, arena.fewest(DEFAULT_KNOBS))
    assert result.attainment >= 0.95
    assert result.minutes[14].gpus <= 2 < result.minutes[7].gpus
