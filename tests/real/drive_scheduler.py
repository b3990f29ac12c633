"""Runs inside the vLLM environment: drives vLLM's own scheduler, under the live one, in virtual time.

Usage: drive_scheduler.py MODEL CASES.json OUTPUT.json
"""

import json
import random
import sys
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import scheduler as live
from standin.worker import step_seconds
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus


class Drive:
    """A case's `events` are (time, knobs to write) or (time, the number of a request to abort)."""

    def __init__(self, model, case, folder):
        arguments = EngineArgs(
            model=model,
            enforce_eager=True,
            block_size=16,
            max_model_len=case.get("longest", 4096),
            max_num_batched_tokens=case["budget"],
            max_num_seqs=case["cap"],
            num_gpu_blocks_override=case["kvTokens"] // 16,
            async_scheduling=case["async"],
            enable_chunked_prefill=case["chunked"],
            scheduler_cls="scheduler.LiveScheduler",
            **case.get("flags", {}),
        )
        config = arguments.create_engine_config()
        self.case, self.now, self.rng = case, 0.0, random.Random(0)
        live.time = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now)
        live.Control.serve_files = lambda control: None
        self.core = EngineCore(config, Executor.get_class(config), collect_stats=False)
        self.scheduler, self.control = self.core.scheduler, self.core.scheduler.phasetune
        self.control.knob_file = folder / "knobs.json"
        self.control.pacer.cost[:] = case.get("firstCost", case["cost"])
        self.prefix = self.rng.choices(range(10, 30_000), k=case["prefix"])

    def give(self, knobs):
        self.control.knob_file.write_text(json.dumps(knobs))
        self.control.poll()

    def add(self, name, arrival, prompt, output, priority=0):
        tokens = self.prefix + self.rng.choices(range(10, 30_000), k=prompt - len(self.prefix))
        sampling, hasher = SamplingParams(max_tokens=output, ignore_eos=True), self.core.request_block_hasher
        request = Request(name, tokens, sampling, None, arrival_time=arrival, priority=priority, block_hasher=hasher)
        self.scheduler.add_request(request)
        return request

    def answer(self, step):
        sampled = [[] if self.scheduler.requests[name].is_prefill_chunk else [7] for name in step.num_scheduled_tokens]
        return ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens), sampled_token_ids=sampled)

    def overtaken(self, prompts, step):
        """For how long each prompt has waited that this step passes over for a later one.

        A prompt that has no place in the batch or the cache cannot be served, and those that have one go on.
        """
        served = [each for each in prompts if each.request_id in step.num_scheduled_tokens]
        for each in prompts:
            later = [other for other in served if other.arrival_time > each.arrival_time and not other.num_preemptions]
            if each not in served and not each.num_stale_output_tokens and (each in self.scheduler.running) * later:
                yield self.now - each.arrival_time if not step.preempted_req_ids else 0.0
            elif each not in served and not each.num_preemptions and any(prompts[other] for other in later):
                yield self.now - each.arrival_time

    def run(self, rows, label, events=()):
        scheduler, arrivals, events, in_flight = self.scheduler, deque(enumerate(rows)), deque(events), deque()
        steps, seconds, requests, overtaken, self.now, free_at = [], [], [], [0.0], 0.0, 0.0
        self.control.meter.last_step_end = 0.0
        while arrivals or in_flight or scheduler.has_unfinished_requests():
            if not in_flight and not scheduler.has_unfinished_requests():
                self.now = max(self.now, arrivals[0][1][0])
            while arrivals and arrivals[0][1][0] <= self.now:
                index, row = arrivals.popleft()
                requests.append(self.add(f"{label}{index}", *row))
            while events and events[0][0] <= self.now:
                if isinstance(event := events.popleft()[1], dict):
                    self.give(event)
                else:
                    scheduler.finish_requests(f"{label}{event}", RequestStatus.FINISHED_ABORTED)
            waits = {each: False for each in scheduler.running if each.is_prefill_chunk}
            waits |= dict.fromkeys(scheduler.waiting, True)
            step = scheduler.schedule()
            overtaken += self.overtaken(waits, step) if self.control.applied.overtake_limit else []
            chunks = [
                (n, scheduler.requests[name].num_computed_tokens - n) for name, n in step.num_scheduled_tokens.items()
            ]
            seconds.append(step_seconds(self.case["cost"], chunks) if chunks else 0.0)
            assert len(seconds) < 200_000, "it makes no progress"
            if chunks:
                free_at = max(free_at, self.now) + seconds[-1]
                context = sum(before for new, before in chunks if new == 1)
                pairs = sum(new * (before + new / 2) for new, before in chunks if new > 1)
                steps.append([step.total_num_scheduled_tokens, context, pairs])
            in_flight.append((step, self.answer(step), free_at))
            while len(in_flight) > (self.case["async"] and bool(chunks)):
                done, output, ends_at = in_flight.popleft()
                self.now = max(self.now, ends_at)
                scheduler.update_from_output(done, output)
        return {
            "steps": steps,
            "seconds": list(filter(None, seconds)),
            "tokens": [None if r.status == RequestStatus.FINISHED_ABORTED else r.num_output_tokens for r in requests],
            "preemptions": sum(each.num_preemptions for each in requests),
            "overtaken": max(overtaken),
            "status": self.control.status() | {"steps": []},
        }

    def crowded(self, running, waiting):
        """The real seconds that pacing takes in each step of a full engine with a long queue."""
        for number in range(running):
            self.add(f"r{number}", 0.0, 16, 2000)
        self.scheduler.update_from_output(step := self.scheduler.schedule(), self.answer(step))
        for number in range(waiting):
            self.add(f"w{number}", 0.0, self.rng.randint(200, 3000), 1)
        self.give(self.case["knobs"])
        seconds, plan = [], self.control.pacer.plan

        def timed(*arguments):
            began = time.thread_time()
            planned = plan(*arguments)
            seconds.append(time.thread_time() - began)
            return planned

        self.control.pacer.plan = timed
        for number in range(500):
            self.now += 0.002
            while len(self.scheduler.waiting) < waiting:
                self.add(f"m{number}-{len(self.scheduler.waiting)}", self.now, self.rng.randint(200, 3000), 1)
            self.scheduler.update_from_output(step := self.scheduler.schedule(), self.answer(step))
            self.control.pacer.cost[:] = self.case["cost"]
        return {"seconds": seconds, "running": len(self.scheduler.running)}


def drive(model, case, folder):
    driven = Drive(model, case, folder)
    if "crowd" in case:
        return driven.crowded(*case["crowd"])
    if driven.prefix:
        driven.run([(0.0, len(driven.prefix) + 1, 1)], "warm")
    driven.give(case.get("knobs", {}))
    return driven.run(case["requests"], "r", case.get("events", ()))


if __name__ == "__main__":
    model, cases, output = sys.argv[1:]
    results = [drive(model, case, Path(output).parent) for case in json.loads(Path(cases).read_text())]
    Path(output).write_text(json.dumps(results))
