"""phasetune on the reference scenarios against the kept runs of its rivals, and with one part of it taken out."""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from statistics import median
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.rivals import digest, kept, others, scenarios
from phasetune.controller.decide import knobs, need, replicas, sharing
from phasetune.controller.decide.trial import Ruling
from phasetune.lab.bench import results
from phasetune.lab.bench.contest import Contest, Entry
from phasetune.lab.bench.scenarios import MAX_GPUS, SLOS
from phasetune.lab.fleet import EmulatedFleet
from phasetune.lab.rig.processes import ROOT
from phasetune.slo import Spec
from phasetune.tuner.forecast import Outlook

FIXED_HEADROOM = 0.15
BURST_BEGINS = 1500.0
SOURCE = sorted(file for folder in ("core", "tuner", "controller", "lab") for file in (ROOT / folder).rglob("*.py"))
OWN = ROOT / "build/phasetune-runs" / digest(SOURCE)


def own(name: str, slo: str, seed: int, label: str) -> tuple[Entry, float]:
    """A run of phasetune, and the seconds that it took. It is kept until the code changes."""

    def run() -> tuple[Entry, float]:
        contest, began = others(name, slo, seed)[0], time.process_time()
        return contest.phasetune(contest.arena(seed), label), time.process_time() - began

    return kept(OWN / f"{name}.{slo}.{seed}.{label}.pickle", run)


def table(names: Sequence[str], seeds: int) -> None:
    entries: list[Entry] = []
    print("scenario, SLO; from defaults and from tuned knobs: GPU-hours, attainment (worst), over rival, over oracle")
    for slo in SLOS:
        for name in names:
            timed = [own(name, slo, seed, label) for seed in range(seeds) for label in ("default", "tuned")]
            runs = [entry for entry, _ in timed] + [e for seed in range(seeds) for e in others(name, slo, seed)[1]]
            entries += runs
            cells = [name, slo]
            for row in results.comparisons(runs):
                found = [entry.result for entry, _ in timed if entry.knobs == row["knobs"]]
                cells += [
                    f"{median(each.gpu_hours for each in found):.1f}",
                    f"{row['attainment']:.1%} ({min(each.attainment for each in found):.1%})",
                    f"{row['overRival'] - 1:+.0%}" if row["overRival"] else "none attains",
                    f"{row['overOracle'] - 1:+.0%}",
                ]
            print("|", " | ".join(cells), f"| {median(seconds for _, seconds in timed):.0f} s a run", flush=True)
    print(*results.summary(entries), sep="\n")


def burst(seeds: int) -> None:
    """The best that any rule without foresight can do: it asks for all GPUs in the second that the burst begins."""
    for slo in SLOS:
        contest = others("burst", slo, 0)[0]
        (usual,), attained = contest.starts[0, "tuned"], []
        for standing in range(usual, 2 * usual):
            runs = [contest.arena(seed).play(contest.tuned, (standing,), _at_once) for seed in range(seeds)]
            attained.append(f"{standing} replicas {median(each.attainment for each in runs):.1%}")
        print(f"{slo}: {usual} carry the usual load; from a standing fleet of {', '.join(attained)}", flush=True)


def _at_once(fleet: EmulatedFleet) -> None:
    if fleet.now == BURST_BEGINS:
        fleet.front.scale(MAX_GPUS)


def _last_minute(history: Sequence[tuple[float, float]], ahead: float, grain: float) -> Outlook:
    times, loads = np.array(history).T
    level = float(loads[times > times[-1] - 45].mean())
    return Outlook(level, FIXED_HEADROOM * level, level)


def _in_step(start: Sequence[int]) -> Callable[..., dict[str, replicas.Wish]]:
    within_gpus = sharing.within_gpus

    def locked(spec: Spec, wishes: dict[str, replicas.Wish], *arguments: Any) -> dict[str, replicas.Wish]:
        pairs = list(zip(wishes.items(), start, strict=True))
        factor = max(wish.replicas / count for (_, wish), count in pairs)
        wishes = {name: replace(wish, replicas=round(factor * count)) for (name, wish), count in pairs}
        return within_gpus(spec, wishes, *arguments)

    return locked


def _variants(contest: Contest) -> Iterator[tuple[str, AbstractContextManager[Any], Sequence[str]]]:
    both = ("knobs", "replicas")
    yield "whole", nullcontext(), both
    if contest.scenario.split:
        yield "no ratio", mock.patch.object(sharing, "within_gpus", _in_step(contest.starts[0, "default"])), both
        return
    yield "no knobs", nullcontext(), ("replicas",)
    yield "no forecast", mock.patch.object(need, "forecast", _last_minute), both
    yield "no trials", mock.patch.object(knobs, "rule", lambda *evidence: Ruling("promote", "untried")), both


def ablation(names: Sequence[str]) -> None:
    """From default knobs under `itl`, on the first seed."""
    for name in names:
        contest, cells = others(name, "itl", 0)[0], []
        for variant, patch, manage in _variants(contest):
            with patch:
                result = contest.phasetune(contest.arena(0), "default", contest.spec(manage)).result
            cells.append(f"{variant} {result.gpu_hours:.1f}, {result.attainment:.1%}")
        print(f"{name}: {'; '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["table", "ablation", "burst"])
    parser.add_argument("scenarios", nargs="*", help="default: all")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    names = arguments.scenarios or list(scenarios())
    if arguments.what == "table":
        table(names, arguments.seeds)
    elif arguments.what == "burst":
        burst(arguments.seeds)
    else:
        ablation(names)


if __name__ == "__main__":
    main()
