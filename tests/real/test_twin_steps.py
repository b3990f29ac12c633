import json
import os
import subprocess

import numpy as np
import pytest

from phasetune.knobs import Knobs
from phasetune.lab.rig.builders import PROFILE
from phasetune.lab.rig.processes import ROOT
from phasetune.lab.rig.vllm import ENVIRONMENT, VENV
from phasetune.requests import Request
from phasetune.tuner.twin.simulate import one_pool, simulate
from phasetune.tuner.twin.workload import Workload

_rng = np.random.default_rng(0)
_arrivals = np.cumsum([0, *_rng.exponential(0.15, 149)]).tolist()
REQUESTS = list(
    zip(_arrivals, _rng.integers(300, 3000, 150).tolist(), _rng.integers(1, 300, 150).tolist(), strict=True)
)
BASE = {"budget": 2048, "cap": 256, "kvTokens": 400_000, "async": True, "chunked": True, "prefix": 0}
CASES = {
    "defaults": {"budget": 8192, "cap": 1024},
    "small budget": {"budget": 256},
    "low cap": {"cap": 8},
    "synchronous": {"async": False, "budget": 512},
    "chunking off": {"chunked": False, "budget": 4096},
    "shared prefix": {"prefix": 256},
    "preemption": {"kvTokens": 16_000},
    "preemption, synchronous": {"kvTokens": 16_000, "async": False, "budget": 512},
}


@pytest.fixture(scope="module")
def real_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    cases = [BASE | case | {"requests": REQUESTS, "cost": PROFILE.cost.terms()} for case in CASES.values()]
    (folder / "cases").write_text(json.dumps(cases))
    command = [
        VENV / "bin/python",
        ROOT / "tests/real/drive_scheduler.py",
        VENV / "model",
        folder / "cases",
        folder / "out",
    ]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return dict(zip(CASES, json.loads((folder / "out").read_text()), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_the_twin_schedules_every_step_as_vllm_does(real_steps, name):
    case = BASE | CASES[name]
    traits = PROFILE.engine.but(
        kv_tokens=case["kvTokens"], async_scheduling=case["async"], chunked_prefill=case["chunked"]
    )
    load = Workload.of([Request(*row) for row in REQUESTS], case["prefix"])
    outcome = simulate(
        PROFILE.but(engine=traits), load, one_pool(Knobs(case["budget"], case["cap"])), log_steps=200_000
    )
    assert bool(outcome.preemptions) == name.startswith("preemption")
    assert len(real_steps[name]) > 500
    assert outcome.pools[0].steps[:, 1:].tolist() == real_steps[name]
