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

from benchmarks.rivals import others, scenarios
from phasetune.controller.decide import knobs, need, replicas
from phasetune.controller.decide.trial import Ruling
from phasetune.lab.bench import results
from phasetune.lab.bench.contest import Contest, Entry
from phasetune.lab.bench.scenarios import SLOS
from phasetune.tuner.forecast import Outlook

FIXED_HEADROOM = 0.15


def table(names: Sequence[str], seeds: int) -> None:
    entries: list[Entry] = []
    print("scenario, SLO; from defaults and from tuned knobs: GPU-hours, attainment (worst), over rival, over oracle")
    for slo in SLOS:
        for name in names:
            own, seconds = [], []
            for seed in range(seeds):
                contest, rivals = others(name, slo, seed)
                entries += rivals
                for label in ("default", "tuned"):
                    began = time.process_time()
                    own.append(contest.phasetune(contest.arena(seed), label))
                    seconds.append(time.process_time() - began)
            entries += own
            cells = [name, slo]
            for row in results.comparisons([e for e in entries if (e.scenario, e.slo) == (name, slo)]):
                runs = [each.result for each in own if each.knobs == row["knobs"]]
                cells += [
                    f"{median(each.gpu_hours for each in runs):.1f}",
                    f"{row['attainment']:.1%} ({min(each.attainment for each in runs):.1%})",
                    f"{row['overRival'] - 1:+.0%}" if row["overRival"] else "none attains",
                    f"{row['overOracle'] - 1:+.0%}",
                ]
            print("|", " | ".join(cells), f"| {median(seconds):.0f} s a run", flush=True)
    print(*results.summary(entries), sep="\n")


def _last_minute(history: Sequence[tuple[float, float]], ahead: float, recent: float) -> Outlook:
    times, loads = np.array(history).T
    levels = [float(loads[(times > end - 45) & (times <= end)].mean()) for end in times[times >= times[-1] - recent]]
    return Outlook(levels[-1], FIXED_HEADROOM * levels[-1] / need.SPREADS, levels[-1], max(levels), max(levels))


def _in_step(start: Sequence[int]) -> Callable[..., dict[str, replicas.Wish]]:
    share_out = replicas.share_out

    def locked(wishes: dict[str, replicas.Wish], *arguments: Any, **options: Any) -> dict[str, replicas.Wish]:
        pairs = list(zip(wishes.items(), start, strict=True))
        factor = max(wish.replicas / count for (_, wish), count in pairs)
        wishes = {name: replace(wish, replicas=round(factor * count)) for (name, wish), count in pairs}
        return share_out(wishes, *arguments, **options)

    return locked


def _variants(contest: Contest) -> Iterator[tuple[str, AbstractContextManager[Any], Sequence[str]]]:
    both = ("knobs", "replicas")
    yield "whole", nullcontext(), both
    if contest.scenario.split:
        yield "no ratio", mock.patch.object(replicas, "share_out", _in_step(contest.starts[0, "default"])), both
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
    parser.add_argument("what", choices=["table", "ablation"])
    parser.add_argument("scenarios", nargs="*", help="default: all")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    names = arguments.scenarios or list(scenarios())
    table(names, arguments.seeds) if arguments.what == "table" else ablation(names)


if __name__ == "__main__":
    main()
