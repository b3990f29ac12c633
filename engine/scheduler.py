"""A vLLM scheduler whose token budget, batch cap and pacing follow a file, without a restart.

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
from itertools import islice
from operator import attrgetter, indexOf
from pathlib import Path
from typing import Any, NamedTuple

STATUS_VERSION = 1
KNOB_KEYS: dict[int, tuple[str, ...]] = {1: ("tokenBudget", "batchCap")}
KNOB_KEYS[2] = (*KNOB_KEYS[1], "stepTime", "promptOrder", "overtakeLimit", "ageing")
MIN_BUDGET = 64
POLL_SECONDS = 0.1
STATUS_SECONDS = 1.0
STALL_SECONDS = 5.0
MAX_FILE_BYTES = 4096
STEPS_PER_STATUS = 400
GAP_GROWTH = 1.005 / 0.995
"""The ratio of neighbouring ITL bins."""
FIRST_COST = (0.002, 0.01, 5e-5, 5e-8, 1.5e-9)
"""Until steps have been timed, in seconds: a step, the weights, a token, a cached token, an attention pair."""
LEARNING, MOST_SURPRISE = 0.25, 2.0
"""The share of a step's error that corrects the cost, and the factor beyond which an error counts no further."""
MIN_CHUNK = 64
"""Prompts get this much even where the decodes alone fill the step time."""
WINDOW = 32
"""Only so many of the oldest waiting prompts are looked at, so that a long queue costs no time."""
NOTE_SECONDS = 60.0

# vLLM configures only the loggers under its own name.
logger = logging.getLogger("vllm.phasetune")
_is_prompt = attrgetter("is_prefill_chunk")


class Setting(NamedTuple):
    budget: int
    cap: int
    step_time: float = 0.0
    overtake_limit: float = 0.0
    """Zero keeps the order of arrival."""
    ageing: float = 0.0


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
    if (version := asked.get("version", max(KNOB_KEYS))) not in list(KNOB_KEYS):
        raise ValueError(f"version {version!r} is not 1 or 2")
    if unknown := set(asked) - {"version", *KNOB_KEYS[version]}:
        raise ValueError(f"unknown key {min(unknown)!r}")
    budget, cap = asked.get("tokenBudget", launch[0]), asked.get("batchCap", launch[1])
    for name, value in (("tokenBudget", budget), ("batchCap", cap)):
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} is {value!r}, not a whole number above zero")
    pace = {name: asked.get(name, 0.0) for name in ("stepTime", "overtakeLimit", "ageing")}
    for name, value in pace.items():
        if type(value) not in (int, float) or not 0 <= value <= 1e6:
            raise ValueError(f"{name} is {value!r}, not a number from 0 to a million")
    if asked.get("promptOrder", "arrival") != ("shortest" if pace["overtakeLimit"] else "arrival"):
        raise ValueError('promptOrder must be "shortest" with an overtakeLimit in seconds, or "arrival" without one')
    return Setting(budget, cap, *pace.values())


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
    return asked._replace(budget=budget, cap=min(asked[1], launch[1], fed))


def pacing_obstacles(scheduler: Any) -> tuple[str, str]:
    """Why this engine cannot pace its steps, and why it cannot reorder prompts. Empty where it can."""
    config, parallel = scheduler.scheduler_config, scheduler.parallel_config
    found = {
        "this vLLM's internals are not recognised": not hasattr(scheduler, "current_step"),
        "chunked prefill is off": not config.enable_chunked_prefill,
        "speculative decoding is on": getattr(scheduler, "num_spec_tokens", 0),
        "the model has Mamba layers": getattr(getattr(scheduler, "kv_cache_config", None), "has_mamba_layers", True),
        "the model has an encoder": getattr(scheduler, "is_encoder_decoder", False),
        "LoRA is on": getattr(scheduler, "lora_config", None),
        "a KV connector is in use": getattr(scheduler, "connector", None),
        "pipeline stages overlap the steps": getattr(parallel, "pipeline_parallel_size", 1) != 1,
        "data-parallel ranks step together": getattr(parallel, "data_parallel_size", 1) != 1,
        "long_prefill_token_threshold is set": getattr(config, "long_prefill_token_threshold", 0),
        "prefill_schedule_interval is set": getattr(config, "prefill_schedule_interval", 1) not in (None, 1),
        "cache_aware_admission_window is set": getattr(scheduler, "cache_aware_window", 0),
    }
    steps = next((reason for reason, applies in found.items() if applies), "")
    return steps, steps or "requests have priorities" * (getattr(config, "policy", "fcfs") != "fcfs")


# The twin compiles the next three functions, so that it cannot differ from them.
def prompt_seconds(cost: Any, left: int, done: int) -> Any:
    return left * (cost[2] + cost[4] * (done + left / 2))


def tokens_within(cost: Any, room: float, tokens: int, pairs: float, done: int) -> int:
    """The chunk, `done` tokens into its prompt, that fits into a step of `tokens` and `pairs` with `room` seconds."""
    most, room = 1e9, room - cost[4] * pairs
    # The step takes the longer of reading the weights and computing its tokens.
    for spare, slope in ((room - cost[1], cost[4] * done), (room - cost[2] * tokens, cost[2] + cost[4] * done)):
        most = min(most, (math.sqrt(slope * slope + 2 * cost[4] * max(spare, 0.0)) - slope) / cost[4])
    return int(most)


def learn(cost: Any, seconds: float, tokens: int, context: int, pairs: float) -> None:
    """Moves each term by its share in a timed step, so that the next such step is foreseen better."""
    computes = cost[2] * tokens > cost[1]
    parts = (cost[0], cost[1] * (not computes), cost[2] * tokens * computes, cost[3] * context, cost[4] * pairs)
    foreseen = squares = 0.0
    for part in parts:
        foreseen, squares = foreseen + part, squares + part * part
    error = math.log(min(max(seconds / foreseen, 1 / MOST_SURPRISE), MOST_SURPRISE))
    # The larger the error, the likelier that the whole GPU is another than was thought.
    common = abs(error) / math.log(MOST_SURPRISE)
    for term in range(len(parts)):
        moved = cost[term] * math.exp(LEARNING * error * (common + (1 - common) * parts[term] * foreseen / squares))
        cost[term] = min(max(moved, FIRST_COST[term] / 1e3), FIRST_COST[term] * 1e3)


class Prompt(NamedTuple):
    left: int
    done: int
    arrival: float
    preempted: bool
    has_images: bool

    @classmethod
    def of(cls, request: Any, done: int) -> "Prompt":
        left = request.num_tokens - done
        return cls(left, done, request.arrival_time, request.num_preemptions > 0, bool(request.mm_features))


class Pacer:
    """Picks the prompts of a step. It only reorders vLLM's lists and narrows its budget and cap: vLLM schedules."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.cost = scheduler, list(FIRST_COST)
        self.known: dict[Any, Prompt] = {}
        """The waiting prompts of the last step. Reading them anew from vLLM's large objects takes too long."""
        self.newcomers: list[Any] = []
        self.note, self.noted_at = "", -math.inf

    def _probe(self, request: Any) -> int:
        """The tokens of a waiting prompt that the prefix cache holds. It takes no blocks."""
        cache = self.scheduler.kv_cache_manager
        if not cache.enable_caching or getattr(request, "skip_reading_prefix_cache", False):
            return 0
        return int(cache.coordinator.find_longest_cache_hit(request.block_hashes, request.num_tokens - 1)[1])

    def _say(self, note: str) -> None:
        self.note, self.noted_at = note, time.monotonic()

    def _ranked(self, setting: Setting, prompts: dict[Any, Prompt]) -> list[Any]:
        """Those that were preempted or have reached the limit go first, oldest first; then the least work left."""
        cost, waiting, now, limit, ageing = self.cost, self.known, time.time(), setting.overtake_limit, setting.ageing
        # If vLLM did not admit whom the last step made room for, started prompts must not make room again at once.
        refused = any(each in waiting for each in self.newcomers)
        ranks = {
            each: (refused and each in waiting, False, arrival - now)
            if preempted or now - arrival >= limit
            else (refused and each in waiting, True, prompt_seconds(cost, left, done) - ageing * (now - arrival))
            for each, (left, done, arrival, preempted, _) in prompts.items()
        }
        return sorted(ranks, key=ranks.__getitem__)

    def settle(self) -> None:
        """Decodes must stand before every started prompt, or that prompt takes their share of the budget."""
        self.scheduler.running.sort(key=_is_prompt)
        self.newcomers = []

    def plan(self, setting: Setting, budget: int, cap: int) -> tuple[int, int]:
        """The budget and cap under which vLLM takes just the chunks that fit the step time."""
        scheduler, cost, running, known = self.scheduler, self.cost, self.scheduler.running, self.known
        contexts = [each.num_computed_tokens for each in running if not each.is_prefill_chunk]
        # Started prompts stand at or near the end.
        started = [*islice(filter(_is_prompt, reversed(running)), len(running) - len(contexts))][::-1]
        waiting = islice(scheduler.waiting, WINDOW)
        self.known = {each: known.get(each) or Prompt.of(each, self._probe(each)) for each in waiting}
        prompts = {each: Prompt.of(each, each.num_computed_tokens) for each in started} | self.known
        if scheduler.get_request_counts()[1] != len(scheduler.waiting) or any(p.has_images for p in prompts.values()):
            self._say("steps with images or streamed input take the fixed budget, in order of arrival")
            self.settle()
            return budget, cap
        chunks: list[Any] = []
        newcomers: list[Any] = []
        tokens, pairs = len(contexts), 0.0
        room = setting.step_time - cost[0] - cost[3] * sum(contexts) if setting.step_time and tokens else math.inf
        slots, free = cap - len(running), math.inf
        if started and setting.overtake_limit:
            # vLLM keeps no blocks for the rest of a started prompt, so a newcomer could have it preempted.
            free = scheduler.kv_cache_manager.block_pool.get_num_free_blocks() * scheduler.cache_config.block_size
            free -= sum(each.num_tokens - each.num_computed_tokens for each in started)
        for request in self._ranked(setting, prompts) if setting.overtake_limit else prompts:
            if new := request in self.known:
                if (free := free - request.num_tokens) < 0:
                    self._say("while the KV cache is full, started prompts are not overtaken")
                if free < 0 or len(newcomers) >= slots:
                    continue
            done = self._probe(request) if new else request.num_computed_tokens
            left, fits = request.num_tokens - done, tokens_within(cost, room, tokens, pairs, done)
            size = min(left, budget - tokens, max(fits, 0 if chunks else MIN_CHUNK))
            # vLLM serves started prompts before new ones, so one of those cannot be given just the rest.
            if size <= 0 or (size < left and newcomers and not new):
                break
            chunks.append(request)
            newcomers += [request] * new
            tokens, pairs = tokens + size, pairs + size * (done + size / 2)
            if size < left:
                break
        self._arrange(started, chunks, newcomers, bool(setting.overtake_limit))
        return max(tokens, 1), min(cap, len(running) + len(newcomers))

    def _arrange(self, started: list[Any], chunks: list[Any], newcomers: list[Any], reorders: bool) -> None:
        scheduler, resting = self.scheduler, [each for each in started if each not in chunks]
        if started:
            first = -1 - indexOf(reversed(scheduler.running), started[0])
            decodes = [each for each in scheduler.running[first:] if not each.is_prefill_chunk]
            scheduler.running[first:] = decodes + [each for each in chunks if each not in self.known] + resting
        for request in resting:
            request.next_decode_eligible_step = scheduler.current_step + 2
        for request in reversed(newcomers) if reorders else ():
            scheduler.waiting.remove_request(request)
            scheduler.waiting.prepend_request(request)
        self.newcomers = newcomers


class Meter:
    """Times steps and the gaps between each request's outputs. The step thread only appends."""

    def __init__(self, cost: list[float]) -> None:
        self.cost = cost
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
                if pairs:
                    learn(self.cost, seconds, tokens, context, pairs)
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
        self.pacer = Pacer(scheduler)
        self.meter = Meter(self.pacer.cost)
        self.no_pacing = self.no_order = "the scheduler has stepped aside"
        self.stop = threading.Event()
        self.started_at = time.time()
        self.gap_bins: dict[int, int] = {}
        self.gap_seconds = 0.0
        self.seen: bytes | None = None
        self.message = self.floor_reason = ""
        self.active = self.stalled = False
        self.idle_since: float | None = None
        self.launch = self.setting = self.applied = Setting(0, 0)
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
        launch = Setting(scheduler.max_num_scheduled_tokens, getattr(scheduler, self.cap_name))
        if not all(type(value) is int and value > 0 for value in launch[:2]):
            raise TypeError(f"its budget and cap are {launch[:2]!r}")
        self.launch = self.setting = self.applied = launch
        if not isinstance(scheduler.running, list) or not isinstance(scheduler.requests, dict):
            raise TypeError("its request lists have another shape")
        if type(scheduler).__mro__[1].__name__ not in ("Scheduler", "AsyncScheduler"):
            raise TypeError(f"this model needs {type(scheduler).__mro__[1].__name__}")
        self.floor, self.floor_reason = budget_floor(scheduler)
        self.tokens_per_decode = 1 + getattr(scheduler, "num_spec_tokens", 0)
        self.chunked = bool(scheduler.scheduler_config.enable_chunked_prefill)
        self.asynchronous = bool(getattr(scheduler.scheduler_config, "async_scheduling", False))
        self.no_pacing, self.no_order = pacing_obstacles(scheduler)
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

    def in_force(self) -> Setting:
        setting = self.launch if self.stalled or not self.active else self.setting
        if self.no_order:
            return Setting(setting.budget, setting.cap, 0.0 if self.no_pacing else setting.step_time)
        return setting

    def before_step(self) -> None:
        last, self.applied, running = self.applied, self.in_force(), len(self.scheduler.running)
        # Requests admitted under a higher cap keep their share of the budget until they finish.
        budget, cap = min(max(self.applied.budget, running * self.tokens_per_decode), self.launch[0]), self.applied.cap
        try:
            if self.applied.step_time or self.applied.overtake_limit:
                budget, cap = self.pacer.plan(self.applied, budget, cap)
            elif last.step_time or last.overtake_limit:
                self.pacer.settle()
                self.pacer.known.clear()
        except Exception as error:
            self.no_pacing = self.no_order = f"this vLLM's internals are not recognised ({error!r})"
            self._say(f"the fixed budget holds, as {self.no_pacing}")
        self.scheduler.max_num_scheduled_tokens = budget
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
        remarks = [f"asked for {asked[0]}/{asked[1]}, made safe as {safe[0]}/{safe[1]}"] * (safe != asked)
        remarks += [f"the fixed budget holds, as {self.no_pacing}"] * bool(safe.step_time and self.no_pacing)
        remarks += [f"prompts keep vLLM's order, as {self.no_order}"] * bool(safe.overtake_limit and self.no_order)
        self._say("; ".join(remarks))
        logger.info("phasetune: %s", self.in_force())

    def status(self) -> dict[str, Any]:
        for _ in range(len(self.meter.gaps)):
            seconds, count = self.meter.gaps.popleft()
            key = math.ceil(math.log(max(seconds, 1e-6), GAP_GROWTH))
            self.gap_bins[key] = self.gap_bins.get(key, 0) + count
            self.gap_seconds += seconds * count
        budget, cap, step_time, limit, ageing = self.in_force()
        pace = {"stepTime": step_time} if step_time else {}
        pace |= {"overtakeLimit": limit, "ageing": ageing} if limit else {}
        lately = self.pacer.note * (time.monotonic() - self.pacer.noted_at < NOTE_SECONDS)
        return {
            "version": STATUS_VERSION,
            "startedAt": self.started_at,
            "writtenAt": time.time(),
            "active": self.active,
            "stalled": self.stalled,
            "message": self.message or lately,
            "inForce": {"tokenBudget": budget, "batchCap": cap, **pace},
            "pacing": {"noStepTime": self.no_pacing, "noOrder": self.no_order, "cost": list(self.pacer.cost)},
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
