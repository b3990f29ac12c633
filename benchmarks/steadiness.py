"""Whether the loop leaves a steady fleet alone, and how often a trial of a setting against itself gets a verdict."""

import argparse
from collections import Counter

import numpy as np

from benchmarks.rivals import others
from phasetune.controller.decide.knobs import trial_seconds
from phasetune.controller.decide.state import Study, Trial
from phasetune.controller.decide.trial import rule
from phasetune.controller.loop import Report
from phasetune.lab import traffic
from phasetune.lab.fleet import EmulatedFleet
from phasetune.lab.pool import DEFAULT_KNOBS
from phasetune.lab.sidecars import Sidecars
from phasetune.lab.target import EPOCH, run_loop
from phasetune.tuner.twin.simulate import one_pool

HOURS, TRIALS_AT_ONCE = 3, 3


def settling(rate: float, slo: str) -> None:
    contest, rng = others("lost-pod", slo, 0)[0], np.random.default_rng(round(rate))
    load = traffic.generated(traffic.arrivals(lambda time: np.full_like(time, rate), HOURS * 3600, rng), rng)
    fleet = EmulatedFleet(load, contest.scenario.gpu, one_pool(DEFAULT_KNOBS, round(rate / 6)), detailed=True)
    spec = contest.spec()
    made = Counter((each.kind, int((each.time - EPOCH - 1) // 3600)) for each in run_loop(fleet, lambda now: spec))
    scalings, trials = ([made[kind, hour] for hour in range(HOURS)] for kind in ("scale", "trial"))
    attainment = fleet.result(contest.objectives).attainment
    print(f"{rate:g} requests/s, {slo}: by hour, {scalings} scalings and {trials} trials; {attainment:.1%}", flush=True)


def against_itself(name: str) -> Counter[str]:
    """The loop scales the pool, and meanwhile some replicas are judged as if their unchanged knobs were new."""
    contest = others(name, "itl", 0)[0]
    arena, spec = contest.arena(0), contest.spec(["replicas"])
    fleet = EmulatedFleet(
        arena.load, arena.scenario.gpu, arena.layout(contest.tuned, contest.starts[0, "tuned"]), 0, True
    )
    sidecars, outcomes = Sidecars(fleet.front, EPOCH), Counter[str]()
    running: dict[str, tuple[Trial, Study]] = {}

    def judge(report: Report) -> None:
        study = report.outcome.state.pools["main"].tuning.study
        for pod in fleet.front.ready[:TRIALS_AT_ONCE] if study else ():
            if study and pod.name not in running:
                same = Trial(replica=pod.name, knobs=contest.tuned, baseline=contest.tuned, asked_at=report.time)
                running[pod.name] = same.but(started_at=report.time), study
            trial, basis = running[pod.name]
            if seconds := trial_seconds(trial, report.time):
                ruling = rule(trial, basis, contest.objectives, sidecars.observe(pod, seconds, True), seconds)
                if ruling.outcome != "wait":
                    outcomes[ruling.outcome] += 1
                    del running[pod.name]

    run_loop(fleet, lambda now: spec, judge)
    print(f"{name}: {dict(outcomes)}", flush=True)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["settling", "trials"])
    if parser.parse_args().what == "settling":
        for rate, slo in ((12, "itl"), (20, "ttft-tpot"), (33, "itl"), (50, "ttft-tpot"), (70, "itl")):
            settling(rate, slo)
    else:
        total = sum(map(against_itself, ("azure-conv", "azure-code", "mooncake", "shift")), Counter[str]())
        print(f"false verdicts: {total['promote'] + total['rollback']} of {total.total()}")


if __name__ == "__main__":
    main()
