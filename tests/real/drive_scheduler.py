"""Runs inside the vLLM environment: drives vLLM's own scheduler in virtual time, and prints each step.

Usage: drive_scheduler.py MODEL CASES.json OUTPUT.json
"""

import json
import random
import sys
from collections import deque
from pathlib import Path

from standin.worker import step_seconds
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request


def drive(model, case):
    arguments = EngineArgs(
        model=model,
        enforce_eager=True,
        block_size=16,
        max_model_len=4096,
        max_num_batched_tokens=case["budget"],
        max_num_seqs=case["cap"],
        num_gpu_blocks_override=case["kvTokens"] // 16,
        async_scheduling=case["async"],
        enable_chunked_prefill=case["chunked"],
    )
    config = arguments.create_engine_config()
    core = EngineCore(config, Executor.get_class(config), collect_stats=False)
    scheduler, rng = core.scheduler, random.Random(0)
    prefix = rng.choices(range(10, 30_000), k=case["prefix"])

    def run(rows, label):
        arrivals, in_flight, steps, now, free_at = deque(enumerate(rows)), deque(), [], 0.0, 0.0
        while arrivals or in_flight or scheduler.has_unfinished_requests():
            assert len(steps) < 200_000
            if not in_flight and not scheduler.has_unfinished_requests():
                now = max(now, arrivals[0][1][0])
            while arrivals and arrivals[0][1][0] <= now:
                index, (_, prompt, output) = arrivals.popleft()
                tokens = prefix + rng.choices(range(10, 30_000), k=prompt - len(prefix))
                sampling = SamplingParams(max_tokens=output, ignore_eos=True)
                scheduler.add_request(
                    Request(f"{label}{index}", tokens, sampling, None, block_hasher=core.request_block_hasher)
                )
            step = scheduler.schedule()
            requests = [scheduler.requests[name] for name in step.num_scheduled_tokens]
            chunks = [
                (n, r.num_computed_tokens - n)
                for r, n in zip(requests, step.num_scheduled_tokens.values(), strict=True)
            ]
            if chunks:
                free_at = max(free_at, now) + step_seconds(case["cost"], chunks)
                context = sum(before for new, before in chunks if new == 1)
                pairs = sum(new * (before + new / 2) for new, before in chunks if new > 1)
                steps.append([step.total_num_scheduled_tokens, context, pairs])
            sampled = [[] if each.is_prefill_chunk else [7] for each in requests]
            in_flight.append(
                (step, ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens), sampled_token_ids=sampled), free_at)
            )
            while len(in_flight) > (case["async"] and bool(chunks)):
                done, output, ends_at = in_flight.popleft()
                now = max(now, ends_at)
                scheduler.update_from_output(done, output)
        return steps

    if prefix:
        run([(0.0, len(prefix) + 1, 1)], "warm")
    return run(case["requests"], "r")


if __name__ == "__main__":
    model, cases, output = sys.argv[1:]
    Path(output).write_text(json.dumps([drive(model, case) for case in json.loads(Path(cases).read_text())]))
