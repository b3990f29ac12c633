"""A light emulated engine for pods: vLLM's completions API, metrics and flags, over a bare step loop.

With --decode-url it is a prefill engine, and hands each request on once its prompt is done.
"""

import argparse
import asyncio
import contextlib
import json
import time
from collections import deque
from types import SimpleNamespace

import aiohttp
import prometheus_client
from aiohttp import web

# A slow GPU, so that a few requests a second fill it and two cores can play a whole fleet.
FIXED, WEIGHTS, PER_TOKEN, PER_CACHED = 0.01, 0.04, 4e-4, 4e-6
SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80)
TOKENS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
_made = {}


def metric(kind, name, **labels):
    if name not in _made:
        options = {"buckets": SECONDS if name.endswith("seconds") else TOKENS} if kind == "Histogram" else {}
        _made[name] = getattr(prometheus_client, kind)(f"vllm:{name}", "", ["model_name", *labels], **options)
    return _made[name].labels(model_name="m", **labels)


class Engine:
    def __init__(self, flags):
        self.flags, self.waiting, self.running, self.work = flags, deque(), [], asyncio.Event()
        for name in ("prompt_tokens", "generation_tokens"):
            metric("Counter", name)
        metric("Counter", "request_success", finished_reason="length")
        metric("Gauge", "num_requests_running").set_function(lambda: len(self.running))
        metric("Gauge", "num_requests_waiting").set_function(lambda: len(self.waiting))

    async def run(self):
        while await self.work.wait():
            budget, chunks = self.flags.max_num_batched_tokens, []
            while budget and (
                len(chunks) < len(self.running) or (self.waiting and len(chunks) < self.flags.max_num_seqs)
            ):
                if len(chunks) == len(self.running):
                    self.running.append(self.waiting.popleft())
                    self.running[-1].scheduled = time.time()
                each = self.running[len(chunks)]
                chunks.append((each, min(budget, each.prompt + each.produced - each.computed)))
                budget -= chunks[-1][1]
            reading = sum(each.computed for each, tokens in chunks if tokens == 1)
            await asyncio.sleep(FIXED + max(WEIGHTS, PER_TOKEN * sum(n for _, n in chunks)) + PER_CACHED * reading)
            for each, tokens in chunks:
                each.computed += tokens
                if each.computed == each.prompt + each.produced:
                    self.emit(each, time.time())
            if not self.running and not self.waiting:
                self.work.clear()

    def emit(self, each, now):
        if each.produced:
            metric("Histogram", "inter_token_latency_seconds").observe(now - each.last)
        else:
            each.first = now
            metric("Histogram", "time_to_first_token_seconds").observe(now - each.arrival)
            metric("Counter", "prompt_tokens").inc(each.prompt)
            metric("Counter", "prompt_tokens_by_source", source="external_kv_transfer").inc(each.received)
        each.produced, each.last = each.produced + 1, now
        metric("Counter", "generation_tokens").inc()
        each.outputs.put_nowait(each.produced == each.output)
        if each.produced == each.output:
            self.running.remove(each)
            metric("Counter", "request_success", finished_reason="length").inc()
            for name, value in {
                "e2e_request_latency_seconds": now - each.arrival,
                "request_queue_time_seconds": each.scheduled - each.arrival,
                "request_prefill_time_seconds": each.first - each.scheduled,
                "request_time_per_output_token_seconds": (now - each.first) / max(1, each.output - 1),
                "request_prompt_tokens": each.prompt,
                "request_generation_tokens": each.output,
            }.items():
                metric("Histogram", name).observe(value)

    async def complete(self, request):
        body = await request.json()
        prompt, hands_on = len(body["prompt"]), bool(self.flags.decode_url)
        received = prompt - 1 if body.get("prefilled") else 0
        each = SimpleNamespace(arrival=time.time(), prompt=prompt, computed=received, received=received, produced=0)
        each.output, each.outputs = 1 if hands_on else body["max_tokens"], asyncio.Queue()
        self.waiting.append(each)
        self.work.set()
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            last = await each.outputs.get()
            if hands_on:
                url = f"{self.flags.decode_url}/v1/completions"
                async with (
                    aiohttp.ClientSession() as session,
                    session.post(url, json=body | {"prefilled": True}) as answer,
                ):
                    async for chunk in answer.content.iter_any():
                        await response.write(chunk)
            else:
                await response.write(
                    f"data: {json.dumps({'choices': [{'finish_reason': last and 'length'}]})}\n\n".encode()
                )
            if last:
                return response


async def serve(flags):
    engine, app = Engine(flags), web.Application()

    async def metrics(request):
        return web.Response(body=prometheus_client.generate_latest())

    app.add_routes([web.post("/v1/completions", engine.complete), web.get("/metrics", metrics)])
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, flags.host, 8000).start()
    await engine.run()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", nargs="*")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--max-num-batched-tokens", type=int)
    parser.add_argument("--max-num-seqs", type=int)
    parser.add_argument("--decode-url")
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve(parser.parse_args()))
