"""The highest load that real vLLM carries within an SLO, on its defaults and on phasetune's choice.

The stand-in's delays come from measured kernel times, not from the twin's formula. Each probe is also run on the
emulated fleet, which checks that against real vLLM.
"""

import asyncio
import json
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml

from phasetune.controller.decide.state import Study
from phasetune.controller.local.target import load_state
from phasetune.knobs import Knobs, knob_file_text
from phasetune.lab.bench.scenarios import trace_scenario
from phasetune.lab.fleet import EmulatedFleet, gap_quantile, quantile
from phasetune.lab.gpus import measured_gpu
from phasetune.lab.replay import replay
from phasetune.lab.rig.processes import DATA, PHASETUNE, free_port, running, sidecar, wait_for
from phasetune.lab.rig.vllm import Engine, vllm
from phasetune.requests import Request
from phasetune.sources.traces import read_trace
from phasetune.tuner.twin.records import CURVE_KNOTS
from phasetune.tuner.twin.simulate import one_pool
from phasetune.tuner.twin.workload import Workload
from phasetune.units import format_percentile

TRACE, KERNELS = DATA / "traces/azure-code.csv", DATA / "gpu/llama8b-rtxpro6000/kernel-times"
REQUESTS, LEARNING_RATE = 400, 2.0
STRIDE, RESOLUTION, MOST_PROBES = 1.12, 1.07, 8
ALLOWED_ERROR = 0.2


class Experiment:
    def __init__(self) -> None:
        self.gpu, rng = measured_gpu(KERNELS), np.random.default_rng(0)
        self.objectives = trace_scenario(TRACE, self.gpu, 1).objectives("itl")
        known = read_trace(TRACE).requests
        gaps = rng.exponential(size=REQUESTS)
        times, rows = np.cumsum(gaps / gaps.mean()).tolist(), rng.integers(len(known), size=REQUESTS)
        self.requests = [known[row]._replace(arrival=at) for row, at in zip(rows, times, strict=True)]
        """At one a second. Every probe sends the same ones, faster."""

    def at(self, rate: float) -> list[Request]:
        return [each._replace(arrival=each.arrival / rate) for each in self.requests]

    def emulated(self, knobs: Knobs, rate: float) -> list[float]:
        fleet = EmulatedFleet(Workload.of(self.at(rate)), self.gpu, one_pool(knobs))
        gaps = np.zeros_like(fleet.back.gaps)
        while not fleet.finished or len(fleet.back.open):
            fleet.run()
            gaps += fleet.back.gaps
        return [
            gap_quantile(gaps, q) if phase == "itl" else quantile(fleet.client_times(phase, slice(None)), q)
            for phase, q, _ in self.objectives
        ]

    def holds(self, engine: Engine, rate: float) -> bool:
        result, knobs = asyncio.run(replay(engine.url, self.at(rate))), Knobs(*engine.in_force())
        phases = result.observation().phases()
        real = [phases[phase].quantile(q).value for phase, q, _ in self.objectives]
        rows = list(zip(self.objectives, real, self.emulated(knobs, rate), strict=True))
        met = not result.errors and all(value <= each.target for each, value, _ in rows)
        figures = "; ".join(
            f"{each.name} {1e3 * value:.0f} ms, emulated {1e3 * other:.0f}" for each, value, other in rows
        )
        print(f"{knobs} at {rate:.2f}/s: {'met' if met else 'broken'}: {figures}", flush=True)
        return met

    def highest(self, engine: Engine, guess: float) -> float:
        good, bad, rate = 0.0, math.inf, guess
        for _ in range(MOST_PROBES):
            good, bad = (rate, bad) if self.holds(engine, rate) else (good, rate)
            if good and bad / good <= RESOLUTION:
                return math.sqrt(good * bad)
            rate = good * STRIDE if bad == math.inf else math.sqrt(good * bad) if good else bad / STRIDE
        sys.exit(f"no highest load was found within {MOST_PROBES} probes of {guess:.2f} requests/s")

    def studied(self, engine: Engine, exporter_url: str, folder: Path) -> Study:
        """What `phasetune run` recommends after watching the defaults under load."""
        objectives = {phase: {format_percentile(q): f"{target}s"} for phase, q, target in self.objectives}
        spec = {"objectives": objectives, "pools": [{"endpoints": [exporter_url]}]}
        file = folder / "slo.yaml"
        file.write_text(yaml.safe_dump({"apiVersion": "phasetune.io/v1alpha1", "kind": "InferenceSLO", "spec": spec}))
        with running([PHASETUNE, "run", file, "--state-dir", folder / "state"], folder / "run.log"):
            self.holds(engine, LEARNING_RATE)
        study = load_state(folder / "state").pools["main"].tuning.study
        return study or sys.exit(f"no study was made:\n{(folder / 'run.log').read_text()}")


def main() -> None:
    experiment, port = Experiment(), free_port()
    print("; ".join(f"{each.name} within {1e3 * each.target:.0f} ms" for each in experiment.objectives))
    with tempfile.TemporaryDirectory() as name:
        folder, spans = Path(name), f"http://127.0.0.1:{port}/v1/traces"
        (folder / "curves.json").write_text(json.dumps([CURVE_KNOTS.tolist(), *experiment.gpu.curves.tolist()]))
        with (
            vllm(folder, "--otlp-traces-endpoint", spans, STANDIN_CURVES=str(folder / "curves.json")) as engine,
            sidecar(engine.url, folder, "--live-dir", engine.live_dir, port=port) as exporter,
        ):
            study = experiment.studied(engine, exporter.url, folder)
            promised = [option.capacity / study.work_per_request for option in (study.current, study.best)]
            print(f"promised: {promised[0]:.2f} requests/s, and {promised[1]:.2f} with {study.best.knobs}", flush=True)
            before, chosen = experiment.highest(engine, promised[0]), study.best.knobs
            (engine.live_dir / "knobs.json").write_text(knob_file_text(chosen))
            asyncio.run(replay(engine.url, experiment.at(100)[:1]))
            wait_for(lambda: engine.in_force() == (chosen.token_budget, chosen.batch_cap), "the knobs")
            after = experiment.highest(engine, promised[1])
    error = after / before / (promised[1] / promised[0]) - 1
    print(
        f"measured: {before:.2f} and {after:.2f}, a gain of {after / before:.2f} times, {error:+.0%} from the promise"
    )
    sys.exit(abs(error) > ALLOWED_ERROR)


if __name__ == "__main__":
    main()
