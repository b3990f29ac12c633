"""The rivals' and the oracle's runs, kept on disk: they take most of the time, and no controller change moves them."""

import argparse
import hashlib
import pickle
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from benchmarks.scenarios import scenarios
from phasetune.lab.bench.contest import Contest, Entry
from phasetune.lab.bench.scenarios import SLOS
from phasetune.lab.rig.processes import ROOT

RESTS_ON = [
    "tuner/twin/kernel.py",
    *(f"lab/{name}.py" for name in ("fleet", "gpus", "pool", "router", "traffic")),
    *(f"lab/bench/{name}.py" for name in ("hindsight", "rivals", "scenarios", "trials")),
]
T = TypeVar("T")


def digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


KEPT = ROOT / "build/rivals" / digest(ROOT / name for name in RESTS_ON)


def kept(file: Path, make: Callable[[], T]) -> T:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".part").write_bytes(pickle.dumps(make()))
        file.with_suffix(".part").replace(file)
    found: T = pickle.loads(file.read_bytes())
    return found


def in_hindsight(name: str, slo: str, seed: int, label: str = "tuned") -> tuple[Contest, list[Entry]]:
    """As `phasetune bench` runs them, each seed's searches starting from the last one's answers."""

    def run() -> tuple[Contest, list[Entry]]:
        contest = in_hindsight(name, slo, seed - 1, label)[0] if seed else _prepared(name, slo)
        return contest, contest.in_hindsight(contest.arena(seed), label)

    return kept(KEPT / f"{name}.{slo}.{seed}.{label}.pickle", run)


def _prepared(name: str, slo: str) -> Contest:
    return kept(KEPT / f"{name}.{slo}.pickle", lambda: Contest.prepare(scenarios()[name], slo))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help="default: all")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    for seed in range(arguments.seeds):
        for name in arguments.scenarios or scenarios():
            for slo in SLOS:
                began = time.monotonic()
                in_hindsight(name, slo, seed)
                print(f"{name}, {slo}, seed {seed}: {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
