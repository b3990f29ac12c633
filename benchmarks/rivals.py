"""The rivals' and the oracle's runs, kept on disk: they take most of the time, and no controller change moves them."""

import argparse
import hashlib
import pickle
import time
from functools import cache

from phasetune.lab.bench.contest import Contest, Entry
from phasetune.lab.bench.scenarios import SLOS, Scenario, reference_scenarios
from tests.processes import DATA, ROOT

RESTS_ON = [
    "tuner/twin/kernel.py",
    *(f"lab/{name}.py" for name in ("fleet", "gpus", "pool", "router", "traffic")),
    *(f"lab/bench/{name}.py" for name in ("hindsight", "rivals", "scenarios", "trials")),
]
KEPT = (
    ROOT / "build/rivals" / hashlib.sha256(b"".join((ROOT / name).read_bytes() for name in RESTS_ON)).hexdigest()[:12]
)


@cache
def scenarios() -> dict[str, Scenario]:
    return {each.name: each for each in reference_scenarios(DATA)}


def others(name: str, slo: str, seed: int) -> tuple[Contest, list[Entry]]:
    """As `phasetune bench` runs them, each seed's searches starting from the last one's answers."""
    file = KEPT / f"{name}.{slo}.{seed}.pickle"
    if not file.exists():
        contest = others(name, slo, seed - 1)[0] if seed else Contest.prepare(scenarios()[name], slo)
        entries = contest.others(contest.arena(seed))
        KEPT.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".part").write_bytes(pickle.dumps((contest, entries)))
        file.with_suffix(".part").replace(file)
    kept: tuple[Contest, list[Entry]] = pickle.loads(file.read_bytes())
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help="default: all")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    for seed in range(arguments.seeds):
        for name in arguments.scenarios or scenarios():
            for slo in SLOS:
                began = time.monotonic()
                others(name, slo, seed)
                print(f"{name}, {slo}, seed {seed}: {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
