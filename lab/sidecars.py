"""What sidecars would show of emulated engines: counters, spans five seconds late, and a sample of steps."""

import math
from collections.abc import Iterable

import numpy as np

from phasetune.distributions import GAMMA, Histogram, Sketch
from phasetune.exporters.recorder import MAX_REQUESTS, STEPS_PER_SLICE
from phasetune.knobs import LiveStatus, Step
from phasetune.lab.fleet import FRONT_END_SECONDS
from phasetune.lab.pool import BLOCK_SIZE, EmulatedPool, Pod, Slice
from phasetune.metrics import TOKEN_EDGES
from phasetune.observation import EngineInfo, Interval, Observation
from phasetune.requests import Request
from phasetune.tuner.twin.simulate import GAP_EDGES
from phasetune.tuner.workload import Floats, Ints

BUDGET_FLOOR = 64
_KEYS_PER_LOG = 1 / math.log(GAMMA)
_TOKEN_EDGES = np.array(TOKEN_EDGES)


def _sketch(values: Floats, weights: Floats | None = None) -> Sketch:
    keys = np.ceil(np.log(np.maximum(values, 1e-5)) * _KEYS_PER_LOG).astype(np.int64)
    least = int(keys.min())
    counts = np.bincount(keys - least, weights)
    filled = np.flatnonzero(counts)
    total = values.sum() if weights is None else values @ weights
    return Sketch(
        dict(zip((filled + least).tolist(), counts[filled].tolist(), strict=True)), float(counts.sum()), float(total)
    )


def _histogram(lengths: Ints) -> Histogram:
    counts = np.bincount(np.searchsorted(_TOKEN_EDGES, lengths), minlength=len(TOKEN_EDGES) + 1).astype(float)
    return Histogram(TOKEN_EDGES, tuple(counts.tolist()), float(lengths.sum()))


class Sidecars:
    def __init__(self, pool: EmulatedPool, epoch: float) -> None:
        self.pool, self.epoch = pool, epoch
        self.info = EngineInfo(
            "vllm", ("emulated",), kv_tokens=pool.gpu.kv_tokens, block_size=BLOCK_SIZE, prefix_caching=True
        )
        self._pieces: dict[float, dict[str, Observation]] = {}

    def observe(self, pod: Pod, seconds: float, detail: bool) -> Observation:
        pool = self.pool
        live = LiveStatus(True, pool.in_force(pod), pool.launch, BUDGET_FLOOR)
        observation = Observation(name=pod.name, engine=self.info, live=live)
        since = max(pool.now - seconds, pod.ready_at)
        slices = [piece for piece in pool.slices if piece.end - piece.seconds >= since - 1e-6]
        for piece in slices:
            if piece.end not in self._pieces:
                self._pieces = {end: each for end, each in self._pieces.items() if end >= pool.slices[0].end}
            cache = self._pieces.setdefault(piece.end, {})
            if pod.name not in cache:
                cache[pod.name] = self._summary(piece, pod.slot)
            observation.merge(cache[pod.name])
        if detail and slices:
            rows = np.concatenate([self._own(piece, pod.slot) for piece in slices])[-MAX_REQUESTS:]
            observation.requests = list(self._requests(rows))
            observation.steps = [step for piece in slices for step in _steps(piece, pod.slot)]
        return observation

    def _own(self, piece: Slice, slot: int) -> Ints:
        return np.asarray(piece.reported[self.pool.routes[piece.reported] == slot])

    def _times(self, indices: Ints) -> dict[str, Floats]:
        rows = self.pool.requests.take(indices)
        arrival = rows["ready"] - FRONT_END_SECONDS
        return {
            "ttft": rows["first"] - arrival,
            "decode": rows["last"] - rows["first"],
            "e2e": rows["last"] - arrival,
            "preparation": rows["seen"] - arrival,
            "queue": rows["scheduled"] - rows["seen"],
            "prefill": rows["first"] - rows["scheduled"],
        }

    def _summary(self, piece: Slice, slot: int) -> Observation:
        gauges, counters = (
            {name: float(v[slot]) for name, v in figures.items()} for figures in (piece.gauges, piece.counters)
        )
        summary = Observation(intervals=[Interval(self.epoch + piece.end, piece.seconds, gauges, counters)])
        bins, counts = piece.gaps.get(slot, (np.zeros(0, np.int64), np.zeros(0)))
        if len(bins):
            summary.sketches["itl"], counters["gaps"] = _sketch(GAP_EDGES[bins + 1], counts), float(counts.sum())
        if len(indices := self._own(piece, slot)):
            times, prompt, output = (
                self._times(indices),
                *(self.pool.requests[n][indices] for n in ("prompt", "output")),
            )
            times["tpot"] = times["decode"][output > 1] / (output[output > 1] - 1)
            summary.sketches |= {phase: _sketch(values) for phase, values in times.items() if len(values)}
            summary.histograms = {"prompt_length": _histogram(prompt), "output_length": _histogram(output)}
        return summary

    def _requests(self, indices: Ints) -> Iterable[Request]:
        rows = self.pool.requests.take(indices)
        columns = [
            self.epoch + rows["ready"] - FRONT_END_SECONDS,
            rows["prompt"],
            rows["output"],
            *self._times(indices).values(),
        ]
        return map(Request, *(column.tolist() for column in columns), [None] * len(rows), map(str, indices.tolist()))


def _steps(piece: Slice, slot: int) -> list[Step]:
    log = piece.steps.get(slot, np.zeros((0, 4)))
    kinds = [log[log[:, 3] > 0][:STEPS_PER_SLICE], log[log[:, 3] == 0][:STEPS_PER_SLICE]]
    return [
        Step(seconds, int(tokens), int(context), pairs) for seconds, tokens, context, pairs in np.vstack(kinds).tolist()
    ]
