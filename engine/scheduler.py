"""A vLLM scheduler whose token budget and batch cap follow a file, without a restart.

    PHASETUNE_LIVE_DIR=/run/vllm vllm serve MODEL --scheduler-cls phasetune.engine.scheduler.LiveScheduler

This file stands alone, so a copy on PYTHONPATH works in a stock vLLM image. The step thread does no I/O: a second
thread reads the knob file and writes the status file. Nothing that goes wrong here may stop the engine.
"""

import contextlib
import copy
import json
import logging
import math
import os
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
MIN_BUDGET = 64
POLL_SECONDS = 0.1
STATUS_SECONDS = 1.0
STALL_SECONDS = 5.0
MAX_FILE_BYTES = 4096
STEPS_PER_STATUS = 400
GAP_GROWTH = 1.005 / 0.995
"""The ratio of neighbouring ITL bins."""

# vLLM configures only the loggers under its own name.
logger = logging.getLogger("vllm.phasetune")
Setting = tuple[int, int]
"""A token budget and a batch cap."""


def parse_knobs(data: bytes, launch: Setting) -> Setting:
    """What the file asks for. Raises ValueError unless all of it is good."""
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"longer than {MAX_FILE_BYTES} bytes")
    text = data.decode("utf-8-sig").strip()
    try:
        asked = json.loads(text or "{}")
    except (ValueError, RecursionError):
        raise ValueError("not valid JSON") from None
    if not isinstance(asked, dict):
        raise ValueError('not a JSON object like {"tokenBudget": 512, "batchCap": 64}')
    if asked.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(f"version {asked['version']!r} is not {FORMAT_VERSION}")
    if unknown := set(asked) - {"version", "tokenBudget", "batchCap"}:
        raise ValueError(f"unknown key {min(unknown)!r}")
    budget, cap = asked.get("tokenBudget", launch[0]), asked.get("batchCap", launch[1])
    for name, value in (("tokenBudget", budget), ("batchCap", cap)):
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} is {value!r}, not a whole number above zero")
    return budget, cap


def budget_floor(scheduler: Any) -> tuple[int, str]:
    """The least budget under which every request that the engine accepts can still be scheduled, and why."""
    config = scheduler.scheduler_config
    floors = [(MIN_BUDGET, "the least useful budget")]
    if not config.enable_chunked_prefill:
        floors.append((scheduler.max_model_len, "chunked prefill is off, so a whole prompt must fit"))
    if getattr(config, "disable_chunked_mm_input", False):
        floors.append((scheduler.max_num_scheduled_tokens, "images cannot be chunked"))
    if getattr(scheduler, "need_mamba_block_aligned_split", False):
        block = max(scheduler.cache_config.block_size, getattr(scheduler, "block_size", 0))
        floors.append((block, "a Mamba block must fit"))
    lookahead = getattr(scheduler, "num_prefill_lookahead", 0)
    floors.append((1 + getattr(scheduler, "num_spec_tokens", 0) + 2 * lookahead, "a speculative step must fit"))
    floor, reason = max(floors)
    return min(floor, scheduler.max_num_scheduled_tokens), reason


def make_safe(asked: Setting, launch: Setting, floor: int, tokens_per_decode: int) -> Setting:
    """Never above the launch values, which size buffers, and never more requests than the budget can feed."""
    budget = max(min(asked[0], launch[0]), floor)
    fed = launch[1] if budget == launch[0] else max(1, budget // tokens_per_decode)
    return budget, min(asked[1], launch[1], fed)


class Meter:
    """Times steps and the gaps between each request's outputs. The step thread only appends."""

    def __init__(self) -> None:
        self.in_flight: deque[tuple[Any, float, int, int, float]] = deque(maxlen=64)
        self.steps: deque[tuple[int, float, int, int, float]] = deque(maxlen=STEPS_PER_STATUS)
        self.gaps: deque[tuple[float, int]] = deque(maxlen=100_000)
        self.last_output: dict[str, float] = {}
        self.step_count = 0
        self.last_step_end = 0.0

    def scheduled(self, step: Any, requests: dict[str, Any], now: float) -> None:
        for request_id in step.finished_req_ids:
            self.last_output.pop(request_id, None)
        context, pairs = 0, 0.0
        drafts = step.scheduled_spec_decode_tokens
        for request_id, tokens in step.num_scheduled_tokens.items():
            before = requests[request_id].num_computed_tokens - tokens
            if tokens == 1 or request_id in drafts:
                context += before
            else:
                pairs += tokens * (before + tokens / 2)
        if step.total_num_scheduled_tokens:
            self.in_flight.append((step, now, step.total_num_scheduled_tokens, context, pairs))

    def finished(self, step: Any, outputs: Any, now: float) -> None:
        while step.total_num_scheduled_tokens and self.in_flight:
            scheduled, start, tokens, context, pairs = self.in_flight.popleft()
            if scheduled is step:
                # Under async scheduling a step is queued while the one before it still runs.
                seconds = now - max(start, self.last_step_end)
                self.last_step_end = now
                self.step_count += 1
                self.steps.append((self.step_count, round(seconds, 6), tokens, context, pairs))
                break
        previous: dict[float, int] = {}
        for batch in outputs.values() if isinstance(outputs, dict) else [outputs]:
            for output in batch.outputs:
                if output.new_token_ids:
                    if (last := self.last_output.get(output.request_id)) is not None:
                        previous[last] = previous.get(last, 0) + 1
                    self.last_output[output.request_id] = now
        self.gaps.extend((now - last, count) for last, count in previous.items())


class Control:
    """The knobs of one scheduler. `poll` and `status` run on the file thread, the step hooks on the step thread."""

    def __init__(self, scheduler: Any, knob_file: Path | None, status_dir: Path | None) -> None:
        self.scheduler, self.knob_file, self.status_dir = scheduler, knob_file, status_dir
        self.meter = Meter()
        self.stop = threading.Event()
        self.started_at = time.time()
        self.gap_bins: dict[int, int] = {}
        self.gap_seconds = 0.0
        self.seen: bytes | None = None
        self.message = self.floor_reason = ""
        self.active = self.stalled = False
        self.idle_since: float | None = None
        self.launch = self.setting = self.applied = (0, 0)
        self.floor = self.rank = 0
        self.chunked = self.asynchronous = False
        self.tokens_per_decode = 1
        # Lowering max_num_running_reqs below the number running kills the engine; the newer limit only gates admission.
        self.gates_admission = hasattr(scheduler, "max_num_active_reqs")
        self.cap_name = "max_num_active_reqs" if self.gates_admission else "max_num_running_reqs"
        try:
            self._recognise()
        except Exception as error:
            self.step_aside(error)

    def _recognise(self) -> None:
        scheduler = self.scheduler
        parallel = scheduler.parallel_config
        # vLLM resets the rank of a dense model's engines to 0, and keeps it in the index.
        self.rank = getattr(parallel, "data_parallel_index", getattr(parallel, "data_parallel_rank", 0))
        launch = (scheduler.max_num_scheduled_tokens, getattr(scheduler, self.cap_name))
        if not all(type(value) is int and value > 0 for value in launch):
            raise TypeError(f"its budget and cap are {launch!r}")
        self.launch = self.setting = self.applied = launch
        if not isinstance(scheduler.running, list) or not isinstance(scheduler.requests, dict):
            raise TypeError("its request lists have another shape")
        if type(scheduler).__mro__[1].__name__ not in ("Scheduler", "AsyncScheduler"):
            raise TypeError(f"this model needs {type(scheduler).__mro__[1].__name__}")
        self.floor, self.floor_reason = budget_floor(scheduler)
        self.tokens_per_decode = 1 + getattr(scheduler, "num_spec_tokens", 0)
        self.chunked = bool(scheduler.scheduler_config.enable_chunked_prefill)
        self.asynchronous = bool(getattr(scheduler.scheduler_config, "async_scheduling", False))
        self.active = True
        if self.knob_file is None:
            self._say("neither PHASETUNE_LIVE_DIR nor PHASETUNE_KNOB_FILE is set, so the launch values stay")

    def _say(self, message: str) -> None:
        if message and message != self.message:
            logger.warning("phasetune: %s", message)
        self.message = message

    def step_aside(self, error: Exception) -> None:
        if self.active:
            self.scheduler.max_num_scheduled_tokens = self.launch[0]
            setattr(self.scheduler, self.cap_name, self.launch[1])
        self.active = False
        self.setting = self.applied = self.launch
        self._say(f"stepped aside, as this vLLM's internals are not recognised ({error!r}); the launch values stay")

    def before_step(self) -> None:
        self.applied = budget, cap = self.launch if self.stalled else self.setting
        running = len(self.scheduler.running)
        # Requests admitted under a higher cap keep their share of the budget until they finish.
        self.scheduler.max_num_scheduled_tokens = min(max(budget, running * self.tokens_per_decode), self.launch[0])
        setattr(self.scheduler, self.cap_name, cap if self.gates_admission else max(cap, running))

    def after_step(self, step: Any, now: float) -> None:
        self.meter.scheduled(step, self.scheduler.requests, now)
        paused = getattr(getattr(self.scheduler, "_pause_state", None), "name", "UNPAUSED") != "UNPAUSED"
        if step.total_num_scheduled_tokens or paused or self.applied == self.launch or not self.scheduler.requests:
            self.idle_since = None
        elif self.idle_since is None:
            self.idle_since = now
        elif now - self.idle_since > STALL_SECONDS:
            self.stalled = True
            self._say(
                f"work waited {STALL_SECONDS:g} s without progress; back at the launch values until new knobs come"
            )

    def poll(self) -> None:
        if self.knob_file is None or not self.active:
            return
        try:
            # Without O_NONBLOCK, a pipe in the file's place would block the open for good.
            with os.fdopen(os.open(self.knob_file, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1) or b""
        except FileNotFoundError:
            data = b""
        except OSError as error:
            self.seen = None
            self._say(f"cannot read the knob file ({error.strerror}); keeping the last good values")
            return
        if data == self.seen:
            return
        self.seen = data
        try:
            asked = parse_knobs(data, self.launch)
        except ValueError as error:
            self._say(f"ignored the knob file: {error}; keeping the last good values")
            return
        self.setting = safe = make_safe(asked, self.launch, self.floor, self.tokens_per_decode)
        self.stalled = False
        self._say("" if safe == asked else f"asked for {asked[0]}/{asked[1]}, made safe as {safe[0]}/{safe[1]}")
        logger.info("phasetune: token budget %d, batch cap %d", *safe)

    def status(self) -> dict[str, Any]:
        for _ in range(len(self.meter.gaps)):
            seconds, count = self.meter.gaps.popleft()
            key = math.ceil(math.log(max(seconds, 1e-6), GAP_GROWTH))
            self.gap_bins[key] = self.gap_bins.get(key, 0) + count
            self.gap_seconds += seconds * count
        budget, cap = self.launch if self.stalled or not self.active else self.setting
        return {
            "version": FORMAT_VERSION,
            "startedAt": self.started_at,
            "writtenAt": time.time(),
            "active": self.active,
            "stalled": self.stalled,
            "message": self.message,
            "inForce": {"tokenBudget": budget, "batchCap": cap},
            "ceiling": {"tokenBudget": self.launch[0], "batchCap": self.launch[1]},
            "floor": {"tokenBudget": self.floor, "reason": self.floor_reason},
            "chunkedPrefill": self.chunked,
            "asyncScheduling": self.asynchronous,
            "steps": list(self.meter.steps.copy()),
            "itl": {"growth": GAP_GROWTH, "bins": self.gap_bins, "seconds": self.gap_seconds},
        }

    def write_status(self) -> None:
        if self.status_dir is not None:
            self.status_dir.mkdir(parents=True, exist_ok=True)
            draft = self.status_dir / f".status-{self.rank}.tmp"
            draft.write_text(json.dumps(self.status(), separators=(",", ":")))
            draft.replace(self.status_dir / f"status-{self.rank}.json")

    def serve_files(self) -> None:
        written, complaint = -math.inf, ""
        while not self.stop.is_set():
            try:
                before = self.seen
                self.poll()
                if self.seen != before or time.monotonic() - written >= STATUS_SECONDS:
                    written = time.monotonic()
                    self.write_status()
            except Exception as error:
                if repr(error) != complaint:
                    complaint = repr(error)
                    logger.warning("phasetune: cannot write the status file: %s", complaint)
            self.stop.wait(POLL_SECONDS)


def _steered(base: Any) -> Any:
    class Steered(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            folder = os.environ.get("PHASETUNE_LIVE_DIR")
            file = os.environ.get("PHASETUNE_KNOB_FILE") or (folder and f"{folder}/knobs.json")
            self.phasetune = Control(self, Path(file) if file else None, Path(folder) if folder else None)
            threading.Thread(target=self.phasetune.serve_files, name="phasetune", daemon=True).start()

        def schedule(self, *args: Any, **kwargs: Any) -> Any:
            self._guarded(self.phasetune.before_step)
            step = super().schedule(*args, **kwargs)
            self._guarded(self.phasetune.after_step, step, time.monotonic())
            return step

        def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            now = time.monotonic()
            outputs = super().update_from_output(scheduler_output, *args, **kwargs)
            self._guarded(self.phasetune.meter.finished, scheduler_output, outputs, now)
            return outputs

        def shutdown(self) -> None:
            self.phasetune.stop.set()
            super().shutdown()

        def _guarded(self, hook: Any, *args: Any) -> None:
            if self.phasetune.active:
                try:
                    hook(*args)
                except Exception as error:
                    self.phasetune.step_aside(error)

    return Steered


def _stock_scheduler(vllm_config: Any) -> Any:
    """The class that vLLM would have picked without --scheduler-cls."""
    asynchronous = getattr(vllm_config.scheduler_config, "async_scheduling", False)
    if getattr(vllm_config, "diffusion_config", None) is not None:
        from vllm.v1.core.sched import diffusion_scheduler

        return diffusion_scheduler.DiffusionAsyncScheduler if asynchronous else diffusion_scheduler.DiffusionScheduler
    with contextlib.suppress(Exception):
        config = copy.copy(vllm_config.scheduler_config)
        config.scheduler_cls = None
        return config.get_scheduler_cls()
    if asynchronous:
        from vllm.v1.core.sched.async_scheduler import AsyncScheduler

        return AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    return Scheduler


class LiveScheduler:
    """The name for --scheduler-cls. Calling it gives a subclass of the scheduler that vLLM would have picked."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        vllm_config = kwargs["vllm_config"] if "vllm_config" in kwargs else args[0]
        return _steered(_stock_scheduler(vllm_config))(*args, **kwargs)
