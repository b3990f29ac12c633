"""What load generators measured at the client: `vllm bench serve`, GuideLLM, AIPerf and inference-perf."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any

from phasetune.distributions import Sketch
from phasetune.errors import InputError
from phasetune.requests import Request
from phasetune.sources import cells
from phasetune.sources.options import SECONDS_PER

HELD_SECONDS = 0.1
"""A client that kept a request this long was not just late."""
Document = dict[str, Any]


@dataclass
class Run:
    """One benchmark at one load."""

    tool: str
    label: str = ""
    requests: list[Request] = field(default_factory=list)
    gaps: Sketch = field(default_factory=Sketch)
    limit: int | None = None
    """On requests in flight, where the file states one."""
    paced: bool = False
    """A rate was asked for."""
    held: list[float] = field(default_factory=list)
    """For how long the client's limit kept each request back."""
    totals: dict[str, float] | None = None
    """Of a run whose requests are only a sample: `served`, `failed`, `sent` and `seconds`."""
    skipped: int = 0

    def add(
        self, start: Any, prompt: Any, output: Any, ttft: Any, e2e: Any, failed: bool, gaps: Iterable[Any] = ()
    ) -> None:
        request = Request(
            cells.number(start), cells.count(prompt or 1) or 1, cells.count(output or 1) or 1, failed=failed
        )
        if not failed and ttft is not None and e2e is not None:
            ttft, e2e, gaps = cells.number(ttft), cells.number(e2e), list(map(cells.number, gaps))
            if min(ttft, e2e, *gaps) < 0:
                raise ValueError("a request has a negative time")
            request = request._replace(ttft=ttft, decode=max(0.0, e2e - ttft), e2e=max(ttft, e2e))
            self.gaps.merge(Sketch.of(gaps))
        self.requests.append(request)

    def users(self) -> int | None:
        """How many, if it was a closed loop: all were busy, and a request left only when another had ended."""
        timed = sorted((each for each in self.requests if each.e2e), key=lambda each: each.arrival)
        ends = sorted(each.finish for each in timed)
        if self.limit and (not self.paced or max(self.held, default=0) > HELD_SECONDS):
            return self.limit if self.limit < len(self.requests) else None
        if len(timed) < 10:
            return None
        slack = (timed[-1].arrival - timed[0].arrival) / len(timed) / 10
        ended = [bisect_right(ends, each.arrival + slack / 10) for each in timed]
        users = max(index + 1 - done for index, done in enumerate(ended))
        lags = [each.arrival - ends[index - users] for index, each in enumerate(timed) if index >= users]
        return users if len(lags) >= len(timed) / 2 and median(lags) <= max(slack, users * slack / 4) else None


def _vllm_bench(result: Document, runs: list[Run]) -> None:
    rate = math.inf if (asked := result.get("request_rate")) in (None, "inf", math.inf) else cells.number(asked)
    limit = cells.count(result.get("max_concurrency") or 0) or None
    run = Run(
        "vllm bench serve", f"rate {rate:g}" + f", {limit} at once" * bool(limit), limit=limit, paced=rate < math.inf
    )
    columns = [result[name] for name in ("start_times", "input_lens", "output_lens", "ttfts", "itls")]
    errors = result.get("errors") or [""] * len(columns[0])
    for start, prompt, output, ttft, gaps, error in zip(*columns, errors, strict=True):
        e2e = None if error else sum(map(cells.number, (ttft, *gaps)))
        run.add(start, prompt, output, ttft, e2e, bool(error) or not cells.count(output), gaps)
    if run.paced and len(held := result.get("queue_times") or ()) == len(run.requests):
        run.held = [cells.number(seconds or 0) for seconds in held]
    runs.append(run)


def _guidellm(report: Document, runs: list[Run]) -> None:
    for benchmark in report["benchmarks"]:
        strategy = (benchmark.get("config") or benchmark.get("args") or {}).get("strategy") or {}
        kind, rate = str(strategy.get("type_", "")), cells.number(strategy.get("rate") or 0)
        limit = (
            1
            if kind == "synchronous"
            else cells.count(strategy.get("streams") or strategy.get("max_concurrency") or 0) or None
        )
        run = Run("GuideLLM", kind + (f" at {rate:.3g}/s" if rate else ""), limit=limit, paced=bool(rate))
        for outcome in ("successful", "errored", "incomplete"):
            for stats in benchmark["requests"].get(outcome) or ():
                start = stats.get("request_start_time", stats.get("start_time"))
                if start is None and outcome != "successful":
                    run.skipped += 1
                    continue
                # An incomplete request was cut short by the end of the benchmark: load, but no failure.
                ttft_ms = stats.get("time_to_first_token_ms") if outcome == "successful" else None
                ttft = None if ttft_ms is None else cells.number(ttft_ms) / 1000
                run.add(
                    start,
                    stats["prompt_tokens"],
                    stats["output_tokens"],
                    ttft,
                    stats.get("request_latency"),
                    outcome == "errored",
                )
        totals = benchmark.get("request_totals") or (benchmark.get("metrics") or {}).get("request_totals") or {}
        counts = [cells.count(totals.get(outcome) or 0) for outcome in ("successful", "errored", "incomplete")]
        if sum(counts) > len(run.requests) + run.skipped:
            seconds = cells.number(benchmark.get("duration") or benchmark["end_time"] - benchmark["start_time"])
            run.totals = {"served": counts[0], "failed": counts[1], "sent": sum(counts), "seconds": seconds}
        runs.append(run)


def _run_of(runs: list[Run], tool: str, label: str = "") -> Run:
    """For tools that write a record for each request."""
    if not (found := next((run for run in runs if (run.tool, run.label) == (tool, label)), None)):
        runs.append(found := Run(tool, label))
    return found


def _aiperf(record: Document, runs: list[Run]) -> None:
    run, about, metrics = _run_of(runs, "AIPerf"), record["metadata"], record.get("metrics") or {}

    def value(*names: str) -> Any:
        return next((metrics[name]["value"] for name in names if name in metrics), None)

    def seconds(name: str) -> Any:
        if name not in metrics:
            return None
        if (unit := (SECONDS_PER | {"sec": 1.0, "seconds": 1.0}).get(metrics[name]["unit"])) is None:
            raise ValueError(f"{name} has the unit {metrics[name]['unit']!r}")
        return (
            [cells.number(each) * unit for each in figure]
            if isinstance(figure := value(name), list)
            else cells.number(figure) * unit
        )

    if about.get("benchmark_phase") == "warmup":
        run.skipped += 1
        return
    lengths = value("input_sequence_length", "error_isl"), value("output_sequence_length", "output_token_count")
    failed, gaps = bool(record.get("error") or about.get("was_cancelled")), seconds("inter_chunk_latency") or ()
    run.add(
        cells.number(about["request_start_ns"]) / 1e9,
        *lengths,
        seconds("time_to_first_token"),
        seconds("request_latency"),
        failed,
        gaps,
    )


def _inference_perf(record: Document, runs: list[Run]) -> None:
    run = _run_of(runs, "inference-perf", f"stage {record['stage_id']}" if "stage_id" in record else "")
    info, start = record["info"] or {}, cells.number(record["start_time"])
    # Older versions keep all of this directly under `info`.
    answer = info.get("response_metrics") or info.get("response_info") or info
    prompt = ((info.get("request_metrics") or {}).get("text") or info).get("input_tokens")
    # It gives every token of a chunk the chunk's time, and ITL is the gap between outputs.
    times: Sequence[float] = list(
        dict.fromkeys(map(cells.number, answer.get("output_token_times") or answer.get("chunk_times") or ()))
    )
    ttft, e2e = (times[0] - start, times[-1] - start) if times else (None, None)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    run.add(start, prompt, answer.get("output_tokens"), ttft, e2e, bool(record.get("error")), gaps)


_TOOLS: tuple[tuple[set[str], str, Callable[[Document, list[Run]], None], str], ...] = (
    ({"benchmarks"}, "GuideLLM", _guidellm, "keep its requests in the report"),
    ({"input_lens"}, "vllm bench serve", _vllm_bench, "run a current one with --save-detailed"),
    (
        {"request_throughput"},
        "vllm bench serve",
        _vllm_bench,
        "run a current one with --save-detailed; of AIPerf, give profile_export.jsonl",
    ),
    ({"metadata", "metrics"}, "AIPerf", _aiperf, "give its profile_export.jsonl"),
    (
        {"start_time", "end_time", "info"},
        "inference-perf",
        _inference_perf,
        "give its per_request_lifecycle_metrics.json",
    ),
)


def add_result(document: Document, runs: list[Run], place: str) -> bool:
    """False if no load generator wrote it."""
    for keys, tool, read, fix in _TOOLS:
        if keys <= document.keys():
            try:
                read(document, runs)
            except KeyError as error:
                raise InputError(f"{place}: this {tool} result has no {error}; {fix}") from None
            except (TypeError, ValueError, AttributeError, OverflowError) as error:
                raise InputError(f"{place}: not a well-formed {tool} result: {error}") from None
            return True
    return False


def chosen_run(runs: list[Run], number: int | None, source: str) -> Run:
    """One verdict and one rate over a sweep would describe no load that ran."""
    if (number is None and len(runs) > 1) or (number or 1) > len(runs):
        listed = "; ".join(
            f"{at}: {run.label or run.tool}, {len(run.requests):,} requests" for at, run in enumerate(runs, 1)
        )
        kind = f"a sweep of {len(runs)} benchmarks" if len(runs) > 1 else "one benchmark"
        raise InputError(f"{source}: holds {kind}; choose one with --run N ({listed})")
    return runs[(number or 1) - 1]
