"""The twin's speed, the search against an exhaustive grid, and the roofline against measured times."""

import csv
import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np

from phasetune.knobs import Knobs
from phasetune.lab.bench.scenarios import SLOS, trace_scenario
from phasetune.lab.gpus import smooth_gpu
from phasetune.requests import Request
from phasetune.sources.traces import read_trace
from phasetune.tuner.capacity import Ladder
from phasetune.tuner.plan import DEFAULT_BUDGET, DEFAULT_CAP, Planner
from phasetune.tuner.roofline import model_shape, roofline
from phasetune.tuner.search import SAMPLERS, Space, search
from phasetune.tuner.twin.simulate import one_pool, simulate
from phasetune.tuner.workload import Workload, chained
from tests.builders import PROFILE, SLO_FILE, spec
from tests.processes import DATA, PHASETUNE, ROOT

TRACES = [DATA / "traces" / name for name in ("azure-conv.csv", "azure-code.csv", "mooncake-conversation.jsonl")]
SHAPES = {
    "llama2-70b": json.loads((ROOT / "examples/llama-2-70b.config.json").read_text()),
    "bloom-176b": {"n_layer": 70, "n_embed": 14336, "n_head": 112, "vocab_size": 250_880},
}


def speed() -> None:
    trace = Workload.of(read_trace(TRACES[0]).requests)
    for knobs in (Knobs(8192, 1024), Knobs(512, 256)):
        for load in (trace, chained([trace] * 10)):
            times = []
            for _ in range(6):
                began = time.perf_counter()
                simulate(PROFILE, load, one_pool(knobs))
                times.append(time.perf_counter() - began)
            tracemalloc.start()
            simulate(PROFILE, load, one_pool(knobs))
            peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
            seconds = median(times[1:])
            print(
                f"{knobs}, {len(load):,} requests: {seconds * 1e3:.0f} ms, "
                f"{len(load) / seconds:,.0f}/s, {peak / 1e6:.1f} MB"
            )
    with tempfile.TemporaryDirectory() as folder:
        (profile := Path(folder) / "profile").write_text(PROFILE.to_json())
        began = time.monotonic()
        subprocess.run(
            [PHASETUNE, "plan", SLO_FILE, "--profile", profile, "--trace", TRACES[0]], check=True, capture_output=True
        )
        print(f"plan: {time.monotonic() - began:.1f} s")


class Remembering(Ladder):
    """The runs share their simulations. Each still takes the path that it would take alone."""

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self.known = {}

    def at(self, layout, rate):
        if (layout, rate) not in self.known:
            self.known[layout, rate] = super().at(layout, rate)
        return self.known[layout, rate]


def quality() -> None:
    space = Space("both", DEFAULT_BUDGET, DEFAULT_CAP)
    budgets, caps = (
        np.geomspace(*bounds, count).round().astype(int).tolist()
        for bounds, count in ((space.budget, 29), (space.cap, 15))
    )
    grid = {space.knobs(budget, cap) for budget in budgets for cap in caps}
    for path in TRACES:
        sample = Planner(spec(), PROFILE, Workload.of(read_trace(path).requests)).sample
        for slo in SLOS:
            ladder, best = Remembering(PROFILE, sample, trace_scenario(path, smooth_gpu(), 1).objectives(slo)), 0.0
            for knobs in sorted(grid, reverse=True):
                best = max(best, ladder.capacity(one_pool(knobs), best))
            row = [f"{path.stem}, {slo}: {best:.3g}/s of {len(grid)} settings"]
            for sampler in SAMPLERS:
                found = [search(ladder, [space], 100, seed, sampler)[0].capacity / best for seed in range(10)]
                row.append(f"{sampler} worst {min(found):.1%} mean {np.mean(found):.1%}")
            print("; ".join(row), flush=True)


def rooflines() -> None:
    errors = defaultdict(list)
    for row in csv.DictReader((DATA / "gpu/splitwise-step-times.csv").read_text().splitlines()):
        key = row["model"], row["hardware"], int(row["tensor_parallel"])
        if "pcap" not in key[1]:
            profile = roofline(model_shape(SHAPES[key[0]]), *key[1:])
            profile = profile.but(engine=profile.engine.but(kv_tokens=10**7))
            load = Workload.of([Request(0, int(row["prompt_size"]), int(row["token_size"]))] * int(row["batch_size"]))
            outcome = simulate(profile, load, one_pool(Knobs(10**6, 1024)))
            errors[key].append(
                [
                    (row[column], outcome.mean(p) * 1e3)
                    for p, column in (("ttft", "prompt_time"), ("tpot", "token_time"))
                ]
            )
    for key, rows in errors.items():
        pairs = np.array(rows, float)
        cells = [
            f"{np.median(pairs[:, part, 1]):.0f} / {np.median(pairs[:, part, 0]):.0f} ms | "
            f"{np.median(pairs[:, part, 1] / pairs[:, part, 0]) - 1:+.0%}"
            for part in range(2)
        ]
        print(f"| {key[0]} | {key[2]} x {key[1]} | {' | '.join(cells)} |")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("speed", "quality", "rooflines"):
        {"speed": speed, "quality": quality, "rooflines": rooflines}[name]()
